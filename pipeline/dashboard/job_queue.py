"""The queue of training, evaluation and conversion jobs, which share one worker that keeps TensorFlow imported."""

import asyncio
import enum
import itertools
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pipeline.dashboard import operations
from pipeline.dashboard.worker import Event, Progress, Worker
from pipeline.dashboard.workspace import NotFoundError
from roadcraft.cli import format_command
from roadcraft.errors import UserError

_MAX_LOG_LINES = 200
_MAX_FINISHED_JOBS = 10
_MAX_ACTIVE_JOBS = 10


class JobState(enum.StrEnum):
    QUEUED = enum.auto()
    RUNNING = enum.auto()
    DONE = enum.auto()
    FAILED = enum.auto()
    CANCELLED = enum.auto()


@dataclass
class Job:
    """One call in the worker.

    Attributes:
        title: Its description in the page.
        arguments: The command-line arguments of its operation.
        data_id: The recording that it is about, if any.
        result: What the page shows once it is done, or nearly so.
    """

    id: int
    operation: operations.Operation
    title: str
    arguments: Sequence[str]
    data_id: str | None = None
    state: JobState = JobState.QUEUED
    progress: Progress = field(default_factory=lambda: Progress("Waiting for the worker"))
    log_lines: deque[str] = field(default_factory=lambda: deque(maxlen=_MAX_LOG_LINES))
    result: dict[str, Any] | None = None
    error: str | None = None
    start_time: float = field(default_factory=time.monotonic)
    end_time: float | None = None

    @property
    def is_active(self) -> bool:
        return self.state in (JobState.QUEUED, JobState.RUNNING)

    def record_event(self, event: Event) -> None:
        if not self.is_active:
            return
        self.state = JobState.RUNNING
        if isinstance(event, Progress):
            self.progress = event
            self.result = event.early_result
        else:
            self.log_lines.append(event)

    def to_json(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "type": self.operation.name,
            "data_id": self.data_id,
            "title": self.title,
            "command": format_command(self.operation.module, *self.arguments),
            "state": self.state,
            "description": self.progress.description,
            "fraction": self.progress.fraction,
            "log": "\n".join(self.log_lines),
            "result": self.result,
            "error": self.error,
            "seconds": round((self.end_time or time.monotonic()) - self.start_time),
        }


class JobQueue:
    """Runs jobs in `worker`, one at a time, and keeps the latest ones for the page."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._ids = itertools.count(1)
        self._jobs: dict[int, Job] = {}
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._warm_up_task: asyncio.Task[None] | None = None

    @property
    def is_warm(self) -> bool:
        """Whether a job would start without waiting for imports."""
        return bool(self._warm_up_task and self._warm_up_task.done())

    def warm_up_worker(self, base_export: Path | None = None) -> None:
        """Starts the worker and its imports in the background, and prepares it to fine-tune `base_export`."""

        async def warm_up() -> None:
            with suppress(UserError):  # The next job fails in the same way, and reports it.
                await self._worker.call(operations.warm_up_trainer, base_export)

        if self._warm_up_task is None or self.is_warm:
            self._warm_up_task = asyncio.create_task(warm_up())

    def list_jobs(self) -> list[Job]:
        """Returns the jobs, newest first."""
        return list(reversed(self._jobs.values()))

    def get_job(self, job_id: int) -> Job:
        if job_id not in self._jobs:
            raise NotFoundError(f"there is no job {job_id}")
        return self._jobs[job_id]

    def submit_job(
        self,
        operation: operations.Operation,
        title: str,
        arguments: Sequence[str],
        convert_result: Callable[[Any], dict[str, Any]] = dict,
        data_id: str | None = None,
    ) -> Job:
        """Queues `operation`. `convert_result` maps its return value to `Job.result`, in this process.

        Returns:
            The new job, or a queued one with the same `arguments`, which would read the same data.
        """
        for job in self._jobs.values():
            if job.state is JobState.QUEUED and (job.operation, job.arguments) == (operation, arguments):
                return job
        if len(self._tasks) >= _MAX_ACTIVE_JOBS:
            raise UserError(f"{_MAX_ACTIVE_JOBS} jobs are already queued; wait for one to finish, or cancel one")
        for job in [job for job in self.list_jobs() if not job.is_active][_MAX_FINISHED_JOBS:]:
            del self._jobs[job.id]
        job = Job(next(self._ids), operation, title, arguments, data_id)
        self._jobs[job.id] = job
        self._tasks[job.id] = asyncio.create_task(self._run_job(job, convert_result))
        return job

    async def cancel(self, job_id: int) -> None:
        """Cancels the job unless it has finished, and waits until it has stopped."""
        job = self.get_job(job_id)
        if task := self._tasks.pop(job.id, None):
            task.cancel()
            await asyncio.wait([task])
            job.state = JobState.CANCELLED
            job.end_time = time.monotonic()
            self.warm_up_worker()

    def dismiss_job(self, job_id: int) -> None:
        """Removes a finished job from the list. Its files are kept."""
        if self.get_job(job_id).is_active:
            raise UserError(f"job {job_id} has not finished; cancel it first")
        del self._jobs[job_id]

    async def close(self) -> None:
        """Cancels every job and ends the worker."""
        tasks = [*self._tasks.values(), *filter(None, [self._warm_up_task])]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._worker.stop()

    async def _run_job(self, job: Job, convert_result: Callable[[Any], dict[str, Any]]) -> None:
        try:
            result = await self._worker.call(job.operation.function, job.arguments, on_event=job.record_event)
            # Publishing a rejected model may already have updated the early result.
            job.result = convert_result(result) | (job.result or {})
            job.state = JobState.DONE
        except Exception as error:  # Whatever the cause, the page must not show the job as running.
            job.error = str(error)
            job.state = JobState.FAILED
        job.end_time = time.monotonic()
        self._tasks.pop(job.id, None)

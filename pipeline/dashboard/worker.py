"""Calls functions in a resident child process of low priority, so that their work delays no steering command.

This module imports only light ones: a thread that a library starts on import would keep the normal priority.
"""

import asyncio
import atexit
import enum
import gc
import io
import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple, TypeVar

from roadcraft.cli import GC_THRESHOLD, configure_logging
from roadcraft.errors import UserError
from roadcraft.signals import catch_stop_signals, propagate_interrupt

ResultT = TypeVar("ResultT")

_NICENESS = 10
_WINDOWS_BELOW_NORMAL_PRIORITY_CLASS = 0x4000
_TERMINATE_TIMEOUT_SECONDS = 3

_send_lock = threading.Lock()
# Only in a worker process: its end of the pipe.
_parent_connection: Any = None


class Priority(enum.Enum):
    """A worker's share of the CPU."""

    NORMAL = enum.auto()
    LOW = enum.auto()  # It still progresses on a busy machine, but may finish its time slice before it yields.
    IDLE = enum.auto()  # On Linux, any other process preempts it at once. Elsewhere it equals LOW.


class Progress(NamedTuple):
    """What a call is doing, and the fraction of the call that is complete, if that is known."""

    description: str
    fraction: float | None = None
    early_result: dict[str, Any] | None = None  # The part of the result that is already final.


class _Result(NamedTuple):
    value: Any = None
    error: str | None = None


# A line that the function printed or logged, or its progress.
Event = str | Progress


class Worker:
    """Runs one call at a time, in order. The process starts with the first call, and again after it has ended."""

    def __init__(self, priority: Priority) -> None:
        self._priority = priority
        self._lock = asyncio.Lock()
        self._process: BaseProcess | None = None
        self._connection: Any = None

    @property
    def process_id(self) -> int | None:
        """The ID of the current process, if there is one."""
        return self._process.pid if self._process else None

    async def call(
        self, function: Callable[..., ResultT], *arguments: Any, on_event: Callable[[Event], None] = lambda event: None
    ) -> ResultT:
        """Returns `function(*arguments)`, all of which must be picklable. Cancelling a running call ends the process.

        Raises:
            UserError: If the function raises an exception, or the process ends.
        """
        async with self._lock:
            if not (self._process and self._process.is_alive()):
                self._start_process()
            loop = asyncio.get_running_loop()

            def forward_event(event: Event) -> None:
                loop.call_soon_threadsafe(on_event, event)

            try:
                result = await asyncio.to_thread(_request_call, self._connection, (function, arguments), forward_event)
            except asyncio.CancelledError:
                await self.stop()
                raise
            if result is None:
                exit_code = await self.stop()
                raise UserError(f"the worker process ended with exit code {exit_code}; it may have run out of memory")
        if result.error is not None:
            raise UserError(result.error)
        return result.value

    async def stop(self) -> int | None:
        """Ends the process, if there is one, and returns its exit code."""
        process = self._process
        self._process = None
        return await asyncio.shield(asyncio.to_thread(_terminate_process, process)) if process else None

    def _start_process(self) -> None:
        # The child starts with `python -c`, which would import a user's random.py from the current directory.
        os.environ["PYTHONSAFEPATH"] = "1"
        context = multiprocessing.get_context("spawn")
        self._connection, child_connection = context.Pipe()
        self._process = context.Process(target=_serve_calls, args=(child_connection, self._priority))
        self._process.start()
        child_connection.close()
        del os.environ["PYTHONSAFEPATH"]


def send_progress(description: str, fraction: float | None = None, early_result: dict[str, Any] | None = None) -> None:
    """Sends a `Progress` event from a function that a worker is running."""
    _send_to_parent(Progress(description, fraction, early_result))


def _request_call(connection: Any, call: object, on_event: Callable[[Event], object]) -> _Result | None:
    """Returns None if the process ends before it returns a result."""
    try:
        connection.send(call)
        while not isinstance(message := connection.recv(), _Result):
            on_event(message)
    except (EOFError, OSError):
        return None
    return message


def _terminate_process(process: BaseProcess) -> int | None:
    process.terminate()
    process.join(_TERMINATE_TIMEOUT_SECONDS)
    process.kill()
    process.join()
    return process.exitcode


def _send_to_parent(message: Event | _Result) -> None:
    with _send_lock:
        _parent_connection.send(message)


class _LineForwarder(io.TextIOBase):
    """A text stream that sends each complete line to the parent process."""

    def __init__(self) -> None:
        self._partial_line = ""

    def write(self, text: str) -> int:
        *lines, self._partial_line = (self._partial_line + text).split("\n")
        with suppress(OSError):  # The parent has ended.
            for line in lines:
                _send_to_parent(line)
        return len(text)


def _serve_calls(connection: Any, priority: Priority) -> None:
    """The worker process's entry point."""
    global _parent_connection
    _parent_connection = connection
    if priority is not Priority.NORMAL:
        _lower_priority(priority)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    sys.stdout = sys.stderr = _LineForwarder()
    configure_logging()
    gc.set_threshold(GC_THRESHOLD)
    atexit.register(gc.freeze)
    with suppress(KeyboardInterrupt, EOFError, OSError):
        catch_stop_signals()
        while True:
            _send_to_parent(_run_call(*connection.recv()))


def _run_call(function: Callable[..., Any], arguments: tuple[Any, ...]) -> _Result:
    try:
        with propagate_interrupt():
            return _Result(function(*arguments))
    except (UserError, OSError) as error:
        return _Result(error=str(error))
    except Exception as error:
        traceback.print_exc()
        return _Result(error=f"a bug in Roadcraft: {error!r}")


def _lower_priority(priority: Priority) -> None:
    if sys.platform == "win32":
        import ctypes

        current_process = ctypes.c_void_p(-1)  # the pseudo handle that GetCurrentProcess returns
        ctypes.windll.kernel32.SetPriorityClass(current_process, _WINDOWS_BELOW_NORMAL_PRIORITY_CLASS)
    else:
        os.nice(_NICENESS)
    if sys.platform == "linux" and priority is Priority.IDLE:
        with suppress(OSError):  # Some sandboxes have no scheduling policies.
            os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))


def _exit_with_parent() -> None:
    """A parent that is killed cannot stop a call in progress."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)

"""Runs work concurrently: functions on thread pools, and the local server or the bridge in a child process."""

import os
import re
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

from roadcraft.errors import UserError
from roadcraft.imports import PACKAGE_ROOT
from roadcraft.signals import PARENT_ID_VARIABLE

ItemT = TypeVar("ItemT")
ResultT = TypeVar("ResultT")

# The number of usable CPUs. `__getattr__` computes it on first access, because loky is slow to import.
CPU_COUNT: int

_DEFAULT_MAX_IN_FLIGHT = 8
_OUTPUT_POLL_SECONDS = 0.01
_TERMINATE_TIMEOUT_SECONDS = 10


@cache
def _count_cpus() -> int:
    """Unlike `os.cpu_count`, this respects a container's CPU limit and the process's CPU affinity."""
    import loky

    return loky.cpu_count()


def __getattr__(name: str) -> int:
    if name == "CPU_COUNT":
        return _count_cpus()
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


class concurrent_cached_property(Generic[ResultT]):
    """A `functools.cached_property` without the lock that makes all instances compute it in turn on Python 3.11."""

    def __init__(self, function: Callable[[Any], ResultT]) -> None:
        self._function = function

    def __get__(self, instance: object, owner: type | None = None) -> ResultT:
        return vars(instance).setdefault(self._function.__name__, self._function(instance))


def map_parallel(function: Callable[[ItemT], ResultT], items: Sequence[ItemT], chunk_size: int = 256) -> list[ResultT]:
    """Applies `function` to `items` on `CPU_COUNT` threads, and returns the results in order.

    Each task covers `chunk_size` items, because a single image is too little work to outweigh a task's overhead.
    """

    def map_chunk(chunk: Sequence[ItemT]) -> list[ResultT]:
        return [function(item) for item in chunk]

    chunks = [items[start : start + chunk_size] for start in range(0, len(items), chunk_size)]
    pool = ThreadPoolExecutor(_count_cpus())
    try:
        return [result for chunk_results in pool.map(map_chunk, chunks) for result in chunk_results]
    finally:
        pool.shutdown(cancel_futures=True)


def map_streaming(
    function: Callable[[ItemT], ResultT], items: Iterable[ItemT], max_in_flight: int | None = None
) -> Iterator[ResultT]:
    """Applies `function` to `items` on `max_in_flight` threads, and yields the results in order.

    It consumes `items` lazily, whereas `Executor.map` would first read an entire video into memory. By default,
    `max_in_flight` is twice `CPU_COUNT`, up to `_DEFAULT_MAX_IN_FLIGHT`.
    """
    if max_in_flight is None:
        max_in_flight = min(_DEFAULT_MAX_IN_FLIGHT, 2 * _count_cpus())
    pending: deque[Future[ResultT]] = deque()
    with ThreadPoolExecutor(max_in_flight) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > max_in_flight:
                yield pending.popleft().result()
        for future in pending:
            yield future.result()


class ServiceProcess:
    """Runs `python -m MODULE FLAGS...` on a free local port. The constructor does not wait for it to listen.

    The process runs the code of the directory `checkout` in that directory, so paths in `flags` must be absolute.

    Attributes:
        process: The child process.
        output: The lines that it has written to stdout and stderr so far.
    """

    def __init__(self, module: str, *flags: str, checkout: Path = PACKAGE_ROOT) -> None:
        self._module = module
        self.output: list[str] = []
        self.process = subprocess.Popen(
            [sys.executable, "-m", module, "--port=0", *flags],
            cwd=checkout,
            env=os.environ | {PARENT_ID_VARIABLE: str(os.getpid())},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="backslashreplace",
        )
        self._reader_thread = threading.Thread(target=self._read_output, daemon=True)
        self._reader_thread.start()

    def _read_output(self) -> None:
        assert self.process.stdout
        for line in self.process.stdout:
            self.output.append(line.rstrip())

    def wait_for_output(self, pattern: str, timeout_seconds: float = 120) -> re.Match[str]:
        """Returns the first match of the regular expression `pattern` in the output, once there is one.

        Raises:
            UserError: If the process exits or `timeout_seconds` pass without a match.
        """
        deadline = time.monotonic() + timeout_seconds
        while True:
            is_running = self._reader_thread.is_alive()
            if match := re.search(pattern, "\n".join(self.output)):
                return match
            if not is_running or time.monotonic() > deadline:
                last_lines = " ".join(self.output[-5:])
                raise UserError(f"{self._module} printed no line matching {pattern!r}; its last output: {last_lines}")
            time.sleep(_OUTPUT_POLL_SECONDS)

    @property
    def port(self) -> int:
        """The service's port. Reading it blocks until the service listens."""
        return int(self.wait_for_output(r"Listening on \S+:(\d+)")[1])

    @property
    def address(self) -> str:
        """The service's HOST:PORT. Reading it blocks until the service listens."""
        return f"127.0.0.1:{self.port}"

    def stop(self) -> None:
        """Terminates the process, and kills it if it does not exit in time."""
        self.process.terminate()
        try:
            self.process.wait(_TERMINATE_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            self.process.kill()
        self._reader_thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.stop()

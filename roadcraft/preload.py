"""Overlaps a slow import with a long computation.

An import holds the GIL, so a thread cannot run beside it. The computation runs in a child process instead.
"""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar

from roadcraft import concurrency
from roadcraft.images import disable_opencv_threads
from roadcraft.imports import PACKAGE_ROOT

ResultT = TypeVar("ResultT")

_pending_import: ContextVar[Callable[[], object] | None] = ContextVar("pending_import", default=None)


@contextmanager
def allow_preload(module_name: str, import_module: Callable[[], object]) -> Iterator[None]:
    """Lets the block's first long `call_with_preload` run `import_module`, unless `module_name` is already imported."""
    is_useful = module_name not in sys.modules and concurrency.CPU_COUNT > 1
    token = _pending_import.set(import_module if is_useful else None)
    try:
        yield
    finally:
        _pending_import.reset(token)


def call_with_preload(function: Callable[..., ResultT], *arguments: Any, is_long: bool) -> ResultT:
    """Returns `function(*arguments)`. If it `is_long`, it runs in a child process during any pending import.

    `function` must have no side effects, and it, its arguments and its result must be picklable.
    """
    import_module = _pending_import.get()
    if not (import_module and is_long):
        return function(*arguments)
    _pending_import.set(None)
    with tempfile.TemporaryFile() as request_file, tempfile.TemporaryFile() as result_file:
        pickle.dump((Path.cwd(), function, arguments), request_file)
        request_file.seek(0)
        command = [sys.executable, "-m", __name__]
        with subprocess.Popen(command, cwd=PACKAGE_ROOT, stdin=request_file, stdout=result_file) as process:
            try:
                import_module()
                process.wait()
            finally:
                process.kill()
        if process.returncode:
            # This raises the child's exception here, with its traceback.
            return function(*arguments)
        result_file.seek(0)
        return pickle.load(result_file)


def _serve_call() -> None:
    """The child's entry point. It prints no error, because the parent reports Ctrl-C and repeats a failed call."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.excepthook = lambda *_: None
    working_directory, function, arguments = pickle.load(sys.stdin.buffer)
    os.chdir(working_directory)
    with disable_opencv_threads():
        pickle.dump(function(*arguments), sys.stdout.buffer)


if __name__ == "__main__":
    _serve_call()

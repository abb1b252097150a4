"""Handles the signals that ask a process to stop: Ctrl-C, `kill` and a closed terminal.

A command either converts them to KeyboardInterrupt (`catch_stop_signals`), so that its cleanup code runs, or records
them in a flag that it polls (`defer_stop_signals`), so that it can shut down in an orderly way.
"""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

# Ctrl-C, `kill`, a closed terminal, and Ctrl-Break on Windows.
STOP_SIGNALS = [member for member in signal.Signals if member.name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")]
# SIGQUIT stays a way to end an ordinary command at once, but a bridge that ended at once would leave its car moving.
_DEFERRED_SIGNALS = STOP_SIGNALS + [member for member in signal.Signals if member.name == "SIGQUIT"]
_SIGNAL_EXIT_STATUS_OFFSET = 128
# Holds the ID of a service's parent process, which cannot signal the service if it is killed.
PARENT_ID_VARIABLE = "ROADCRAFT_PARENT_PID"

# Recorded because native code may swallow a KeyboardInterrupt or convert it to another exception.
_received_signal: int | None = None


def _handle_stop_signal(signal_number: int, _frame: object) -> None:
    global _received_signal
    # A closing terminal and `timeout` both signal twice, and the second signal must not interrupt the cleanup.
    if _received_signal is None or signal_number == signal.SIGINT:
        _received_signal = signal_number
        raise KeyboardInterrupt


def catch_stop_signals() -> None:
    """Makes each of `STOP_SIGNALS` raise KeyboardInterrupt, unless the process inherited it as ignored."""
    for stop_signal in STOP_SIGNALS:
        # A background job inherits an ignored SIGINT, and a job under `nohup` an ignored SIGHUP.
        if signal.getsignal(stop_signal) is not signal.SIG_IGN:
            signal.signal(stop_signal, _handle_stop_signal)


def get_interrupted_exit_status() -> int:
    """Returns the exit status that tells a shell which signal stopped the command."""
    return _SIGNAL_EXIT_STATUS_OFFSET + (_received_signal or signal.SIGINT)


def raise_if_interrupted() -> None:
    """Raises KeyboardInterrupt if a stop signal has been caught."""
    if _received_signal is not None:
        raise KeyboardInterrupt


@contextmanager
def propagate_interrupt() -> Iterator[None]:
    """Ends the block with KeyboardInterrupt if a stop signal was caught, whatever the block raised or returned."""
    try:
        yield
    finally:
        raise_if_interrupted()


class StopRequest:
    """A flag that is set once the process has been asked to stop.

    It is not a threading.Event, because a second signal could interrupt the first one's handler while that holds the
    event's lock.
    """

    def __init__(self) -> None:
        self._is_signaled = False
        # Windows does not change the parent's ID when the parent ends.
        self._parent_id = None if sys.platform == "win32" else os.environ.get(PARENT_ID_VARIABLE)

    @property
    def is_requested(self) -> bool:
        """Whether `request_stop` was called, or the process that started this one as its service has ended."""
        return self._is_signaled or (self._parent_id is not None and self._parent_id != str(os.getppid()))

    def request_stop(self, *_signal_arguments: object) -> None:
        """Sets `is_requested`. It can be installed as a signal handler."""
        self._is_signaled = True


@contextmanager
def defer_stop_signals() -> Iterator[StopRequest]:
    """Yields a `StopRequest` that stop signals set, instead of interrupting the block.

    The handlers stay installed after the block, so that a repeated signal cannot interrupt the process's exit.
    """
    request = StopRequest()
    block_finished = threading.Event()
    for stop_signal in _DEFERRED_SIGNALS:
        is_under_nohup = stop_signal.name == "SIGHUP" and signal.getsignal(stop_signal) is signal.SIG_IGN
        if not is_under_nohup:
            signal.signal(stop_signal, request.request_stop)
    with ExitStack() as stack:
        if sys.platform == "win32":
            import ctypes

            # When its console is closed, Windows ends a process as soon as this handler returns, which is before a
            # signal handler could run.
            @ctypes.WINFUNCTYPE(ctypes.c_int, ctypes.c_ulong)
            def handle_console_event(_event_type: int) -> bool:
                request.request_stop()
                return block_finished.wait()

            ctypes.windll.kernel32.SetConsoleCtrlHandler(handle_console_event, True)
            stack.callback(ctypes.windll.kernel32.SetConsoleCtrlHandler, handle_console_event, False)
        stack.callback(block_finished.set)
        yield request

"""Reports a run's progress to a caller that is not a terminal."""

import enum
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from pipeline.training.result import Outcome


class Phase(enum.StrEnum):
    """The phases of a run that follow reading its data, in order."""

    TRAINING = enum.auto()
    EXPORTING = enum.auto()
    EVALUATING = enum.auto()
    PUBLISHING = enum.auto()  # includes the comparison with the current version
    REPORTING = enum.auto()


class RunProgress(NamedTuple):
    """A run's phase, and the completed fraction of that phase."""

    phase: Phase
    fraction: float = 0.0
    outcome: Outcome | None = None  # in REPORTING, when it lacks only the report


ProgressListener = Callable[[RunProgress], None]

_listener: ContextVar[ProgressListener | None] = ContextVar("progress_listener", default=None)


@contextmanager
def observe_progress(listener: ProgressListener) -> Iterator[None]:
    """Calls `listener` with the progress of any run within the block."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def report_progress(phase: Phase, fraction: float = 0.0, outcome: Outcome | None = None) -> None:
    """Notifies the listener, if there is one, that `fraction` of `phase` is complete."""
    if listener := _listener.get():
        listener(RunProgress(phase, fraction, outcome))

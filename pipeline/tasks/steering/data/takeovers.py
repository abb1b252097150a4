"""Classifies the rows of a log in which a person took over from a model."""

import enum
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from roadcraft.recording_writer import DriverType

# After this long, a person who took over is no longer reacting to the model's error.
CORRECTION_SECONDS = 10.0


class RowRole(enum.IntEnum):
    """What a row is to training."""

    ORDINARY = enum.auto()  # Any row of a log without takeovers.
    LEAD_IN = enum.auto()  # The model steered, in a log with takeovers or failures.
    FAILURE = enum.auto()  # The last lead-in row before the simulator's own keys interrupted the model.
    CORRECTION = enum.auto()  # A person steered, within `CORRECTION_SECONDS` of the model.
    TAKEOVER = enum.auto()  # A person steered later than that, or with no model before them.


def assign_roles(
    seconds: NDArray[np.float64],
    drivers: NDArray[np.object_],
    is_failure: NDArray[np.bool_],
    stored_drivers: Iterable[DriverType],
    max_interval_seconds: float,
) -> NDArray[np.int64]:
    """Returns the `RowRole` of each row of one log, in driving order.

    Args:
        seconds: Each row's timestamp.
        drivers: Each row's driver.
        is_failure: Whether drivers.jsonl flags each row as a failure.
        stored_drivers: The drivers that drivers.jsonl names. Only a takeover stores a human there.
        max_interval_seconds: A person's row this soon after a model's is a takeover, even without drivers.jsonl.
    """
    is_model = drivers == DriverType.MODEL
    last_model_rows = np.maximum.accumulate(np.where(is_model, np.arange(len(seconds)), -1))
    elapsed_seconds = seconds - seconds[last_model_rows]
    follows_model = (drivers == DriverType.HUMAN) & (last_model_rows >= 0) & (elapsed_seconds > 0)
    has_transition = (follows_model & (elapsed_seconds <= max_interval_seconds)).any()
    if not (has_transition or is_failure.any() or DriverType.HUMAN in stored_drivers):
        return np.full(len(seconds), RowRole.ORDINARY, np.int64)
    return np.select(
        [is_model & is_failure, is_model, follows_model & (elapsed_seconds <= CORRECTION_SECONDS)],
        [RowRole.FAILURE, RowRole.LEAD_IN, RowRole.CORRECTION],
        RowRole.TAKEOVER,
    )

"""Converts logged steering, in any unit and about any center, to a fraction of full lock."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.data.diagnostics import Diagnostic, pluralize
from pipeline.data.tables import TableError
from pipeline.tasks.steering.data.log import RANGE_TOLERANCE, LogRow, RowError, validate_value

# A joystick with a trim or a sensitivity factor exceeds full lock by up to this factor. More implies another unit.
_MAX_OVERSHOOT = 1.2
# These exclude isolated corrupt values from the range of a log.
_RANGE_QUANTILES = (0.02, 0.5, 0.98)
# The largest distance from a servo's center to the median steering, as a fraction of its deflection.
_MAX_MEDIAN_OFFSET = 0.25
_MIN_ROWS_TO_DETECT_OFFSET = 20
_NEAR_ZERO_FRACTION = 0.1  # Of the largest magnitude.
_MIN_MODE_FRACTION = 0.2


class SteeringScale(NamedTuple):
    """The values of --full_scale and --steering_center. A `center` of None is inferred for each log."""

    full_scale: float = 1
    center: float | None = None


DEFAULT_SCALE = SteeringScale()


class _Servo(NamedTuple):
    """A standard unit of servo commands."""

    center: float
    deflection: float  # From the center to full lock.
    max_value: float


# Degrees and microseconds, by their center.
_SERVOS = {servo.center: servo for servo in (_Servo(90, 90, 180), _Servo(1500, 500, 2500))}


class NormalizedRows(NamedTuple):
    """The result of `normalize_steering`."""

    rows: list[LogRow]
    errors: dict[int, str]  # The message of each corrupt row, by line number.
    diagnostics: list[Diagnostic]


def _detect_servo(values: NDArray[np.float64]) -> _Servo | None:
    """Returns the servo unit in whose range `values` lie, and near whose center most of them are, or None."""
    if not len(values):
        return None
    low, median, high = np.quantile(values, _RANGE_QUANTILES, method="nearest")
    for servo in _SERVOS.values():
        is_centered = abs(median - servo.center) <= _MAX_MEDIAN_OFFSET * servo.deflection
        if is_centered and low >= 0 and high <= servo.max_value:
            return servo
    return None


def normalize_steering(
    rows: list[LogRow], scale: SteeringScale, log_name: str, row_noun: str = "line", is_zero_centered: bool = False
) -> NormalizedRows:
    """Scales the logged steering of `rows` to [-1, 1]. A value beyond full lock is clipped and counted.

    Args:
        rows: All rows of one log.
        scale: The user's flags.
        log_name: The log's name in diagnostics.
        row_noun: What a row's `line_number` counts, for messages.
        is_zero_centered: Whether the log's format defines 0 as straight ahead for values within [-1, 1].

    Raises:
        TableError: If the steering's center or unit is neither given by `scale` nor evident from the values.
    """
    values = np.array([row.steering for row in rows])
    center = _infer_center(values, is_zero_centered) if scale.center is None else scale.center
    deflection = _compute_deflection(scale.full_scale, center)
    has_default_unit = not center and abs(deflection) == 1
    normalized_rows = []
    errors = {}
    clipped_values = []
    for row in rows:
        fraction = (row.steering - center) / deflection + 0.0  # Adding 0.0 converts -0.0 to 0.0.
        if abs(fraction) > 1:
            if has_default_unit and abs(fraction) > _MAX_OVERSHOOT:
                try:
                    validate_value("steering", row.steering)
                except RowError as error:
                    errors[row.line_number] = str(error)
                    continue
                except TableError as error:
                    raise TableError(f"{row_noun} {row.line_number}: {error}") from None
            if abs(fraction) > 1 + RANGE_TOLERANCE:
                clipped_values.append(row.steering)
            fraction = math.copysign(1, fraction)
        normalized_rows.append(row if fraction == row.steering != 0 else row._replace(steering=fraction))

    diagnostics = []
    if center:
        message = (
            f"In {log_name}: a steering of {center:g} is read as straight ahead, and {center + deflection:g} as full "
            "lock to the right."
        )
        advice = "If it is not, set --steering_center and --full_scale, which is negative if larger values turn left."
        diagnostics.append(Diagnostic(message, advice))
    if clipped_values:
        extreme_value = max(clipped_values, key=lambda value: abs(value - center))
        message = (
            f"In {log_name}: {pluralize(len(clipped_values), 'angle')} beyond --full_scale, up to {extreme_value:g}."
        )
        diagnostics.append(Diagnostic(message, "They are read as full lock."))
    return NormalizedRows(normalized_rows, errors, diagnostics)


def _infer_center(values: NDArray[np.float64], is_zero_centered: bool) -> float:
    if servo := _detect_servo(values):
        return servo.center
    if len(values) < _MIN_ROWS_TO_DETECT_OFFSET:
        return 0
    low, median, high = np.quantile(values, _RANGE_QUANTILES, method="nearest").tolist()
    min_magnitude, max_magnitude = sorted((abs(low), abs(high)))
    if low == high or low < 0 < high or (is_zero_centered and max_magnitude <= _MAX_OVERSHOOT):
        return 0
    # Keyboard steering from 0 to 255 reaches 0 at full lock, but rests in the middle of its range.
    rests_at_midrange = (
        abs(median - low / 2 - high / 2) <= 0.01 * (high - low) and np.mean(values == median) >= _MIN_MODE_FRACTION
    )
    if min_magnitude > _NEAR_ZERO_FRACTION * max_magnitude or rests_at_midrange:
        raise TableError(
            f"the steering runs from {low:g} to {high:g} with a median of {median:g}, so straight ahead does not "
            "appear to be 0. Set --steering_center to the value for straight ahead (0 if the car only turned one "
            "way), and --full_scale to that of full lock to the right"
        )
    return 0


def _compute_deflection(full_scale: float, center: float) -> float:
    """Returns the signed difference between the logged value of full lock to the right and `center`.

    The magnitude of `full_scale` is the upper limit of the steering if it exceeds `center`, and otherwise the distance
    to that limit. Its sign is the polarity.
    """
    magnitude = abs(full_scale)
    if magnitude == 1 and abs(center) >= 1:
        if center not in _SERVOS:
            raise TableError(f"--steering_center={center:g} needs --full_scale, the steering at full lock to the right")
        magnitude = _SERVOS[center].deflection
    elif magnitude > center > 0:
        magnitude -= center
    return math.copysign(magnitude, full_scale)

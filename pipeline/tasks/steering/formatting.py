"""Formats speeds, distances, rig differences and calibration issues for messages and reports.

A scale-normalized rig has no real mph or meters, so its quantities are given in seconds, camera heights and fractions
of the recorded pace.
"""

from pipeline.tasks.steering.calibration.checks import CalibrationIssue, CalibrationIssueType
from pipeline.tasks.steering.calibration.rig import METERS_PER_SECOND_PER_MPH, Rig, RigDifference, RigQuantity

_SPEED_UNITS_PER_MPH = {"km/h": 1.609, "m/s": 0.447}
_RIG_QUANTITY_TEMPLATES = {
    RigQuantity.FRAME_SHAPE: "frames of {0[0]}x{0[1]}, against {1[0]}x{1[1]}",
    RigQuantity.HORIZON_ROW: "a horizon at row {:.0f}, against {:.0f}",
    RigQuantity.ROAD_SCALE: "a focal length times camera height of {:.0f}, against {:.0f}",
    RigQuantity.TURN_SCALE: "a turn, in pixels per meter at full lock, of {:.0f}, against {:.0f}",
    RigQuantity.CURVATURE_SCALE: "an apparent curvature at full lock of {:.0f}, against {:.0f}",
}
_ISSUE_TEMPLATES = {
    CalibrationIssueType.NOT_MEASURED: "--nomeasure_rig left it unchecked",
    CalibrationIssueType.TOO_LITTLE_DRIVING: "there is too little driving to measure the camera and the car",
    CalibrationIssueType.GROUND_NOT_TRACKED: "the ground cannot be tracked from one frame to the next",
    CalibrationIssueType.STEERING_NOT_CORRELATED: "the frames do not show how the car responds to its steering",
    CalibrationIssueType.FLAGS_DIFFER: "the flags give {difference} in the frames",
    CalibrationIssueType.CAMERAS_SWAPPED: "the left and right cameras are swapped",
    CalibrationIssueType.LEFT_CAMERA_MISPLACED: "the left camera's frames were not taken left of the center camera's",
    CalibrationIssueType.RIGHT_CAMERA_MISPLACED: (
        "the right camera's frames were not taken right of the center camera's"
    ),
    CalibrationIssueType.STEERING_NEGATED: (
        "the steering's sign is flipped: the car turns left where it is positive, but positive must be to the right. "
        "If that is this car's convention, give a negative --full_scale"
    ),
    CalibrationIssueType.STEERING_AND_THROTTLE_SWAPPED: (
        "the car turns with the throttle column, not with the steering column: they are swapped"
    ),
    CalibrationIssueType.STEERING_UNRELATED: "the car turns, but not as the steering column says",
    CalibrationIssueType.SPEED_MISMATCH: (
        "the speed column is {ratio:.2g} times the speed in the frames{unit}; it must be in mph"
    ),
    CalibrationIssueType.FLAGS_CONTRADICTED: "the flags and the frames disagree: {difference} in the frames",
}


def format_speed(mph: float, rig: Rig) -> str:
    if not rig.profile.is_scale_normalized:
        return f"{mph:g} mph"
    return "the recorded pace" if mph >= rig.nominal_speed else f"{mph / rig.nominal_speed:.0%} of the recorded pace"


def format_distance(meters: float, rig: Rig) -> str:
    """Formats a distance along the road."""
    if rig.profile.is_scale_normalized:
        return f"{meters / (rig.nominal_speed * METERS_PER_SECOND_PER_MPH):.0f} s"
    return f"{meters / 1000:.1f} km" if meters >= 300 else f"{meters:.0f} m"


def format_offset(meters: float, rig: Rig, digits: int = 2) -> str:
    """Formats a distance across the road."""
    if rig.profile.is_scale_normalized:
        return f"{meters / rig.camera_height:.{digits}f} camera heights"
    return f"{meters:.{digits}f} m"


def format_scale_note(rig: Rig) -> str:
    """Returns a sentence, with a leading space, on what the meters of a scale-normalized rig mean."""
    if not rig.profile.is_scale_normalized:
        return ""
    return f" Meters here are those of the car scaled until its camera is {Rig.camera_height} m above the road."


def format_rig_difference(difference: RigDifference) -> str:
    return _RIG_QUANTITY_TEMPLATES[difference.quantity].format(difference.value, difference.other_value)


def format_calibration_issue(issue: CalibrationIssue) -> str:
    """Returns a clause that names the cause."""
    ratio = issue.speed_ratio or 0
    units = [f", as in {unit}" for unit, factor in _SPEED_UNITS_PER_MPH.items() if abs(ratio / factor - 1) < 0.15]
    difference = format_rig_difference(issue.difference) if issue.difference else None
    return _ISSUE_TEMPLATES[issue.type].format(ratio=ratio, unit="".join(units), difference=difference)

"""Evaluates a steering model in closed loop, on recordings or on built-in circuits, and decides the verdict.

The results are numbers and enums, which report.py formats. docs/driving.md says how well the verdict predicts.
"""

import enum
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.data.duplicates import has_training_overlap
from pipeline.evaluation.metrics import Status
from pipeline.tasks.steering.calibration.calibrate import Calibration, RigSource
from pipeline.tasks.steering.calibration.checks import CalibrationIssueType
from pipeline.tasks.steering.calibration.rig import FloatArray, Rig, RigDifference
from pipeline.tasks.steering.data.recording import CENTER, Recording
from pipeline.tasks.steering.dataset import ReplayLog, SteeringDataset
from pipeline.tasks.steering.models import SteeringModel, make_policy, validate_frame_shape
from pipeline.tasks.steering.sampling import PATH_STEP_METERS, compute_curve_sharpness, compute_path_headings
from pipeline.tasks.steering.sim.circuit import Circuit
from pipeline.tasks.steering.sim.closed_loop import (
    MAX_RECOVERY_FAILURE_RATE,
    ClosedLoopResult,
    ViewCheck,
    check_synthetic_views,
    compute_recovery_failure_rate,
    list_test_speeds,
    run_speed_sweep,
)
from pipeline.tasks.steering.sim.environment import (
    Action,
    DelayedEnvironment,
    Observation,
    Rollout,
    run_rollout,
    steer_straight,
)
from pipeline.tasks.steering.sim.replay import ReplayEnvironment, Segment, compute_target_offset
from pipeline.tasks.steering.sim.track import MAX_SPEED_MPH, Lap, compute_safe_speed
from roadcraft.concurrency import map_parallel
from roadcraft.images import BgrImage
from roadcraft.progress import open_frame_counter
from roadcraft.recording_writer import DriverType

MIN_METERS_TO_PASS = 250  # at a longitudinal scale of 1

# The recovery test stands in for a long drive. This one bounds the departures to 1 per km, with 95% confidence.
_MIN_METERS_WITHOUT_RECOVERY = 3000
_MIN_SECONDS_TO_PASS_ON_CIRCUITS = 20
_MAX_INCIDENT_FRACTION = 0.25
_FAILURE_LEAD_SECONDS = 2  # A failure location starts this long before its first departure.
_MIN_THROTTLE_ROWS = 40
_MAX_CONSTANT_STD = 1e-4
# The bridge rounds a command to four places, and another machine's arithmetic differs slightly.
_SAME_STEERING_TOLERANCE = 1e-3
# A cross-track error is worse than another once it exceeds this multiple of it, plus these meters.
_CROSS_TRACK_FACTOR = 1.25
_CROSS_TRACK_MARGIN = 0.05


class VerdictReason(enum.Enum):
    """Why a model got its status."""

    KEEPS_TO_ROAD = enum.auto()
    LEAVES_ROAD = enum.auto()
    OSCILLATES = enum.auto()
    DOES_NOT_RECOVER = enum.auto()
    TOO_LITTLE_DRIVING = enum.auto()
    TRAINING_FRAMES = enum.auto()
    UNCERTAIN_RIG = enum.auto()
    MODEL_DRIVEN = enum.auto()
    TOO_MANY_INCIDENTS = enum.auto()
    UNFAITHFUL_VIEWS = enum.auto()
    GUESSED_INPUT = enum.auto()
    NAN_OUTPUT = enum.auto()
    CONSTANT_OUTPUT = enum.auto()
    NO_BETTER_THAN_STRAIGHT = enum.auto()

    @property
    def status(self) -> Status:
        if self is VerdictReason.KEEPS_TO_ROAD:
            return Status.GOOD
        if self in (VerdictReason.LEAVES_ROAD, VerdictReason.OSCILLATES, VerdictReason.DOES_NOT_RECOVER):
            return Status.DOUBTFUL
        if self in (VerdictReason.NAN_OUTPUT, VerdictReason.CONSTANT_OUTPUT, VerdictReason.NO_BETTER_THAN_STRAIGHT):
            return Status.BAD
        return Status.UNKNOWN


@dataclass(frozen=True)
class DrivingEvaluation:
    """A model's closed-loop result on one log or one set of circuits, and the verdict that follows."""

    reason: VerdictReason
    rig: Rig
    closed_loop: ClosedLoopResult | None  # None if the recorded car never moves
    straight_rollout: Rollout | None  # the trivial policy's, under the same conditions

    @property
    def status(self) -> Status:
        return self.reason.status

    @property
    def passed_speed(self) -> float | None:
        """The mph up to which a good verdict holds."""
        return self.closed_loop.speed if self.closed_loop and self.status == Status.GOOD else None


@dataclass(frozen=True, kw_only=True)
class LogEvaluation(DrivingEvaluation):
    """A `DrivingEvaluation` on one log, with the open-loop predictions and the further tests."""

    log_name: str
    recording: Recording  # the evaluated rows, to which the rollout's row indices refer
    calibration: Calibration
    predictions: dict[str, NDArray[Any]]  # for each row, by output name
    segments: Sequence[Segment]  # those that were driven
    incident_meters: float  # not driven, because of the driver's incidents
    unseen_meters: float  # driven on segments without any of the model's training frames
    rig_difference: RigDifference | None  # between the model's rig and the log's
    view_check: ViewCheck | None
    recovery_failure_rate: float | None = None  # None if the verdict was decided without it
    is_inconclusive: bool = False  # It supports no verdict and shows nothing wrong, so the other logs decide.

    @property
    def meters(self) -> float:
        return sum(segment.meters for segment in self.segments)

    @property
    def has_training_frames(self) -> bool:
        return self.unseen_meters < self.meters

    @property
    def measured_edge_fraction(self) -> float:
        """The fraction of the driven frames at which both of the road's edges were found."""
        return float(np.concatenate([segment.edges.is_measured for segment in self.segments]).mean())


@dataclass(frozen=True)
class RecordingEvaluation:
    """A model's evaluation on each log of a dataset."""

    model: SteeringModel
    logs: Sequence[LogEvaluation]

    @cached_property
    def worst_log(self) -> LogEvaluation:
        """The log that sets the verdict."""

        def compute_severity(log: LogEvaluation) -> tuple[float, ...]:
            status_rank = (Status.GOOD, Status.UNKNOWN, Status.DOUBTFUL, Status.BAD).index(log.status)
            departure_rate = log.closed_loop.departure_rate if log.closed_loop else 0
            return -1 if log.is_inconclusive else status_rank, -(log.passed_speed or 0), departure_rate

        return max(self.logs, key=compute_severity)

    @property
    def status(self) -> Status:
        return self.worst_log.status


class RankingMetric(enum.Enum):
    """The closed-loop metrics by which two models are ranked, in order of precedence."""

    DEPARTURES = enum.auto()
    CLEAN_SPEED = enum.auto()  # 0 if a model oscillates at every speed
    RECOVERY_FAILURE_RATE = enum.auto()
    CROSS_TRACK_ERROR = enum.auto()


class Regression(NamedTuple):
    """The first metric in which a new model is worse than the current one."""

    metric: RankingMetric
    new_value: float
    current_value: float


class FailureLocation(NamedTuple):
    """A range of log lines in which the car left the road, with the lines that led there."""

    first_line: int
    last_line: int
    departure_count: int


class ThrottleScore(NamedTuple):
    """A model's mean throttle on the straightest and the sharpest quarter of the road, and its open-loop error."""

    straight_mean: float
    curve_mean: float
    mae: float | None  # None if no throttle was recorded


def evaluate_on_recordings(
    model: SteeringModel, dataset: SteeringDataset, is_evaluated: NDArray[np.bool_] | None = None
) -> RecordingEvaluation:
    """Evaluates `model` on each log of `dataset` separately, within the row mask `is_evaluated` if it is given."""
    replay_logs = dataset.get_replay_logs(is_evaluated)
    logs = []
    for log_number, replay_log in enumerate(replay_logs, start=1):
        validate_frame_shape(model, replay_log.calibration.rig, replay_log.log_name)
        with open_frame_counter(f"Evaluating on recording {log_number} of {len(replay_logs)}") as frame_counter:
            log = _evaluate_log(model, replay_log, frame_counter.update)
        if log.is_inconclusive and log.closed_loop and log.closed_loop.rollout.departures:
            # Departures are expected in a log of short recoveries, but in a part of a longer drive they are a warning.
            log = replace(log, is_inconclusive=not _select_long_segments(replay_log.log_segments))
        logs.append(log)
    return RecordingEvaluation(model, logs)


def evaluate_on_circuits(model: SteeringModel, circuits: Sequence[Circuit], rig: Rig) -> DrivingEvaluation:
    """Drives a lap of each of `circuits` at a constant speed, with each command one frame late."""

    def make_laps(speed: float) -> list[Lap]:
        return [Lap(circuit, rig, speed=speed) for circuit in circuits]

    safe_speeds = (compute_safe_speed(circuit, circuit.curvatures) for circuit in circuits)
    speeds = list_test_speeds(min(rig.nominal_speed or MAX_SPEED_MPH, *safe_speeds))
    result = run_speed_sweep(
        lambda speed: [*map(DelayedEnvironment, make_laps(speed))], make_policy(model), speeds, rig
    )
    evaluation = evaluate_circuit_result(result, make_laps(result.speed))
    return replace(evaluation, reason=_qualify_guessed_input(model, evaluation.reason))


def evaluate_circuit_result(result: ClosedLoopResult, fresh_laps: Sequence[Lap]) -> DrivingEvaluation:
    """Returns the verdict on `result`. `fresh_laps` are undriven copies of its environments, for the baseline."""
    straight_rollout = run_rollout(fresh_laps, steer_straight)
    reason = _classify_closed_loop_result(result, straight_rollout)
    if not all(math.isfinite(step.steering) for step in result.rollout.steps):
        reason = VerdictReason.NAN_OUTPUT
    elif reason.status == Status.GOOD and result.rollout.seconds < _MIN_SECONDS_TO_PASS_ON_CIRCUITS:
        reason = VerdictReason.TOO_LITTLE_DRIVING
    return DrivingEvaluation(reason, result.rig, result, straight_rollout)


def rank_failure_locations(log: LogEvaluation) -> list[FailureLocation]:
    """Groups departures that are close in time, and returns the groups with the most departures first."""
    departures = log.closed_loop.rollout.departures if log.closed_loop else []
    rows = np.array([step.row for step in departures], int)
    if not len(rows):
        return []
    seconds = log.recording.seconds
    locations = []
    for group in np.split(rows, np.flatnonzero(np.abs(np.diff(seconds[rows])) > 2 * _FAILURE_LEAD_SECONDS) + 1):
        segment = next(segment for segment in log.segments if group[0] in segment.rows)
        first_row = segment.rows[np.searchsorted(seconds[segment.rows], seconds[group[0]] - _FAILURE_LEAD_SECONDS)]
        lines = log.recording.line_number[first_row : group[-1] + 1]
        locations.append(FailureLocation(int(lines.min()), int(lines.max()), len(group)))
    return sorted(locations, key=lambda location: -location.departure_count)


def score_throttle(log: LogEvaluation) -> ThrottleScore | None:
    """Returns None if the model has no throttle, or the log too little driving to tell curves from straights."""
    if "throttle" not in log.predictions:
        return None
    step_meters = PATH_STEP_METERS * log.rig.profile.longitudinal_scale
    sharpness = compute_curve_sharpness(compute_path_headings(log.recording, step_meters))
    is_scored = np.isfinite(sharpness) & np.isfinite(log.predictions["throttle"])
    if is_scored.sum() < _MIN_THROTTLE_ROWS:
        return None
    throttle = log.predictions["throttle"][is_scored]
    straightest, *_, sharpest = np.array_split(throttle[np.argsort(sharpness[is_scored])], 4)
    errors = np.abs(throttle - log.recording.throttle[is_scored])
    errors = errors[np.isfinite(errors)]
    return ThrottleScore(
        float(straightest.mean()), float(sharpest.mean()), float(errors.mean()) if len(errors) else None
    )


def find_regression(new: RecordingEvaluation, current: RecordingEvaluation) -> Regression | None:
    """Returns the deciding metric if `new` drives the same logs worse than `current`, and otherwise None."""
    if current.status == Status.BAD:
        return None
    # A log of short recoveries starts off the road, so it ranks nothing.
    indices = [index for index, log in enumerate(new.logs) if log.closed_loop and not log.is_inconclusive]
    if not indices:
        return None
    new_values = _compute_ranking_metrics([new.logs[index] for index in indices])
    current_values = _compute_ranking_metrics([current.logs[index] for index in indices])
    for metric in RankingMetric:
        regression = Regression(metric, new_values[metric], current_values[metric])
        if metric is RankingMetric.CROSS_TRACK_ERROR:
            is_worse = regression.new_value > _CROSS_TRACK_FACTOR * regression.current_value + _CROSS_TRACK_MARGIN
            return regression if is_worse else None
        costs = [regression.new_value, regression.current_value]
        if metric is RankingMetric.CLEAN_SPEED:
            costs = [-speed for speed in costs]
        elif metric is RankingMetric.RECOVERY_FAILURE_RATE:
            costs = [rate > MAX_RECOVERY_FAILURE_RATE for rate in costs]
        if costs[0] != costs[1]:
            return regression if costs[0] > costs[1] else None
    return None


def _compute_ranking_metrics(logs: Sequence[LogEvaluation]) -> dict[RankingMetric, float]:
    results = [log.closed_loop for log in logs if log.closed_loop]
    rollout = Rollout([episode for result in results for episode in result.rollout.episodes])
    return {
        RankingMetric.DEPARTURES: len(rollout.departures),
        RankingMetric.CLEAN_SPEED: min(result.speed if result.is_clean else 0 for result in results),
        RankingMetric.RECOVERY_FAILURE_RATE: max(log.recovery_failure_rate or 0 for log in logs),
        RankingMetric.CROSS_TRACK_ERROR: rollout.cross_track_error,
    }


def _evaluate_log(model: SteeringModel, replay_log: ReplayLog, count_frames: Callable[[int], object]) -> LogEvaluation:
    """Evaluates `model` on `replay_log`, and calls `count_frames` with the size of each batch that the model runs."""
    recording = replay_log.recording
    calibration = replay_log.calibration
    model_policy = make_policy(model)

    def run_policy(observations: Sequence[Observation]) -> Sequence[Action]:
        count_frames(len(observations))
        return model_policy(observations)

    def predict_steering(images: Sequence[BgrImage]) -> FloatArray:
        count_frames(len(images))
        return model.predict_images(images)["steering"]

    def is_unseen(segment: Segment) -> bool:
        return not (model.card and has_training_overlap(model.card, recording.images[segment.rows, CENTER]))

    rig = calibration.rig
    long_segments = _select_long_segments(replay_log.segments)
    segments = long_segments or replay_log.segments
    closed_loop = straight_rollout = view_check = None
    if segments:
        map_parallel(lambda segment: segment.edges, segments, chunk_size=1)
        max_speed = min(calibration.cornering_speed, max(MAX_SPEED_MPH, np.nanquantile(recording.speed, 0.9)))
        speeds = rig.profile.test_speeds_mph or list_test_speeds(max_speed)

        target_offset = compute_target_offset(segments)

        def make_environments(speed: float) -> list[ReplayEnvironment]:
            return [ReplayEnvironment(segment, speed, target_offset) for segment in segments]

        closed_loop = run_speed_sweep(make_environments, run_policy, speeds, rig)
        straight_rollout = run_rollout(make_environments(closed_loop.speed), steer_straight)
        view_check = check_synthetic_views(segments, predict_steering)

    log = LogEvaluation(
        reason=VerdictReason.KEEPS_TO_ROAD,
        rig=rig,
        closed_loop=closed_loop,
        straight_rollout=straight_rollout,
        log_name=replay_log.log_name,
        recording=recording,
        calibration=calibration,
        predictions=model.predict(recording.images[:, CENTER]),
        segments=segments,
        incident_meters=replay_log.incident_meters,
        unseen_meters=sum(segment.meters for segment in segments if is_unseen(segment)),
        rig_difference=None if calibration.source == RigSource.ASSUMED else model.rig.find_difference(rig),
        view_check=view_check,
    )
    count_frames(len(recording))
    reason = _find_failure_reason(log, has_long_segments=bool(long_segments))
    if not reason:
        recovery_failure_rate = compute_recovery_failure_rate(replay_log.log_segments, predict_steering)
        log = replace(log, recovery_failure_rate=recovery_failure_rate)
        reason = _qualify_clean_result(log)
    is_inconclusive = reason in (VerdictReason.TOO_LITTLE_DRIVING, VerdictReason.TRAINING_FRAMES)
    return replace(log, reason=_qualify_guessed_input(model, reason), is_inconclusive=is_inconclusive)


def _qualify_guessed_input(model: SteeringModel, reason: VerdictReason) -> VerdictReason:
    """A result under an unconfirmed guess at the preprocessing may not be that of the model as its author runs it."""
    return VerdictReason.GUESSED_INPUT if model.is_input_guessed and reason.status != Status.UNKNOWN else reason


def _select_long_segments(segments: Sequence[Segment]) -> list[Segment]:
    """Returns the segments that are long enough to evaluate, or none if most of the driving is in short bursts."""
    long_segments = [segment for segment in segments if segment.meters >= segment.rig.profile.min_segment_meters]
    long_meters = sum(segment.meters for segment in long_segments)
    return long_segments if 3 * long_meters > sum(segment.meters for segment in segments) else []


def _find_failure_reason(log: LogEvaluation, has_long_segments: bool) -> VerdictReason | None:
    """Returns None if the closed-loop result is clean and the log is valid evidence of where the road is."""
    predicted = log.predictions["steering"]
    steps = log.closed_loop.rollout.steps if log.closed_loop else []
    if not np.isfinite([*predicted, *(step.steering for step in steps)]).all():
        return VerdictReason.NAN_OUTPUT
    if len(predicted) > 1 and predicted.std() < _MAX_CONSTANT_STD:
        return VerdictReason.CONSTANT_OUTPUT
    is_own_steering = np.mean(np.abs(predicted - log.recording.steering) < _SAME_STEERING_TOLERANCE) > 0.95
    if is_own_steering or np.mean(log.recording.driver == DriverType.MODEL) > 0.5:
        return VerdictReason.MODEL_DRIVEN
    uncertainty = log.calibration.uncertainty
    if uncertainty and uncertainty.type is not CalibrationIssueType.TOO_LITTLE_DRIVING:
        return VerdictReason.UNCERTAIN_RIG
    if uncertainty or not (has_long_segments and log.closed_loop and log.straight_rollout):
        return VerdictReason.TOO_LITTLE_DRIVING
    reason = _classify_closed_loop_result(log.closed_loop, log.straight_rollout)
    return None if reason.status == Status.GOOD else reason


def _qualify_clean_result(log: LogEvaluation) -> VerdictReason:
    """Returns KEEPS_TO_ROAD only if the further tests pass, and the clean result is enough evidence."""
    min_meters = MIN_METERS_TO_PASS * log.rig.profile.longitudinal_scale
    if log.incident_meters > _MAX_INCIDENT_FRACTION * (log.meters + log.incident_meters) and log.meters >= min_meters:
        return VerdictReason.TOO_MANY_INCIDENTS
    if log.meters < min_meters:
        return VerdictReason.TOO_LITTLE_DRIVING
    is_proven = log.unseen_meters >= _MIN_METERS_WITHOUT_RECOVERY * log.rig.profile.longitudinal_scale
    if (log.recovery_failure_rate or 0) > MAX_RECOVERY_FAILURE_RATE and not is_proven:
        return VerdictReason.DOES_NOT_RECOVER
    if log.view_check and not log.view_check.is_faithful:
        return VerdictReason.UNFAITHFUL_VIEWS
    if log.unseen_meters < min_meters:
        return VerdictReason.TRAINING_FRAMES
    return VerdictReason.KEEPS_TO_ROAD


def _classify_closed_loop_result(result: ClosedLoopResult, straight_rollout: Rollout) -> VerdictReason:
    if result.is_clean:
        return VerdictReason.KEEPS_TO_ROAD
    model_cost, straight_cost = (
        (len(rollout.departures), rollout.cross_track_error) for rollout in (result.rollout, straight_rollout)
    )
    if model_cost >= straight_cost:
        return VerdictReason.NO_BETTER_THAN_STRAIGHT
    return VerdictReason.OSCILLATES if result.is_oscillating else VerdictReason.LEAVES_ROAD

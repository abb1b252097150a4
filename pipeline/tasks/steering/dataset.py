"""Loads the recordings that --data names, and calibrates each log's rig."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.data.diagnostics import Diagnostic, pluralize
from pipeline.tasks.steering.calibration.calibrate import Calibration, RigSource, assume_calibration, calibrate
from pipeline.tasks.steering.calibration.checks import CalibrationIssue, CalibrationIssueType
from pipeline.tasks.steering.calibration.measurement import CalibrationLog
from pipeline.tasks.steering.calibration.rig import SIMULATOR_RIG, FloatArray, Rig
from pipeline.tasks.steering.config import CalibrationConfig, validate_rig
from pipeline.tasks.steering.data.reader import read_recordings
from pipeline.tasks.steering.data.recording import Recording
from pipeline.tasks.steering.formatting import format_calibration_issue, format_rig_difference
from pipeline.tasks.steering.sim.incidents import Incident, find_incidents
from pipeline.tasks.steering.sim.replay import Segment, find_replay_segments
from pipeline.tasks.steering.sim.track import record_laps
from roadcraft.concurrency import map_parallel
from roadcraft.errors import UserError
from roadcraft.filesystem import create_temp_directory
from roadcraft.preload import call_with_preload

BUILTIN = "builtin"  # the --data source that stands for synthetic laps of the built-in track

# A shorter log's rig is compared with twice the tolerance.
_MIN_ROWS_FOR_PRECISE_RIG = 300
_MIN_LONG_ROW_COUNT = 1000  # Calibration reads its full sample of frames from this many.
_INCIDENT_RECOVERY_SECONDS = 1.5
_OVERRIDE_HINT = "If the measurement is wrong, give --nomeasure_rig"


class ReplayLog(NamedTuple):
    """The rows of one log on which models are evaluated. Its segments cache what does not depend on the model."""

    log_name: str
    recording: Recording
    calibration: Calibration
    segments: list[Segment]  # of `recording`, without the driver's incidents
    log_segments: list[Segment]  # of the whole log, without the driver's incidents
    incident_meters: float  # driven in `recording` during those incidents


@dataclass(frozen=True)
class SteeringDataset:
    """A recording with the calibration of each of its logs."""

    recording: Recording  # with the calibrated rigs and speeds
    calibrations: dict[str, Calibration]  # by log name
    mean_logged_speed: float | None = None  # mph as recorded; None if no log has a speed
    _replay_logs: dict[bytes, list[ReplayLog]] = field(default_factory=dict, init=False, repr=False, compare=False)

    @cached_property
    def main_calibration(self) -> Calibration:
        """The calibration of the longest log that could be measured."""
        return max(
            ((calibration, len(log)) for _, log, calibration in self.iterate_logs()),
            key=lambda item: (item[0].source != RigSource.ASSUMED, item[1]),
        )[0]

    @cached_property
    def incidents(self) -> list[Incident]:
        return find_incidents(self.recording)

    def get_replay_logs(self, is_evaluated: NDArray[np.bool_] | None = None) -> list[ReplayLog]:
        """Returns each log that has rows in the mask `is_evaluated`, by default all. The result is cached."""
        if is_evaluated is None:
            is_evaluated = np.ones(len(self.recording), bool)
        key = is_evaluated.tobytes()
        if key not in self._replay_logs:
            self._replay_logs[key] = list(self._build_replay_logs(is_evaluated))
        return self._replay_logs[key]

    def _build_replay_logs(self, is_evaluated: NDArray[np.bool_]) -> Iterator[ReplayLog]:
        recording = self.recording
        is_incident = np.zeros(len(recording), bool)
        for incident in self.incidents:
            # What follows an incident is worth training on, but starts from a pose that no model is to blame for.
            last_row = incident.rows[-1]
            elapsed_seconds = recording.seconds - recording.seconds[last_row]
            is_incident |= (
                (elapsed_seconds > 0)
                & (elapsed_seconds < _INCIDENT_RECOVERY_SECONDS)
                & (recording.log_name == recording.log_name[last_row])
            )
            is_incident[incident.rows] = True
        for log_name, calibration in self.calibrations.items():
            is_in_log = recording.log_name == log_name
            rows = is_in_log & is_evaluated
            if not rows.any():
                continue
            log = recording.select(rows)
            yield ReplayLog(
                log_name,
                log,
                calibration,
                segments=find_replay_segments(log, ~is_incident[rows]),
                log_segments=find_replay_segments(recording, is_in_log & ~is_incident),
                incident_meters=sum(segment.meters for segment in find_replay_segments(log, is_incident[rows])),
            )

    def iterate_logs(self) -> Iterator[tuple[str, Recording, Calibration]]:
        """Yields each log's name, rows and calibration."""
        for log_name, calibration in self.calibrations.items():
            yield log_name, self.recording.select(self.recording.log_name == log_name), calibration

    def replace_recording(self, recording: Recording) -> "SteeringDataset":
        """Returns a dataset of `recording`, whose logs must be among this one's."""
        calibrations = {log_name: self.calibrations[log_name] for log_name in dict.fromkeys(recording.log_name)}
        return SteeringDataset(recording, calibrations, self.mean_logged_speed)

    def select_usable(self) -> "SteeringDataset":
        """Returns the rows with a center frame. Raises UserError if the frames contradict a log."""
        dataset = self.replace_recording(self.recording.select_usable())
        if inconsistency := dataset.format_inconsistency():
            raise UserError(f"{inconsistency}. {_OVERRIDE_HINT}")
        return dataset

    def select_reference(self) -> "SteeringDataset":
        """Returns the dataset without corrections and their lead-ins, unless a model steered every row."""
        is_reference = self.recording.find_reference_rows()
        return self.replace_recording(self.recording.select(is_reference)) if is_reference.any() else self

    def get_shared_rig(self) -> Rig:
        """Returns the rig that a model of all the logs is for. Raises UserError if they have different rigs."""
        shared_rig = self.main_calibration.rig
        for log_name, log, calibration in self.iterate_logs():
            rig = calibration.rig
            if calibration.source == RigSource.ASSUMED:
                rig = shared_rig.resize_frame(*rig.frame_size)
            tolerance = 2 if len(log) < _MIN_ROWS_FOR_PRECISE_RIG else 1
            if difference := rig.find_difference(shared_rig, tolerance):
                raise UserError(
                    f"a model is for one car and camera, but {log_name} has {format_rig_difference(difference)} "
                    "in the other logs"
                )
        return shared_rig

    def format_inconsistency(self) -> str | None:
        """Returns a clause on the first log that its frames contradict, or None."""
        for log_name, calibration in self.calibrations.items():
            if calibration.inconsistency:
                return f"in {log_name}, {format_calibration_issue(calibration.inconsistency)}"
        return None

    def diagnose_calibrations(self) -> Iterator[Diagnostic]:
        for log_name, calibration in self.calibrations.items():
            yield from _diagnose_calibration(log_name, calibration)


def load_dataset(
    sources: Sequence[str],
    config: CalibrationConfig,
    exclude: Sequence[str] = (),
    keeps_marked_rows: bool = False,
    reads_side_cameras: bool = True,
) -> SteeringDataset:
    """Reads and calibrates `sources`, without marked lines and those in `exclude`. It first records any `BUILTIN`."""
    builtin_directory = None
    if BUILTIN in sources:
        builtin_directory = str(create_temp_directory() / BUILTIN)
        record_laps(Path(builtin_directory), config.rig_flags.apply_overrides(SIMULATOR_RIG))
        sources = [builtin_directory if source == BUILTIN else source for source in sources]
    recording = read_recordings(
        sources, config.full_scale, config.steering_center, keeps_marked_rows, reads_side_cameras
    )
    recording = recording.exclude_lines(exclude)

    log_names = list(dict.fromkeys(recording.log_name))
    reference_logs = _match_reference_logs(recording)
    measured_logs = [log_name for log_name in log_names if log_name not in reference_logs]
    is_long = config.measure_rig and not builtin_directory and len(recording) >= _MIN_LONG_ROW_COUNT
    measured = call_with_preload(_calibrate_logs, recording, measured_logs, config, builtin_directory, is_long=is_long)
    calibrations = {
        log_name: measured.get(log_name)
        or _inherit_calibration(measured[reference_logs[log_name]], recording.speed[recording.log_name == log_name])
        for log_name in log_names
    }
    rigs = {log_name: validate_rig(calibration.rig) for log_name, calibration in calibrations.items()}
    speed = recording.speed.copy()
    for log_name, calibration in calibrations.items():
        if calibration.speeds is not None:
            speed[recording.log_name == log_name] = calibration.speeds
    logged_speeds = recording.speed[np.isfinite(recording.speed)]
    mean_logged_speed = float(logged_speeds.mean()) if len(logged_speeds) else None
    return SteeringDataset(dataclasses.replace(recording, rigs=rigs, speed=speed), calibrations, mean_logged_speed)


def _calibrate_logs(
    recording: Recording, log_names: Sequence[str], config: CalibrationConfig, builtin_directory: str | None
) -> dict[str, Calibration]:
    def calibrate_named_log(log_name: str) -> Calibration:
        if builtin_directory and log_name.startswith(builtin_directory):
            return Calibration(config.rig_flags.apply_overrides(SIMULATOR_RIG), RigSource.BUILTIN)
        return calibrate_log(recording.select(recording.log_name == log_name), config)

    return dict(zip(log_names, map_parallel(calibrate_named_log, log_names, chunk_size=1), strict=True))


def _match_reference_logs(recording: Recording) -> dict[str, str]:
    """Maps each log of corrections, which is too short to measure, to the longest other log with its frame size."""
    correction_logs = recording.find_correction_logs()
    if not correction_logs:
        return {}
    row_counts = Counter(recording.log_name)
    other_logs = {
        recording.rigs[log_name].frame_size: log_name
        for log_name in sorted(row_counts, key=row_counts.__getitem__)
        if log_name not in correction_logs
    }
    frame_sizes = {log_name: recording.rigs[log_name].frame_size for log_name in correction_logs}
    return {log_name: other_logs[size] for log_name, size in frame_sizes.items() if size in other_logs}


def _inherit_calibration(reference: Calibration, logged_speeds: FloatArray) -> Calibration:
    """Returns `reference` for another log of the same car, whose typical speed is taken to be the reference's."""
    speeds = None
    if reference.rig.profile.is_scale_normalized and (logged_speeds > 0).any():
        speeds = logged_speeds * reference.rig.nominal_speed / np.median(logged_speeds[logged_speeds > 0])
    return reference._replace(inconsistency=None, speeds=speeds)


def calibrate_log(recording: Recording, config: CalibrationConfig) -> Calibration:
    """Calibrates a `recording` that has one log."""
    log = make_calibration_log(recording)
    if not config.measure_rig:
        return assume_calibration(log, config.rig_flags.overrides, CalibrationIssue(CalibrationIssueType.NOT_MEASURED))
    return calibrate(log, config.rig_flags.overrides)


def make_calibration_log(recording: Recording) -> CalibrationLog:
    return CalibrationLog(
        frame_size=recording.rig.frame_size,
        seconds=recording.seconds,
        has_timestamps=bool(recording.has_timestamp[0]),
        steering=recording.steering,
        throttle=recording.throttle,
        speed=recording.speed,
        has_camera=recording.images != "",
        segments=recording.find_segments(),
        read_frame=recording.read_frame,
    )


def _diagnose_calibration(log_name: str, calibration: Calibration) -> Iterator[Diagnostic]:
    if calibration.inconsistency:
        yield Diagnostic(
            f"In {log_name}, {format_calibration_issue(calibration.inconsistency)}.",
            f"Correct that and run again. {_OVERRIDE_HINT}.",
        )
    elif calibration.uncertainty:
        yield Diagnostic(
            f"The rig of {log_name} is uncertain: {format_calibration_issue(calibration.uncertainty)}.",
            "The verdict on it is 'cannot tell'. Calibration needs curves, and flags that agree with the frames.",
        )
    elif calibration.source == RigSource.SIMULATOR and (difference := calibration.rig.find_difference(SIMULATOR_RIG)):
        yield Diagnostic(
            f"{log_name} has the simulator's cameras, but not its steering: {format_rig_difference(difference)}.",
            "If it is from the simulator, its steering was rescaled, and a model of it will not drive there.",
        )
    if calibration.speeds is not None and (stationary_count := int(np.sum(calibration.speeds == 0))):
        yield Diagnostic(
            f"In {log_name}, the car stands still or reverses in {pluralize(stationary_count, 'row')}.",
            "They are excluded from training and from closed-loop evaluation.",
        )
    if calibration.rig.steering_delay < 0:
        yield Diagnostic(
            f"In {log_name}, the steering is logged {-calibration.rig.steering_delay:.1f} s after the turn that it "
            "causes.",
            "A model learns to steer late from that. Check that the columns are aligned with the frames.",
        )

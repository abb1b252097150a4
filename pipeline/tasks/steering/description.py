"""Describes a steering dataset: its statistics, diagnostics and report sections."""

from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np

from pipeline.data.diagnostics import Diagnostic, pluralize
from pipeline.recipe import Recipe
from pipeline.report.charts import BLUE, GRAY, Axes, draw_chart
from pipeline.report.page import Figure, Section, Table, make_figure, select_evenly
from pipeline.report.summary import DatasetSummary
from pipeline.tasks.steering.calibration.calibrate import Calibration, RigSource
from pipeline.tasks.steering.calibration.rig import FloatArray
from pipeline.tasks.steering.config import CropConfig, RowSamplingConfig, SteeringConfig
from pipeline.tasks.steering.data.recording import CENTER, Recording, diagnose_recording
from pipeline.tasks.steering.dataset import SteeringDataset
from pipeline.tasks.steering.formatting import format_scale_note
from pipeline.tasks.steering.overlays import draw_rig
from pipeline.tasks.steering.sampling import STRAIGHT_THRESHOLD, compute_row_weights, smooth_steering, split_rows
from pipeline.tasks.steering.sim.incidents import Incident
from roadcraft.errors import UserError
from roadcraft.recording_writer import CAMERAS, DriverType

_MAX_INCIDENT_FIGURES = 12
_RIG_SOURCE_LABELS = {
    RigSource.SIMULATOR: "Udacity's simulator",
    RigSource.MEASURED: "measured",
    RigSource.BUILTIN: "the built-in track's",
    RigSource.ASSUMED: "not measured",
}


def describe_dataset(dataset: SteeringDataset, recipe: Recipe[SteeringConfig]) -> DatasetSummary:
    """Returns the summary of `dataset` as training data for `recipe`."""
    recording = dataset.recording
    calibration = dataset.main_calibration
    config = recipe.task_config
    steering = recording.steering
    seconds = recording.compute_duration()
    speed = dataset.mean_logged_speed
    image_counts = dict(zip(CAMERAS, (recording.images != "").sum(axis=0).tolist(), strict=True))
    incidents = dataset.incidents if config.rows.skips_incidents and not dataset.format_inconsistency() else []
    metrics: dict[str, Any] = {
        "kind": "recording",
        "rows": len(recording),
        "steering_mean": float(steering.mean()),
        "steering_deviation": float(steering.std()),
        "zero_share": float(np.mean(steering == 0)),
        "speed_mean": speed,
        "seconds": round(seconds, 1),
        "stretches": len(recording.find_segments()),
        "images": image_counts,
        "drivers": {str(driver): int(np.sum(recording.driver == driver)) for driver in DriverType},
        **_serialize_calibration(calibration),
        "recordings": [
            {"log": log_name, "rows": len(log), **_serialize_calibration(log_calibration)}
            for log_name, log, log_calibration in dataset.iterate_logs()
        ],
        "marks": [
            {"log": mark.log_name, "lines": mark.lines, "rows": mark.row_count, "note": mark.note}
            for mark in recording.applied_marks
        ],
        "mishaps": [
            dict(zip(("log", "lines", "kind"), _format_incident(recording, incident), strict=True))
            for incident in incidents
        ],
    }
    rig = calibration.rig
    cameras = ", ".join(camera for camera, count in image_counts.items() if count)
    highlights = {
        "Rows": f"{len(recording):,} ({seconds:.0f} s in {pluralize(metrics['stretches'], 'segment')})",
        "Images": f"{sum(image_counts.values()):,} ({cameras})",
        "Mean steering": f"{steering.mean():+.4f} (from {steering.min():+.2f} to {steering.max():+.2f})",
        "Zero steering": f"{metrics['zero_share']:.0%}",
        "Mean speed": "not recorded" if speed is None else f"{speed:.1f} mph",
        "Rig": (
            f"{_RIG_SOURCE_LABELS[calibration.source]} ({rig.width}x{rig.height}, horizon at row {rig.horizon_row:.0f})"
        ),
    }
    diagnostics = [*dataset.diagnose_calibrations(), *diagnose_recording(recording)]
    if incidents:
        row_count = sum(len(incident.rows) for incident in incidents)
        diagnostics.append(
            Diagnostic(
                f"Crashes, swerves or off-road driving: {pluralize(len(incidents), 'incident')}, {row_count:,} rows.",
                "Training excludes them, and the report shows them. --noskip_mishaps keeps them.",
            )
        )

    def build_sections() -> Iterator[Section]:
        yield _build_rig_section(dataset, config.crop)
        if incidents:
            yield _build_incident_section(recording, incidents)
        yield _build_histogram_section(recording, config.rows)
        yield _build_camera_section(recording)

    validation_error = _find_validation_error(dataset, recipe)
    return DatasetSummary(metrics, highlights, diagnostics, recording.invalid_images, build_sections, validation_error)


def _find_validation_error(dataset: SteeringDataset, recipe: Recipe[SteeringConfig]) -> str | None:
    """Returns why training would reject `dataset`, by running its checks, or None."""
    try:
        usable = dataset.select_usable()
        usable.get_shared_rig()
        split_rows(usable.recording, recipe.sampling.validation_fraction, recipe.task_config.rows)
    except UserError as error:
        return dataset.format_inconsistency() or str(error)
    return None


def _serialize_calibration(calibration: Calibration) -> dict[str, Any]:
    delay = calibration.steering_delay
    return {
        "rig": calibration.rig.to_json() | {"source": str(calibration.source)},
        "steering_delay_seconds": None if delay is None else round(float(delay), 2) + 0.0,  # never -0.0
    }


def _format_incident(recording: Recording, incident: Incident) -> tuple[str, str, str]:
    """Returns the incident's log name, line range and type."""
    lines = recording.line_number[incident.rows]
    return recording.log_name[incident.peak_row], f"{lines.min()}-{lines.max()}", str(incident.type)


def _add_log_label(recording: Recording, log_name: str, caption: str) -> str:
    """Prefixes `caption` with the last two components of `log_name`, if `recording` has another log too."""
    if (recording.log_name == log_name).all():
        return caption
    return f"{'/'.join(PurePath(log_name).parts[-2:])}, {caption}"


def _build_incident_section(recording: Recording, incidents: Sequence[Incident]) -> Section:
    rows = [_format_incident(recording, incident) for incident in incidents]
    longest_indices = sorted(np.argsort([-len(incident.rows) for incident in incidents])[:_MAX_INCIDENT_FIGURES])
    figures = [
        make_figure(
            recording.read_frame(incidents[index].peak_row),
            _add_log_label(recording, rows[index][0], "lines {}: {}".format(*rows[index][1:])),
        )
        for index in longest_indices
    ]
    return Section(
        "Excluded from training",
        "The driver's incidents, with the rows that led to them. The frames show the longest.",
        figures=figures,
        table=Table(("Log", "Lines", "Incident"), rows),
    )


def _format_calibration_cells(calibration: Calibration) -> tuple[str, ...]:
    rig = calibration.rig
    lens = f"{rig.focal_length:.0f} px, {rig.camera_height:.2f} m"
    full_lock = f"{rig.full_lock:.0f} degrees"
    if rig.profile.is_scale_normalized:
        lens = f"{rig.focal_length:.0f} px, barrel {rig.barrel:.2f}"
        full_lock = f"a radius of {1 / rig.steering_gain / rig.camera_height:.1f} camera heights"
    delay = "" if calibration.steering_delay is None else f"{calibration.steering_delay:.2f} s"
    source = _RIG_SOURCE_LABELS[calibration.source]
    return source, f"{rig.horizon_row:.1f}", lens, full_lock, f"{rig.steering_trim:+.2f}", delay


def _build_rig_section(dataset: SteeringDataset, crop: CropConfig) -> Section:
    figures = []
    table_rows = []
    for log_name, log, calibration in dataset.iterate_logs():
        rig = calibration.rig
        table_rows.append((log_name, *_format_calibration_cells(calibration)))
        rows = np.flatnonzero(log.images[:, CENTER] != "")
        if not len(rows):
            continue
        # One frame is from a straight, and the other from a curve.
        rows_by_steering = rows[np.argsort(np.abs(log.steering[rows] - rig.steering_trim))]
        for row in select_evenly(rows_by_steering, 8)[[0, -1]]:
            frame = draw_rig(log.read_frame(row), rig, crop.resolve_rows(rig), float(log.steering[row]))
            figures.append(
                make_figure(frame, _add_log_label(dataset.recording, log_name, f"line {log.line_number[row]}"))
            )
    text = (
        "Yellow is the horizon, and pink the rows that the network sees. Blue is a strip of ground 3 m wide, marked "
        "5, 10 and 20 m ahead; on a straight it should run along the road. Green is where the logged steering leads."
    )
    table = Table(("Log", "Rig", "Horizon row", "Lens, height", "Full lock", "Trim", "Delay"), table_rows)
    return Section("The rig", text + format_scale_note(dataset.main_calibration.rig), figures=figures, table=table)


def _build_histogram_section(recording: Recording, config: RowSamplingConfig) -> Section:
    smoothed = smooth_steering(recording, config.smoothing_seconds)
    sampling_weights = compute_row_weights(recording, config)
    limit = max(0.1, np.quantile(np.abs(recording.steering), 0.995))
    bin_edges = np.linspace(-limit, limit, 32)

    def draw_histogram(caption: str, min_magnitude: float) -> Figure:
        def compute_percentages(steering: FloatArray, weights: FloatArray) -> FloatArray:
            shown_weights = weights * (np.abs(steering) >= min_magnitude)
            counts, _ = np.histogram(np.clip(steering, -limit, limit), bin_edges, weights=shown_weights)
            return 100 * counts / max(weights.sum(), 1e-9)

        def plot_histogram(axes: Axes) -> None:
            recorded = compute_percentages(recording.steering, np.ones(len(recording)))
            sampled = compute_percentages(smoothed, sampling_weights)
            axes.stairs(recorded, bin_edges, fill=True, color=GRAY, label="recorded")
            axes.stairs(sampled, bin_edges, color=BLUE, linewidth=2, label="smoothed and balanced")

        return draw_chart(caption, "steering (left to right)", "% of samples", plot_histogram)

    charts = [draw_histogram("All rows", 0), draw_histogram("Without zero steering", STRAIGHT_THRESHOLD)]
    return Section("Steering angles", "As recorded, and as training samples them before augmentation.", charts)


def _build_camera_section(recording: Recording) -> Section:
    figures = []
    for row in select_evenly(np.flatnonzero(recording.images[:, CENTER] != ""), 3):
        for camera in (1, CENTER, 2):
            if recording.images[row, camera]:
                caption = f"line {recording.line_number[row]}: {CAMERAS[camera]}, {recording.steering[row]:+.2f}"
                caption = _add_log_label(recording, str(recording.log_name[row]), caption)
                figures.append(make_figure(recording.read_frame(row, camera), caption))
    return Section("The cameras", figures=figures, layout="threes")

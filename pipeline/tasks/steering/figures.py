"""The report sections of a steering evaluation: its charts and annotated frames."""

from collections.abc import Iterator, Sequence
from typing import Any

import cv2
import numpy as np

from pipeline.report.charts import BLUE, GRAY, ORANGE, RED, Axes, draw_chart
from pipeline.report.page import Figure, Section, Table, make_figure, select_evenly
from pipeline.tasks.steering.calibration.rig import FloatArray, Rig
from pipeline.tasks.steering.evaluation import LogEvaluation, rank_failure_locations
from pipeline.tasks.steering.formatting import format_scale_note, format_speed
from pipeline.tasks.steering.models import SteeringModel
from pipeline.tasks.steering.overlays import (
    PREDICTED_COLOR,
    REFERENCE_COLOR,
    compute_saliency_masks,
    draw_saliency,
    draw_steering_arc,
)
from pipeline.tasks.steering.sim.environment import Rollout
from roadcraft.images import BgrImage, decode_bgr, encode_jpeg

_ARC_LEGEND = "Green is the reference steering, and orange the model's."
_MAX_DEPARTURE_FIGURES = 12
_MAX_ERROR_FIGURES = 8
_MAX_CHART_POINTS = 1500
_SALIENCY_FRAME_COUNT = 4


def build_log_sections(model: SteeringModel, log: LogEvaluation) -> Iterator[Section]:
    """Yields the closed-loop, open-loop and saliency sections of one log."""
    if log.closed_loop:
        text = (
            f"The model steers a virtual car along {log.log_name} at {format_speed(log.closed_loop.speed, log.rig)}, "
            "with delayed commands. When the car's center crosses an edge of the road, it is put back on the driver's "
            f"path.{format_scale_note(log.rig)}"
        )
        yield _build_rollout_section(text, log.closed_loop.rollout, log.rig)
    if locations := rank_failure_locations(log):
        rows = [(f"{first}-{last}", str(departure_count)) for first, last, departure_count in locations]
        yield Section("Where it failed", "The worst is first.", table=Table(("Log lines", "Departures"), rows))
    yield _build_open_loop_section(log)
    sampled_rows = select_evenly(np.arange(len(log.recording)), _SALIENCY_FRAME_COUNT)
    yield from _build_saliency_sections(model, [log.recording.read_frame(row) for row in sampled_rows])


def build_circuit_sections(model: SteeringModel, rollout: Rollout, rig: Rig) -> Iterator[Section]:
    """Yields the closed-loop and saliency sections of a rollout on built-in circuits."""
    yield _build_rollout_section(
        "With a wheel over the road's edge, the car is put back on the centerline.", rollout, rig
    )
    episodes = rollout.episodes[:_SALIENCY_FRAME_COUNT]
    yield from _build_saliency_sections(model, [decode_bgr(episode[0].frame) for episode in episodes])


def _build_rollout_section(text: str, rollout: Rollout, rig: Rig) -> Section:
    steps = rollout.steps
    seconds = np.cumsum([step.seconds for step in steps])
    offsets = np.array([step.offset for step in steps])
    limits = np.abs(offsets) + [step.clearance for step in steps]
    is_departure = np.array([step.is_departure for step in steps])

    def plot_offsets(axes: Axes) -> None:
        axes.fill_between(seconds, -limits, limits, color=GRAY, alpha=0.3, linewidth=0, label="road")
        axes.plot(seconds, offsets, color=BLUE, linewidth=1, label="car")
        axes.plot(seconds[is_departure], offsets[is_departure], "o", color=RED, markersize=4, label="off the road")

    reference = [step.reference_steering for step in steps]
    charts = [
        draw_chart("Cross-track error", "seconds", "meters to the right", plot_offsets),
        _draw_steering_chart("Steering while driving", seconds, reference, [step.steering for step in steps]),
    ]
    figures = [
        _make_arc_figure(decode_bgr(step.frame), rig, step.reference_steering, step.steering, step.location)
        for step in rollout.departures[:_MAX_DEPARTURE_FIGURES]
    ]
    if figures:
        text += f" The frames are what it saw at the first {len(figures)}. {_ARC_LEGEND}"
    return Section("Closed-loop evaluation", text, charts, figures)


def _make_arc_figure(frame: BgrImage, rig: Rig, reference: float, predicted: float, caption: str) -> Figure:
    draw_steering_arc(frame, rig, reference, REFERENCE_COLOR)
    draw_steering_arc(frame, rig, predicted, PREDICTED_COLOR)
    return make_figure(frame, caption)


def _draw_steering_chart(caption: str, seconds: Any, reference: Any, predicted: Any) -> Figure:
    shown = slice(_MAX_CHART_POINTS)

    def plot_steering(axes: Axes) -> None:
        axes.plot(seconds[shown], reference[shown], color=GRAY, linewidth=1, label="reference")
        axes.plot(seconds[shown], predicted[shown], color=ORANGE, linewidth=1, label="model")

    if len(seconds) > _MAX_CHART_POINTS:
        caption += f" (the first {_MAX_CHART_POINTS:,} frames)"
    return draw_chart(caption, "seconds", "steering", plot_steering)


def _build_open_loop_section(log: LogEvaluation) -> Section:
    recording = log.recording
    predicted = log.predictions["steering"]
    errors = np.nan_to_num(np.abs(predicted - recording.steering), nan=2)
    figures: list[Figure] = []
    while len(figures) < _MAX_ERROR_FIGURES and errors.max() >= 0:
        row = int(errors.argmax())
        errors[max(0, row - 10) : row + 10] = -1  # Its neighbors would show the same event.
        recorded = recording.steering[row]
        caption = f"Line {recording.line_number[row]}: recorded {recorded:+.2f}, model {predicted[row]:+.2f}"
        figures.append(_make_arc_figure(recording.read_frame(row), log.rig, recorded, predicted[row], caption))
    seconds = np.cumsum(np.clip(np.diff(recording.seconds, prepend=recording.seconds[0]), 0, 0.5))
    charts = [
        _draw_steering_chart(caption, seconds[rows], recording.steering[rows], predicted[rows])
        for caption, rows in (("Predicted and recorded steering", slice(None)), ("The first 250 frames", slice(250)))
    ]
    text = (
        f"This is on {log.log_name}. "
        "Open-loop error says little: a model that steers back to the center disagrees with a driver who drifts. "
        f"The frames with the largest errors follow. Where the driver was at fault, use --exclude. {_ARC_LEGEND}"
    )
    return Section("Open-loop error", text, charts, figures)


def _build_saliency_sections(model: SteeringModel, frames: Sequence[BgrImage]) -> Iterator[Section]:
    activations = model.compute_activations([encode_jpeg(frame) for frame in frames])
    if not (activations and model.card):
        return
    masks = compute_saliency_masks(activations)
    crop_rows = model.card.crop_rows
    yield Section(
        "Saliency",
        "Pink marks what activates the last convolution (VisualBackProp). It should lie on the road's edges.",
        figures=[
            make_figure(draw_saliency(frame, mask, model.rig, crop_rows), "")
            for frame, mask in zip(frames, masks, strict=True)
        ],
    )
    figures = [
        make_figure(_tile_channels(values[0]), f"Convolution {number}: {' x '.join(map(str, values.shape[1:]))}")
        for number, values in enumerate(activations, start=1)
    ]
    yield Section("Activations", "The first channels of each convolution, for the first frame above.", figures=figures)


def _tile_channels(feature_map: FloatArray) -> BgrImage:
    """Returns a grid of the first twelve channels, each normalized to its own range."""
    grid = np.full((6 * 42, 2 * 162, 3), 255, np.uint8)
    for index, channel in enumerate(feature_map.transpose(2, 0, 1)[:12]):
        gray = np.nan_to_num((channel - channel.min()) / (np.ptp(channel) + 1e-9) * 255).astype(np.uint8)
        tile = cv2.resize(gray, (160, 40), interpolation=cv2.INTER_NEAREST)
        top = index // 2 * 42
        left = index % 2 * 162
        grid[top : top + 40, left : left + 160] = cv2.applyColorMap(tile, cv2.COLORMAP_VIRIDIS)
    return grid

"""Measures the road's edges from a segment's frames.

The ground ahead of each frame is sampled along the path that the driver went on to take, which gives a mosaic of the
road with the distance driven on one axis and the distance from the driver on the other. The edges are the pair of
lines in that mosaic, one on each side, that have the most contrast and a slowly varying distance between them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from pipeline.tasks.steering.calibration.rig import Rig
from roadcraft.images import BgrImage

# Lateral sizes are in camera heights, and sizes along the road in meters at a longitudinal scale of 1.
_CELL_WIDTH = 0.1
_CELL_LENGTH = 0.5
_CENTER_COLUMN = 60  # The mosaic has this many columns on each side of the driver.
_MIN_SAMPLE_DISTANCE = 2.5
_MAX_SAMPLE_DISTANCE = 5.5
_FRAMES_PER_CELL = 2.5

# A line must continue for this many rows, within this many columns, or it is a dash.
_MAX_DASH_ROWS = 15
_LINE_WANDER_CELLS = 9

# The states of the edge tracker, in cells: half the road's width, and its center relative to the driver.
_HALF_WIDTHS = np.arange(7, 46)
_CENTERS = np.arange(-32, 33)
# Costs for each mosaic row, in units of one edge with full contrast.
_SHIFT_COST = 0.15
_WIDENING_COST = 1.2
_INTERIOR_EDGE_COST = 0.05  # prefers the innermost pair of lines
_DRIVER_OFF_ROAD_COST = 0.5
_MIN_DRIVER_CLEARANCE_CELLS = 4

# An edge counts as measured where its contrast, averaged over this many rows, is above the threshold.
_CONTRAST_SMOOTHING_ROWS = 10
_MIN_EDGE_CONTRAST = 0.45
# Elsewhere, the bound is at least this far from the driver.
FALLBACK_MARGIN = 2.0
# Opposite a measured edge, it extends over featureless ground up to this distance.
_MAX_CLEAR_MARGIN = 3.6
# Of two edges that are closer than this fraction of the road's usual width, one is a shadow's or a shoulder's.
_MIN_WIDTH_FRACTION = 0.7
_FALSE_EDGE_REACH_ROWS = 50  # before and after it, in which the tracker changes between the false edge and the true one


class RoadEdges(NamedTuple):
    """The road's extent at each frame of a segment."""

    left: NDArray[np.float64]  # meters from the driver to the left edge
    right: NDArray[np.float64]  # meters from the driver to the right edge
    is_measured: NDArray[np.bool_]  # False where either side is only the fallback margin


def measure_road_edges(
    read_frame: Callable[[int], BgrImage], distances: NDArray[Any], headings: NDArray[Any], rig: Rig
) -> RoadEdges:
    """Returns the edges at each frame.

    Args:
        read_frame: Returns the center camera's image for a frame index.
        distances: Meters driven from the first frame to each frame.
        headings: The car's heading at each frame, in radians to the right.
        rig: The camera that took the frames.
    """
    cell_length = _CELL_LENGTH * rig.profile.longitudinal_scale
    row_distances = np.arange(0, distances[-1] + cell_length, cell_length)
    mosaic, is_visible = _build_mosaic(read_frame, distances, headings, row_distances, rig)
    contrast = _suppress_dashes(_compute_lateral_contrast(mosaic, is_visible))
    edge_columns = np.stack(_track_edges(contrast))
    edge_contrast = contrast[np.arange(len(contrast)), edge_columns].astype(np.float32)
    is_found = _smooth_along_road(edge_contrast) > _MIN_EDGE_CONTRAST
    margins = np.abs(edge_columns - _CENTER_COLUMN) * _CELL_WIDTH
    # A driver who keeps to one lane sees the near edge, while the far one may be outside the frame.
    clear_margins = np.where(is_found[::-1], _smooth_along_road(_measure_clear_margins(contrast)), 0)
    margins = np.where(is_found, margins, np.maximum(margins, np.maximum(clear_margins, FALLBACK_MARGIN)))
    margins, is_measured = _widen_at_false_edges(margins, is_found[0] & is_found[1])
    left, right = (np.interp(distances, row_distances, side) * rig.camera_height for side in margins)
    return RoadEdges(left, right, np.interp(distances, row_distances, is_measured) > 0.5)


def _widen_at_false_edges(
    margins: NDArray[np.float64], is_measured: NDArray[np.bool_]
) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """Returns `margins`, [sides, rows], and `is_measured`, corrected where the road seems implausibly narrow.

    The road may then extend for its whole usual width on either side of the driver.
    """
    if not is_measured.any():
        return margins, is_measured
    widths = margins.sum(axis=0)
    usual_width = np.median(widths[is_measured])
    is_narrow = is_measured & (widths < _MIN_WIDTH_FRACTION * usual_width)
    kernel = np.ones((2 * _FALSE_EDGE_REACH_ROWS + 1, 1), np.uint8)
    is_suspect = cv2.dilate(is_narrow[:, None].astype(np.uint8), kernel)[:, 0] > 0
    return np.maximum(margins, is_suspect * usual_width), is_measured & ~is_suspect


def _smooth_along_road(values: NDArray[np.float32]) -> NDArray[Any]:
    """Smooths [sides, rows] along its rows."""
    return cv2.GaussianBlur(values, (0, 1), _CONTRAST_SMOOTHING_ROWS, sigmaY=1)


def _measure_clear_margins(contrast: NDArray[Any]) -> NDArray[np.float32]:
    """Returns [sides, rows]: the camera heights to the left and the right of the driver that have no edge."""
    cell_count = round(_MAX_CLEAR_MARGIN / _CELL_WIDTH)
    sides = np.stack([contrast[:, _CENTER_COLUMN::-1], contrast[:, _CENTER_COLUMN:]])[..., :cell_count]
    return (np.cumprod(sides < _MIN_EDGE_CONTRAST, axis=-1).sum(axis=-1) * _CELL_WIDTH).astype(np.float32)


def _build_mosaic(
    read_frame: Callable[[int], BgrImage],
    distances: NDArray[Any],
    headings: NDArray[Any],
    row_distances: NDArray[Any],
    rig: Rig,
) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    """Returns the ground's colors, [rows, columns, 3], and a mask of the cells that some frame shows."""
    height = rig.camera_height
    _, down, ahead = rig.unproject_pixel(0, rig.bonnet_row)
    near = max(_MIN_SAMPLE_DISTANCE * height * min(1, rig.profile.longitudinal_scale), 1.05 * height * ahead / down)
    far = max(_MAX_SAMPLE_DISTANCE * height * min(1, rig.profile.longitudinal_scale), 2.2 * near)

    # Ground positions are complex numbers: the real part is ahead, and the imaginary part is to the right.
    directions = np.exp(1j * np.interp(row_distances, distances, headings))
    path = np.cumsum(directions) * _CELL_LENGTH * rig.profile.longitudinal_scale
    lateral_offsets = np.arange(-_CENTER_COLUMN, _CENTER_COLUMN + 1) * _CELL_WIDTH * height
    cells = path[:, None] + 1j * directions[:, None] * lateral_offsets

    color_sums = np.zeros((*cells.shape, 3), np.float32)
    weight_sums = np.zeros(cells.shape, np.float32)
    _, frame_indices = np.unique(distances // ((far - near) / _FRAMES_PER_CELL), return_index=True)
    for index in frame_indices:
        rows = slice(*np.searchsorted(row_distances, distances[index] + np.array([near, far])))
        if rows.start == rows.stop:
            continue
        points = (cells[rows] - np.interp(distances[index], row_distances, path)) * np.exp(-1j * headings[index])
        depths = np.maximum(points.real, 0.1 * height)
        x, y = rig.project_ray(points.imag, height, depths)
        is_visible = (np.abs(x - rig.width / 2) < rig.width / 2 - 1) & (y > 0) & (y < rig.bonnet_row - 1)
        # The nearest view of a cell is the sharpest, and the least affected by hills and by errors of the rig.
        weights = is_visible * (near / np.maximum(depths, near)) ** 4
        frame = cv2.blur(read_frame(index), (3, 1))
        colors = cv2.remap(frame, (x - 0.5).astype(np.float32), (y - 0.5).astype(np.float32), cv2.INTER_LINEAR)
        color_sums[rows] += colors * weights[..., None]
        weight_sums[rows] += weights
    return color_sums / np.maximum(weight_sums, 1e-9)[..., None], weight_sums > 0


def _compute_lateral_contrast(mosaic: NDArray[np.float32], is_visible: NDArray[np.bool_]) -> NDArray[Any]:
    """Returns each cell's color gradient across the road, from 0 for the road's own texture to 1 for a clear edge."""

    def blur_along_road(values: NDArray[Any]) -> NDArray[Any]:
        return cv2.GaussianBlur(values, (0, 0), 0.6, sigmaY=2)

    coverage = np.maximum(blur_along_road(is_visible.astype(np.float32)), 1e-6)
    # In logarithms, an edge has the same contrast in shade as in sunlight.
    log_colors = np.log(blur_along_road(mosaic) / coverage[..., None] + 12)
    luminance = log_colors.mean(axis=-1, keepdims=True)
    features = np.concatenate([luminance, 2.5 * (log_colors[..., ::2] - luminance)], axis=-1)
    gradient = np.pad(np.linalg.norm(features[:, 2:] - features[:, :-2], axis=-1), ((0, 0), (1, 1)))

    is_valid = cv2.erode(is_visible.astype(np.uint8), np.ones((1, 5), np.uint8)) > 0
    under_car = np.s_[:, _CENTER_COLUMN - 8 : _CENTER_COLUMN + 9]
    road_gradients = gradient[under_car][is_valid[under_car]]
    threshold = 4 * np.median(road_gradients) + 0.05 if road_gradients.size else 1
    return np.where(is_valid, gradient**2 / (gradient**2 + threshold**2), 0)


def _suppress_dashes(contrast: NDArray[Any]) -> NDArray[Any]:
    """Limits each cell's contrast to what persists along the road, since a dashed line is no edge of it."""
    widened = cv2.dilate(contrast.astype(np.float32), np.ones((1, _LINE_WANDER_CELLS), np.uint8))
    return np.minimum(contrast, cv2.morphologyEx(widened, cv2.MORPH_OPEN, np.ones((_MAX_DASH_ROWS, 1), np.uint8)))


def _track_edges(contrast: NDArray[Any]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Returns the left and the right edge's column in each row, by the Viterbi algorithm over (width, center)."""
    # The states have a border of infinite cost, so that each valid one has eight neighbors.
    half_widths = np.pad(_HALF_WIDTHS, 1, "edge")[:, None]
    centers = np.pad(_CENTERS, 1, "edge")
    left = np.clip(_CENTER_COLUMN + centers - half_widths, 0, 2 * _CENTER_COLUMN)
    right = np.clip(_CENTER_COLUMN + centers + half_widths, 0, 2 * _CENTER_COLUMN)
    overhang = np.clip(np.abs(centers) + _MIN_DRIVER_CLEARANCE_CELLS - half_widths, 0, _MIN_DRIVER_CLEARANCE_CELLS)
    # Where nothing is visible, the weak terms choose a narrow road that is centered on the driver.
    prior_cost = _DRIVER_OFF_ROAD_COST * overhang + 0.002 * half_widths + 0.00015 * centers**2
    prior_cost = np.pad(prior_cost[1:-1, 1:-1], 1, constant_values=np.inf)
    # The cost of the lines between two edges is a difference of cumulative sums, with a term for each edge.
    interior_costs = _INTERIOR_EDGE_COST * np.cumsum(np.maximum(contrast - 0.25, 0), axis=1, dtype=np.float64)
    scores = (contrast + np.roll(interior_costs, -1, axis=1)).take(left, axis=1)
    scores += (contrast - np.roll(interior_costs, 2, axis=1)).take(right, axis=1)
    scores -= prior_cost

    transition_costs = np.abs([[-1], [0], [1]]) * _WIDENING_COST + np.abs([-1, 0, 1]) * _SHIFT_COST
    for row in range(1, len(scores)):
        previous = scores[row - 1]
        shifted = np.maximum(previous[:, 1:-1], np.maximum(previous[:, :-2], previous[:, 2:]) - _SHIFT_COST)
        scores[row, 1:-1, 1:-1] += np.maximum(shifted[1:-1], np.maximum(shifted[:-2], shifted[2:]) - _WIDENING_COST)

    width_index, center_index = divmod(int(scores[-1].argmax()), scores.shape[2])
    states = [(width_index, center_index)]
    for row_scores in scores[-2::-1]:
        neighbors = row_scores[width_index - 1 : width_index + 2, center_index - 1 : center_index + 2]
        width_step, center_step = divmod(int((neighbors - transition_costs).argmax()), 3)
        width_index += width_step - 1
        center_index += center_step - 1
        states.append((width_index, center_index))
    indices = tuple(np.array(states[::-1]).T)
    return left[indices], right[indices]

"""Image measurements for calibration: correlating the ground between frames, the bonnet, side cameras and the horizon.

All coordinates are in the pixels of frames that have been resized to `MATCH_WIDTH`.
"""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np

from pipeline.tasks.steering.calibration.rig import FloatArray, PixelMapping, compute_source_maps
from roadcraft.images import BgrImage

MATCH_WIDTH = 160

# The sides of a frame show walls and trees more often than ground.
_SIDE_MARGIN = 16
_FFT_LENGTH = 160
_MIN_BONNET_EDGE_LEVELS = 8
# A row shows a part of the vehicle if this many of its pixels have a filter response this strong in nearly all frames.
_MIN_STATIC_PIXELS = 3
_MIN_STATIC_RESPONSE = 0.6
_SIDE_CAMERA_OFFSETS = np.linspace(-2, 2, 81)  # in camera heights
_MIN_SIDE_CAMERA_CORRELATION = 0.3
# Optical flow, in pixels: the largest forward-backward error, the smallest motion, and the cap on one feature's vote.
_MAX_FLOW_ERROR = 0.5
_MIN_FLOW = 0.1
_MAX_FLOW_VOTE = 0.5
_MIN_FLOW_FEATURES = 50  # on each side of the horizon
_MIN_FLOW_Z_SCORE = 2.0


def resize_for_matching(frame: BgrImage) -> BgrImage:
    size = (MATCH_WIDTH, round(MATCH_WIDTH * frame.shape[0] / frame.shape[1]))
    return np.asarray(cv2.resize(frame, size, interpolation=cv2.INTER_AREA), np.uint8)


def apply_bandpass_filter(frames: Sequence[BgrImage]) -> FloatArray:
    """Returns the edges and texture of `frames` with normalized local contrast: [frames, height, MATCH_WIDTH]."""
    filtered = []
    for frame in frames:
        gray = cv2.cvtColor(frame, cv2.COLOR_BGR2GRAY).astype(np.float32)
        band = cv2.GaussianBlur(gray, (0, 0), 0.9) - cv2.GaussianBlur(gray, (0, 0), 2.5)
        filtered.append(band / np.sqrt(cv2.blur(band * band, (9, 9)) + 2))
    return np.stack(filtered)


class GroundMatcher:
    """Correlates pairs of filtered frames over the (first, end) `rows` of the second frame of each pair."""

    def __init__(self, first_frames: FloatArray, second_frames: FloatArray, rows: tuple[int, int]) -> None:
        self.rows = rows
        self._first_frames = first_frames
        self._targets = _normalize_l2(second_frames[:, rows[0] : rows[1], _SIDE_MARGIN:-_SIDE_MARGIN])
        self._target_spectra = np.fft.rfft(self._targets, _FFT_LENGTH)

    def correlate(self, mapping: PixelMapping) -> FloatArray:
        """Returns each pair's correlation. `mapping` takes a pixel of the second frame to one of the first."""
        return np.einsum("nrc,nrc->n", self._warp_first_frames(mapping), self._targets)

    def correlate_with_shifts(self, mapping: PixelMapping, max_shift: int) -> FloatArray:
        """Returns [pairs, 2 * max_shift + 1]: the correlations with a further leftward shift of each pixel count."""
        spectra = np.fft.rfft(self._warp_first_frames(mapping), _FFT_LENGTH)
        product = np.einsum("nrk,nrk->nk", spectra, self._target_spectra.conj())
        return np.fft.irfft(product, _FFT_LENGTH)[:, np.arange(-max_shift, max_shift + 1)]

    def _warp_first_frames(self, mapping: PixelMapping) -> FloatArray:
        warped = np.empty_like(self._targets)
        source_maps = compute_source_maps(mapping, (_SIDE_MARGIN, MATCH_WIDTH - _SIDE_MARGIN), self.rows)
        source_maps = np.broadcast_to(source_maps, (*warped.shape, 2))
        for frame, source_map, output in zip(self._first_frames, source_maps, warped, strict=True):
            cv2.remap(frame, source_map, None, cv2.INTER_LINEAR, output)  # type: ignore[call-overload]
        return _normalize_l2(warped)


def _normalize_l2(images: FloatArray) -> FloatArray:
    return images / (np.sqrt(np.einsum("nrc,nrc->n", images, images))[:, None, None] + 1e-6)


def make_forward_mapping(horizon_row: float, advance: FloatArray | float) -> PixelMapping:
    """Returns the ground's motion when driving straight. `advance` is distance / (focal length * camera height)."""

    def map_pixels(columns: FloatArray, rows: FloatArray) -> tuple[FloatArray, FloatArray]:
        magnification = np.maximum(1 + np.reshape(advance, (-1, 1, 1)) * (rows - horizon_row), 0.1)
        source_columns = MATCH_WIDTH / 2 + (columns - MATCH_WIDTH / 2) / magnification
        return source_columns, horizon_row + (rows - horizon_row) / magnification

    return map_pixels


def _make_lateral_mapping(horizon_row: float, offset: float) -> PixelMapping:
    """Returns the ground's motion when the camera moves right by `offset` camera heights."""
    return lambda columns, rows: (columns + offset * (rows - horizon_row), rows)


def find_peak(values: FloatArray) -> FloatArray:
    """Returns the position of the maximum along the last axis, refined by parabolic interpolation."""
    index = np.clip(values.argmax(axis=-1), 1, values.shape[-1] - 2)
    before, peak, after = (np.take_along_axis(values, (index + step)[..., None], -1)[..., 0] for step in (-1, 0, 1))
    return index + np.clip((after - before) / (2 * np.maximum(2 * peak - before - after, 1e-9)), -1, 1)


def find_bonnet_row(frames: Sequence[BgrImage], filtered_frames: FloatArray) -> int:
    """Returns the first low row that shows the vehicle itself, or the frames' height if none does.

    The vehicle is an edge across the middle of most frames, or any part that never moves, such as a bumper's posts.
    """
    height = frames[0].shape[0]
    first_row = round(0.72 * height)
    middles = np.stack([frame[:, MATCH_WIDTH * 9 // 20 : MATCH_WIDTH * 11 // 20].mean(axis=1) for frame in frames])
    gradients = np.abs(np.median(middles[:, first_row + 2 :] - middles[:, first_row:-2], axis=0)).max(axis=1)
    edge_rows = first_row + 1 + np.flatnonzero(gradients > _MIN_BONNET_EDGE_LEVELS)
    low, high = np.quantile(filtered_frames[:, first_row:], [0.1, 0.9], axis=0)
    static_pixel_counts = (np.maximum(low, -high) > _MIN_STATIC_RESPONSE).sum(axis=1)
    static_rows = first_row + np.flatnonzero(static_pixel_counts >= _MIN_STATIC_PIXELS)
    return int(min([height, *edge_rows, *static_rows]))


def measure_side_camera_offset(
    center_frames: Sequence[BgrImage], side_frames: Sequence[BgrImage], horizon_row: float, bonnet_row: int
) -> float | None:
    """Returns a side camera's offset to the right in camera heights, or None if its frames do not match."""
    rows = (round(horizon_row + 0.2 * (bonnet_row - horizon_row)), bonnet_row)
    matcher = GroundMatcher(apply_bandpass_filter(center_frames), apply_bandpass_filter(side_frames), rows)
    mappings = (_make_lateral_mapping(horizon_row, offset) for offset in _SIDE_CAMERA_OFFSETS)
    correlations = np.array([matcher.correlate(mapping).mean() for mapping in mappings])
    if not correlations.max() > _MIN_SIDE_CAMERA_CORRELATION:
        return None
    return float(np.interp(find_peak(correlations), np.arange(len(_SIDE_CAMERA_OFFSETS)), _SIDE_CAMERA_OFFSETS))


def estimate_horizon_from_flow(first_frames: Sequence[BgrImage], second_frames: Sequence[BgrImage]) -> float | None:
    """Returns the row at which vertical optical flow changes sign, or None if the frames show no such row.

    When a level camera moves forward or turns, everything above the horizon moves up and everything below it moves
    down, whatever its distance. So walls and furniture locate the horizon even where the floor has no texture.
    """
    rows, flows = np.concatenate([_track_features(*pair) for pair in zip(first_frames, second_frames, strict=True)]).T
    if len(rows) < 2 * _MIN_FLOW_FEATURES:
        return None
    order = np.argsort(rows)
    votes = np.clip(flows[order], -_MAX_FLOW_VOTE, _MAX_FLOW_VOTE)
    split = int(np.cumsum(votes).argmin())
    for side_votes in (-votes[:split], votes[split:]):
        # The camera's vibration moves all features of a pair together, so the pairs are the independent samples.
        if len(side_votes) < _MIN_FLOW_FEATURES:
            return None
        if side_votes.mean() * np.sqrt(len(first_frames)) < _MIN_FLOW_Z_SCORE * side_votes.std():
            return None
    return float(rows[order[split]])


def _track_features(first_frame: BgrImage, second_frame: BgrImage) -> FloatArray:
    """Returns [features, 2]: the row and the vertical flow of each moving corner that can be tracked both ways."""
    first = cv2.cvtColor(first_frame, cv2.COLOR_BGR2GRAY)
    second = cv2.cvtColor(second_frame, cv2.COLOR_BGR2GRAY)
    # A wide-angle lens bends the horizon, so only the central columns count.
    mask = np.zeros_like(first)
    mask[:, MATCH_WIDTH // 5 : -MATCH_WIDTH // 5] = 1
    corners: Any = cv2.goodFeaturesToTrack(first, 80, 0.01, 4, mask=mask)
    if corners is None:
        return np.zeros((0, 2))
    tracked, is_found, _ = cv2.calcOpticalFlowPyrLK(first, second, corners, None, winSize=(11, 11))  # type: ignore[call-overload]
    returned, is_returned, _ = cv2.calcOpticalFlowPyrLK(second, first, tracked, None, winSize=(11, 11))  # type: ignore[call-overload]
    is_valid = (is_found > 0) & (is_returned > 0) & (np.linalg.norm(returned - corners, axis=2) < _MAX_FLOW_ERROR)
    is_valid &= np.linalg.norm(tracked - corners, axis=2) > _MIN_FLOW
    start_rows = corners[is_valid][:, 1]
    end_rows = tracked[is_valid][:, 1]
    return np.column_stack([(start_rows + end_rows) / 2 + 0.5, end_rows - start_rows])

"""Draws steering, paths, the rig and saliency on frames, for reports and videos. Colors are BGR."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np

from pipeline.tasks.steering.calibration.rig import FloatArray, Rig
from roadcraft.images import BgrImage

_Color = tuple[int, int, int]
# The columns and the rows of a line's points, on a rig's frames.
PixelLine = tuple[FloatArray, FloatArray]

REFERENCE_COLOR = (90, 230, 90)
PREDICTED_COLOR = (40, 160, 255)

_PATH_COLOR = (255, 220, 80)
_HORIZON_COLOR = (40, 220, 255)
_CROP_COLOR = (220, 90, 255)
_GROUND_COLOR = (255, 200, 60)
_SALIENCY_COLOR = (255, 60, 255)
_ARC_DISTANCES = np.linspace(3.4, 16, 14)
_MAX_ARC_RADIANS = 1.4
_SUBPIXEL_BITS = 3


def project_steering_arc(rig: Rig, steering: float) -> PixelLine | None:
    """Returns where the car would go if it held `steering`, or None if that is not finite."""
    if not np.isfinite(steering):
        return None
    distances = _ARC_DISTANCES * rig.profile.longitudinal_scale
    angles = rig.compute_curvature(steering) * distances
    is_drawn = np.abs(angles) <= max(_MAX_ARC_RADIANS, abs(angles[1]))
    half_angles = angles[is_drawn] / 2
    chords = distances[is_drawn] * np.sinc(half_angles / np.pi)
    return rig.project_ray(chords * np.sin(half_angles), rig.camera_height, chords * np.cos(half_angles))


def project_predicted_path(rig: Rig, path: FloatArray) -> PixelLine | None:
    """Returns the part of a model's `path`, [points, 2], that is in front of the camera, or None if there is none."""
    points = cv2.resize(path, (2, 8 * len(path)), interpolation=cv2.INTER_CUBIC)
    right, ahead = points[points[:, 1] > rig.camera_height].T
    if not (len(ahead) and np.isfinite(path).all()):
        return None
    return rig.project_ray(right, rig.camera_height, ahead)


def draw_steering_arc(frame: BgrImage, rig: Rig, steering: float, color: _Color) -> None:
    """Draws the result of `project_steering_arc`."""
    if points := project_steering_arc(rig, steering):
        _draw_polyline(frame, rig, points, color, 2)


def draw_predicted_path(frame: BgrImage, rig: Rig, path: FloatArray) -> None:
    """Draws the result of `project_predicted_path`."""
    if points := project_predicted_path(rig, path):
        _draw_polyline(frame, rig, points, _PATH_COLOR, 2)


def draw_rig(frame: BgrImage, rig: Rig, crop_rows: tuple[int, int], steering: float) -> BgrImage:
    """Returns an enlarged `frame` with the crop, the horizon, a strip of ground 3 m wide and the steering's arc."""
    frame = np.asarray(cv2.resize(frame, (2 * Rig.width, round(2 * Rig.width * rig.height / rig.width))), np.uint8)
    # Each line has many points, because a wide-angle lens bends it.
    offsets = np.linspace(-1.5, 1.5, 9)
    bearings = np.linspace(-1.4, 1.4, 29)
    for row in (crop_rows[0], crop_rows[1] - 0.5):
        _draw_polyline(frame, rig, (np.array([0, rig.width]), row), _CROP_COLOR, 1)
    _draw_polyline(frame, rig, rig.project_ray(np.sin(bearings), 0, np.cos(bearings)), _HORIZON_COLOR, 1)
    for offset in offsets[[0, -1]]:
        points = rig.project_ray(offset, rig.camera_height, np.geomspace(1, 500, 24))
        _draw_polyline(frame, rig, points, _GROUND_COLOR, 1)
    for distance in (5, 10, 20):
        _draw_polyline(frame, rig, rig.project_ray(offsets, rig.camera_height, distance), _GROUND_COLOR, 1)
    draw_steering_arc(frame, rig, steering, REFERENCE_COLOR)
    return frame


def compute_saliency_masks(activations: Sequence[FloatArray]) -> list[FloatArray]:
    """Returns a mask from 0 to 1 for each frame, by VisualBackProp (Bojarski et al. 2016) on each layer's maps."""
    mean_maps = [np.maximum(values, 0).mean(axis=-1) for values in activations]
    masks = []
    for *earlier_maps, mask in zip(*mean_maps, strict=True):
        for earlier_map in reversed(earlier_maps):
            mask = earlier_map * cv2.resize(mask / (mask.max() + 1e-12), earlier_map.shape[::-1])
        masks.append((mask - mask.min()) / (np.ptp(mask) + 1e-12))
    return masks


def draw_saliency(frame: BgrImage, mask: FloatArray, rig: Rig, crop_rows: tuple[int, int]) -> BgrImage:
    """Tints the `crop_rows` of `frame` by `mask`, in place, and returns the frame."""
    top, bottom = (row * len(frame) // rig.height for row in crop_rows)
    crop = frame[top:bottom]
    opacity = 0.85 * cv2.resize(np.nan_to_num(mask), crop.shape[1::-1])
    crop[:] = cv2.blendLinear(np.full_like(crop, _SALIENCY_COLOR), crop, opacity, 1 - opacity)
    return frame


def _draw_polyline(frame: BgrImage, rig: Rig, points: tuple[Any, Any], color: _Color, thickness: float) -> None:
    """`points` are columns and rows of the rig's frames, of which `frame` may be an enlargement."""
    line = np.stack(np.broadcast_arrays(*points), axis=1) * frame.shape[1] / rig.width
    fixed_point_line = (line * 2**_SUBPIXEL_BITS).astype(np.int32)
    scaled_thickness = max(1, round(thickness * frame.shape[1] / Rig.width))
    cv2.polylines(frame, [fixed_point_line], False, color, scaled_thickness, cv2.LINE_AA, _SUBPIXEL_BITS)

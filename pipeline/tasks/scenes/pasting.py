"""Pastes synthetic signs into tiles, so that the detector learns plates, kinds and lighting that its data lacks.

Distractors are pasted in the same way. Otherwise the detector could learn to detect a pasted edge.
"""

import functools
import math
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from model.detector import MAX_SIGN_SIZE, MIN_SIGN_SIZE
from pipeline.synthetic import drawing
from pipeline.synthetic.signs import generate_backgrounds, sample_design
from pipeline.tasks.scenes.data.annotations import IGNORE_LABEL
from roadcraft.boxes import Detections, compute_intersection_areas

_MAX_SPRITES = 4
_DISTRACTOR_PROBABILITY = 0.3
_SYNTHETIC_BACKGROUND_PROBABILITY = 0.15
_SYNTHETIC_BACKGROUND_COUNT = 1024
# A sign of this size teaches that its parts, such as the ring of a 0, are not small signs.
_OVERSIZED_RANGE = (1.7 * MAX_SIGN_SIZE, 3 * MAX_SIGN_SIZE)
_OVERSIZED_PROBABILITY = 0.03
# The probability on a white tile. It is proportional to the tile's brightness.
_MAX_BACKLIGHT_PROBABILITY = 0.4
_MAX_ROTATION = math.radians(20)
# The width of a sign that is seen from the side, or in a stretched image, as a fraction of its height.
_MIN_ASPECT_RATIO = 0.55
_MAX_ASPECT_RATIO = 1.35
# The ratio of a sprite's side to that of its plate.
_SPRITE_SCALE = 1.3

_BLUE_STRIDE = 2
_BLUE_NOISE_FLOOR = 8
_BLUE_SURROUND_SIDE = 61
_MIN_BLUENESS = 0.42
# A larger patch is the sky or a vehicle.
_MAX_BLUE_SIZE = 3 * MAX_SIGN_SIZE


def paste_signs(
    pixels: NDArray[np.uint8], occupied_boxes: NDArray[Any], rng: np.random.Generator
) -> tuple[NDArray[np.uint8], NDArray[Any]]:
    """Pastes random signs and distractors into a tile, where they cover no other box.

    Args:
        pixels: The tile, RGB [height, width, 3].
        occupied_boxes: [n, 4], the tile's labels in pixels. If there is none, the background may be replaced too.
        rng: The source of all randomness.

    Returns:
        The new tile, and the boxes of the pasted signs in pixels, [signs, 4].
    """
    tile_shape = (pixels.shape[0], pixels.shape[1])
    if not len(occupied_boxes) and rng.random() < _SYNTHETIC_BACKGROUND_PROBABILITY:
        pixels = _get_synthetic_backgrounds(tile_shape)[rng.integers(_SYNTHETIC_BACKGROUND_COUNT)]
    canvas = pixels.astype(np.float32)
    sign_boxes = []
    for _ in range(rng.integers(1, _MAX_SPRITES + 1)):
        size_range = _OVERSIZED_RANGE if rng.random() < _OVERSIZED_PROBABILITY else (MIN_SIGN_SIZE, MAX_SIGN_SIZE)
        size = math.exp(rng.uniform(*np.log(size_range)))
        sprite_size = max(drawing.CANVAS_SIZE, round(_SPRITE_SCALE * size))
        is_distractor = rng.random() < _DISTRACTOR_PROBABILITY
        if is_distractor:
            sprite, corners = _draw_distractor(sprite_size, tile_shape, rng)
        else:
            is_backlit = rng.random() < _MAX_BACKLIGHT_PROBABILITY * pixels.mean() / 255
            sprite = np.zeros((sprite_size, sprite_size, 4), np.uint8)
            sprite, corners = drawing.paint_sign(sample_design(rng), sprite, is_backlit, rng)
        affine, box = _sample_pose(corners, size, tile_shape, rng)
        if compute_intersection_areas(np, box[None], occupied_boxes).any():
            continue
        _blend_sprite(canvas, sprite, affine, rng)
        occupied_boxes = np.vstack([occupied_boxes, box])
        if not is_distractor:
            sign_boxes.append(box)
    return np.clip(canvas, 0, 255).astype(np.uint8), np.reshape(sign_boxes, (-1, 4))


def add_ignored_blue_regions(image: Image.Image, labels: Detections) -> Detections:
    """Returns `labels` with an ignored region for each unlabeled patch of vivid blue that may be a sign.

    Data sets rarely label information signs, such as pedestrian crossings. As negatives, they would teach the detector
    to tell real ones from the pasted ones, and to miss them.
    """
    red, green, blue = np.moveaxis(np.asarray(image.reduce(_BLUE_STRIDE), np.float32) + _BLUE_NOISE_FLOOR, -1, 0)
    blueness = np.log(blue / np.sqrt(red * green))
    # The comparison with the surroundings excludes the sky, and scenes with a blue cast.
    surround = np.maximum(cv2.blur(blueness, (_BLUE_SURROUND_SIDE, _BLUE_SURROUND_SIDE)), 0)
    is_blue = cv2.medianBlur(blueness, 3) - surround > _MIN_BLUENESS
    # A symbol divides its plate into parts, which this joins.
    mask = cv2.morphologyEx(is_blue.astype(np.uint8), cv2.MORPH_CLOSE, np.ones((5, 5), np.uint8))
    regions = _BLUE_STRIDE * cv2.connectedComponentsWithStats(mask)[2][1:, :4].astype(float)
    sizes = regions[:, 2:]
    boxes = np.hstack([regions[:, :2], regions[:, :2] + sizes])
    is_candidate = (sizes.max(axis=1) >= 0.7 * MIN_SIGN_SIZE) & (sizes.max(axis=1) <= _MAX_BLUE_SIZE)
    is_candidate &= sizes.min(axis=1) >= sizes.max(axis=1) / 3
    boxes = boxes[is_candidate & ~compute_intersection_areas(np, boxes, labels.boxes).any(axis=1)]
    ignored = Detections(boxes, np.full(len(boxes), IGNORE_LABEL), np.ones(len(boxes)))
    return Detections(*map(np.concatenate, zip(labels, ignored, strict=True)))


@functools.lru_cache(1)
def _get_synthetic_backgrounds(tile_shape: tuple[int, int]) -> NDArray[np.uint8]:
    return generate_backgrounds(tile_shape, _SYNTHETIC_BACKGROUND_COUNT)


def _draw_distractor(
    sprite_size: int, tile_shape: tuple[int, int], rng: np.random.Generator
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Returns a sprite and its corners, like `paint_sign`, for a textured ellipse, polygon or symbol with no plate."""
    corners = sprite_size * np.array([(0.1, 0.1), (0.9, 0.1), (0.9, 0.9), (0.1, 0.9)])
    mask = np.zeros((sprite_size, sprite_size), np.uint8)
    selector = rng.random()
    if selector < 0.4:
        axes = (sprite_size * rng.uniform(0.3, 0.42, 2)).astype(int).tolist()
        cv2.ellipse(mask, (sprite_size // 2,) * 2, axes, 0, 0, 360, 255, cv2.FILLED, cv2.LINE_AA)
    elif selector < 0.7:
        points = corners + rng.normal(0, 0.12 * sprite_size, (4, 2))
        cv2.fillPoly(mask, [points.astype(np.int32)], 255, cv2.LINE_AA)
    else:
        symbol = drawing.draw_glyph(rng) if selector < 0.88 else drawing.draw_pictogram(rng)
        mask = np.asarray(cv2.resize(symbol, mask.shape), np.uint8)
    texture = _get_synthetic_backgrounds(tile_shape)[rng.integers(_SYNTHETIC_BACKGROUND_COUNT)]
    # Half of the textures take the color of paint, so that color alone does not identify a sign.
    color = np.array([drawing.RED, drawing.BLUE, drawing.YELLOW, drawing.WHITE])[rng.integers(4)]
    paint_fraction = max(0, rng.uniform(-1, 1))
    rgb = (1 - paint_fraction) * cv2.resize(texture, mask.shape) + paint_fraction * color
    return np.dstack([rgb * (mask[..., None] / 255), mask]).astype(np.uint8), corners


def _sample_pose(
    corners: NDArray[Any], size: float, tile_shape: tuple[int, int], rng: np.random.Generator
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Returns an affine matrix, [2, 3], that maps `corners` to a box of `size` in the tile, and that box."""
    angle = _MAX_ROTATION * rng.uniform(-1, 1) ** 3
    aspect_ratio = rng.triangular(_MIN_ASPECT_RATIO, 1, _MAX_ASPECT_RATIO)
    # A sign that is seen from below and from the side is sheared vertically.
    shear = rng.normal(0, 0.05 + 0.4 * abs(1 - aspect_ratio))
    rotation = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
    matrix = rotation @ np.array([[aspect_ratio, 0], [shear, 1]])
    matrix *= size / np.ptp(corners @ matrix.T, axis=0).max()
    points = corners @ matrix.T
    box = np.concatenate([points.min(axis=0), points.max(axis=0)])
    tile_size = np.array(tile_shape[::-1])
    center = tile_size / 2 + rng.uniform(-0.5, 0.5, 2) * np.abs(tile_size - 0.8 * size)
    offset = center - (box[:2] + box[2:]) / 2
    # OpenCV's coordinates are of pixel centers, and a box's of pixel edges.
    return np.c_[matrix, offset - 0.5], box + np.tile(offset, 2)


def _blend_sprite(canvas: NDArray[Any], sprite: NDArray[Any], affine: NDArray[Any], rng: np.random.Generator) -> None:
    """Draws `sprite` on the float `canvas` in place, with random sharpness, contrast and lighting."""
    scale = math.sqrt(abs(np.linalg.det(affine[:, :2])))
    # The blur also antialiases the warp.
    blurred = cv2.GaussianBlur(sprite, (0, 0), (0.2 + 0.7 * rng.random() ** 2) / scale)
    warped = cv2.warpAffine(blurred, affine, canvas.shape[1::-1]).astype(np.float32)
    alpha = warped[..., 3:] / 255
    ambient = (float(canvas.mean()) / 255 + 0.15) ** 0.6
    gain = ambient * math.exp(rng.triangular(-1, 0.25, 0.9))
    # A negative black level gives the saturated colors of a phone's camera, and a positive one haze.
    black_level = rng.uniform(-35, 25) * min(gain, 1)
    canvas *= 1 - alpha
    canvas += warped[..., :3] * gain + alpha * black_level

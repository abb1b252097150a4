"""Renders a synthetic sign from its design, and degrades it to resemble a GTSRB image.

A sign is a plate with an optional symbol: text, a glyph, arrows or a random pictogram. Each `draw_*` function returns
a symbol as a mask that is cropped to its bounding box. The order of the random draws determines the trained weights.
"""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import matplotlib
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from roadcraft.images import decode_bgr, encode_jpeg

SymbolMask = NDArray[np.uint8]
Stroke = Sequence[tuple[float, float]]  # A polyline with x to the right and y down, each from -1 to 1.
RgbColor = tuple[int, int, int]

CANVAS_SIZE = 64
RED = (200, 40, 40)
WHITE = (230, 230, 230)
BLACK = (30, 30, 35)
BLUE = (25, 80, 180)
YELLOW = (235, 180, 30)
GREEN = (20, 130, 80)
BROWN = (120, 70, 40)
GRAY = (90, 90, 90)

_MASK_SIZE = 48
_SUBPIXEL_BITS = 4
_SENSOR_NOISE = np.random.default_rng(0).normal(0, 1, (4 * CANVAS_SIZE, CANVAS_SIZE, 3)).astype(np.float32)
_POLE_CORNERS = np.array([(-0.1, 0), (0.1, 0), (0.1, 2), (-0.1, 2)])
_POLE_PROBABILITY = 0.6
_WHITE_BORDER_PROBABILITY = 0.5
_BACKLIGHT_PROBABILITY = 0.13
_JPEG_PROBABILITY = 0.2
_MIN_RESOLUTION = 18

# Matplotlib bundles these fonts on every platform. The index after the last selects Pillow's default font.
_FONT_NAMES = ("DejaVuSans-Bold", "DejaVuSans", "cmss10", "STIXGeneralBol")
_WEIGHTED_FONT_INDICES = (0, 0, 1, 1, 2, 2, 3, 4, 4, 4)
_BOLD_FONT_INDICES = (0, 3)
# Greek, Cyrillic, weather, zodiac, chess and dingbats. Stars and wheels are omitted, because they resemble the signs
# for ice and roundabouts.
_GLYPH_RANGES = ((0x3B1, 0x3C9), (0x410, 0x42F), (0x2600, 0x262F), (0x263D, 0x266F), (0x2690, 0x269C))
_GLYPHS = [
    *(chr(code_point) for first, last in _GLYPH_RANGES for code_point in range(first, last + 1)),
    *"ABCDEFGHKMNPRTUVWXYZ+?&✂✆✈✉✌✍✎✔✖✚✝",
]


class PlateShape(NamedTuple):
    """The outline of a sign, in units in which its longer side is 2."""

    corners: NDArray[Any]  # [n, 2], relative to the shape's center, with y down.
    symbol_radius: float  # Half of the height that is available to a symbol.
    center_offset: float = 0  # The distance of the shape's center below that of its bounding box.


class Plate(NamedTuple):
    """The shape and colors of a sign."""

    shape: PlateShape
    rim_color: RgbColor
    face_color: RgbColor
    symbol_color: RgbColor
    rim_fraction: float  # The rim's width as a fraction of the distance from the edge to the center.


class SignDesign(NamedTuple):
    """One class of synthetic sign. Its renderings differ in font, stroke width and proportions."""

    plate: Plate
    draw_symbol: Callable[[np.random.Generator], SymbolMask] | None = None
    symbol_extent: tuple[float, float] | None = None  # Half width and height. None fits it at its own aspect ratio.
    strike_slopes: tuple[float, ...] = ()  # The slopes of any bars across the sign.
    strike_color: RgbColor = RED
    strike_scale: tuple[float, float] = (1, 1)  # Factors on a bar's length and width.


def _make_regular_polygon(corner_count: int, start_degrees: float, radius: float) -> NDArray[Any]:
    angles = np.radians(start_degrees + np.arange(corner_count) * 360 / corner_count)
    return radius * np.stack([np.cos(angles), np.sin(angles)], axis=1)


DISC = PlateShape(_make_regular_polygon(32, 0, 1), 0.56)
OCTAGON = PlateShape(_make_regular_polygon(8, 22.5, 1.08), 0.75)
TRIANGLE = PlateShape(_make_regular_polygon(3, -90, 1.2) * (1, 1.06), 0.36, 0.3)
INVERTED_TRIANGLE = PlateShape(-TRIANGLE.corners, 0.36, -0.3)
DIAMOND = PlateShape(_make_regular_polygon(4, 0, 1.05), 0.48)
SQUARE = PlateShape(_make_regular_polygon(4, 45, 1.36), 0.66)
RECTANGLE = PlateShape(SQUARE.corners * (0.75, 1), 0.56)


def draw_text(text: str, rng: np.random.Generator) -> SymbolMask:
    """Returns `text` in a random font and stroke width."""
    font_index = int(rng.choice(_WEIGHTED_FONT_INDICES))
    stroke_width = 0 if font_index in _BOLD_FONT_INDICES else int(rng.integers(3))
    return _rasterize_text(text, font_index, stroke_width)


def draw_measure(number: str, unit: str, rng: np.random.Generator) -> SymbolMask:
    """Returns `number` followed by `unit`, which is often smaller."""
    number_mask = draw_text(number, rng)
    height = len(number_mask)
    unit_height = round(height * rng.uniform(0.45, 0.9))
    unit_mask = cv2.resize(draw_text(unit, rng), (round(0.7 * unit_height), unit_height), interpolation=cv2.INTER_AREA)
    return np.hstack([number_mask, np.pad(unit_mask, ((height - unit_height, 0), (3, 0)))])


def draw_glyph(rng: np.random.Generator) -> SymbolMask:
    """Returns a random letter or Unicode symbol."""
    glyph = _GLYPHS[rng.integers(len(_GLYPHS))]
    return _rasterize_text(glyph, font_index=int(rng.integers(2)), stroke_width=int(rng.integers(2)))


def draw_arrows(strokes: Sequence[Stroke], rng: np.random.Generator) -> SymbolMask:
    """Returns `strokes` as arrows, each with its head at the last point."""
    mask = _make_empty_mask()
    thickness = int(rng.integers(4, 8)) - len(strokes) + 1
    head_length = rng.uniform(0.5, 0.8)
    for stroke in strokes:
        points = np.array(stroke, float)
        tip = points[-1].copy()
        direction = points[-1] - points[-2]
        direction *= head_length / np.linalg.norm(direction) / len(strokes) ** 0.4
        normal = direction[::-1] * (0.62, -0.62)
        points[-1] -= 0.8 * direction
        head = [tip, tip - direction + normal, tip - direction - normal]
        cv2.polylines(mask, [_to_mask_pixels(points)], False, 255, thickness, cv2.LINE_AA)
        cv2.fillPoly(mask, [_to_mask_pixels(head)], 255, cv2.LINE_AA)
    return _crop_mask(mask)


def draw_pictogram(rng: np.random.Generator) -> SymbolMask:
    """Returns random lines, rectangles, polygons and circles, with holes. Many are symmetric, as real ones are."""
    mask = _make_empty_mask()
    for primitive_index in range(rng.integers(3, 9)):
        is_hole = primitive_index > 2 and rng.random() < 0.3
        value = 0 if is_hole else 255
        spread = 0.3 if is_hole else 0.7
        selector = rng.random()
        center = rng.uniform(-0.6, 0.6, 2)
        points = _to_mask_pixels(np.clip(center + rng.uniform(-spread, spread, (4, 2)), -1, 1))
        thickness = int(rng.integers(2, 6))
        if selector < 0.4:
            cv2.polylines(mask, [points[: rng.integers(2, 5)]], False, value, thickness, cv2.LINE_AA)
        elif selector < 0.6:
            thickness = int(rng.choice([cv2.FILLED, cv2.FILLED, 2]))
            cv2.rectangle(mask, points[0].tolist(), points[1].tolist(), value, thickness)
        elif selector < 0.75:
            cv2.fillPoly(mask, [points], value, cv2.LINE_AA)
        else:
            radius = int(rng.uniform(0.3, 1) * spread * _MASK_SIZE / 3)
            cv2.circle(mask, points[0].tolist(), radius, value, int(rng.choice([cv2.FILLED, 2])), cv2.LINE_AA)
    if rng.random() < 0.35:
        mask = np.maximum(mask, mask[:, ::-1])
    return _crop_mask(mask) if mask.any() else draw_pictogram(rng)


def draw_pedestrian(rng: np.random.Generator) -> SymbolMask:
    """Returns a walking stick figure with randomly perturbed joints."""
    mask = _make_empty_mask()
    base_thickness = int(rng.integers(3, 6))
    legs = [(-0.5, 1.1), (-0.3, 0.5), (0, 0.1), (0.2, 0.6), (0.55, 1.1)]
    arms = [(-0.5, 0), (0, -0.6), (0.45, 0)]
    torso = [(0, -0.55), (0, 0.1)]
    for joints, extra_thickness in ((legs, -1), (arms, -2), (torso, 2)):
        points = _to_mask_pixels(joints + rng.normal(0, 0.05, (len(joints), 2)))
        cv2.polylines(mask, [points], False, 255, base_thickness + extra_thickness, cv2.LINE_AA)
    cv2.circle(mask, _to_mask_pixels((-0.05, -1)).tolist(), 3, 255, cv2.FILLED, cv2.LINE_AA)
    return _crop_mask(mask)


def draw_triangle_cutout(symbol: SymbolMask) -> SymbolMask:
    """Returns a filled triangle with `symbol` cut out of it."""
    mask = _make_empty_mask()
    corners = np.array([(_MASK_SIZE // 2, 2), (0, _MASK_SIZE - 2), (_MASK_SIZE, _MASK_SIZE - 2)])
    cv2.fillPoly(mask, [corners], 255, cv2.LINE_AA)
    mask[16:43, 15:33] = np.minimum(mask[16:43, 15:33], 255 - cv2.resize(symbol, (18, 27)))
    return _crop_mask(mask)


def render_sign(
    design: SignDesign, background: NDArray[np.uint8], size: tuple[int, int], rng: np.random.Generator
) -> NDArray[Any]:
    """Renders `design` with random lighting, resolution, blur, noise and JPEG artifacts.

    Args:
        design: The sign to render.
        background: An RGB image, [CANVAS_SIZE, CANVAS_SIZE, 3].
        size: The height and width of the result.
        rng: The source of all randomness.

    Returns:
        A uint8 RGB image, [height, width, 3].
    """
    resolution = int(min(CANVAS_SIZE, _MIN_RESOLUTION * np.exp(rng.uniform(0, 1.5))))
    is_backlit = rng.random() < _BACKLIGHT_PROBABILITY
    contrast = rng.uniform(0.3, 1.6) if is_backlit else rng.uniform(0.1, 1) ** 2
    brightness = rng.uniform(40, 180) if is_backlit else (1 - contrast) * rng.uniform(20, 240)
    canvas = np.asarray(cv2.convertScaleAbs(background, None, contrast, brightness))
    canvas, _ = paint_sign(design, canvas, is_backlit, rng)
    blurred = cv2.GaussianBlur(canvas, (5, 5), rng.uniform(0.2, 0.9) * CANVAS_SIZE / resolution)
    downscaled = cv2.resize(blurred, (resolution, resolution)).astype(np.float32)
    gain = float(np.exp(rng.uniform(-1.5, 0.45)))
    noise_row = rng.integers(3 * CANVAS_SIZE)
    noise = _SENSOR_NOISE[noise_row : noise_row + resolution, :resolution] * rng.uniform(0, 4)
    black_level = rng.uniform(0, 20)
    image = np.clip(downscaled * gain + noise + black_level, 0, 255).astype(np.uint8)
    if rng.random() < _JPEG_PROBABILITY:
        # The codec takes the channels for BGR, but the round trip preserves their order.
        image = decode_bgr(encode_jpeg(image, int(rng.integers(20, 70))))
    return cv2.resize(image, size[::-1])


def paint_sign(
    design: SignDesign, canvas: NDArray[Any], is_backlit: bool, rng: np.random.Generator
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Paints `design` with a random pose and randomly faded colors.

    Args:
        design: The sign to paint.
        canvas: A square uint8 image, which is modified. It is RGB, or RGBA with premultiplied alpha.
        is_backlit: Whether the sun is behind the sign, which is then dark and veiled by glare.
        rng: The source of all randomness.

    Returns:
        The painted image, and the plate's corners in its pixels, [n, 2].
    """
    plate = design.plate
    shape = plate.shape
    _, canvas_size, channel_count = canvas.shape
    radius = canvas_size / 2 * rng.uniform(0.66, 0.88)
    plate_to_canvas = radius * (np.diag([rng.uniform(0.88, 1.03), 1]) + rng.normal(0, 0.025, (2, 2)))
    center = canvas_size / 2 - 0.5 + rng.normal(0, 0.7, 2) + (0, radius * shape.center_offset)
    fading = rng.uniform(0, 0.75) ** 2
    gain = rng.uniform(0.15, 0.5) if is_backlit else 1
    veil = rng.uniform(15, 80) + rng.normal(0, 5, 3) if is_backlit else 0

    def jitter_color(color: RgbColor) -> list[float]:
        faded = color + fading * (np.mean(color) / 2 + 50 - np.array(color))
        return [*((faded + rng.normal(0, 8, 3)) * gain + veil).tolist(), 255][:channel_count]

    def fill_polygon(corners: NDArray[Any], color: RgbColor) -> None:
        points = ((corners @ plate_to_canvas.T + center) * 2**_SUBPIXEL_BITS).astype(np.int32)
        cv2.fillConvexPoly(canvas, points, jitter_color(color), cv2.LINE_AA, _SUBPIXEL_BITS)

    if rng.random() < _POLE_PROBABILITY:
        fill_polygon(_POLE_CORNERS, GRAY)
    if rng.random() < _WHITE_BORDER_PROBABILITY:
        fill_polygon(shape.corners * 1.04, WHITE)
    fill_polygon(shape.corners * 0.98, plate.rim_color)
    fill_polygon(shape.corners * (0.98 - plate.rim_fraction * rng.uniform(0.8, 1.2)), plate.face_color)
    if design.draw_symbol:
        mask = design.draw_symbol(rng)
        extent = _get_symbol_extent(design, mask) * rng.uniform(0.88, 1.1, 2)
        # The mask is downscaled first, because warpAffine does not antialias.
        mask = np.asarray(cv2.resize(mask, np.ceil(2.6 * radius * extent).astype(int), interpolation=cv2.INTER_AREA))
        mask_size = np.array(mask.shape[::-1])
        mask_to_canvas = plate_to_canvas * (2 * extent / mask_size)
        affine = np.c_[mask_to_canvas, center - mask_to_canvas @ (mask_size - 1) / 2]
        opacity = cv2.warpAffine(mask, affine, (canvas_size, canvas_size)).astype(np.float32) / 255
        foreground = np.empty_like(canvas)
        foreground[:] = np.clip(jitter_color(plate.symbol_color), 0, 255)
        canvas = np.asarray(cv2.blendLinear(foreground, canvas, opacity, 1 - opacity))
    for slope in design.strike_slopes:
        length_scale, width_scale = design.strike_scale
        direction = 0.66 * np.array([1, slope]) * length_scale
        normal = rng.uniform(0.03, 0.075) * np.array([-slope, 1]) * width_scale
        bar = np.array([direction + normal, direction - normal, -direction - normal, normal - direction])
        fill_polygon(bar, design.strike_color)
    return canvas, shape.corners @ plate_to_canvas.T + center


def _get_symbol_extent(design: SignDesign, mask: SymbolMask) -> NDArray[Any]:
    if design.symbol_extent is not None:
        return np.array(design.symbol_extent)
    mask_size = np.array(mask.shape[::-1])
    return mask_size * design.plate.shape.symbol_radius * min(1.25 / mask_size.max(), 1.4 / np.hypot(*mask_size))


@functools.cache
def _load_font(font_index: int) -> Any:
    if font_index == len(_FONT_NAMES):
        return ImageFont.load_default(_MASK_SIZE)
    path = Path(matplotlib.get_data_path(), "fonts", "ttf", f"{_FONT_NAMES[font_index]}.ttf")
    return ImageFont.truetype(path, _MASK_SIZE)


@functools.lru_cache(4096)
def _rasterize_text(text: str, font_index: int, stroke_width: int) -> SymbolMask:
    image = Image.new("L", (_MASK_SIZE * (len(text) + 1), 2 * _MASK_SIZE))
    ImageDraw.Draw(image).text((8, 8), text, 255, _load_font(font_index), stroke_width=stroke_width)
    return _crop_mask(np.array(image))


def _make_empty_mask() -> SymbolMask:
    return np.zeros((_MASK_SIZE, _MASK_SIZE), np.uint8)


def _crop_mask(mask: Any) -> SymbolMask:
    left, top, width, height = cv2.boundingRect(mask)
    return mask[top : top + height, left : left + width]


def _to_mask_pixels(points: Any) -> NDArray[np.int32]:
    return np.round((np.asarray(points) * 0.36 + 0.5) * _MASK_SIZE).astype(np.int32)

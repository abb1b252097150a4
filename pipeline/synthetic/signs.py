"""Generates synthetic training images for outlier exposure, from which a model learns to give a low confidence.

Backgrounds have no sign. They surround loose crops, and are also used by themselves. Synthetic signs are mostly of
classes that the model does not have. Some GTSRB classes are rendered too, since a network would otherwise only learn
to tell renderings from photographs. The generators are seeded, so the order of their draws determines the weights.
"""

import functools
import re
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from pipeline.data.gtsrb import CLASS_NAMES
from pipeline.synthetic import drawing
from pipeline.synthetic.drawing import BLACK, BLUE, BROWN, GRAY, GREEN, RED, WHITE, YELLOW, Plate, SignDesign, Stroke

OOD_LABEL = -2  # The class id of an out-of-distribution sign.
VIEWS_PER_DESIGN = 3

_SCENE_SIZE = 192
_CROPS_PER_SCENE = 16
_MIN_CROP_SIZE = 16
_MAX_SIGN_BACKGROUNDS = 1024
# Consecutive designs share a plate, so that a batch has classes that differ only in their symbol.
_DESIGNS_PER_PLATE = 4
_KNOWN_CLASS_PROBABILITY = 0.3
# In northern and eastern Europe, a red rim has an amber face, and may be thin.
_AMBER_PROBABILITY = 0.12
_AMBER_TRIANGLE_PROBABILITY = 0.3

_PROHIBITION_PLATE = Plate(drawing.DISC, RED, WHITE, BLACK, 0.23)
_MANDATORY_PLATE = Plate(drawing.DISC, WHITE, BLUE, WHITE, 0.03)
_WARNING_PLATE = Plate(drawing.TRIANGLE, RED, WHITE, BLACK, 0.27)
_YIELD_PLATE = _WARNING_PLATE._replace(shape=drawing.INVERTED_TRIANGLE)
_PRIORITY_PLATE = Plate(drawing.DIAMOND, WHITE, YELLOW, BLACK, 0.38)
_DERESTRICTION_PLATE = Plate(drawing.DISC, GRAY, WHITE, BLACK, 0.04)
_STOP_PLATE = Plate(drawing.OCTAGON, WHITE, RED, WHITE, 0.05)
_PANEL_PLATE = _MANDATORY_PLATE._replace(shape=drawing.RECTANGLE)
_END_OF_PRIORITY_DESIGN = SignDesign(_PRIORITY_PLATE, strike_slopes=(-1,), strike_color=BLACK, strike_scale=(0.7, 1.6))
_PLATE_SHAPES = (drawing.DISC, drawing.DISC, drawing.TRIANGLE, drawing.DIAMOND, drawing.SQUARE, drawing.RECTANGLE)
_COLOR_SCHEMES = (  # The colors of the rim, the face and the symbol.
    (BLACK, YELLOW, BLACK), (YELLOW, YELLOW, BLACK), (BLACK, WHITE, BLACK), (WHITE, BLUE, WHITE), (RED, BLUE, WHITE),
    (WHITE, GREEN, WHITE), (WHITE, RED, WHITE), (WHITE, BROWN, WHITE), (BLUE, WHITE, BLACK),
)  # fmt: skip

_SPEED_LIMIT_CLASS_IDS = {20: 0, 30: 1, 50: 2, 60: 3, 70: 4, 80: 5, 100: 7, 120: 8}
# The relative frequency of a class among the renderings, if not 1. Other numbers are the outliers nearest to any real
# class. The letters of a stop sign differ most between countries and toys, and blur into the bar of "No entry".
_CLASS_REPEATS = dict.fromkeys(_SPEED_LIMIT_CLASS_IDS.values(), 3) | {13: 2, 14: 7, 17: 2}
_OOD_NUMBERS = (*range(2, 10), *range(5, 100, 10), *(5, 10, 40, 90, 110, 130) * 4, 12, 140, 150)
# Limits of weight and size.
_OOD_MEASURES = (2, 3, 5, 6, 7, 8, 10, 12, 2.5, 3.5, 7.5)
_MEASURE_PROBABILITY = 0.12

_AHEAD_ARROW: list[Stroke] = [[(0, 1), (0, -1)]]
_KEEP_RIGHT_ARROW: list[Stroke] = [[(-0.8, -0.8), (0.8, 0.8)]]
_TURN_RIGHT_ARROW: list[Stroke] = [[(-0.55, 1), (-0.55, 0.1), (-0.4, -0.25), (-0.05, -0.4), (1, -0.4)]]
_AHEAD_OR_RIGHT_ARROW: list[Stroke] = [[(-0.4, 1), (-0.4, -1)], [(-0.4, 1), (-0.35, 0.5), (0, 0.25), (1, 0.25)]]
_OOD_ARROWS: tuple[list[Stroke], ...] = (
    [[(-1, 0), (1, 0)]],
    [[(0, -1), (0, 1)]],
    [[(0.6, 1), (0.6, -0.5), (0.3, -0.9), (-0.2, -0.9), (-0.5, -0.5), (-0.5, 0.9)]],
    [[(0, 1), (0, -0.1), (side * 0.25, -0.4), (side, -0.4)] for side in (-1, 1)],
    [[(-0.5, -1), (-0.5, 1)], [(0.5, 1), (0.5, -1)]],
    [[(0, -0.9), (side * 0.9, 0.8)] for side in (-1, 1)],
)


class SyntheticSigns(NamedTuple):
    """Rendered signs and their labels."""

    images: NDArray[np.uint8]  # [designs, VIEWS_PER_DESIGN, height, width, 3]
    class_ids: NDArray[np.float32]  # [designs]: OOD_LABEL, or one of the model's class ids.


def generate_backgrounds(size: tuple[int, int], count: int = 2048) -> NDArray[np.uint8]:
    """Returns RGB images with no sign, [n, *size, 3], where n is `count` rounded down to a multiple of 16."""
    rng = np.random.default_rng(0)
    backgrounds = []
    for _ in range(count // _CROPS_PER_SCENE):
        scene = _generate_scene(rng)
        for crop_size in rng.integers(_MIN_CROP_SIZE, _SCENE_SIZE, _CROPS_PER_SCENE):
            top, left = rng.integers(0, _SCENE_SIZE - crop_size, 2)
            crop = scene[top : top + crop_size, left : left + crop_size]
            interpolation = cv2.INTER_AREA if crop_size > size[0] else cv2.INTER_LINEAR
            backgrounds.append(cv2.resize(crop, size[::-1], interpolation=interpolation))
    return np.array(backgrounds)


def generate_synthetic_signs(class_names: Sequence[str], size: tuple[int, int], design_count: int) -> SyntheticSigns:
    """Renders VIEWS_PER_DESIGN views of each of `design_count` random sign designs.

    Args:
        class_names: The model's classes. Those that are GTSRB's may be rendered, with their index here as the label.
        size: The height and width of the images.
        design_count: The number of designs.
    """
    rng = np.random.default_rng(0)
    known_designs = [(class_names.index(name), design) for name, design in _list_gtsrb_designs() if name in class_names]
    reserved_words = _find_reserved_words(class_names)
    labeled_designs = []
    for design_index in range(design_count):
        if design_index % _DESIGNS_PER_PLATE == 0:
            plate = _sample_plate(rng)
        if known_designs and rng.random() < _KNOWN_CLASS_PROBABILITY:
            class_id, design = known_designs[rng.integers(len(known_designs))]
        else:
            class_id, design = OOD_LABEL, _sample_ood_design(plate, reserved_words, rng)
        labeled_designs.append((class_id, _sample_national_style(design, rng)))

    background_count = min(_MAX_SIGN_BACKGROUNDS, _CROPS_PER_SCENE + design_count)
    backgrounds = generate_backgrounds((drawing.CANVAS_SIZE, drawing.CANVAS_SIZE), background_count)

    def render_view(design: SignDesign) -> NDArray[np.uint8]:
        return drawing.render_sign(design, backgrounds[rng.integers(len(backgrounds))], size, rng)

    images = [[render_view(design) for _ in range(VIEWS_PER_DESIGN)] for _, design in labeled_designs]
    return SyntheticSigns(np.array(images), np.array([class_id for class_id, _ in labeled_designs], np.float32))


def sample_design(rng: np.random.Generator) -> SignDesign:
    """Returns a random sign for a detector to learn from, of one of GTSRB's classes or of another."""
    selector = rng.random()
    # Pedestrian crossings are frequent in street scenes, where they are rarely labeled.
    if selector < 0.07:
        design = _make_cutout_design(_MANDATORY_PLATE._replace(shape=drawing.SQUARE), drawing.draw_pedestrian)
    # These two have shapes of their own, and so too few examples otherwise.
    elif selector < 0.15:
        design = _make_text_design(_STOP_PLATE, "STOP")
    elif selector < 0.19:
        design = SignDesign(_YIELD_PLATE)
    elif selector < 0.52:
        designs = _list_gtsrb_designs()
        _, design = designs[rng.integers(len(designs))]
    else:
        design = _sample_ood_design(_sample_plate(rng), (), rng)
    return _sample_national_style(design, rng)


def _find_reserved_words(class_names: Sequence[str]) -> set[str]:
    """Returns the numbers and the lowercase words in the names of a user's classes, which no outlier may depict.

    If a class is called "Limit 40", a sign that shows 40 is not out-of-distribution. A name that is only a number is an
    id, and no outlier depicts a class of GTSRB.
    """
    names = " ".join(name for name in class_names if name not in CLASS_NAMES and not name.isdecimal())
    return set(re.findall(r"\d+(?:\.\d+)?|[a-z]+", names.lower().replace(",", ".")))


def _sample_color(rng: np.random.Generator) -> list[float]:
    """Returns an RGB color that is usually dull, as outdoors, and sometimes as saturated as paint."""
    saturation = 140 if rng.random() < 0.2 else 30
    return np.clip(rng.uniform(10, 245) + rng.normal(0, 0.6, 3) * saturation, 0, 255).tolist()


def _generate_scene(rng: np.random.Generator) -> NDArray[np.uint8]:
    """Returns a vertical gradient with random shapes, largest first, and multiplicative noise at three scales."""
    top_color = _sample_color(rng)
    bottom_color = _sample_color(rng)
    scene = cv2.resize(np.array([[top_color] * 2, [bottom_color] * 2], np.uint8), (_SCENE_SIZE, _SCENE_SIZE))
    shape_count = rng.integers(4, 80)
    radii = np.sort(rng.uniform(0.1, 1, shape_count) ** 3)[::-1] * _SCENE_SIZE / 2 + 2
    for radius in radii:
        center = rng.uniform(0, _SCENE_SIZE, 2)
        selector = rng.random()
        corners = (center + rng.normal(0, radius, (rng.integers(3, 7), 2))).astype(np.int32)
        if selector < 0.5:
            cv2.fillPoly(scene, [corners], _sample_color(rng), cv2.LINE_AA)
        elif selector < 0.8:
            points = corners[:3] * 2 - center.astype(np.int32)
            cv2.polylines(scene, [points], False, _sample_color(rng), int(rng.integers(1, 6)), cv2.LINE_AA)
        else:
            axes = (radius * rng.uniform(0.2, 1, 2)).astype(int).tolist()
            angle = rng.uniform(0, 180)
            cv2.ellipse(scene, center.astype(int).tolist(), axes, angle, 0, 360, _sample_color(rng), cv2.FILLED)
    noise = sum(_generate_noise(max_resolution, rng) for max_resolution in (12, 48, 160))
    return np.clip(scene * (1 + np.asarray(noise)[..., None]), 0, 255).astype(np.uint8)


def _generate_noise(max_resolution: int, rng: np.random.Generator) -> NDArray[np.float64]:
    std = rng.uniform(0, 0.15)
    resolution = rng.integers(max_resolution // 2, max_resolution, 2)
    return np.asarray(cv2.resize(rng.normal(0, std, resolution), (_SCENE_SIZE, _SCENE_SIZE)))


def _compute_text_extent(plate: Plate, character_count: int) -> tuple[float, float]:
    half_width = {1: 0.42, 2: 0.88}.get(character_count, 1.06)
    half_height = 0.76 - 0.06 * character_count
    return half_width * plate.shape.symbol_radius, half_height * plate.shape.symbol_radius


def _make_text_design(plate: Plate, text: str) -> SignDesign:
    return SignDesign(plate, functools.partial(drawing.draw_text, text), _compute_text_extent(plate, len(text)))


def _make_arrow_design(plate: Plate, strokes: Sequence[Stroke], x_scale: int = 1) -> SignDesign:
    """Returns a design with `strokes` as arrows, which an `x_scale` of -1 mirrors."""
    scaled_strokes = [[(x_scale * x, y) for x, y in stroke] for stroke in strokes]
    return SignDesign(plate, functools.partial(drawing.draw_arrows, scaled_strokes))


def _make_cutout_design(plate: Plate, draw_inner: Callable[[np.random.Generator], drawing.SymbolMask]) -> SignDesign:
    """Returns a design with a triangle, from which the symbol that `draw_inner` draws is cut out."""
    extent = 1.2 * plate.shape.symbol_radius
    return SignDesign(plate, lambda view_rng: drawing.draw_triangle_cutout(draw_inner(view_rng)), (extent, extent))


def _add_derestriction_bar(design: SignDesign) -> SignDesign:
    return design._replace(strike_slopes=(-1,), strike_color=GRAY)


def _make_panel_design(symbol: drawing.SymbolMask) -> SignDesign:
    """Returns an information sign, such as a bus stop, with `symbol` on a white panel."""
    panel = np.asarray(255 - np.pad(cv2.resize(symbol, (30, 22)), ((9, 9), (5, 5))), np.uint8)
    return SignDesign(_PANEL_PLATE, lambda rng: panel, (0.54, 0.5))


@functools.cache
def _list_gtsrb_designs() -> list[tuple[str, SignDesign]]:
    """Returns the class name and the design of each GTSRB class that can be rendered, with its repeats."""
    bar = np.full((8, 8), 255, np.uint8)
    designs_by_id = {
        6: _add_derestriction_bar(_make_text_design(_DERESTRICTION_PLATE, "80")),
        12: SignDesign(_PRIORITY_PLATE),
        13: SignDesign(_YIELD_PLATE),
        14: _make_text_design(_STOP_PLATE, "STOP"),
        15: SignDesign(_PROHIBITION_PLATE),
        17: SignDesign(Plate(drawing.DISC, RED, RED, WHITE, 0), lambda rng: bar, (0.76, 0.16)),
        18: _make_text_design(_WARNING_PLATE, "!")._replace(symbol_extent=(0.08, 0.4)),
        27: SignDesign(_WARNING_PLATE, drawing.draw_pedestrian),
        32: _add_derestriction_bar(SignDesign(_DERESTRICTION_PLATE)),
        35: _make_arrow_design(_MANDATORY_PLATE, _AHEAD_ARROW),
    }
    # Each right-pointing class is followed by its mirror image.
    for class_id, strokes in ((33, _TURN_RIGHT_ARROW), (36, _AHEAD_OR_RIGHT_ARROW), (38, _KEEP_RIGHT_ARROW)):
        designs_by_id[class_id] = _make_arrow_design(_MANDATORY_PLATE, strokes)
        designs_by_id[class_id + 1] = _make_arrow_design(_MANDATORY_PLATE, strokes, x_scale=-1)
    for speed, class_id in _SPEED_LIMIT_CLASS_IDS.items():
        designs_by_id[class_id] = _make_text_design(_PROHIBITION_PLATE, str(speed))
    return [
        (CLASS_NAMES[class_id], design)
        for class_id, design in designs_by_id.items()
        for _ in range(_CLASS_REPEATS.get(class_id, 1))
    ]


def _sample_national_style(design: SignDesign, rng: np.random.Generator) -> SignDesign:
    """Returns `design` with the colors and proportions of a random country, in which it has the same meaning."""
    plate = design.plate
    if plate is _STOP_PLATE:
        extent = np.multiply(design.symbol_extent or (), rng.uniform((0.82, 0.65), (1.05, 1.05)))
        return design._replace(plate=plate._replace(rim_fraction=rng.uniform(0.02, 0.14)), symbol_extent=tuple(extent))
    probability = _AMBER_PROBABILITY if plate.shape is drawing.DISC else _AMBER_TRIANGLE_PROBABILITY
    if (plate.rim_color, plate.face_color) == (RED, WHITE) and rng.random() < probability:
        face_color = (240, int(rng.integers(130, 220)), 30)
        plate = plate._replace(face_color=face_color, rim_fraction=plate.rim_fraction * rng.uniform(0.3, 1))
    return design._replace(plate=plate)


def _sample_plate(rng: np.random.Generator) -> Plate:
    rim_color, face_color, symbol_color = _COLOR_SCHEMES[rng.integers(len(_COLOR_SCHEMES))]
    shape = _PLATE_SHAPES[rng.integers(len(_PLATE_SHAPES))]
    if shape is drawing.DISC and rim_color == WHITE and face_color == BLUE:
        random_plate = _MANDATORY_PLATE
    else:
        random_plate = Plate(shape, rim_color, face_color, symbol_color, 0.2 if rim_color in (RED, BLUE) else 0.08)
    information_plate = _MANDATORY_PLATE._replace(shape=drawing.SQUARE if rng.random() < 0.7 else drawing.RECTANGLE)
    plates, probabilities = zip(
        (_PROHIBITION_PLATE, 0.39),
        (_MANDATORY_PLATE, 0.15),
        (_WARNING_PLATE, 0.12),
        (_DERESTRICTION_PLATE, 0.03),
        (_PRIORITY_PLATE, 0.015),
        (_PANEL_PLATE, 0.025),
        (information_plate, 0.11),
        (random_plate, 0.16),
        strict=True,
    )
    return plates[rng.choice(len(plates), p=probabilities)]


def _sample_ood_design(plate: Plate, reserved_words: Collection[str], rng: np.random.Generator) -> SignDesign:
    """Returns a design on `plate` that is no GTSRB class: a number, a reused symbol, arrows, a glyph or a pictogram."""
    if plate is _PRIORITY_PLATE and "priority" not in reserved_words:
        return _END_OF_PRIORITY_DESIGN
    if plate is _PANEL_PLATE:
        return _make_panel_design(drawing.draw_pictogram(rng))
    selector = rng.random()
    if selector < _get_number_probability(plate) and (design := _sample_number_design(plate, reserved_words, rng)):
        return design
    is_disc = plate.shape is drawing.DISC
    if plate.shape is not drawing.TRIANGLE and selector > (0.93 if is_disc else 0.6):
        design = _sample_reused_symbol_design(plate, rng)
    elif plate is not _WARNING_PLATE and rng.random() < 0.13:
        design = _make_arrow_design(plate, _OOD_ARROWS[rng.integers(len(_OOD_ARROWS))], rng.choice([-1, 1]))
    else:
        mask = drawing.draw_glyph(rng) if rng.random() < 0.35 else drawing.draw_pictogram(rng)
        design = SignDesign(plate, lambda view_rng: mask)

    if plate is _DERESTRICTION_PLATE:
        return _add_derestriction_bar(design)
    strike_probability = 0.4 if plate.rim_color == RED else 0.1
    if is_disc and rng.random() < strike_probability:
        slope_options = ((-1,), (1,), (1,), (-1, 1))
        return design._replace(strike_slopes=slope_options[rng.integers(len(slope_options))])
    return design


def _get_number_probability(plate: Plate) -> float:
    if plate is _PROHIBITION_PLATE:
        return 0.4
    return 0.5 if plate is _DERESTRICTION_PLATE else 0.08


def _sample_number_design(plate: Plate, reserved_words: Collection[str], rng: np.random.Generator) -> SignDesign | None:
    """Returns a design with a number or a measure, or None if all of the candidates are in `reserved_words`."""
    is_measure = plate is _PROHIBITION_PLATE and rng.random() < _MEASURE_PROBABILITY
    candidates = list(_OOD_MEASURES if is_measure else _OOD_NUMBERS)
    if plate is not _PROHIBITION_PLATE:
        # On another plate, the number of a known limit has another meaning. The end of the limit of 80 is a class.
        candidates += _SPEED_LIMIT_CLASS_IDS.keys() - {80}
    numbers = [str(number) for number in candidates if str(number) not in reserved_words]
    if not numbers:
        return None
    number = str(rng.choice(numbers))
    if is_measure:
        draw_measure = functools.partial(drawing.draw_measure, number, rng.choice(["t", "t", "m"]))
        return SignDesign(plate, draw_measure, _compute_text_extent(plate, len(number) + 1))
    design = _make_text_design(plate, number)
    return _add_derestriction_bar(design) if plate is _DERESTRICTION_PLATE else design


def _sample_reused_symbol_design(plate: Plate, rng: np.random.Generator) -> SignDesign:
    """Returns a design with a known sign's symbol, on a `plate` where it has another meaning."""
    selector = rng.random()
    if plate.shape is drawing.SQUARE and selector < 0.4:
        return _make_cutout_design(plate, drawing.draw_pedestrian if selector < 0.3 else drawing.draw_pictogram)
    if selector > 0.85 or plate is _MANDATORY_PLATE:
        return SignDesign(plate, drawing.draw_pedestrian)
    arrows = (_AHEAD_ARROW, _AHEAD_ARROW, _AHEAD_ARROW, _TURN_RIGHT_ARROW, _AHEAD_OR_RIGHT_ARROW)
    return _make_arrow_design(plate, arrows[rng.integers(len(arrows))], rng.choice([-1, 1]))

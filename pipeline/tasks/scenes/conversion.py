"""Converts a scene export, the detector together with its classifier, to one .tflite file."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray
from PIL import Image

from model import litert
from model.standalone import INPUT_NAME, PRODUCER_NAME
from pipeline.conversion import donkeycar_part
from pipeline.conversion.formats import Conversion, ConversionRequest, FileRunner, OutputArrays
from pipeline.synthetic.signs import generate_backgrounds, generate_synthetic_signs
from pipeline.tasks.scenes.inference import restore_scene_model
from roadcraft.boxes import compute_iou
from roadcraft.images import encode_png
from serving.card import SceneCard, narrow_card

# Height and width.
_DEFAULT_INPUT_SIZE = (480, 640)
_DONKEYCAR_INPUT_SIZE = (120, 160)
_PART_MODULE_NAME = "roadcraft_signs"
_STOP_LABEL_PATTERN = re.compile(r"stop([ _-]?sign)?", re.IGNORECASE)

_TEST_IMAGE_COUNT = 12
_MIN_TEST_SIGN_SIDE = 24
_MAX_TEST_SIGN_SIDE = 160
_MIN_MATCHING_IOU = 0.8


def build_tflite_conversion(request: ConversionRequest) -> Conversion:
    """Returns the conversion to a file for any LiteRT program."""
    height, width = request.input_size or _DEFAULT_INPUT_SIZE
    usage_lines = [
        f"It takes one RGB image from 0 to 255, [1, {height}, {width}, 3]; --input_size sets that size.",
        "It outputs rows of confidence, sign_confidence, class_id and box (left, top, right, bottom).",
    ]
    return _build_conversion(request, (height, width), usage_lines)


def build_donkeycar_conversion(request: ConversionRequest) -> Conversion:
    """Returns the conversion to a file for the car's frames, and the Donkeycar part that runs it."""
    height, width = request.input_size or _DONKEYCAR_INPUT_SIZE
    path = request.output_path
    labels = narrow_card(request.card, SceneCard).class_names
    stop_label = next(filter(_STOP_LABEL_PATTERN.fullmatch, labels), None)
    usage_lines = [
        f"The part is {path.with_name(_PART_MODULE_NAME + '.py')}. Put all three files beside the car's manage.py.",
        f"In myconfig.py, set IMAGE_W = {width} and IMAGE_H = {height}, or export again with --input_size.",
        "In manage.py, add these lines above `if cfg.STOP_SIGN_DETECTOR:`, and leave that setting False:",
        "",
        f"    from {_PART_MODULE_NAME} import TrafficSignPart",
        f"    V.add(TrafficSignPart({path.name!r}, stop_label={stop_label!r}),",
        "          inputs=['cam/image_array', 'user/mode', 'pilot/throttle'],",
        "          outputs=['pilot/throttle'], threaded=True)",
        "",
        "It acts only in full autopilot. It was tested in Donkeycar's drive loop, but on no physical car.",
    ]
    if stop_label is None:
        usage_lines.append("No class is named 'stop', so the car will not stop until you set stop_label to a class.")
    conversion = _build_conversion(request, (height, width), usage_lines)
    return conversion._replace(extra_files={f"{_PART_MODULE_NAME}.py": Path(donkeycar_part.__file__).read_bytes()})


def _build_conversion(
    request: ConversionRequest, input_size: tuple[int, int], usage_lines: Sequence[str]
) -> Conversion:
    model = restore_scene_model(request.export)
    labels = narrow_card(request.card, SceneCard).class_names

    def compute_outputs(pixels: tf.Tensor) -> dict[str, tf.Tensor]:
        outputs = model.detect_pixels(pixels[0])
        outputs["class_id"] = tf.cast(outputs["class_id"], tf.int32)
        return {name: outputs[name][None] for name in ("confidence", "sign_confidence", "class_id", "box")}

    def write_file(path: Path) -> FileRunner:
        input_spec = tf.TensorSpec((1, *input_size, 3), name=INPUT_NAME)
        path.write_bytes(litert.convert_to_tflite(compute_outputs, input_spec, PRODUCER_NAME))
        return litert.LiteModel(path.read_bytes())

    images = _generate_test_images(labels, input_size)
    encoded_images = [encode_png(Image.fromarray(image)) for image in images]
    return Conversion(write_file, images, encoded_images, usage_lines, labels, align_outputs=align_detections)


def _generate_test_images(labels: Sequence[str], size: tuple[int, int]) -> NDArray[np.uint8]:
    """Returns images, [images, *size, 3], that each have one synthetic sign, from small to large."""
    max_side = min(_MAX_TEST_SIGN_SIDE, *size)
    signs = generate_synthetic_signs(labels, (max_side, max_side), _TEST_IMAGE_COUNT).images[:, 0]
    sides = np.geomspace(_MIN_TEST_SIGN_SIDE, max_side, _TEST_IMAGE_COUNT).astype(int).tolist()
    images = generate_backgrounds(size, 16)[:_TEST_IMAGE_COUNT]
    rng = np.random.default_rng(0)
    for image, sign, side in zip(images, signs, sides, strict=True):
        top, left = rng.integers(np.subtract(size, side), endpoint=True)
        image[top : top + side, left : left + side] = Image.fromarray(sign).resize((side, side))
    return images


def align_detections(actual: OutputArrays, expected: OutputArrays) -> tuple[OutputArrays, OutputArrays]:
    """Returns the file's and the export's confidences for the same boxes, because their rows differ in number.

    The boxes are the most confident row of each. A box that the other lacks has confidence 0 there.
    """
    aligned: tuple[OutputArrays, OutputArrays] = ({}, {})
    for name in ("confidence", "sign_confidence"):
        for outputs, result in zip((actual, expected), aligned, strict=True):
            columns = [_match_top_rows(outputs, reference, name) for reference in (actual, expected)]
            result[name] = np.stack(columns, axis=1)
    return aligned


def _match_top_rows(outputs: OutputArrays, reference: OutputArrays, name: str) -> NDArray[Any]:
    """Returns, [images], the output `name` of the row of `outputs` that matches the top row of `reference`."""
    values = []
    for image_index, row in enumerate(reference[name].argmax(axis=1)):
        with np.errstate(invalid="ignore"):
            iou = compute_iou(np, outputs["box"][image_index], reference["box"][image_index, row, None])[:, 0]
        is_match = iou >= _MIN_MATCHING_IOU
        if name == "confidence":
            is_match &= outputs["class_id"][image_index] == reference["class_id"][image_index, row]
        values.append((outputs[name][image_index] * is_match).max())
    return np.array(values)

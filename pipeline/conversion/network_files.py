"""Converts an export that is one network, with its preprocessing, to a .keras or .tflite file."""

import math
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray
from PIL import Image

from model import litert
from model.keras_import import is_loadable_without_code
from model.preprocessing import Preprocessing
from model.standalone import INPUT_NAME, PILOT_DESCRIPTIONS, build_standalone_model
from pipeline.conversion.formats import Conversion, ConversionRequest, FileOutputs, FileRunner, OutputArrays
from pipeline.training.model_factory import restore_model
from roadcraft.errors import UserError
from roadcraft.images import encode_png

_TEST_IMAGE_COUNT = 24
_DONKEYCAR_INPUT_NAME = "img_in"
_DONKEYCAR_OUTPUT_NAMES = {"steering": "n_outputs0", "throttle": "n_outputs1"}
_NO_THROTTLE_WARNING = (
    "This model has no throttle output, so the file's throttle is always 0 and the car stays still in full autopilot.",
    "Drive in Donkeycar's `local_angle` (auto steer) mode, or train on a tub, which records the throttle.",
)


def build_network_conversion(request: ConversionRequest, outputs: FileOutputs) -> Conversion:
    """Returns the conversion to a .keras or .tflite file that computes `outputs`."""
    model, preprocessing = _build_model(request, outputs)
    height, width, _ = model.input_shape[1:]
    shape = f"[n, {height or 'height'}, {width or 'width'}, 3]"
    usage = f"It takes uncropped RGB images from 0 to 255, {shape}, and outputs {', '.join(model.output)}."
    write_file = partial(_write_keras if request.file_format == "keras" else _write_tflite, model)
    return Conversion(write_file, *_generate_test_images(preprocessing), [usage], outputs.labels)


def build_pilot_conversion(request: ConversionRequest, outputs: FileOutputs, steering_polarity: int) -> Conversion:
    """Returns the conversion to a file for Donkeycar's tflite_linear pilot. `steering_polarity` is 1 or -1."""
    model, preprocessing = _build_model(request, outputs)
    height, width, depth = model.input_shape[1:]
    usage_lines = [
        f"In myconfig.py, set IMAGE_W = {width}, IMAGE_H = {height} and IMAGE_DEPTH = {depth}; the file rejects other "
        "frames.",
        "Set TRANSFORMATIONS = [] and POST_TRANSFORMATIONS = [], because the file does its own cropping.",
        f"Drive with: python manage.py drive --type=tflite_linear --model={request.output_path.absolute()}",
        *(() if "throttle" in model.output else _NO_THROTTLE_WARNING),
    ]
    write_file = partial(_write_pilot, model, steering_polarity)
    return Conversion(write_file, *_generate_test_images(preprocessing), usage_lines)


def _build_model(request: ConversionRequest, outputs: FileOutputs) -> tuple[keras.Model, Preprocessing]:
    if request.input_size:
        raise UserError(f"--input_size does not apply to a {request.card.task} model, whose training set its size")
    source = restore_model(request.export, request.network)
    model = build_standalone_model(
        source.network, source.preprocessing, outputs.compute_outputs, dynamic_size=request.file_format == "keras"
    )
    return model, source.preprocessing


def _generate_test_images(preprocessing: Preprocessing) -> tuple[NDArray[np.float32], list[bytes]]:
    """Returns smooth random images as full-size pixels for the file, and as PNGs at the export's decoded size."""
    height, width = preprocessing.image_size
    factor = preprocessing.downscale_factor
    rng = np.random.default_rng(0)
    images = []
    for index in range(_TEST_IMAGE_COUNT):
        noise = rng.integers(0, 256, (2 + index // 2, 2 + index, 3), np.uint8)
        images.append(Image.fromarray(noise).resize((math.ceil(width / factor), math.ceil(height / factor))))
    pixels = np.array(images, np.float32).repeat(factor, axis=1).repeat(factor, axis=2)[:, :height, :width]
    return pixels, [encode_png(image) for image in images]


def _order_outputs(model: keras.Model, outputs: OutputArrays) -> OutputArrays:
    return {name: outputs[name] for name in model.output}


def _write_keras(model: keras.Model, path: Path) -> FileRunner:
    if not is_loadable_without_code(model):
        raise UserError("a .keras file cannot hold this network, whose layers need custom code; write a .tflite file")
    model.save(path)
    loaded_model = keras.saving.load_model(path)
    return lambda pixels: _order_outputs(model, loaded_model.predict_on_batch(pixels))


def _write_tflite(model: keras.Model, path: Path) -> FileRunner:
    def compute_ordered_outputs(pixels: tf.Tensor) -> dict[str, tf.Tensor]:
        outputs = model(pixels, training=False)
        return {name: outputs[name] for name in model.output}

    input_spec = tf.TensorSpec(model.input_shape, name=INPUT_NAME)
    path.write_bytes(litert.convert_to_tflite(compute_ordered_outputs, input_spec, model.name))
    lite_model = litert.LiteModel(path.read_bytes())
    return lambda pixels: _order_outputs(model, lite_model(pixels))


def _write_pilot(model: keras.Model, steering_polarity: int, path: Path) -> FileRunner:
    polarities = {"steering": steering_polarity, "throttle": 1}

    def compute_pilot_outputs(image: tf.Tensor) -> dict[str, tf.Tensor]:
        outputs = model(image * 255, training=False)
        # If the model has no throttle output, the car is stationary until the user or a constant sets the throttle.
        outputs.setdefault("throttle", 0 * outputs["steering"])
        return {
            donkeycar_name: polarities[name] * outputs[name][:, None]
            for name, donkeycar_name in _DONKEYCAR_OUTPUT_NAMES.items()
        }

    input_spec = tf.TensorSpec((1, *model.input_shape[1:]), name=_DONKEYCAR_INPUT_NAME)
    path.write_bytes(
        litert.convert_to_tflite(compute_pilot_outputs, input_spec, PILOT_DESCRIPTIONS[polarities["steering"]])
    )
    pilot = litert.LiteModel(path.read_bytes())

    def run_pilot(pixels: NDArray[Any]) -> OutputArrays:
        outputs = pilot(pixels / 255)
        return {
            name: polarities[name] * outputs[donkeycar_name][:, 0]
            for name, donkeycar_name in _DONKEYCAR_OUTPUT_NAMES.items()
            if name in model.output
        }

    return run_pilot

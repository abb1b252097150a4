"""Loads a .tflite, .keras or .h5 file as a function from images to named outputs."""

import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from model import litert
from model.keras_import import load_keras_file
from model.lambda_layer import DecompiledLambda
from model.standalone import PILOT_DESCRIPTIONS, PRODUCER_NAME
from pipeline.conversion.formats import OutputArrays
from roadcraft.errors import UserError
from roadcraft.images import LFS_POINTER, LFS_POINTER_CAUSE

# Batches of values by output name.

_RESCALING_LAYER_TYPES = (keras.layers.Rescaling, keras.layers.Normalization)
# Only a layer among this many first layers is taken to rescale the input.
_MAX_RESCALING_DEPTH = 4
# A batch normalization that learned a higher mean was given values up to 255, not up to 1.
_MIN_UNSCALED_MEAN = 10
_MAX_CAUSE_LENGTH = 200
# The first bytes of formats that are not read. PyTorch writes a zip archive or, up to version 1.5, a pickled number.
_UNSUPPORTED_FORMAT_PATTERNS = {
    "a PyTorch model": rb"PK\x03\x04.{26}[^/]{1,255}/data\.pkl|\x80[\x02-\x05].{0,9}\x8a\nl\xfc\x9cF",
    "an ONNX model": rb"\x08[\x01-\x1f][\x12\x3a]",
    "a Python pickle": rb"\x80[\x02-\x05]",
}


@dataclass(frozen=True)
class ModelFile:
    """A loaded single-file model with one image input.

    Attributes:
        input_name: The name of the input tensor.
        input_shape: The height, width and channel count. A dynamic dimension is None.
        is_roadcraft_export: Whether `pipeline.export` wrote the file.
        has_rescaling: Whether the model starts with a rescaling layer, which suggests inputs from 0 to 255.
        predict: Maps images, [n, *input_shape], to the outputs.
        steering_sign: The sign of its steering to the right, if the file states it.
    """

    input_name: str
    input_shape: tuple[int | None, ...]
    is_roadcraft_export: bool
    has_rescaling: bool
    predict: Callable[[NDArray[np.float32]], OutputArrays]
    steering_sign: int | None = None


def read_model_file(path: Path) -> ModelFile:
    """Loads the model in `path` without running any code that the file contains.

    Raises:
        UserError: If the file is unreadable or corrupt, needs custom code, or does not take exactly one image.
    """
    try:
        content = path.read_bytes()
        if content.startswith(LFS_POINTER):
            raise UserError(f"it is {LFS_POINTER_CAUSE}")
        for format_name, pattern in _UNSUPPORTED_FORMAT_PATTERNS.items():
            if re.match(pattern, content, re.DOTALL):
                raise UserError(
                    f"it is {format_name}, and only Keras and LiteRT models are read. Convert it to .tflite"
                )
        return _load_tflite_model(content) if path.suffix.lower() == ".tflite" else _load_keras_model(path)
    except (UserError, PermissionError, FileNotFoundError) as error:
        raise UserError(f"cannot use {path}: {error}") from None
    except Exception as error:  # Keras, LiteRT and their parsers raise many unrelated exception types.
        cause = str(error).strip().partition("\n")[0][:_MAX_CAUSE_LENGTH]
        raise UserError(f"cannot use {path}: it is corrupt, or not a {path.suffix} model ({cause})") from None


def _get_image_input(input_shapes: dict[str, tuple[int, ...]]) -> tuple[str, tuple[int, ...]]:
    """Returns the name of the only input and its shape without the batch axis, or raises UserError."""
    name, shape = next(iter(input_shapes.items()))
    if len(input_shapes) > 1 or len(shape) != 4 or shape[-1] not in (1, 3):
        actual_inputs = ", ".join(f"{name} {list(shape[1:])}" for name, shape in input_shapes.items())
        raise UserError(f"its only input must be one image, [height, width, 1 or 3]; it takes {actual_inputs}")
    return name, shape[1:]


def _load_tflite_model(content: bytes) -> ModelFile:
    if custom_operations := litert.list_custom_operations(content):
        raise UserError(
            f"it needs operations that are not built into LiteRT ({', '.join(custom_operations)}), "
            "which Roadcraft never runs"
        )
    model = litert.LiteModel(content)
    input_name, input_shape = _get_image_input(model.input_shapes)
    steering_sign = {description: sign for sign, description in PILOT_DESCRIPTIONS.items()}.get(model.description)
    return ModelFile(
        input_name,
        input_shape,
        is_roadcraft_export=model.description == PRODUCER_NAME or steering_sign is not None,
        has_rescaling=False,
        predict=model,
        steering_sign=steering_sign,
    )


def _load_keras_model(path: Path) -> ModelFile:
    model = load_keras_file(path)
    input_shapes = {tensor.name: tuple(tensor.shape) for tensor in model.inputs}
    model_shape = tuple(model.inputs[0].shape)
    is_channels_first = len(model_shape) == 4 and model_shape[1] in (1, 3) and model_shape[-1] not in (1, 3)
    if is_channels_first:
        input_shapes[model.inputs[0].name] = (None, *model_shape[2:], model_shape[1])
    input_name, input_shape = _get_image_input(input_shapes)
    input_dtype = model.inputs[0].dtype
    output_names = getattr(model, "output_names", None) or [model.layers[-1].name]

    @tf.function(input_signature=[tf.TensorSpec((None, *input_shape), input_dtype)], autograph=False)
    def call_model(images: tf.Tensor) -> dict[str, tf.Tensor]:
        outputs = model(tf.transpose(images, (0, 3, 1, 2)) if is_channels_first else images, training=False)
        if isinstance(outputs, dict):
            return outputs
        return dict(zip(output_names, keras.tree.flatten(outputs), strict=True))

    def run_model(images: NDArray[np.float32]) -> OutputArrays:
        outputs = call_model(tf.saturate_cast(images, input_dtype))
        return {name: np.asarray(values, np.float32) for name, values in outputs.items()}

    # Tracing now makes a model that cannot run fail while it is being loaded.
    with warnings.catch_warnings(action="ignore"):
        call_model.get_concrete_function()
    return ModelFile(
        input_name,
        input_shape,
        is_roadcraft_export=model.name == PRODUCER_NAME,
        has_rescaling=any(map(_is_rescaling, model.layers[:_MAX_RESCALING_DEPTH])),
        predict=run_model,
    )


def _is_rescaling(layer: keras.Layer) -> bool:
    if isinstance(layer, keras.layers.BatchNormalization):
        return bool(np.mean(layer.moving_mean) > _MIN_UNSCALED_MEAN)
    return isinstance(layer, _RESCALING_LAYER_TYPES) or (isinstance(layer, DecompiledLambda) and layer.is_rescaling)

"""A layer that replaces a stored Lambda layer, and computes it with a fixed table of TensorFlow operations."""

import math
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from model.lambda_decompiler import Call, Name, UnsupportedFunctionError, Value

# The modules, and their usual aliases, that the tables below omit from a name.
_MODULE_PREFIX_PATTERN = re.compile(r"^(?:(?:tensorflow|tf|ktf|keras|backend|K|math|nn|numpy|np)\.)+")


def _apply_to_floats(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda x, y, name=None: function(tf.cast(x, tf.float32), tf.cast(y, tf.float32))


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "identity": tf.identity,
    "slice": slice,
    "getitem": operator.getitem,
    "negative": tf.negative,
    "add": _apply_to_floats(operator.add),
    "subtract": _apply_to_floats(operator.sub),
    "multiply": _apply_to_floats(operator.mul),
    "pow": _apply_to_floats(operator.pow),
    **dict.fromkeys(("truediv", "divide", "div"), _apply_to_floats(operator.truediv)),
    "cast": tf.cast,
    "to_float": lambda x: tf.cast(x, tf.float32),
    "expand_dims": lambda x, axis=-1: tf.expand_dims(x, axis),
    **dict.fromkeys(("clip", "clip_by_value"), tf.clip_by_value),
    **dict.fromkeys(("mean", "reduce_mean"), tf.compat.v1.reduce_mean),
    **dict.fromkeys(("sum", "reduce_sum"), tf.compat.v1.reduce_sum),
    **dict.fromkeys(("min", "reduce_min"), tf.compat.v1.reduce_min),
    **dict.fromkeys(("max", "reduce_max"), tf.compat.v1.reduce_max),
    **dict.fromkeys(("std", "reduce_std"), tf.math.reduce_std),
    "atan": tf.atan,
    "tanh": tf.tanh,
    "image.crop_to_bounding_box": tf.image.crop_to_bounding_box,
    "image.per_image_standardization": tf.image.per_image_standardization,
    "image.rgb_to_grayscale": tf.image.rgb_to_grayscale,
    "image.rgb_to_hsv": tf.image.rgb_to_hsv,
    "image.rgb_to_yuv": tf.image.rgb_to_yuv,
    "image.resize": tf.image.resize,
    "ops.image.resize": keras.ops.image.resize,
    # TensorFlow 1's resizing samples half a pixel away from TensorFlow 2's.
    "compat.v1.image.resize": tf.compat.v1.image.resize,
    **{
        f"{prefix}image.resize_{suffix}": getattr(tf.compat.v1.image, f"resize_{suffix}")
        for prefix in ("", "compat.v1.")
        for suffix in ("images", "area", "bicubic", "bilinear", "nearest_neighbor")
    },
}
_CONSTANTS = {
    "False": False,  # In Python 2 these two are global names.
    "True": True,
    "float32": "float32",
    "newaxis": None,
    "pi": math.pi,
    "image.ResizeMethod.AREA": "area",
    "image.ResizeMethod.BICUBIC": "bicubic",
    "image.ResizeMethod.BILINEAR": "bilinear",
    "image.ResizeMethod.NEAREST_NEIGHBOR": "nearest",
}
_RESCALING_FUNCTION_NAMES = ("multiply", "truediv", "divide", "div", "image.per_image_standardization")


class DecompiledLambda(keras.Layer):
    """Applies `calls`, which `resolve_calls` returned, to its input."""

    def __init__(self, calls: Sequence[Call], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._calls = calls
        self.is_rescaling = any(call.function_name in _RESCALING_FUNCTION_NAMES for call in calls)

    def call(self, inputs: Any, mask: Any = None, training: bool | None = None) -> Any:
        values = [inputs]

        def get_operand(operand: Any) -> Any:
            return values[operand.index] if isinstance(operand, Value) else operand

        for call in self._calls:
            args, kwargs = _map_operands(call, get_operand)
            values.append(_FUNCTIONS[call.function_name](*args, **kwargs))
        return values[-1]


def resolve_calls(calls: Sequence[Call]) -> list[Call]:
    """Returns `calls` with each function's name as in the table of operations, and each `Name` as its constant.

    Raises:
        UnsupportedFunctionError: If a name is in neither table, or an operand is not a plain value.
    """

    def resolve_name(path: str, table: dict[str, Any]) -> str:
        name = _MODULE_PREFIX_PATTERN.sub("", path)
        if name not in table:
            raise UnsupportedFunctionError(f"uses {path[:80]!r}")
        return name

    def resolve_operand(operand: Any) -> Any:
        if isinstance(operand, Name):
            return _CONSTANTS[resolve_name(operand.path, _CONSTANTS)]
        if operand is not Ellipsis and not isinstance(operand, Value | float | int | str | None):
            raise UnsupportedFunctionError(f"uses a nested {type(operand).__name__}")
        return operand

    return [Call(resolve_name(call.function_name, _FUNCTIONS), *_map_operands(call, resolve_operand)) for call in calls]


def _map_operands(call: Call, function: Callable[[Any], Any]) -> tuple[list[Any], dict[str, Any]]:
    """Returns the positional and keyword arguments of `call`, with `function` applied to each scalar in them."""

    def map_argument(argument: Any) -> Any:
        return tuple(map(function, argument)) if isinstance(argument, tuple | list) else function(argument)

    return [*map(map_argument, call.args)], {name: map_argument(value) for name, value in call.kwargs.items()}

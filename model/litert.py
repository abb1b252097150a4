"""Converts TensorFlow functions to LiteRT's .tflite format, and runs such files."""

import contextlib
import io
import re
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray
from tensorflow.lite.python import schema_py_generated as schema
from tensorflow.lite.python.convert_phase import ConverterError
from tensorflow.lite.tools import flatbuffer_utils

from roadcraft.errors import UserError
from roadcraft.tensorflow_setup import suppress_native_logs

_SIGNATURE_NAME = "serving_default"


def convert_to_tflite(
    function: Callable[[tf.Tensor], dict[str, tf.Tensor]], input_spec: tf.TensorSpec, description: str = ""
) -> bytes:
    """Returns the content of a .tflite file that computes `function` with built-in operations only.

    Args:
        function: Maps the input tensor to named outputs. The file keeps their names and order.
        input_spec: The input's shape, dtype and name. If only its batch size varies, the file rejects other shapes.
        description: Stored in the file, to identify the program that wrote it.

    Raises:
        UserError: If `function` uses an operation that LiteRT lacks.
    """
    output_names: list[str] = []

    def compute_outputs(images: tf.Tensor) -> list[tf.Tensor]:
        outputs = function(images)
        output_names[:] = outputs.keys()
        return list(outputs.values())

    # Converting from a SavedModel would reorder the outputs, and Windows cannot write one under a non-ASCII user name.
    concrete_function = tf.function(compute_outputs, autograph=False).get_concrete_function(input_spec)
    converter = tf.lite.TFLiteConverter.from_concrete_functions([concrete_function])
    try:
        with suppress_native_logs(), contextlib.redirect_stdout(io.StringIO()):
            model = flatbuffer_utils.convert_bytearray_to_object(converter.convert())
    except ConverterError as error:
        match = re.search(r"TF Select ops: (.*)", str(error))
        cause = match[1] if match else str(error).splitlines()[0]
        raise UserError(f"LiteRT has no built-in operation for part of this network: {cause}") from None
    model.description = description
    _add_signature(model, input_spec.name, output_names)
    if input_spec.shape[1:].is_fully_defined():
        _add_input_shape_check(model)
    return bytes(flatbuffer_utils.convert_object_to_bytearray(model))


def _add_signature(model: schema.ModelT, input_name: str, output_names: list[str]) -> None:
    graph = model.subgraphs[0]
    inputs = [schema.TensorMapT(input_name, graph.inputs[0])]
    outputs = [schema.TensorMapT(name, index) for name, index in zip(output_names, graph.outputs, strict=True)]
    model.signatureDefs = [schema.SignatureDefT(inputs, outputs, _SIGNATURE_NAME)]
    # Donkeycar looks up its input by the tensor name that a converted SavedModel has.
    graph.tensors[graph.inputs[0]].name = f"{_SIGNATURE_NAME}_{input_name}:0"
    for output in outputs:
        graph.tensors[output.tensorIndex].name = output.name


def _add_input_shape_check(model: schema.ModelT) -> None:
    """Makes `model` fail on an input of another height, width or channel count.

    LiteRT's signature runner resizes the input tensor to any array, and the other operations may then compute a wrong
    result without an error. LiteRT has no assertion, but PACK rejects tensors of different shapes, and XNNPACK does
    not replace it. It is given an empty slice of the batch and an empty tensor of the expected shape, so it copies
    nothing. The converter would remove both operations, as their result is unused.
    """
    graph = model.subgraphs[0]
    [input_index] = graph.inputs
    empty_shape = [0, *graph.tensors[input_index].shape[1:]]

    def add_tensor(name: str, shape: list[int], values: list[int] | None = None) -> int:
        tensor = schema.TensorT(shape, graph.tensors[input_index].type, name=f"shape_check/{name}")
        if values:
            tensor.type = schema.TensorType.INT32
            tensor.buffer = len(model.buffers)
            model.buffers.append(schema.BufferT(np.array(values, "<i4").view(np.uint8)))
        graph.tensors.append(tensor)
        return len(graph.tensors) - 1

    def make_operator(code: int, inputs: list[int], output: int, *options: Any) -> schema.OperatorT:
        model.operatorCodes.append(schema.OperatorCodeT(deprecatedBuiltinCode=code, builtinCode=code))
        return schema.OperatorT(len(model.operatorCodes) - 1, inputs, [output], *options)

    begin = add_tensor("begin", [4], [0, 0, 0, 0])
    size = add_tensor("size", [4], [0, -1, -1, -1])
    actual = add_tensor("actual", empty_shape)
    graph.tensors[actual].shapeSignature = [0, -1, -1, -1]  # SLICE would not recompute a static shape.
    expected = add_tensor("expected", empty_shape)
    packed = add_tensor("packed", [2, *empty_shape])
    pack_options = (schema.BuiltinOptions.PackOptions, schema.PackOptionsT(valuesCount=2))
    graph.operators[:0] = [
        make_operator(schema.BuiltinOperator.SLICE, [input_index, begin, size], actual),
        make_operator(schema.BuiltinOperator.PACK, [actual, expected], packed, *pack_options),
    ]


def list_custom_operations(content: bytes) -> list[str]:
    """Returns the names of the operations in a .tflite file that are not built into LiteRT.

    Those from TensorFlow, whose names begin with "Flex", can read and write files.
    """
    model = schema.Model.GetRootAs(content)
    custom_codes = (model.OperatorCodes(index).CustomCode() for index in range(model.OperatorCodesLength()))
    return [code.decode(errors="replace") for code in custom_codes if code]


class LiteModel:
    """Runs the content of a .tflite file on one thread. Inputs and outputs are floats, even if it is quantized.

    Attributes:
        description: The file's description, which identifies the program that wrote it.
        input_shapes: The shape of each input, by tensor name.
    """

    def __init__(self, content: bytes) -> None:
        with suppress_native_logs():
            # Imported on first use, because most commands load no .tflite file.
            from ai_edge_litert.interpreter import Interpreter

            self._interpreter = Interpreter(model_content=content, num_threads=1)
            self._interpreter.allocate_tensors()
        self.description = (schema.Model.GetRootAs(content).Description() or b"").decode(errors="replace")
        self._lock = threading.Lock()
        self._input_details = self._interpreter.get_input_details()
        self.input_shapes = {details["name"]: tuple(map(int, details["shape"])) for details in self._input_details}
        if signature_names := list(self._interpreter.get_signature_list()):
            self._output_details = self._interpreter.get_signature_runner(signature_names[0]).get_output_details()
        else:
            self._output_details = {details["name"]: details for details in self._interpreter.get_output_details()}

    def __call__(self, images: NDArray[Any]) -> dict[str, NDArray[Any]]:
        """Returns the outputs, by name, for a batch of `images`, which are run one at a time."""
        with self._lock:
            results = [self._run_interpreter(image[None]) for image in images]
        return {name: np.concatenate([result[name] for result in results]) for name in sorted(self._output_details)}

    def _run_interpreter(self, batch: NDArray[Any]) -> dict[str, NDArray[Any]]:
        [input_details] = self._input_details
        input_dtype = input_details["dtype"]
        if np.issubdtype(input_dtype, np.integer):
            scale, zero_point = input_details["quantization"]
            limits = np.iinfo(input_dtype)
            batch = np.clip(np.round(batch / (scale or 1)) + zero_point, limits.min, limits.max)
        self._interpreter.set_tensor(input_details["index"], batch.astype(input_dtype))
        self._interpreter.invoke()
        outputs = {}
        for name, details in self._output_details.items():
            scale, zero_point = details["quantization"]
            values = self._interpreter.get_tensor(details["index"]).astype(np.float32)
            outputs[name] = (values - zero_point) * (scale or 1)
        return outputs

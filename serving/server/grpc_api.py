"""TF Serving's gRPC API: Predict, GetModelMetadata, GetModelStatus, health checking and reflection."""

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import grpc
import numpy as np
import tensorflow as tf
from grpc import StatusCode
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from numpy.typing import NDArray
from tensorflow_serving.apis import (
    model_service_pb2,
    model_service_pb2_grpc,
    predict_pb2,
    prediction_service_pb2,
    prediction_service_pb2_grpc,
)

from roadcraft.errors import UserError
from serving.client import DEFAULT_SIGNATURE, MAX_MESSAGE_BYTES, ServingError
from serving.server.core import ServerCore
from serving.server.scheduler import REQUEST_THREAD_COUNT

_SERVER_OPTIONS = (
    # With port reuse, a second server would bind the same port and receive half of the requests.
    ("grpc.so_reuseport", 0),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
)
_SHUTDOWN_GRACE_SECONDS = 1
_SERVICES = (
    model_service_pb2.DESCRIPTOR.services_by_name["ModelService"],
    prediction_service_pb2.DESCRIPTOR.services_by_name["PredictionService"],
)
# The TensorProto field that holds the values of each dtype.
_VALUE_FIELDS = {
    tf.bool: "bool_val",
    tf.float32: "float_val",
    tf.float64: "double_val",
    tf.int32: "int_val",
    tf.int64: "int64_val",
    tf.string: "string_val",
}
# Copying this many values to a response holds the GIL for a fraction of a millisecond.
_COPY_STEP_VALUES = 4096


class GrpcServer:
    """A gRPC server for `core` that is bound to `host` and `port`, and answers within a `with` block.

    Attributes:
        port: The bound port, which differs from the argument if that is 0.

    Raises:
        UserError: If the address cannot be bound.
    """

    def __init__(self, core: ServerCore, host: str, port: int) -> None:
        self._server = grpc.server(ThreadPoolExecutor(REQUEST_THREAD_COUNT), options=_SERVER_OPTIONS)
        servicer = ModelServicer(core)
        prediction_service_pb2_grpc.add_PredictionServiceServicer_to_server(servicer, self._server)
        model_service_pb2_grpc.add_ModelServiceServicer_to_server(servicer, self._server)
        self._health_servicer = health.HealthServicer()
        # TF Serving's health service knows its services by their names without the package.
        for service in _SERVICES:
            self._health_servicer.set(service.name, health_pb2.HealthCheckResponse.SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(self._health_servicer, self._server)
        full_names = [service.full_name for service in _SERVICES]
        reflection.enable_server_reflection([*full_names, health.SERVICE_NAME, reflection.SERVICE_NAME], self._server)
        try:
            self.port: int = self._server.add_insecure_port(f"{host}:{port}")
        except RuntimeError:
            raise UserError(f"cannot listen on {host}:{port}; is the port in use?") from None

    def __enter__(self) -> None:
        self._server.start()

    def __exit__(self, *exception_info: object) -> None:
        self._health_servicer.enter_graceful_shutdown()
        self._server.stop(grace=_SHUTDOWN_GRACE_SECONDS).wait()


class ModelServicer(prediction_service_pb2_grpc.PredictionServiceServicer, model_service_pb2_grpc.ModelServiceServicer):
    """Translates between the messages of TF Serving's PredictionService and ModelService, and `core`."""

    def __init__(self, core: ServerCore) -> None:
        self._core = core

    def Predict(self, request: Any, context: grpc.ServicerContext) -> Any:
        """Runs the requested signature, and returns the outputs in `request.output_filter` or else all of them."""
        with _abort_on_error(context), self._core.track_request(request.model_spec.name, "Predict", "GRPC"):
            servable = self._core.get_servable(request.model_spec)
            signature = request.model_spec.signature_name or DEFAULT_SIGNATURE
            signature_def = servable.model.signatures.get(signature)
            if signature_def is None:
                raise ServingError(StatusCode.FAILED_PRECONDITION, f'Serving signature key "{signature}" not found.')
            output_names = list(request.output_filter) or list(signature_def.outputs)
            _validate_tensor_names(signature_def, list(request.inputs), output_names)
            inputs = {
                name: _parse_input_tensor(name, tensor, signature_def.inputs[name].dtype)
                for name, tensor in request.inputs.items()
            }
            outputs = self._core.predict(servable, signature, inputs, context.is_active)
            response = predict_pb2.PredictResponse(
                model_spec={"name": servable.name, "version": {"value": servable.version}, "signature_name": signature}
            )
            for name in output_names:
                _fill_tensor_proto(response.outputs[name], np.asarray(outputs[name]), signature_def.outputs[name].dtype)
            return response

    def GetModelMetadata(self, request: Any, context: grpc.ServicerContext) -> Any:
        """Returns the signatures of the requested model."""
        with _abort_on_error(context):
            if set(request.metadata_field) != {"signature_def"}:
                message = f'metadata_field must be "signature_def"; got {list(request.metadata_field)}'
                raise ServingError(StatusCode.INVALID_ARGUMENT, message)
            return self._core.get_metadata(request.model_spec)

    def GetModelStatus(self, request: Any, context: grpc.ServicerContext) -> Any:
        """Returns the states of the model's loaded versions and of those that failed to load."""
        with _abort_on_error(context):
            return self._core.get_status(request.model_spec)


@contextmanager
def _abort_on_error(context: grpc.ServicerContext) -> Iterator[None]:
    try:
        yield
    except ServingError as error:
        context.abort(error.code, str(error))


def _validate_tensor_names(signature_def: Any, input_names: list[str], output_names: list[str]) -> None:
    if not signature_def.inputs:
        raise ValueError("The signature has no inputs, so it cannot predict")
    if set(input_names) != set(signature_def.inputs):
        raise ValueError(f"Expected the inputs {sorted(signature_def.inputs)}; got {sorted(input_names)}")
    if len(set(output_names) & set(signature_def.outputs)) < len(output_names):
        raise ValueError(f"output_filter takes each of {sorted(signature_def.outputs)} at most once")


def _parse_input_tensor(name: str, tensor: Any, expected_dtype: int) -> NDArray[Any]:
    if tensor.dtype != expected_dtype:
        raise ValueError(f"Input {name} must be of type {tf.as_dtype(expected_dtype).name}")
    if expected_dtype != tf.string.as_datatype_enum:
        return tf.make_ndarray(tensor)
    # Unlike make_ndarray, this never allocates memory for a shape that the request declares but does not fill.
    shape = [dimension.size for dimension in tensor.tensor_shape.dim]
    if math.prod(shape) != len(tensor.string_val):
        raise ValueError(f"Input {name} has the shape {shape} and {len(tensor.string_val)} values")
    return np.array(list(tensor.string_val), object).reshape(shape)


def _fill_tensor_proto(tensor: Any, values: NDArray[Any], dtype: int) -> None:
    tensor.dtype = dtype
    for size in values.shape:
        tensor.tensor_shape.dim.add(size=size)
    field = getattr(tensor, _VALUE_FIELDS[tf.as_dtype(dtype)])
    flat_values = values.ravel()
    for start in range(0, values.size, _COPY_STEP_VALUES):
        field.extend(flat_values[start : start + _COPY_STEP_VALUES].tolist())

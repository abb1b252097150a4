"""A client for TF Serving's Predict API that imports neither TensorFlow nor NumPy."""

import array
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import grpc

from roadcraft.errors import UserError
from serving import messages

if TYPE_CHECKING:
    from roadcraft.images import ImageInput

DEFAULT_SERVER = "127.0.0.1:8500"
DEFAULT_SIGNATURE = "serving_default"
MAX_MESSAGE_BYTES = 256 * 2**20

# After this many timeouts without a response in between, the server is considered to have hung.
_MAX_CONSECUTIVE_TIMEOUTS = 16
_MAX_PORT = 65535
_MAX_ERROR_DETAILS_LENGTH = 300
_HOST_AND_PORT_PATTERN = re.compile(r"([\w.-]+|\[[\w:.%]+\]):(?P<port>\d{1,5})")
_GRPC_SCHEME_PATTERN = re.compile(r"(dns|ipv4|ipv6|unix|unix-abstract):")
_ARRAY_TYPECODES = {messages.DT_FLOAT: "f", messages.DT_INT64: "q"}
_CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    # gRPC's default backoff grows to two minutes, which is too long while a car is being driven.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.dns_min_time_between_resolutions_ms", 500),
    # An HTTP proxy in the environment must not receive camera frames that are addressed to this machine.
    ("grpc.enable_http_proxy", 0),
)


class ServingError(UserError):
    """A request to the model server failed with the gRPC status `code`."""

    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        super().__init__(message)
        self.code = code


class RequestTimeoutError(ServingError):
    """A request timed out twice, but the server may still answer others."""


@dataclass(frozen=True)
class Prediction:
    """The response to a Predict request."""

    version: int  # of the model that served the request
    outputs: dict[str, list[Any]]  # each output tensor, flattened in row-major order


class Client:
    """A thread-safe connection to a model server, which is opened by the first request.

    Args:
        server: HOST:PORT, or a gRPC target such as dns:///HOST:PORT.

    Raises:
        UserError: If `server` has neither form.
    """

    def __init__(self, server: str = DEFAULT_SERVER) -> None:
        _validate_address(server)
        self.server = server
        self._consecutive_timeout_count = 0
        self._channel = grpc.insecure_channel(server, _CHANNEL_OPTIONS)
        self._predict_rpc = self._channel.unary_unary(
            "/tensorflow.serving.PredictionService/Predict",
            request_serializer=messages.PredictRequest.SerializeToString,
            response_deserializer=messages.PredictResponse.FromString,
        )

    def predict(
        self,
        model: str,
        images: Sequence["ImageInput"],
        *,
        signature: str = DEFAULT_SIGNATURE,
        version: int | None = None,
        timeout: float = 30,
    ) -> Prediction:
        """Sends one Predict request.

        Args:
            model: The model's name, such as "steering".
            images: Bytes are sent unchanged. A path, an array or a PIL image is first encoded as JPEG or PNG.
            signature: The name of the signature to run.
            version: The model's version, or None for the latest.
            timeout: The deadline, in seconds.

        Raises:
            ServingError: If the server is unreachable, exceeds `timeout` or rejects the request.
        """
        tensor = {
            "dtype": messages.DT_STRING,
            "tensor_shape": {"dim": [{"size": len(images)}]},
            "string_val": [image if isinstance(image, bytes) else _encode_image(image) for image in images],
        }
        request = messages.PredictRequest(
            model_spec={"name": model, "signature_name": signature}, inputs=[{"key": "image", "value": tensor}]
        )
        if version is not None:
            request.model_spec.version.value = version
        try:
            response = self._predict_rpc(request, timeout=timeout)
        except grpc.RpcError as error:
            raise ServingError(error.code(), self._format_rpc_error(error, model, timeout)) from None
        self._consecutive_timeout_count = 0
        outputs = {output.key: _read_tensor_values(output.value) for output in response.outputs}
        return Prediction(response.model_spec.version.value, outputs)

    def _predict_with_retry(
        self, model: str, images: Sequence[bytes], signature: str = DEFAULT_SIGNATURE
    ) -> Prediction:
        """Calls `predict`, and once more after a timeout, so that a server's pause does not fail a long job.

        Raises:
            RequestTimeoutError: If both requests time out, unless the server has hung.
            ServingError: If the server has hung, or for any other failure.
        """
        for _ in range(2):
            try:
                return self.predict(model, images, signature=signature)
            except ServingError as error:
                if error.code != grpc.StatusCode.DEADLINE_EXCEEDED:
                    raise
                self._consecutive_timeout_count += 1
                if self._consecutive_timeout_count >= _MAX_CONSECUTIVE_TIMEOUTS:
                    raise ServingError(
                        error.code, f"{error} for {_MAX_CONSECUTIVE_TIMEOUTS} requests in a row"
                    ) from None
                timeout_error = RequestTimeoutError(error.code, str(error))
        raise timeout_error

    def close(self) -> None:
        """Closes the gRPC channel and cancels the requests in flight."""
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def _format_rpc_error(self, error: grpc.RpcError, model: str, timeout: float) -> str:
        if error.code() == grpc.StatusCode.UNAVAILABLE:
            return (
                f"no model server answers at {self.server}; start one with `python -m serving.local` or "
                "`docker compose up serving`. If one is running, give its gRPC port, usually 8500"
            )
        if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
            return f"the model server at {self.server} took over {timeout:g} s"
        if error.code() == grpc.StatusCode.NOT_FOUND:
            return f"the model server at {self.server} has no such version of {model!r}"
        details = " ".join(error.details().split())
        return f"the model server rejected the request: {details[:_MAX_ERROR_DETAILS_LENGTH]}"


def _encode_image(image: "ImageInput") -> bytes:
    # This import is deferred because the bridge sends only bytes and is installed without Pillow.
    from roadcraft.images import load_full_image

    return load_full_image(image, downscale=False).encoded


def _validate_address(server: str) -> None:
    """Rejects a malformed address, which gRPC would treat as a host name and report only as unreachable."""
    if _GRPC_SCHEME_PATTERN.match(server):
        return
    match = _HOST_AND_PORT_PATTERN.fullmatch(server)
    if not match or not 0 < int(match["port"]) <= _MAX_PORT:
        raise UserError(
            f"a model server's address is HOST:PORT with no http:// or path, such as {DEFAULT_SERVER}; got {server!r}"
        )


def _read_tensor_values(tensor: Any) -> list[Any]:
    if tensor.tensor_content:
        return list(array.array(_ARRAY_TYPECODES[tensor.dtype], tensor.tensor_content))
    return [*tensor.float_val, *tensor.int64_val, *tensor.string_val]

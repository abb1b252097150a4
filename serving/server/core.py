"""Predictions, metadata and status as TF Serving gives them, for both the gRPC API and the REST API.

A request is addressed by TF Serving's ModelSpec message, and fails with a ServingError that has TF Serving's code.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import tensorflow as tf
from grpc import StatusCode
from numpy.typing import NDArray
from tensorflow_serving.apis import get_model_metadata_pb2, get_model_status_pb2

from serving.client import ServingError
from serving.limits import IMAGE_INDEX_MESSAGE, name_invalid_image, sanitize_images, split_request
from serving.server.metrics import Metrics
from serving.server.models import NamedArrays, RequestCancelledError
from serving.server.scheduler import BatchFunction, Scheduler, Servable
from serving.server.watcher import ModelWatcher

# TensorFlow's error codes have the same integer values as gRPC's.
_STATUS_CODES_BY_VALUE = {code.value[0]: code for code in StatusCode}
# The lines of an OpError's message that hold node names or the server's traceback.
_TRACEBACK_LINE_PATTERN = re.compile(r"Graph exec|Detected at|Node:|File |\[\[")
# The metrics count all unknown models under this name, so that clients cannot create any number of series.
_UNKNOWN_MODEL_NAME = "__unknown__"


class ServerCore:
    """Serves the models that `watcher` has loaded."""

    def __init__(self, watcher: ModelWatcher) -> None:
        self._watcher = watcher
        self._scheduler = Scheduler()
        self.metrics = Metrics()

    @contextmanager
    def track_request(self, model_name: str, api: str, entrypoint: str) -> Iterator[None]:
        """Records the metrics of the request that the block handles, and converts its errors to ServingError."""
        code = StatusCode.UNKNOWN
        try:
            with (
                self.metrics.measure_latency("request_latency", model_name=model_name, API=api, entrypoint=entrypoint),
                _convert_errors(),
            ):
                yield
            code = StatusCode.OK
        except ServingError as error:
            code = error.code
            raise
        finally:
            is_known = code == StatusCode.OK or self._list_version_statuses(model_name)
            self.metrics.count_request(model_name if is_known else _UNKNOWN_MODEL_NAME, code.name)

    def get_servable(self, model_spec: Any) -> Servable:
        """Returns the loaded version that `model_spec` selects by number or by label, or else the highest."""
        name = _get_model_name(model_spec)
        version = model_spec.version.value if model_spec.HasField("version") else None
        if model_spec.HasField("version_label"):
            label = model_spec.version_label
            version = self._watcher.model_configs.get_labeled_version(name, label)
            if version is None:
                raise ServingError(StatusCode.INVALID_ARGUMENT, f"Unrecognized servable version label: {label}")
        servables = self._watcher.get_servables(name)
        if version is None and servables:
            return servables[max(servables)]
        if version is not None and version in servables:
            return servables[version]
        requested = f"Latest({name})" if version is None else f"Specific({name}, {version})"
        raise ServingError(StatusCode.NOT_FOUND, f"Servable not found for request: {requested}")

    def get_metadata(self, model_spec: Any) -> Any:
        """Returns a GetModelMetadataResponse with the model's signatures."""
        servable = self.get_servable(model_spec)
        response = get_model_metadata_pb2.GetModelMetadataResponse(
            model_spec={"name": servable.name, "version": {"value": servable.version}}
        )
        signatures = get_model_metadata_pb2.SignatureDefMap(signature_def=servable.model.signatures)
        response.metadata["signature_def"].Pack(signatures)
        return response

    def get_status(self, model_spec: Any) -> Any:
        """Returns a GetModelStatusResponse, in descending order of version. Like TF Serving, it ignores a label."""
        name = _get_model_name(model_spec)
        statuses = self._list_version_statuses(name)
        description = "any versions"
        if model_spec.HasField("version"):
            statuses = [status for status in statuses if status["version"] == model_spec.version.value]
            description = f"version {model_spec.version.value}"
        if not statuses:
            raise ServingError(StatusCode.NOT_FOUND, f"Could not find {description} of model {name}")
        return get_model_status_pb2.GetModelStatusResponse(model_version_status=statuses)

    def predict(
        self, servable: Servable, signature: str, inputs: NamedArrays, is_active: Callable[[], bool]
    ) -> NamedArrays:
        """Runs `signature` on `inputs`. Call it within `track_request`.

        A session run cannot be interrupted, so it runs images in chunks, and stops once `is_active` returns false.
        """
        with self.metrics.measure_latency("runtime_latency", model_name=servable.name, API="Predict", runtime="TF1"):
            if not (list(inputs) == ["image"] and inputs["image"].dtype == object and inputs["image"].ndim == 1):
                # Roadcraft's exports reject such a request, but another SavedModel may accept it.
                return servable.model.run_signature(signature, inputs, is_active)
            images: Any = inputs["image"]
            chunk_outputs = []
            for chunk in split_request(images):
                with self._scheduler.admit_chunk(servable, signature, chunk, is_active) as run_batch:
                    chunk_images = np.array(sanitize_images(images, chunk.indices), object)
                    chunk_outputs.append(_run_or_bisect(run_batch, chunk_images, chunk.indices.start, len(images)))
            return servable.model.concatenate_outputs(signature, chunk_outputs)

    def _list_version_statuses(self, model_name: str) -> list[dict[str, Any]]:
        statuses = {
            version: {"state": "END", "status": {"error_code": "UNKNOWN", "error_message": cause}}
            for (name, version), cause in self._watcher.load_errors.items()
            if name == model_name
        }
        for version in self._watcher.get_servables(model_name):
            statuses[version] = {"state": "AVAILABLE", "status": {}}
        return [{"version": version, **statuses[version]} for version in sorted(statuses, reverse=True)]


def _get_model_name(model_spec: Any) -> str:
    if not model_spec.name:
        raise ServingError(StatusCode.INVALID_ARGUMENT, "Missing ModelSpec")
    return model_spec.name


@contextmanager
def _convert_errors() -> Iterator[None]:
    try:
        yield
    except RequestCancelledError:
        raise ServingError(StatusCode.CANCELLED, "The client cancelled the request.") from None
    except ValueError as error:
        raise ServingError(StatusCode.INVALID_ARGUMENT, str(error)) from None
    except tf.errors.OpError as error:
        raise ServingError(_STATUS_CODES_BY_VALUE[error.error_code], _extract_error_cause(error.message)) from None


def _run_or_bisect(
    run_batch: BatchFunction, images: NDArray[np.object_], first_index: int, request_size: int
) -> NamedArrays:
    """Runs `images`, which start at `first_index` of a request. It bisects them to name the first invalid one."""
    try:
        return run_batch(images)
    except tf.errors.InvalidArgumentError as error:
        if len(images) == 1:
            with name_invalid_image(first_index, request_size):
                # An index from the export is relative to this batch.
                raise ValueError(_extract_error_cause(error.message).partition(f" [{IMAGE_INDEX_MESSAGE}")[0]) from None
        middle = len(images) // 2
        _run_or_bisect(run_batch, images[:middle], first_index, request_size)
        _run_or_bisect(run_batch, images[middle:], first_index + middle, request_size)
        raise  # Each half is valid, so the error is about the batch.


def _extract_error_cause(message: str) -> str:
    """Returns the failed op's message from an OpError's, without node names or the server's traceback."""
    lines = (line.strip() for line in message.splitlines())
    return next((line for line in lines if line and not _TRACEBACK_LINE_PATTERN.match(line)), "")

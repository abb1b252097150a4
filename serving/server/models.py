"""Loads and runs a SavedModel as TF Serving does."""

import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray
from tensorflow_serving.apis import prediction_log_pb2

from roadcraft.concurrency import CPU_COUNT
from serving.client import DEFAULT_SIGNATURE
from serving.integrity import WARMUP_FILENAME

# A signature's inputs or outputs, by name.
NamedArrays = dict[str, NDArray[Any]]

_RUN_IN_CALLING_THREAD = tf.compat.v1.RunOptions(inter_op_thread_pool=-1)


class RequestCancelledError(Exception):
    """The client disconnected or its deadline passed while the request was queued."""


class LoadedModel:
    """The SavedModel in `export`, loaded on the CPU with the graph-and-session loader that TF Serving uses.

    Args:
        export: The version directory.
        thread_count: The number of threads that may run one op, or 0 for the process's default. It takes effect only
            where TF_OVERRIDE_GLOBAL_THREADPOOL is set.

    Attributes:
        signatures: Each SignatureDef, by name.
    """

    def __init__(self, export: Path, thread_count: int = 0) -> None:
        self._export = export
        # More concurrent runs than cores finish no sooner, and starve other models.
        self._run_semaphore = threading.Semaphore(CPU_COUNT)
        # The first run of a signature optimizes its graph, which concurrent first runs would each repeat.
        self._first_run_lock = threading.Lock()
        self._optimized_signatures: set[str] = set()
        session_config = tf.compat.v1.ConfigProto(device_count={"GPU": 0}, intra_op_parallelism_threads=thread_count)
        self._session = tf.compat.v1.Session(graph=tf.Graph(), config=session_config)
        with self._session.graph.as_default():
            meta_graph = tf.compat.v1.saved_model.load(self._session, ["serve"], str(export))
        self.signatures = dict(meta_graph.signature_def)

    def predict(self, images: Sequence[bytes], signature: str = DEFAULT_SIGNATURE) -> NamedArrays:
        """Runs `signature` on the encoded `images` as one batch."""
        return self.run_signature(signature, {"image": np.array(images, object)})

    def run_signature(
        self, signature: str, inputs: NamedArrays, is_active: Callable[[], bool] = lambda: True
    ) -> NamedArrays:
        """Waits for a free core, and runs `signature` on `inputs` in the calling thread.

        Raises:
            RequestCancelledError: If `is_active` returns false after the wait.
        """
        signature_def = self.signatures[signature]
        fetches = {name: output.name for name, output in signature_def.outputs.items()}
        feeds = {signature_def.inputs[name].name: values for name, values in inputs.items()}
        first_run_lock = nullcontext() if signature in self._optimized_signatures else self._first_run_lock
        with first_run_lock, self._run_semaphore:
            if not is_active():
                raise RequestCancelledError
            outputs = self._session.run(fetches, feeds, _RUN_IN_CALLING_THREAD)
        self._optimized_signatures.add(signature)
        return outputs

    def concatenate_outputs(self, signature: str, batch_outputs: Sequence[NamedArrays]) -> NamedArrays:
        """Merges the outputs of consecutive batches. One without a batch axis, such as class names, is kept once."""
        merged = dict(batch_outputs[0])
        if len(batch_outputs) == 1:
            return merged
        for name, tensor_info in self.signatures[signature].outputs.items():
            dimensions = tensor_info.tensor_shape.dim
            if dimensions and dimensions[0].size < 0:
                merged[name] = np.concatenate([outputs[name] for outputs in batch_outputs])
        return merged

    def run_warmup_requests(self) -> None:
        """Runs the warmup requests that the export holds, if any."""
        path = self._export / WARMUP_FILENAME
        if not path.exists():
            return
        for record in tf.compat.v1.io.tf_record_iterator(str(path)):
            request = prediction_log_pb2.PredictionLog.FromString(record).predict_log.request
            inputs = {name: tf.make_ndarray(tensor) for name, tensor in request.inputs.items()}
            self.run_signature(request.model_spec.signature_name or DEFAULT_SIGNATURE, inputs)

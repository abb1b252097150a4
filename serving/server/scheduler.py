"""Divides the cores among requests: a lone request gets all of them, and a driving car always finds a free one.

It reserves cores instead of lowering priorities. That works alike on every operating system, and it cannot starve a
request on a busy machine or leave the GIL with a preempted thread.
"""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from roadcraft.concurrency import CPU_COUNT
from serving.client import DEFAULT_SIGNATURE
from serving.limits import RequestChunk
from serving.server.models import LoadedModel, NamedArrays

# This leaves a free thread for a steering request while many other clients wait.
REQUEST_THREAD_COUNT = 64

# A car counts as driving for this long after its latest frame.
_DRIVING_TIMEOUT_SECONDS = 2
# For a shard with fewer images and fewer pixels, another thread costs more time than it saves.
_MIN_SHARD_IMAGES = 16
_MIN_SHARD_PIXELS = 1_000_000

# Each all-core session runs only on this thread. TensorFlow caches oneDNN's kernels by thread, and each kernel is built
# for the thread count of the session that first ran it.
_ALL_CORE_EXECUTOR = ThreadPoolExecutor(1)

# Runs a signature on encoded images.
BatchFunction = Callable[[NDArray[np.object_]], NamedArrays]


class Servable(NamedTuple):
    """A loaded version of a model.

    Attributes:
        name: The model's name.
        version: The version number.
        model: Runs each op on at most half of the cores, which gives concurrent requests the highest throughput.
        all_core_model: Runs each op on every core. Only a detector has one, because other models' ops are too small.
    """

    name: str
    version: int
    model: LoadedModel
    all_core_model: LoadedModel | None = None


def load_servable(name: str, version: int, export: Path) -> Servable:
    """Loads the SavedModel in `export` and runs its warmup requests."""
    model = LoadedModel(export)
    default_signature = model.signatures.get(DEFAULT_SIGNATURE)
    if CPU_COUNT == 1 or default_signature is None or "box" not in default_signature.outputs:
        model.run_warmup_requests()
        return Servable(name, version, model)

    def load_all_core_model() -> LoadedModel:
        all_core_model = LoadedModel(export, CPU_COUNT)
        all_core_model.run_warmup_requests()
        return all_core_model

    # This has its own thread, so that the previous version's requests do not wait for it.
    with ThreadPoolExecutor(1) as executor:
        loading = executor.submit(load_all_core_model)
        model.run_warmup_requests()
        return Servable(name, version, model, loading.result())


class Scheduler:
    """Decides when each chunk of a request runs, and on how many cores. All models and both APIs share one."""

    def __init__(self) -> None:
        # Large chunks run one at a time, which bounds their memory.
        self._large_chunk_lock = threading.Lock()
        # While a car drives, this admits the chunks of all other requests.
        self._background_semaphore = threading.Semaphore(max(1, CPU_COUNT // 4))
        self._driving_deadline = 0.0
        # One token for each chunk that runs or waits, other than a car's frames.
        self._chunk_tokens: set[object] = set()
        self._shard_executor = ThreadPoolExecutor(REQUEST_THREAD_COUNT)

    @contextmanager
    def admit_chunk(
        self, servable: Servable, signature: str, chunk: RequestChunk, is_active: Callable[[], bool]
    ) -> Iterator[BatchFunction]:
        """Waits until `chunk` may run, and yields the function that runs its images or any part of them."""

        def run_unsharded(images: NDArray[np.object_], model: LoadedModel = servable.model) -> NamedArrays:
            return model.run_signature(signature, {"image": images}, is_active)

        def run_on_free_cores(images: NDArray[np.object_]) -> NamedArrays:
            max_shard_count = max(len(images) // _MIN_SHARD_IMAGES, chunk.pixel_count // _MIN_SHARD_PIXELS)
            shard_count = min(CPU_COUNT, len(images), max_shard_count)
            if shard_count > 1:
                # One shard for each core is faster than dividing each op among the cores.
                shards = np.array_split(images, shard_count)
                futures = [self._shard_executor.submit(run_unsharded, shard) for shard in shards]
                wait(futures)
                return servable.model.concatenate_outputs(signature, [future.result() for future in futures])
            if servable.all_core_model and len(self._chunk_tokens) == 1:
                return _ALL_CORE_EXECUTOR.submit(run_unsharded, images, servable.all_core_model).result()
            return run_unsharded(images)

        with ExitStack() as stack:
            if chunk.is_large:
                stack.enter_context(self._large_chunk_lock)
            elif chunk.image_count == 1 and "steering" in servable.model.signatures[signature].outputs:
                self._driving_deadline = time.monotonic() + _DRIVING_TIMEOUT_SECONDS
                yield run_unsharded
                return
            token = object()
            self._chunk_tokens.add(token)
            stack.callback(self._chunk_tokens.remove, token)
            if time.monotonic() < self._driving_deadline:
                stack.enter_context(self._background_semaphore)
                yield run_unsharded
            else:
                yield run_on_free_cores

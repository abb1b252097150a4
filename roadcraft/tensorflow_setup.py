"""Configures and imports TensorFlow. Commands do this only after validating their flags and inputs, as it is slow."""

import contextlib
import ctypes
import logging
import os
import platform
import sys
from collections.abc import Iterator
from pathlib import Path

from roadcraft import concurrency

_CUSOLVER_PATH = "nvidia/cusolver/lib/libcusolver.so.11"


def _load_cusolver() -> None:
    """Preloads the one library of the `gpu` extra that TensorFlow 2.21 does not find. Without it, no GPU is used."""
    for directory in sys.path:
        library_path = Path(directory, _CUSOLVER_PATH)
        with contextlib.suppress(OSError):
            if library_path.is_file():
                ctypes.CDLL(str(library_path))
                return


@contextlib.contextmanager
def suppress_native_logs() -> Iterator[None]:
    """Redirects file descriptor 2 to the null device, for native libraries that log regardless of their settings."""
    saved_stderr = os.dup(2)
    with Path(os.devnull).open("w") as null_device:
        os.dup2(null_device.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(saved_stderr, 2)
            os.close(saved_stderr)


def import_tensorflow(*, has_small_ops: bool = False) -> None:
    """Configures TensorFlow and imports it without its log messages, unless TF_CPP_MIN_LOG_LEVEL is 0.

    Args:
        has_small_ops: Whether to limit each op to half the CPUs. Several small ops run concurrently, and splitting
            one across all CPUs costs more than it gains.
    """
    os.environ["KERAS_BACKEND"] = "tensorflow"
    if platform.machine() in ("x86_64", "AMD64"):
        # TensorFlow leaves oneDNN off on CPUs without AVX-512, where it still halves a training step.
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    # TensorFlow would start a thread for each of the host's CPUs, regardless of a container's limit.
    thread_count = max(1, concurrency.CPU_COUNT // 2) if has_small_ops else concurrency.CPU_COUNT
    os.environ.setdefault("TF_NUM_INTRAOP_THREADS", str(thread_count))
    # This leaves GPU memory for the simulator. Unlike `set_memory_growth`, it cannot fail once an op has run.
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    _load_cusolver()
    if os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3") == "0":
        return
    # A script or a notebook may have imported it already.
    if "tensorflow" not in sys.modules:
        # The native libraries log while they load, before any setting applies.
        with suppress_native_logs():
            import tensorflow as tf

            tf.config.list_physical_devices()
    for logger_name in ("tensorflow", "absl"):
        logging.getLogger(logger_name).setLevel(logging.ERROR)

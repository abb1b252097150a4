"""Selects the distribution strategy and the precision for the available hardware."""

import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.framework import config as tf_config

from roadcraft.errors import UserError

_MIN_TENSOR_CORE_CAPABILITY = (7, 0)
_CPU_INFO_PATH = Path("/proc/cpuinfo")
_LENGTH_PREFIX_BYTES = 8

DeviceType = Literal["CPU", "GPU"]


@dataclass(frozen=True)
class Distribution:
    """The devices that train, and the Keras dtype policy that they use."""

    strategy: tf.distribute.Strategy
    precision: str
    device_type: DeviceType

    @property
    def replica_count(self) -> int:
        return self.strategy.num_replicas_in_sync

    @property
    def is_chief(self) -> bool:
        """Whether this is the one process that writes checkpoints and exports."""
        return bool(self.strategy.extended.should_checkpoint)

    def average_variables(self, variables: Sequence[keras.Variable]) -> None:
        """Sets each variable to its mean over the replicas.

        Keras keeps separate batch normalization statistics on each replica, and validation needs them to agree.
        """

        def average_on_replica() -> None:
            for variable in variables:
                variable.assign(tf.distribute.get_replica_context().all_reduce("MEAN", tf.identity(variable)))

        if self.replica_count > 1:
            self.strategy.run(average_on_replica)

    def broadcast_from_chief(self, data: bytes | None) -> bytes | None:
        """Returns the chief's `data` on every worker, because the workers need not share a file system."""
        if not isinstance(self.strategy, tf.distribute.MultiWorkerMirroredStrategy):
            return data
        data = data or b""
        length = int.from_bytes(self._broadcast_bytes(len(data).to_bytes(_LENGTH_PREFIX_BYTES)))
        if length == 0:
            return None
        return self._broadcast_bytes(data.ljust(length)[:length])

    def _broadcast_bytes(self, data: bytes) -> bytes:
        """Returns the first replica's `data`, as a sum to which the others add zeros. All lengths must be equal."""
        values = np.frombuffer(data, np.uint8).astype(np.float32)
        replica_values = self.strategy.experimental_distribute_values_from_function(
            lambda context: tf.constant(values if context.replica_id_in_sync_group == 0 else np.zeros_like(values))
        )
        return self.strategy.reduce("SUM", replica_values, axis=None).numpy().astype(np.uint8).tobytes()

    def __str__(self) -> str:
        if self.replica_count == 1:
            devices = f"the {self.device_type}"
        else:
            devices = f"{self.replica_count} {self.device_type} replicas ({type(self.strategy).__name__})"
        description = f"Augmenting and training on {devices}, in {self.precision}."
        hint = _get_unused_gpu_hint() if self.device_type == "CPU" else None
        return f"{description} {hint}" if hint else description


def create_distribution(precision: str) -> Distribution:
    """Returns a strategy over the cluster in TF_CONFIG, or else all local GPUs, or else the CPU.

    In a cluster, it must be called before any other use of TensorFlow.

    Args:
        precision: A Keras dtype policy, or "auto" for the fastest one on the hardware.

    Raises:
        UserError: If TF_CONFIG is invalid.
    """
    gpus = tf.config.list_physical_devices("GPU")
    if precision == "auto":
        precision = _select_precision(gpus)
    device_type: DeviceType = "GPU" if gpus else "CPU"
    if os.environ.get("TF_CONFIG"):
        try:
            return Distribution(tf.distribute.MultiWorkerMirroredStrategy(), precision, device_type)
        except (ValueError, KeyError, AttributeError) as error:
            raise UserError(f"TF_CONFIG does not describe a cluster: {error}") from None
    devices = tf.config.list_logical_devices(device_type)
    strategy = tf.distribute.MirroredStrategy(devices) if len(devices) > 1 else tf.distribute.get_strategy()
    return Distribution(strategy, precision, device_type)


@contextmanager
def use_op_determinism(distribution: Distribution, is_custom_network: bool) -> Iterator[None]:
    """Makes GPU ops deterministic within the block, as the CPU's are, and then restores the process's setting.

    A custom network is exempt, because TensorFlow then rejects ordinary layers that have no deterministic GPU kernel,
    such as UpSampling2D and RandomContrast.
    """
    if distribution.device_type != "GPU" or is_custom_network or tf_config.is_op_determinism_enabled():
        yield
        return
    tf_config.enable_op_determinism()
    try:
        yield
    finally:
        tf_config.disable_op_determinism()


def _select_precision(gpus: Sequence[tf.config.PhysicalDevice]) -> str:
    """Returns a 16-bit policy only if the hardware has instructions for it, because emulation is slower."""
    if gpus:
        details = [tf.config.experimental.get_device_details(gpu) for gpu in gpus]
        min_capability = min(gpu_details.get("compute_capability", (0, 0)) for gpu_details in details)
        return "mixed_float16" if min_capability >= _MIN_TENSOR_CORE_CAPABILITY else "float32"
    has_bfloat16 = _CPU_INFO_PATH.exists() and "avx512_bf16" in _CPU_INFO_PATH.read_text()
    return "mixed_bfloat16" if has_bfloat16 and os.environ.get("TF_ENABLE_ONEDNN_OPTS") == "1" else "float32"


def _get_unused_gpu_hint() -> str | None:
    """Replaces TensorFlow's suppressed warning about an unusable GPU. NVIDIA's driver installs nvidia-smi."""
    if not shutil.which("nvidia-smi") or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    if sys.platform == "win32":
        return "TensorFlow can use an NVIDIA GPU on Windows only inside WSL 2."
    return "TensorFlow found no usable GPU: it needs the `gpu` extra, and TF_CPP_MIN_LOG_LEVEL=0 shows what it lacks."

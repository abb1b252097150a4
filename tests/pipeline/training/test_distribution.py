"""The process-wide settings that training makes for a GPU. No test needs one."""

import pytest
import tensorflow as tf
from tensorflow.python.framework.config import is_op_determinism_enabled

from pipeline.training.distribution import Distribution, create_distribution, use_op_determinism


@pytest.mark.parametrize(
    ("device_type", "is_custom_network", "expected"),
    [("GPU", False, True), ("GPU", True, False), ("CPU", False, False)],
)
def test_op_determinism_is_enabled_only_while_a_builtin_network_trains_on_a_gpu(
    device_type, is_custom_network, expected
):
    with use_op_determinism(Distribution(tf.distribute.get_strategy(), "float32", device_type), is_custom_network):
        assert is_op_determinism_enabled() == expected
    assert not is_op_determinism_enabled()


def test_gpu_distribution_is_created_after_an_op_has_run(monkeypatch):
    tf.constant(1) + 1
    gpus = [tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")]
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda device_type: gpus)
    monkeypatch.setattr(tf.config, "list_logical_devices", lambda device_type: gpus)
    assert create_distribution("float32").device_type == "GPU"

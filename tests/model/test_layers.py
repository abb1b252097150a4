import keras
import numpy as np
import pytest
import tensorflow as tf

from model.layers import CropToWindow, FusedBatchNormalization
from model.networks import NetworkConfig, build_builtin_network

IMAGES = tf.random.stateless_normal([32, 8, 8, 3], seed=[0, 1], mean=5, stddev=3)


def build_small_classifier():
    return build_builtin_network(NetworkConfig("locating", (8, 8, 3), 3, widths=(4,), window_side=8))


def test_fused_normalization_learns_the_inference_statistics():
    layer = FusedBatchNormalization(momentum=0.5)
    batch = tf.random.stateless_normal([32, 8, 8, 2], seed=[0, 1], mean=5, stddev=3)
    for _ in range(15):
        training_output = layer(batch, training=True)
    assert layer(batch, training=False).numpy() == pytest.approx(training_output.numpy(), abs=0.01)


def test_frozen_fused_normalization_ignores_batch_statistics():
    layer = FusedBatchNormalization(momentum=0.5)
    layer(IMAGES, training=True)
    layer.trainable = False
    initial_weights = layer.get_weights()
    assert layer(IMAGES, training=True).numpy() == pytest.approx(layer(IMAGES, training=False).numpy())
    assert all(map(np.array_equal, initial_weights, layer.get_weights()))


def test_crop_follows_the_window_center():
    images = np.zeros((2, 16, 16, 1), np.float32)
    images[:, :, 8:] = 1
    windows = np.float32([[0, 0, 0, 0, 0, 0], [0.425, 0, 0, 0, 0, 0]])
    bright_fractions = (CropToWindow(8)(images, windows).numpy() > 0).mean(axis=(1, 2, 3))
    assert bright_fractions.tolist() == [0.5, 0.75]


def test_crop_layer_round_trips_through_its_config():
    layer = CropToWindow.from_config(CropToWindow(12, name="crop", trainable=False).get_config())
    assert layer.side == 12
    assert layer.name == "crop"
    assert layer.trainable is False
    assert layer.compute_dtype == "float32"


@pytest.mark.slow
def test_classification_gradient_does_not_reach_the_localization_network():
    network = build_small_classifier()
    with tf.GradientTape() as tape:
        prediction = network(IMAGES, training=True)["prediction"]
    kernels = [network.get_layer(name).kernel for name in ("locator_head", "conv1")]
    locator_gradient, classifier_gradient = tape.gradient(prediction, kernels)
    assert locator_gradient is None
    assert classifier_gradient is not None


@pytest.mark.slow
def test_network_with_custom_layers_can_be_saved_loaded_and_frozen(tmp_path):
    network = build_small_classifier()
    network(IMAGES, training=True)
    network.save(tmp_path / "network.keras")
    loaded = keras.models.load_model(tmp_path / "network.keras")
    loaded.trainable = False
    expected = network(IMAGES)["prediction"].numpy()
    assert loaded(IMAGES, training=True)["prediction"].numpy() == pytest.approx(expected, abs=1e-4)
    assert all(map(np.array_equal, network.get_weights(), loaded.get_weights()))

"""Building custom networks from a user's file, and rebuilding them from an export."""

import keras
import numpy as np
import pytest

from model.custom_models import save_network_config
from model.networks import get_feature_maps, summarize_layers
from pipeline.recipe import ModelConfig
from pipeline.tasks.registry import parse_recipe
from pipeline.training.checkpoints import get_network_variables
from pipeline.training.model_factory import build_network
from roadcraft.errors import UserError

INPUT_SHAPE = (8, 8, 3)
OUTPUT_COUNT = 7
MODEL_SOURCE = """
import keras
import tensorflow as tf
from keras import layers

def build_sequential(dropout=0.5):
    return keras.Sequential([
        layers.Lambda(lambda x: x / 2 - 0.5), layers.Conv2D(2, 3), layers.ELU(), layers.Dropout(dropout),
        layers.Flatten(), layers.Dense(5, activation="relu"), layers.Dense(1), layers.Activation("tanh"),
    ])

def build_nested(shape, classes):
    base = keras.Sequential([keras.Input(shape), layers.DepthwiseConv2D(3), layers.BatchNormalization()])
    base.trainable = False
    images = keras.Input(shape)
    tokens = layers.Reshape((-1, 3))(base(images, training=False))
    mixed = tokens + layers.MultiHeadAttention(1, 2)(tokens, tokens)
    return keras.Model(images, layers.Dense(classes, activation="softmax")(layers.LSTM(4)(mixed)))

def build_with_lambdas(input_shape):
    resize = layers.Lambda(lambda x: tf.image.resize(x, (4, 4)))
    return keras.Sequential([keras.Input(input_shape), resize, layers.Conv2D(2, 3, activation=lambda x: x * x)])

def build_fixed_size():
    return keras.Sequential([keras.Input((66, 200, 3)), layers.Flatten()])

def build_with_typo():
    return layres.Dense(1)

def return_integer():
    return 3
"""


def build_custom_network(directory, function_name):
    path = directory / "model.py"
    path.write_text(MODEL_SOURCE)
    return build_network(ModelConfig(network=f"{path}:{function_name}"), INPUT_SHAPE, OUTPUT_COUNT, "float32")


def build_stored_network(export):
    return build_network(ModelConfig(network="from_export"), INPUT_SHAPE, OUTPUT_COUNT, "float32", export)


@pytest.mark.slow
@pytest.mark.parametrize(("function_name", "feature_count"), [("build_sequential", 5), ("build_nested", 4)])
def test_custom_network_gets_a_new_head_and_is_rebuilt_without_its_file(function_name, feature_count, tmp_path):
    network = build_custom_network(tmp_path, function_name)
    variable_names = list(get_network_variables(network))
    assert network.get_layer("prediction").kernel.shape == (feature_count, OUTPUT_COUNT)
    assert len(get_feature_maps(network)) == 1
    assert sum(parameter_count for *_, parameter_count in summarize_layers(network)) == network.count_params()
    assert variable_names == list(get_network_variables(build_custom_network(tmp_path, function_name)))
    assert len(variable_names) == len(network.variables)

    save_network_config(network, tmp_path)
    rebuilt = build_stored_network(tmp_path)
    rebuilt.set_weights(network.get_weights())
    images = np.random.default_rng(0).random((2, *INPUT_SHAPE), np.float32)
    assert np.array_equal(rebuilt(images)["prediction"], network(images)["prediction"])
    assert len(rebuilt.trainable_weights) == len(network.trainable_weights)


@pytest.mark.slow
def test_frozen_layers_stay_frozen(tmp_path):
    layers = build_custom_network(tmp_path, "build_nested").layers
    [frozen_layer] = [layer for layer in layers if isinstance(layer, keras.layers.DepthwiseConv2D)]
    assert not frozen_layer.trainable_weights


def test_network_with_user_code_requires_its_file(tmp_path):
    save_network_config(build_custom_network(tmp_path, "build_with_lambdas"), tmp_path)
    with pytest.raises(UserError, match="give its --network"):
        build_stored_network(tmp_path)


@pytest.mark.parametrize(
    ("function_name", "message"),
    [
        ("build_fixed_size", r"takes \[66, 200, 3\], but --input_size"),
        ("build_with_typo", "NameError in line 28"),
        ("return_integer", "must return a keras.Model"),
        ("absent", "has no function 'absent'"),
    ],
)
def test_invalid_function_is_rejected_with_the_cause(function_name, message, tmp_path):
    with pytest.raises(UserError, match=message):
        build_custom_network(tmp_path, function_name)


def test_file_without_a_function_name_is_rejected():
    with pytest.raises(UserError, match=r"FILE\.py:FUNCTION"):
        parse_recipe(["--network=model.py"])

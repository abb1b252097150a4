"""The legacy configs here have the keys that Keras 1.2 and tf_keras 2.21 write."""

import base64
import json
import marshal

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf

from model.keras_import import load_keras_file
from model.lambda_decompiler import UnsupportedFunctionError, decompile_lambda
from model.lambda_layer import DecompiledLambda, resolve_calls
from roadcraft.errors import UserError

IMAGES = np.linspace(-4, 4, 2 * 8 * 10 * 3, dtype=np.float32).reshape(2, 8, 10, 3)
# `lambda x: tf.image.resize(x, size=[4, 6], method=tf.image.ResizeMethod.AREA) / 255.0` by Python version, marshalled
# and cut off at its file name.
MARSHALLED_LAMBDAS = {
    "2.7": (
        "YwEAAAABAAAABgAAAEMAAABzLwAAAHQAAGoBAGoCAHwAAGQBAGQCAGQDAGcCAGQEAHQAAGoBAGoDAGoEAIMBAmQFABVTKAYAAABOdAQAAABz"
        "aXplaQQAAABpBgAAAHQGAAAAbWV0aG9kZwAAAAAA4G9AKAUAAAB0AgAAAHRmdAUAAABpbWFnZXQGAAAAcmVzaXpldAwAAABSZXNpemVNZXRo"
        "b2R0BAAAAEFSRUEoAQAAAHQBAAAAeCgAAAAAKAAAAABzCAAAAA=="
    ),
    "3.5": (
        "4wEAAAAAAAAAAQAAAAYAAABDAAAAcy8AAAB0AABqAQBqAgB8AABkAQBkAgBkAwBnAgBkBAB0AABqAQBqAwBqBACDAQJkBQAbUykGTtoEc2l6"
        "ZekEAAAA6QYAAADaBm1ldGhvZGcAAAAAAOBvQCkF2gJ0ZtoFaW1hZ2XaBnJlc2l6ZVoMUmVzaXplTWV0aG9kWgRBUkVBKQHaAXipAHIJAAAA"
        "2gg="
    ),
    "3.6": (
        "4wEAAAAAAAAAAQAAAAUAAABDAAAAcyAAAAB0AGoBagJ8AGQBZAJnAnQAagFqA2oEZAONA2QEGwBTACkFTukEAAAA6QYAAAApAtoEc2l6ZdoG"
        "bWV0aG9kZwAAAAAA4G9AKQXaAnRm2gVpbWFnZdoGcmVzaXplWgxSZXNpemVNZXRob2RaBEFSRUEpAdoBeKkAcgkAAADaCA=="
    ),
    "3.11": (
        "4wEAAAAAAAAAAAAAAAUAAAADAAAA83gAAACXAHQAAAAAAAAAAAAAAGoBAAAAAAAAAACgAgAAAAAAAAAAAAAAAAAAAAAAAAAAfABkAWQCZwJ0"
        "AAAAAAAAAAAAAABqAQAAAAAAAAAAagMAAAAAAAAAAGoEAAAAAAAAAACsA6YDAACrAwAAAAAAAAAAZAR6CwAAUwApBU7pBAAAAOkGAAAAKQLa"
        "BHNpemXaBm1ldGhvZOcAAAAAAOBvQCkF2gJ0ZtoFaW1hZ2XaBnJlc2l6ZdoMUmVzaXplTWV0aG9k2gRBUkVBqQHaAXhzAQAAACD6CA=="
    ),
    "3.12": (
        "4wEAAAAAAAAAAAAAAAUAAAADAAAA85QAAACXAHQAAAAAAAAAAABqAgAAAAAAAAAAAAAAAAAAAAAAAGoFAAAAAAAAAAAAAAAAAAAAAAAAfABk"
        "AWQCZwJ0AAAAAAAAAAAAagIAAAAAAAAAAAAAAAAAAAAAAABqBgAAAAAAAAAAAAAAAAAAAAAAAGoIAAAAAAAAAAAAAAAAAAAAAAAArAOrAwAA"
        "AAAAAGQEegsAAFMAKQVO6QQAAADpBgAAACkC2gRzaXpl2gZtZXRob2TnAAAAAADgb0ApBdoCdGbaBWltYWdl2gZyZXNpemXaDFJlc2l6ZU1l"
        "dGhvZNoEQVJFQakB2gF4cwEAAAAg2gg="
    ),
    "3.13": (
        "4wEAAAAAAAAAAAAAAAYAAAADAAAA844AAACVAFsAAAAAAAAAAABSAgAAAAAAAAAAAAAAAAAAAAAAAFIFAAAAAAAAAAAAAAAAAAAAAAAAVQBT"
        "AVMCLwJbAAAAAAAAAAAAUgIAAAAAAAAAAAAAAAAAAAAAAABSBgAAAAAAAAAAAAAAAAAAAAAAAFIIAAAAAAAAAAAAAAAAAAAAAAAAUwM5A1ME"
        "LQsAACQAKQVO6QQAAADpBgAAACkC2gRzaXpl2gZtZXRob2TnAAAAAADgb0ApBdoCdGbaBWltYWdl2gZyZXNpemXaDFJlc2l6ZU1ldGhvZNoE"
        "QVJFQakB2gF4cwEAAAAg2gg="
    ),
}


def serialize_code(function):
    return base64.b64encode(marshal.dumps(function.__code__)).decode()


def save_legacy_model(path, *layers, model_config=None, **attributes):
    """Saves a Keras 2 model without weights. Each of `layers` is a class name and a config."""
    configs = [{"class_name": name, "config": {"name": "layer"} | config} for name, config in layers]
    if configs:
        configs[0]["config"]["batch_input_shape"] = [None, *IMAGES.shape[1:]]
    with h5py.File(path, "w") as file:
        file.attrs.update({"keras_version": "2.2.0"} | attributes)
        file.attrs["model_config"] = json.dumps(model_config or {"class_name": "Sequential", "config": configs})
        file.create_group("model_weights").attrs["layer_names"] = []
    return path


def build_linear_model():
    return keras.Sequential([keras.Input(IMAGES.shape[1:]), keras.layers.Flatten(), keras.layers.Dense(1)])


@pytest.mark.parametrize(
    ("class_name", "config", "expected"),
    [
        ("LeakyReLU", {"alpha": 0.01}, np.where(IMAGES > 0, IMAGES, 0.01 * IMAGES)),
        ("ThresholdedReLU", {"theta": 1.0}, np.where(IMAGES > 1, IMAGES, 0)),
        ("Activation", {"activation": "hard_sigmoid"}, np.clip(0.2 * IMAGES + 0.5, 0, 1)),
        (
            "Activation",
            {"activation": {"class_name": "LeakyReLU", "config": {"name": "leaky", "alpha": 0.01}}},
            np.where(IMAGES > 0, IMAGES, 0.01 * IMAGES),
        ),
        ("Softmax", {"axis": [1, 2]}, np.exp(IMAGES) / np.exp(IMAGES).sum(axis=(1, 2), keepdims=True)),
        ("SpatialDropout2D", {"p": 0.5, "trainable": True, "dim_ordering": "tf"}, IMAGES),
        ("Lambda", {"function": [serialize_code(lambda x: x / 127.5 - 1), None, None]}, IMAGES / 127.5 - 1),
    ],
)
def test_legacy_layer_computes_what_it_did(class_name, config, expected, tmp_path):
    model = load_keras_file(save_legacy_model(tmp_path / "model.h5", (class_name, config)))
    np.testing.assert_allclose(model(IMAGES), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("class_name", "config", "expected_message"),
    [
        ("BatchNormalization", {"mode": 2}, "has mode=2"),
        ("MaxPooling2D", {"dim_ordering": "th"}, "has dim_ordering='th'"),
        ("Flatten", {"unknown_setting": 1}, "has unknown_setting=1"),
        ("Activation", {"activation": "own_function"}, "activation='own_function'"),
        ("Lambda", {"function": [serialize_code(lambda x: tf.io.read_file(x)), None, None]}, "'tf.io.read_file'"),
        ("Lambda", {"function": [serialize_code(lambda x: x if x else -x), None, None]}, "more than a sequence"),
        ("Lambda", {"function": "normalize"}, "not stored in the file"),
    ],
)
def test_setting_that_cannot_be_kept_is_rejected(class_name, config, expected_message, tmp_path):
    with pytest.raises(UserError, match=expected_message):
        load_keras_file(save_legacy_model(tmp_path / "model.h5", (class_name, config)))


def test_theano_model_is_rejected(tmp_path):
    with pytest.raises(UserError, match="theano"):
        load_keras_file(save_legacy_model(tmp_path / "model.h5", ("Flatten", {}), backend="theano"))


def test_legacy_nested_model_and_operation_layers_are_connected(tmp_path):
    def make_layer(class_name, name, inbound_nodes, **config):
        config["name"] = name
        return {"class_name": class_name, "name": name, "config": config, "inbound_nodes": inbound_nodes}

    def make_model(name, inbound_nodes, *layers):
        layers = [make_layer("InputLayer", "input", [], batch_input_shape=[None, 8, 10, 3]), *layers]
        endpoints = {"input_layers": [["input", 0, 0]], "output_layers": [[layers[-1]["name"], 0, 0]]}
        return make_layer("Functional", name, inbound_nodes, layers=layers, **endpoints)

    division = make_layer("TFOpLambda", "divide", [["input", 0, 0, {"y": 2.0, "name": None}]], function="math.truediv")
    slice_spec = [{"start": start, "stop": None, "step": None} for start in (None, 3)]
    crop = make_layer("SlicingOpLambda", "crop", [["inner", 1, 0, {"slice_spec": slice_spec}]])
    config = make_model("outer", [], make_model("inner", [[["input", 0, 0, {}]]], division), crop)
    model = load_keras_file(save_legacy_model(tmp_path / "model.h5", model_config=config))
    np.testing.assert_allclose(model(IMAGES), IMAGES[:, 3:] / 2)


@pytest.mark.parametrize("python_version", MARSHALLED_LAMBDAS)
def test_lambda_is_decompiled_from_each_instruction_set(python_version):
    layer = DecompiledLambda(resolve_calls(decompile_lambda(MARSHALLED_LAMBDAS[python_version])))
    np.testing.assert_allclose(layer(IMAGES), tf.image.resize(IMAGES, (4, 6), "area") / 255)


def test_function_with_an_import_a_closure_and_a_default_is_decompiled():
    height = 4

    def preprocess(images, scale=255.0):
        """A docstring is the first constant."""
        from tensorflow import image

        images = image.resize_images(images[:, 2:], (height, 6))
        images /= scale
        return images

    layer = DecompiledLambda(resolve_calls(decompile_lambda(serialize_code(preprocess), [255.0], [height])))
    np.testing.assert_allclose(layer(IMAGES), tf.compat.v1.image.resize(IMAGES[:, 2:], (4, 6)) / 255)


def test_corrupt_bytecode_raises_only_the_documented_error():
    random = np.random.default_rng(0)
    error_count = 0
    for serialized_code in [*MARSHALLED_LAMBDAS.values()] * 100:
        content = bytearray(base64.b64decode(serialized_code))
        content[random.integers(len(content))] = random.integers(256)
        try:
            resolve_calls(decompile_lambda(base64.b64encode(content).decode()))
        except UnsupportedFunctionError:
            error_count += 1
    assert error_count > 0


@pytest.mark.parametrize("suffix", [".h5", ".keras"])
def test_keras_3_lambda_and_operator_are_loaded(suffix, tmp_path):
    inputs = keras.Input(IMAGES.shape[1:])
    model = keras.Model(inputs, keras.layers.Lambda(lambda x: tf.image.resize(x, (4, 6)))(inputs / 2))
    model.save(tmp_path / f"model{suffix}")
    np.testing.assert_allclose(load_keras_file(tmp_path / f"model{suffix}")(IMAGES), model(IMAGES))


@pytest.mark.parametrize("filename", ["model.json", "model.weights.h5"])
def test_weights_and_config_are_paired_by_name(filename, tmp_path):
    model = build_linear_model()
    model.save_weights(tmp_path / "model.weights.h5")
    (tmp_path / "model.json").write_text(json.dumps(model.to_json()))
    (tmp_path / "other.json").write_text(model.to_json())
    (tmp_path / "other.h5").touch()
    np.testing.assert_allclose(load_keras_file(tmp_path / filename)(IMAGES), model(IMAGES))


def test_weights_beside_several_configs_are_rejected(tmp_path):
    model = build_linear_model()
    model.save_weights(tmp_path / "best.weights.h5")
    for filename in ("first.json", "second.json"):
        (tmp_path / filename).write_text(model.to_json())
    with pytest.raises(UserError, match=r"first\.json, second\.json"):
        load_keras_file(tmp_path / "best.weights.h5")


def test_weights_of_another_network_are_rejected(tmp_path):
    keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)]).save_weights(tmp_path / "model.weights.h5")
    (tmp_path / "model.json").write_text(build_linear_model().to_json())
    with pytest.raises(UserError, match="weights do not fit"):
        load_keras_file(tmp_path / "model.json")

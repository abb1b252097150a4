"""Loads untrusted Keras models, back to Keras 1's files, without running any code that they contain.

A model is rebuilt so that it computes what it did in the Keras that saved it, or it is rejected.
"""

import inspect
import json
import re
import shutil
import tempfile
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import keras

from model.lambda_decompiler import Call, UnsupportedFunctionError, Value, decompile_lambda
from model.lambda_layer import DecompiledLambda, resolve_calls
from roadcraft.errors import UserError

# A serialized layer or model, with the keys "class_name" and "config".
SerializedLayer = dict[str, Any]

_MODEL_CLASS_NAMES = ("Sequential", "Functional", "Model")
# Built-in layers that load and run code.
_UNSAFE_CLASS_NAMES = ("Lambda", "TFSMLayer", "TorchModuleWrapper")
_WEIGHTS_SUFFIXES = (".h5", ".hdf5")
_MAX_CONFIG_BYTES = 16 * 2**20
_MAX_COMPRESSION_RATIO = 200
_MAX_CAUSE_LENGTH = 200

_RENAMED_CLASSES = {"AtrousConv2D": "Conv2D", "ThresholdedReLU": "ReLU", "SyncBatchNormalization": "BatchNormalization"}
_MERGE_CLASS_NAMES = {"concat": "Concatenate", "sum": "Add", "mul": "Multiply", "ave": "Average", "max": "Maximum"}
# Each applies only to a layer that has no parameter of the old name.
_RENAMED_ARGUMENTS = {
    "alpha": "negative_slope",
    "atrous_rate": "dilation_rate",
    "batch_input_shape": "batch_shape",
    "bias": "use_bias",
    "border_mode": "padding",
    "nb_filter": "filters",
    "output_dim": "units",
    "p": "rate",
    "sigma": "stddev",
    "subsample": "strides",
    "theta": "threshold",
}
# Arguments that do not change a trained layer's output, beyond its floating-point precision.
_IGNORED_ARGUMENT_PATTERN = re.compile(
    r"(\w+_)?(init|initializer|regularizer|constraint)|(input_)?dtype|batch_input_shape|input_(dim|length)"
    r"|trainable|fused|rng_type|implementation|virtual_batch_size"
)
# Arguments that Keras 3 removed, with the value that it behaves as.
_REMOVED_ARGUMENT_DEFAULTS = {"dim_ordering": "tf", "groups": 1, "mode": 0, "renorm": False, "time_major": False}
_RENAMED_ACTIVATIONS = {"softmax_v2": "softmax", "swish": "silu"}


class CustomCodeError(UserError):
    """Loading a layer would run Python code from the model's file."""

    def __init__(self, layer: SerializedLayer, cause: str | None = None) -> None:
        super().__init__(
            f"its {layer['class_name']} layer {layer['config'].get('name')!r} needs Python code"
            f"{f' ({cause})' if cause else ''}, and Roadcraft never runs code from a model file. "
            "Save the model as .tflite, or with built-in Keras layers such as Rescaling"
        )


def load_keras_file(path: Path) -> keras.Model:
    """Loads a .keras or HDF5 file, or a model that is split between HDF5 weights and a JSON config in one directory.

    The format is detected from the content, since Keras 2 wrote HDF5 under any suffix.

    Raises:
        UserError: If the model needs custom code, has a setting that Keras 3 lacks, or is incomplete.
    """
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory, warnings.catch_warnings(action="ignore"):
        weights_path = Path(directory, "model.h5")
        if path.suffix.lower() == ".json":
            config = _read_config_file(path)
            if not config:
                raise UserError("it is not the config of a Keras model")
            shutil.copyfile(_find_weights_file(path), weights_path)
        elif zipfile.is_zipfile(path) and not h5py.is_hdf5(path):
            config = _unpack_archive(path, weights_path)
        else:
            config = _read_embedded_config(path) or _find_config(path)
            shutil.copyfile(path, weights_path)
        if config.get("backend") == "theano":
            raise UserError("it was saved with backend='theano', whose convolutions differ from TensorFlow's")
        _upgrade_model(config, is_legacy=not str(config.get("keras_version", "3")).startswith("3"))
        model = _build_model(config)
        _load_weights(model, weights_path)
        return model


def deserialize_model(model: SerializedLayer) -> keras.Model:
    """Builds a model from its Keras 3 config, or raises CustomCodeError if a layer needs custom code."""
    for layer in _iterate_layers(model):
        _reject_custom_code(layer)
    return keras.saving.deserialize_keras_object(model, safe_mode=True)


def is_loadable_without_code(model: keras.Model) -> bool:
    """Returns whether `deserialize_model` can rebuild `model` from its config."""
    try:
        with warnings.catch_warnings(action="ignore"):
            deserialize_model(json.loads(model.to_json()))
    except (CustomCodeError, TypeError, ValueError, NotImplementedError):
        return False
    return True


def _unpack_archive(path: Path, weights_path: Path) -> SerializedLayer:
    """Writes the weights in the .keras file `path` to `weights_path`, and returns its config."""
    with zipfile.ZipFile(path) as archive:
        unpacked_size = sum(member.file_size for member in archive.infolist())
        if unpacked_size > _MAX_COMPRESSION_RATIO * path.stat().st_size:
            raise UserError(f"it unpacks to {unpacked_size} bytes, over {_MAX_COMPRESSION_RATIO} times its size")
        with archive.open("model.weights.h5") as source, weights_path.open("wb") as target:
            shutil.copyfileobj(source, target)
        version = json.loads(archive.read("metadata.json"))["keras_version"]
        return json.loads(archive.read("config.json")) | {"keras_version": version}


def _read_embedded_config(path: Path) -> SerializedLayer | None:
    """Returns the config in the HDF5 file `path`, or None if it holds only weights."""
    with h5py.File(path) as file:
        attributes = {name: value.decode() if isinstance(value, bytes) else value for name, value in file.attrs.items()}
    if "model_config" not in attributes:
        return None
    metadata = {"keras_version": attributes.get("keras_version", "1"), "backend": attributes.get("backend")}
    return json.loads(attributes["model_config"]) | metadata


def _read_config_file(path: Path) -> SerializedLayer | None:
    """Returns the model config in the JSON file `path`, or None if it holds anything else."""
    try:
        config = json.loads(path.read_bytes()) if path.stat().st_size <= _MAX_CONFIG_BYTES else None
        if isinstance(config, str):  # as written by `json.dump(model.to_json(), file)`
            config = json.loads(config)
    except (OSError, ValueError):
        return None
    if not isinstance(config, dict) or config.get("class_name") not in _MODEL_CLASS_NAMES:
        return None
    return {"keras_version": "3" if "module" in config else "1"} | config


def _find_config(weights_path: Path) -> SerializedLayer:
    configs = {path: config for path in _list_siblings(weights_path, ".json") if (config := _read_config_file(path))}
    if not configs:
        raise UserError(
            f"it holds weights but no network, and {_get_model_stem(weights_path)}.json is missing or is no Keras "
            "config; save it with model.save, not save_weights"
        )
    return configs[_select_counterpart(weights_path, [*configs])]


def _find_weights_file(config_path: Path) -> Path:
    candidates = _list_siblings(config_path, *_WEIGHTS_SUFFIXES)
    if not candidates:
        raise UserError(f"it holds a network but no weights, and {config_path.stem}.h5 is missing")
    return _select_counterpart(config_path, candidates)


def _list_siblings(path: Path, *suffixes: str) -> list[Path]:
    return sorted(sibling for sibling in path.parent.iterdir() if sibling.suffix.lower() in suffixes)


def _get_model_stem(path: Path) -> str:
    return re.sub(r"[._-]weights$", "", path.stem)


def _select_counterpart(path: Path, candidates: list[Path]) -> Path:
    """Returns the other half of the model in `path`: the candidate with the same name, or else the only one."""
    matches = [candidate for candidate in candidates if _get_model_stem(candidate) == _get_model_stem(path)]
    matches = matches or candidates
    if len(matches) > 1:
        names = ", ".join(match.name for match in matches)
        raise UserError(f"it is half of a model, and the other half could be any of {names}; name that one like it")
    return matches[0]


def _build_model(config: SerializedLayer) -> keras.Model:
    try:
        model = keras.saving.deserialize_keras_object(config, {"DecompiledLambda": DecompiledLambda}, safe_mode=True)
        if isinstance(model, keras.Sequential) and not model.built:  # Deserialization hides the cause.
            model.build(config.get("build_config", {}).get("input_shape"))
    except (TypeError, ValueError) as error:
        raise UserError(f"Keras 3 cannot rebuild its network ({_format_root_cause(error)})") from None
    return model


def _format_root_cause(error: BaseException) -> str:
    while error.__context__:
        error = error.__context__
    return " ".join(re.sub(r"\x1b\[\d+m", "", str(error)).split())[:_MAX_CAUSE_LENGTH]


def _load_weights(model: keras.Model, weights_path: Path) -> None:
    """Loads the temporary file `weights_path`, which is modified and renamed."""
    with h5py.File(weights_path, "r+") as file:
        is_legacy_layout = "layer_names" in file.attrs or "model_weights" in file
        if not is_legacy_layout:
            # On Windows, Keras 2 separated the names of nested groups with backslashes.
            for name in [name for name in file if "\\" in name]:
                file.move(name, name.replace("\\", "/"))
    try:
        # Keras selects the layout by the suffix.
        model.load_weights(
            weights_path if is_legacy_layout else weights_path.rename(weights_path.with_stem("model.weights"))
        )
    except ValueError as error:
        raise UserError(f"its weights do not fit its network ({_format_root_cause(error)})") from None
    # Keras omits this for a layer in a nested model, which then ignores its loaded statistics.
    for layer in model._flatten_layers():
        if isinstance(layer, keras.layers.Normalization):
            layer.finalize_state()


def _iterate_layers(model: SerializedLayer) -> Iterator[SerializedLayer]:
    """Yields the layers of `model` and of its nested models."""
    if model["class_name"] not in _MODEL_CLASS_NAMES:
        yield model
        return
    for layer in model["config"]["layers"]:
        yield from _iterate_layers(layer)


def _reject_custom_code(layer: SerializedLayer) -> None:
    """Checks a Keras 3 config. Keras's safe mode also guards loading, but this error names the layer."""
    is_builtin = str(layer.get("module")).partition(".")[0] == "keras"
    if not is_builtin or layer["class_name"] in _UNSAFE_CLASS_NAMES:
        raise CustomCodeError(layer)


def _upgrade_model(model: SerializedLayer, is_legacy: bool) -> None:
    """Rewrites `model` in place to Keras 3's format. `is_legacy` is whether Keras 1 or 2 saved it.

    Keras's own upgrade is bypassed, because it silently drops some settings, such as an `axis` of several values.
    """
    if model["class_name"] not in _MODEL_CLASS_NAMES:
        raise CustomCodeError(model)
    if isinstance(model["config"], list):  # A Sequential model from before Keras 2.2.3.
        model["config"] = {"layers": model["config"]}
    config = model["config"]
    # It would overwrite each layer's own value, by which an HDF5 file orders the weights of a nested model.
    if config.get("trainable"):
        del config["trainable"]
    model.pop("compile_config", None)
    if model["class_name"] == "Sequential":
        model |= {"module": "keras", "registered_name": None}
        if input_shape := _find_input_shape(model):
            model["build_config"] = {"input_shape": input_shape}
    else:
        model |= {"module": "keras.src.models.functional", "class_name": "Functional", "registered_name": "Functional"}
    for layer in config["layers"]:
        if layer["class_name"] in _MODEL_CLASS_NAMES:
            _upgrade_model(layer, is_legacy)
        else:
            _upgrade_layer(layer, is_legacy)
    if is_legacy and model["class_name"] == "Functional":
        _renumber_nested_model_nodes(config)
        # Keras 3 would take and return a list of one tensor, which a layer that follows does not accept.
        for key in ("input_layers", "output_layers"):
            if isinstance(config[key], list) and len(config[key]) == 1:
                [config[key]] = config[key]


def _find_input_shape(layer: SerializedLayer) -> list[int | None] | None:
    config = layer["config"]
    if isinstance(config, list):
        return _find_input_shape(config[0])
    if layer["class_name"] in _MODEL_CLASS_NAMES:
        return _find_input_shape(config["layers"][0]) or config.get("build_input_shape")
    return config.get("batch_input_shape") or config.get("batch_shape")


def _renumber_nested_model_nodes(config: dict[str, Any]) -> None:
    """Keras 2 numbers most nested models' calls from 1. Keras 3 does so only for a Functional model in the outputs."""
    inputs = [reference for layer in config["layers"] for node in layer["inbound_nodes"] for reference in node]
    outputs = config["output_layers"]
    outputs = [*outputs.values()] if isinstance(outputs, dict) else outputs
    for layer in config["layers"]:
        if layer["class_name"] in _MODEL_CLASS_NAMES:
            references = [reference for reference in inputs + outputs if reference[0] == layer["name"]]
            first_index = min(reference[1] for reference in references)
            for reference in references:
                is_output = any(reference is output for output in outputs)
                reference[1] += (is_output and layer["class_name"] == "Functional") - first_index


def _upgrade_layer(layer: SerializedLayer, is_legacy: bool) -> None:
    if layer["class_name"] in ("Lambda", "TFOpLambda", "SlicingOpLambda"):
        _replace_lambda(layer)
    elif not is_legacy and "module" in layer:
        _reject_custom_code(layer)
    elif not is_legacy and layer["config"].keys() == {"name"}:  # An operator on tensors, such as `x / 255`.
        layer["module"] = "keras.src.ops.numpy"
    else:
        _upgrade_builtin_layer(layer, is_legacy)


def _upgrade_builtin_layer(layer: SerializedLayer, is_legacy: bool) -> None:
    config = layer["config"]
    class_name = layer["class_name"].replace("Convolution", "Conv")
    if class_name == "Merge" and config["mode"] in _MERGE_CLASS_NAMES:
        class_name = _MERGE_CLASS_NAMES[config["mode"]]
        config = {"name": config["name"]} | ({"axis": config["concat_axis"]} if class_name == "Concatenate" else {})
    class_name = _RENAMED_CLASSES.get(class_name, class_name)
    layer_type = getattr(keras.layers, class_name, None)
    is_builtin = str(layer.get("module", "keras")).partition(".")[0] == "keras"
    if not is_builtin or not inspect.isclass(layer_type) or class_name in _UNSAFE_CLASS_NAMES:
        raise CustomCodeError(layer, "Keras 3 has no such layer")
    if "nb_row" in config:
        config["kernel_size"] = (config.pop("nb_row"), config.pop("nb_col"))

    parameter_names = {"name", *inspect.signature(layer_type.__init__).parameters}
    if "kwargs" in parameter_names:
        parameter_names.add("trainable")
    upgraded_config = {}
    for key, value in config.items():
        name = key if key in parameter_names else _RENAMED_ARGUMENTS.get(key, key)
        is_required = name in parameter_names and (class_name == "InputLayer" or name == "trainable")
        if _IGNORED_ARGUMENT_PATTERN.fullmatch(key) and not is_required:
            continue
        if name in parameter_names:
            upgraded_config[name] = _upgrade_argument(layer, name, _unpack_tuple(value), is_legacy)
        elif value is not None and value != _REMOVED_ARGUMENT_DEFAULTS.get(key):
            raise UserError(
                f"its {layer['class_name']} layer {config.get('name')!r} has {key}={value!r}, which Keras 3 does not "
                "support. Save the model as .tflite with the Keras that trained it"
            )
    layer.pop("build_config", None)
    layer |= {"module": "keras.layers", "class_name": class_name, "config": upgraded_config}


def _upgrade_argument(layer: SerializedLayer, name: str, value: Any, is_legacy: bool) -> Any:
    if name == "name":
        return value.replace("/", "_")
    if name == "axis" and isinstance(value, list) and len(value) == 1:
        return value[0]
    if isinstance(value, dict) and value.get("class_name") == "function":
        value = value["config"]
    if name in ("activation", "layer") and isinstance(value, dict):
        _upgrade_layer(value, is_legacy)
    elif name.endswith("activation") and isinstance(value, str):
        if is_legacy and value == "hard_sigmoid":
            return _compute_legacy_hard_sigmoid
        value = _RENAMED_ACTIVATIONS.get(value, value)
        if not hasattr(keras.activations, value):
            raise CustomCodeError(layer, f"{name}={value!r}")
    return value


def _compute_legacy_hard_sigmoid(inputs: Any) -> Any:
    """Keras 3 changed the slope to 1/6."""
    return keras.ops.clip(0.2 * inputs + 0.5, 0, 1)


def _replace_lambda(layer: SerializedLayer) -> None:
    """Rewrites a Lambda `layer`, or Keras 2's wrapper of an operation, to the equivalent `DecompiledLambda`."""
    config = layer["config"]
    try:
        calls = resolve_calls(_decompile_function(config) if layer["class_name"] == "Lambda" else _pop_op_call(layer))
    except UnsupportedFunctionError as error:
        raise CustomCodeError(layer, f"its function {error}") from None
    layer.pop("build_config", None)
    layer |= {"module": None, "class_name": "DecompiledLambda", "registered_name": "DecompiledLambda"}
    layer["config"] = {"name": config["name"], "calls": calls}


def _decompile_function(config: dict[str, Any]) -> list[Call]:
    function = _unpack_tuple(config["function"])
    if isinstance(function, dict) and function.get("class_name") == "__lambda__":
        function = [_unpack_tuple(function["config"].get(key)) for key in ("code", "defaults", "closure")]
    code, defaults, closure = function if isinstance(function, list) else (str(function), None, None)
    arguments = {name: _unpack_tuple(value) for name, value in (config.get("arguments") or {}).items()}
    return decompile_lambda(
        code, [*map(_unpack_tuple, defaults or ())], [*map(_unpack_tuple, closure or ())], arguments
    )


def _pop_op_call(layer: SerializedLayer) -> list[Call]:
    """Returns the operation of a TFOpLambda layer, and removes its constant operands from the inbound node."""
    [(*reference, kwargs), *other_nodes] = layer["inbound_nodes"]
    operands = {name: _unpack_tuple(value) for name, value in kwargs.items()}
    has_tensor_operand = any(isinstance(value, list) and isinstance(value[0], str) for value in operands.values())
    if other_nodes or has_tensor_operand or reference[0] == "_CONSTANT_VALUE":
        raise UnsupportedFunctionError("takes more than one tensor followed by constants")
    layer["inbound_nodes"] = [[reference]]
    if "slice_spec" not in operands:
        return [Call(layer["config"]["function"].removeprefix("__operators__."), [Value(0)], operands)]
    calls = []
    indices: list[Any] = []
    for index in operands["slice_spec"] if isinstance(operands["slice_spec"], list) else [operands["slice_spec"]]:
        if isinstance(index, dict) and "start" in index:
            calls.append(Call("slice", [index["start"], index["stop"], index["step"]]))
            indices.append(Value(len(calls)))
        else:
            indices.append(Ellipsis if isinstance(index, dict) else index)
    return [*calls, Call("getitem", [Value(0), indices])]


def _unpack_tuple(value: Any) -> Any:
    """Returns the items of a tuple that Keras serialized as a dictionary, and any other `value` unchanged."""
    if isinstance(value, dict) and value.get("class_name") == "__tuple__":
        return value.get("items") or value["config"]
    return value

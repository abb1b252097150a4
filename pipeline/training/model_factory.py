"""Builds Keras networks: a built-in one, a user's custom one, or the one stored in an export."""

import inspect
import pkgutil
import sys
import traceback
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import keras

from model import networks
from model.custom_models import load_network_config, replace_head
from model.preprocessing import Crop, Preprocessing
from model.saved_model import read_weights
from pipeline.recipe import FROM_EXPORT, ModelConfig, restore_model_config
from roadcraft.errors import UserError
from serving.card import ModelCard, SteeringCard, read_card

_HEAD_LAYER_NAME = "prediction"
# These two names are in the network configs that exports store.
_CUSTOM_MODEL_NAME = "own"
_CUSTOM_MODULE_NAME = "own_network"
_MAX_ERROR_MESSAGE_LENGTH = 300


@dataclass(frozen=True)
class RestoredModel:
    """An export as a Keras network and its preprocessing, for fine-tuning or conversion to another format."""

    path: Path
    card: ModelCard
    network: keras.Model  # in float32, with the export's weights
    preprocessing: Preprocessing

    @property
    def output_count(self) -> int:
        return self.network.output[_HEAD_LAYER_NAME].shape[-1]

    def copy_body_to(self, network: keras.Model) -> None:
        """Copies every weight to `network` except those of the head, whose width may differ."""
        for layer in network.layers:
            if layer.weights and layer.name != _HEAD_LAYER_NAME:
                layer.set_weights(self.network.get_layer(layer.name).get_weights())

    def copy_head_to(self, network: keras.Model, columns: Mapping[int, int]) -> None:
        """Copies some columns of the head's weights to `network`, and leaves its other columns unchanged.

        Args:
            network: The network to change.
            columns: Maps an output index of `network` to an output index of this model.
        """
        target_weights = network.get_layer(_HEAD_LAYER_NAME).weights
        source_weights = self.network.get_layer(_HEAD_LAYER_NAME).weights
        for target, source in zip(target_weights, source_weights, strict=True):
            values = target.numpy()
            values[..., list(columns)] = source.numpy()[..., list(columns.values())]
            target.assign(values)


def build_network(
    config: ModelConfig,
    input_shape: tuple[int, int, int],
    output_count: int,
    precision: str,
    base_export: Path | None = None,
) -> keras.Model:
    """Returns a newly initialized network with a "prediction" output.

    Args:
        config: The flags that select and size the network.
        input_shape: The height, width and channel count of one input image.
        output_count: The width of the "prediction" output.
        precision: The Keras dtype policy of the layers.
        base_export: The export that holds the layers' config, for --network=from_export.

    Raises:
        UserError: If the network cannot be built, including any exception in a user's code.
    """
    network_config = networks.NetworkConfig(
        config.network, input_shape, output_count, config.widths, config.pool_after, config.window_side, config.dropout
    )
    stored_model = None
    if config.network == FROM_EXPORT:
        if not base_export:
            raise UserError(f"--network={FROM_EXPORT} requires --init_from")
        stored_model = load_network_config(base_export)
    keras.config.set_dtype_policy(precision)
    try:
        if not config.is_custom:
            return networks.build_builtin_network(network_config)
        images = keras.Input(input_shape, name="images")
        custom_model = stored_model or _build_custom_model(config, input_shape, output_count)
        return keras.Model(images, replace_head(custom_model, images, network_config), name=_CUSTOM_MODEL_NAME)
    except Exception as error:  # A user's code may raise anything.
        cause = _format_build_error(error, config, input_shape)
        raise UserError(f"--network={config.network} cannot be built: {cause}") from error
    finally:
        keras.config.set_dtype_policy("float32")


def restore_model(export: Path, custom_network: str | None = None) -> RestoredModel:
    """Rebuilds the network of `export` from its card, and loads its weights.

    Args:
        export: A version directory.
        custom_network: The user's FILE.py:FUNCTION. Only a custom network whose layers contain user code needs it.

    Raises:
        UserError: If the stored weights do not match the rebuilt network.
    """
    card = read_card(export)
    arrays = read_weights(export)
    config = restore_model_config(card)
    if config.is_custom and custom_network:
        config = replace(config, network=custom_network)
    preprocessing = _restore_preprocessing(card)
    network = build_network(config, preprocessing.input_shape, card.output_count, "float32", export)
    variables = [variable for variable in network.variables if variable.dtype.startswith("float")]
    if [tuple(variable.shape) for variable in variables] != [array.shape for array in arrays]:
        raise UserError(f"the shapes of the weights in {export} do not fit --network={config.network}")
    for variable, array in zip(variables, arrays, strict=True):
        variable.assign(array)
    return RestoredModel(export, card, network, preprocessing)


def _restore_preprocessing(card: ModelCard) -> Preprocessing:
    crop = None
    if isinstance(card, SteeringCard):
        crop = Crop((int(card.rig["height"]), int(card.rig["width"])), card.crop_rows)
    config = card.preprocessing
    return Preprocessing(
        config.input_size, crop, config.color_space, config.scaling, config.dataset_mean, config.dataset_std
    )


def _format_build_error(error: Exception, config: ModelConfig, input_shape: tuple[int, int, int]) -> str:
    if isinstance(error, UserError):
        return str(error)
    message = " ".join(str(error).split())[:_MAX_ERROR_MESSAGE_LENGTH]
    frames = traceback.extract_tb(error.__traceback__)
    line_numbers = [frame.lineno for frame in frames if frame.filename == str(config.custom_network_path)]
    location = f" in line {line_numbers[-1]}" if line_numbers else ""
    # Keras raises ValueError when the layers reduce the image to zero pixels.
    hint = f". The input shape is {list(input_shape)}, set by --input_size" if isinstance(error, ValueError) else ""
    return f"{type(error).__name__}{location}: {message}{hint}"


def _build_custom_model(config: ModelConfig, input_shape: tuple[int, int, int], output_count: int) -> keras.Model:
    """Calls the function that --network names as FILE.py:FUNCTION or MODULE:FUNCTION."""
    module_name, _, function_name = config.network.rpartition(":")
    path = config.custom_network_path
    module = _load_module(path, path.read_bytes()) if path else pkgutil.resolve_name(module_name)
    function = getattr(module, function_name, None)
    if not callable(function):
        raise UserError(f"{module_name} has no function {function_name!r}")
    model = function(**_bind_arguments(function, {"input_shape": input_shape, "outputs": output_count}))
    if not isinstance(model, keras.Model):
        raise UserError(f"{function_name}(input_shape, outputs) must return a keras.Model; got {type(model).__name__}")
    return model


def _bind_arguments(function: Callable[..., Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """Assigns `values` to the required parameters of `function` in order, and to any parameter with the same name.

    Every other parameter, such as a dropout rate, keeps its default.
    """
    parameters = inspect.signature(function).parameters
    required_names = [
        name
        for name, parameter in parameters.items()
        if parameter.default is parameter.empty and parameter.kind == parameter.POSITIONAL_OR_KEYWORD
    ]
    by_position = dict(zip(required_names, values.values(), strict=False))
    by_name = {name: value for name, value in values.items() if name in parameters}
    return by_position | by_name


@cache
def _load_module(path: Path, source: bytes) -> types.ModuleType:
    """Executes `source` under a fixed module name, because the file is often model.py, the name of our package."""
    module = types.ModuleType(_CUSTOM_MODULE_NAME)
    module.__file__ = str(path)
    sys.modules[_CUSTOM_MODULE_NAME] = module
    # The file may import its siblings.
    sys.path.append(str(path.absolute().parent))
    exec(compile(source, path, "exec"), vars(module))
    return module

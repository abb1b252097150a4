"""Adapts a user's Keras model for training, and stores its architecture so that it loads without the user's code.

A model is adapted by cloning it layer by layer onto new input tensors, substituting some layers.
"""

import inspect
import itertools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
from keras import layers

from model.keras_import import deserialize_model, is_loadable_without_code
from model.networks import NetworkConfig, NetworkOutputs
from roadcraft.errors import UserError

# A layer, or a function that is called on symbolic tensors as a layer is.
LayerFunction = Callable[..., Any]

# The file in an export that holds a custom model's Keras config.
_NETWORK_CONFIG_FILENAME = "network.json"


def clone_graph(model: keras.Model, inputs: Any, substitute: Callable[[keras.Layer], LayerFunction]) -> Any:
    """Returns the outputs of `model` for the symbolic `inputs`, with each layer replaced by `substitute(layer)`.

    Nested models are inlined. `substitute` is called once for a shared layer.
    """
    clones: dict[int, LayerFunction] = {}

    # keras.models.clone_model does not inline nested models, and its inputs must be the new model's inputs.
    def get_clone(operation: Any) -> LayerFunction:
        graph = operation._functional if isinstance(operation, keras.Sequential) else operation
        if isinstance(graph, keras.Function):
            return lambda tensors, **_: graph._run_through_graph(tensors, operation_fn=get_clone)
        if id(operation) not in clones:
            if isinstance(operation, keras.Layer):
                clones[id(operation)] = substitute(operation)
            else:
                clones[id(operation)] = _clone_from_config(operation, type(operation), {})
        return clones[id(operation)]

    return get_clone(model)(inputs)


def clone_layer(layer: keras.Layer, layer_type: type[keras.Layer] | None = None, **overrides: Any) -> LayerFunction:
    """Returns a function that applies a new layer with the config and the weights of `layer`.

    Args:
        layer: The layer to copy.
        layer_type: The class of the new layer, if it differs from the class of `layer`.
        **overrides: Config values to replace.
    """
    # A user-defined activation function does not survive serialization in a config.
    activation = getattr(layer, "activation", None)
    if inspect.isfunction(activation) and "activation" in layer.get_config():
        overrides["activation"] = activation
    if isinstance(layer, layers.Lambda):
        clone = layers.Lambda(layer.function, layer._output_shape, arguments=layer.arguments, **overrides)
    else:
        clone = _clone_from_config(layer, layer_type or type(layer), {"name": layer.name} | overrides)

    def apply_clone(*args: Any, **kwargs: Any) -> Any:
        outputs = clone(*args, **kwargs)
        clone.set_weights(layer.get_weights())
        return outputs

    return apply_clone


def replace_head(model: keras.Model, images: Any, config: NetworkConfig) -> NetworkOutputs:
    """Clones `model` onto the symbolic `images`, with a linear head of `config.output_count` units.

    Raises:
        UserError: If `model` has several inputs or outputs, or an input shape other than that of `images`.
    """
    if not model.built:
        model(keras.Input(config.input_shape))
    _validate_model_interface(model, images)
    head_layers = _find_head_layers(model, config.output_count)
    layer_indices = itertools.count(1)

    def substitute_layer(layer: keras.Layer) -> LayerFunction:
        if any(layer is head_layer for head_layer in head_layers):
            return lambda features, **_: features
        # Checkpoints identify variables by layer name, and Keras's automatic names depend on what was built before.
        clone = clone_layer(layer, name=f"layer{next(layer_indices)}", dtype=keras.config.dtype_policy().name)
        return _inline_lambda(layer, clone) if isinstance(layer, layers.Lambda) else clone

    [features] = keras.tree.flatten(clone_graph(model, images, substitute_layer))
    if len(features.shape) != 2:
        features = layers.Flatten()(features)
    return {"prediction": layers.Dense(config.output_count, dtype="float32", name="prediction")(features)}


def save_network_config(network: keras.Model, export: Path) -> None:
    """Writes the Keras config of `network` into `export`, unless loading it would require the user's code."""
    if is_loadable_without_code(network):
        (export / _NETWORK_CONFIG_FILENAME).write_text(network.to_json(), "utf-8")


def load_network_config(export: Path) -> keras.Model:
    """Returns the network that `save_network_config` wrote into `export`, without its trained weights.

    Raises:
        UserError: If `export` holds no config.
    """
    path = export / _NETWORK_CONFIG_FILENAME
    if not path.exists():
        raise UserError(
            f"the network of {export} has layers that need custom code; give its --network=FILE.py:FUNCTION again"
        )
    return deserialize_model(json.loads(path.read_bytes()))


def _clone_from_config(operation: Any, operation_type: type[keras.Operation], overrides: dict[str, Any]) -> Any:
    config = {key: value for key, value in operation.get_config().items() if key != "name"}
    return operation_type.from_config(config | overrides)


def _validate_model_interface(model: keras.Model, images: Any) -> None:
    # A subclassed model has neither attribute.
    inputs = getattr(model, "inputs", [images])
    output_count = len(getattr(model, "outputs", [None]))
    if len(inputs) != 1 or output_count != 1:
        raise UserError(f"its model must have one input and one output; it has {len(inputs)} and {output_count}")
    dimension_pairs = itertools.zip_longest(inputs[0].shape, images.shape, fillvalue=0)
    if not all(expected in (None, actual) for expected, actual in dimension_pairs):
        raise UserError(f"its model takes {list(inputs[0].shape[1:])}, but --input_size gives {list(images.shape[1:])}")


def _find_head_layers(model: keras.Model, output_count: int) -> list[keras.Layer]:
    """Returns the final Dense layer and the activations after it, if they produce predictions rather than features.

    They are replaced because the loss needs a linear head with `output_count` units.
    """
    final_layers = []
    for layer in reversed(getattr(model, "operations", model.layers)):
        final_layers.append(layer)
        if not isinstance(layer, layers.Activation | layers.Softmax):
            break
    if not final_layers or not isinstance(final_layers[-1], layers.Dense):
        return []
    # Of these layers, only Softmax has no `activation` attribute.
    activations = [getattr(layer, "activation", keras.activations.softmax) for layer in final_layers]
    is_head = final_layers[-1].units in (1, output_count) or keras.activations.softmax in activations
    return final_layers if is_head else []


def _inline_lambda(layer: layers.Lambda, fallback: LayerFunction) -> LayerFunction:
    """Traces the arithmetic and `keras.ops` in a Lambda layer into Keras operations, which serialize without code."""

    def apply_function(inputs: Any, **kwargs: Any) -> Any:
        try:
            return layer.function(inputs, **layer.arguments)
        except (TypeError, ValueError, AttributeError, NotImplementedError):
            return fallback(inputs, **kwargs)

    return apply_function

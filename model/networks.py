"""The built-in Keras functional networks.

Each maps images to a "prediction" output: steering values, or one logit per class. Checkpoints store variables under
their layers' names, so every layer that has state is named explicitly.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
from keras import layers

from model.detector import build_detector
from model.layers import WINDOW_PARAMETER_COUNT, CropToWindow, apply_conv_block

# Symbolic tensors by output name.
NetworkOutputs = dict[str, Any]

_CONVOLUTION_TYPES = (layers.Conv2D, layers.SeparableConv2D, layers.DepthwiseConv2D)
_ACTIVATION_TYPES = (layers.ReLU, layers.ELU, layers.LeakyReLU, layers.PReLU, layers.Activation)
# The names of the feature maps have two digits.
_MAX_FEATURE_MAPS = 99
# Each convolution's filter count, kernel size and stride.
_NVIDIA_CONVOLUTIONS = ((24, 5, 2), (36, 5, 2), (48, 5, 2), (64, 3, 1), (64, 3, 1))
_STAGED_CLAHE_CONVOLUTIONS = ((24, 3, 3), (36, 3, 2), (36, 1, 1), (48, 3, 2), (48, 1, 1), (64, 3, 2), (64, 1, 1))


@dataclass(frozen=True)
class NetworkConfig:
    """The hyperparameters of a network. The published architectures have fixed `widths` and pooling.

    Attributes:
        network: A key of `NETWORKS`, or the name of a custom model.
        input_shape: The height, width and channel count of one input image.
        output_count: The size of the last axis of the "prediction" output.
        widths: The filter count of each convolution.
        pool_after: The convolutions, counted from 1, that are followed by max pooling.
        window_side: The side of the spatial transformer's output, in pixels.
        dropout: The dropout rate before the dense layers.
    """

    network: str
    input_shape: tuple[int, int, int]
    output_count: int
    widths: tuple[int, ...] = ()
    pool_after: tuple[int, ...] = ()
    window_side: int = 32
    dropout: float = 0.0


def build_builtin_network(config: NetworkConfig) -> keras.Model:
    """Returns the network that `config.network` names in `NETWORKS`, with newly initialized weights."""
    images = keras.Input(config.input_shape, name="images")
    return keras.Model(images, NETWORKS[config.network](images, config), name=config.network)


def get_feature_maps(network: keras.Model) -> NetworkOutputs:
    """Returns the symbolic output of each convolution after its activation, as "layer_01", "layer_02" and so on."""
    feature_maps = []
    for layer in network.layers:
        if isinstance(layer, _CONVOLUTION_TYPES):
            feature_maps.append(layer.output)
        elif feature_maps and isinstance(layer, _ACTIVATION_TYPES) and len(layer.output.shape) == 4:
            feature_maps[-1] = layer.output
    return {f"layer_{index:02}": output for index, output in enumerate(feature_maps[:_MAX_FEATURE_MAPS], start=1)}


def summarize_layers(network: keras.Model) -> list[tuple[str, str, int]]:
    """Returns the class name, the output shape (such as "24 x 48 x 16") and the parameter count of each layer."""
    rows = []
    for layer in network.layers:
        output_shape = keras.tree.flatten(layer.output)[0].shape[1:]
        rows.append((type(layer).__name__, " x ".join(map(str, output_shape)), layer.count_params()))
    return rows


def _apply_head(features: Any, config: NetworkConfig, initializer: str = "glorot_uniform") -> NetworkOutputs:
    # The head is float32 under mixed precision too, because the loss needs the precision.
    head = layers.Dense(config.output_count, kernel_initializer=initializer, dtype="float32", name="prediction")
    return {"prediction": head(features)}


def _build_compact(images: Any, config: NetworkConfig) -> NetworkOutputs:
    """Builds strided convolutions that are flattened, not pooled, because steering depends on the road's position."""
    features = images
    for index, width in enumerate(config.widths, start=1):
        features = apply_conv_block(features, width, f"conv{index}", stride=2)
    features = layers.Flatten()(features)
    features = layers.Dropout(config.dropout, name="dropout")(features)
    features = layers.Dense(64, activation="relu", name="dense")(features)
    return _apply_head(features, config, "zeros")


def _build_spatial_transformer_classifier(images: Any, config: NetworkConfig) -> NetworkOutputs:
    """Builds a small localization network that predicts the sign's window, and a classifier of the cropped window."""
    features = layers.AveragePooling2D(2)(images)
    for index, width in enumerate((16, 32, 48), start=1):
        features = apply_conv_block(features, width, f"locator_conv{index}", stride=2)
    features = layers.Flatten()(features)
    features = layers.Dense(48, activation="relu", name="locator_dense")(features)
    locator = layers.Dense(WINDOW_PARAMETER_COUNT, kernel_initializer="zeros", dtype="float32", name="locator_head")
    # Scaling down keeps the first updates small, so that the window stays on the sign.
    window = layers.Rescaling(0.1, dtype="float32", name="window")(locator(features))

    features = CropToWindow(config.window_side)(images, window)
    for index, width in enumerate(config.widths, start=1):
        features = apply_conv_block(features, width, f"conv{index}", pool=index in config.pool_after)
    features = layers.GlobalAveragePooling2D()(features)
    outputs = _apply_head(layers.Dropout(config.dropout, name="dropout")(features), config)
    return {**outputs, "window": window, "features": features}


def _build_sign_detector(images: Any, config: NetworkConfig) -> NetworkOutputs:
    """Builds a detector with one prediction for each grid cell of a scene."""
    return {"prediction": build_detector(images, config.widths, config.output_count)}


def _build_nvidia(images: Any, config: NetworkConfig) -> NetworkOutputs:
    """Builds PilotNet (Bojarski et al. 2016), which was published for 66x200 images."""
    features = images
    for index, (width, kernel_size, stride) in enumerate(_NVIDIA_CONVOLUTIONS, start=1):
        features = layers.Conv2D(width, kernel_size, stride, activation="elu", name=f"conv{index}")(features)
    features = layers.Dropout(config.dropout, name="dropout")(features)
    features = layers.Flatten()(features)
    for index, width in enumerate((100, 50, 10), start=1):
        features = layers.Dense(width, activation="elu", name=f"dense{index}")(features)
    return _apply_head(features, config)


def _build_pooled_nvidia(images: Any, config: NetworkConfig) -> NetworkOutputs:
    """Builds recipe B's network. Without padding, its pooling would leave no pixels for the later convolutions."""
    features = images
    for index, (width, kernel_size, stride) in enumerate(_NVIDIA_CONVOLUTIONS, start=1):
        convolution = layers.Conv2D(width, kernel_size, stride, padding="same", activation="elu", name=f"conv{index}")
        features = layers.MaxPooling2D(2, padding="same")(convolution(features))
    features = layers.Flatten()(features)
    for index, (width, dropout_rate) in enumerate(((1164, 0.5), (100, 0.5), (50, 0.5), (10, 0.2)), start=1):
        features = layers.Dense(width, activation="elu", name=f"dense{index}")(features)
        features = layers.Dropout(dropout_rate, name=f"dense{index}_dropout")(features)
    return _apply_head(features, config)


def _build_staged_clahe(images: Any, config: NetworkConfig) -> NetworkOutputs:
    """Builds recipe A's network, whose layers are numbered from the first convolution."""
    features = layers.BatchNormalization(name="input_norm")(images)
    for index, (width, kernel_size, stride) in enumerate(_STAGED_CLAHE_CONVOLUTIONS, start=1):
        features = layers.Conv2D(width, kernel_size, stride, activation="elu", name=f"conv{index}")(features)
        if index == 6:
            features = layers.BatchNormalization(name="conv6_norm")(features)
        if index in (4, 6, 7):
            features = layers.Dropout(0.5, name=f"conv{index}_dropout")(features)
    features = layers.Flatten()(features)
    for index, width in enumerate((200, 100, 10), start=1):
        features = layers.Dense(width, "elu", kernel_initializer="random_normal", name=f"dense{index}")(features)
        features = layers.Dropout(0.5, name=f"dense{index}_dropout")(features)
    return _apply_head(features, config, "random_normal")


def _build_six_convolutions(images: Any, config: NetworkConfig) -> NetworkOutputs:
    """Builds recipe C's network."""
    features = images
    for index, width in enumerate((32, 64, 128), start=1):
        features = layers.Conv2D(width, 3, padding="same", activation="relu", name=f"conv{index}a")(features)
        features = layers.Conv2D(width, 3, activation="relu", name=f"conv{index}b")(features)
        features = layers.MaxPooling2D()(features)
        features = layers.Dropout(0.2, name=f"conv{index}_dropout")(features)
    features = layers.Flatten()(features)
    features = layers.Dense(512, activation="relu", name="dense")(features)
    features = layers.Dropout(0.5, name="dropout")(features)
    return _apply_head(features, config)


# The keys are the values of --network, which users' flagfiles and model cards store.
NETWORKS: dict[str, Callable[[Any, NetworkConfig], NetworkOutputs]] = {
    "compact": _build_compact,
    "locating": _build_spatial_transformer_classifier,
    "detector": _build_sign_detector,
    "nvidia": _build_nvidia,
    "pooled_nvidia": _build_pooled_nvidia,
    "staged_clahe": _build_staged_clahe,
    "six_convolutions": _build_six_convolutions,
}

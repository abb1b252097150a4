"""Runs a steering export's network on decoded images, so that closed-loop evaluation encodes none of its views."""

from collections.abc import Callable, Sequence
from typing import Any

import cv2
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray
from PIL import Image

from model.saved_model import make_inference_function
from pipeline.evaluation.exported_model import ExportedModel
from pipeline.recipe import restore_model_config
from pipeline.tasks.steering.outputs import SteeringHead
from pipeline.training.model_factory import restore_model
from roadcraft.errors import UserError
from roadcraft.images import BgrImage, encode_png, resize_bgr
from serving.card import SteeringCard, narrow_card

ImageFunction = Callable[[Sequence[BgrImage]], dict[str, NDArray[Any]]]

_CHECKED_IMAGE_COUNT = 4
_MAX_OUTPUT_DIFFERENCE = 1e-3


def build_image_function(export: ExportedModel, sample_images: Sequence[BgrImage]) -> ImageFunction | None:
    """Returns the default signature of `export` as a function of decoded images.

    Returns:
        None for a custom network, whose stored layers evaluation does not load, and if the card does not rebuild a
        network that agrees with the export's graph on `sample_images`.
    """
    if restore_model_config(export.card).is_custom:
        return None
    try:
        model = restore_model(export.path)
    except UserError:
        return None
    preprocessing = model.preprocessing
    height, width = preprocessing.decoded_size
    infer = make_inference_function(model.network, preprocessing)
    head = SteeringHead.from_card(narrow_card(model.card, SteeringCard))
    graph_function = tf.function(
        lambda pixels: head.compute_outputs(infer(pixels)["prediction"]), autograph=False
    ).get_concrete_function(tf.TensorSpec([None, height, width, 3], tf.uint8))

    def convert_images(images: Sequence[BgrImage]) -> NDArray[np.uint8]:
        """Returns RGB at the size to which the export decodes a frame."""
        return np.array([cv2.cvtColor(resize_bgr(image, (height, width)), cv2.COLOR_BGR2RGB) for image in images])

    def predict_images(images: Sequence[BgrImage]) -> dict[str, NDArray[Any]]:
        return {name: values.numpy() for name, values in graph_function(tf.constant(convert_images(images))).items()}

    checked_images = sample_images[:_CHECKED_IMAGE_COUNT]
    expected = export.predict_outputs([encode_png(Image.fromarray(image)) for image in convert_images(checked_images)])
    outputs = predict_images(checked_images)
    is_equal = outputs.keys() == expected.keys() and all(
        np.allclose(outputs[name], values, atol=_MAX_OUTPUT_DIFFERENCE) for name, values in expected.items()
    )
    return predict_images if is_equal else None

"""Runs an export in this process from encoded images, with the loader that the local server uses."""

import io
import math
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from roadcraft.concurrency import map_parallel
from roadcraft.errors import UserError
from roadcraft.images import ImageInput, PictureError, load_full_image, read_image_bytes
from roadcraft.tensorflow_setup import import_tensorflow
from serving import limits
from serving.card import ModelCard, read_card

_MAX_BATCH_SIZE = 128
_MAX_BATCH_PIXELS = limits.MAX_REQUEST_PIXELS // 4


class ExportedModel:
    """The export in the version directory `path`, for batched evaluation.

    Raises:
        UserError: If TensorFlow cannot load the export.
    """

    def __init__(self, path: Path) -> None:
        import_tensorflow()
        import tensorflow as tf

        from serving.server.models import LoadedModel

        self.path = path
        try:
            self.loaded_model = LoadedModel(path)
        except (tf.errors.OpError, RuntimeError, ValueError) as error:
            raise UserError(f"cannot load {path}: {str(error).splitlines()[0]}") from None

    @cached_property
    def card(self) -> ModelCard:
        return read_card(self.path)

    @property
    def has_activations(self) -> bool:
        """Whether the export has a signature that returns its convolutions' feature maps."""
        return "activations" in self.loaded_model.signatures

    def predict(self, images: Sequence[bytes | str] | NDArray[np.object_], output: str) -> NDArray[Any]:
        """Returns the default signature's `output` for `images`, each encoded bytes or a path: [images, ...]."""
        return self.predict_outputs(images)[output]

    def predict_outputs(self, images: Sequence[bytes | str] | NDArray[np.object_]) -> dict[str, NDArray[Any]]:
        """Returns every output of the default signature for `images`, by name."""
        # The first image is representative: a camera's frames have one size, and other images are downscaled.
        pixel_count = math.prod(Image.open(io.BytesIO(_read_encoded_image(images[0]))).size)
        batch_size = max(1, min(_MAX_BATCH_SIZE, _MAX_BATCH_PIXELS // pixel_count))

        def predict_batch(start: int) -> dict[str, NDArray[Any]]:
            batch = [_read_encoded_image(image) for image in images[start : start + batch_size]]
            return self.loaded_model.predict(batch)

        if len(images) <= batch_size:
            return predict_batch(0)
        batches = map_parallel(predict_batch, range(0, len(images), batch_size), chunk_size=1)
        return {name: np.concatenate([outputs[name] for outputs in batches]) for name in batches[0]}


class LocalModel:
    """An export for scripts and notebooks, which accepts images in any form. It is also a path-like object."""

    def __init__(self, path: Path) -> None:
        self._export = ExportedModel(path)
        self.path = path
        self.card = self._export.card

    def predict(self, pictures: ImageInput | Sequence[ImageInput]) -> Any:
        """Returns the outputs that a server would return, by name.

        Args:
            pictures: A path, encoded bytes, a PIL image or an RGB array; or a list, tuple or 4-D array of images.

        Returns:
            A dictionary for one image, or a list of dictionaries for several.

        Raises:
            PictureError: If an image cannot be decoded or the model does not accept its size.
        """
        if isinstance(pictures, list | tuple) or getattr(pictures, "ndim", 0) == 4:
            return [self._predict_image(image) for image in pictures]  # type: ignore[union-attr]
        return self._predict_image(pictures)

    def _predict_image(self, image: Any) -> dict[str, Any]:
        import tensorflow as tf

        try:
            outputs = self._export.loaded_model.predict([load_full_image(image, downscale=False).encoded])
        except tf.errors.InvalidArgumentError as error:
            assertion = re.search(r"assertion failed: (.*)", error.message)
            message = re.sub(r"[\[\]]", "", assertion[1]) if assertion else error.message
            raise PictureError(message) from None
        return {name: _convert_output(values[0]) for name, values in outputs.items()}

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"<{self.card.task} model in {self.path}>"


def _read_encoded_image(image: bytes | str) -> bytes:
    return image if isinstance(image, bytes) else read_image_bytes(image)


def _convert_output(value: Any) -> Any:
    """Returns a Python number or string for a scalar, and otherwise an array. Bytes are decoded as UTF-8."""
    array = np.asarray(value)
    if array.dtype.kind in "OS":
        array = np.char.decode(array.astype(bytes), "utf-8")
    return array if array.ndim else array.item()

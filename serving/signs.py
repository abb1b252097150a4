"""Classifies traffic signs through a model server. It does not import TensorFlow."""

import heapq
import io
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import grpc
from PIL import Image

from roadcraft.concurrency import map_streaming
from roadcraft.filesystem import walk_files
from roadcraft.images import (
    IMAGE_SUFFIXES,
    ImageInput,
    PictureError,
    has_exif_orientation,
    load_thumbnail,
    to_image_bytes,
    verify_image,
)
from serving.client import DEFAULT_SERVER, Client, RequestTimeoutError, ServingError

_BATCH_SIZE = 128
_MAX_BATCHES_IN_FLIGHT = 3
# In pixels. GTSRB's largest crop is 266 pixels wide, and the simulator's frames are 320.
_MIN_SCENE_SIDE = 300


@dataclass(frozen=True)
class ClassScore:
    """One class and its predicted probability, `confidence`."""

    class_id: int
    label: str
    confidence: float


@dataclass(frozen=True)
class Sign:
    """The classification of one image.

    Attributes:
        top: The most probable classes, in descending order of confidence.
        sure: Whether the highest confidence reaches the model's confidence threshold.
        turned: Whether the image was first rotated or mirrored according to its EXIF orientation.
        may_be_scene: Whether `sure` is false and the image is large enough to run the sign detector on.
    """

    top: tuple[ClassScore, ...]
    sure: bool
    turned: bool = False
    may_be_scene: bool = False

    @property
    def best(self) -> ClassScore:
        """The most probable class."""
        return self.top[0]


@dataclass(frozen=True)
class _RequestImage:
    encoded: bytes  # an upright JPEG or PNG thumbnail
    exif_transposed: bool


class SignClient(Client):
    """A client for the sign model that is served as `model_name`."""

    def __init__(self, server: str = DEFAULT_SERVER, model_name: str = "signs") -> None:
        super().__init__(server)
        self.model_name = model_name

    def classify(self, image: ImageInput, top: int = 5) -> Sign:
        """Returns the `top` most probable classes of `image`: a path, encoded bytes, an RGB array or a PIL image.

        Raises:
            PictureError: If `image` cannot be decoded.
            ServingError: If the request fails for another reason.
        """
        [result] = self._classify_batch([image], top)
        if isinstance(result, PictureError):
            raise result
        return result

    def classify_many(self, images: Iterable[ImageInput], top: int = 5) -> Iterator[Sign | PictureError]:
        """Yields the result of `classify` for each image, in order, using concurrent batched requests.

        An invalid image, or each image of a batch that timed out, yields a PictureError and does not stop the others.
        """

        def try_classify_batch(batch: Sequence[ImageInput]) -> list[Sign | PictureError]:
            try:
                return self._classify_batch(batch, top)
            except RequestTimeoutError as error:
                return [PictureError(error) for _ in batch]

        for results in map_streaming(try_classify_batch, _split_into_batches(images), _MAX_BATCHES_IN_FLIGHT):
            yield from results

    def _classify_batch(self, images: Sequence[ImageInput], top: int) -> list[Sign | PictureError]:
        loaded_images = [_load_request_image(image) for image in images]
        encoded_images = [image.encoded for image in loaded_images if isinstance(image, _RequestImage)]
        responses = iter(self._request_classifications(encoded_images, top))
        results: list[Sign | PictureError] = []
        for image in loaded_images:
            if isinstance(image, PictureError):
                results.append(image)
                continue
            response = next(responses)
            results.append(_add_image_metadata(response, image) if isinstance(response, Sign) else response)
        return results

    def _request_classifications(self, images: Sequence[bytes], top: int) -> list[Sign | PictureError]:
        if not images:
            return []
        try:
            outputs = self._predict_with_retry(self.model_name, images, "ranking").outputs
        except ServingError as error:
            if error.code != grpc.StatusCode.INVALID_ARGUMENT:
                raise
            if len(images) == 1:
                return [PictureError(error)]
            # One image that the server cannot decode fails the entire request, so bisect to isolate it.
            middle = len(images) // 2
            first_results = self._request_classifications(images[:middle], top)
            return first_results + self._request_classifications(images[middle:], top)
        class_names = [name.decode() for name in outputs["class_names"]]
        probabilities = outputs["probabilities"]
        [confidence_threshold] = outputs["sure_above"]
        return [
            rank_classes(probabilities[start : start + len(class_names)], class_names, confidence_threshold, top)
            for start in range(0, len(probabilities), len(class_names))
        ]


def rank_classes(
    probabilities: Sequence[float], class_names: Sequence[str], confidence_threshold: float, top: int
) -> Sign:
    """Returns the `top` most probable classes, given one image's probability for each of `class_names`."""
    class_ids = heapq.nlargest(top, range(len(class_names)), key=probabilities.__getitem__)
    scores = tuple(ClassScore(index, class_names[index], float(probabilities[index])) for index in class_ids)
    return Sign(scores, sure=scores[0].confidence >= confidence_threshold)


def find_image_files(paths: Iterable[str], suffixes: tuple[str, ...] = IMAGE_SUFFIXES) -> Iterator[Path]:
    """Yields `paths`, with each directory replaced by the files under it that have one of `suffixes`.

    A directory's files come in sorted order, before those of its subdirectories.
    """
    for path in map(Path, map(os.path.expanduser, paths)):
        if path.is_dir():
            files = (Path(file) for file in walk_files(path) if file.lower().endswith(suffixes))
            yield from sorted(files, key=lambda file: (file.parent.parts, file.name))
        else:
            yield path


def _split_into_batches(images: Iterable[ImageInput]) -> Iterator[list[ImageInput]]:
    iterator = iter(images)
    while batch := list(islice(iterator, _BATCH_SIZE)):
        yield batch


def _load_request_image(image: ImageInput) -> _RequestImage | PictureError:
    try:
        original = to_image_bytes(image)
        thumbnail = load_thumbnail(original)
    except PictureError as error:
        return error
    # load_thumbnail returns the same object only for an upright image, whose header need not be parsed again.
    exif_transposed = thumbnail is not original and has_exif_orientation(Image.open(io.BytesIO(original)))
    return _RequestImage(thumbnail, exif_transposed)


def _add_image_metadata(sign: Sign, image: _RequestImage) -> Sign:
    if sign.sure and not image.exif_transposed:
        return sign
    width, height = verify_image(image.encoded)
    is_large = max(width, height) >= _MIN_SCENE_SIDE
    return replace(sign, turned=image.exif_transposed, may_be_scene=is_large and not sign.sure)

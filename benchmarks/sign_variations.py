"""Measures sign accuracy under the framing and encoding of users' images, and the rejection of sign-free images.

Run: python -m benchmarks.sign_variations MODEL GTSRB RECORDING...
"""

import io
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageFilter

from benchmarks.unknown_signs import get_confidence_threshold
from pipeline.evaluation.exported_model import ExportedModel
from pipeline.evaluation.metrics import compute_calibration_error
from pipeline.tasks.signs.data.dataset import ClassificationDataset, read_signs
from pipeline.tasks.steering.data.reader import read_recordings
from pipeline.tasks.steering.data.recording import CENTER
from roadcraft.concurrency import map_parallel
from roadcraft.images import encode_png
from serving import repository

_ACCEPTED_SIGN_FRACTION = 0.98
_SIGN_FREE_CROP_COUNT = 3000
_BACKGROUND_FRAME_COUNT = 1000
_FRAME_WIDTH = 320
_FRAME_HEIGHT = 160
_MIN_CROP_SIDE = 24


class ImageVariation(NamedTuple):
    """A transform from a sign image to an encoded image, which is applied to every `stride`-th test image."""

    transform: Callable[[Image.Image, np.random.Generator], bytes]
    stride: int = 1


def _encode_with_pillow(image: Image.Image, jpeg_quality: int) -> bytes:
    encoded = io.BytesIO()
    image.save(encoded, "JPEG", quality=jpeg_quality)
    return encoded.getvalue()


def _sample_background(frames: Sequence[Image.Image], rng: np.random.Generator) -> Image.Image:
    frame = frames[int(rng.integers(len(frames)))]
    side = int(rng.integers(_MIN_CROP_SIDE, _FRAME_HEIGHT))
    left = int(rng.integers(_FRAME_WIDTH - side))
    top = int(rng.integers(_FRAME_HEIGHT - side))
    return frame.crop((left, top, left + side, top + side))


def _build_loose_crop(
    frames: Sequence[Image.Image], width_scale: float, height_scale: float, *, is_centered: bool
) -> ImageVariation:
    """Returns a variation that blends the sign into a larger crop of one of `frames`, matched to its brightness."""

    def paste_on_background(sign: Image.Image, rng: np.random.Generator) -> bytes:
        size = (round(sign.width * width_scale), round(sign.height * height_scale))
        background = np.asarray(_sample_background(frames, rng).resize(size), float)
        background = background * np.asarray(sign).mean() / (background.mean() + 1)
        canvas = Image.fromarray(np.clip(background, 0, 255).astype(np.uint8))
        relative_position = np.array([0.5, 0.5]) if is_centered else rng.random(2)
        mask = Image.new("L", sign.size)
        mask.paste(255, (2, 2, sign.width - 2, sign.height - 2))
        top_left = (relative_position * np.subtract(size, sign.size)).astype(int).tolist()
        canvas.paste(sign, top_left, mask.filter(ImageFilter.GaussianBlur(1)))
        return encode_png(canvas)

    return ImageVariation(paste_on_background)


def _remove_margin(sign: Image.Image) -> Image.Image:
    """Crops GTSRB's margin, which is a tenth of the sign's size and at least 5 pixels."""
    margin_x = max(5, round(sign.width / 12))
    margin_y = max(5, round(sign.height / 12))
    return sign.crop((margin_x, margin_y, sign.width - margin_x, sign.height - margin_y))


def _build_variations(frames: Sequence[Image.Image]) -> dict[str, ImageVariation]:
    return {
        "tight crop, no margin": ImageVariation(lambda sign, _: encode_png(_remove_margin(sign))),
        "loose crop, 1.5 times the frame": _build_loose_crop(frames, 1.5, 1.5, is_centered=True),
        "loose crop, twice the frame": _build_loose_crop(frames, 2, 2, is_centered=True),
        "off center, 1.5 times the frame": _build_loose_crop(frames, 1.5, 1.5, is_centered=False),
        "not square, 16:9": _build_loose_crop(frames, 1.96, 1.1, is_centered=False),
        "JPEG quality 15": ImageVariation(lambda sign, _: _encode_with_pillow(sign, 15)),
        "very small, 20 pixels": ImageVariation(
            lambda sign, _: encode_png(sign.resize((20, 20), Image.Resampling.LANCZOS))
        ),
        "very large, 1500 pixels": ImageVariation(
            lambda sign, _: _encode_with_pillow(sign.resize((1500, 1500), Image.Resampling.BILINEAR), 90),
            stride=10,  # These images are slow to generate.
        ),
        "grayscale": ImageVariation(lambda sign, _: encode_png(sign.convert("L"))),
    }


def _apply_variation(variation: ImageVariation, images: Sequence[Image.Image]) -> list[bytes]:
    def transform_image(index: int) -> bytes:
        return variation.transform(images[index], np.random.default_rng(index))

    return map_parallel(transform_image, range(0, len(images), variation.stride))


def evaluate_variations(
    model: ExportedModel, test_set: ClassificationDataset, recording_paths: Sequence[str]
) -> Iterator[tuple[str, float]]:
    """Yields each metric's name and value in [0, 1]. The recordings supply backgrounds and sign-free crops."""
    frame_paths = read_recordings(recording_paths).images[:, CENTER]
    frame_stride = max(1, len(frame_paths) // _BACKGROUND_FRAME_COUNT)
    frames = [Image.open(path).convert("RGB") for path in frame_paths[::frame_stride]]
    probabilities = model.predict(test_set.images, "probabilities")
    is_correct = probabilities.argmax(axis=1) == test_set.labels
    confidence = probabilities.max(axis=1)
    yield "unmodified", is_correct.mean()
    yield "calibration error", compute_calibration_error(confidence, is_correct)

    rng = np.random.default_rng(0)
    sign_free_crops = [encode_png(_sample_background(frames, rng)) for _ in range(_SIGN_FREE_CROP_COUNT)]
    sign_free_confidence = model.predict(sign_free_crops, "confidence")
    test_threshold = np.quantile(confidence, 1 - _ACCEPTED_SIGN_FRACTION)
    export_threshold = get_confidence_threshold(model)
    yield (
        f"sign-free crops under {test_threshold:.3f}, which keeps {_ACCEPTED_SIGN_FRACTION:.0%} of signs",
        (sign_free_confidence < test_threshold).mean(),
    )
    yield (
        f"sign-free crops under the export's threshold of {export_threshold:.3f}",
        (sign_free_confidence < export_threshold).mean(),
    )
    yield "signs over the export's threshold", (confidence >= export_threshold).mean()

    images = [Image.open(io.BytesIO(encoded)).convert("RGB") for encoded in test_set.images]
    for name, variation in _build_variations(frames).items():
        predictions = model.predict(_apply_variation(variation, images), "class_id")
        yield name, np.mean(predictions == test_set.labels[:: variation.stride])


def main(model_path: str, gtsrb_directory: str, *recording_paths: str) -> None:
    model = ExportedModel(repository.resolve_export(model_path))
    test_set = read_signs([gtsrb_directory], ["test"])
    for name, value in evaluate_variations(model, test_set, recording_paths):
        print(f"{value:7.2%}  {name}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

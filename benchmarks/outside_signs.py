"""Scores a detector of GTSRB's classes on photos from other countries, in color and in grayscale.

Run: python -m benchmarks.outside_signs --model=exports/scenes --kaggle=DIRECTORY --polish=DIRECTORY
Choose models on the validation half of --kaggle only. Its test half and the other sets are for final figures.
"""

import io
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from benchmarks.outside_photos import (
    IGNORED_NAME,
    LabeledPhoto,
    read_kaggle_photos,
    read_polish_photos,
    read_stop_sign_photos,
)
from pipeline.data import gtsrb
from pipeline.evaluation.exported_model import ExportedModel
from roadcraft.boxes import Detections, compute_iou, compute_sizes
from roadcraft.cli import run_command
from roadcraft.concurrency import map_parallel
from roadcraft.errors import UserError
from roadcraft.flags import option
from serving import repository
from serving.card import SceneCard, narrow_card
from serving.scenes import DEFAULT_MIN_CONFIDENCE, apply_threshold, unpack_detections
from serving.tracking import UNKNOWN_CLASS_ID

_MIN_SIGN_SIZE = 14
_MIN_IOU = 0.5

# One photo's rows, with the boxes in its own pixels, and their sign confidences.
Outputs = tuple[Detections, NDArray[Any]]


@dataclass(frozen=True)
class OutsideSignsConfig:
    """The flags of `python -m benchmarks.outside_signs`."""

    model: str = option("exports/scenes", "The scene model.")
    kaggle: str = option("", 'Kaggle\'s "Road Sign Detection", with `images` and `annotations`.')
    split: Literal["validation", "test"] = option("validation", "The half of --kaggle to score.")
    polish: str = option("", "A checkout of github.com/Mar0u/ai-recognition-road-signs.")
    stop_signs: str = option("", 'Roboflow\'s "stop-sign-zn1kw", version 3, in YOLO format.')
    threshold: float = option(DEFAULT_MIN_CONFIDENCE, "The confidence threshold.", high=1)


class Ratio(NamedTuple):
    """A count and what it is counted against."""

    count: int
    total: int

    def __str__(self) -> str:
        return f"{self.count:4} / {self.total:<4} {self.count / self.total:6.1%}" if self.total else "   -"


def detect_signs(model: ExportedModel, photos: Sequence[LabeledPhoto], grayscale: bool = False) -> list[Outputs]:
    """Returns the rows that `model` outputs for each of `photos`, at any confidence."""

    def detect_photo(photo: LabeledPhoto) -> Outputs:
        image = photo.scene.load_image()
        if grayscale:
            buffer = io.BytesIO()
            image.decode().convert("L").convert("RGB").save(buffer, "PNG", compress_level=0)
            image = image._replace(encoded=buffer.getvalue())
        rows, sign_confidences = unpack_detections(model.loaded_model.predict([image.encoded]))
        return rows.rescale_boxes(image.encoded_size, image.size), sign_confidences

    return list(map_parallel(detect_photo, photos, chunk_size=1))


def score_outputs(
    photos: Sequence[LabeledPhoto], outputs: Sequence[Outputs], threshold: float = DEFAULT_MIN_CONFIDENCE
) -> dict[str, Ratio]:
    """Returns the metrics by name. A sign counts if its shorter side has at least `_MIN_SIGN_SIZE` pixels.

    A sign is given the class of the most confident classified detection that matches its box. Neither data set labels
    every sign, so a detection that matches no label need not be a false positive.
    """
    names, given_names, is_boxed, detected_ids, is_unmatched = (
        np.concatenate(column)
        for column in zip(*(_match_photo(*pair, threshold) for pair in zip(photos, outputs, strict=True)), strict=True)
    )
    is_known = np.isin(names, gtsrb.CLASS_NAMES)
    is_limit = np.char.startswith(names, "Speed limit")
    is_stop = names == "Stop"
    is_right = given_names == names
    has_class = given_names != ""
    is_classified = detected_ids != UNKNOWN_CLASS_ID

    def count_among(is_counted: NDArray[np.bool_], is_included: NDArray[np.bool_]) -> Ratio:
        return Ratio(int(is_counted[is_included].sum()), int(is_included.sum()))

    return {
        "stop signs found": count_among(is_right, is_stop),
        "known limits right": count_among(is_right, is_known & is_limit),
        "other known signs right": count_among(is_right, is_known & ~is_limit & ~is_stop),
        "all known signs right": count_among(is_right, is_known),
        "all known signs given a wrong class": count_among(has_class & ~is_right, is_known),
        "all known signs reported as unknown": count_among(is_boxed & ~has_class, is_known),
        "unknown limits given a class": count_among(has_class, ~is_known & is_limit),
        "unknown limits reported as unknown": count_among(is_boxed & ~has_class, ~is_known & is_limit),
        "other unknown signs given a class": count_among(has_class, ~is_known & ~is_limit),
        "other unknown signs reported as unknown": count_among(is_boxed & ~has_class, ~is_known & ~is_limit),
        "classified detections per photo": Ratio(int(is_classified.sum()), len(photos)),
        "unmatched classified detections per photo": Ratio(int((is_unmatched & is_classified).sum()), len(photos)),
        "unmatched unknown detections per photo": Ratio(int((is_unmatched & ~is_classified).sum()), len(photos)),
    }


def _match_photo(photo: LabeledPhoto, outputs: Outputs, threshold: float) -> tuple[NDArray[Any], ...]:
    """Matches the detections of one photo to its labels.

    Returns:
        For each sign that counts: its class name, the class name that it was given or "", and whether any detection
        matches its box. Then, for each detection: its class id, and whether it matches no label.
    """
    signs = apply_threshold(*outputs, threshold)
    boxes = photo.scene.labels.boxes
    is_match = compute_iou(np, boxes, signs.boxes) >= _MIN_IOU
    given_names = np.array(
        [
            next((gtsrb.CLASS_NAMES[class_id] for class_id in signs.class_ids[row] if class_id != UNKNOWN_CLASS_ID), "")
            for row in is_match
        ],
        str,
    )
    is_scored = (photo.class_names != IGNORED_NAME) & (compute_sizes(boxes).min(axis=1) >= _MIN_SIGN_SIZE)
    sign_columns = (photo.class_names, given_names, is_match.any(axis=1))
    return *(column[is_scored] for column in sign_columns), signs.class_ids, ~is_match.any(axis=0)


def format_scores(color: Mapping[str, Ratio], grayscale: Mapping[str, Ratio]) -> Iterator[str]:
    """Yields the lines of a table of two results of `score_outputs`."""
    yield f"{'':43}{'color':>18}{'grayscale':>22}"
    for name, ratio in color.items():
        yield f"{name:43}{ratio!s:22}{grayscale[name]}"
    counts = (scores["classified detections per photo"].count for scores in (grayscale, color))
    yield f"{'classified detections, grayscale / color':43}{Ratio(*counts)}"


def main(config: OutsideSignsConfig) -> None:
    datasets = {}
    if config.kaggle:
        datasets[f"Kaggle, {config.split} half"] = read_kaggle_photos(config.kaggle, config.split)
    if config.polish:
        datasets["Polish"] = read_polish_photos(config.polish)
    if config.stop_signs:
        datasets["Stop signs"] = read_stop_sign_photos(config.stop_signs)
    if not datasets:
        raise UserError("give at least one of --kaggle, --polish and --stop_signs")
    model = ExportedModel(repository.resolve_export(config.model))
    if tuple(narrow_card(model.card, SceneCard).class_names) != tuple(gtsrb.CLASS_NAMES):
        raise UserError(f"--model={config.model} does not have GTSRB's classes")
    for name, photos in datasets.items():
        outputs = (detect_signs(model, photos, grayscale) for grayscale in (False, True))
        lines = format_scores(*(score_outputs(photos, each, config.threshold) for each in outputs))
        print(f"{name}: {len(photos)} photos", *lines, sep="\n", flush=True)


if __name__ == "__main__":
    run_command(main, OutsideSignsConfig())

"""Measures how often a GTSRB model is confident on real out-of-distribution signs, and on signs of its own classes.

Run: python -m benchmarks.unknown_signs MODEL GTSRB CHINESE [BELGIAN]
docs/results.md gives the sources of the last two data sets.
"""

import io
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pipeline.evaluation.exported_model import ExportedModel
from pipeline.tasks.signs.data.dataset import read_signs
from roadcraft.images import encode_png, load_thumbnail
from serving import repository
from serving.card import SignCard, narrow_card

# The Chinese classes that GTSRB lacks. Hyperparameters were tuned on the first group only. Classes 10 and 14 are in no
# group: they mean pedestrians and yield, but do not resemble the German signs.
OOD_TUNING_CLASSES = {0: "cars only", 2: "40 km/h", 3: "no left turn", 8: "no horn", 11: "side road", 18: "not ahead"}
OOD_TEST_CLASSES = {
    1: "no stopping",
    7: "no cars",
    12: "cycles only",
    15: "no overtaking",
    17: "5 km/h",
    19: "no right turn",
    21: "no turns",
}
_CHINESE_TO_GTSRB_CLASS = {4: 38, 5: 3, 6: 17, 9: 5, 13: 2, 16: 1, 20: 33, 22: 4}
_BELGIAN_OOD_CLASSES = ("bicycle", "noparking", "continue", "crossing", "laneend", "parking")
_REJECTED = -1
_ROTATED_IMAGE_STRIDE = 10

# The description of a condition, and whether each image meets it.
LabeledMask = tuple[str, NDArray[np.bool_]]


def list_chinese_signs(directory: str) -> dict[int, list[Path]]:
    """Maps each class id to its CLASS_INDEX.png files under `directory`, in index order and without duplicates."""
    paths_by_content: dict[int, dict[bytes, Path]] = defaultdict(dict)
    for path in sorted(Path(directory).rglob("*_*.png"), key=_parse_filename):
        class_id = _parse_filename(path)[0]
        paths_by_content[class_id].setdefault(path.read_bytes(), path)
    return {class_id: list(paths.values()) for class_id, paths in paths_by_content.items()}


def _parse_filename(path: Path) -> list[int]:
    return [int(field) for field in path.stem.split("_")]


def get_confidence_threshold(model: ExportedModel) -> float:
    """Returns the confidence from which the sign model `model` accepts its prediction."""
    return narrow_card(model.card, SignCard).confidence_threshold


def _classify_or_reject(model: ExportedModel, images: Iterable[Path | bytes]) -> NDArray[np.int64]:
    """Returns each image's class id, or _REJECTED if its confidence is below the model's threshold."""
    probabilities = model.predict([load_thumbnail(image) for image in images], "probabilities")
    is_confident = probabilities.max(axis=1) >= get_confidence_threshold(model)
    return np.where(is_confident, probabilities.argmax(axis=1), _REJECTED)


def _evaluate_ood_classes(
    model: ExportedModel, group_name: str, paths_by_class: Mapping[str, list[Path]]
) -> Iterator[LabeledMask]:
    masks = {name: _classify_or_reject(model, paths) != _REJECTED for name, paths in paths_by_class.items()}
    yield f"confident, {group_name}", np.concatenate(list(masks.values()))
    for class_name, is_confident in masks.items():
        yield f"  {class_name}", is_confident


def evaluate_gtsrb(model: ExportedModel, directory: str) -> Iterator[LabeledMask]:
    """Yields the confident and the confidently wrong predictions on the GTSRB test split in `directory`."""
    test_set = read_signs([directory], ["test"])
    predictions = _classify_or_reject(model, test_set.images)
    is_confident = predictions != _REJECTED
    yield f"confident (over {get_confidence_threshold(model):.3f}), GTSRB's test signs", is_confident
    yield "confident and wrong, GTSRB's test signs", is_confident & (predictions != test_set.labels)

    indices = range(0, len(test_set), _ROTATED_IMAGE_STRIDE)
    images = (Image.open(io.BytesIO(test_set.read_image(index))) for index in indices)
    rotated_images = [encode_png(image.transpose(Image.Transpose.ROTATE_90)) for image in images]
    predictions = _classify_or_reject(model, rotated_images)
    is_wrong = (predictions != _REJECTED) & (predictions != test_set.labels[::_ROTATED_IMAGE_STRIDE])
    yield "confident and wrong, a tenth of them rotated by 90 degrees", is_wrong


def evaluate_chinese_signs(model: ExportedModel, directory: str) -> Iterator[LabeledMask]:
    """Yields the correct predictions on the classes that GTSRB shares, and the confident ones on the others."""
    paths = list_chinese_signs(directory)
    correct_masks = [
        _classify_or_reject(model, paths[chinese_id]) == gtsrb_id
        for chinese_id, gtsrb_id in _CHINESE_TO_GTSRB_CLASS.items()
    ]
    yield "confident and correct, in-distribution Chinese classes", np.concatenate(correct_masks)
    for split_name, classes in (("tuning", OOD_TUNING_CLASSES), ("test", OOD_TEST_CLASSES)):
        paths_by_class = {name: paths[class_id] for class_id, name in classes.items()}
        yield from _evaluate_ood_classes(model, f"out-of-distribution Chinese {split_name} classes", paths_by_class)


def evaluate_belgian_signs(model: ExportedModel, directory: str) -> Iterator[LabeledMask]:
    """Yields the confident predictions on the Belgian classes in `directory` that GTSRB lacks."""
    paths_by_class = {name: sorted(Path(directory).glob(f"*/{name}/*.png")) for name in _BELGIAN_OOD_CLASSES}
    yield from _evaluate_ood_classes(model, "out-of-distribution Belgian classes", paths_by_class)


def main(model_path: str, gtsrb_directory: str, chinese_directory: str, belgian_directory: str | None = None) -> None:
    model = ExportedModel(repository.resolve_export(model_path))
    evaluations = [evaluate_gtsrb(model, gtsrb_directory), evaluate_chinese_signs(model, chinese_directory)]
    if belgian_directory:
        evaluations.append(evaluate_belgian_signs(model, belgian_directory))
    for evaluation in evaluations:
        for label, mask in evaluation:
            print(f"{mask.mean():7.2%} {mask.sum():6,} of {len(mask):6,}  {label}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Measures five-shot fine-tuning on Chinese signs, which either replace a base model's classes or are added to them.

Run: python -m benchmarks.own_signs MODEL GTSRB CHINESE [FLAGS]
The first five images of each class are the training set, and those after the tenth are the test set. FLAGS, such as
--seed=1, are passed to `pipeline.train`.
"""

import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from benchmarks.measure import measure_training
from benchmarks.unknown_signs import OOD_TEST_CLASSES, OOD_TUNING_CLASSES, get_confidence_threshold, list_chinese_signs
from pipeline.evaluation.exported_model import ExportedModel
from pipeline.tasks.signs.data.dataset import read_signs
from roadcraft.filesystem import create_temp_directory
from roadcraft.images import load_thumbnail
from serving import repository
from serving.card import SignCard, narrow_card

_SHOT_COUNT = 5
_FIRST_TEST_INDEX = 10
_MIN_IMAGES_PER_CLASS = 20
# 40 km/h, 5 km/h and cycles only, each of which resembles some GTSRB classes.
_ADDED_CLASS_IDS = (2, 17, 12)


def _format_class_name(class_id: int) -> str:
    return f"sign {class_id}"


def _fine_tune_model(
    base_model_path: str, paths_by_class: Mapping[int, list[Path]], flags: Sequence[str]
) -> tuple[ExportedModel, float]:
    """Returns the fine-tuned model and the training time in seconds."""
    data_directory = create_temp_directory()
    for class_id, paths in paths_by_class.items():
        class_directory = data_directory / _format_class_name(class_id)
        class_directory.mkdir()
        for path in paths[:_SHOT_COUNT]:
            shutil.copy(path, class_directory)
    training, export_directory = measure_training(f"--init_from={base_model_path}", f"--data={data_directory}", *flags)
    return ExportedModel(repository.resolve_export(str(export_directory / "signs"))), training.seconds


def _summarize_accuracy(model: ExportedModel, images: Sequence[bytes], expected_names: Sequence[str]) -> str:
    card = narrow_card(model.card, SignCard)
    probabilities = model.predict(images, "probabilities")
    is_correct = np.array(card.class_names)[probabilities.argmax(axis=1)] == expected_names
    is_confident = probabilities.max(axis=1) >= card.confidence_threshold
    return (
        f"{is_correct.mean():.2%} correct, {is_confident.mean():.2%} confident, "
        f"{np.mean(is_confident & ~is_correct):.2%} confident and wrong"
    )


def _summarize_chinese_accuracy(model: ExportedModel, paths_by_class: Mapping[int, list[Path]]) -> str:
    images = []
    expected_names = []
    for class_id, paths in paths_by_class.items():
        for path in paths[_FIRST_TEST_INDEX:]:
            images.append(load_thumbnail(path))
            expected_names.append(_format_class_name(class_id))
    return f"of {len(images):,} images, {_summarize_accuracy(model, images, expected_names)}"


def benchmark_few_shot(
    base_model_path: str, gtsrb_directory: str, chinese_directory: str, *flags: str
) -> Iterator[str]:
    """Yields the accuracy after replacing the classes and after adding three, and the effect of adding on the rest."""
    all_classes = list_chinese_signs(chinese_directory)
    large_classes = {class_id: paths for class_id, paths in all_classes.items() if len(paths) >= _MIN_IMAGES_PER_CLASS}
    model, seconds = _fine_tune_model(base_model_path, large_classes, flags)
    summary = _summarize_chinese_accuracy(model, large_classes)
    yield f"{len(large_classes)} classes replace the model's, in {seconds:.0f} s: {summary}"

    added_classes = {class_id: large_classes[class_id] for class_id in _ADDED_CLASS_IDS}
    model, seconds = _fine_tune_model(base_model_path, added_classes, [*flags, "--add_classes"])
    yield f"{len(added_classes)} classes added, in {seconds:.0f} s: {_summarize_chinese_accuracy(model, added_classes)}"

    ood_class_ids = {*OOD_TUNING_CLASSES, *OOD_TEST_CLASSES} - set(_ADDED_CLASS_IDS)
    ood_images = [load_thumbnail(path) for class_id in ood_class_ids for path in all_classes[class_id]]
    is_confident = model.predict(ood_images, "confidence") >= get_confidence_threshold(model)
    yield f"Of {len(ood_images):,} signs that remain out of distribution, {is_confident.mean():.2%} confident"

    test_set = read_signs([gtsrb_directory], ["test"])
    images = list(test_set.images)
    expected_names = [test_set.class_names[label] for label in test_set.labels]
    base_model = ExportedModel(repository.resolve_export(base_model_path))
    yield f"GTSRB's test signs before: {_summarize_accuracy(base_model, images, expected_names)}"
    yield f"GTSRB's test signs after: {_summarize_accuracy(model, images, expected_names)}"


if __name__ == "__main__":
    for line in benchmark_few_shot(*sys.argv[1:]):
        print(line, flush=True)

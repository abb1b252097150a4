"""Writes an outside data set in YOLO's format, so that Roadcraft and Ultralytics use the same files.

Run: python -m benchmarks.yolo_datasets kaggle|otonom SOURCE_DIRECTORY OUTPUT_DIRECTORY
`kaggle` is Kaggle's "Road Sign Detection", which has no splits. `otonom` is github.com/luxunecteknoloji/OtonomDataset,
whose own splits are kept although most of its test images are near duplicates of training images.
"""

import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import yaml

from benchmarks.outside_photos import get_kaggle_number, is_in_ranges
from pipeline.tasks.scenes.data.annotations import Scene
from pipeline.tasks.scenes.data.dataset import read_scenes
from roadcraft.boxes import compute_centers, compute_sizes

# Half-open ranges of image numbers, each with entire approaches to a sign. The test ranges lie in the test half of
# `outside_photos`, and the validation ranges in its validation half.
_KAGGLE_RANGES = {
    "test": (
        (60, 81), (111, 145), (402, 417), (429, 454), (496, 522), (565, 608), (638, 652), (687, 702), (755, 768),
        (796, 807), (819, 827),
    ),
    "val": (
        (0, 12), (52, 60), (145, 157), (417, 429), (550, 565), (677, 681), (742, 755), (768, 786), (845, 863),
        (871, 877),
    ),
}  # fmt: skip
_JPEG_QUALITY = 95

# The class names, and the scenes of each split.
Splits = tuple[Sequence[str], Mapping[str, Sequence[Scene]]]


def read_kaggle_splits(directory: str) -> Splits:
    dataset = read_scenes([directory], ["train"])
    splits: dict[str, list[Scene]] = {"train": [], "val": [], "test": []}
    for scene in dataset.scenes:
        number = get_kaggle_number(scene)
        split = next((name for name, ranges in _KAGGLE_RANGES.items() if is_in_ranges(number, ranges)), "train")
        splits[split].append(scene)
    return dataset.class_names, splits


def read_otonom_splits(directory: str) -> Splits:
    directory_names = {"train": "train", "val": "valid", "test": "test"}
    datasets = {split: read_scenes([f"{directory}/{name}"], ["train"]) for split, name in directory_names.items()}
    (class_names,) = {dataset.class_names for dataset in datasets.values()}
    return class_names, {split: dataset.scenes for split, dataset in datasets.items()}


def write_dataset(class_names: Sequence[str], splits: Mapping[str, Sequence[Scene]], directory: Path) -> None:
    """Writes `images/SPLIT`, `labels/SPLIT` and `data.yaml` into `directory`, which must not exist."""
    directory.mkdir(parents=True)
    for split, scenes in splits.items():
        for name in ("images", "labels"):
            (directory / name / split).mkdir(parents=True)
        for scene in scenes:
            source_path = Path(scene.path)
            image_path = directory / "images" / split / f"{source_path.stem}.jpg"
            if source_path.suffix == ".jpg":
                shutil.copy(source_path, image_path)
            else:
                scene.load_image().decode().save(image_path, quality=_JPEG_QUALITY)
            boxes, class_ids, _ = scene.signs.rescale_boxes(scene.size, (1, 1))
            rows = np.column_stack([class_ids, compute_centers(boxes), compute_sizes(boxes)])
            np.savetxt(directory / "labels" / split / f"{source_path.stem}.txt", rows, "%d" + " %.6f" * 4)
    config = {split: f"images/{split}" for split in splits} | {"names": list(class_names)}
    (directory / "data.yaml").write_text(yaml.safe_dump(config), encoding="utf-8")


if __name__ == "__main__":
    dataset_name, source_directory, output_directory = sys.argv[1:]
    read_splits = {"kaggle": read_kaggle_splits, "otonom": read_otonom_splits}[dataset_name]
    write_dataset(*read_splits(source_directory), Path(output_directory))

"""Reads public sets of street photos from outside Germany. `outside_signs.yaml` has the classes that they lack."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import yaml
from numpy.typing import NDArray

from pipeline.tasks.scenes.data.annotations import ImageAnnotation, Scene, load_scene
from pipeline.tasks.scenes.data.dataset import read_scenes
from roadcraft.boxes import Detections
from roadcraft.concurrency import map_parallel

IGNORED_NAME = "Ignored"

_CLASSES_PATH = Path(__file__).with_name("outside_signs.yaml")
_POLISH_ID_LENGTH = 8
# Half-open ranges of image numbers. Each holds entire approaches to a sign, so that no near duplicates are separated,
# and together they have about half of the stop signs and of each speed limit.
_KAGGLE_TEST_RANGES = (
    (12, 24), (60, 81), (100, 145), (253, 379), (402, 417), (429, 467), (481, 522), (565, 608), (638, 652), (687, 702),
    (727, 742), (755, 768), (796, 827), (863, 871),
)  # fmt: skip


class LabeledPhoto(NamedTuple):
    """A scene, and the class name of each of its boxes."""

    scene: Scene
    class_names: NDArray[np.str_]


def get_kaggle_number(scene: Scene) -> int:
    """Returns the NUMBER of roadNUMBER.png."""
    return int(Path(scene.path).stem.removeprefix("road"))


def is_in_ranges(number: int, ranges: Sequence[tuple[int, int]]) -> bool:
    return any(start <= number < stop for start, stop in ranges)


def read_kaggle_photos(directory: str, split: Literal["validation", "test"]) -> list[LabeledPhoto]:
    """Reads one half of Kaggle's "Road Sign Detection", whose `directory` has `images` and `annotations`."""
    dataset = read_scenes([directory], ["train"])
    scenes_by_id = {
        str(get_kaggle_number(scene)): scene
        for scene in dataset.scenes
        if is_in_ranges(get_kaggle_number(scene), _KAGGLE_TEST_RANGES) == (split == "test")
    }
    return _rename_classes("kaggle", scenes_by_id, dataset.class_names)


def read_polish_photos(directory: str) -> list[LabeledPhoto]:
    """Reads the Polish set's `train` and `val`, without the augmented copies to which its own config points."""
    class_names = yaml.safe_load(Path(directory, "yolov8_config.yaml").read_bytes())["names"]
    scenes = map_parallel(_read_yolo_scene, sorted(Path(directory).glob("*/images/*")), chunk_size=1)
    return _rename_classes("polish", {scene.name[:_POLISH_ID_LENGTH]: scene for scene in scenes}, class_names)


def read_stop_sign_photos(directory: str) -> list[LabeledPhoto]:
    """Reads the `valid` split of Roboflow's "stop-sign-zn1kw", without the images that it takes from GTSRB."""
    paths = [path for path in sorted(Path(directory).glob("valid/images/*")) if not path.name.startswith("00014_")]
    scenes = map_parallel(_read_yolo_scene, paths, chunk_size=1)
    return [LabeledPhoto(scene, np.full(scene.labels.box_count, "Stop")) for scene in scenes]


def _read_yolo_scene(path: Path) -> Scene:
    rows = np.array((path.parents[1] / "labels" / f"{path.stem}.txt").read_text().split(), float).reshape(-1, 5)
    class_ids, centers, sizes = np.split(rows, [1, 3], axis=1)
    labels = Detections.from_rows(np.hstack([centers - sizes / 2, centers + sizes / 2, class_ids]))
    return load_scene(ImageAnnotation(path.name, str(path), "test", labels, is_normalized=True))


def _rename_classes(dataset_name: str, scenes_by_id: dict[str, Scene], names: Sequence[str]) -> list[LabeledPhoto]:
    table = yaml.safe_load(_CLASSES_PATH.read_bytes())[dataset_name]
    names_by_box = {box_id: name for name, box_ids in table["boxes"].items() for box_id in box_ids.split()}
    photos = []
    for image_id, scene in scenes_by_id.items():
        class_names = [
            names_by_box.get(f"{image_id}/{index}" if index else image_id) or table["classes"][names[class_id]]
            for index, class_id in enumerate(scene.labels.class_ids)
        ]
        photos.append(LabeledPhoto(scene, np.array(class_names, str)))
    return photos

"""Measures the stop sign part in Donkeycar's own drive loop, on frames of 160x120. No physical car is driven.

python -m benchmarks.model_car.stop_signs --donkeycar=VENV --photos=DIRECTORY TUB_OR_VIDEO...

--photos is models/object_detection/data/images of the GitHub repository dctian/DeepPiCar, which has photos of model
signs with Pascal VOC boxes. An approach zooms in on one labeled object as a car at constant speed would see it, until
it spans 15% of the frame, with random shake, exposure, blur, noise and JPEG artifacts. Other stop signs in the photo
are erased. The part's defaults were chosen on the photos with an even index. The tubs and videos have no stop sign.
"""

import json
import re
import subprocess
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import cv2
import numpy as np
from numpy.typing import NDArray

from benchmarks.measure import SHIPPED_EXPORTS, measure_command
from benchmarks.peers.donkeycar import build_script_command
from roadcraft.boxes import compute_centers, compute_sizes
from roadcraft.cli import run_command
from roadcraft.filesystem import create_temp_directory
from roadcraft.flags import option, positional
from roadcraft.video import VideoReader

_FRAME_SIZE = np.array([160, 120])
_LOOP_HZ = 20
_STOP_LABEL = "Stop Sign"
_OTHER_LABELS = ("Speed Limit 25", "Speed Limit 40", "Red Traffic Light")
# The object's size in pixels at each frame of an approach of 1.5 s. Its distance falls linearly.
_APPROACH_SIZES = 1 / np.linspace(1 / 6, 1 / 24, 30)
# A smaller object has fewer pixels in its photo than at the end of its approach, so it is blurred by the enlargement.
_MIN_SHARP_SIZE = _APPROACH_SIZES[-1]


@dataclass(frozen=True)
class StopSignConfig:
    """The flags of `python -m benchmarks.model_car.stop_signs`."""

    model: str = option(str(SHIPPED_EXPORTS / "scenes"), "The scene model.")
    donkeycar: str = option("", "A virtual environment with Donkeycar 5.")
    photos: str = option("", "DeepPiCar's labeled photos.")
    paths: tuple[str, ...] = positional()


def _read_objects(label_path: Path) -> list[tuple[str, NDArray[Any]]]:
    edges = ("xmin", "ymin", "xmax", "ymax")
    return [
        (element.findtext("name"), np.array([int(element.findtext(f"bndbox/{edge}")) for edge in edges]))
        for element in ElementTree.parse(label_path).iter("object")
    ]


def _render_approach(photo: NDArray[Any], box: NDArray[Any], rng: np.random.Generator) -> Iterator[NDArray[Any]]:
    """Yields the BGR frames of an approach to `box`, which keeps its position in the frame."""
    photo_size = np.array(photo.shape[1::-1])
    center = compute_centers(box)
    exposure = rng.uniform(0.6, 1.1)
    for size in _APPROACH_SIZES:
        # The frame is rendered at twice its size, and then averaged as a sensor would.
        scale = 2 * size / compute_sizes(box).max()
        position = np.clip(center / photo_size * _FRAME_SIZE, size, _FRAME_SIZE - size) + rng.normal(0, 1, 2)
        matrix = cv2.getRotationMatrix2D(center.tolist(), rng.normal(0, 2), scale)
        matrix[:, 2] += 2 * position - center
        frame = cv2.warpAffine(photo, matrix, (2 * _FRAME_SIZE).tolist(), borderMode=cv2.BORDER_REPLICATE)
        frame = cv2.blur(frame, (int(rng.integers(1, 5)), 1))
        frame = cv2.resize(frame, _FRAME_SIZE.tolist(), interpolation=cv2.INTER_AREA)
        noise = 3 * rng.standard_normal(frame.shape, np.float32)
        yield np.clip(frame * np.float32(exposure) + noise, 0, 255).astype(np.uint8)


def _write_frames(frames: Iterator[NDArray[Any]]) -> list[str]:
    directory = create_temp_directory()
    paths = []
    for index, frame in enumerate(frames):
        paths.append(str(directory / f"{index}.jpg"))
        cv2.imwrite(paths[-1], frame, [cv2.IMWRITE_JPEG_QUALITY, 90])
    return paths


def write_approaches(photo_directory: Path) -> dict[str, list[list[str]]]:
    """Returns the frame paths of each approach, by the name of its group."""
    groups = defaultdict(list)
    photo_paths = sorted(path for path in photo_directory.rglob("*") if path.suffix in (".jpg", ".png"))
    for photo_index, photo_path in enumerate(photo_paths):
        photo = cv2.imread(str(photo_path))
        objects = _read_objects(photo_path.with_suffix(".xml"))
        rng = np.random.default_rng(photo_index)
        for label, box in objects:
            if label not in (_STOP_LABEL, *_OTHER_LABELS):
                continue
            erased_photo = photo.copy()
            for other_label, other_box in objects:
                if other_label == _STOP_LABEL and other_box is not box:
                    left, top, right, bottom = other_box
                    erased_photo[top:bottom, left:right] = photo.mean(axis=(0, 1))
            is_sharp = compute_sizes(box).max() >= _MIN_SHARP_SIZE
            kind = "other objects" if label != _STOP_LABEL else "stop signs" if is_sharp else "enlarged stop signs"
            split = "test" if photo_index % 2 else "validation"
            groups[f"{kind}, {split}"].append(_write_frames(_render_approach(erased_photo, box, rng)))
    return dict(sorted(groups.items()))


def list_frames(path: Path) -> list[str]:
    """Returns the frames of a tub, those of deleted records included, or of a video at the drive loop's rate."""
    if path.is_dir():
        directory = path / "images" if (path / "images").is_dir() else path
        files = [file for file in directory.glob("[0-9]*.jpg") if file.stat().st_size]
        return [str(file) for file in sorted(files, key=lambda file: int(re.match(r"\d+", file.name)[0]))]
    reader = VideoReader(path)
    step = max(1, round(reader.fps / _LOOP_HZ))
    return _write_frames(frame.pixels for index, frame in enumerate(reader.read_frames()) if index % step == 0)


def main(config: StopSignConfig) -> None:
    model_path = create_temp_directory() / "signs.tflite"
    measure_command("pipeline.export", f"--model={config.model}", "--format=donkeycar", f"--output={model_path}")
    approaches = write_approaches(Path(config.photos)) if config.photos else {}
    recordings = {path: list_frames(Path(path)) for path in config.paths}
    sequences = [*(paths for group in approaches.values() for paths in group), *recordings.values()]
    command = build_script_command(config.donkeycar, "donkeycar_signs.py", model_path)
    output = subprocess.run(command, input=json.dumps(sequences), text=True, check=True, stdout=subprocess.PIPE).stdout
    result = json.loads(output.splitlines()[-1])

    stops = iter(result["stops"])
    for name, group in approaches.items():
        stop_counts = np.array([len(next(stops)) for _ in group])
        print(f"{name}: {sum(stop_counts > 0)} of {len(group)} approaches stop, {sum(stop_counts > 1)} more than once")
    for name, paths in recordings.items():
        stop_paths = [Path(paths[index]).name for index in next(stops)]
        print(f"{name}: {len(stop_paths)} stops in {len(paths) / _LOOP_HZ / 60:.1f} minutes", *stop_paths)
    part_ms = 1000 * result["seconds"]["part"]
    pilot_ms = 1000 * result["seconds"]["pilot"]
    print(f"CPU time per frame: {part_ms:.2f} ms, {part_ms / pilot_ms:.1f} times the linear pilot's {pilot_ms:.2f} ms")


if __name__ == "__main__":
    run_command(main, StopSignConfig())

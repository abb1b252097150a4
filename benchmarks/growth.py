"""Measures the time and the memory of readers and of scene training, on generated data at two sizes."""

from collections.abc import Callable, Iterator
from pathlib import Path

import cv2
import numpy as np

from benchmarks.measure import GROWTH_FACTOR, BenchmarkConfig, CommandMeasurement, measure_command, measure_training
from pipeline.synthetic.signs import generate_backgrounds
from roadcraft.filesystem import create_temp_directory
from roadcraft.images import BgrImage, encode_jpeg
from roadcraft.video import open_video_writer

_TYPICAL_ROW_COUNT = 5000
_TYPICAL_SCENE_COUNT = 1000
_FRAME_SIZE = (120, 160)
_SCENE_SIZE = (300, 400)
_FPS = 20
_SIGN_RADIUS = 15
_SIGN_COLORS = {"red": (40, 40, 200), "blue": (180, 80, 25)}


def _generate_images(count: int, size: tuple[int, int]) -> Iterator[BgrImage]:
    """Yields images that each blend two backgrounds, so that they are no duplicates of each other."""
    backgrounds = generate_backgrounds(size, 512)
    for first, second in np.random.default_rng(0).integers(len(backgrounds), size=(count, 2)):
        yield cv2.addWeighted(backgrounds[first], 0.5, backgrounds[second, ::-1], 0.5, 0)


def _write_named_frames(directory: Path, row_count: int) -> None:
    """Writes DeepPiCar's layout, with the servo's angle at the end of each file name."""
    for index, frame in enumerate(_generate_images(row_count, _FRAME_SIZE)):
        angle = round(90 + 30 * np.sin(index / 30))
        (directory / f"video01_{index:06}_{angle:03}.jpg").write_bytes(encode_jpeg(frame))


def _write_video_with_table(directory: Path, row_count: int) -> None:
    with open_video_writer(directory / "drive.mp4", _FRAME_SIZE[::-1], _FPS) as write_frame:
        for frame in _generate_images(row_count, _FRAME_SIZE):
            write_frame(frame)
    rows = (f"{index},{np.sin(index / 30):.3f}\n" for index in range(row_count))
    (directory / "drive.csv").write_text("frame,steering\n" + "".join(rows))


def _write_voc_scenes(directory: Path, scene_count: int) -> None:
    """Writes scenes that each have one colored disc, with a Pascal VOC file beside each."""
    rng = np.random.default_rng(0)
    for index, scene in enumerate(_generate_images(scene_count, _SCENE_SIZE)):
        y, x = rng.integers(_SIGN_RADIUS, np.subtract(_SCENE_SIZE, _SIGN_RADIUS)).tolist()
        name = rng.choice(list(_SIGN_COLORS))
        cv2.circle(scene, (x, y), _SIGN_RADIUS, _SIGN_COLORS[name], cv2.FILLED)
        (directory / f"{index:06}.jpg").write_bytes(encode_jpeg(scene))
        edges = {"xmin": x - _SIGN_RADIUS, "ymin": y - _SIGN_RADIUS, "xmax": x + _SIGN_RADIUS, "ymax": y + _SIGN_RADIUS}
        box = "".join(f"<{edge}>{value}</{edge}>" for edge, value in edges.items())
        (directory / f"{index:06}.xml").write_text(
            f"<annotation><object><name>{name}</name><bndbox>{box}</bndbox></object></annotation>"
        )


def _format_cost(measurement: CommandMeasurement) -> str:
    return f"{measurement.seconds:.1f} s, {measurement.peak_memory_gb:.2f} GB"


def _generate_datasets(write_dataset: Callable[[Path, int], None], typical_count: int) -> Iterator[tuple[int, Path]]:
    for count in (typical_count, GROWTH_FACTOR * typical_count):
        directory = create_temp_directory()
        write_dataset(directory, count)
        yield count, directory


def benchmark_reader_growth(config: BenchmarkConfig) -> Iterator[str]:
    """Times `describe` on each format, with the count that it reports. Generated frames cannot be calibrated."""
    cases = (
        ("steering in file names", _write_named_frames, _TYPICAL_ROW_COUNT, "rows"),
        ("a video with a table", _write_video_with_table, _TYPICAL_ROW_COUNT, "rows"),
        ("Pascal VOC", _write_voc_scenes, _TYPICAL_SCENE_COUNT, "images"),
    )
    for name, write_dataset, typical_count, key in cases:
        for count, directory in _generate_datasets(write_dataset, typical_count):
            flags = (f"--data={directory}", "--nomeasure_rig", "--noreport", "--json")
            measurement = measure_command("pipeline.describe", *flags)
            read_count = measurement.parse_json()[key]
            yield f"{name}, {read_count:,} of {count:,} {key}: {_format_cost(measurement)}"


def benchmark_scene_training_growth(config: BenchmarkConfig) -> Iterator[str]:
    """Times one epoch of the default scene recipe. Further epochs cost the same at any size, as --tiles is fixed."""
    for count, directory in _generate_datasets(_write_voc_scenes, _TYPICAL_SCENE_COUNT):
        measurement, _ = measure_training("--task=scenes", f"--data={directory}", "--epochs=1")
        yield f"{count:,} scenes: {_format_cost(measurement)}"

"""Builders of small directory trees of images and tables. Two images are identical only if their seeds are equal."""

import functools
import json
import shutil

import numpy as np
from PIL import Image

from pipeline.tasks.signs.data.dataset import read_signs
from pipeline.tasks.steering.data.reader import read_recordings
from roadcraft.recording_writer import CAMERAS
from tests.support import encode_image

RECORDS_PER_CATALOG = 12


@functools.cache
def make_image(seed, size=(32, 16), image_format="JPEG"):
    """Returns an encoded image of random noise. `size` is its width and height."""
    width, height = size
    pixels = np.random.default_rng(seed).integers(0, 255, (height, width, 3), np.uint8)
    return encode_image(Image.fromarray(pixels), image_format)


def write(root, contents):
    """Writes `contents`, which maps relative paths to text, bytes or an image seed, under `root`. Returns `root`."""
    for name, content in contents.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, int):
            content = make_image(content, image_format="JPEG" if name.endswith(".jpg") else "PNG")
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def write_zip(directory):
    """Replaces `directory` with a zip archive of it, and returns the archive's path."""
    archive = shutil.make_archive(directory, "zip", directory)
    shutil.rmtree(directory)
    return archive


def make_frame_name(timestep, camera="center"):
    """Returns the simulator's file name for a frame, at ten timesteps per second."""
    return f"{camera}_2024_05_06_07_{timestep // 600:02}_{timestep // 10 % 60:02}_{timestep % 10}00.jpg"


def compute_steering(timestep):
    """Returns the steering that the generated recordings have at `timestep`."""
    return (timestep % 9 - 4) / 8


def write_drive(directory, timesteps, cameras=CAMERAS, log_name="driving_log.csv"):
    """Writes a simulator recording whose log lists all three cameras. Only the images of `cameras` are saved."""
    contents = {log_name: ""}
    for timestep in timesteps:
        for index, camera in enumerate(cameras):
            contents[f"IMG/{make_frame_name(timestep, camera)}"] = 3 * timestep + index
        paths = ",".join(f"C:\\drive\\IMG\\{make_frame_name(timestep, camera)}" for camera in CAMERAS)
        contents[log_name] += f"{paths},{compute_steering(timestep)},1,0,20.5\n"
    return write(directory, contents)


def make_tub_record(index, **overrides):
    """Returns the fields of a human-driven tub record."""
    return {
        "cam/image_array": f"{index}_cam.jpg",
        "user/angle": compute_steering(index),
        "user/throttle": 0.5,
        "user/mode": "user",
        **overrides,
    }


def write_tub(directory, records, deleted=()):
    """Writes a version 2 tub, in which the indices in `deleted` are deleted. A string record is written verbatim."""
    lines = []
    images = {}
    for index, record in enumerate(records):
        if isinstance(record, str):
            lines.append(record)
            continue
        lines.append(json.dumps({"_index": index, "_timestamp_ms": 10**12 + 50 * index} | record))
        image_name = record["cam/image_array"]
        images[f"images/{image_name}"] = make_image(int(image_name.partition("_")[0]), (32, 24))
    catalogs = {
        f"catalog_{index}.catalog": "\n".join(lines[start : start + RECORDS_PER_CATALOG]) + "\n"
        for index, start in enumerate(range(0, len(lines), RECORDS_PER_CATALOG))
    }
    manifest = [["cam/image_array"], ["image_array"], {}, {}, {"paths": [*catalogs], "deleted_indexes": [*deleted]}]
    manifest_text = "".join(json.dumps(line) + "\n" for line in manifest)
    return write(directory, catalogs | images | {"manifest.json": manifest_text})


def classes(*directories, count=2, start=0):
    """Returns contents for `write` with `count` distinct images in each of `directories`, seeded from `start`."""
    return {
        f"{directory}/{image_index}.png": start + count * directory_index + image_index
        for directory_index, directory in enumerate(directories)
        for image_index in range(count)
    }


def read_test_recording(*paths):
    return read_recordings([*map(str, paths)])


def read_test_signs(*paths, splits=("train",), known=()):
    return read_signs([*map(str, paths)], splits, known)


def count_classes(signs):
    """Returns the image count of each non-empty class, by class name."""
    return {name: count for name, count in zip(signs.class_names, signs.counts().tolist(), strict=True) if count}


def format_warnings(dataset):
    """Joins all diagnostics of `dataset` into one string."""
    return " ".join(map(str, dataset.diagnostics))

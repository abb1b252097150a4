"""In randomly generated directory trees, every image and table is either used or named in a diagnostic."""

import itertools
import random
from pathlib import Path

import pytest

from pipeline.tasks.steering.data.discovery import is_recording
from roadcraft.errors import UserError
from tests.pipeline.data.trees import (
    compute_steering,
    make_tub_record,
    read_test_recording,
    read_test_signs,
    write,
    write_drive,
    write_tub,
)

# No two names differ only in case, since on Windows and macOS they would be one directory.
DIRECTORY_NAMES = "train test valid Training images data Meta bus stop day 0 1 14 IMG old".split()  # noqa: SIM905
DIRECTORY_NAMES += ["train crossing", "test track", "seg_train", "seg_test", "a.b", "Zoë", "标志"]
UNRELATED_FILES = {
    "notes.csv": "who,when\nme,now\n",
    "more.rar": "Rar!",
    "model.p": b"\x80\x04N.",
    "scores.tsv": "1\t2\n",
}


def sample_directory(rng, min_depth=0):
    return Path(*rng.choices(DIRECTORY_NAMES, k=rng.randint(min_depth, 3)))


def sample_unrelated_files(rng, min_depth=0):
    return {
        str(sample_directory(rng, min_depth) / name): content
        for name, content in UNRELATED_FILES.items()
        if rng.random() < 0.3
    }


def find_unaccounted_files(root, used_paths, dataset):
    reported_paths = {Path(name) for diagnostic in dataset.diagnostics for name in diagnostic.files}
    files = {path for path in root.rglob("*") if path.is_file() and path.suffix != ".json"}
    return files - {root / path for path in (*used_paths, *reported_paths, *dataset.invalid_images.causes)}


@pytest.mark.parametrize("seed", range(150))
def test_sign_reader_accounts_for_every_file(tmp_path, seed):
    rng = random.Random(seed)
    image_seeds = itertools.count()
    directories = [sample_directory(rng) for _ in range(rng.randint(2, 7))]
    images = {
        str(directory / f"{index}.png"): next(image_seeds)
        for directory in directories
        for index in range(rng.randint(1, 3))
    }
    labels = {path: rng.choice(["cat", "dog"]) for path in images if rng.random() < 0.7} if seed % 3 == 0 else {}
    tables = {}
    if labels:
        tables["labels.csv"] = "path,label\n" + "".join(f"{path},{label}\n" for path, label in labels.items())
    missing_paths = {path for path in labels if rng.random() < 0.2}
    existing_images = {path: image_seed for path, image_seed in images.items() if path not in missing_paths}
    write(tmp_path, existing_images | tables | sample_unrelated_files(rng))

    assert not is_recording(str(tmp_path)) or not tables
    try:
        signs = read_test_signs(tmp_path, splits=["train", "test", "valid"])
    except UserError as error:
        assert "Not used" in str(error)  # noqa: PT017
        return
    assert find_unaccounted_files(tmp_path, [*signs.names, *tables], signs) == set()
    assert len(set(signs.names)) == len(signs)
    for name, label in zip(signs.names, signs.labels, strict=True):
        assert signs.class_names[label] in ([labels[name]] if name in labels else Path(name).parts[:-1])


@pytest.mark.parametrize("seed", range(60))
def test_recording_reader_accounts_for_every_file(tmp_path, seed):
    rng = random.Random(seed)
    expected_steering = {}
    logs = []
    for index in range(rng.randint(1, 4)):
        directory = tmp_path / sample_directory(rng) / f"drive{index}" if index or seed % 2 else tmp_path
        if rng.random() < 0.3:
            timesteps = range(1000 * (index + 1), 1000 * (index + 1) + 5)
            logs += write_tub(directory, [*map(make_tub_record, timesteps)]).glob("*.catalog")
        else:
            # The ranges overlap, as joined and copied recordings do.
            start = rng.randrange(12)
            timesteps = range(start, start + 6)
            log_name = rng.choice(["driving_log.csv", "lap.txt"])
            logs.append(write_drive(directory, timesteps, log_name=log_name) / log_name)
        expected_steering |= {timestep: compute_steering(timestep) for timestep in timesteps}
    unrelated_images = {
        str(sample_directory(rng) / f"stray{index}.png"): 9000 + index for index in range(rng.randint(0, 3))
    }
    write(tmp_path, unrelated_images | sample_unrelated_files(rng, min_depth=1))

    recording = read_test_recording(tmp_path)
    assert is_recording(str(tmp_path))
    assert sorted(recording.steering) == sorted(expected_steering.values())
    assert find_unaccounted_files(tmp_path, [*filter(None, recording.images.flat), *logs], recording) == set()

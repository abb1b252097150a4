"""Prepares the tubs that both Roadcraft and Donkeycar train on."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pipeline.tasks.steering.data.reader import read_recordings

_BLOCK_COUNT = 4
_TEST_FRACTION = 0.2
_GAP_ROW_COUNT = 20  # Rows on each side of a test segment that are in neither split.


def split_tub(tub_directory: Path, output_directory: Path) -> tuple[Path, Path]:
    """Returns a training and a test copy of a version 2 tub, each with the other's records marked as deleted.

    The test split is the middle fifth of each of four equal blocks. Existing copies in `output_directory` are reused.
    """
    train_directory = output_directory / "train"
    test_directory = output_directory / "test"
    if not test_directory.exists():
        record_indices = read_recordings([str(tub_directory)]).line_number
        row_count = len(record_indices)
        # Both are fractions of a block's length.
        distance_from_middle = np.abs(np.arange(row_count) * _BLOCK_COUNT / row_count % 1 - 0.5)
        gap = _GAP_ROW_COUNT * _BLOCK_COUNT / row_count
        _copy_tub(tub_directory, train_directory, record_indices[distance_from_middle < _TEST_FRACTION / 2 + gap])
        _copy_tub(tub_directory, test_directory, record_indices[distance_from_middle >= _TEST_FRACTION / 2])
    return train_directory, test_directory


def _copy_tub(source: Path, destination: Path, deleted_indices: NDArray[np.int64]) -> None:
    shutil.copytree(source, destination, ignore=shutil.ignore_patterns("images"), dirs_exist_ok=True)
    shutil.copytree(source / "images", destination / "images", copy_function=os.link, dirs_exist_ok=True)
    manifest_path = destination / "manifest.json"
    *header_lines, catalog_line = manifest_path.read_text().splitlines()
    catalog_metadata = json.loads(catalog_line)
    catalog_metadata["deleted_indexes"] = sorted({*catalog_metadata["deleted_indexes"], *deleted_indices.tolist()})
    manifest_path.write_text("\n".join([*header_lines, json.dumps(catalog_metadata), ""]))

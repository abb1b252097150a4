"""Distinguishes the images and videos that Roadcraft wrote from a user's own, by a stamp at the end of the file.

The stamp is an MP4 `free` box, which JPEG and PNG decoders ignore too. An editor drops it when it saves the file.
"""

import os
import zlib
from collections.abc import Iterable
from pathlib import Path

from roadcraft.errors import UserError
from roadcraft.filesystem import validate_output_path

_SIGNATURE = b"freeRoadcraft"
_CHECKSUM_BYTES = 4
_STAMP_BYTES = 4 + len(_SIGNATURE) + _CHECKSUM_BYTES
_STAMP_PREFIX = _STAMP_BYTES.to_bytes(4) + _SIGNATURE
_BLOCK_BYTES = 2**20
# The CRC-32 of any data that is followed by its own CRC-32, in little-endian order.
_CRC_RESIDUE = 0x2144DF1C


def append_stamp(path: Path, source_paths: Iterable[Path] = ()) -> None:
    """Appends a stamp to `path`, with a checksum of its content and that of the files that it was generated from."""
    checksum = zlib.crc32(_STAMP_PREFIX, _compute_checksum([*source_paths, path]))
    with path.open("ab") as file:
        file.write(_STAMP_PREFIX + checksum.to_bytes(_CHECKSUM_BYTES, "little"))


def has_stamp(path: Path) -> bool:
    """Returns whether `path` is a readable file that ends with a stamp."""
    try:
        with path.open("rb") as file:
            file.seek(-_STAMP_BYTES, os.SEEK_END)
            return file.read().startswith(_STAMP_PREFIX)
    except OSError:
        return False


def is_generated_from(path: Path, source_paths: Iterable[Path]) -> bool:
    """Returns whether `path` was stamped with `source_paths`, and neither it nor they have changed since."""
    return has_stamp(path) and _compute_checksum([*source_paths, path]) == _CRC_RESIDUE


def validate_not_original(path: Path, input_paths: Iterable[Path]) -> None:
    """Raises UserError if the output `path` is an input, or an unstamped file beside or under one of `input_paths`.

    Such a file is probably an original: a shell expands `--output photos/*.jpg` to an output and an input.
    """
    input_paths = list(input_paths)
    validate_output_path(path, input_paths)
    if not path.exists() or has_stamp(path):
        return
    parents = path.resolve().parents
    for input_path in map(Path.resolve, input_paths):
        if input_path in parents or (input_path.is_file() and input_path.parent == parents[0]):
            raise UserError(f"--output would overwrite {path}, which may be an original; give another name")


def _compute_checksum(paths: Iterable[Path]) -> int:
    checksum = 0
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(_BLOCK_BYTES):
                checksum = zlib.crc32(block, checksum)
    return checksum

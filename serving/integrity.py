"""Detects corruption in an export's files without importing TensorFlow, which takes seconds."""

import hashlib
import io
import itertools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

# These paths are relative to an export.
GRAPH_FILENAME = "saved_model.pb"
WARMUP_FILENAME = "assets.extra/tf_serving_warmup_requests"
_INDEX_FILENAME = "variables/variables.index"
_WEIGHTS_FILENAME = "variables/variables.data-00000-of-00001"

# Protobuf field numbers: SavedModel.meta_graphs, BundleEntryProto.offset and BundleEntryProto.size.
_META_GRAPHS_FIELD = 2
_OFFSET_FIELD = 4
_SIZE_FIELD = 5
# The index file is a LevelDB table.
_TABLE_FOOTER_BYTES = 48
_TABLE_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
# A TFRecord has a 64-bit length and two 32-bit checksums around its content.
_RECORD_LENGTH_BYTES = 8
_RECORD_OVERHEAD_BYTES = 16


def compute_checksums(export: Path) -> dict[str, str]:
    """Returns the SHA-256 of the graph, index and weights files that exist in `export`, by relative path."""
    return {
        filename: hashlib.sha256((export / filename).read_bytes()).hexdigest()
        for filename in (GRAPH_FILENAME, _INDEX_FILENAME, _WEIGHTS_FILENAME)
        if (export / filename).is_file()
    }


def find_corruption(export: Path, expected_checksums: Mapping[str, str]) -> str | None:
    """Describes the first corrupt file in `export`, as in "saved_model.pb is missing", or returns None.

    Each file's structure is checked, and its SHA-256 too if `expected_checksums` has it.
    """

    def is_valid_weights(weights: bytes) -> bool:
        return len(weights) >= _compute_weights_size((export / _INDEX_FILENAME).read_bytes())

    validators: dict[str, Callable[[bytes], bool]] = {
        GRAPH_FILENAME: _is_valid_graph,
        _INDEX_FILENAME: _is_valid_index,
        _WEIGHTS_FILENAME: is_valid_weights,
    }
    if (export / WARMUP_FILENAME).exists():
        validators[WARMUP_FILENAME] = _is_valid_tfrecord_file

    for filename, is_valid in validators.items():
        try:
            content = (export / filename).read_bytes()
            has_valid_structure = is_valid(content)
        except FileNotFoundError:
            return f"{filename} is missing"
        except OSError as error:
            return f"{filename} cannot be read ({error.strerror})"
        except (DecodeError, IndexError, OverflowError, TypeError):
            has_valid_structure = False
        if not has_valid_structure:
            return f"{filename} is truncated or overwritten"
        if filename in expected_checksums and hashlib.sha256(content).hexdigest() != expected_checksums[filename]:
            return f"{filename} has changed since it was exported"
    return None


def _is_valid_graph(graph: bytes) -> bool:
    return _META_GRAPHS_FIELD in _parse_protobuf_fields(graph)


def _is_valid_index(index: bytes) -> bool:
    return index.endswith(_TABLE_MAGIC) and _compute_weights_size(index) >= 0


def _is_valid_tfrecord_file(content: bytes) -> bool:
    offset = 0
    while offset < len(content):
        offset += int.from_bytes(content[offset : offset + _RECORD_LENGTH_BYTES], "little") + _RECORD_OVERHEAD_BYTES
    return offset == len(content)


def _compute_weights_size(index: bytes) -> int:
    """Returns the size in bytes that the weights file must have to hold every tensor in `index`."""
    footer = io.BytesIO(index[-_TABLE_FOOTER_BYTES:])
    _read_varints(footer, 2)  # Skips the handle of the metaindex block, which TensorFlow leaves empty.
    size = 0
    for data_block_handle in _read_block_values(index, footer):
        for entry in _read_block_values(index, io.BytesIO(data_block_handle)):
            fields = _parse_protobuf_fields(entry)
            size = max(size, fields.get(_OFFSET_FIELD, 0) + fields.get(_SIZE_FIELD, 0))
    return size


def _read_block_values(table: bytes, handle: io.BytesIO) -> Iterator[bytes]:
    """Yields the values in the block of the LevelDB `table` whose offset and size are next in `handle`."""
    offset, size = _read_varints(handle, 2)
    content = table[offset : offset + size]
    # A block ends with the 32-bit offsets of its restart points, and then their 32-bit count.
    restart_count = int.from_bytes(content[-4:], "little")
    entries_end = size - 4 * (restart_count + 1)
    block = io.BytesIO(content)
    while block.tell() < entries_end:
        _, key_length, value_length = _read_varints(block, 3)
        block.seek(key_length, io.SEEK_CUR)
        yield block.read(value_length)


def _read_varints(stream: io.BytesIO, count: int) -> list[int]:
    values = []
    for _ in range(count):
        value = 0
        for shift in itertools.count(0, 7):
            byte = stream.read(1)[0]
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                break
        values.append(value)
    return values


def _parse_protobuf_fields(message: bytes) -> dict[int, int]:
    """Returns the values in a serialized message of any type, by field number."""
    return {field.field_number: field.data for field in UnknownFieldSet(Empty.FromString(message))}

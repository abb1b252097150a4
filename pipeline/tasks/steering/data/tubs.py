"""Parses Donkeycar tubs. Version 2 has a manifest and catalogs; version 1 has one JSON file per record."""

import json
import math
import re
import statistics
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from pipeline.data import tables
from pipeline.data.diagnostics import Diagnostic, format_truncated_list, pluralize
from pipeline.data.tables import TableError
from pipeline.tasks.steering.data.log import (
    DrivingLog,
    LogRow,
    RowError,
    report_corrupt_rows,
    validate_value,
)
from pipeline.tasks.steering.data.recording import MAX_FRAME_INTERVAL_SECONDS
from pipeline.tasks.steering.data.steering_scale import DEFAULT_SCALE, SteeringScale, normalize_steering

MANIFEST_FILENAME = "manifest.json"
RECORD_FILENAME = re.compile(r"record_(\d+)\.json|catalog_(\d+)\.catalog")
# Donkeycar's control loop runs at 20 Hz by default.
_DEFAULT_FRAME_SECONDS = 0.05
_MIN_FRAME_SECONDS = 0.01
_IMAGE_KEY = "cam/image_array"
_STEERING_KEY = "user/angle"
_ALTERNATIVE_STEERING_KEY = "user/steering"
_THROTTLE_KEY = "user/throttle"
# Larger integers are not exact as float64.
_MAX_RECORD_INDEX = 2**53


class _RawRecord(NamedTuple):
    location: str  # The file and line, for messages.
    filename_index: int | None  # None in version 2, where the index is a field of the record.
    content: bytes


def is_tub(directory: Path) -> bool:
    """Returns whether `directory` has a tub's records."""
    return any(RECORD_FILENAME.fullmatch(path.name) for path in directory.iterdir())


def read_tub(directory: Path, log_name: str, scale: SteeringScale = DEFAULT_SCALE) -> DrivingLog:
    """Parses a tub, skipping the records that are deleted, corrupt or steered by the autopilot.

    Args:
        directory: The tub's directory.
        log_name: The tub's name in diagnostics.
        scale: The unit and center of the logged steering.

    Raises:
        TableError: If the list of deleted records is unreadable, or the tub has too many records or corrupt records.
    """
    indexed_files = sorted(
        (int(match[1] or match[2]), path)
        for path in directory.iterdir()
        if (match := RECORD_FILENAME.fullmatch(path.name))
    )
    catalogs = [path for _, path in indexed_files if path.suffix == ".catalog"]
    errors: dict[str, str] = {}
    if catalogs:
        catalog_names, deleted_indices = _read_manifest(directory)
        missing_names = set(catalog_names) - {path.name for path in catalogs}
        errors.update(dict.fromkeys(sorted(missing_names), "the whole catalog is missing"))
        catalogs = [path for path in catalogs if path.name in catalog_names]
        raw_records = (raw_record for path in catalogs for raw_record in _read_catalog(path))
    else:
        deleted_indices = _read_exclusions(directory)
        raw_records = (_RawRecord(path.name, index, _read_file(path)) for index, path in indexed_files)

    rows = []
    deleted_records = []
    autopilot_records = []
    for record_count, raw_record in enumerate(raw_records):
        if record_count >= tables.MAX_LINES:
            raise TableError(f"it is over the limit of {tables.MAX_LINES:,} records for a tub; split it")
        try:
            index, record = _parse_record(raw_record)
            image = str(record.get(_IMAGE_KEY) or "")
            if index in deleted_indices:
                deleted_records.append((index, image))
            # In local_angle mode, the human controls only the throttle.
            elif str(record.get("user/mode") or "user").strip().lower() != "user":
                autopilot_records.append((index, image))
            else:
                rows.append(_build_row(index, image, record))
        except RowError as error:
            errors[raw_record.location] = str(error)

    rows, steering_errors, steering_diagnostics = normalize_steering(
        sorted(rows), scale, log_name, row_noun="record", is_zero_centered=True
    )
    errors.update({f"record {index}": message for index, message in steering_errors.items()})
    rows, timestamp_diagnostics = _repair_timestamps(rows, log_name)
    diagnostics = [
        *report_corrupt_rows(log_name, errors, len(rows) + len(deleted_records) + len(autopilot_records)),
        *steering_diagnostics,
        *_report_skipped_records(log_name, deleted_records, "marked as deleted"),
        *_report_skipped_records(log_name, autopilot_records, "steered by the autopilot"),
        *timestamp_diagnostics,
    ]
    # A car without a real-time clock starts each session at an arbitrary time, so the index gives the order.
    return DrivingLog(
        rows,
        diagnostics,
        _DEFAULT_FRAME_SECONDS,
        is_chronological=True,
        has_frame_indices=True,
        auxiliary_files=catalogs,
    )


def _read_file(path: Path) -> bytes:
    try:
        return tables.read_table_bytes(path)
    except TableError as error:
        raise TableError(f"{path.name}: {error}") from None


def _read_manifest(directory: Path) -> tuple[list[str], set[int]]:
    """Returns the catalog file names and the indices of the deleted records of a version 2 tub."""
    if not (directory / MANIFEST_FILENAME).exists():
        raise TableError(
            f"{MANIFEST_FILENAME} is missing, so it is unknown which records were deleted; copy it from the car"
        )
    try:
        manifest = json.loads(_read_file(directory / MANIFEST_FILENAME).strip().splitlines()[-1])
        catalog_names = [re.split(r"[\\/]", path)[-1] for path in manifest["paths"]]
        return catalog_names, set(map(int, manifest["deleted_indexes"]))
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
        raise TableError(f"{MANIFEST_FILENAME} is damaged, so it is unknown which records were deleted") from None


def _read_exclusions(directory: Path) -> set[int]:
    """Returns the indices of the deleted records of a version 1 tub."""
    path = directory / "exclude.json"
    if not path.exists():
        return set()
    try:
        return set(map(int, json.loads(_read_file(path))))
    except (ValueError, TypeError, OverflowError, RecursionError):
        raise TableError(f"{path.name} is damaged, so it is unknown which records were deleted") from None


def _read_catalog(path: Path) -> Iterator[_RawRecord]:
    lines = re.split(rb"\r\n?|\n", _read_file(path), maxsplit=tables.MAX_LINES)
    for line_number, line in enumerate(lines, start=1):
        if line.strip():
            yield _RawRecord(f"{path.name}, line {line_number}", None, line)


def _parse_record(raw_record: _RawRecord) -> tuple[int, dict[str, Any]]:
    """Returns the index and the fields of `raw_record`. Raises `RowError` if it is corrupt."""
    try:
        record = json.loads(raw_record.content) if len(raw_record.content) <= 10 * tables.MAX_LINE_LENGTH else None
    except (ValueError, RecursionError):
        record = None
    if not isinstance(record, dict):
        raise RowError("it is not a valid JSON object")
    index = _get_number(record, "_index") if raw_record.filename_index is None else raw_record.filename_index
    if not 0 <= index < _MAX_RECORD_INDEX:
        raise RowError("it has no _index")
    return int(index), record


def _get_number(record: dict[str, Any], key: str) -> float:
    """Returns `record[key]` as a finite float, or NaN if it is missing or is not one."""
    try:
        value = float(record[key])
    except (KeyError, TypeError, ValueError, OverflowError):
        return math.nan
    return value if math.isfinite(value) else math.nan


def _build_row(index: int, image: str, record: dict[str, Any]) -> LogRow:
    if not image:
        raise RowError(f"it has no {_IMAGE_KEY}")
    steering = _get_number(record, _STEERING_KEY if _STEERING_KEY in record else _ALTERNATIVE_STEERING_KEY)
    if math.isnan(steering):
        raise RowError(f"it has no {_STEERING_KEY}")
    throttle = _get_number(record, _THROTTLE_KEY)
    if not math.isnan(throttle):
        throttle = validate_value("throttle", throttle)
    milliseconds = _get_number(record, "_timestamp_ms" if "_timestamp_ms" in record else "milliseconds")
    return LogRow(index, (image, "", ""), steering, throttle, seconds=milliseconds / 1000)


def _repair_timestamps(rows: list[LogRow], log_name: str) -> tuple[list[LogRow], list[Diagnostic]]:
    """Handles a script-generated tub, whose timestamps may be write times, or seconds instead of milliseconds."""
    timestamps = [row.seconds for row in rows if not math.isnan(row.seconds)]
    if len(timestamps) < 2:
        return rows, []
    interval = statistics.median(later - earlier for earlier, later in pairwise(timestamps))
    if interval >= _MIN_FRAME_SECONDS:
        return rows, []
    if _MIN_FRAME_SECONDS <= 1000 * interval <= MAX_FRAME_INTERVAL_SECONDS:
        message = f"In {log_name}, the times were taken to be in seconds."
        rows = [row._replace(seconds=1000 * row.seconds) for row in rows]
        return rows, [Diagnostic(message, "They should be in milliseconds.")]
    message = f"The records of {log_name} are {1000 * interval:.2g} ms apart, which is faster than any car's camera."
    rows = [row._replace(seconds=math.nan) for row in rows]
    return rows, [Diagnostic(message, "Their times are not used.")]


def _report_skipped_records(log_name: str, records: list[tuple[int, str]], reason: str) -> list[Diagnostic]:
    """Returns a diagnostic, if needed, for `records`, each an index and an image path."""
    if not records:
        return []
    ranges = format_truncated_list(_format_index_ranges({index for index, _ in records}))
    message = f"Left out of {log_name}: {pluralize(len(records), 'record')} {reason} ({ranges})."
    advice = "Only records that a human steered and did not delete are read."
    return [Diagnostic(message, advice, tuple(image for _, image in records))]


def _format_index_ranges(indices: set[int]) -> list[str]:
    """Formats each run of consecutive `indices` as FIRST-LAST."""
    starts = sorted(index for index in indices if index - 1 not in indices)
    ends = sorted(index for index in indices if index + 1 not in indices)
    return [f"{start}-{end}" if end > start else str(start) for start, end in zip(starts, ends, strict=True)]

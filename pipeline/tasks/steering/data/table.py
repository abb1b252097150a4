"""Parses a driving log in delimited text, in the variants that simulators, spreadsheets and editors produce."""

import dataclasses
import json
import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from pipeline.data.diagnostics import Diagnostic, format_truncated_list, pluralize
from pipeline.data.paths import parse_frame_number
from pipeline.data.tables import SEPARATORS, TableError, is_comment, read_lines, split_cells
from pipeline.tasks.steering.data.columns import SIMULATOR_COLUMNS, LogHeader, parse_header
from pipeline.tasks.steering.data.headerless import (
    IMAGE_PATH_END,
    assign_cameras,
    disambiguate_by_speed,
    enumerate_parses,
    has_leading_numbers,
    infer_layout,
    split_by_position,
)
from pipeline.tasks.steering.data.log import (
    VALUE_RANGES,
    DrivingLog,
    LogRow,
    RowError,
    report_corrupt_rows,
    validate_value,
)
from pipeline.tasks.steering.data.steering_scale import DEFAULT_SCALE, SteeringScale, normalize_steering
from pipeline.tasks.steering.data.timestamps import (
    TIME_UNIT_NAMES,
    infer_time_unit,
    parse_cell_timestamp,
    parse_filename_timestamp,
)
from roadcraft.images import IMAGE_SUFFIXES
from roadcraft.recording_writer import CAMERAS, DRIVERS_FILENAME, DriverType

FORMAT_HINT = (
    f"expected the 7 columns {', '.join(SIMULATOR_COLUMNS)}, or a header that names an image and a steering column"
)
_NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_CAMERA_CELL = re.compile(rf"({'|'.join(CAMERAS)})(?:[_ ]?cam(?:era)?)?", re.IGNORECASE)
_SUMMARY_LABELS = {"total", "totals", "sum", "average", "mean"}
_MISSING_VALUES = {"", "nan", "na", "n/a", "null", "none"}
# The roles of the numbers in a headerless log, by their count. A third number could be the brake or the speed.
_ROLES_BY_NUMBER_COUNT = {count: tuple(VALUE_RANGES)[:count] for count in (1, 2, 4)}
_MAX_QUOTED_LENGTH = 40
_MIN_ROWS_PER_SESSION = 50


def read_log(
    path: Path, log_name: str | None = None, scale: SteeringScale = DEFAULT_SCALE, has_video: bool = False
) -> DrivingLog:
    """Parses the table at `path`, and the drivers.jsonl beside it if there is one.

    Args:
        path: The log file.
        log_name: The log's name in diagnostics. Defaults to `path`.
        scale: The unit and center of the logged steering.
        has_video: Whether the frames are in a video, so that the table needs no image column.

    Raises:
        TableError: If the file is unreadable, its header is invalid, or too many of its rows are corrupt.
    """
    log_name = log_name or str(path)
    log = _LogParser(read_lines(path), log_name, scale, has_video).parse_lines()
    drivers_path = path.with_name(DRIVERS_FILENAME)
    if not drivers_path.exists():
        return log
    drivers, failure_images, errors = _read_drivers(drivers_path)
    if errors:
        message = f"Ignored in the {DRIVERS_FILENAME} of {log_name}: {format_truncated_list(errors, '; ')}."
        log.diagnostics.append(Diagnostic(message, "The driver of those rows is inferred from their image names."))
    return dataclasses.replace(log, drivers=drivers, failure_images=failure_images, auxiliary_files=[drivers_path])


def _read_drivers(path: Path) -> tuple[dict[str, DriverType], frozenset[str], list[str]]:
    """Parses a drivers.jsonl into the driver by center image name, the failures' names and the lines' errors."""
    try:
        lines = read_lines(path)
    except TableError as error:
        return {}, frozenset(), [f"the entire file ({error})"]
    drivers: dict[str, DriverType] = {}
    conflicting_names = set()
    failure_images = set()
    errors = []
    for line_number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        match _parse_json(line):
            case {"center": str(image_name), "driver": str(driver), **fields} if driver in list(DriverType):
                if fields.get("failure") is True:
                    failure_images.add(image_name)
                if drivers.setdefault(image_name, DriverType(driver)) != driver:
                    conflicting_names.add(image_name)
                    errors.append(f"line {line_number} and an earlier line, which give {image_name} different drivers")
            case _:
                errors.append(f"line {line_number}, which is not a JSON object with a valid center and driver")
    drivers = {name: driver for name, driver in drivers.items() if name not in conflicting_names}
    return drivers, frozenset(failure_images), errors


def _parse_json(line: str) -> object:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


class _LogParser:
    """Parses the lines of one log. A header may occur on any line, and applies to the lines after it."""

    def __init__(self, lines: list[str], log_name: str, scale: SteeringScale, has_video: bool) -> None:
        self._lines = lines
        self._log_name = log_name
        self._scale = scale
        self._has_video = has_video
        self._layout = infer_layout(lines)
        self._header: LogHeader | None = None
        self._has_numeric_times = False
        self._rows: list[LogRow] = []
        self._ambiguous_rows: list[list[LogRow]] = []  # The candidate parses of each ambiguous line.
        self._errors: dict[int, str] = {}  # By line number.
        self._text_line_numbers: list[int] = []
        self._missing_value_lines: dict[str, list[int]] = defaultdict(list)  # By role.
        self._assumptions: dict[Diagnostic, None] = {}  # An ordered set.

    def parse_lines(self) -> DrivingLog:
        for line_number, line in enumerate(self._lines, start=1):
            if is_comment(line) or not re.search(r"\w", line) or re.fullmatch(r"sep=.", line):
                continue
            try:
                self._parse_line(line_number, line)
            except RowError as error:
                self._errors[line_number] = str(error)
            except TableError as error:
                raise TableError(f"line {line_number}: {error}") from None
        rows = sorted(self._rows + self._resolve_ambiguous_rows())
        is_simulator_format = _has_filename_timestamps(rows) or (
            self._header.is_standard if self._header else self._layout.number_count == len(VALUE_RANGES)
        )
        rows, steering_errors, steering_diagnostics = normalize_steering(
            rows, self._scale, self._log_name, is_zero_centered=is_simulator_format
        )
        self._errors.update(steering_errors)
        rows = self._assign_timestamps(rows)
        for role, line_numbers in self._missing_value_lines.items():
            self._add_assumption(
                f"{pluralize(len(line_numbers), 'row')} with no {role} (lines {format_truncated_list(line_numbers)})",
                "They are kept.",
            )
        diagnostics = [
            *self._report_skipped_lines(len(rows)),
            *steering_diagnostics,
            *self._assumptions,
        ]
        return DrivingLog(
            rows, diagnostics, is_chronological=_has_sequential_sessions(rows), is_simulator_format=is_simulator_format
        )

    def _parse_line(self, line_number: int, line: str) -> None:
        has_image = bool(IMAGE_PATH_END.search(line))
        if not has_image and (header := parse_header(line)):
            self._set_header(header)
        elif self._header and not self._header.is_standard and (has_image or _NUMBER.search(line)):
            self._rows.append(self._parse_by_header(line_number, line, self._header))
        elif has_image:
            candidates = self._parse_by_position(line_number, line)
            if len(candidates) == 1:
                self._rows.append(candidates[0])
            else:
                self._ambiguous_rows.append(candidates)
        elif self._rows:  # Text before the first row is a caption, and is not reported.
            if len(re.findall(rf"\d[{SEPARATORS}]", line)) >= len(VALUE_RANGES) - 1:
                raise RowError("it has numbers but no image")
            self._text_line_numbers.append(line_number)

    def _set_header(self, header: LogHeader) -> None:
        header.validate_columns()
        if header.has_standard_order:
            header = dataclasses.replace(header, roles=list(SIMULATOR_COLUMNS))
            self._add_assumption(
                f"the columns {', '.join(header.column_names)} were taken for {', '.join(SIMULATOR_COLUMNS)}",
                "If they are not, rename them.",
            )
        if "steering" not in header.roles:
            column_names = format_truncated_list(header.column_names, max_count=12)
            raise TableError(f"none of the columns {column_names} is the steering; {FORMAT_HINT}")
        self._header = header
        for message, advice in header.describe_assumptions():
            self._add_assumption(message, advice)

    def _parse_by_header(self, line_number: int, line: str, header: LogHeader) -> LogRow:
        cells = split_cells(line.strip(" "), header.separator)
        last_read_index = max(index for index, role in enumerate(header.roles) if role)
        if len(cells) <= last_read_index or any(cells[len(header.roles) :]):
            raise RowError(f"it has {len(cells)} fields and the header has {len(header.roles)}")
        columns = list(zip(header.roles, cells, strict=False))
        cells_by_role = {role: cell for role, cell in reversed(columns) if role}
        if "center" in cells_by_role:
            images = tuple(cells_by_role.get(camera, "") for camera in CAMERAS)
        else:
            images = _find_images_without_center_column(columns)
        # A column named "left" may hold a key state or a turn signal instead of an image.
        if _has_image_suffix(images[0]):
            images = tuple(image if _has_image_suffix(image) else "" for image in images)
        if self._has_video and (any(images) or {"center", "image"} & set(header.roles)):
            frame_number = parse_frame_number(images[0])
            if frame_number is None:
                raise RowError(f"the frame is {images[0][:_MAX_QUOTED_LENGTH]!r}, which is not a frame number")
            images = (str(frame_number), "", "")
        if not (any(images) or self._has_video) or images[0].lower() in _SUMMARY_LABELS:
            raise RowError("it names no image")
        return self._build_row(line_number, images, cells_by_role)

    def _parse_by_position(self, line_number: int, line: str) -> list[LogRow]:
        """Returns each possible parse of `line`. There are several only if decimal commas make it ambiguous."""
        cells = split_by_position(line)
        roles = tuple(VALUE_RANGES) if self._header else _ROLES_BY_NUMBER_COUNT.get(self._layout.number_count, ())
        if not (self._header or self._layout.number_count) and has_leading_numbers(line):
            raise TableError(
                "its numbers precede its image and there is no header, so it is unknown which is the steering. Add a "
                "first line that names the columns in their order, such as steering,throttle,brake,speed,image"
            )
        parses = [cells.numbers]
        if self._layout.has_empty_speeds and cells.has_empty_speed:
            parses = [cells.numbers + [""] * (len(roles) - len(cells.numbers))]
        if cells.may_have_decimal_commas and len(cells.numbers) > len(roles) == len(VALUE_RANGES):
            parses = enumerate_parses(cells.numbers) or parses
        if len(parses[0]) != len(roles) or not roles or len(cells.image_paths) > len(CAMERAS):
            raise RowError(
                f"it has {len(cells.image_paths)} image(s) and {len(cells.numbers)} number(s); {FORMAT_HINT}"
            )
        if len(roles) < len(VALUE_RANGES) and not self._assumptions:
            layout = f"{pluralize(self._layout.image_count, 'image')}, {' and '.join(roles)}"
            self._add_assumption(
                f"with no header, the columns were taken for {layout}", "If they are not, add a header."
            )
        images = assign_cameras(cells.image_paths)
        time_cell = {"time": cells.timestamp} if cells.timestamp else {}
        return [
            self._build_row(line_number, images, dict(zip(roles, numbers, strict=True)) | time_cell)
            for numbers in parses
        ]

    def _build_row(self, line_number: int, images: tuple[str, ...], cells_by_role: Mapping[str, str]) -> LogRow:
        values = {}
        for role in VALUE_RANGES:
            text = cells_by_role.get(role)
            if text is None:
                continue
            value = _parse_number(text)
            if not math.isnan(value):
                values[role] = self._convert_value(role, value)
            elif role != "steering" and text.lower() in _MISSING_VALUES:
                self._missing_value_lines[role].append(line_number)
            else:
                raise RowError(f"{role} is {text[:_MAX_QUOTED_LENGTH]!r}, which is not a number")
        if time_text := cells_by_role.get("time"):
            numeric_time = _parse_number(time_text)
            if math.isnan(numeric_time):
                values["seconds"] = parse_cell_timestamp(time_text)
            else:
                values["seconds"] = numeric_time  # `_assign_timestamps` converts its unit.
                self._has_numeric_times = True
        return LogRow(line_number, images, **values)

    def _convert_value(self, role: str, value: float) -> float:
        if self._header:
            value *= self._header.get_unit_factor(role)
        # The valid range of the steering depends on all rows, so `normalize_steering` validates it.
        return value if role == "steering" else validate_value(role, value)

    def _resolve_ambiguous_rows(self) -> list[LogRow]:
        """Returns the ambiguous rows that the adjacent speeds resolve, and records an error for each other one."""
        resolved_rows = []
        for candidates in self._ambiguous_rows:
            if row := disambiguate_by_speed(candidates, self._rows):
                resolved_rows.append(row)
                continue
            alternatives = " or ".join(
                f"{row.steering:g} | {row.throttle:g} | {row.brake:g} | {row.speed:g}" for row in candidates[:3]
            )
            self._errors[candidates[0].line_number] = (
                f"commas are both separators and decimal marks, so it is ambiguous: {alternatives}. "
                "Write its numbers with decimal points"
            )
        if resolved_rows:
            line_numbers = format_truncated_list(row.line_number for row in resolved_rows)
            self._add_assumption(
                f"decimal commas made {pluralize(len(resolved_rows), 'row')} ambiguous (line {line_numbers})",
                "Each was read so that its speed is consistent with the adjacent rows.",
            )
        return resolved_rows

    def _assign_timestamps(self, rows: list[LogRow]) -> list[LogRow]:
        """Sets `seconds` from the simulator's file names, which are exact, or else from the time column."""
        filename_times = [parse_filename_timestamp(max(row.images)) for row in rows]
        if filename_times.count(None) <= len(rows) / 2 or all(math.isnan(row.seconds) for row in rows):
            return [LogRow(*row[:-1], time or math.nan) for row, time in zip(rows, filename_times, strict=True)]
        if not (self._header and self._has_numeric_times):
            return rows
        unit = self._header.get_unit_factor("time")
        if "time" not in self._header.units:
            unit = infer_time_unit(np.array([row.seconds for row in rows if row.images[0] or self._has_video]))
            self._add_assumption(
                f"the times were taken to be in {TIME_UNIT_NAMES[unit]}",
                "If they are not, name the column time_s, time_ms, time_us or time_ns.",
            )
        return [row._replace(seconds=row.seconds * unit) for row in rows]

    def _report_skipped_lines(self, row_count: int) -> list[Diagnostic]:
        diagnostics = []
        errors = dict(self._errors)
        # The last line is non-empty only if it has no line ending, as when the recorder stopped while writing it.
        last_line_number = len(self._lines)
        if row_count and last_line_number in errors:
            cause = errors.pop(last_line_number)
            message = f"Left out of {self._log_name}: line {last_line_number}, which may have been cut off ({cause})."
            diagnostics.append(Diagnostic(message, "Repair it if it should be used."))
        errors_by_location = {f"line {line_number}": errors[line_number] for line_number in sorted(errors)}
        diagnostics += report_corrupt_rows(self._log_name, errors_by_location, row_count)
        if self._text_line_numbers:
            examples = format_truncated_list(
                f"line {line_number} {self._lines[line_number - 1][:_MAX_QUOTED_LENGTH]!r}"
                for line_number in self._text_line_numbers
            )
            message = f"Left out of {self._log_name}, as they are not data rows: {examples}."
            diagnostics.append(Diagnostic(message, "Repair any line that should be used."))
        return diagnostics

    def _add_assumption(self, message: str, advice: str) -> None:
        self._assumptions[Diagnostic(f"In {self._log_name}: {message}.", advice)] = None


def _parse_number(text: str) -> float:
    """Returns the finite number in `text`, which may use a decimal comma or Unicode forms, or else NaN."""
    normalized = unicodedata.normalize("NFKC", text).replace(",", ".").replace("\N{MINUS SIGN}", "-")
    if not _NUMBER.fullmatch(normalized):
        return math.nan
    value = float(normalized)
    return value if math.isfinite(value) else math.nan


def _has_image_suffix(text: str) -> bool:
    return text.lower().endswith(IMAGE_SUFFIXES)


def _find_images_without_center_column(columns: Sequence[tuple[str | None, str]]) -> tuple[str, ...]:
    """Returns the center, left and right paths of a row, given as (role, cell) pairs, that has one main image.

    Udacity's real-car logs name the camera of that image in another column.
    """
    side_images = {role: cell for role, cell in columns if role in CAMERAS}
    other_columns = [(role, cell) for role, cell in columns if role not in CAMERAS and cell]
    image_cells = [cell for role, cell in other_columns if role == "image"]
    cameras = [match[1].lower() for cell in image_cells if (match := _CAMERA_CELL.fullmatch(cell))]
    # In order of preference. A name in an image column may lack its suffix.
    candidates = [
        *filter(_has_image_suffix, image_cells),
        *(cell for _, cell in other_columns if _has_image_suffix(cell)),
        *image_cells,
    ]
    path = candidates[0] if candidates else ""
    if not cameras and not side_images:
        return assign_cameras([path])
    images_by_camera = {cameras[0] if cameras else "center": path, **side_images}
    return tuple(images_by_camera.get(camera, "") for camera in CAMERAS)


def _has_filename_timestamps(rows: list[LogRow]) -> bool:
    return bool(rows and parse_filename_timestamp(max(rows[len(rows) // 2].images)))


def _has_sequential_sessions(rows: list[LogRow]) -> bool:
    """Returns whether the time column restarts only rarely, as in appended sessions that sorting would interleave."""
    if not rows or _has_filename_timestamps(rows):
        return False
    restart_count = int(np.count_nonzero(np.diff([row.seconds for row in rows]) < 0))
    return restart_count <= max(1, len(rows) // _MIN_ROWS_PER_SESSION)

"""Parses a line of a driving log by position, without a header.

The simulator quotes nothing, so a comma may be a separator, a decimal mark or part of a directory name.
"""

import bisect
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pipeline.data.tables import PADDING, SEPARATORS, split_cells
from pipeline.tasks.steering.data.log import MAX_CORRUPT_FRACTION, VALUE_RANGES, LogRow, get_file_name
from pipeline.tasks.steering.data.timestamps import parse_filename_timestamp
from roadcraft.images import IMAGE_SUFFIXES
from roadcraft.recording_writer import CAMERAS

# Matches the suffix and any closing quote at the end of an image path.
IMAGE_PATH_END = re.compile(
    rf"""((?:{"|".join(map(re.escape, IMAGE_SUFFIXES))})(?=["']?(?:\s|[,;|]|$))["']?)""", re.IGNORECASE
)
# The row index columns that pandas writes.
_INDEX_COLUMNS = re.compile(r"""(?:["' ]*\d+["' ]*[,;\t|])+""")
_LEADING_NUMBERS = re.compile(r"""(?:["' ]*+\d++["' ,;\t|]++)*+["' ]*+(?:-[\d.]|\d*+\.\d)[-+\d.eE]*+["' ,;\t|]""")
_TRAILING_TIMESTAMP = re.compile(r"[,;\t| ]+(\d{4}-\d\d-\d\d[ T][\d:.]+)\s*$")
_TIMESTAMP_SEARCH_LENGTH = 40
_LAYOUT_SAMPLE_LINES = 1000
_INTEGER = re.compile(r"-?(0|[1-9]\d*)")
# A number with an exponent has one digit before its decimal mark.
_INTEGER_WITH_EXPONENT = re.compile(r"-?\d[eE][-+]?\d+")
_DECIMAL = re.compile(r"-?(0|[1-9]\d*)\.\d+|-?\d\.\d+[eE][-+]?\d+")
_DECIMAL_WITH_TRAILING_ZERO = re.compile(r".*\.\d*0")
_MAX_SPEED_CHANGE_MPH = 2.0


class PositionalCells(NamedTuple):
    """The cells of one line, split without a header."""

    image_paths: list[str]
    numbers: list[str]
    may_have_decimal_commas: bool  # If True, one number may span two items of `numbers`.
    timestamp: str | None
    has_empty_speed: bool  # Whether the line has seven cells, of which the last is empty.


class Layout(NamedTuple):
    """The columns that most lines of a log have."""

    image_count: int
    number_count: int
    has_empty_speeds: bool  # If False, the few lines that end in an empty cell are truncated.


def split_by_position(line: str) -> PositionalCells:
    """Splits `line` into its image paths, the numbers that follow them, and an optional trailing timestamp."""
    timestamp = None
    if timestamp_match := _TRAILING_TIMESTAMP.search(line[-_TIMESTAMP_SEARCH_LENGTH:]):
        timestamp = timestamp_match[1]
        line = line.removesuffix(timestamp_match[0])
    if index_match := _INDEX_COLUMNS.match(line):
        line = line[index_match.end() :]

    *path_parts, tail = IMAGE_PATH_END.split(line)
    image_paths = [
        (stem + suffix).strip(PADDING + ",;|") for stem, suffix in zip(path_parts[::2], path_parts[1::2], strict=True)
    ]
    first_character = tail.lstrip(" ")[:1]
    separator = first_character if first_character and first_character in SEPARATORS else " "
    is_comma_space_separated = (
        separator == ","
        and '"' not in tail
        and ", " in tail
        and tail.count(", ") >= min(tail.count(",") / 2, len(VALUE_RANGES))
    )
    if is_comma_space_separated:
        numbers = [cell.strip(PADDING + ",") for cell in tail.split(", ")]
    else:
        numbers = split_cells(tail, separator)
    while numbers and not numbers[-1]:
        numbers.pop()
    # The cell before the first separator is empty, and so is that of each camera that was not recorded.
    for _ in range(1 + len(CAMERAS) - len(image_paths)):
        if numbers and not numbers[0]:
            numbers.pop(0)
    may_have_decimal_commas = separator == "," and not is_comma_space_separated and "." not in tail
    has_empty_speed = (
        0 < len(numbers) < len(VALUE_RANGES)
        and tail.rstrip(" \"'").endswith(separator)
        and line.count(separator) >= len(CAMERAS) + len(VALUE_RANGES) - 1
    )
    return PositionalCells(image_paths, numbers, may_have_decimal_commas, timestamp, has_empty_speed)


def has_leading_numbers(line: str) -> bool:
    """Returns whether `line` starts with a signed or fractional number, which is neither an index nor a class id."""
    return bool(_LEADING_NUMBERS.match(line))


def infer_layout(lines: list[str]) -> Layout:
    """Returns the most common counts of images and numbers, so that a truncated row is not read as another layout."""
    rows = [split_by_position(line) for line in lines[:_LAYOUT_SAMPLE_LINES] if IMAGE_PATH_END.search(line)]
    counts = Counter((len(row.image_paths), min(len(row.numbers), len(VALUE_RANGES))) for row in rows)
    default = (len(CAMERAS), len(VALUE_RANGES))
    image_count, number_count = max(counts, key=lambda key: (counts[key], key[1]), default=default)
    has_empty_speeds = sum(row.has_empty_speed for row in rows) > MAX_CORRUPT_FRACTION * len(rows)
    if has_empty_speeds and number_count == len(VALUE_RANGES) - 1:
        number_count += 1
    return Layout(image_count, number_count, has_empty_speeds)


def assign_cameras(image_paths: list[str]) -> tuple[str, ...]:
    """Returns the center, left and right paths: by the simulator's file name prefixes, or else by position."""
    paths_by_prefix = {get_file_name(path).lower().partition("_")[0]: path for path in image_paths}
    has_camera_prefixes = len(paths_by_prefix) == len(image_paths) and set(paths_by_prefix) <= set(CAMERAS)
    # A single left_7.jpg may be named after its steering direction instead of its camera.
    if has_camera_prefixes and (len(image_paths) > 1 or parse_filename_timestamp(image_paths[0])):
        return tuple(paths_by_prefix.get(camera, "") for camera in CAMERAS)
    return (*image_paths, "", "")[: len(CAMERAS)]


def enumerate_parses(tokens: Sequence[str]) -> list[list[str]]:
    """Returns each distinct way to read `tokens`, split at every comma, as the simulator's four numbers."""
    parses = list(_generate_parses(tokens, list(VALUE_RANGES.values())))
    # The simulator never ends a fraction with a zero.
    likely_parses = [parse for parse in parses if not any(map(_DECIMAL_WITH_TRAILING_ZERO.fullmatch, parse))]
    parses_by_values = {tuple(map(float, parse)): parse for parse in likely_parses or parses}
    return list(parses_by_values.values())


def disambiguate_by_speed(candidates: Sequence[LogRow], unambiguous_rows: Sequence[LogRow]) -> LogRow | None:
    """Returns the only one of a line's `candidates` whose speed is near that of an adjacent row, or None.

    `unambiguous_rows` must be sorted by line number.
    """
    index = bisect.bisect(unambiguous_rows, candidates[0].line_number, key=lambda row: row.line_number)
    adjacent_speeds = [row.speed for row in unambiguous_rows[max(0, index - 1) : index + 1]]
    matches = [
        row for row in candidates if any(abs(row.speed - speed) <= _MAX_SPEED_CHANGE_MPH for speed in adjacent_speeds)
    ]
    return matches[0] if len(matches) == 1 else None


def _generate_parses(tokens: Sequence[str], ranges: Sequence[tuple[int, int]]) -> Iterator[list[str]]:
    """Yields every way to read `tokens` as one number in each of `ranges`, with one or two tokens per number."""
    if not tokens and not ranges:
        yield []
    if not ranges or not len(ranges) <= len(tokens) <= 2 * len(ranges):
        return
    integer = tokens[0]
    decimal = ".".join(tokens[:2])
    first_numbers = []
    if integer != "-0" and (_INTEGER.fullmatch(integer) or _INTEGER_WITH_EXPONENT.fullmatch(integer)):
        first_numbers.append((integer, tokens[1:]))
    if _DECIMAL.fullmatch(decimal):
        first_numbers.append((decimal, tokens[2:]))
    minimum, maximum = ranges[0]
    for number, remaining_tokens in first_numbers:
        if minimum <= float(number) <= maximum:
            for remaining_numbers in _generate_parses(remaining_tokens, ranges[1:]):
                yield [number, *remaining_numbers]

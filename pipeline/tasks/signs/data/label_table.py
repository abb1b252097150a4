"""Reads the tables of a sign data set, which give the class of each image or the name of each class."""

import itertools
import re
import statistics
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from pipeline.data.diagnostics import Diagnostic, format_truncated_list, pluralize
from pipeline.data.splits import SplitName, parse_split_name
from pipeline.data.tables import (
    TableError,
    detect_separator,
    is_comment,
    normalize_column_name,
    read_first_lines,
    read_lines,
    split_cells,
)
from roadcraft.images import IMAGE_SUFFIXES

# Normalized column names, each list in order of preference.
_CLASS_ID_COLUMNS = ("classid", "labelid", "categoryid")
_CLASS_COLUMNS = (
    *_CLASS_ID_COLUMNS, "class", "label", "category", "classes", "labels", "target", "classname", "labelname",
)  # fmt: skip
_NAME_COLUMNS = ("signname", "classname", "labelname", "categoryname", "name", "description", "label", "class")
_AMBIGUOUS_NAME_COLUMNS = ("name", "description")
_ID_COLUMNS = ("id", "index", "number")
_SPLIT_COLUMNS = ("split", "set", "subset", "usage")
_PATH_COLUMN_PATTERN = re.compile("(?:image|img|picture|photo|file|path)+(?:name|id|s)?")
_NON_CLASS_COLUMN_PATTERN = re.compile(r"|id|index|width|height|roi.*|[xy]_?(min|max|\d)?|unnamed.*")
# These match a lowercased column name without its punctuation. GTSRB's Roi columns do not: its images are crops.
_BOX_COLUMN_PATTERN = re.compile(
    r"(?:b?box)?(?:[xy](?:min|max|[0-2]|center|centre)?|(?:min|max|center|centre|c)[xy]|left|top|right|bottom)"
    r"|.*corner[xy]"
)
_PACKED_BOX_COLUMN_PATTERN = re.compile(r"(?:b|bounding)?box(?:es)?|regionshapeattributes")
_CORNER_COLUMNS = (("xmin", "ymin", "xmax", "ymax"), ("x1", "y1", "x2", "y2"), ("left", "top", "right", "bottom"))
# The box of a cropped sign covers more of its image than this.
_MIN_CROP_COVERAGE = 0.25

_MAX_HEADER_SEARCH_LINES = 20
_LAYOUT_SAMPLE_LINES = 100
_GTSRB_COLUMN_COUNT = 8
_MISSING_VALUE_PATTERN = re.compile(r"|nan|n/a|null|#N/A|#[A-Z/0]+[!?]", re.IGNORECASE)
_STEERING_VALUE_PATTERN = re.compile(r"-?[01][.,]\d*[1-9]\d*")

StemPredicate = Callable[[str], bool]


class LabelRow(NamedTuple):
    """An image's path as the table spells it, its class key, and its split if the table has such a column."""

    path: str
    class_key: str
    split: SplitName | None = None


@dataclass
class LabelTable:
    """The labeled images in a table, the class names in it by class key, and diagnostics about it."""

    rows: list[LabelRow] = field(default_factory=list)
    class_names: dict[str, str] = field(default_factory=dict)
    diagnostics: list[Diagnostic] = field(default_factory=list)


class _LabelTableLayout(NamedTuple):
    separator: str
    first_line_index: int
    columns: dict[str, int]  # Column indices by role: "class", and any of "path", "name" and "split".
    has_header: bool


def parse_class_key(text: str) -> str:
    """Returns `text` with any integer in its canonical form: 00007, 7 and a spreadsheet's 7.0 are one class."""
    integer_match = re.fullmatch(r"(\d{1,18})(?:[.,]0*)?", text)
    return str(int(integer_match[1])) if integer_match else text


def is_label_table(path: Path, is_image_stem: StemPredicate) -> bool:
    """Returns whether the first lines of the table at `path` have labels or class names."""
    return _detect_layout(read_first_lines(path), path, is_image_stem) is not None


def read_label_table(
    path: Path, display_name: str | None = None, is_image_stem: StemPredicate = lambda text: False
) -> LabelTable:
    """Reads the table at `path`. The result is empty if the file has neither labels nor class names.

    Args:
        path: A delimited text file, with or without a header.
        display_name: The file's name in diagnostics. The default is `path`.
        is_image_stem: Returns whether a cell is an image's file name without its extension.

    Raises:
        TableError: If the table is malformed or inconsistent.
    """
    # The first lines suffice to reject an unrelated file, which may be large.
    if not is_label_table(path, is_image_stem):
        return LabelTable()
    lines = read_lines(path)
    layout = _detect_layout(lines, path, is_image_stem)
    return _parse_table(lines, layout, display_name or str(path)) if layout else LabelTable()


def _detect_layout(lines: list[str], path: Path, is_image_stem: StemPredicate) -> _LabelTableLayout | None:
    content_lines = [
        (line_index, line)
        for line_index, line in enumerate(lines[:_LAYOUT_SAMPLE_LINES])
        if re.search(r"\w", line) and not is_comment(line)
    ]
    for offset, (line_index, first_line) in enumerate(content_lines[:_MAX_HEADER_SEARCH_LINES]):
        separator = detect_separator(first_line)
        rows = [split_cells(line.strip(" "), separator) for _, line in content_lines[offset:]]
        header_columns = _find_columns_by_header(rows[0], rows[1:], is_image_stem)
        if header_columns and "path" in header_columns and _has_scene_boxes(rows[0], rows[1:]):
            return None
        columns = header_columns or _find_columns_by_content(rows, path, is_image_stem)
        # The header shows that the column beside the paths is not a class, so the rows must not be read without it.
        if not columns and len(rows) > 1 and _is_image_table_header(rows[0], rows[1]):
            return None
        if columns and (separator != " " or "path" in columns):
            return _LabelTableLayout(separator, line_index, columns, has_header=bool(header_columns))
    return None


def _has_scene_boxes(header: list[str], rows: list[list[str]]) -> bool:
    """Returns whether the table has box columns, and does not show that its boxes fill their images."""
    names = [re.sub(r"[\W_]", "", name.lower()) for name in header]
    coordinate_count = sum(bool(_BOX_COLUMN_PATTERN.fullmatch(name)) for name in names)
    if coordinate_count < 2 and not any(map(_PACKED_BOX_COLUMN_PATTERN.fullmatch, names)):
        return False
    coverages = []
    for row, corner_names in itertools.product(rows, _CORNER_COLUMNS):
        cells = dict(zip(names, row, strict=False))
        with suppress(KeyError, ValueError, ZeroDivisionError):
            left, top, right, bottom = (float(cells[name]) for name in corner_names)
            coverages.append((right - left) * (bottom - top) / (float(cells["width"]) * float(cells["height"])))
    return not coverages or statistics.median(coverages) < _MIN_CROP_COVERAGE


def _is_image_path(text: str) -> bool:
    return text.lower().endswith(IMAGE_SUFFIXES)


def _is_image_table_header(header: list[str], first_row: list[str]) -> bool:
    if len(header) != len(first_row) or len(header) < 2:
        return False
    return any(
        _PATH_COLUMN_PATTERN.fullmatch(normalize_column_name(name)) and _is_image_path(cell)
        for name, cell in zip(header, first_row, strict=True)
    )


def _is_true_for_majority(predicate: Callable[[str], bool], column: int, rows: list[list[str]]) -> bool:
    return 2 * sum(column < len(row) and predicate(row[column]) for row in rows) > len(rows)


def _find_column(names: list[str], candidates: Sequence[str], excluded: Sequence[int | None] = ()) -> int | None:
    """Returns the index in `names` of the first of `candidates` that occurs at an index not in `excluded`."""
    for candidate in candidates:
        for column, name in enumerate(names):
            if name == candidate and column not in excluded:
                return column
    return None


def _find_path_columns(names: list[str], rows: list[list[str]], is_image_stem: StemPredicate) -> list[int]:
    """Returns the indices of the columns that may identify the images, best first."""
    columns = [column for column in range(len(names)) if _is_true_for_majority(_is_image_path, column, rows)]
    columns.sort(key=lambda column: names[column] != "path")
    columns += [column for column, name in enumerate(names) if _PATH_COLUMN_PATTERN.fullmatch(name)]
    return columns or [
        column
        for column, name in enumerate(names)
        if name in ("id", "name") and _is_true_for_majority(is_image_stem, column, rows)
    ]


def _find_columns_by_header(
    header: list[str], rows: list[list[str]], is_image_stem: StemPredicate
) -> dict[str, int] | None:
    """Returns the column indices by role, or None if `header` is not the header of a label or name table."""
    rows = [row for row in rows if row != header]
    if any(map(_is_image_path, header)) or not rows or header[0].isdecimal():
        return None
    names = [normalize_column_name(name) for name in header]
    path_column = None
    split_column = None
    if path_columns := _find_path_columns(names, rows, is_image_stem):
        path_column = path_columns[0]
        split_column = _find_column(names, _SPLIT_COLUMNS)
        class_column = _find_column(names, _CLASS_COLUMNS, [path_column])
        remaining_columns = [
            column
            for column, name in enumerate(header)
            if not _NON_CLASS_COLUMN_PATTERN.fullmatch(name.lower()) and column not in (*path_columns, split_column)
        ]
        # A caption above the header has a different number of fields than the rows, or empty ones.
        is_real_header = header[path_column] and len(header) == len(rows[0]) and _is_image_path(rows[0][path_column])
        if class_column is None and len(remaining_columns) == 1 and is_real_header:
            class_column = remaining_columns[0]
    else:
        class_column = _find_column(names, (*_CLASS_ID_COLUMNS, *_ID_COLUMNS, *_CLASS_COLUMNS))
    name_column = _find_column(names, _NAME_COLUMNS, [class_column, path_column])
    if class_column is None or (path_column is None and name_column is None):
        return None
    columns = {"class": class_column, "path": path_column, "name": name_column, "split": split_column}
    return {role: column for role, column in columns.items() if column is not None}


def _find_columns_by_content(rows: list[list[str]], path: Path, is_image_stem: StemPredicate) -> dict[str, int] | None:
    """Returns the column indices by role of a headerless table: paths and classes, GTSRB's, or ids and names."""
    first_row = rows[0]
    nonempty_columns = [column for column, cell in enumerate(first_row) if cell]
    path_columns = [column for column in nonempty_columns if _is_image_path(first_row[column])]
    has_label_file_name = re.search("name|label|class", path.name.lower())
    # Any table may begin with 0, 1 and 2, which can also be the stems of images.
    if not path_columns and (has_label_file_name or parse_split_name(path.stem) or not first_row[0].isdecimal()):
        path_columns = [
            column
            for column in nonempty_columns[:1]
            if is_image_stem(first_row[column]) and _is_true_for_majority(is_image_stem, column, rows)
        ]
    # The official tables and Kaggle's both end with the class, or with the class and the path.
    if len(path_columns) == 1 and len(nonempty_columns) in (2, _GTSRB_COLUMN_COUNT):
        *geometry_columns, class_column = (column for column in nonempty_columns if column not in path_columns)
        # A table of boxes that has eight columns has its class among them.
        if not any(first_row[column][0].isalpha() for column in geometry_columns):
            return {"path": path_columns[0], "class": class_column}
    if has_label_file_name and not path_columns and len(nonempty_columns) == 2 and first_row[0].isdecimal():
        return {"class": 0, "name": nonempty_columns[1]}
    return None


def _parse_table(lines: list[str], layout: _LabelTableLayout, display_name: str) -> LabelTable:
    table = LabelTable()
    start = layout.first_line_index
    header = split_cells(lines[start].strip(" "), layout.separator) if layout.has_header else []
    has_paths = "path" in layout.columns
    required_role = "path" if has_paths else "name"
    uses_last_column = max(layout.columns.values()) == len(header) - 1
    skipped_line_numbers = []
    for line_number, line in enumerate(lines[start:], start=start + 1):
        cells = split_cells(line.strip(" "), layout.separator)
        if not any(cells) or is_comment(line) or cells == header:
            continue
        if uses_last_column and any(cells[len(header) :]):
            raise TableError(f"line {line_number} has more fields than the header; quote a name that contains a comma")
        values = {role: cells[column] if column < len(cells) else "" for role, column in layout.columns.items()}
        if _MISSING_VALUE_PATTERN.fullmatch(values["class"]) or not values[required_role]:
            skipped_line_numbers.append(line_number)
            continue
        key = parse_class_key(values["class"])
        if name := " ".join(values.get("name", "").split()):
            earlier_name = table.class_names.setdefault(key, name)
            if earlier_name != name and not has_paths:
                raise TableError(f"line {line_number} names class {key} {name!r}, and an earlier one {earlier_name!r}")
        if has_paths:
            split = parse_split_name(values["split"]) if "split" in values else None
            table.rows.append(LabelRow(values["path"], key, split))
    _reject_steering_values({row.class_key for row in table.rows})

    if skipped_line_numbers:
        message = (
            f"Left out of {display_name}: {pluralize(len(skipped_line_numbers), 'row')} with no class or no "
            f"{required_role} (line {format_truncated_list(skipped_line_numbers)})."
        )
        table.diagnostics.append(Diagnostic(message, "Complete any row that should be included."))
    if header and has_paths:
        # Beside paths, such a column may name the images and not their classes.
        name_column = layout.columns.get("name")
        if name_column is not None and normalize_column_name(header[name_column]) in _AMBIGUOUS_NAME_COLUMNS:
            table.class_names.clear()
        class_header = header[layout.columns["class"]]
        if normalize_column_name(class_header) not in _CLASS_COLUMNS:
            message = f"In {display_name}: the column {class_header!r} was assumed to be the class."
            table.diagnostics.append(Diagnostic(message, "If it is not, name the class column `label`."))
    return table


def _reject_steering_values(class_keys: set[str]) -> None:
    if 2 * sum(bool(_STEERING_VALUE_PATTERN.fullmatch(key)) for key in class_keys) > len(class_keys):
        raise TableError(
            f"{format_truncated_list(sorted(class_keys))} are not classes; if they are steering values, name their "
            "column `steering`"
        )

"""Reads the German Traffic Sign Detection Benchmark (Houben et al. 2013), and other labels in its gt.txt format.

Each line is image;left;top;right;bottom;class, where right and bottom are inclusive.
"""

import re
from collections import defaultdict
from pathlib import Path, PureWindowsPath

from pipeline.data import gtsrb, tables
from pipeline.data.diagnostics import Diagnostic
from pipeline.data.sources import Source, read_image_size
from pipeline.tasks.scenes.data.annotations import (
    AnnotationIndex,
    ImageAnnotation,
    complete_class_names,
    find_class_name_files,
    infer_split,
    parse_numbers,
    read_class_names,
    read_numbered_lines,
)
from roadcraft.boxes import Detections
from roadcraft.errors import UserError

DOWNLOAD_HINT = "get GTSDB with `python -m pipeline.fetch gtsdb`, then add --data=data/gtsdb"
# The class ids of the three categories that the benchmark evaluates. It ignores its other signs.
CATEGORIES = {
    "prohibitory": (*range(6), *range(7, 11), 15, 16),
    "danger": (11, *range(18, 32)),
    "mandatory": tuple(range(33, 41)),
}

_LINE_FORMAT = "image;left;top;right;bottom;class"
_NUMBERS_PER_LINE = 5
_FILE_NAME = re.compile(r"[\w-]+\.\w{3,4}")
_BENCHMARK_STEM = re.compile(r"00[0-8]\d\d")
_FIRST_TEST_STEM = "00600"
_BENCHMARK_IMAGE_SIZE = (1360, 800)


def find_label_files(source: Source) -> list[str]:
    """Returns the tables of `source` in this format: those named gt, or the file that was given as --data."""
    return [
        str(path)
        for path in source.find_files(".txt", ".csv")
        if (path.stem.lower() == "gt" or source.single_file) and _has_box_line(path)
    ]


def read_annotations(source: Source, path: str) -> AnnotationIndex:
    """Reads the table at `path`. An image in the table's directory that it does not list has no sign.

    Raises:
        UserError: If a malformed line names no image, or a class id has no name.
    """
    directory = Path(path).parent
    display_name = source.get_display_name(path)
    lines = _read_table(source, path)
    listed_stems = {PureWindowsPath(image_name).stem for image_name, _ in lines.values()}
    annotations = {
        stem: ImageAnnotation(source.get_display_name(image_path), image_path, infer_split(source, image_path))
        for stem, image_path in _index_images_by_stem(source, directory, listed_stems).items()
    }
    name_files = [candidate for candidate in find_class_name_files(source) if Path(candidate).parent == directory][:1]
    names = read_class_names(source, name_files[0]) if name_files else gtsrb.CLASS_NAMES
    name_file = source.get_display_name(name_files[0] if name_files else path)
    class_names, diagnostics = complete_class_names(dict(enumerate(names)), name_file)

    rows = defaultdict(list)
    for line_number, (image_name, numbers) in lines.items():
        location = f"line {line_number} of {display_name}"
        stem = PureWindowsPath(image_name).stem
        if numbers is None:
            error = f"{location} is not {_LINE_FORMAT}"
            if stem not in annotations:
                raise UserError(error)
            annotations[stem].error = error
            continue
        left, top, right, bottom, class_id = numbers
        if class_id not in range(len(class_names)):
            raise UserError(
                f"{location} has the class {class_id:g}, but there are {len(class_names)} class names. "
                "Put a classes.txt beside it, with one name on each line"
            )
        if stem not in annotations:
            missing_name = source.get_display_name(directory / image_name)
            annotations[stem] = ImageAnnotation(missing_name, None, infer_split(source, path))
        rows[stem].append((left, top, right + 1, bottom + 1, class_id))
    for stem, image_rows in rows.items():
        annotations[stem].labels = Detections.from_rows(image_rows)

    has_benchmark_stems = not name_files and all(map(_BENCHMARK_STEM.fullmatch, annotations))
    test_stems = [stem for stem in annotations if has_benchmark_stems and stem >= _FIRST_TEST_STEM]
    for stem in test_stems:
        annotations[stem].split = "test"
    # Anyone may number images from 00000, so the stems alone do not identify the benchmark.
    lists_ppm_files = all(image_name.endswith(".ppm") for image_name, _ in lines.values())
    first_image = next((annotation.path for annotation in annotations.values() if annotation.path), "")
    is_benchmark = has_benchmark_stems and (lists_ppm_files or read_image_size(first_image) == _BENCHMARK_IMAGE_SIZE)
    if not name_files and not is_benchmark:
        split_note = f", and its scenes from {_FIRST_TEST_STEM} on to be GTSDB's test split" if test_stems else ""
        diagnostics.append(
            Diagnostic(
                f"The classes of {display_name} are assumed to be GTSRB's{split_note}.",
                "If they are not, put a classes.txt beside it, with one name on each line.",
            )
        )
    return AnnotationIndex(list(annotations.values()), class_names, [path, *name_files], diagnostics)


def _parse_line(line: str) -> tuple[str, list[float] | None]:
    """Returns the line's first non-empty cell, and the box and class id that follow it, or None if they do not."""
    cells = [cell for cell in tables.split_cells(line, tables.detect_separator(line)) if cell]
    if not cells:
        return "", None
    numbers = parse_numbers(cells[1:]) if len(cells) == 1 + _NUMBERS_PER_LINE else None
    return cells[0], numbers


def _has_box_line(path: Path) -> bool:
    lines = map(_parse_line, tables.read_first_lines(path))
    return any(numbers and parse_numbers([image_name]) is None for image_name, numbers in lines)


def _read_table(source: Source, path: str) -> dict[int, tuple[str, list[float] | None]]:
    """Returns the parsed lines by line number, without headers and lines of empty cells."""
    lines = {line_number: _parse_line(line) for line_number, line in read_numbered_lines(source, path).items()}
    first_box_line = min(line_number for line_number, (_, numbers) in lines.items() if numbers)
    # A line that precedes the first box and names no file is a header.
    return {
        line_number: (image_name, numbers)
        for line_number, (image_name, numbers) in lines.items()
        if image_name and (line_number >= first_box_line or _FILE_NAME.fullmatch(image_name))
    }


def _index_images_by_stem(source: Source, directory: Path, listed_stems: set[str]) -> dict[str, str]:
    """Returns the images of the shallowest directories under `directory` that contain any of `listed_stems`.

    Suffixes are ignored, because users convert GTSDB's PPM files and keep its table.
    """
    paths = [Path(path) for path in source.get_images_under(directory).values()]
    candidates = {path.parent for path in paths if path.stem in listed_stems}
    min_depth = min((len(candidate.parts) for candidate in candidates), default=0)
    image_directories = {candidate for candidate in candidates if len(candidate.parts) == min_depth}
    paths_by_stem: dict[str, str] = {}
    for path in paths:
        if path.parent not in image_directories:
            continue
        first_path = paths_by_stem.setdefault(path.stem, str(path))
        if Path(first_path).parent != path.parent:
            raise UserError(
                f"{source.get_display_name(first_path)} and {source.get_display_name(path)} have the same name; "
                "put gt.txt in the directory that it describes"
            )
    return paths_by_stem

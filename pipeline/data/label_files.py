"""Detects label files that a reader has not read, and names their format.

Such a file shows that its images have labels other than their directory names, so a reader must not guess without it.
"""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Container
from pathlib import Path

from pipeline.data import tables
from pipeline.data.diagnostics import format_truncated_list
from pipeline.data.sources import TABLE_SUFFIXES, Source, explain_unreadable_file
from roadcraft.errors import UserError
from roadcraft.images import IMAGE_SUFFIXES

_LABEL_SUFFIXES = (
    *TABLE_SUFFIXES, ".xml", ".json", ".jsonl", ".ndjson", ".manifest", ".yaml", ".yml", ".mat", ".npy", ".pts",
)  # fmt: skip
# Maps a format's name to a pattern in the head of its files. The first match wins.
_FORMAT_SIGNATURES = {
    name: re.compile(pattern)
    for name, pattern in {
        "Pascal VOC XML": r"<bndbox>",
        "CVAT XML": r"(?s)\A[^{]{0,200}<annotations>.*<(?:image|track|meta)\b",
        "LabelMe XML": r"<polygon>",
        "LabelMe JSON": r'"shapes"\s*:\s*\[\s*\{\s*"(?:label|points)"|"imagePath"',
        "COCO JSON": r'"category_id"|"supercategory"',
        "Label Studio JSON": r'"from_name"',
        "Supervisely JSON": r'"classTitle"',
        "VGG Image Annotator": r"shape_attributes|_via_settings",
        "Create ML JSON": r'"coordinates"\s*:\s*\{',
        "BDD100K JSON": r'"box2d"',
        "Roboflow or TensorFlow CSV, with the box columns xmin, ymin, xmax and ymax": r"class\W+xmin\W+ymin\W+xmax",
        "KITTI text": r"\A[A-Za-z_]+(?: -?[\d.]+){14}",
        "YOLO text": r"\A\d+(?:\s+[01]?\.\d+){4}",
    }.items()
}
# These logs refer to images by number or by time, and not by file name.
_FORMATS_BY_FILE_NAME = {"ctrllog.txt": "OpenBot's sensor log"}
_SNIFF_BYTES = 2**18
_MAX_SNIFFED_FILES = 200
# A file of an unknown format is taken for labels if it refers to half of the images, or to this many.
_MIN_REFERENCE_COUNT = 50
_MAX_LISTED_COLUMNS = 12
# What may precede or follow a file name in a text file.
_NAME_DELIMITER = re.compile(r"""[\\/,;|"'<>=\t\r\n]+""")


def reject_unread_labels(source: Source, image_paths: Collection[str], used_paths: Container[str], hint: str) -> None:
    """Raises `UserError` if files of `source` that are not in `used_paths` label the images at `image_paths`.

    The message names the format and the files, and ends with the sentence `hint`.
    """
    paths = [path for path in source.files if path.lower().endswith(_LABEL_SUFFIXES) and path not in used_paths]
    if not paths or not image_paths:
        return
    if label_files := _find_label_files(source, paths, image_paths):
        format_name, label_paths = label_files
        listed = format_truncated_list(map(source.get_display_name, label_paths), max_count=2)
        raise UserError(f"cannot use the labels in {listed}: their format is {format_name}. {hint}")


def find_sidecar_formats(source: Source, image_paths: Collection[str], used_paths: Container[str]) -> dict[str, str]:
    """Maps each of `image_paths` that has an unused label file of a known format beside it to that format's name."""
    image_paths_by_stem = {path.rpartition(".")[0]: path for path in image_paths}
    return {
        image_paths_by_stem[stem]: format_name
        for path in source.files
        if path.lower().endswith(_LABEL_SUFFIXES)
        and path not in used_paths
        and (stem := path.rpartition(".")[0]) in image_paths_by_stem
        and (format_name := _identify_format(read_file_head(path)))
    }


def read_file_head(path: str | Path) -> str:
    """Returns the head of a file for format detection, which needs only its ASCII. An unreadable file has none."""
    if explain_unreadable_file(Path(path)):
        return ""
    with Path(path).open("rb") as file:
        return file.read(_SNIFF_BYTES).replace(b"\0", b"").decode("ascii", errors="ignore")


def _identify_format(head: str) -> str | None:
    return next((name for name, signature in _FORMAT_SIGNATURES.items() if signature.search(head)), None)


def _get_ascii_name(path: str) -> str:
    """Returns the lowercased file name of `path` as `read_file_head` would return it."""
    return path.rpartition(os.sep)[2].lower().encode("ascii", errors="ignore").decode()


def _find_label_files(source: Source, paths: list[str], image_paths: Collection[str]) -> tuple[str, list[str]] | None:
    """Returns a format's name and those of `paths` that label `image_paths` in it, or None if none does."""
    # A name that another image also has is no evidence, since a file may refer to that image.
    other_names = set(map(_get_ascii_name, set(source.image_paths).difference(image_paths)))
    image_names = set(map(_get_ascii_name, image_paths)) - other_names
    image_keys = image_names | {name.rpartition(".")[0] for name in image_names}
    min_count = min(_MIN_REFERENCE_COUNT, max(1, len(image_names) / 2))

    sidecars_by_suffix = defaultdict(list)
    other_paths = []
    for path in paths:
        name = _get_ascii_name(path)
        if name in _FORMATS_BY_FILE_NAME:
            return _FORMATS_BY_FILE_NAME[name], [path]
        stem, _, suffix = name.rpartition(".")
        if stem in image_keys:
            sidecars_by_suffix[suffix].append(path)
        else:
            other_paths.append(path)

    for suffix, sidecars in sidecars_by_suffix.items():
        sample = sidecars[:: 1 + len(sidecars) // _MAX_SNIFFED_FILES]
        format_name = next(filter(None, map(_identify_format, map(read_file_head, sample))), None)
        if format_name or len(sidecars) >= min_count:
            return format_name or f"one .{suffix} file for each image", sidecars

    referenced_names: set[str] = set()
    referring_paths = []
    for path in other_paths[:: 1 + len(other_paths) // _MAX_SNIFFED_FILES]:
        head = read_file_head(path)
        names = _find_referenced_names(head, image_names)
        format_name = _identify_format(head)
        # An export of a video's labels refers to frames by number. One text file of numbers may be any log.
        labels_all_images = not other_names and (not path.lower().endswith(".txt") or len(other_paths) >= min_count)
        if format_name and (names or labels_all_images):
            return format_name, [path]
        if names:
            referenced_names |= names
            referring_paths.append(path)
    if len(referenced_names) >= min_count:
        return _describe_unknown_format(Path(referring_paths[0])), referring_paths
    return None


def _find_referenced_names(head: str, image_names: set[str]) -> set[str]:
    """Returns the `image_names` that occur in `head`, unless it is only a list of paths."""
    text = head.lower()
    lines = text.strip().splitlines()
    path_count = sum(line.strip().endswith(IMAGE_SUFFIXES) and not re.search("[,;\t]", line) for line in lines)
    if 2 * path_count > len(lines):
        return set()
    cells = _NAME_DELIMITER.split(text)
    return image_names.intersection([*map(str.strip, cells), *" ".join(cells).split()])


def _describe_unknown_format(path: Path) -> str:
    if path.suffix.lower() not in TABLE_SUFFIXES:
        return f"an unknown type of {path.suffix[1:].upper()}"
    first_line = next(iter(tables.read_first_lines(path)), "")
    cells = tables.split_cells(first_line, tables.detect_separator(first_line))
    return f"a table whose first row is {format_truncated_list(map(repr, cells), max_count=_MAX_LISTED_COLUMNS)}"

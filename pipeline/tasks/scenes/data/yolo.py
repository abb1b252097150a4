"""Reads YOLO labels: one text file for each image, beside it, or under `labels` if the image is under `images`.

Each line is a class id, then a box's center, width and height, or a polygon's points, in fractions of the image's size.
A box may be followed by keypoints or by a confidence, which are ignored.
"""

import re
from pathlib import Path

from pipeline.data import tables
from pipeline.data.diagnostics import Diagnostic, format_truncated_list, pluralize
from pipeline.data.label_files import find_sidecar_formats
from pipeline.data.sources import Source, format_images_by_directory
from pipeline.data.splits import SplitName
from pipeline.tasks.scenes.data.annotations import (
    MAX_CLASSES,
    MAX_SNIFFED_FILES,
    AnnotationIndex,
    ImageAnnotation,
    complete_class_names,
    find_class_name_files,
    infer_split,
    parse_numbers,
    read_class_names,
    read_numbered_lines,
)
from pipeline.tasks.scenes.data.pairing import SPLIT_PRECEDENCE, ImageLists, get_stem, pair_label_files
from pipeline.tasks.scenes.data.yolo_config import YoloConfig, read_configs
from roadcraft.boxes import Detections
from roadcraft.errors import UserError

# A box may extend slightly past the image's edge. Larger values are pixels.
_MAX_NORMALIZED_COORDINATE = 1.5


def find_label_files(source: Source) -> dict[str, str]:
    """Maps the text files of `source` to their images, if a sample of them has YOLO labels or all are empty."""
    stems = {path: get_stem(path) for path in source.files if path.lower().endswith(".txt")}
    image_paths = pair_label_files(source, stems, source.image_paths) if stems else {}
    nonempty_files = [path for path in map(Path, image_paths) if path.is_file() and path.stat().st_size]
    sample = nonempty_files[:: 1 + len(nonempty_files) // MAX_SNIFFED_FILES]
    if any(map(_has_label_line, sample)):
        return image_paths
    # A stray empty file may have the stem of an image by coincidence.
    is_all_empty = 2 * len(image_paths) > len(source.image_paths) and not any(map(tables.read_first_lines, sample))
    return image_paths if is_all_empty else {}


def read_annotations(source: Source, image_paths: dict[str, str]) -> AnnotationIndex:
    """Reads `image_paths`, the result of `find_label_files`. An image beside a labeled one needs no label file.

    Raises:
        UserError: If a data.yaml is invalid, or two files list different class names.
    """
    configs = read_configs(source)
    class_names, diagnostics = _resolve_class_names(source, configs)
    keypoint_value_count = max((config.keypoint_value_count for config in configs), default=0)
    splits = _SplitResolver(source, configs, image_paths)
    used_files = {*(str(config.path) for config in configs), *find_class_name_files(source), *splits.list_files}

    label_paths = {image_path: path for path, image_path in image_paths.items()}
    unlabeled_images = _find_unlabeled_images(source, label_paths)
    # A label file whose image is missing is still reported.
    orphan_files = _find_unpaired_label_files(source, image_paths, used_files)
    used_files.update(image_paths, orphan_files)
    other_formats = find_sidecar_formats(source, unlabeled_images, used_files)

    annotations = []
    excluded_images = []
    unlabeled_names = []
    for path in sorted([*label_paths, *unlabeled_images, *orphan_files]):
        is_orphan = path in orphan_files
        name = source.get_display_name(path)
        split = infer_split(source, path) if is_orphan else splits.get_split(path)
        if split is None:
            excluded_images.append(name)
            used_files.add(path)
            continue
        annotation = ImageAnnotation(name, None if is_orphan else path, split, is_normalized=True)
        if path in label_paths:
            annotation.labels, annotation.error = _read_labels(
                source, label_paths[path], len(class_names), keypoint_value_count
            )
        elif path in other_formats:
            annotation.error = f"its labels are {other_formats[path]}, but those of the other images are YOLO text"
        elif not is_orphan:
            unlabeled_names.append(name)
        annotations.append(annotation)

    diagnostics += splits.diagnostics
    if excluded_images:
        message = f"In no split of {splits.config_names}: {format_images_by_directory(excluded_images)}."
        diagnostics.append(Diagnostic(message, "They are left out. To use them, add them.", tuple(excluded_images)))
    if unlabeled_names:
        listed = format_truncated_list(unlabeled_names, max_count=3)
        diagnostics.append(
            Diagnostic(
                f"No label file for {pluralize(len(unlabeled_names), 'image')} ({listed}).",
                "They count as containing no sign. Remove any that is not labelled yet.",
            )
        )
    if not any(annotation.labels.box_count or annotation.error for annotation in annotations):
        diagnostics.append(
            Diagnostic(
                f"{source.display_root} has {pluralize(len(image_paths), 'empty label file')}, and no box.",
                "If the images show signs, save the labels in the labeling tool and export them again.",
            )
        )
    elif not class_names:
        max_class_id = max(annotation.labels.class_ids.max(initial=0) for annotation in annotations)
        class_names = [str(class_id) for class_id in range(max_class_id + 1)]
        diagnostics.append(
            Diagnostic(
                f"The classes in {source.display_root} have only numbers.",
                "To name them, add a data.yaml with `names`, or a classes.txt with one name on each line.",
            )
        )
    return AnnotationIndex(annotations, class_names, sorted(used_files), diagnostics)


def _find_unlabeled_images(source: Source, label_paths: dict[str, str]) -> list[str]:
    """Returns the images beside labeled ones that have no label file, except copies with another suffix."""
    directories = {Path(path).parent for path in label_paths}
    labeled_stems = {path.rpartition(".")[0] for path in label_paths}
    return [
        path
        for path in source.image_paths
        if path.rpartition(".")[0] not in labeled_stems and Path(path).parent in directories
    ]


def _find_unpaired_label_files(source: Source, image_paths: dict[str, str], metadata_files: set[str]) -> set[str]:
    directories = {Path(path).parent for path in image_paths}
    known_files = metadata_files.union(image_paths)
    return {
        str(path)
        for path in source.find_files(".txt")
        if path.parent in directories and str(path) not in known_files and _has_label_line(path)
    }


def _parse_line(line: str) -> list[float] | None:
    """Returns a line's class id and the four or more numbers that follow it, or None if it is not a label."""
    is_space_separated = " " in line.replace(", ", ",") or "\t" in line
    numbers = parse_numbers(line.split() if is_space_separated else re.split("[,;]", line))
    if numbers is None or len(numbers) < 5 or numbers[0] not in range(MAX_CLASSES):
        return None
    return numbers


def _has_label_line(path: Path) -> bool:
    return any(_parse_line(line) for line in tables.read_first_lines(path))


def _select_coordinates(values: list[float], keypoint_value_count: int) -> list[float]:
    """Returns the box or the polygon among the `values` that follow a class id. Raises ValueError if there is none."""
    extra_count = len(values) - 4
    if keypoint_value_count:
        if extra_count not in (0, keypoint_value_count, keypoint_value_count + 1):
            raise ValueError(f"has {extra_count} numbers after its box, but `kpt_shape` gives {keypoint_value_count}")
        return values[:4]
    has_confidence = extra_count == 1 and 0 <= values[-1] <= 1
    # Each keypoint may have a third number, its visibility. No normalized coordinate is 2, which means visible.
    visibilities = set(values[6::3])
    has_keypoints = extra_count % 3 == 0 and 2 in visibilities and visibilities <= {0, 1, 2}
    if has_confidence or has_keypoints:
        return values[:4]
    if len(values) % 2:
        raise ValueError("is neither a box nor a polygon; pose labels need `kpt_shape` in data.yaml")
    return values


def _parse_label(line: str, class_count: int, keypoint_value_count: int) -> tuple[float, ...]:
    """Returns left, top, right, bottom and the class id. The message of its ValueError has the line as its subject."""
    numbers = _parse_line(line)
    if numbers is None:
        raise ValueError("is not a class and then x, y, width and height")
    class_id, *values = numbers
    coordinates = _select_coordinates(values, keypoint_value_count)
    if max(map(abs, coordinates)) > _MAX_NORMALIZED_COORDINATE:
        raise ValueError("has pixels, but YOLO coordinates are fractions of the image's size")
    if class_count and class_id >= class_count:
        raise ValueError(f"has the class {class_id:g}, but the last named class is {class_count - 1}")
    if len(coordinates) == 4:
        x, y, width, height = coordinates
        return x - width / 2, y - height / 2, x + width / 2, y + height / 2, class_id
    xs = coordinates[::2]
    ys = coordinates[1::2]
    return min(xs), min(ys), max(xs), max(ys), class_id


def _read_labels(
    source: Source, path: str, class_count: int, keypoint_value_count: int
) -> tuple[Detections, str | None]:
    """Returns the valid labels of one file, and the error of its last invalid line or None."""
    rows = []
    message = None
    for line_number, line in read_numbered_lines(source, path).items():
        try:
            rows.append(_parse_label(line, class_count, keypoint_value_count))
        except ValueError as error:
            message = f"line {line_number} of {source.get_display_name(path)} {error}"
    return Detections.from_rows(rows), message


def _resolve_class_names(source: Source, configs: list[YoloConfig]) -> tuple[list[str], list[Diagnostic]]:
    """Returns the class names on which all configs and name files agree; an empty list if there are no such files."""
    names_by_file = {path: read_class_names(source, path) for path in find_class_name_files(source)}
    names_by_file |= {str(config.path): config.class_names for config in configs}
    names_by_file = {source.get_display_name(path): names for path, names in names_by_file.items() if names}
    if len({tuple(names) for names in names_by_file.values()}) > 1:
        listed = format_truncated_list(names_by_file, " and ")
        raise UserError(f"{listed} name the classes differently; keep the correct one")
    file_name, names = next(iter(names_by_file.items()), ("", []))
    return complete_class_names(dict(enumerate(names)), file_name)


class _SplitResolver:
    """Assigns images to splits: as the configs state, else by lists such as val.txt, else by directory names.

    Attributes:
        config_names: The configs' names, for messages.
        list_files: The image lists that were read.
        diagnostics: The stated paths that have no images, and the assumptions made about the lists.
    """

    def __init__(self, source: Source, configs: list[YoloConfig], label_files: dict[str, str]) -> None:
        self._source = source
        self.config_names = format_truncated_list(source.get_display_name(config.path) for config in configs)
        self.diagnostics: list[Diagnostic] = []
        split_paths = [item for config in configs for item in self._resolve_split_paths(config)]
        split_paths.sort(key=lambda item: (len(item[0].parts), SPLIT_PRECEDENCE.index(item[1])))

        self._stated_splits: dict[str, SplitName] = {}
        for path, split in split_paths:
            self._stated_splits |= dict.fromkeys(source.get_images_under(path).values(), split)
        stated_lists = ImageLists(source, [(path, split) for path, split in split_paths if path.is_file()])
        self._stated_splits |= stated_lists.splits
        self._stated_split_names = set(self._stated_splits.values())

        named_lists = ImageLists.find_by_name(source, {*label_files, *stated_lists.paths})
        self._listed_splits = named_lists.splits
        self.list_files = [*stated_lists.paths, *named_lists.paths]
        self.diagnostics += [*stated_lists.diagnostics, *named_lists.diagnostics]

    def get_split(self, image_path: str) -> SplitName | None:
        """Returns the image's split, or None if it would be in a split that a config defines without it."""
        stated_split = self._stated_splits.get(image_path)
        listed_split = self._listed_splits.get(image_path)
        if stated_split == "train" and listed_split and listed_split not in self._stated_split_names:
            return listed_split
        if stated_split:
            return stated_split
        split = listed_split or infer_split(self._source, image_path)
        return None if split in self._stated_split_names else split

    def _resolve_split_paths(self, config: YoloConfig) -> list[tuple[Path, SplitName]]:
        resolved_paths = []
        missing_paths = []
        for split, split_path in config.split_paths:
            path = config.resolve_path(split_path, self._source.root)
            if path and (path.is_file() or self._source.get_images_under(path)):
                resolved_paths.append((path, split))
            # Roboflow states a test split even if the data set has none.
            elif split != "test":
                missing_paths.append(split_path)
        if missing_paths:
            config_name = self._source.get_display_name(config.path)
            message = f"Found no images at {format_truncated_list(missing_paths)}, which {config_name} states."
            self.diagnostics.append(Diagnostic(message, "Correct the path, or check the splits that were inferred."))
        return resolved_paths

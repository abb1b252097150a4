"""Indexes the labeled images of a sign data set by split, whatever its layout, and accounts for every other file."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.data import gtsrb
from pipeline.data.diagnostics import Diagnostic, format_truncated_list, pluralize
from pipeline.data.label_files import reject_unread_labels
from pipeline.data.paths import resolve_image_paths
from pipeline.data.sources import (
    PICKLE_SUFFIXES,
    TABLE_SUFFIXES,
    Source,
    open_source,
    read_image_size,
    report_unused_files,
)
from pipeline.data.splits import SplitName, find_split_directories, parse_split_name
from pipeline.data.tables import TableError
from pipeline.tasks.signs.data.class_directories import (
    DirectoryNode,
    build_directory_tree,
    find_class_directories,
    is_session_name,
)
from pipeline.tasks.signs.data.label_table import LabelTable, is_label_table, parse_class_key, read_label_table
from pipeline.tasks.signs.data.pickles import read_pickle
from roadcraft.errors import UserError

_SPLIT_PURPOSES: dict[SplitName, str] = {"train": "training", "valid": "validation", "test": "`evaluate`"}
_LABELING_HINT = (
    "An image's class comes from its directory or a CSV with `path` and `label` columns, not its file name."
)
_UNREAD_LABELS_HINT = (
    "Signs take one directory per class, or a CSV with `path` and `label` columns: if the images are cropped signs, "
    "move these files out of --data. Boxes are for --task=scenes, as Pascal VOC, COCO or YOLO labels"
)
_FRAME_SAMPLE_SIZE = 12
_MIN_FRAME_WIDTH = 160
_MIN_FRAME_ASPECT_RATIO = 1.3


class ImageRecord(NamedTuple):
    """A labeled image that has not been loaded yet."""

    name: str
    source: str | NDArray[np.uint8] | None  # A path, RGB pixels, or None if the file is missing.
    class_key: str
    track: str  # The same for all frames of one physical sign.


class _SourceState:
    """One of a data set's sources, and what indexing has established about it so far.

    Attributes:
        default_split: The split of the files for which neither a table nor a directory names one.
        labeled_splits: The splits for which the source has a label table or a pickle.
        table_keys: The class key that the source's tables give each image, by path.
    """

    def __init__(self, source: Source) -> None:
        self.source = source
        self.default_split: SplitName = "train"
        self.labeled_splits: set[SplitName] = set()
        self.table_keys: dict[str, str] = {}

    @cached_property
    def tree(self) -> DirectoryNode:
        return build_directory_tree(self.source.get_images_under(self.source.root))

    @cached_property
    def image_paths(self) -> set[str]:
        return set(self.source.image_paths)

    def find_directory_split(self, path: str) -> SplitName | None:
        """Returns the split that the directories above the file at `path` name, if any."""
        directory = self.source.get_relative_path(path).rpartition(os.sep)[0]
        if directory in self._directory_splits:
            return self._directory_splits[directory]
        for name in reversed(Path(directory).parts):
            if split := find_split_directories([name]).get(name):
                return split
        return None

    def is_image_stem(self, text: str) -> bool:
        """Returns whether `text` is an image's file name without its extension, and not also a directory's name."""
        return text.replace("\\", "/").rpartition("/")[2].lower() in self._image_stems

    @cached_property
    def _directory_splits(self) -> dict[str, SplitName | None]:
        return {node.path: split for node, split in self.tree.walk_tree()}

    @cached_property
    def _image_stems(self) -> set[str]:
        stems = {path.rpartition(os.sep)[2].rpartition(".")[0].lower() for path in self.source.image_paths}
        return stems - {parse_class_key(node.name).lower() for node, _ in self.tree.walk_tree()}


def has_sign_labels(location: str) -> bool:
    """Returns whether `location`, one value of --data, has a pickle, a label table or class directories."""
    source = open_source(location)
    return any(map(_has_sign_labels, [source, *_open_nested_archives(source)]))


def _has_sign_labels(source: Source) -> bool:
    state = _SourceState(source)
    return (
        bool(source.find_files(*PICKLE_SUFFIXES))
        or any(is_label_table(path, state.is_image_stem) for path in source.find_files(*TABLE_SUFFIXES))
        or (not source.single_file and any(find_class_directories(state.tree)))
    )


def _open_nested_archives(source: Source) -> list[Source]:
    """A directory with no images of its own stands for the zip archives in it."""
    if source.single_file or source.image_paths or source.find_files(*PICKLE_SUFFIXES):
        return []
    return source.open_archives()


class SignIndex:
    """The labeled images in a set of sources, by split.

    Args:
        sources: The paths of directories, archives, tables or pickles.
        preferred_split: The split that the caller will read if there is one.

    Attributes:
        class_names: The names that tables give the classes, by class key.
    """

    def __init__(self, sources: Sequence[str], preferred_split: SplitName) -> None:
        self.class_names: dict[str, str] = {}
        self._diagnostics: list[Diagnostic] = []
        self._records: dict[SplitName, list[ImageRecord]] = defaultdict(list)
        self._pickles: dict[SplitName, list[tuple[str, Path]]] = defaultdict(list)
        self._used_paths: set[str] = set()
        self._states = [_SourceState(source) for source in self._open_sources(sources)]
        self._assign_default_splits(preferred_split)
        self._add_tables()
        for state in self._states:
            self._add_pickles(state)
            self._add_class_directories(state)
        self._remove_split_overlap()

    def has_split(self, split: SplitName) -> bool:
        """Returns whether `split` has any labeled images."""
        return bool(self._records[split] or self._pickles[split])

    def read_records(self, split: SplitName) -> list[ImageRecord]:
        """Returns a new list of the labeled images in `split`, reading its pickles if it has any."""
        records = list(self._records[split])
        for display_name, path in self._pickles[split]:
            records.extend(_read_pickle_records(path, display_name))
        return records

    def list_unlabeled_images(self, split: SplitName) -> list[str]:
        """Returns the display names of the images in the directories of `split` that have no class."""
        return [
            state.source.get_display_name(path)
            for state in self._states
            for path in self._find_unused_images(state, split).values()
        ]

    def reject_unread_labels(self) -> None:
        """Raises UserError if any image has labels in a format that is not one of signs."""
        for state in self._states:
            reject_unread_labels(state.source, state.source.image_paths, self._used_paths, _UNREAD_LABELS_HINT)

    def collect_diagnostics(self, splits_read: Sequence[SplitName]) -> list[Diagnostic]:
        """Returns diagnostics for every guess, and for every file that is in none of `splits_read`."""
        diagnostics = list(self._diagnostics)
        for split in _SPLIT_PURPOSES:
            if split not in splits_read:
                diagnostics += self._report_skipped_split(split)
        sources = [state.source for state in self._states]
        return diagnostics + report_unused_files(sources, self._used_paths, _LABELING_HINT)

    def _report_skipped_split(self, split: SplitName) -> list[Diagnostic]:
        paths = self._get_image_paths(split)
        pickle_names = [name for name, _ in self._pickles[split]]
        if not paths and not pickle_names:
            return []
        image_names = [
            state.source.get_display_name(path)
            for state in self._states
            for path in state.source.files
            if path in paths
        ]
        contents = [f"{pluralize(len(image_names), 'image')} such as {image_names[0]}"] if image_names else []
        message = f"The {split} split is left out: {format_truncated_list([*contents, *pickle_names])}."
        return [Diagnostic(message, f"It is for {_SPLIT_PURPOSES[split]}.", (*image_names, *pickle_names))]

    def _open_sources(self, paths: Sequence[str]) -> Iterator[Source]:
        unique_sources = {(source.root, source.single_file): source for source in map(open_source, paths)}
        for source in unique_sources.values():
            yield source
            if archives := _open_nested_archives(source):
                self._used_paths.update(map(str, source.find_files(".zip")))
                yield from archives

    def _assign_default_splits(self, preferred_split: SplitName) -> None:
        # A single directory that is given for training is trained on, whatever its name.
        if len(self._states) == 1 and preferred_split == "train":
            return
        names = [state.source.display_root.absolute().name.removesuffix(".zip") for state in self._states]
        splits_by_name = find_split_directories(names)
        for state, name in zip(self._states, names, strict=True):
            state.default_split = splits_by_name.get(name, "train")

    def _add_tables(self) -> None:
        tables = [(state, path, table) for state in self._states for path, table in self._read_tables(state)]
        # A table whose images are under its own directory has priority over the other tables.
        unresolved_tables = []
        for state, path, table in tables:
            if not self._add_table(state, path, table):
                unresolved_tables.append((state, path, table))
        for state, path, table in unresolved_tables:
            self._add_table(state, path, table, search_everywhere=True)

    def _read_tables(self, state: _SourceState) -> Iterator[tuple[Path, LabelTable]]:
        """Yields the source's tables that label images, and records the class names in all of its tables."""
        source = state.source
        sibling_paths = []
        if source.single_file:
            # The class names may be beside a table or a pickle that is given by itself.
            csv_paths = sorted(source.root.glob("*.[cC][sS][vV]"))
            sibling_paths = [path for path in csv_paths if str(path) != source.single_file]
        for path in [*source.find_files(*TABLE_SUFFIXES), *sibling_paths]:
            if path.stem.lower() == "meta":
                continue
            display_name = source.get_display_name(path)
            try:
                table = read_label_table(path, display_name, state.is_image_stem)
            except TableError as error:
                raise UserError(f"{display_name}: {error}") from None
            for key, name in table.class_names.items():
                earlier_name = self.class_names.setdefault(key, name)
                if earlier_name != name:
                    raise UserError(
                        f"{display_name} names class {key} {name!r}, and another table {earlier_name!r}; keep one"
                    )
            if table.rows or table.class_names:
                self._used_paths.add(str(path))
            if path not in sibling_paths:
                self._diagnostics += table.diagnostics
                if table.rows:
                    yield path, table

    def _add_table(self, state: _SourceState, path: Path, table: LabelTable, search_everywhere: bool = False) -> bool:
        """Adds a record for each row of `table`, which was read from `path`.

        Returns:
            False, with nothing added, if none of the images is under the table's directory and `search_everywhere`
            is false.
        """
        explicit_split = parse_split_name(path.stem) or state.find_directory_split(str(path))
        split = explicit_split or state.default_split
        if search_everywhere:
            # The official test labels come in a separate zip, and other data sets keep theirs in a separate directory.
            candidates: dict[str, str] = {}
            for other_state in self._states:
                candidates |= self._find_unused_images(other_state, split)
            if explicit_split != "test":
                candidates = {name: image for name, image in candidates.items() if image in state.image_paths}
        else:
            candidates = state.source.get_images_under(path.parent)
        resolved_paths, diagnostics = resolve_image_paths(
            [row.path for row in table.rows],
            candidates,
            state.source.get_display_name(path),
            is_likely=lambda directory: parse_split_name(directory) == split,
        )
        if not resolved_paths and not search_everywhere:
            return False

        for row in table.rows:
            image_path = resolved_paths.get(row.path)
            name = row.path
            directory_split = None
            if image_path:
                owner = next(other for other in (state, *self._states) if image_path in other.image_paths)
                name = self._get_image_name(owner, image_path)
                state.table_keys[image_path] = row.class_key
                # A directory that is called "test" after its class is not a split.
                if not explicit_split and not parse_split_name(row.class_key):
                    directory_split = owner.find_directory_split(image_path)
            self._records[row.split or directory_split or split].append(_make_record(name, image_path, row.class_key))
            state.labeled_splits.add(row.split or split)
        self._used_paths.update(resolved_paths.values())
        self._diagnostics += diagnostics
        return True

    def _find_unused_images(self, state: _SourceState, split: SplitName) -> dict[str, str]:
        """Maps relative to actual paths for the images in the directories of `split` that have no record."""
        return {
            state.source.get_relative_path(path): path
            for path in state.source.image_paths
            if path not in self._used_paths and (state.find_directory_split(path) or state.default_split) == split
        }

    def _add_pickles(self, state: _SourceState) -> None:
        for path in state.source.find_files(*PICKLE_SUFFIXES):
            display_name = state.source.get_display_name(path)
            self._used_paths.add(str(path))
            # Users keep saved models and training histories beside their images.
            if not state.source.single_file and not find_split_directories([path.stem]):
                try:
                    read_pickle(path, display_name)
                except UserError as error:
                    hint = "That is expected for a saved model."
                    self._diagnostics.append(Diagnostic(f"Skipped: {error}.", hint, (display_name,)))
                    continue
            split = parse_split_name(path.stem) or state.find_directory_split(str(path)) or state.default_split
            self._pickles[split].append((display_name, path))
            state.labeled_splits.add(split)

    def _add_class_directories(self, state: _SourceState) -> None:
        """Adds a record for each unused image in a class directory.

        In a split that has a table, an image may be unlisted on purpose. There, only directories that the table does
        not mention are added, and only if the table's labels agree with the other directories' names.
        """
        if state.source.single_file:
            return
        directories = []
        agreements = []
        for node, split in find_class_directories(state.tree):
            key = parse_class_key(node.name)
            image_splits = {
                path: descendant_split or state.default_split
                for descendant, descendant_split in node.walk_tree(split)
                for path in descendant.image_paths
            }
            directories.append((node, key, image_splits))
            agreements += [state.table_keys[path] == key for path in image_splits if path in state.table_keys]
        tables_match_directories = bool(agreements) and all(agreements)

        unlisted_directories = []
        merged_directories = []
        added_keys: dict[str, str] = {}
        for node, key, image_splits in directories:
            is_new_class = tables_match_directories and state.table_keys.keys().isdisjoint(image_splits)
            added_splits = set()
            for path, split in image_splits.items():
                if path not in self._used_paths and (is_new_class or split not in state.labeled_splits):
                    self._records[split].append(_make_record(self._get_image_name(state, path), path, key))
                    self._used_paths.add(path)
                    added_keys[path] = key
                    added_splits.add(split)
            if added_splits & state.labeled_splits:
                unlisted_directories.append(node.path)
            if added_splits and node.children.keys() - node.child_splits.keys():
                merged_directories.append(node.path)
        if added_keys:
            self._validate_class_directories(state.source, added_keys)
        if unlisted_directories:
            listed = format_truncated_list(unlisted_directories)
            message = f"No table lists {listed}, so each was read as a class, like its sibling directories."
            self._diagnostics.append(Diagnostic(message, "Move away any that is not a class."))
        if merged_directories:
            listed = format_truncated_list(merged_directories)
            message = f"Each of {listed} was read as one class, including all of its subdirectories."
            hint = "If the subdirectories are the classes, pass their parent directory as --data."
            self._diagnostics.append(Diagnostic(message, hint))

    def _validate_class_directories(self, source: Source, keys_by_path: dict[str, str]) -> None:
        """Raises UserError if there is evidence that the directory names in `keys_by_path` are not classes."""
        reject_unread_labels(source, keys_by_path.keys(), self._used_paths, _UNREAD_LABELS_HINT)
        keys = sorted(set(keys_by_path.values()))
        listed = format_truncated_list(keys)
        if all(map(is_session_name, keys)):
            raise UserError(
                f"found no labels for the images in {source.display_root}, and the directory names {listed} are not "
                "classes. A recording needs its log, and scenes need their boxes. For cropped signs, name each "
                "directory after its class"
            )
        if frame_size := _find_frame_size(list(keys_by_path)):
            message = f"The images in {listed} are {frame_size[0]}x{frame_size[1]}, like whole frames of a camera."
            hint = "Each was read as one cropped sign, with its directory as its class. Crop them if they show more."
            self._diagnostics.append(Diagnostic(message, hint))

    def _remove_split_overlap(self) -> None:
        """Keeps each image in one split only, since one table may list every image and another the test images."""
        assigned_paths: set[str] = set()
        for split in reversed(_SPLIT_PURPOSES):
            paths = self._get_image_paths(split)
            if overlap := assigned_paths & paths:
                message = f"Listed twice: {pluralize(len(overlap), 'image')} of the {split} split."
                self._diagnostics.append(Diagnostic(message, "Each counts only in the other split that lists it."))
                self._records[split] = [record for record in self._records[split] if record.source not in overlap]
            assigned_paths |= paths

    def _get_image_paths(self, split: SplitName) -> set[str]:
        return {record.source for record in self._records[split] if isinstance(record.source, str)}

    def _get_image_name(self, state: _SourceState, path: str) -> str:
        return state.source.get_display_name(path) if len(self._states) > 1 else state.source.get_relative_path(path)


def _find_frame_size(image_paths: Sequence[str]) -> tuple[int, int] | None:
    """Returns the size that a sample of `image_paths` shares, if it is a camera frame's. Crops vary or are square."""
    sizes = set(filter(None, map(read_image_size, image_paths[:: 1 + len(image_paths) // _FRAME_SAMPLE_SIZE])))
    if len(sizes) != 1:
        return None
    [(width, height)] = sizes
    return (width, height) if width >= max(_MIN_FRAME_WIDTH, _MIN_FRAME_ASPECT_RATIO * height) else None


def _make_record(name: str, path: str | None, class_key: str) -> ImageRecord:
    frame_match = gtsrb.FRAME_NAME.fullmatch(name.rpartition(os.sep)[2])
    track = f"{class_key}/{frame_match[1]}" if frame_match else f"{name}/{class_key}"
    return ImageRecord(name, path, class_key, track)


def _read_pickle_records(path: Path, display_name: str) -> Iterator[ImageRecord]:
    """Yields a record per image. A pickle has no file names, but the frames of a track are consecutive in it."""
    images, labels = read_pickle(path, display_name)
    frame_counts: Counter[int] = Counter()
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        track = f"{path.name}/{label}/{frame_counts[label] // gtsrb.FRAMES_PER_TRACK}"
        yield ImageRecord(f"{path.name}[{index}]", image, str(label), track)
        frame_counts[label] += 1

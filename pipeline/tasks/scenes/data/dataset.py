"""A detection data set: reading it from GTSDB, COCO, YOLO or Pascal VOC labels, and splitting it by group.

A group is a set of scenes that may show the same location. Validation holds out entire groups, so that it contains no
near duplicate of a training scene.
"""

import enum
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pipeline.data.diagnostics import Diagnostic, InvalidImages, format_truncated_list, pluralize
from pipeline.data.duplicates import find_duplicates, report_duplicates
from pipeline.data.label_files import reject_unread_labels
from pipeline.data.sources import Source, open_source, report_unused_files, resolve_existing_path
from pipeline.data.splits import SplitName
from pipeline.tasks.scenes.data import coco, gtsdb, voc, yolo
from pipeline.tasks.scenes.data.annotations import (
    MAX_CLASSES,
    AnnotationIndex,
    ImageAnnotation,
    Scene,
    get_natural_sort_key,
    load_scene,
    remap_class_ids,
)
from pipeline.tasks.scenes.data.yolo_config import CONFIG_SUFFIXES, ConfiguredSource, open_configured_source
from roadcraft.boxes import compute_sizes
from roadcraft.concurrency import map_parallel
from roadcraft.errors import UserError
from roadcraft.images import PictureError

_SUPPORTED_LABELS = "Pascal VOC XML, COCO JSON, YOLO text files or a gt.txt"

# A segment is a run of scenes in name order: video frames and GTSDB's scenes are numbered in the order of the drive.
_MAX_SEGMENT_LENGTH = 10
_MIN_SEGMENT_COUNT = 20
# One of the 180,000 pairs of GTSDB's training scenes has a higher cosine similarity than this.
_NEAR_DUPLICATE_SIMILARITY = 0.8
_SIMILARITY_CHUNK_SIZE = 1024
# Roboflow names each augmented copy of an image NAME.rf.HASH.
_ROBOFLOW_SUFFIX = re.compile(r"\.rf\.[0-9a-f]+\.\w+$")
# Fewer signs cannot support a verdict, so a small --validation_share is raised, up to `_MAX_RAISED_FRACTION`.
_MIN_VALIDATION_SIGNS = 40
_MAX_RAISED_FRACTION = 0.25
_MIN_HELD_OUT_FRACTION = 0.05
_CALIBRATION_FRACTION = 0.08
_MIN_CALIBRATION_SIGNS = 20
# If this percentile of the signs' sizes is below the minimum, images are enlarged to bring it to the upscaled size.
_SMALL_SIGN_PERCENTILE = 5
_MIN_UNSCALED_SIGN_SIZE = 16
_UPSCALED_SIGN_SIZE = 22
_MAX_UPSCALE = 2.0


class UntrainableReason(enum.Enum):
    """Why a `DetectionDataset` cannot be trained on."""

    NO_TRAINING_SPLIT = enum.auto()
    NO_TRAINING_BOXES = enum.auto()
    NO_VALIDATION_BOXES = enum.auto()


@dataclass(frozen=True)
class DetectionDataset:
    """The valid, distinct scenes of one split. The training split includes the validation split, if there is one.

    Attributes:
        class_names: The name of each class id.
        scenes: The scenes, in the natural order of their names.
        in_validation_split: [scenes], whether the data set's own layout assigns a scene to validation.
        split: The split that was read.
        invalid_images: The images that were left out because they or their labels are invalid.
        diagnostics: What else the readers assumed or left out.
        other_split_sizes: The number of images in each split that was not read.
    """

    class_names: tuple[str, ...]
    scenes: list[Scene]
    in_validation_split: NDArray[np.bool_]
    split: SplitName
    invalid_images: InvalidImages
    diagnostics: list[Diagnostic]
    other_split_sizes: dict[SplitName, int]

    @cached_property
    def class_counts(self) -> NDArray[np.int64]:
        """The number of signs of each class."""
        return count_signs_by_class(self.scenes, len(self.class_names))

    @cached_property
    def sign_counts(self) -> NDArray[np.int64]:
        """The number of signs in each scene."""
        return np.array([scene.signs.box_count for scene in self.scenes], int)

    @cached_property
    def group_ids(self) -> NDArray[np.int64]:
        """The group of each scene."""
        return _compute_group_ids(self.scenes) if self.scenes else np.zeros(0, int)

    @cached_property
    def upscale(self) -> float:
        """The factor by which a detector of this data enlarges its input, so that it sees the small signs too."""
        sizes = [size for scene in self.scenes for size in compute_sizes(scene.signs.boxes).max(axis=1)]
        small_size = float(np.percentile(sizes, _SMALL_SIGN_PERCENTILE)) if sizes else math.inf
        if small_size >= _MIN_UNSCALED_SIGN_SIZE:
            return 1.0
        return round(min(_MAX_UPSCALE, _UPSCALED_SIGN_SIZE / small_size), 1)

    @property
    def has_dominant_group(self) -> bool:
        """Whether one group has so many of the signs that the others cannot make a useful validation set."""
        mask = _hold_out_groups(self.group_ids, self.sign_counts, _MAX_RAISED_FRACTION)
        return bool(self.sign_counts[mask].sum() <= _MIN_HELD_OUT_FRACTION * self.sign_counts.sum())

    def select_scenes(self, mask: NDArray[np.bool_]) -> "DetectionDataset":
        """Returns the subset of the scenes for which `mask` is True."""
        scenes = [scene for scene, is_selected in zip(self.scenes, mask, strict=True) if is_selected]
        return replace(self, scenes=scenes, in_validation_split=self.in_validation_split[mask])

    def compute_validation_mask(self, fraction: float) -> NDArray[np.bool_]:
        """Returns which scenes are for validation.

        They are the data set's own validation split, if that has a sign. Otherwise they are groups with about
        `fraction` of the signs, or segments if there is a dominant group.
        """
        if self.sign_counts[self.in_validation_split].any():
            return self.in_validation_split
        min_fraction = min(_MAX_RAISED_FRACTION, _MIN_VALIDATION_SIGNS / max(1, self.sign_counts.sum()))
        return self._hold_out_fraction(max(fraction, min_fraction))

    def compute_calibration_mask(self) -> NDArray[np.bool_]:
        """Returns the scenes to hold out for calibration: none if too few would be, and never most of a class."""
        mask = np.zeros(len(self.scenes), bool)
        if _CALIBRATION_FRACTION * self.sign_counts.sum() >= _MIN_CALIBRATION_SIGNS:
            mask = self._hold_out_fraction(_CALIBRATION_FRACTION)
        depleted_ids = np.flatnonzero(2 * self.select_scenes(mask).class_counts > self.class_counts)
        return mask & np.array([not np.isin(scene.signs.class_ids, depleted_ids).any() for scene in self.scenes], bool)

    def _hold_out_fraction(self, fraction: float) -> NDArray[np.bool_]:
        group_ids = _compute_segment_ids(len(self.scenes)) if self.has_dominant_group else self.group_ids
        return _hold_out_groups(group_ids, self.sign_counts, fraction)

    def find_untrainable_reason(self) -> UntrainableReason | None:
        """Returns why this data set cannot be trained on, or None if it can."""
        if self.split != "train":
            return UntrainableReason.NO_TRAINING_SPLIT
        if not self.sign_counts[~self.in_validation_split].any():
            return UntrainableReason.NO_TRAINING_BOXES
        if not self.compute_validation_mask(_MAX_RAISED_FRACTION).any():
            return UntrainableReason.NO_VALIDATION_BOXES
        return None


def count_signs_by_class(scenes: Sequence[Scene], class_count: int) -> NDArray[np.int64]:
    """Returns the number of signs of each class in `scenes`, [class_count]."""
    class_ids = np.concatenate([np.zeros(0, int), *(scene.signs.class_ids for scene in scenes)])
    return np.bincount(class_ids, minlength=class_count)


def _compute_segment_ids(scene_count: int) -> NDArray[np.int64]:
    segment_length = np.clip(scene_count // _MIN_SEGMENT_COUNT, 1, _MAX_SEGMENT_LENGTH)
    return np.arange(scene_count) // segment_length


def _iterate_near_duplicate_masks(scenes: Sequence[Scene]) -> Iterator[NDArray[np.bool_]]:
    """Yields, for each scene, a mask of the scenes that look like it or are Roboflow copies of the same image."""
    descriptors = np.stack([scene.descriptor for scene in scenes])
    _, original_ids = np.unique([_get_original_name(scene.name) for scene in scenes], return_inverse=True)
    for start in range(0, len(scenes), _SIMILARITY_CHUNK_SIZE):
        chunk = slice(start, start + _SIMILARITY_CHUNK_SIZE)
        is_similar = descriptors[chunk] @ descriptors.T > _NEAR_DUPLICATE_SIMILARITY
        yield from is_similar | (original_ids[chunk, None] == original_ids)


def _get_original_name(name: str) -> str:
    """Returns the name that the Roboflow copies of one image share in every directory, or else `name`."""
    original_name, copy_count = _ROBOFLOW_SUFFIX.subn("", Path(name).name)
    return original_name if copy_count else name


def _compute_group_ids(scenes: Sequence[Scene]) -> NDArray[np.int64]:
    """Merges the segments that contain near duplicates of each other."""
    group_ids = _compute_segment_ids(len(scenes))
    for is_related in _iterate_near_duplicate_masks(scenes):
        related_ids = group_ids[is_related]
        group_ids[np.isin(group_ids, related_ids)] = related_ids.min()
    return group_ids


def _remove_validation_leakage(dataset: DetectionDataset) -> DetectionDataset:
    """Leaves out the scenes of the data set's own validation split that are near duplicates of training scenes.

    If they have most of its signs, the split is dissolved, so that groups are held out. If there is a dominant group,
    no split would be better, and it is kept.
    """
    in_validation_split = dataset.in_validation_split
    if not in_validation_split.any():
        return dataset
    masks = _iterate_near_duplicate_masks(dataset.scenes)
    is_leaked = in_validation_split & [(mask & ~in_validation_split).any() for mask in masks]
    if not is_leaked.any():
        return dataset

    names = tuple(dataset.scenes[index].name for index in np.flatnonzero(is_leaked))
    message = (
        f"Near duplicates of training scenes: {len(names):,} of the validation split's "
        f"{in_validation_split.sum():,} ({format_truncated_list(names, max_count=3)})."
    )
    if 2 * dataset.sign_counts[is_leaked].sum() <= dataset.sign_counts[in_validation_split].sum():
        diagnostic = Diagnostic(message, "They are left out, since they would inflate the metrics.", names)
        dataset = dataset.select_scenes(~is_leaked)
    elif dataset.has_dominant_group:
        diagnostic = Diagnostic(message, "The metrics hold for that location only. Add scenes from others.")
    else:
        diagnostic = Diagnostic(message, "Entire locations are held out in place of that split.")
        dataset = replace(dataset, in_validation_split=np.zeros_like(in_validation_split))
    return replace(dataset, diagnostics=[*dataset.diagnostics, diagnostic])


def _hold_out_groups(
    group_ids: NDArray[np.int64], sign_counts: NDArray[np.int64], fraction: float
) -> NDArray[np.bool_]:
    """Returns a mask of entire groups that have about `fraction` of the signs, and at most half of them.

    The mask does not depend on --seed. It is all False if no such groups contain a sign.
    """
    total = sign_counts.sum()
    mask = np.zeros(len(group_ids), bool)
    for group_id in np.random.default_rng(0).permutation(np.unique(group_ids)):
        if sign_counts[mask].sum() >= fraction * total:
            break
        extended_mask = mask | (group_ids == group_id)
        if 2 * sign_counts[extended_mask].sum() <= total:
            mask = extended_mask
    return mask if sign_counts[mask].any() else np.zeros_like(mask)


def has_box_labels(location: str) -> bool:
    """Returns whether `location`, one value of --data, is a data.yaml or has labels in a supported format."""
    source = _open_source(location)
    if isinstance(source, ConfiguredSource) and source.config:
        return True
    return any(reader.find_label_files(source) for reader in (gtsdb, coco, yolo, voc))


def read_scenes(locations: Sequence[str], splits: Sequence[SplitName]) -> DetectionDataset:
    """Reads one split of a detection data set.

    Args:
        locations: The values of --data.
        splits: The splits in order of preference. If the data has none of them, the first that it has is read.

    Raises:
        UserError: If there are no labels, or a label file is invalid.
    """
    if not locations:
        raise UserError(f"--data is empty; {gtsdb.DOWNLOAD_HINT}")
    sources = [_open_source(location) for location in locations]
    index = _merge_indexes([index for source in sources for index in _read_indexes(source)])
    if not index.annotations:
        raise UserError(f"the labels in {', '.join(locations)} list no image")

    split_sizes = Counter(annotation.split for annotation in index.annotations)
    split = next(name for name in (*splits, *split_sizes) if split_sizes[name])
    included_splits = ("train", "valid") if split == "train" else (split,)
    annotations = [annotation for annotation in index.annotations if annotation.split in included_splits]
    annotations.sort(key=lambda annotation: get_natural_sort_key(annotation.name))

    scenes = []
    in_validation_split = []
    errors = {}
    for annotation, result in zip(annotations, map_parallel(_try_load_scene, annotations, chunk_size=16), strict=True):
        if isinstance(result, PictureError):
            errors[annotation.name] = str(result)
        else:
            scenes.append(result)
            in_validation_split.append(annotation.split != split)

    originals = _find_duplicate_scenes(scenes, in_validation_split)
    original_names = {scenes[duplicate].name: scenes[original].name for duplicate, original in originals.items()}
    used_files = {annotation.path for annotation in index.annotations if annotation.path} | set(index.used_files)
    dataset = DetectionDataset(
        class_names=tuple(index.class_names),
        scenes=scenes,
        in_validation_split=np.array(in_validation_split, bool),
        split=split,
        invalid_images=InvalidImages(len(annotations), errors),
        diagnostics=[
            *index.diagnostics,
            *report_duplicates(original_names, "Only the first is used, with its boxes."),
            *_report_unread_label_files(sources, used_files),
            *report_unused_files(sources, used_files, "No labels refer to them."),
        ],
        other_split_sizes={name: size for name, size in split_sizes.items() if name not in included_splits},
    )
    return _remove_validation_leakage(dataset.select_scenes(~np.isin(np.arange(len(scenes)), list(originals))))


def _open_source(location: str) -> Source:
    """A data.yaml stands for its data set, and a file in `annotations` has its images beside that directory."""
    path = resolve_existing_path(location)
    if path.is_file() and path.suffix.lower() in CONFIG_SUFFIXES:
        return open_configured_source(path)
    source = open_source(location)
    if source.single_file and source.root.name.lower() == "annotations":
        return Source(source.root.parent, source.root.parent, source.single_file)
    return source


def _read_indexes(source: Source) -> list[AnnotationIndex]:
    """Reads one format only, because a directory that has several formats has the same labels in each."""
    yolo_files = yolo.find_label_files(source)
    if not (yolo_files and isinstance(source, ConfiguredSource)):
        if label_files := gtsdb.find_label_files(source):
            return [gtsdb.read_annotations(source, path) for path in label_files]
        if label_files := coco.find_label_files(source):
            return [coco.read_annotations(source, path) for path in label_files]
    if yolo_files:
        return [yolo.read_annotations(source, yolo_files)]
    if voc_files := voc.find_label_files(source):
        return [voc.read_annotations(source, voc_files)]
    reject_unread_labels(source, source.image_paths, (), f"Export them as {_SUPPORTED_LABELS}, beside their images")
    raise UserError(
        f"found no images with boxes in {source.single_file or source.display_root}. Scenes need {_SUPPORTED_LABELS}: "
        "give the directory that contains both the images and the labels"
    )


def _merge_indexes(indexes: Sequence[AnnotationIndex]) -> AnnotationIndex:
    """Concatenates `indexes`. Classes with the same name get one id, in order of first appearance."""
    class_names = list(dict.fromkeys(name for index in indexes for name in index.class_names))
    if len(class_names) > MAX_CLASSES:
        raise UserError(f"the data has {len(class_names):,} classes; the limit is {MAX_CLASSES:,}")
    merged = AnnotationIndex(annotations=[], class_names=class_names, used_files=[], diagnostics=[])
    for index in indexes:
        new_ids = np.array([class_names.index(name) for name in index.class_names], np.int64)
        for annotation in index.annotations:
            merged.annotations.append(remap_class_ids(annotation, new_ids))
        merged.used_files += index.used_files
        merged.diagnostics += [item for item in index.diagnostics if item not in merged.diagnostics]
    return merged


def _try_load_scene(annotation: ImageAnnotation) -> Scene | PictureError:
    try:
        return load_scene(annotation)
    except PictureError as error:
        return error


def _find_duplicate_scenes(scenes: Sequence[Scene], in_validation_split: Sequence[bool]) -> dict[int, int]:
    """Maps the index of each duplicate to that of the scene that is kept, which is a training scene if any is."""
    order = sorted(range(len(scenes)), key=lambda index: in_validation_split[index])
    originals = find_duplicates(scenes[index].digest for index in order)
    return dict(sorted((order[duplicate], order[original]) for duplicate, original in originals.items()))


def _report_unread_label_files(sources: Sequence[Source], used_files: set[str]) -> list[Diagnostic]:
    unread_files = tuple(
        source.get_display_name(path)
        for source in sources
        for path in source.find_files(".json", ".xml")
        if str(path) not in used_files
    )
    if not unread_files:
        return []
    listed = format_truncated_list((Path(name).name for name in unread_files), max_count=3)
    message = f"Not read: {pluralize(len(unread_files), 'file')} ({listed})."
    return [Diagnostic(message, "If they are labels to be used, convert them or give them as --data.", unread_files)]

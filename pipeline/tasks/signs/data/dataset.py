"""The sign classification data set, and its reader.

`read_signs` accepts the official GTSRB download, Kaggle's layout, Udacity's pickles, a label table, or one directory
per class. It validates every image, and keeps the images in memory or, if they are too large for that, on disk.
"""

import dataclasses
import enum
import threading
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pipeline.data import gtsrb
from pipeline.data.class_names import match_class_names
from pipeline.data.diagnostics import Diagnostic, InvalidImages, format_truncated_list, pluralize
from pipeline.data.duplicates import compute_digest, find_duplicates, report_duplicates
from pipeline.data.sources import format_images_by_directory
from pipeline.data.splits import SplitName
from pipeline.tasks.signs.data.classes import build_class_mapping
from pipeline.tasks.signs.data.index import ImageRecord, SignIndex
from roadcraft.concurrency import map_parallel
from roadcraft.errors import UserError
from roadcraft.filesystem import create_temp_directory
from roadcraft.images import PictureError, encode_thumbnail, load_thumbnail, read_image_bytes

# All of GTSRB as PNG fits within this limit, and trains faster from memory.
MAX_BYTES_IN_MEMORY = 256 * 10**6
_MIN_VALIDATION_TRACKS = 50
_SMALL_DATASET_VALIDATION_DIVISOR = 6


class UntrainableReason(enum.Enum):
    """Why a data set cannot be trained on."""

    NO_TRAINING_SPLIT = enum.auto()
    SINGLE_CLASS = enum.auto()
    NO_VALIDATION_TRACKS = enum.auto()

    def format_message(self, split: SplitName) -> str:
        """Returns the reason as a clause about a data set of which `split` was read."""
        match self:
            case UntrainableReason.NO_TRAINING_SPLIT:
                return f"it has only a {split} split"
            case UntrainableReason.SINGLE_CLASS:
                return "the data has one class; give a directory with a subdirectory for each class"
            case UntrainableReason.NO_VALIDATION_TRACKS:
                return "no class has two different signs, so there is no validation set; add images"


@dataclass(frozen=True)
class ClassificationDataset:
    """Labeled images of cropped signs. Each array has one element per image.

    Attributes:
        class_names: The class names, indexed by class id.
        names: The names by which messages refer to the images.
        images: JPEG or PNG images: all bytes, or all paths if `is_on_disk`.
        labels: The class ids.
        tracks: The track ids. The frames of one physical sign share an id.
        in_validation_split: True for the images that the data set itself assigns to validation.
        split: The split that was read.
        invalid_images: The images that were skipped because they are missing or cannot be decoded.
        diagnostics: The reader's guesses, and whatever else it skipped.
        base_class_count: The number of leading classes that come from a base model, and so need no images.
    """

    class_names: tuple[str, ...]
    names: NDArray[np.object_]
    images: NDArray[np.object_]
    labels: NDArray[np.int64]
    tracks: NDArray[np.int64]
    in_validation_split: NDArray[np.bool_]
    split: SplitName
    invalid_images: InvalidImages
    diagnostics: list[Diagnostic] = field(default_factory=list)
    base_class_count: int = 0

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def is_on_disk(self) -> bool:
        return len(self) > 0 and isinstance(self.images[0], str)

    @property
    def has_added_classes(self) -> bool:
        """Whether the classes are those of a base model, followed by at least one more."""
        return 0 < self.base_class_count < len(self.class_names)

    def read_image(self, index: int) -> bytes:
        """Returns the JPEG or PNG bytes of the image at `index`."""
        return read_image_bytes(self.images[index]) if self.is_on_disk else self.images[index]

    def select_rows(self, rows: NDArray[Any]) -> "ClassificationDataset":
        """Returns the subset for `rows`, which is a boolean mask or an array of indices."""
        columns: dict[str, Any] = {
            name: value[rows] for name, value in vars(self).items() if isinstance(value, np.ndarray)
        }
        return dataclasses.replace(self, **columns)

    def prepend_classes(self, base_names: Sequence[str]) -> "ClassificationDataset":
        """Returns a relabeled copy in which a base model's classes come first, with that model's ids and names."""
        class_ids = np.array(match_class_names(base_names, self.class_names))
        added_names = [
            name for name, class_id in zip(self.class_names, class_ids, strict=True) if class_id >= len(base_names)
        ]
        return dataclasses.replace(
            self,
            class_names=(*base_names, *added_names),
            labels=class_ids[self.labels],
            base_class_count=len(base_names),
        )

    def counts(self) -> NDArray[np.int64]:
        """Returns the number of images of each class, indexed by class id."""
        return np.bincount(self.labels, minlength=len(self.class_names))

    def find_untrainable_reason(self) -> UntrainableReason | None:
        """Returns why the data set cannot be trained on, or None if it can."""
        if self.split != "train":
            return UntrainableReason.NO_TRAINING_SPLIT
        training_counts = self.select_rows(~self.in_validation_split).counts()
        if self.base_class_count + np.count_nonzero(training_counts[self.base_class_count :]) < 2:
            return UntrainableReason.SINGLE_CLASS
        track_labels = np.unique(np.stack([self.labels, self.tracks]), axis=1)[0]
        if not self.in_validation_split.any() and np.bincount(track_labels).max() < 2:
            return UntrainableReason.NO_VALIDATION_TRACKS
        return None

    def validate_trainable(self) -> None:
        """Raises UserError if the data set cannot be trained on."""
        if reason := self.find_untrainable_reason():
            raise UserError(reason.format_message(self.split))

    def make_validation_mask(self, validation_fraction: float) -> NDArray[np.bool_]:
        """Returns a mask of the validation images, which does not depend on the run's seed.

        The data set's own validation split is used if it has one. Otherwise `validation_fraction` of each class's
        tracks is selected, and a class for which that rounds to zero trains on all of its tracks. If that selects
        fewer than _MIN_VALIDATION_TRACKS in total, every class contributes a sixth of its tracks, and at least one,
        but keeps one for training.

        Raises:
            UserError: If the data set cannot be trained on.
        """
        self.validate_trainable()
        if self.in_validation_split.any():
            return self.in_validation_split
        tracks_by_class = [np.unique(self.tracks[self.labels == label]) for label in np.unique(self.labels)]
        track_counts = np.array([len(tracks) for tracks in tracks_by_class])
        validation_counts = np.round(validation_fraction * track_counts).astype(int)
        if validation_counts.sum() < _MIN_VALIDATION_TRACKS:
            min_counts = np.maximum(1, track_counts // _SMALL_DATASET_VALIDATION_DIVISOR)
            validation_counts = np.minimum(track_counts - 1, np.maximum(validation_counts, min_counts))
        rng = np.random.default_rng(0)
        validation_tracks = [
            rng.permutation(tracks)[:count] for tracks, count in zip(tracks_by_class, validation_counts, strict=True)
        ]
        return np.isin(self.tracks, np.concatenate(validation_tracks))


def read_signs(
    sources: Sequence[str], splits: Sequence[SplitName], model_names: Sequence[str] = ()
) -> ClassificationDataset:
    """Reads one split of a sign data set, without its invalid and duplicate images.

    Args:
        sources: The directories, archives, tables or pickles that make up the data set.
        splits: The acceptable splits, in order of preference. "train" includes the data's validation split.
        model_names: A model's class names. If there are any, the labels are that model's class ids.

    Raises:
        UserError: If `sources` has no labeled images in any of `splits`, or cannot be read.
    """
    if not sources:
        raise UserError(f"--data is empty; {gtsrb.DOWNLOAD_HINT}")
    index = SignIndex(sources, splits[0])
    split = _select_split(index, sources, splits)
    records = index.read_records(split)
    validation_start = len(records)
    splits_read = [split]
    if split == "train":
        records += index.read_records("valid")
        splits_read.append("valid")

    classes = build_class_mapping(records, index.class_names, model_names)
    labels = [classes.ids_by_key[record.class_key] for record in records]
    image_names = [record.name for record in records]
    images = _ImageLoader(records).load_images()
    errors = {name: image.error for name, image in zip(image_names, images, strict=True) if image.error is not None}
    keep_mask, duplicate_diagnostics = _deduplicate_images(image_names, images, labels)
    dataset = ClassificationDataset(
        class_names=classes.class_names,
        names=np.array(image_names, object),
        images=np.array([image.content for image in images], object),
        labels=np.array(labels),
        tracks=np.unique(np.array([record.track for record in records], object), return_inverse=True)[1],
        in_validation_split=np.arange(len(records)) >= validation_start,
        split=split,
        invalid_images=InvalidImages(len(set(image_names)), errors),
        diagnostics=[*index.collect_diagnostics(splits_read), *classes.diagnostics, *duplicate_diagnostics],
    )
    return dataset.select_rows(keep_mask)


def _select_split(index: SignIndex, sources: Sequence[str], splits: Sequence[SplitName]) -> SplitName:
    """Returns the first of `splits` that has labeled images."""
    split = next(filter(index.has_split, splits), None)
    lacks_test_labels = splits[0] == "test" and split not in ("test", "valid")
    if lacks_test_labels and (unlabeled := index.list_unlabeled_images("test")):
        raise UserError(
            f"the test images have no labels: {format_images_by_directory(unlabeled)}. Add their label table, which "
            "for GTSRB is in GTSRB_Final_Test_GT.zip or is Test.csv, or sort them into one directory per class"
        )
    if split is None:
        index.reject_unread_labels()
        expected = f"{splits[0]} images" if len(splits) == 1 else "images"
        details = " ".join(map(str, index.collect_diagnostics(())))
        hint = details or "Give a recording, or a directory with one subdirectory per class"
        raise UserError(f"found no labeled {expected} in {', '.join(sources)}. {hint}")
    return split


class _LoadedImage(NamedTuple):
    content: bytes | str | None = None  # A JPEG or PNG, or the path of one.
    digest: bytes | None = None
    error: str | None = None  # Why the image is invalid. It then has no content and no digest.


class _ImageLoader:
    """Validates and downscales images in parallel, and spills them to disk if they exceed MAX_BYTES_IN_MEMORY."""

    def __init__(self, records: Sequence[ImageRecord]) -> None:
        self._records = records
        self._total_bytes = 0
        self._lock = threading.Lock()
        self._unmodified_indices: set[int] = set()

    def load_images(self) -> list[_LoadedImage]:
        """Returns one result per record. The valid ones either all hold bytes or all hold paths."""
        images = map_parallel(self._load_image, range(len(self._records)), chunk_size=64)
        # The images that were loaded before the limit was reached are still in memory.
        return [self._spill_if_over_limit(index, image) for index, image in enumerate(images)]

    def _load_image(self, index: int) -> _LoadedImage:
        source = self._records[index].source
        if source is None:
            return _LoadedImage(error="missing")
        try:
            if isinstance(source, str):
                file_content = read_image_bytes(source)
                content = load_thumbnail(file_content)
                if content is file_content:
                    self._unmodified_indices.add(index)
            else:
                content = encode_thumbnail(Image.fromarray(source))
        except PictureError as error:
            return _LoadedImage(error=str(error))
        with self._lock:
            self._total_bytes += len(content)
        return self._spill_if_over_limit(index, _LoadedImage(content, compute_digest(content)))

    def _spill_if_over_limit(self, index: int, image: _LoadedImage) -> _LoadedImage:
        if self._total_bytes <= MAX_BYTES_IN_MEMORY or not isinstance(image.content, bytes):
            return image
        if index in self._unmodified_indices:
            return image._replace(content=str(self._records[index].source))
        with self._lock:
            path = self._spill_directory / str(index)
        path.write_bytes(image.content)
        return image._replace(content=str(path))

    @cached_property
    def _spill_directory(self) -> Path:
        return create_temp_directory()


def _deduplicate_images(
    names: Sequence[str], images: Sequence[_LoadedImage], labels: Sequence[int]
) -> tuple[NDArray[np.bool_], list[Diagnostic]]:
    """Returns a mask of the valid images that duplicate no earlier image of their class, and diagnostics."""
    keys = [(image.digest, label) if image.digest else None for image, label in zip(images, labels, strict=True)]
    originals = find_duplicates(keys)
    keep_mask = np.array([key is not None and index not in originals for index, key in enumerate(keys)], bool)
    diagnostics = report_duplicates(
        {names[duplicate]: names[original] for duplicate, original in originals.items()},
        "They count once. A duplicate would leak into the validation set.",
    )

    names_by_digest = defaultdict(list)
    for index in np.flatnonzero(keep_mask).tolist():
        names_by_digest[images[index].digest].append(names[index])
    if conflicts := [" and ".join(group[:3]) for group in names_by_digest.values() if len(group) > 1]:
        examples = format_truncated_list(conflicts, "; ", 3)
        message = f"In more than one class: {pluralize(len(conflicts), 'image')} ({examples})."
        diagnostics.append(Diagnostic(message, "An image can have only one class; remove the mislabeled copies."))
    return keep_mask, diagnostics

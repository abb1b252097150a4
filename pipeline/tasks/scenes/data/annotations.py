"""The records that annotation readers produce, the helpers that they share, and loading an annotated image.

A reader returns an `AnnotationIndex` without opening any image. `load_scene` then validates one `ImageAnnotation`
against its image, and returns a `Scene`.
"""

import io
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pipeline.data import tables
from pipeline.data.class_names import make_unique_names
from pipeline.data.diagnostics import Diagnostic, format_truncated_list
from pipeline.data.duplicates import compute_digest
from pipeline.data.sources import Source
from pipeline.data.splits import SplitName, find_split_directories
from roadcraft.boxes import Detections, compute_areas, compute_sizes
from roadcraft.errors import UserError
from roadcraft.images import EncodedImage, PictureError, load_full_image

MAX_CLASSES = 1000
# The class id of a region, such as a COCO crowd, in which a detection is neither a true nor a false positive.
IGNORE_LABEL = -1
MAX_SNIFFED_FILES = 200

_CLASS_NAME_FILE_SUFFIXES = ("classes.txt", "_darknet.labels", ".names")
_MIN_BOX_SIZE = 2
_MAX_COORDINATE = 10**9
_MIN_FRACTION_IN_IMAGE = 0.3
_ASPECT_RATIO_TOLERANCE = 0.02
_DIGEST_BYTES = 8
_DESCRIPTOR_SIZE = (32, 20)


@dataclass
class ImageAnnotation:
    """The labels of one image, as its label file states them.

    Attributes:
        name: The image's path as it is shown to the user.
        path: The image's file, or None if it is missing.
        split: The split that the image belongs to.
        labels: The boxes. Their class ids index `AnnotationIndex.class_names`, or are `IGNORE_LABEL`.
        region_class_ids: The class of each box with `IGNORE_LABEL`, in order.
        is_normalized: Whether the boxes are in fractions of the image's width and height, and not in pixels.
        declared_size: The image's width and height, if the label file states them.
        error: Why the labels cannot be used, or None if they can.
    """

    name: str
    path: str | None
    split: SplitName
    labels: Detections = field(default_factory=lambda: Detections.from_rows([]))
    region_class_ids: tuple[int, ...] = ()
    is_normalized: bool = False
    declared_size: tuple[int, int] | None = None
    error: str | None = None


@dataclass
class AnnotationIndex:
    """A reader's result: the annotations, their class names, the files it accounts for, and what it had to assume."""

    annotations: list[ImageAnnotation]
    class_names: list[str]
    used_files: list[str]
    diagnostics: list[Diagnostic]


@dataclass(frozen=True)
class Scene:
    """An image with validated labels.

    Attributes:
        name: The image's path as it is shown to the user.
        path: The image's file.
        size: The width and height of the upright image.
        labels: The boxes, in pixels of `size`.
        digest: A hash of the image's bytes, which identifies duplicates and seeds the scene's tiles.
        descriptor: A perceptual descriptor of unit length. Images of one location have a high cosine similarity.
        exif_transposed: Whether the image was transposed according to its EXIF orientation.
        region_class_ids: The class of each ignored region in `labels`, in order. Only evaluation distinguishes them.
    """

    name: str
    path: str
    size: tuple[int, int]
    labels: Detections
    digest: int
    descriptor: NDArray[np.float32]
    exif_transposed: bool = False
    region_class_ids: tuple[int, ...] = ()

    @property
    def signs(self) -> Detections:
        """The labels without the ignored regions."""
        return self.labels.select_rows(self.labels.class_ids != IGNORE_LABEL)

    def load_image(self) -> EncodedImage:
        """Reads the image as the detector receives it: upright, and downscaled if it is very large."""
        return load_full_image(self.path)

    def rescale_labels(self, size: tuple[int, int]) -> "Scene":
        """Returns the scene with its labels in the pixels of a copy of the image that has `size`."""
        return replace(self, size=size, labels=self.labels.rescale_boxes(self.size, size))


_Labeled = TypeVar("_Labeled", ImageAnnotation, Scene)


def _read_lines(source: Source, path: str | Path) -> list[str]:
    try:
        return tables.read_lines(Path(path))
    except tables.TableError as error:
        raise UserError(f"cannot read {source.get_display_name(path)}: {error}") from None


def read_numbered_lines(source: Source, path: str | Path) -> dict[int, str]:
    """Returns the stripped lines of a text file by line number, without blank lines and comments."""
    return {
        line_number: line.strip()
        for line_number, line in enumerate(_read_lines(source, path), start=1)
        if line.strip(tables.PADDING) and not tables.is_comment(line)
    }


def parse_numbers(cells: Sequence[str]) -> list[float] | None:
    """Returns `cells` as floats, or None unless all are finite numbers. Some labeling tools write decimal commas."""
    try:
        numbers = [float(cell.replace(",", ".")) for cell in cells]
    except ValueError:
        return None
    return numbers if all(map(math.isfinite, numbers)) else None


def parse_image_size(width: object, height: object) -> tuple[int, int] | None:
    """Returns the size that a label file declares, or None if it is a placeholder, such as 0 or NaN."""
    numbers = parse_numbers([str(width), str(height)])
    if numbers is None or not all(1 <= number <= _MAX_COORDINATE for number in numbers):
        return None
    return int(numbers[0]), int(numbers[1])


def clean_class_name(name: str) -> str:
    """Returns `name` with single spaces, and without the NULs and lone surrogates that JSON and YAML can escape."""
    return " ".join(name.replace("\0", "").encode(errors="ignore").decode().split())


def find_class_name_files(source: Source) -> list[str]:
    """Returns the files of `source`, such as classes.txt, that have one class name on each line."""
    return [path for path in source.files if path.lower().endswith(_CLASS_NAME_FILE_SUFFIXES)]


def read_class_names(source: Source, path: str) -> list[str]:
    """Reads a file that has one class name on each line. A blank line before the last name is an id without one."""
    names = [line.strip() if line.strip(tables.PADDING) else "" for line in _read_lines(source, path)]
    names = [name for name in names if not tables.is_comment(name)]
    while names and not names[-1]:
        names.pop()
    return names


def complete_class_names(
    names_by_id: Mapping[int, str] | Mapping[str, str], file_name: str
) -> tuple[list[str], list[Diagnostic]]:
    """Returns a distinct, non-empty name for each class id that the file `file_name` lists, and diagnostics."""
    clean_names = {str(key): clean_class_name(name) for key, name in names_by_id.items()}
    names, diagnostics = make_unique_names({key: name or key for key, name in clean_names.items()})
    if unnamed_ids := [key for key, name in clean_names.items() if not name]:
        message = f"Classes with an id but no name in {file_name}: {format_truncated_list(unnamed_ids)}."
        diagnostics.append(Diagnostic(message, "Name them, or delete the blank line if the later names have shifted."))
    return names, diagnostics


def get_natural_sort_key(name: str) -> list[str]:
    """Returns a key that sorts 9.jpg before 10.jpg."""
    return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]


def infer_split(source: Source, path: str) -> SplitName:
    """Returns the split that the innermost directory of `path` names, up to the source's root; "train" if none does."""
    directories = (source.display_root.absolute().name, *Path(source.get_relative_path(path)).parent.parts)
    for directory in reversed(directories):
        if split := find_split_directories([directory]).get(directory):
            return split
    return "train"


def remap_class_ids(item: _Labeled, new_ids: NDArray[np.int64]) -> _Labeled:
    """Replaces each class id `i` of `item` with `new_ids[i]`. `IGNORE_LABEL` is kept."""
    # `IGNORE_LABEL` is -1, so it indexes the appended element.
    labels = item.labels._replace(class_ids=np.append(new_ids, IGNORE_LABEL)[item.labels.class_ids])
    return replace(item, labels=labels, region_class_ids=tuple(int(new_ids[index]) for index in item.region_class_ids))


def load_scene(annotation: ImageAnnotation) -> Scene:
    """Opens the image of `annotation`, and converts its boxes to pixels, without repeats and clipped to the image.

    Raises:
        PictureError: If the image or its labels cannot be used.
    """
    if annotation.error is not None:
        raise PictureError(annotation.error)
    if annotation.path is None:
        raise PictureError("missing")
    if (np.abs(annotation.labels.boxes) > _MAX_COORDINATE).any():
        raise PictureError(f"a box has a coordinate beyond {_MAX_COORDINATE:,}")
    image = load_full_image(annotation.path)
    labels = _drop_repeated_labels(annotation.labels).rescale_boxes(_get_label_size(annotation, image), image.size)
    clipped_boxes = np.clip(labels.boxes, 0, np.tile(image.size, 2))
    for box, clipped_box in zip(labels.boxes, clipped_boxes, strict=True):
        width, height = compute_sizes(box)
        if min(width, height) <= 0 or max(width, height) < _MIN_BOX_SIZE:
            raise PictureError(f"a box is {width:.3g} by {height:.3g} pixels")
        if compute_areas(clipped_box) < _MIN_FRACTION_IN_IMAGE * compute_areas(box):
            raise PictureError(f"a box lies outside its {image.size[0]}x{image.size[1]} pixels")
    return Scene(
        name=annotation.name,
        path=annotation.path,
        size=image.size,
        labels=labels._replace(boxes=clipped_boxes),
        digest=int.from_bytes(compute_digest(image.encoded)[:_DIGEST_BYTES]),
        descriptor=_compute_descriptor(image),
        exif_transposed=image.exif_transposed,
        region_class_ids=annotation.region_class_ids,
    )


def _drop_repeated_labels(labels: Detections) -> Detections:
    """Keeps every ignored region, since those with one box may differ in their class."""
    _, first_indices = np.unique(np.column_stack([labels.boxes, labels.class_ids]), axis=0, return_index=True)
    return labels.select_rows(np.union1d(first_indices, np.flatnonzero(labels.class_ids == IGNORE_LABEL)))


def _get_label_size(annotation: ImageAnnotation, image: EncodedImage) -> tuple[int, int]:
    """Returns the image's width and height in the unit of the annotation's boxes."""
    if annotation.is_normalized:
        return 1, 1
    width, height = annotation.declared_size or image.size
    x_scale, y_scale = np.divide(image.size, (width, height))
    # An image that was resized after labeling keeps its aspect ratio. One that was rotated or cropped does not.
    if not np.isclose(x_scale, y_scale, rtol=_ASPECT_RATIO_TOLERANCE):
        exif_note = " after its EXIF orientation is applied" if image.exif_transposed else ""
        raise PictureError(
            f"its labels are for {width}x{height} pixels, but it has {image.size[0]}x{image.size[1]}{exif_note}"
        )
    return width, height


def _compute_descriptor(image: EncodedImage) -> NDArray[np.float32]:
    """Returns a normalized, high-pass filtered thumbnail, which is invariant to brightness and its broad gradients."""
    decoder = Image.open(io.BytesIO(image.encoded))
    decoder.draft("RGB", _DESCRIPTOR_SIZE)
    thumbnail = decoder.convert("RGB").resize(_DESCRIPTOR_SIZE, Image.Resampling.BOX)
    log_pixels = np.log(np.asarray(thumbnail, np.float32) + 8)
    high_pass = (log_pixels - cv2.GaussianBlur(log_pixels, (0, 0), 3)).ravel()
    return high_pass / (np.linalg.norm(high_pass) + 1e-3)

"""Bounding boxes: the `Detections` record, areas and IoU, and drawing.

A box is (left, top, right, bottom), and a size is (width, height). The geometry functions accept NumPy arrays and
TensorFlow tensors alike; those that take `xp` need the matching module, `numpy` or `tensorflow`.
"""

from collections.abc import Iterable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

# The same in RGB and in BGR, so that video frames need no conversion.
_BOX_COLOR = (40, 255, 40)
_MIN_FONT_SIZE = 11
_IMAGE_SIDE_PER_FONT_SIZE = 60


class Detections(NamedTuple):
    """The labeled or predicted boxes of one image, one row per box.

    The fields are NumPy arrays or, inside a graph, tensors. The methods need NumPy arrays.

    Attributes:
        boxes: [count, 4], in pixels unless the owner states another unit.
        class_ids: [count] integers.
        confidences: [count], from 0 to 1. A ground-truth box has confidence 1.
    """

    boxes: Any
    class_ids: Any
    confidences: Any

    @classmethod
    def from_rows(cls, rows: Iterable[Sequence[float]]) -> "Detections":
        """Builds ground truth from rows of (left, top, right, bottom, class id)."""
        table = np.array(list(rows), np.float64).reshape(-1, 5)
        return cls(table[:, :4], table[:, 4].astype(np.int64), np.ones(len(table)))

    @property
    def box_count(self) -> int:
        return len(self.boxes)

    def select_rows(self, rows: Any) -> "Detections":
        """Returns the boxes that `rows` selects: a boolean mask, indices or a slice."""
        return Detections(self.boxes[rows], self.class_ids[rows], self.confidences[rows])

    def filter_by_confidence(self, min_confidence: float) -> "Detections":
        """Returns the boxes whose confidence is at least `min_confidence`."""
        return self.select_rows(self.confidences >= min_confidence)

    def rescale_boxes(self, from_size: Sequence[int], to_size: Sequence[int]) -> "Detections":
        """Maps the boxes from an image of `from_size` to the same image resized to `to_size`."""
        return self._replace(boxes=self.boxes * np.tile(np.divide(to_size, from_size), 2))


def compute_sizes(boxes: Any) -> Any:
    """Returns the width and height, [..., 2], of `boxes`, [..., 4]."""
    return boxes[..., 2:] - boxes[..., :2]


def compute_centers(boxes: Any) -> Any:
    """Returns the center's x and y, [..., 2], of `boxes`, [..., 4]."""
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def compute_areas(boxes: Any) -> Any:
    """Returns the areas, [...], of `boxes`, [..., 4]."""
    sizes = compute_sizes(boxes)
    return sizes[..., 0] * sizes[..., 1]


def compute_intersection_areas(xp: ModuleType, boxes: Any, other_boxes: Any) -> Any:
    """Returns the intersection area, [n, m], of each of `boxes`, [n, 4], with each of `other_boxes`, [m, 4]."""
    top_left = xp.maximum(boxes[:, None, :2], other_boxes[:, :2])
    bottom_right = xp.minimum(boxes[:, None, 2:], other_boxes[:, 2:])
    sizes = xp.maximum(bottom_right - top_left, 0)
    return sizes[..., 0] * sizes[..., 1]


def compute_iou(xp: ModuleType, boxes: Any, other_boxes: Any) -> Any:
    """Returns the intersection over union, [n, m], of each of `boxes`, [n, 4], with each of `other_boxes`, [m, 4].

    It is NaN for a pair in which both boxes have area 0.
    """
    intersections = compute_intersection_areas(xp, boxes, other_boxes)
    return intersections / (compute_areas(boxes)[:, None] + compute_areas(other_boxes) - intersections)


def draw_boxes(image: Image.Image, boxes: Iterable[Sequence[float]], captions: Iterable[str]) -> None:
    """Draws each of `boxes`, in pixels, with its caption on `image`, in place."""
    font_size = max(_MIN_FONT_SIZE, max(image.size) // _IMAGE_SIDE_PER_FONT_SIZE)
    font = ImageFont.load_default(font_size)
    line_width = max(2, font_size // 8)
    text_gap = 3 * line_width
    draw = ImageDraw.Draw(image)
    for (left, top, right, bottom), caption in zip(boxes, captions, strict=True):
        outline = (left - line_width, top - line_width, right + line_width, bottom + line_width)
        draw.rectangle(outline, outline=_BOX_COLOR, width=line_width)
        text = " ".join(caption.split())
        text_width = draw.textlength(text, font)
        # The caption goes beside the box, because signs are often mounted above each other.
        text_left = right + text_gap
        if text_left + text_width > image.width:
            text_left = max(0, left - text_gap - text_width)
        draw.text((text_left, max(0, top)), text, _BOX_COLOR, font, stroke_width=line_width, stroke_fill="black")

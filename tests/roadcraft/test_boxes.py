"""The `Detections` record, and properties of IoU."""

import numpy as np
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from roadcraft.boxes import Detections, compute_iou

GRID_SIZE = 16


@st.composite
def draw_box(draw, coordinates, sides):
    left = draw(coordinates)
    top = draw(coordinates)
    return left, top, left + draw(sides), top + draw(sides)


def make_box_arrays(coordinates, sides):
    boxes = st.lists(draw_box(coordinates, sides), max_size=4)
    return boxes.map(lambda rows: np.array(rows, np.float64).reshape(-1, 4))


FLOAT_BOXES = make_box_arrays(st.floats(-50, 50), st.floats(0.01, 100))
PIXEL_BOXES = make_box_arrays(st.integers(0, GRID_SIZE // 2), st.integers(1, GRID_SIZE // 2))


def rasterize_box(box):
    left, top, right, bottom = box.astype(int)
    mask = np.zeros((GRID_SIZE, GRID_SIZE), bool)
    mask[top:bottom, left:right] = True
    return mask


@settings(max_examples=50)
@given(FLOAT_BOXES, FLOAT_BOXES)
def test_iou_is_symmetric_and_between_zero_and_one(boxes, other_boxes):
    iou = compute_iou(np, boxes, other_boxes)
    assert iou.shape == (len(boxes), len(other_boxes))
    np.testing.assert_array_equal(iou, compute_iou(np, other_boxes, boxes).T)
    assert (iou >= 0).all()
    assert (iou <= 1).all()


@settings(max_examples=50)
@given(FLOAT_BOXES)
def test_iou_of_a_box_with_itself_is_one(boxes):
    np.testing.assert_array_equal(np.diag(compute_iou(np, boxes, boxes)), 1)


@settings(max_examples=50)
@given(FLOAT_BOXES, FLOAT_BOXES)
def test_iou_is_the_same_in_numpy_and_tensorflow(boxes, other_boxes):
    boxes = boxes.astype(np.float32)
    other_boxes = other_boxes.astype(np.float32)
    actual = compute_iou(tf, tf.constant(boxes), tf.constant(other_boxes)).numpy()
    np.testing.assert_allclose(actual, compute_iou(np, boxes, other_boxes), atol=1e-6)


@settings(max_examples=50)
@given(PIXEL_BOXES, PIXEL_BOXES)
def test_iou_equals_the_ratio_of_pixel_counts(boxes, other_boxes):
    for (row, column), iou in np.ndenumerate(compute_iou(np, boxes, other_boxes)):
        mask = rasterize_box(boxes[row])
        other_mask = rasterize_box(other_boxes[column])
        assert iou == (mask & other_mask).sum() / (mask | other_mask).sum()


def test_confidence_filter_includes_the_threshold():
    detections = Detections(np.zeros((3, 4)), np.array([7, 8, 9]), np.array([0.9, 0.5, 0.49]))
    assert detections.filter_by_confidence(0.5).class_ids.tolist() == [7, 8]


def test_boxes_are_rescaled_along_each_axis():
    detections = Detections.from_rows([(10, 10, 20, 30, 0)]).rescale_boxes((100, 100), (200, 50))
    assert detections.boxes.tolist() == [[20, 5, 40, 15]]

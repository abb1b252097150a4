"""Both stages of the shipped scene model, on signs that are drawn independently of the training's synthetic ones."""

import math
import shutil

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image, ImageDraw, ImageFont

from model.detector import Candidates, DetectorOutputs, compute_nms_mask, make_detector_function
from pipeline.tasks.scenes.inference import (
    Head,
    Proposals,
    classify_proposals,
    make_proposal_function,
    restore_scene_model,
)
from pipeline.training.model_factory import restore_model
from roadcraft.boxes import Detections, compute_iou
from roadcraft.errors import UserError
from serving.card import CandidateConfig
from tests.scenes import draw_background, street
from tests.support import EXPORTS

SHIPPED_EXPORT = EXPORTS / "scenes" / "1"
SIGN_BOX = (110, 40, 200, 130)
STOP = 14
LIMIT_50 = 2


def draw_scene(text):
    """Returns a scene with a stop sign in `SIGN_BOX`, or with a speed limit if `text` is a number."""
    scale = 4
    image = draw_background((240 * scale, 180 * scale))
    draw = ImageDraw.Draw(image)
    left, top, right, bottom = (scale * value for value in SIGN_BOX)
    center = ((left + right) / 2, (top + bottom) / 2)
    radius = (right - left) / 2
    if text.isdecimal():
        draw.circle(center, radius, "white")
        draw.circle(center, 0.96 * radius, "white", (200, 30, 35), round(0.2 * radius))
        draw.text(center, text, "black", ImageFont.load_default(0.95 * radius), "mm", stroke_width=4)
    else:
        draw.regular_polygon((*center, radius / math.cos(math.pi / 8)), 8, 0, (200, 30, 35), "white", 10)
        draw.text(center, text, "white", ImageFont.load_default(0.66 * radius), "mm", stroke_width=5)
    return image.reduce(scale)


@pytest.fixture(scope="module")
def detect_top_row():
    """A function from a PIL image to the outputs for its most probable sign."""
    function = tf.function(restore_scene_model(SHIPPED_EXPORT).detect_pixels, [tf.TensorSpec([None, None, 3])], False)

    def detect_image(image):
        outputs = function(np.asarray(image.convert("RGB"), np.float32))
        row = np.argmax(outputs["sign_confidence"])
        return {name: values[row].numpy() for name, values in outputs.items()}

    return detect_image


@pytest.mark.slow
# In grayscale, the red rim is as bright as this background, so the box shrinks toward the white face.
@pytest.mark.parametrize(("mode", "min_iou"), [("RGB", 0.8), ("L", 0.6)])
@pytest.mark.parametrize(("text", "expected_class_id"), [("STOP", STOP), ("50", LIMIT_50), ("40", None), ("5", None)])
def test_sign_is_detected_and_only_a_known_one_is_classified(detect_top_row, mode, min_iou, text, expected_class_id):
    row = detect_top_row(draw_scene(text).convert(mode))
    assert compute_iou(np, row["box"][None], np.array([SIGN_BOX])) > min_iou
    assert row["sign_confidence"] > 0.5
    assert (row["class_id"] if row["confidence"] >= 0.5 else None) == expected_class_id


@pytest.mark.slow
def test_sharp_tilted_stop_sign_in_grayscale_has_a_high_confidence(detect_top_row):
    image = draw_scene("STOP").rotate(15, Image.Resampling.BICUBIC, center=(155, 85), fillcolor=(120, 120, 120))
    row = detect_top_row(image.convert("L"))
    assert row["class_id"] == STOP
    assert row["confidence"] > 0.95


@pytest.mark.slow
@pytest.mark.parametrize("image", [draw_background((240, 180)), Image.new("RGB", (64, 64), "red")])
def test_image_without_a_sign_has_no_unknown_sign(detect_top_row, image):
    assert detect_top_row(image)["sign_confidence"] < 0.5


@pytest.mark.slow
def test_upscaling_detects_a_tiny_sign_in_original_pixels():
    box = (30, 12, 40, 22)
    compute_proposals = make_proposal_function(
        restore_model(SHIPPED_EXPORT).network, restore_model(EXPORTS / "signs" / "1"), 2, CandidateConfig()
    )
    detections = compute_proposals(tf.constant(np.asarray(street((52, 40), box)))).candidates.detections
    assert detections.confidences[0] > 0.5
    assert compute_iou(np, detections.boxes[:1].numpy(), np.array([box])) > 0.7


@pytest.mark.slow
@pytest.mark.parametrize(("reduction", "is_blurred"), [(1, True), (3, False)])
def test_only_a_sign_that_is_larger_than_the_classifiers_input_is_blurred(reduction, is_blurred):
    stages = restore_model(SHIPPED_EXPORT).network, restore_model(EXPORTS / "signs" / "1")
    image = tf.constant(np.asarray(draw_scene("STOP").reduce(reduction)))
    unblurred, blurred = (
        make_proposal_function(*stages, 1, CandidateConfig(blurs_large_crops=blurs))(image).embeddings[0].numpy()
        for blurs in (False, True)
    )
    assert (np.abs(blurred - unblurred).max() > 1e-3) == is_blurred


@pytest.mark.slow
def test_folded_network_gives_the_trained_networks_objectness():
    network = restore_model(SHIPPED_EXPORT).network
    # With the detector's black border, this is one tile.
    image = np.asarray(street((80, 80), (24, 24, 56, 56)), np.float32)
    prediction = network(np.pad(image / 255, [(8, 8), (8, 8), (0, 0)])[None])["prediction"]
    expected = np.max(DetectorOutputs.from_prediction(prediction).objectness_logits)
    candidates = make_detector_function(network, CandidateConfig())(tf.constant(image), 4)
    assert candidates.objectness_logits[0].numpy() == pytest.approx(expected, abs=1e-3)


@pytest.mark.slow
def test_size_bonus_counts_toward_the_minimum_logit():
    network = restore_model(SHIPPED_EXPORT).network
    image = tf.constant(np.asarray(draw_scene("STOP")))

    def detect_candidates(**config):
        return make_detector_function(network, CandidateConfig(**config))(image, 4)

    logit = float(detect_candidates().objectness_logits[0])
    assert detect_candidates(min_logit=logit + 0.5).detections.confidences[0] == 0
    # The sign is 90 pixels across, and the bonus starts at 40.
    candidates = detect_candidates(min_logit=logit + 0.5, size_bonus=1)
    assert float(candidates.objectness_logits[0]) == pytest.approx(logit + math.log2(90 / 40), abs=0.25)


def test_class_with_false_positives_has_a_lower_confidence_for_the_same_evidence():
    detections = Detections(tf.constant([[0.0, 0, 20, 20], [50, 0, 70, 20]]), tf.range(2), tf.ones(2))
    proposals = Proposals(Candidates(detections, tf.ones(2), tf.zeros((2, 2))), 6 * tf.eye(2), tf.zeros((2, 1)))
    head = Head(np.eye(6, 2), np.array([1, 1, -1, -7]), false_positive_counts=np.array([3, 0]), min_log_odds=0)
    outputs, _ = classify_proposals(proposals, head)
    assert outputs["class_id"].numpy().tolist() == [1, 0]
    assert outputs["confidence"].numpy() == pytest.approx([1 / 2, 1 / 5], abs=1e-5)


@pytest.mark.parametrize(("large_logit", "expected_size"), [(1.4, 15), (3, 220)])
def test_large_box_suppresses_an_unknown_sign_inside_it_only_if_it_is_likely_a_sign(large_logit, expected_size):
    detections = Detections(tf.constant([[0.0, 0, 220, 220], [0, 0, 15, 15]]), tf.range(2), tf.ones(2))
    candidates = Candidates(detections, tf.constant([large_logit, 2.5], tf.float32), tf.zeros((2, 2)))
    head = Head(np.eye(6, 2), np.array([1, 1, -1, -7]), false_positive_counts=np.zeros(2), min_log_odds=4)
    outputs, _ = classify_proposals(Proposals(candidates, tf.zeros((2, 2)), tf.zeros((2, 1))), head)
    assert outputs["box"][outputs["sign_confidence"] > 0].numpy().tolist() == [[0, 0, expected_size, expected_size]]


def test_nms_mask_matches_tensorflows_greedy_suppression():
    rng = np.random.default_rng(0)
    corners = rng.uniform(0, 150, (60, 2))
    boxes = np.hstack([corners, corners + rng.uniform(20, 40, (60, 2))]).astype(np.float32)
    expected = tf.image.non_max_suppression(boxes, np.linspace(1, 0.1, 60, dtype=np.float32), 60, 0.4).numpy()
    assert len(expected) < 55
    assert np.flatnonzero(compute_nms_mask(compute_iou(np, boxes, boxes) > 0.4)).tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("corrupt_assets", "message"),
    [
        (lambda assets: shutil.rmtree(assets / "sign_model"), "--init_from"),
        (lambda assets: (assets / "head.npz").write_bytes(b"PK\x03\x04"), "corrupt"),
    ],
    ids=["earlier release", "truncated head"],
)
def test_export_without_a_valid_second_stage_is_not_restored(tmp_path, corrupt_assets, message):
    export = shutil.copytree(SHIPPED_EXPORT, tmp_path / "1")
    corrupt_assets(export / "assets.extra")
    with pytest.raises(UserError, match=message):
        restore_scene_model(export)

"""Tracking of detections across frames."""

import pytest

from serving.tracking import DetectedSign, Tracker


def make_sign(x, y=50, side=20, class_id=1, confidence=0.9):
    return DetectedSign((x, y, x + side, y + side), class_id, str(class_id), confidence)


def track_signs(frames, fps=20):
    """Returns (class id, first seen, last seen) of each reported sign, given the detections of each frame."""
    tracker = Tracker(0.5)
    tracked_signs = []
    for index, signs in enumerate(frames):
        tracked_signs += tracker.update_tracks(index / fps, signs)
    tracked_signs += tracker.flush_tracks()
    return [(sign.class_id, sign.first_seen, sign.last_seen) for sign in tracked_signs]


def test_accelerating_growing_and_occluded_sign_is_reported_once():
    frames = [[] if 15 <= index < 25 else [make_sign(index**2 // 3, side=20 + index)] for index in range(41)]
    assert track_signs(frames) == [(1, 0, 2)]


def test_near_detections_outvote_the_class_of_distant_ones():
    frames = [[make_sign(index, side=16 + 2 * index, class_id=5 if index < 11 else 3)] for index in range(21)]
    assert track_signs(frames) == [(3, 0, 1)]


def test_stacked_signs_and_identical_signs_across_the_road_get_separate_tracks():
    frames = []
    for index in range(21):
        signs = [make_sign(9 * index), make_sign(9 * index, y=70, class_id=2), make_sign(-200 - 9 * index)]
        frames.append(signs[::-1] if index % 2 else signs)
    assert sorted(track_signs(frames)) == [(1, 0, 1), (1, 0, 1), (2, 0, 1)]


def test_same_class_at_same_position_after_expiry_starts_a_new_track():
    frames = [[make_sign(0)] if index <= 10 or index >= 60 else [] for index in range(71)]
    assert track_signs(frames) == [(1, 0, 0.5), (1, 3, 3.5)]


def test_distant_sign_does_not_continue_the_track_of_a_near_one():
    frames = [[make_sign(600, side=90)]] * 11 + [[]] * 19 + [[make_sign(400, side=20)]] * 11
    assert track_signs(frames) == [(1, 0, 0.5), (1, 1.5, 2)]


def test_single_frame_and_low_confidence_detections_are_not_reported():
    frames = [[make_sign(300, confidence=0.4)] for _ in range(20)]
    frames[3].insert(0, make_sign(0))
    assert track_signs(frames) == []


def test_one_detection_confirms_a_track_at_a_low_frame_rate():
    assert track_signs([[], [make_sign(0)], []], fps=1) == [(1, 1, 1)]


def make_approach(class_ids):
    """Returns the frames of one growing sign, which has each of `class_ids` in turn."""
    return [[make_sign(2 * index, side=16 + index, class_id=class_id)] for index, class_id in enumerate(class_ids)]


@pytest.mark.parametrize("fps", [10, 30])
@pytest.mark.parametrize(
    ("class_ids", "expected_class_id"),
    [
        ([-1] * 20, -1),
        ([-1] * 40 + [3] * 4, 3),
        ([-1] * 20 + [3] * 10 + [-1] * 2, 3),
        ([3] + [-1] * 20, -1),
        ([-1] * 20 + [3] * 2, -1),
        (([-1] * 9 + [3]) * 5, -1),
        ([3] * 5 + [-1] * 20, -1),
    ],
    ids=["unknown", "known when near", "cut off", "misread once", "misread twice", "misread rarely", "misread far"],
)
def test_unknown_detections_share_a_track_with_classified_ones(class_ids, expected_class_id, fps):
    assert track_signs(make_approach(class_ids), fps) == [(expected_class_id, 0, (len(class_ids) - 1) / fps)]


def test_unknown_sign_below_a_classified_one_has_its_own_track():
    frames = [[make_sign(9 * index), make_sign(9 * index, y=70, class_id=-1)] for index in range(21)]
    del frames[5][0], frames[9][1]
    assert sorted(track_signs(frames)) == [(-1, 0, 1), (1, 0, 1)]


def test_scattered_confident_detections_do_not_confirm_a_track():
    frames = [[make_sign(0, confidence=0.2 if index % 5 else 0.9)] for index in range(60)]
    assert track_signs(frames) == []


def test_low_confidence_detections_do_not_lead_a_track_away():
    frames = [[make_sign(0)]] * 5 + [[make_sign(20 * index, class_id=-1, confidence=0.2)] for index in range(1, 20)]
    assert track_signs(frames) == [(1, 0, 0.2)]


@pytest.mark.parametrize(("hit_count", "expected"), [(1, []), (2, [(-1, 0, 0.2)])])
def test_unknown_sign_needs_two_detections_when_frames_are_skipped(hit_count, expected):
    assert track_signs([[make_sign(0, class_id=-1)]] * hit_count + [[]], fps=5) == expected

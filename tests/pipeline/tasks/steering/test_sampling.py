"""The validation split, the smoothing of steering labels, and sampling weights."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.tasks.steering.calibration.rig import Rig
from pipeline.tasks.steering.config import RowSamplingConfig
from pipeline.tasks.steering.sampling import compute_row_weights, select_validation_rows, smooth_steering
from tests.support import make_recording


def test_validation_rows_are_long_segments_apart_from_training_rows():
    recording = make_recording(np.zeros(4000))
    training, validation = select_validation_rows(recording, 0.15)
    assert validation.mean() == pytest.approx(0.15, abs=0.01)
    assert min(map(len, recording.find_segments(validation))) >= 100
    assert np.abs(np.flatnonzero(training)[:, None] - np.flatnonzero(validation)).min() > 10


@pytest.mark.parametrize(
    "kept_rows", [np.r_[:100, 126:4000], np.r_[:2700], np.r_[1300:4000]], ids=lambda rows: str(len(rows))
)
def test_no_row_changes_sides_when_others_are_excluded_or_added(kept_rows):
    recording = make_recording(np.zeros(4000))
    expected = [mask[kept_rows] for mask in select_validation_rows(recording, 0.15)]
    np.testing.assert_array_equal(select_validation_rows(recording.select(kept_rows), 0.15), expected)


def test_smoothing_preserves_pulse_area_and_stops_at_a_segment_boundary():
    steering = np.zeros(40)
    steering[10] = 1
    steering[20:] = -1
    smoothed = smooth_steering(make_recording(steering, np.r_[np.arange(20), 100 + np.arange(20)] / 10), 0.2)
    assert smoothed[:20].sum() == pytest.approx(1, abs=0.01)
    assert smoothed[:20].max() < 0.25
    assert smoothed[20:] == pytest.approx(-1)


def test_each_balancing_flag_lowers_the_weight_of_straight_rows():
    recording = make_recording([0] * 12 + [0.1, 0.2, 0.1, 0.3])
    assert compute_row_weights(recording, RowSamplingConfig(max_run_length=8)).tolist() == [1] * 8 + [0] * 4 + [1] * 4
    assert compute_row_weights(recording, RowSamplingConfig(cap_zeros=True))[:12].sum() == pytest.approx(2)
    assert compute_row_weights(recording, RowSamplingConfig(zero_weight=0.25))[[0, 13]].tolist() == [0.25, 1]


def test_log_between_two_validation_blocks_gets_its_own_block():
    log_names = np.repeat(np.array(["first", "short", "last"], object), [700, 600, 2700])
    recording = dataclasses.replace(
        make_recording(np.zeros(4000)), log_name=log_names, rigs=dict.fromkeys(log_names, Rig())
    )
    assert select_validation_rows(recording, 0.15, is_stable=False)[1][log_names == "short"].sum() == 90


@given(
    row_count=st.integers(100, 3000),
    first_log_fraction=st.floats(0, 1),
    validation_fraction=st.floats(0.01, 0.5),
    is_stable=st.booleans(),
)
def test_splits_are_disjoint_and_separated_by_guard_rows(row_count, first_log_fraction, validation_fraction, is_stable):
    log_names = np.where(np.arange(row_count) < first_log_fraction * row_count, "first", "second").astype(object)
    recording = dataclasses.replace(
        make_recording(np.zeros(row_count)), log_name=log_names, rigs=dict.fromkeys(log_names, Rig())
    )
    training, validation = select_validation_rows(recording, validation_fraction, is_stable)
    guard_row_count = min(10, row_count // 40)
    is_near_validation = np.convolve(validation, np.ones(2 * guard_row_count + 1), "same") > 0
    assert training.any()
    assert validation.any()
    assert not (training & validation).any()
    assert not (training & is_near_validation).any()

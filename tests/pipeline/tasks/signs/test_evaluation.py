"""The metrics and the verdict of a sign model, and its comparison with the live model."""

from dataclasses import replace
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest

from pipeline.data.duplicates import compute_training_hashes
from pipeline.evaluation.exported_model import ExportedModel
from pipeline.evaluation.metrics import Status
from pipeline.tasks.signs.data.dataset import read_signs
from pipeline.tasks.signs.evaluation import estimate_accuracy, evaluate_classifier
from pipeline.tasks.signs.report import (
    explain_live_conflict,
    format_interval,
    format_verdict,
    summarize_dataset,
    summarize_evaluation,
)
from pipeline.tasks.signs.task import SignTask
from tests.support import ROOT, make_recipe, write_signs

RELEASE_DIRECTORY = ROOT / "tests/releases/0.1.0"


@pytest.fixture(scope="module")
def shape_model():
    return ExportedModel(RELEASE_DIRECTORY / "exports/signs/1")


@pytest.fixture(scope="module")
def shape_dataset():
    return read_signs([str(RELEASE_DIRECTORY / "shapes")], ["train"])


def make_estimate(correct_tracks, track_count, frames_per_track=1):
    tracks = np.repeat(np.arange(track_count), frames_per_track)
    return estimate_accuracy(tracks < correct_tracks, tracks)


def make_validation_set(class_names):
    return SimpleNamespace(class_names=tuple(class_names), labels=np.arange(len(class_names)))


def test_interval_is_wilson_interval():
    # An example in Newcombe (1998), "Two-sided confidence intervals for the single proportion".
    estimate = make_estimate(81, 263)
    assert estimate.lower_bound == pytest.approx(0.2553, abs=1e-4)
    assert estimate.upper_bound == pytest.approx(0.3662, abs=1e-4)


@pytest.mark.parametrize("frames_per_track", [1, 30])
def test_interval_counts_each_track_once(frames_per_track):
    assert format_interval(make_estimate(10, 10, frames_per_track)) == "72.2% to 100.0%"


def test_one_long_track_widens_interval():
    one_long_track = estimate_accuracy(np.ones(1050, bool), np.maximum(np.arange(1050), 999))
    assert one_long_track.lower_bound < make_estimate(1000, 1000).lower_bound


@pytest.mark.parametrize(
    ("correct_tracks", "track_count", "frames_per_track", "expected"),
    [
        (10, 10, 1, Status.UNKNOWN),
        (10, 10, 30, Status.UNKNOWN),
        (34, 34, 1, Status.UNKNOWN),
        (35, 35, 1, Status.GOOD),
        (2, 3, 1, Status.UNKNOWN),
        (47, 50, 1, Status.UNKNOWN),
        (30, 50, 1, Status.DOUBTFUL),
        (940, 1000, 1, Status.DOUBTFUL),
        (960, 1000, 1, Status.GOOD),
        (10, 30, 1, Status.BAD),
    ],
)
def test_status_and_verdict_follow_interval(correct_tracks, track_count, frames_per_track, expected):
    estimate = make_estimate(correct_tracks, track_count, frames_per_track)
    status = estimate.get_status(baseline_accuracy=1 / 3)
    verdict = format_verdict(estimate, status)
    assert status == expected
    assert verdict.startswith("Cannot tell") == (expected == Status.UNKNOWN)
    assert (format_interval(estimate) in verdict) == (expected != Status.BAD)


@pytest.mark.parametrize("class_names", ["abc", "abcd"])
def test_model_that_keeps_live_class_ids_has_no_conflict(class_names):
    assert explain_live_conflict(make_validation_set(class_names), list("abc")) is None


@pytest.mark.parametrize(
    ("class_names", "expected"),
    [("ac", "lacks 1 of the live model's 3 classes ('b')"), ("adbc", "'b' would change from 1 to 2")],
)
def test_dropping_or_renumbering_live_class_is_conflict(class_names, expected):
    assert expected in explain_live_conflict(make_validation_set(class_names), list("abc"))


def test_added_class_does_not_offset_errors_in_live_classes():
    live = SimpleNamespace(correct_by_class=(9, 9))
    worse = SimpleNamespace(correct_by_class=(9, 8, 50))
    equal = SimpleNamespace(correct_by_class=(8, 10, 0))
    assert SignTask.find_regression(None, worse, live) == "17 images correct against 18"
    assert SignTask.find_regression(None, equal, live) is None


def test_rare_classes_are_reported(shapes):
    summary = summarize_dataset(read_signs([str(shapes)], ["train"]))
    assert summary.diagnostics[0].what.startswith("Rare classes: 3 of 3")


@pytest.mark.slow
def test_live_model_with_fewer_classes_is_evaluated_on_those_only(shape_model, tmp_path):
    class_names = shape_model.card.class_names
    dataset = read_signs([str(write_signs(tmp_path, [*class_names, "zzz"], 6))], ["train"])
    task = SignTask(dataset, make_recipe("signs"))
    summary = task.summarize(task.evaluate(shape_model))
    assert task.find_conflict(shape_model) is None
    assert summary.metrics["images"] == len(class_names)
    assert any("scored on those alone" in diagnostic.what for diagnostic in summary.diagnostics)


@pytest.mark.slow
@pytest.mark.parametrize("uses_training_images", [True, False])
def test_evaluation_on_training_images_is_reported(shape_model, shape_dataset, monkeypatch, uses_training_images):
    is_training = np.arange(len(shape_dataset)) % 2 == 0
    hashes = compute_training_hashes(shape_dataset.images[is_training])
    monkeypatch.setattr(shape_model, "card", msgspec.structs.replace(shape_model.card, training_hashes=hashes))
    result = evaluate_classifier(shape_model, shape_dataset.select_rows(is_training == uses_training_images))
    diagnostics = summarize_evaluation(result).diagnostics
    assert result.has_training_overlap == uses_training_images
    assert any("trained on" in diagnostic.what for diagnostic in diagnostics) == uses_training_images


@pytest.mark.slow
def test_single_class_dataset_can_beat_baseline(shape_model, shape_dataset):
    predicted_ids = shape_model.predict(shape_dataset.images, "probabilities").argmax(axis=1)
    all_correct = replace(shape_dataset, labels=predicted_ids).select_rows(predicted_ids == predicted_ids[0])
    assert evaluate_classifier(shape_model, all_correct).status == Status.UNKNOWN

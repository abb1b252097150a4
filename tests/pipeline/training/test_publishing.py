"""The promotion policy, and the text that explains its decisions."""

import shutil
from types import SimpleNamespace

import pytest

from pipeline.data.diagnostics import Diagnostic, InvalidImages
from pipeline.evaluation.exported_model import ExportedModel
from pipeline.evaluation.metrics import Status
from pipeline.report.summary import EvaluationSummary
from pipeline.training.publishing import Rejection, RejectionReason, publish_if_eligible, publish_trial_version
from pipeline.training.result import Outcome, build_comparison_sections, format_comparison, format_rejection
from serving import repository
from serving.card import read_card
from tests.support import EXPORTS, copy_steering_export, make_blank_recipe

SHIPPED_EXPORT = EXPORTS / "steering/1"


def make_summary(error, status=Status.GOOD, diagnostics=()):
    """Returns a summary, which the fake task also uses as its evaluation result."""
    highlights = {"Error": str(error)}
    return EvaluationSummary(
        SHIPPED_EXPORT, {"error": error}, highlights, "", status, diagnostics, InvalidImages(), list
    )


@pytest.fixture
def model_directory(tmp_path, monkeypatch):
    """A model directory with one version. No test here runs a model, so none is loaded."""
    monkeypatch.setattr(ExportedModel, "__init__", lambda self, path: setattr(self, "path", path))
    repository.publish_version(SHIPPED_EXPORT, tmp_path / "steering", read_card(SHIPPED_EXPORT))
    return tmp_path / "steering"


def find_regression(new, current):
    new_error = new.metrics["error"]
    current_error = current.metrics["error"]
    return f"an error of {new_error} against {current_error}" if new_error > current_error else None


def submit_model(model_directory, summary, force_publish=False, export=SHIPPED_EXPORT, **task_attributes):
    """Submits a model with `summary` for publishing. By default, the current version evaluates to an error of 5."""
    defaults = {
        "recipe": make_blank_recipe(export_dir=str(model_directory.parent), force_publish=force_publish),
        "evaluate": lambda export: make_summary(5),
        "summarize": lambda result: result,
        "find_conflict": lambda current_model: None,
        "find_regression": find_regression,
    }
    promotion = publish_if_eligible(SimpleNamespace(**defaults | task_attributes), export, summary)
    assert (promotion.version is None) != (promotion.rejection is None)
    return promotion


def get_table(promotion, summary):
    [section] = build_comparison_sections(promotion, summary)
    return section.table


@pytest.mark.parametrize("summary", [make_summary(4), make_summary(5, Status.DOUBTFUL)])
def test_model_that_is_no_worse_is_published(model_directory, summary):
    promotion = submit_model(model_directory, summary)
    assert promotion.version == model_directory / "2"
    assert list(repository.list_versions(model_directory)) == [1, 2]
    assert ("Error", summary.highlights["Error"], "5") in get_table(promotion, summary).rows


@pytest.mark.parametrize(
    ("base_version", "current_status", "is_published"),
    [("1", Status.DOUBTFUL, True), ("1", Status.GOOD, False), ("1", Status.UNKNOWN, False), ("7", Status.BAD, False)],
)
def test_fine_tuned_model_without_a_verdict_replaces_only_its_failing_base(
    model_directory, base_version, current_status, is_published
):
    promotion = submit_model(
        model_directory,
        make_summary(4, Status.UNKNOWN),
        recipe=make_blank_recipe(export_dir=str(model_directory.parent), init_from=str(model_directory / base_version)),
        evaluate=lambda export: make_summary(5, current_status),
    )
    assert (promotion.version is not None) is is_published


@pytest.mark.parametrize(
    ("summary", "conflict", "expected_rejection", "message"),
    [
        (make_summary(6), None, Rejection(RejectionReason.WORSE, "an error of 6 against 5"), "6 against 5"),
        (make_summary(4, Status.UNKNOWN), None, Rejection(RejectionReason.INCONCLUSIVE), "cannot tell"),
        (make_summary(4, Status.BAD), None, Rejection(RejectionReason.NO_BETTER_THAN_TRIVIAL), "trivial predictor"),
        (make_summary(4), "another camera", Rejection(RejectionReason.CONFLICT, "another camera"), "another camera"),
    ],
)
def test_ineligible_model_is_rejected_unless_forced(model_directory, summary, conflict, expected_rejection, message):
    promotion = submit_model(model_directory, summary, find_conflict=lambda current_model: conflict)
    assert promotion.rejection == expected_rejection
    assert message in format_rejection(promotion.rejection)
    assert list(repository.list_versions(model_directory)) == [1]

    forced = submit_model(model_directory, summary, force_publish=True, find_conflict=lambda current_model: conflict)
    assert forced.version == model_directory / "2"


@pytest.mark.parametrize("status", [Status.GOOD, Status.UNKNOWN])
def test_table_compares_both_models_on_the_same_data(model_directory, status):
    summary = make_summary(6, status)
    table = get_table(submit_model(model_directory, summary), summary)
    assert table.headers[2] == "Live (steering/1), on the same data"
    assert ("Error", "6", "5") in table.rows


def test_no_table_is_shown_after_a_conflict(model_directory):
    summary = make_summary(6)
    promotion = submit_model(model_directory, summary, find_conflict=lambda current_model: "it is for another camera")
    assert get_table(promotion, summary) is None
    assert format_comparison(promotion, summary) is None


def test_inconclusive_model_is_published_when_the_only_version_is_corrupt(model_directory):
    (model_directory / "1/saved_model.pb").unlink()
    summary = make_summary(9, Status.UNKNOWN)
    promotion = submit_model(model_directory, summary)
    assert promotion.version == model_directory / "2"
    assert "saved_model.pb is missing" in format_comparison(promotion, summary)


@pytest.mark.parametrize(
    ("current_status", "training_hashes", "error", "is_published"),
    [
        ("unknown", "a b c d", 4, True),
        ("unknown", "a b c", 4, False),
        ("unknown", "a b c d", 6, False),
        ("good", "a b c d", 4, False),
    ],
)
def test_inconclusive_model_replaces_only_an_inconclusive_one_with_half_its_data(
    model_directory, current_status, training_hashes, error, is_published
):
    copy_steering_export(model_directory / "2", status=current_status, training_hashes="a b", run_directory="run")
    promotion = submit_model(model_directory, make_summary(error, Status.UNKNOWN), training_hashes=training_hashes)
    assert (promotion.rejection is None) == is_published


@pytest.mark.parametrize(
    ("base_version", "has_new_corrections", "error", "is_published"),
    [(2, True, 4, True), (2, True, 6, False), (2, False, 4, False), (1, True, 4, False)],
)
def test_inconclusive_model_is_replaced_by_its_fine_tuning_on_new_corrections(
    model_directory, base_version, has_new_corrections, error, is_published
):
    copy_steering_export(model_directory / "2", status="unknown", training_hashes="a b", run_directory="run")
    recipe = make_blank_recipe(export_dir=str(model_directory.parent), init_from=f"{model_directory}/{base_version}")
    promotion = submit_model(
        model_directory,
        make_summary(error, Status.UNKNOWN),
        recipe=recipe,
        has_new_corrections=lambda card: has_new_corrections,
        training_hashes="a b c",
    )
    assert (promotion.rejection is None) == is_published


def test_inconclusive_model_is_published_as_the_first_version(model_directory):
    shutil.rmtree(model_directory)
    assert submit_model(model_directory, make_summary(9, Status.UNKNOWN)).version == model_directory / "1"


@pytest.mark.parametrize("force_publish", [False, True])
@pytest.mark.parametrize(
    ("card_fields", "model_name"),
    [({"is_on_board": True}, "car"), ({"is_on_board": True, "requested_name": "red_car"}, "red_car")],
)
def test_model_of_another_vehicle_leaves_the_simulator_model_current(
    model_directory, tmp_path, card_fields, model_name, force_publish
):
    export = copy_steering_export(tmp_path / "run/export", **card_fields)
    promotion = submit_model(model_directory, make_summary(9, Status.UNKNOWN), force_publish, export)
    assert promotion.version == tmp_path / model_name / "1"
    assert list(repository.list_versions(model_directory)) == [1]
    assert publish_trial_version(export.parent) == tmp_path / "run/trial" / model_name / "1"


def test_corrupt_version_is_skipped_in_favor_of_the_previous_one(model_directory):
    shutil.copytree(model_directory / "1", model_directory / "2", ignore=shutil.ignore_patterns("variables"))
    promotion = submit_model(model_directory, make_summary(6))
    assert promotion.rejection.reason is RejectionReason.WORSE
    assert promotion.current_version.path == model_directory / "1"


def test_current_version_stays_when_its_evaluation_fails(model_directory):
    promotion = submit_model(model_directory, make_summary(4), evaluate=lambda export: {}["steering"])
    assert promotion.rejection.reason is RejectionReason.COMPARISON_FAILED
    assert "cannot be compared" in format_rejection(promotion.rejection)


def test_current_version_stays_when_its_card_is_unreadable(model_directory):
    (model_directory / "1/card.json").write_text("{")
    assert "no readable card.json" in submit_model(model_directory, make_summary(4)).rejection.details


def test_comparison_shows_only_the_diagnostics_specific_to_the_current_version(model_directory):
    specific = Diagnostic("It was trained on these.", "Use other data.")
    common = Diagnostic("Few frames.", "Add more.")
    summary = make_summary(6, diagnostics=[common])
    current_summary = make_summary(5, diagnostics=[specific, common])
    promotion = submit_model(model_directory, summary, evaluate=lambda export: current_summary)
    [section] = build_comparison_sections(promotion, summary)
    for text in (format_comparison(promotion, summary), section.text):
        assert "The live model: It was trained on these." in text
        assert "Few frames" not in text


@pytest.mark.parametrize(
    ("rejection", "expected_objection"),
    [
        (None, ""),
        (
            Rejection(RejectionReason.WORSE, "6 against 5"),
            "it is worse than the live model on the same validation set (6 against 5)",
        ),
        (Rejection(RejectionReason.CONFLICT, "it lacks the class '{x}'"), "it lacks the class '{x}'"),
    ],
)
def test_outcome_has_the_released_attributes(tmp_path, rejection, expected_objection):
    outcome = Outcome(make_summary(1).build_summary_page(), {}, None, tmp_path, SHIPPED_EXPORT, rejection)
    assert outcome.objection == expected_objection
    assert outcome.published == (rejection is None)

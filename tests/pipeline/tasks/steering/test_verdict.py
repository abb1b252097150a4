"""The verdict, its advice and the ranking of models, on models and recordings with known defects."""

import dataclasses
import itertools
import json
import math
import re
import shutil
from contextlib import closing
from datetime import datetime, timedelta
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest

from pipeline.data.duplicates import compute_training_hashes
from pipeline.evaluation.exported_model import ExportedModel
from pipeline.evaluation.metrics import Status
from pipeline.tasks.steering.calibration.rig import Rig
from pipeline.tasks.steering.config import CalibrationConfig
from pipeline.tasks.steering.data.recording import CENTER
from pipeline.tasks.steering.dataset import load_dataset
from pipeline.tasks.steering.definition import STEERING
from pipeline.tasks.steering.evaluation import (
    VerdictReason,
    evaluate_on_circuits,
    evaluate_on_recordings,
    find_regression,
)
from pipeline.tasks.steering.models import SteeringExport
from pipeline.tasks.steering.report import format_regression, summarize_recording_evaluation
from pipeline.tasks.steering.sim.circuit import Circuit
from pipeline.tasks.steering.sim.closed_loop import _SAMPLES_PER_BATCH
from pipeline.tasks.steering.sim.environment import Action, Rollout
from pipeline.tasks.steering.sim.render import Renderer
from pipeline.tasks.steering.sim.track import FRAME_SECONDS, Lap, compute_expert_steering, compute_safe_speed
from pipeline.tasks.steering.task import find_card_conflict
from roadcraft.errors import UserError
from roadcraft.images import encode_jpeg
from roadcraft.recording_writer import DriverType, RecordingWriter
from serving.card import CorrectionGains
from tests.support import make_recipe, replace_rows

pytestmark = pytest.mark.slow
RIG = Rig()


def record_drive(
    directory,
    get_target_offset,
    lap_count=0.6,
    bare_range=(0, 0),
    driver=DriverType.HUMAN,
    is_hard=False,
    camera_count=1,
):
    """Records two circuits, and returns the directory as a string.

    Args:
        directory: The output directory.
        get_target_offset: Maps the meters driven to the driver's target, in meters right of the center.
        lap_count: The laps of each circuit.
        bare_range: The meters between which the frames show no road. They are gray, so that they are no incident.
        driver: The driver type that the recording is marked with.
        is_hard: Whether the circuits are hard ones.
        camera_count: 1, or 3 with the side cameras.
    """
    with closing(RecordingWriter(directory, driver)) as writer:
        for seed in (1, 2):
            circuit = Circuit(seed, is_hard)
            lap = Lap(circuit, RIG, lap_count, compute_safe_speed(circuit, circuit.curvatures))
            lap.position += get_target_offset(0) * circuit.normals[0]
            bare_renderer = Renderer(circuit, RIG, has_road=False) if any(bare_range) else None
            timestamp = datetime(2021, 1, 1, seed)
            while not lap.is_finished:
                frames = [lap.render_view(camera) for camera in range(camera_count)]
                if bare_range[0] < lap.meters < bare_range[1]:
                    frames[CENTER][:] = bare_renderer.render_view(lap.position, lap.heading).mean(2, keepdims=True)
                steering = compute_expert_steering(RIG, lap.lane_pose, get_target_offset(lap.meters))
                timestamp += timedelta(seconds=FRAME_SECONDS)
                writer.write_row(timestamp, [*map(encode_jpeg, frames)], steering, 1, lap.speed)
                lap.apply_action(Action(steering))
    return str(directory)


def load_usable_dataset(*sources):
    return load_dataset(sources, CalibrationConfig()).select_usable()


def wrap_model(model, transform=lambda steering, frames: steering, rig=None, **card_changes):
    """Returns `model` with `transform` applied to its steering, and with another rig or other card fields."""

    def apply_transform(outputs, frames):
        return outputs | {"steering": transform(outputs["steering"], frames)}

    return SimpleNamespace(
        path=model.path,
        rig=rig or model.rig,
        card=msgspec.structs.replace(model.card, **card_changes),
        is_input_guessed=False,
        predict=lambda frames: apply_transform(model.predict(frames), frames),
        predict_images=lambda images: apply_transform(model.predict_images(images), images),
        compute_activations=model.compute_activations,
    )


def evaluate_and_summarize(model, dataset):
    return summarize_recording_evaluation(evaluate_on_recordings(model, dataset))


def replace_log(evaluation, **changes):
    """Returns `evaluation`, which has one log, with `changes` to the fields of that log."""
    [log] = evaluation.logs
    return dataclasses.replace(evaluation, logs=[dataclasses.replace(log, **changes)])


def replace_result(evaluation, departure_rows=(), speed=30, offset=0.2, recovery_failure_rate=0):
    """Returns `evaluation` with a closed-loop result at `speed` that is `offset` meters from the road's center."""
    result = evaluation.worst_log.closed_loop
    episodes = [
        [step._replace(offset=offset, steering=0, is_departure=step.row in departure_rows) for step in episode]
        for episode in result.rollout.episodes
    ]
    return replace_log(
        evaluation,
        reason=VerdictReason.LEAVES_ROAD if departure_rows else VerdictReason.KEEPS_TO_ROAD,
        closed_loop=result._replace(speed=speed, rollout=Rollout(episodes)),
        recovery_failure_rate=recovery_failure_rate,
    )


@pytest.fixture(scope="module")
def training_directory(tmp_path_factory):
    return record_drive(tmp_path_factory.mktemp("training") / "laps", lambda meters: 0.3 * math.sin(meters / 15))


@pytest.fixture(scope="module")
def model(training_directory, tmp_path_factory):
    """A model that drives the two circuits."""
    directory = str(tmp_path_factory.mktemp("model"))
    paths = {"data": (training_directory,), "run_dir": directory, "export_dir": directory}
    recipe = make_recipe(epochs=3, batch_size=64, samples_per_epoch=3200, **paths)
    return SteeringExport(ExportedModel(STEERING.train(recipe).version))


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """Laps of the same circuits that `model` was not trained on."""
    directory = tmp_path_factory.mktemp("unseen") / "laps"
    return load_usable_dataset(record_drive(directory, lambda meters: 0.2 * math.cos(meters / 11 + 1) + 0.1))


@pytest.fixture(scope="module")
def evaluation(model, dataset):
    return evaluate_on_recordings(model, dataset)


def test_good_model_is_passed_up_to_a_speed(evaluation):
    summary = summarize_recording_evaluation(evaluation)
    assert summary.status is Status.GOOD
    assert summary.verdict.startswith("It should drive at up to ")
    assert summary.diagnostics == []
    assert summary.metrics["trial"]["departures"] == 0
    assert summary.metrics["trial"]["measured_edge_fraction"] > 0.8
    json.dumps(summary.metrics, allow_nan=False)


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        pytest.param(lambda steering, _: -steering, "no better than always going straight", id="negated"),
        pytest.param(lambda steering, _: 0 * steering + 0.1, "its steering is constant", id="constant"),
        pytest.param(lambda steering, _: np.where(steering > 0.1, np.nan, steering), "NaN", id="NaN"),
        pytest.param(lambda steering, _: 0.1 * steering, "may leave the road", id="weak"),
    ],
)
def test_bad_model_is_failed_with_advice(model, dataset, transform, message):
    summary = evaluate_and_summarize(wrap_model(model, transform), dataset)
    assert message in summary.verdict
    assert summary.metrics["holds_up_to_mph"] is None
    assert summary.metrics["trial"]["departures"] == summary.metrics["replay"]["interventions"]
    assert summary.diagnostics[0].advice
    json.dumps(summary.metrics, allow_nan=False)


def test_model_that_oscillates_with_delay_is_passed_only_at_a_lower_speed(model, dataset, evaluation):
    oscillating = evaluate_on_recordings(wrap_model(model, lambda steering, _: 3.2 * steering), dataset)
    assert oscillating.worst_log.passed_speed < evaluation.worst_log.passed_speed
    assert find_regression(oscillating, evaluation)


def test_few_departures_fail_a_model_and_the_worst_log_decides(model, dataset, tmp_path):
    patchy_directory = record_drive(tmp_path / "patchy", lambda _: -0.1, lap_count=1, bare_range=(100, 135))
    summary = evaluate_and_summarize(model, load_usable_dataset(*dataset.calibrations, patchy_directory))
    clean_log, patchy_log = summary.metrics["recordings"]
    departure_count = patchy_log["trial"]["departures"]
    assert 0 < departure_count < 0.15 * patchy_log["always_straight"]["interventions"]
    assert clean_log["verdict"].startswith("It should drive")
    assert summary.verdict.startswith(f"It may leave the road on {patchy_directory}")
    assert summary.highlights["Road departures"].startswith(f"{departure_count} in")
    [section] = [section for section in summary.build_sections() if section.title == "Closed-loop evaluation"]
    assert patchy_directory in section.text
    assert [patchy_directory in figure.caption for figure in section.figures] == [False] * departure_count


def test_driver_lane_changes_are_not_departures(model, tmp_path):
    def get_target_offset(meters):
        return 0.05 + 2.7 * (100 < meters < 125) - 2.7 * (200 < meters < 225)

    evaluation = evaluate_on_recordings(model, load_usable_dataset(record_drive(tmp_path / "laps", get_target_offset)))
    assert evaluation.status is Status.GOOD


def test_driver_incident_is_not_a_departure(model, dataset, monkeypatch):
    # The driver steers at full lock into a crash.
    recording = replace_rows(dataset.recording, "steering", np.s_[80:88], 1)
    recording = replace_rows(recording, "speed", np.s_[88:91], 0)
    evaluation = evaluate_on_recordings(model, dataset.replace_recording(recording))
    summary = summarize_recording_evaluation(evaluation)
    assert summary.status is Status.GOOD
    assert summary.metrics["trial"]["excused_metres"] > 10
    assert "of incidents excluded" in summary.highlights["Road departures"]

    # The driver is still returning to the road for the next 1.5 s.
    driven_rows = np.concatenate([segment.rows for segment in evaluation.worst_log.segments])
    assert not np.isin(np.arange(80, 91 + 13), driven_rows).any()

    monkeypatch.setattr("pipeline.tasks.steering.dataset.find_incidents", lambda recording: [])
    assert evaluate_on_recordings(model, dataset.replace_recording(recording)).worst_log.closed_loop.rollout.departures


def test_renamed_training_frames_do_not_pass_a_model(model, training_directory, tmp_path):
    copy_directory = shutil.copytree(training_directory, tmp_path / "copy")
    summary = evaluate_and_summarize(model, load_usable_dataset(str(copy_directory)))
    assert summary.status is Status.UNKNOWN
    assert "its own training frames" in summary.verdict


def test_training_frames_still_fail_a_model(model, dataset):
    training_hashes = compute_training_hashes(dataset.recording.images[:, CENTER])
    weak_model = wrap_model(model, lambda steering, _: 0.1 * steering, training_hashes=training_hashes)
    assert evaluate_on_recordings(weak_model, dataset).worst_log.reason is VerdictReason.LEAVES_ROAD


def test_model_that_responds_only_to_synthetic_views_is_not_passed(model, tmp_path):
    dataset = load_usable_dataset(record_drive(tmp_path / "laps", lambda _: 0.15, lap_count=0.35, camera_count=3))
    recording = dataset.recording

    def hash_view(image):
        return hash(image[: RIG.height // 2].tobytes())  # Evaluation replaces the bonnet below.

    real_hashes = {hash_view(recording.read_frame(row, camera)) for row in range(len(recording)) for camera in (1, 2)}

    def ignore_real_side_views(steering, frames):
        is_real = [isinstance(frame, np.ndarray) and hash_view(frame) in real_hashes for frame in frames]
        return np.where(is_real, 0, steering)

    assert evaluate_on_recordings(model, dataset).status is Status.GOOD
    summary = evaluate_and_summarize(wrap_model(model, ignore_real_side_views), dataset)
    assert summary.status is Status.UNKNOWN
    assert summary.metrics["trial"]["departures"] == 0
    assert not summary.metrics["view_check"]["is_faithful"]
    assert "by 0.00 on the real side cameras" in summary.verdict


def test_recording_that_is_marked_as_model_driven_gives_no_verdict(model, tmp_path):
    directory = record_drive(tmp_path / "laps", lambda _: 0, lap_count=0.2, driver=DriverType.MODEL)
    summary = evaluate_and_summarize(model, load_usable_dataset(directory))
    assert summary.verdict.startswith("Cannot tell whether it drives: a model did")


def test_recording_of_its_own_steering_gives_no_verdict(model, dataset, evaluation):
    recording = dataclasses.replace(dataset.recording, steering=evaluation.worst_log.predictions["steering"])
    log = evaluate_on_recordings(model, dataset.replace_recording(recording)).worst_log
    assert log.reason is VerdictReason.MODEL_DRIVEN


def test_constant_model_fails_on_a_recording_of_its_own_steering(model, dataset):
    constant_model = wrap_model(model, lambda steering, _: 0 * steering + 0.1)
    recording = replace_rows(dataset.recording, "steering", np.s_[:], 0.1).select(np.arange(100))
    assert evaluate_on_recordings(constant_model, dataset.replace_recording(recording)).status is Status.BAD


def test_too_little_driving_gives_no_verdict(model, dataset):
    log = evaluate_on_recordings(model, dataset.replace_recording(dataset.recording.select(np.arange(100)))).worst_log
    assert log.reason is VerdictReason.TOO_LITTLE_DRIVING
    assert log.status is Status.UNKNOWN


def test_unmeasured_rig_gives_no_verdict(model, dataset):
    unmeasured_dataset = load_dataset(list(dataset.calibrations), CalibrationConfig(measure_rig=False))
    log = evaluate_on_recordings(model, unmeasured_dataset).worst_log
    assert log.reason is VerdictReason.UNCERTAIN_RIG
    assert log.status is Status.UNKNOWN


@pytest.mark.parametrize(("bare_range", "is_expected_to_pass"), [((0, 0), True), ((20, math.inf), False)])
def test_short_log_prevents_a_pass_only_if_it_has_departures(model, dataset, tmp_path, bare_range, is_expected_to_pass):
    short_directory = record_drive(tmp_path / "short", lambda _: -0.2, lap_count=0.12, bare_range=bare_range)
    summary = evaluate_and_summarize(model, load_usable_dataset(*dataset.calibrations, short_directory))
    assert short_directory in summary.verdict
    assert (summary.status is Status.GOOD) is is_expected_to_pass


@pytest.fixture
def non_recovering_model(model):
    sample_indices = itertools.count()

    def ignore_every_tenth_offset(steering, frames):
        # Only the recovery test has a batch of this size, with views from the left, the center and the right.
        if len(frames) == 3 * _SAMPLES_PER_BATCH:
            views = steering.reshape(-1, 3)
            is_ignored = np.array([next(sample_indices) % 10 == 0 for _ in views])
            return np.where(is_ignored[:, None], views[:, 1:2], views).ravel()
        return steering

    return wrap_model(model, ignore_every_tenth_offset)


def test_long_clean_drive_passes_without_the_recovery_test(non_recovering_model, dataset, evaluation, monkeypatch):
    required_meters = evaluation.worst_log.unseen_meters - 1
    monkeypatch.setattr("pipeline.tasks.steering.evaluation._MIN_METERS_WITHOUT_RECOVERY", required_meters)
    assert evaluate_on_recordings(non_recovering_model, dataset).status is Status.GOOD


def test_model_that_does_not_recover_from_an_offset_is_failed(non_recovering_model, dataset):
    summary = evaluate_and_summarize(non_recovering_model, dataset)
    assert summary.status is Status.DOUBTFUL
    assert summary.metrics["trial"]["departures"] == 0
    assert summary.metrics["no_recovery_share"] == pytest.approx(0.1, abs=0.02)


def test_cornering_speed_is_limited_by_hairpins(tmp_path):
    dataset = load_usable_dataset(record_drive(tmp_path / "laps", lambda _: 0, lap_count=0.4, is_hard=True))
    cornering_speed = dataset.main_calibration.cornering_speed
    assert cornering_speed == pytest.approx(dataset.recording.speed.mean(), abs=2)
    assert cornering_speed < 19


def test_model_for_another_rig_gets_a_diagnostic(model, dataset):
    summary = evaluate_and_summarize(wrap_model(model, rig=Rig(horizon_row=88)), dataset)
    assert "another car or camera: a horizon at row 88" in summary.diagnostics[0].what


def test_model_for_another_frame_shape_is_rejected(model, dataset):
    with pytest.raises(UserError, match="frames of 160x120, against 320x160"):
        evaluate_on_recordings(wrap_model(model, rig=Rig(160, 120)), dataset)


def test_commands_are_delayed_on_builtin_circuits(model):
    high_gain_model = wrap_model(model, lambda steering, _: 6 * steering)
    assert evaluate_on_circuits(model, [Circuit(1)], RIG).passed_speed == 30
    assert evaluate_on_circuits(high_gain_model, [Circuit(1)], RIG).passed_speed != 30


@pytest.mark.parametrize(
    ("worse_values", "better_values", "expected_phrase"),
    [
        (
            {"departure_rows": (20, 60, 100, 140), "offset": 0.1},
            {"departure_rows": (20, 60), "offset": 0.9, "speed": 9},
            "4 departures against 2",
        ),
        ({"speed": 9, "offset": 0.1}, {"speed": 30, "offset": 0.9}, "clean up to 9 mph, against 30 mph"),
        ({"recovery_failure_rate": 0.5}, {"offset": 0.9}, "no recovery from 50.0% of poses, against 0.0%"),
        ({"offset": 0.9}, {"offset": 0.2}, "a cross-track error of 0.90 m, against 0.20 m"),
    ],
    ids=["departures", "speed", "recovery", "cross-track error"],
)
def test_regression_names_the_first_metric_that_differs(evaluation, worse_values, better_values, expected_phrase):
    worse = replace_result(evaluation, **worse_values)
    better = replace_result(evaluation, **better_values)
    assert format_regression(find_regression(worse, better), RIG) == expected_phrase
    assert find_regression(better, worse) is None


@pytest.mark.parametrize("offset", [0.2, 0.21])
def test_nearly_equal_result_is_no_regression(evaluation, offset):
    assert find_regression(replace_result(evaluation, offset=offset), replace_result(evaluation, offset=0.2)) is None


def test_failure_locations_are_ranked_and_start_before_their_departures(evaluation):
    summary = summarize_recording_evaluation(replace_result(evaluation, departure_rows=(5, 120, 130)))
    worst_location, other_location = summary.metrics["trial"]["failure_locations"]
    # A line number is its row index plus 1.
    assert 80 < worst_location["first_line"] < 115
    assert worst_location["last_line"] == 131
    assert worst_location["departure_count"] == 2
    assert other_location == {"first_line": 1, "last_line": 6, "departure_count": 1}
    advice = summary.diagnostics[0].advice
    assert f"lines {worst_location['first_line']}-131 (2 times), 1-6 (1 time)" in advice
    assert "python -m pipeline.train --init_from=" in advice


def test_clean_result_has_no_failure_locations(evaluation):
    assert summarize_recording_evaluation(evaluation).metrics["trial"]["failure_locations"] == []


@pytest.mark.parametrize(("side_correction", "yaw_correction"), [(0.14, 1.8), (0.2, 2.1), (0.2, 0), (0, 0)])
@pytest.mark.parametrize(
    "reason", [VerdictReason.OSCILLATES, VerdictReason.DOES_NOT_RECOVER, VerdictReason.NO_BETTER_THAN_STRAIGHT]
)
def test_advice_never_repeats_the_flags_in_use(model, evaluation, reason, side_correction, yaw_correction):
    values_in_use = {"side_correction": side_correction, "yaw_correction": yaw_correction, "epochs": 3}
    wrapped_model = wrap_model(model, gains=CorrectionGains(side_correction, 0, yaw_correction))
    failed_evaluation = dataclasses.replace(replace_log(evaluation, reason=reason), model=wrapped_model)
    advice = summarize_recording_evaluation(failed_evaluation).diagnostics[0].advice
    advised_flags = re.findall(r"--(\w+)=(\d+(?:\.\d+)?)", advice)
    assert advised_flags
    assert [name for name, value in advised_flags if float(value) == values_in_use.get(name)] == []


@pytest.mark.parametrize(
    ("validation_losses", "expected_flags"), [((3, 2, 1), "--epochs=6."), ((3, 1, 2), "--epochs=6 --patience=0.")]
)
def test_advice_to_train_longer_disables_early_stopping(model, evaluation, validation_losses, expected_flags):
    history = tuple({"validation_loss": loss} for loss in validation_losses)
    failed_evaluation = dataclasses.replace(
        replace_log(evaluation, reason=VerdictReason.NO_BETTER_THAN_STRAIGHT), model=wrap_model(model, history=history)
    )
    assert summarize_recording_evaluation(failed_evaluation).diagnostics[0].advice.endswith(expected_flags)


@pytest.mark.parametrize(
    ("rig", "is_synthetic", "message"),
    [
        (RIG, True, "generated laps"),
        (Rig(horizon_row=88), False, "horizon at row 88"),
        (Rig(full_lock=40), False, "a turn"),
    ],
)
def test_other_rig_or_synthetic_data_conflicts_with_the_current_model(steering_model, rig, is_synthetic, message):
    assert message in find_card_conflict(rig, is_synthetic, steering_model.card)


@pytest.mark.parametrize(("rig", "is_synthetic"), [(RIG, True), (Rig(focal_length=150, horizon_row=63), False)])
def test_similar_rig_and_same_kind_of_data_are_no_conflict(steering_model, rig, is_synthetic):
    current_card = msgspec.structs.replace(steering_model.card, is_synthetic=is_synthetic)
    assert find_card_conflict(rig, is_synthetic, current_card) is None


@pytest.mark.parametrize(
    ("status", "rig", "has_conflict"),
    [
        ("unknown", Rig(horizon_row=88), False),
        ("good", Rig(horizon_row=88), True),
        ("unknown", Rig(160, 120, 120), True),
    ],
)
def test_car_model_without_a_verdict_conflicts_only_by_frame_shape(steering_model, status, rig, has_conflict):
    current_card = msgspec.structs.replace(steering_model.card, is_on_board=True, status=status)
    assert bool(find_card_conflict(rig, False, current_card)) == has_conflict

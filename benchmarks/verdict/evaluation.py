"""Benchmarks against simulators' ground truth: the verdict, the calibration, and the bridge in MetaDrive."""

import json
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.measure import BenchmarkConfig, start_bridge, start_server
from benchmarks.metadrive.environment import install_metadrive
from benchmarks.verdict.cases import DEFAULT_VARIANT_NAME, SCENARIOS, VerdictCase, split_cases
from benchmarks.verdict.scenarios import RECORDING_SPEED_MPH, TEST_DRIVE_SECONDS, Scenario
from pipeline.evaluation.metrics import Status
from pipeline.tasks.steering.calibration.measurement import measure_rig
from pipeline.tasks.steering.config import CalibrationConfig
from pipeline.tasks.steering.dataset import SteeringDataset, load_dataset, make_calibration_log
from pipeline.tasks.steering.evaluation import LogEvaluation, VerdictReason, evaluate_on_recordings
from pipeline.tasks.steering.external import open_steering_model
from pipeline.tasks.steering.models import SteeringModel
from pipeline.tasks.steering.sampling import select_validation_rows
from pipeline.tasks.steering.sim.client import drive_through_bridge
from pipeline.tasks.steering.sim.closed_loop import MAX_RECOVERY_FAILURE_RATE
from pipeline.tasks.steering.sim.environment import Action, Observation, Rollout

_GENERATOR_INPUT = ("yuv", "0..255", "60:135")
_REAL_TIME_SPEED_MPH = 30
_VALIDATION_FRACTION = 0.15
# A command takes effect this many frame intervals after its frame.
_FRAMES_IN_FLIGHT = 2
_FRAME_DELAY_SECONDS = 0.05


class DrivingScore(NamedTuple):
    """Orders drivers from best to worst."""

    departures_per_km: float
    cross_track_error: float  # meters


class CaseResult(NamedTuple):
    """A model's verdict and score on a recording, and how it then drove on unseen roads."""

    reason: VerdictReason
    predicted_score: tuple[float, ...]  # departures per km, any excess of failed recoveries, cross-track error
    speed: float  # mph; the verdict's if it passed, and otherwise the recording's
    true_score: DrivingScore  # at `speed`
    reference_score: DrivingScore  # at the recording's speed

    @property
    def has_passed(self) -> bool:
        return self.reason.status == Status.GOOD


class CaseRunner:
    """Caches MetaDrive, recordings, models and their drives in --worlds, so that a second run only evaluates."""

    def __init__(self, config: BenchmarkConfig) -> None:
        self.cache_directory = Path(config.cache_directory).absolute()
        self._donkeycar_venv = config.donkeycar_venv
        self._datasets: dict[Scenario, SteeringDataset] = {}
        self.metadrive_python = install_metadrive(self.cache_directory / "metadrive")

    def load_dataset(self, scenario: Scenario) -> SteeringDataset:
        """Returns the calibrated recording of `scenario`, which is recorded first if it is not cached."""
        if scenario not in self._datasets:
            directory = self.cache_directory / str(scenario) / "recording"
            if not directory.exists():
                self._record_scenario(scenario, directory)
            self._datasets[scenario] = load_dataset([str(directory)], CalibrationConfig()).select_usable()
        return self._datasets[scenario]

    def load_model(self, case: VerdictCase) -> SteeringModel:
        """Returns the model of `case`, which is trained first if it is not cached."""
        path = case.get_model_path(self.cache_directory)
        if not path.exists():
            case.train_model(self.cache_directory, self.load_dataset(case.training_scenario), self._donkeycar_venv)
        dataset = self.load_dataset(case.training_scenario)
        input_overrides = _GENERATOR_INPUT if case.variant_name == "generator" else ()
        return open_steering_model(path, dataset.main_calibration.rig, dataset.recording, input_overrides)

    def evaluate_model(self, model: SteeringModel, scenario: Scenario) -> LogEvaluation:
        """Evaluates `model` on the validation rows of the recording of `scenario`, as `pipeline.train` does."""
        dataset = self.load_dataset(scenario)
        _, is_validation = select_validation_rows(dataset.recording, _VALIDATION_FRACTION)
        return evaluate_on_recordings(model, dataset, is_validation).worst_log

    def drive_model(self, case: VerdictCase, model: SteeringModel, speed: float) -> DrivingScore:
        """Returns the score of `model` on unseen roads of the test scenario, at `speed` mph."""
        path = self.cache_directory / str(case.training_scenario) / case.variant_name / f"{case.test_scenario}-{speed}"

        def choose_actions(observations: Sequence[Observation]) -> list[Action]:
            """Unlike the evaluation, this runs the model as a server does."""
            return [*map(Action, model.predict([*map(Observation.encode_frame, observations)])["steering"])]

        if not path.exists():
            rollout = case.test_scenario.drive_unseen_roads(self.metadrive_python, choose_actions, speed)
            path.write_text(json.dumps(_score_rollout(rollout)))
        return DrivingScore(*json.loads(path.read_text()))

    def run_case(self, case: VerdictCase) -> CaseResult:
        """Evaluates the model of `case`, and drives it at the recording's speed and at any that its verdict gives."""
        model = self.load_model(case)
        evaluation = self.evaluate_model(model, case.test_scenario)
        assert evaluation.closed_loop
        rig = evaluation.rig
        reference_speed = RECORDING_SPEED_MPH
        if not rig.profile.is_scale_normalized:
            reference_speed = min(reference_speed, round(evaluation.calibration.cornering_speed))
        speed = evaluation.passed_speed or reference_speed
        if evaluation.passed_speed and rig.profile.is_scale_normalized:
            speed = round(RECORDING_SPEED_MPH * speed / rig.nominal_speed)
        first_result = evaluation.closed_loop
        while first_result.faster_result:
            first_result = first_result.faster_result
        score = _score_rollout(first_result.rollout)
        recovery_excess = max(0, (evaluation.recovery_failure_rate or 0) - MAX_RECOVERY_FAILURE_RATE)
        return CaseResult(
            evaluation.reason,
            (score.departures_per_km, recovery_excess, score.cross_track_error),
            speed,
            self.drive_model(case, model, speed),
            self.drive_model(case, model, reference_speed),
        )

    def _record_scenario(self, scenario: Scenario, directory: Path) -> None:
        if scenario.road_type != "tub":
            scenario.write_recording(self.metadrive_python, directory)
            return
        recording = self.load_dataset(scenario._replace(road_type="metadrive")).recording
        (directory / "IMG").mkdir(parents=True)
        lines = ["center,steering,throttle"]
        for path, steering, throttle in zip(
            recording.images[:, 0], recording.steering, recording.throttle, strict=True
        ):
            name = f"IMG/{Path(path).name}"
            (directory / name).hardlink_to(path)
            lines.append(f"{name},{steering},{throttle}")
        (directory / "driving_log.csv").write_text("\n".join(lines) + "\n")


def _score_rollout(rollout: Rollout) -> DrivingScore:
    return DrivingScore(1000 * len(rollout.departures) / rollout.meters, rollout.cross_track_error)


def format_verdict_summary(results: Sequence[CaseResult]) -> str:
    """Counts the passed models that leave the road and the clean drivers that pass, and correlates the scores."""

    def compute_ranks(scores: Sequence[tuple[float, ...]]) -> list[int]:
        return [sorted(scores).index(score) for score in scores]

    passed = [result for result in results if result.has_passed]
    clean = [result for result in results if not result.true_score.departures_per_km]
    correlation = np.corrcoef(
        compute_ranks([result.predicted_score for result in results]),
        compute_ranks([result.reference_score for result in results]),
    )[0, 1]
    return (
        f"{len(results)} cases: {sum(result.true_score.departures_per_km > 0 for result in passed)} of {len(passed)} "
        f"passed left the road; {sum(result.has_passed for result in clean)} of {len(clean)} clean drivers passed; "
        f"rank correlation {correlation:.2f}"
    )


def benchmark_verdicts(config: BenchmarkConfig) -> Iterator[str]:
    """Compares each case's verdict with its true closed-loop driving."""
    runner = CaseRunner(config)
    for split_name, cases in split_cases().items():
        results = []
        for case in cases:
            result = runner.run_case(case)
            results.append(result)
            yield f"{case}: {result.reason.name}; {result.true_score} at {result.speed} mph"
        yield f"{split_name} half, {format_verdict_summary(results)}"


def benchmark_calibration(config: BenchmarkConfig) -> Iterator[str]:
    """Compares the rig that is estimated from each scenario's recording with the ground truth."""
    runner = CaseRunner(config)
    for scenario in SCENARIOS:
        recording = runner.load_dataset(scenario).recording
        true_rig = scenario.rig
        start_time = time.perf_counter()
        measurement = measure_rig(make_calibration_log(recording))
        seconds = time.perf_counter() - start_time
        assert measurement is not None, f"cannot estimate the rig of {scenario}"
        estimated_rig = measurement.rig
        yield (
            f"{scenario}: horizon {estimated_rig.horizon_row - true_rig.horizon_row:+.1f} rows, "
            f"scale {estimated_rig.road_scale / true_rig.road_scale - 1:+.0%}, "
            f"gain {estimated_rig.turn_scale / true_rig.turn_scale - 1:+.0%}, "
            f"delay {estimated_rig.steering_delay:.2f} s, in {seconds:.1f} s"
        )


def benchmark_bridge_in_metadrive(config: BenchmarkConfig) -> Iterator[str]:
    """Drives the default recipe's model of a three-camera recording in MetaDrive through the bridge, in real time."""
    runner = CaseRunner(config)
    scenario = Scenario("metadrive", "udacity")
    model = runner.load_model(VerdictCase(scenario, scenario, DEFAULT_VARIANT_NAME))
    with (
        start_server(model.path.parents[1]) as server,
        start_bridge(server, f"--speed={_REAL_TIME_SPEED_MPH}") as bridge,
    ):
        address = ("127.0.0.1", bridge.port)
        roads = scenario.generate_roads(
            runner.metadrive_python, TEST_DRIVE_SECONDS, _REAL_TIME_SPEED_MPH, is_unseen=True
        )
        rollout = Rollout([drive_through_bridge([road], address, _FRAME_DELAY_SECONDS).steps for road in roads])
    mean_speed = np.mean([step.speed for step in rollout.steps])
    latency_ms = 1000 * _FRAMES_IN_FLIGHT * np.mean([step.seconds for step in rollout.steps])
    yield (
        f"{len(rollout.departures)} departures in {rollout.seconds:.0f} s at {mean_speed:.1f} mph, "
        f"{rollout.cross_track_error:.2f} m from the lane's center, with {latency_ms:.0f} ms of latency"
    )

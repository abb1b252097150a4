"""Benchmarks of steering generalization: unseen drivers, hard circuits, fine-tuning and lane positions."""

import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from benchmarks.measure import (
    REPOSITORY_ROOT,
    SHIPPED_STEERING_EXPORT,
    BenchmarkConfig,
    measure_command,
    measure_training,
    run_evaluation,
    run_json_command,
    start_bridge,
    start_server,
)
from pipeline.evaluation.exported_model import ExportedModel
from pipeline.tasks.registry import parse_recipe
from pipeline.tasks.steering.calibration.rig import Rig
from pipeline.tasks.steering.data.reader import read_recordings
from pipeline.tasks.steering.models import SteeringExport, make_policy
from pipeline.tasks.steering.sim.circuit import generate_test_circuits
from pipeline.tasks.steering.sim.environment import DelayedEnvironment, run_rollout
from pipeline.tasks.steering.sim.track import Lap

_RECIPE_FLAG = f"--flagfile={REPOSITORY_ROOT / 'recipes/steer-all-tracks.flags'}"
# Maps the drivers that a cross-validation fold excludes from training to the fold's test recordings.
_FOLDS = {
    ("7558422012", "grichali"): ("data/7558422012", "data/grichali"),
    ("b-sh",): ("data/b-sh/track1_stay_center",),
}
_SEEDS = (0, 1, 2)
_CIRCUIT_COUNT = 10
_CONSTANT_SPEEDS_MPH = range(27, 9, -1)
_FINE_TUNING_SECONDS = 60
_MAX_FRAME_SECONDS = 0.2  # A longer gap between rows is a pause in the recording.


def _count_interventions(export_directory: Path, recording_path: str, *flags: str) -> int:
    return run_evaluation(export_directory / "steering", recording_path, *flags)["replay"]["interventions"]


def _train_fold(config: BenchmarkConfig, excluded_drivers: Sequence[str], seed: int) -> Path:
    """Trains the all-tracks recipe without `excluded_drivers`, unless it is cached. Returns the export directory."""

    def join_included(values: Sequence[str]) -> str:
        return ",".join(value for value in values if not any(driver in value for driver in excluded_drivers))

    export_directory = Path(config.cache_directory) / f"without-{excluded_drivers[0]}-{seed}"
    if not (export_directory / "steering").exists():
        recipe = parse_recipe([_RECIPE_FLAG])
        measure_command(
            "pipeline.train",
            _RECIPE_FLAG,
            f"--data={join_included(recipe.run.data)}",
            f"--weights={join_included(recipe.task_config.rows.weights)}",
            f"--seed={seed}",
            f"--export_dir={export_directory}",
            f"--run_dir={export_directory}",
        )
    return export_directory


def benchmark_unseen_drivers(config: BenchmarkConfig) -> Iterator[str]:
    """Evaluates the all-tracks recipe on drivers that were excluded from its training, with three seeds."""
    for excluded_drivers, test_recordings in _FOLDS.items():
        export_directories = [_train_fold(config, excluded_drivers, seed) for seed in _SEEDS]
        for recording_path in test_recordings:
            results = [run_evaluation(directory / "steering", recording_path) for directory in export_directories]
            figures = {
                "departures": [metrics["replay"]["interventions"] for metrics in results],
                "response": [round(metrics["view_check"]["real_response"], 2) for metrics in results],
                "ratio": [round(metrics["view_check"]["ratio"], 2) for metrics in results],
            }
            for name, values in figures.items():
                yield f"{recording_path}, {name}: {values}, median {statistics.median(values)}"


def benchmark_student_models(config: BenchmarkConfig) -> Iterator[str]:
    """Evaluates other people's models in data/students on the second driver's lake."""
    for model_path in sorted(Path("data/students").glob("*.h5")):
        yield f"{model_path.stem}: {run_evaluation(model_path, 'data/b-sh/track1_stay_center')['verdict']}"


def benchmark_hard_circuits(config: BenchmarkConfig) -> Iterator[str]:
    """Compares the bridge's speed control with the highest safe constant speed, both with 100 ms of delay.

    The constant speeds are driven in simulated time, and the bridge in real time.
    """
    policy = make_policy(SteeringExport(ExportedModel(SHIPPED_STEERING_EXPORT)))
    circuits = generate_test_circuits(_CIRCUIT_COUNT, is_hard=True)
    for speed in _CONSTANT_SPEEDS_MPH:
        laps = [DelayedEnvironment(Lap(circuit, Rig(), speed=speed)) for circuit in circuits]
        if not run_rollout(laps, policy).departures:
            yield f"highest constant speed with no departure: {speed} mph"
            break
    with start_server() as server, start_bridge(server, "--speed=30") as bridge:
        # Two frames are in flight, so a command takes effect 2 x --delay after its frame.
        metrics = run_json_command(
            "pipeline.drive", f"--port={bridge.port}", f"--circuits={_CIRCUIT_COUNT}", "--hard", "--delay=0.05"
        )
    yield f"through the bridge: {metrics['interventions']} departures, at a mean of {metrics['mean_speed']} mph"


def benchmark_fine_tuning(config: BenchmarkConfig) -> Iterator[str]:
    """Trains on the first minute of a driver that the base model has not seen, and evaluates on the remainder."""
    for excluded_drivers, test_recordings in _FOLDS.items():
        base_directory = _train_fold(config, excluded_drivers, seed=0)
        initializations = {
            "from scratch": ["--nopretrained"],
            "fine-tuned": [f"--init_from={base_directory / 'steering'}"],
        }
        for recording_path in test_recordings:
            recording = read_recordings([recording_path])
            elapsed_seconds = np.cumsum(np.diff(recording.seconds, prepend=0).clip(0, _MAX_FRAME_SECONDS))
            last_training_line = recording.line_number[elapsed_seconds < _FINE_TUNING_SECONDS].max()
            exclude_test_rows = f"--exclude={last_training_line + 1}-{recording.line_number.max()}"
            exclude_training_rows = f"--exclude=1-{last_training_line}"
            count = _count_interventions(base_directory, recording_path, exclude_training_rows)
            yield f"{recording_path}, base model: {count} interventions"
            for name, flags in initializations.items():
                training, export_directory = measure_training(f"--data={recording_path}", exclude_test_rows, *flags)
                count = _count_interventions(export_directory, recording_path, exclude_training_rows)
                yield f"{recording_path}, {name}: {count} interventions, in {training.seconds:.1f} s"


def benchmark_lane_positions(config: BenchmarkConfig) -> Iterator[str]:
    """Trains on jungle-track drivers who follow the road's center, the right lane or both, and evaluates on each."""
    center_recording = "data/7558422012"
    center_test_recording = "data/BxxxDxHxxx"
    lane_recording = "data/nicholas-necyk/track2"
    exclude_first_half = f"--exclude={lane_recording}:1-3500"
    exclude_second_half = f"--exclude={lane_recording}:3501-9999"
    training_flags = {
        "the center": [f"--data={center_recording}"],
        "the lane": [f"--data={lane_recording}", exclude_second_half],
        "the lane, --noflip": [f"--data={lane_recording}", exclude_second_half, "--noflip"],
        "both": [f"--data={center_recording},{lane_recording}", exclude_second_half],
    }
    for name, flags in training_flags.items():
        _, export_directory = measure_training(*flags)
        center_count = _count_interventions(export_directory, center_test_recording)
        lane_count = _count_interventions(export_directory, lane_recording, exclude_first_half)
        yield (
            f"trained on {name}: {center_count} interventions on a third driver in the center, "
            f"{lane_count} on the second half of the lane recording"
        )

"""Trains Roadcraft and Donkeycar on the same tubs, and compares their training times and their .tflite models."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.measure import BenchmarkConfig, measure_command, measure_training, run_evaluation
from benchmarks.model_car.tubs import split_tub
from benchmarks.peers import donkeycar
from benchmarks.verdict.cases import SEED_VARIANT_NAMES, TUB_SCENARIOS, VerdictCase
from benchmarks.verdict.evaluation import CaseRunner
from pipeline.tasks.steering.data.reader import read_recordings
from roadcraft.errors import UserError
from roadcraft.filesystem import create_temp_directory

_PILOT_SPEED_MPH = 30


class TrainedPilot(NamedTuple):
    """A .tflite model, and the wall time of training and converting it."""

    path: Path
    seconds: float


def _convert_for_donkeycar(export_path: Path, output_directory: Path) -> TrainedPilot:
    model_path = output_directory / "roadcraft.tflite"
    flags = (f"--model={export_path}", "--format=donkeycar", "--force", f"--output={model_path}")
    return TrainedPilot(model_path, measure_command("pipeline.export", *flags).seconds)


def _train_with_roadcraft(tub_directory: Path, output_directory: Path) -> TrainedPilot:
    training, export_directory = measure_training(f"--data={tub_directory}")
    pilot = _convert_for_donkeycar(export_directory / "car", output_directory)
    return pilot._replace(seconds=training.seconds + pilot.seconds)


def _train_with_donkeycar(donkeycar_venv: str, tub_directory: Path, output_directory: Path) -> TrainedPilot:
    """Runs `donkey train`, unless `output_directory` caches its model and its time."""
    car_directory = output_directory / "car"
    seconds_path = output_directory / "seconds"
    if not seconds_path.exists():
        frame_size = read_recordings([str(tub_directory)]).rig.frame_size
        seconds = donkeycar.measure_training(donkeycar_venv, tub_directory, car_directory, frame_size)
        seconds_path.write_text(str(seconds))
    return TrainedPilot(car_directory / "models/pilot.tflite", float(seconds_path.read_text()))


def _create_output_directory(config: BenchmarkConfig, name: str) -> Path:
    if not config.donkeycar_venv:
        raise UserError("this benchmark needs --donkeycar, a virtual environment with Donkeycar 5")
    directory = Path(config.cache_directory).absolute() / name
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def benchmark_real_tubs(config: BenchmarkConfig) -> Iterator[str]:
    """Trains both on each tub in --tubs, and replays both models on the tub's test split."""
    for tub_directory in map(Path, config.tubs):
        output_directory = _create_output_directory(config, tub_directory.name)
        train_tub, test_tub = split_tub(tub_directory, output_directory)
        pilots = {
            "Roadcraft": _train_with_roadcraft(train_tub, output_directory),
            "Donkeycar": _train_with_donkeycar(config.donkeycar_venv, train_tub, output_directory),
        }
        for name, pilot in pilots.items():
            metrics = run_evaluation(pilot.path, test_tub)
            yield (
                f"{tub_directory.name}, {name}: trained in {pilot.seconds:.0f} s; "
                f"{metrics['replay']['interventions']} interventions in {metrics['replay']['seconds']:.0f} s, "
                f"always straight {metrics['always_straight']['interventions']}. {metrics['verdict']}"
            )


def benchmark_donkeycar_pilot(config: BenchmarkConfig) -> Iterator[str]:
    """Trains both on MetaDrive tubs, and drives their models on unseen roads with Donkeycar's pilot class.

    Donkeycar trains only on the "small" rig, which has its default frame size; the others take it four times as long.
    """
    runner = CaseRunner(config)
    for scenario in TUB_SCENARIOS:
        for variant_name in (*SEED_VARIANT_NAMES, *(["donkeycar"] if scenario.rig_name == "small" else [])):
            case = VerdictCase(scenario, scenario, variant_name)
            model_path = runner.load_model(case).path
            if model_path.is_dir():
                model_path, _ = _convert_for_donkeycar(model_path, create_temp_directory())
            with donkeycar.start_pilot(config.donkeycar_venv, model_path) as policy:
                rollout = scenario.drive_unseen_roads(runner.metadrive_python, policy, _PILOT_SPEED_MPH)
            yield f"{case}: {len(rollout.departures)} departures, cross-track error {rollout.cross_track_error:.2f} m"

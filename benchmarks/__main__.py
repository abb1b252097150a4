"""Runs the benchmarks, each with its baseline if it has one. Timings are valid only on an otherwise idle machine."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from benchmarks import (
    commands,
    corrections,
    dashboard,
    growth,
    release,
    requests,
    scenes,
    scheduling,
    soak,
    tracks,
    training,
)
from benchmarks.measure import BenchmarkConfig
from benchmarks.model_car import comparison
from benchmarks.verdict import evaluation
from roadcraft.cli import run_command
from roadcraft.errors import UserError
from roadcraft.flags import option

# Each benchmark yields the lines of its result.
BENCHMARKS: dict[str, Callable[[BenchmarkConfig], Iterator[str]]] = {
    "input": training.benchmark_input_pipeline,
    "train": training.benchmark_steering_training,
    "growth": training.benchmark_dataset_growth,
    "readers": growth.benchmark_reader_growth,
    "scene_growth": growth.benchmark_scene_training_growth,
    "signs": training.benchmark_time_to_accuracy,
    "latency": requests.benchmark_steering_latency,
    "requests": requests.benchmark_sign_throughput,
    "detector": scenes.benchmark_detector_training,
    "gtsdb": scenes.benchmark_gtsdb_accuracy,
    "scenes": scenes.benchmark_scene_throughput,
    "alarms": scenes.benchmark_false_positives,
    "cores": scheduling.benchmark_scene_requests,
    "contention": scheduling.benchmark_steering_under_load,
    "startup": requests.benchmark_bridge_startup,
    "replay": commands.benchmark_replay,
    "commands": commands.benchmark_commands,
    "release": release.benchmark_against_release,
    "retrain": dashboard.benchmark_retraining,
    "page": dashboard.benchmark_page_latency,
    "seek": dashboard.benchmark_long_recordings,
    "soak": soak.run_soak_test,
    "tubs": comparison.benchmark_real_tubs,
    "pilot": comparison.benchmark_donkeycar_pilot,
    "drivers": tracks.benchmark_unseen_drivers,
    "students": tracks.benchmark_student_models,
    "circuits": tracks.benchmark_hard_circuits,
    "lanes": tracks.benchmark_lane_positions,
    "tuning": tracks.benchmark_fine_tuning,
    "corrections": corrections.benchmark_corrections,
    "rig": evaluation.benchmark_calibration,
    "verdict": evaluation.benchmark_verdicts,
    "metadrive": evaluation.benchmark_bridge_in_metadrive,
}


@dataclass(frozen=True)
class BenchmarkCommandConfig(BenchmarkConfig):
    """The flags of `python -m benchmarks`."""

    only: tuple[str, ...] = option(tuple(BENCHMARKS), "Names of the benchmarks to run.")


def main(config: BenchmarkCommandConfig) -> None:
    for name in config.only:
        if name not in BENCHMARKS:
            raise UserError(f"--only takes names from {', '.join(BENCHMARKS)}; got {name!r}")
    for name in config.only:
        for line in BENCHMARKS[name](config):
            print(f"{name:12}{line}", flush=True)


if __name__ == "__main__":
    run_command(main, BenchmarkCommandConfig())

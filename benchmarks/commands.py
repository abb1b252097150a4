"""Benchmarks of the replay and of the commands that have no baseline."""

import shutil
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.controls import RoadlessSegment, drive_as_recorded
from benchmarks.measure import SHIPPED_STEERING_EXPORT, BenchmarkConfig, measure_command, start_server
from pipeline.evaluation.exported_model import ExportedModel
from pipeline.tasks.steering.calibration.rig import Rig
from pipeline.tasks.steering.data.reader import read_recordings
from pipeline.tasks.steering.data.recording import CENTER
from pipeline.tasks.steering.models import SteeringExport, make_policy
from pipeline.tasks.steering.sim.circuit import Circuit
from pipeline.tasks.steering.sim.environment import Action, run_rollout, steer_straight
from pipeline.tasks.steering.sim.replay import ReplayEnvironment, Segment, find_replay_segments
from pipeline.tasks.steering.sim.track import Lap
from roadcraft.filesystem import create_temp_directory, walk_files
from roadcraft.images import IMAGE_SUFFIXES, encode_jpeg

_REPLAY_SPEED_MPH = 20
# Recorded steering cannot correct itself, so it is replayed slowly enough for the command delay not to matter.
_OPEN_LOOP_SPEED_MPH = 3
_SMALL_ROW_COUNT = 500
_SMALL_IMAGE_COUNT = 20
_LARGE_IMAGE_COUNT = 5000


def benchmark_replay(config: BenchmarkConfig) -> Iterator[str]:
    """Measures the replay's speed, the interventions of the shipped model and three controls, and the renderer."""
    segments = find_replay_segments(read_recordings([config.recording]))
    policy = make_policy(SteeringExport(ExportedModel(SHIPPED_STEERING_EXPORT)))

    def make_environments(segments: Sequence[Segment], speed: float = _REPLAY_SPEED_MPH) -> list[ReplayEnvironment]:
        return [ReplayEnvironment(segment, speed) for segment in segments]

    start_time = time.perf_counter()
    rollout = run_rollout(make_environments(segments), policy)
    yield f"{rollout.seconds / (time.perf_counter() - start_time):.0f} times real time"
    rollouts = {
        "shipped model": rollout,
        "recorded steering": drive_as_recorded(make_environments(segments, _OPEN_LOOP_SPEED_MPH)),
        "always straight": run_rollout(make_environments(segments), steer_straight),
        "shipped model on bare ground": run_rollout(make_environments([*map(RoadlessSegment, segments)]), policy),
    }
    for name, rollout in rollouts.items():
        yield f"{name}: {len(rollout.departures)} departures"
    yield f"built-in track on one core, as JPEG: {_measure_render_rate(Rig()):,.0f} frames/s"


def _measure_render_rate(rig: Rig) -> float:
    lap = Lap(Circuit(0), rig)
    frame_count = 0
    start_time = time.perf_counter()
    while not lap.is_finished:
        encode_jpeg(lap.render_view())
        frame_count += 1
        lap.apply_action(Action(lap.reference_steering))
    return frame_count / (time.perf_counter() - start_time)


def benchmark_commands(config: BenchmarkConfig) -> Iterator[str]:
    """Times describe, evaluate, video and classify on a small and a large input, and `pipeline.train --help`."""
    yield from _benchmark_recording_commands(config.recording)
    yield from _benchmark_classify_command(Path(config.gtsrb))
    yield f"train --help: {measure_command('pipeline.train', '--help').seconds:.2f} s"


def _benchmark_recording_commands(recording_path: str) -> Iterator[str]:
    recording = read_recordings([recording_path])
    small_recording_path = create_temp_directory()
    (small_recording_path / "IMG").symlink_to(Path(recording.images[0, CENTER]).parent.absolute())
    log_lines = Path(recording.log_name[0]).read_text().splitlines()
    (small_recording_path / "driving_log.csv").write_text("\n".join(log_lines[:_SMALL_ROW_COUNT]))

    run_flag = f"--run_dir={create_temp_directory()}"
    model_flag = f"--model={SHIPPED_STEERING_EXPORT}"
    commands = {
        "describe --noreport": ["pipeline.describe", "--noreport"],
        "describe": ["pipeline.describe", run_flag],
        "evaluate --noreport": ["pipeline.evaluate", model_flag, "--noreport"],
        "evaluate": ["pipeline.evaluate", model_flag, run_flag],
        "video": ["pipeline.video", run_flag],
    }
    for name, (module, *flags) in commands.items():
        small_seconds = measure_command(module, *flags, f"--data={small_recording_path}").seconds
        large_seconds = measure_command(module, *flags, f"--data={recording_path}").seconds
        yield f"{name}: {small_seconds:.1f} s for {_SMALL_ROW_COUNT} rows, {large_seconds:.1f} s for {len(recording):,}"


def _benchmark_classify_command(dataset_directory: Path) -> Iterator[str]:
    image_paths = [path for path in walk_files(dataset_directory) if path.lower().endswith(IMAGE_SUFFIXES)]
    with start_server() as server:
        for selected_paths in (image_paths[:_SMALL_IMAGE_COUNT], image_paths[:_LARGE_IMAGE_COUNT]):
            input_directory = create_temp_directory()
            for index, path in enumerate(selected_paths):
                shutil.copyfile(path, input_directory / f"{index}{Path(path).suffix}")
            seconds = measure_command("serving.classify", f"--server={server.address}", input_directory).seconds
            yield f"classify: {seconds:.1f} s for {len(selected_paths):,} images"

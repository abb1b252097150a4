"""Times the steering commands beside those of an earlier release."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from benchmarks.measure import REPOSITORY_ROOT, BenchmarkConfig
from roadcraft.filesystem import create_temp_directory, walk_files

# A module and its flags.
_Command = Sequence[str]


def benchmark_against_release(config: BenchmarkConfig) -> Iterator[str]:
    """Runs each case once in the release's checkout and then in this one, each with its own defaults and model."""
    if not config.release_directory:
        yield "skipped: it needs --release=DIR, a checkout of release 0.2.0"
        return
    recording = Path(config.recording).resolve()
    tubs = [Path(tub).resolve() for tub in config.tubs]
    cases: list[tuple[str, Path, Callable[[Path, Path], Iterable[_Command]]]] = [
        ("evaluate", recording, _make_evaluation_commands),
        ("video", recording, _make_video_commands),
        ("train", recording, _make_training_commands),
        *((f"{tub.name} to .tflite", tub, _make_tub_commands) for tub in tubs),
    ]
    for name, data, make_commands in cases:
        seconds = []
        for checkout in (Path(config.release_directory), REPOSITORY_ROOT):
            # Both sides find the data in the operating system's cache.
            for path in walk_files(data):
                Path(path).read_bytes()
            seconds.append(_measure_commands(checkout, make_commands(data, create_temp_directory())))
        release_seconds, own_seconds = seconds
        yield f"{name}: {own_seconds:.1f} s against {release_seconds:.1f} s, {release_seconds / own_seconds:.2f} times"


def _make_evaluation_commands(data: Path, output_directory: Path) -> list[_Command]:
    return [("pipeline.evaluate", "--model=exports/steering", f"--data={data}", f"--run_dir={output_directory}")]


def _make_video_commands(data: Path, output_directory: Path) -> list[_Command]:
    return [("pipeline.video", f"--data={data}", f"--run_dir={output_directory}")]


def _make_training_commands(data: Path, output_directory: Path) -> list[_Command]:
    return [("pipeline.train", f"--data={data}", f"--run_dir={output_directory}", f"--export_dir={output_directory}")]


def _make_tub_commands(tub: Path, output_directory: Path) -> Iterator[_Command]:
    yield from _make_training_commands(tub, output_directory)
    # The model's name depends on the release, so it is looked up after training.
    [export] = output_directory.glob("*/1")
    yield "pipeline.export", f"--model={export}", "--format=donkeycar", f"--output={output_directory / 'pilot.tflite'}"


def _measure_commands(checkout: Path, commands: Iterable[_Command]) -> float:
    """Returns the wall time in seconds of running `commands` in order, with the code in `checkout`."""
    environment = os.environ | {"PYTHONPATH": str(checkout.resolve())}
    start_time = time.perf_counter()
    for command in commands:
        subprocess.run(
            [sys.executable, "-m", *command], cwd=checkout, env=environment, stdout=subprocess.DEVNULL, check=True
        )
    return time.perf_counter() - start_time

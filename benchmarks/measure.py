"""The flags that all benchmarks share, and helpers that run and time Roadcraft's commands."""

import json
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from roadcraft.concurrency import ServiceProcess
from roadcraft.filesystem import create_temp_directory
from roadcraft.flags import option

REPOSITORY_ROOT = Path(__file__).parents[1]
SHIPPED_EXPORTS = REPOSITORY_ROOT / "exports"
SHIPPED_STEERING_EXPORT = SHIPPED_EXPORTS / "steering/1"
# The size of a large input, relative to a typical one.
GROWTH_FACTOR = 10

# A process inherits its parent's peak memory, so this small one starts the command, and prints its peak last.
_LAUNCHER = """
import resource, subprocess, sys
exit_code = subprocess.call(sys.argv[1:])
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(exit_code)
"""


@dataclass(frozen=True)
class BenchmarkConfig:
    """The data sets and directories that benchmarks use."""

    recording: str = option("data/udacity", "Udacity's sample recording.")
    gtsrb: str = option("data/gtsrb", "GTSRB, with its test split.")
    gtsdb: str = option("data/gtsdb", "GTSDB, with all 900 scenes.")
    scene_models: tuple[str, ...] = option((str(SHIPPED_EXPORTS / "scenes"),), "The models that `gtsdb` scores.")
    donkeycar_venv: str = option("", "A virtual environment with Donkeycar 5.4, as a baseline.", flag_name="donkeycar")
    tubs: tuple[str, ...] = option((), "Version 2 tubs from real cars, whose directory names must differ.")
    cache_directory: str = option(
        "runs/worlds", "Directory that caches MetaDrive, its recordings and their models.", flag_name="worlds"
    )
    release_directory: str = option("", "A checkout of release 0.2.0, as a baseline.", flag_name="release")
    soak_frames: int = option(100_000, "Number of frames in the soak test.", low=1000)


class CommandMeasurement(NamedTuple):
    """The wall time, peak resident memory and output of a finished command."""

    seconds: float
    peak_memory_gb: float
    timed_lines: list[tuple[float, str]]  # each line of stdout, after its arrival time in seconds since the start

    def parse_json(self) -> dict[str, Any]:
        """Returns the JSON object that ends the output."""
        output = "".join(f"\n{line}" for _, line in self.timed_lines)
        return json.loads(output[output.rindex("\n{") :])


def measure_command(module: str, *arguments: str | Path) -> CommandMeasurement:
    """Runs `python -m MODULE ARGUMENTS` to completion, and exits if it fails."""
    start_time = time.perf_counter()
    command = [sys.executable, "-c", _LAUNCHER, sys.executable, "-m", module, *arguments]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    assert process.stdout
    timed_lines = [(time.perf_counter() - start_time, line.rstrip()) for line in process.stdout]
    if exit_code := process.wait():
        raise SystemExit(f"{module} failed with exit code {exit_code}")
    _, max_rss = timed_lines.pop()
    # ru_maxrss is in bytes on macOS and in kibibytes on Linux.
    peak_bytes = int(max_rss) * (1 if sys.platform == "darwin" else 1024)
    return CommandMeasurement(time.perf_counter() - start_time, peak_bytes / 1e9, timed_lines)


def measure_training(*flags: str) -> tuple[CommandMeasurement, Path]:
    """Runs `pipeline.train` with `flags`, and returns its measurement and the temporary directory of its exports."""
    directory = create_temp_directory()
    output_flags = (f"--run_dir={directory}", f"--export_dir={directory}", "--force_publish")
    return measure_command("pipeline.train", *flags, *output_flags), directory


def run_json_command(module: str, *flags: str) -> dict[str, Any]:
    """Runs the command `module` with `flags` and --json, and returns the JSON object that it prints."""
    return measure_command(module, *flags, "--json").parse_json()


def run_evaluation(model: Path, data: str | Path, *flags: str) -> dict[str, Any]:
    """Returns the metrics that `pipeline.evaluate --json` prints for `model` on `data`."""
    return run_json_command("pipeline.evaluate", f"--model={model}", f"--data={data}", "--noreport", *flags)


def start_server(export_directory: Path = SHIPPED_EXPORTS, *flags: str) -> ServiceProcess:
    """Starts the local server on the models in `export_directory`."""
    return ServiceProcess("serving.local", f"--export_dir={export_directory}", *flags)


def start_bridge(server: ServiceProcess, *flags: str) -> ServiceProcess:
    """Waits until `server` listens, and starts a bridge that is connected to it."""
    return ServiceProcess("bridge", f"--server={server.address}", *flags)


def format_percentiles(latencies: Sequence[float]) -> str:
    """Formats the median and the 99th percentile of `latencies`, which are in seconds, as milliseconds."""
    p50, p99 = np.percentile(latencies, [50, 99]) * 1000
    return f"p50 {p50:.1f} ms, p99 {p99:.1f} ms"

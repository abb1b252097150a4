"""Runs unmodified Donkeycar with its default settings, in the separate virtual environment `venv`."""

import json
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pipeline.tasks.steering.data.recording import CENTER, Recording
from pipeline.tasks.steering.sim.environment import Action, Policy

_DEFAULT_FRAME_SIZE = (120, 160)  # height and width


def build_script_command(venv: str, script_name: str, *arguments: object) -> list[str | Path]:
    python = Path(venv).absolute() / "bin/python"
    # -P keeps the script's directory off sys.path, where this file would shadow the donkeycar package.
    return [python, "-P", Path(__file__).with_name(script_name), *map(str, arguments)]


def write_tub(
    venv: str, recording: Recording, tub_directory: Path, frame_size: tuple[int, int] = _DEFAULT_FRAME_SIZE
) -> None:
    """Writes a tub with the center frames of `recording` at `frame_size`, its controls and times, and no speed."""
    rows = zip(recording.images[:, CENTER], recording.steering, recording.throttle, recording.seconds, strict=True)
    command = build_script_command(venv, "donkeycar_tub.py", tub_directory, *frame_size)
    subprocess.run(command, input=json.dumps(list(rows)), text=True, check=True, stdout=sys.stderr)


def measure_training(
    venv: str, tub_directory: Path, car_directory: Path, frame_size: tuple[int, int] = _DEFAULT_FRAME_SIZE
) -> float:
    """Creates a car in `car_directory`, and returns the seconds that `donkey train` takes on `tub_directory`.

    The trained model is models/pilot.tflite in `car_directory`.
    """
    executable = Path(venv).absolute() / "bin/donkey"
    subprocess.run([executable, "createcar", "--path", car_directory], check=True, capture_output=True)
    (car_directory / "myconfig.py").write_text(f"IMAGE_H, IMAGE_W = {frame_size}\n")
    start_time = time.perf_counter()
    subprocess.run(
        [executable, "train", "--tub", tub_directory.absolute(), "--model", "models/pilot.h5"],
        cwd=car_directory,
        check=True,
        stdout=sys.stderr,
    )
    return time.perf_counter() - start_time


@contextmanager
def start_pilot(venv: str, model_path: Path) -> Iterator[Policy]:
    """Yields a policy that steers with `model_path` in Donkeycar's `tflite_linear` pilot, and sets no throttle."""
    command = build_script_command(venv, "donkeycar_pilot.py", model_path)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def predict_steering(frame: bytes) -> float:
            assert process.stdin
            assert process.stdout
            process.stdin.write(frame.hex().encode() + b"\n")
            process.stdin.flush()
            # Donkeycar writes its own messages to stdout too.
            response = next(line for line in process.stdout if line.startswith(b"steering "))
            return float(response.split()[1])

        yield lambda observations: [
            Action(predict_steering(observation.encode_frame())) for observation in observations
        ]

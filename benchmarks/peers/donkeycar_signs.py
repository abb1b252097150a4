"""Runs the exported sign part in Donkeycar's `Vehicle`, between a constant pilot and the template's `DriveMode`.

Run, in Donkeycar's virtual environment: python donkeycar_signs.py MODEL.tflite

The input is a JSON list of sequences of image paths. The camera advances only while the throttle is positive, and the
part's clock advances by one period of the drive loop per iteration. The last line of output is JSON: the frame indices
at which the car stopped in each sequence, and the CPU seconds per frame of the part and of Donkeycar's linear pilot.
"""

import json
import logging
import runpy
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from donkeycar.parts.interpreter import TfLite, keras_to_tflite
from donkeycar.parts.keras import KerasLinear
from donkeycar.parts.transform import Lambda
from donkeycar.templates.complete import DriveMode
from donkeycar.vehicle import Vehicle
from PIL import Image

_FRAME_SIZE = (160, 120)
_LOOP_HZ = 20
_TIMED_FRAME_COUNT = 300


def load_frame(path: str) -> np.ndarray:
    return np.asarray(Image.open(path).convert("RGB").resize(_FRAME_SIZE, Image.Resampling.BOX))


class ReplayCamera:
    """Shows `paths` in order, and records the frames at which the throttle falls to 0."""

    def __init__(self, vehicle: Vehicle, paths: list[str]) -> None:
        self.stop_indices: list[int] = []
        self.seconds = 0.0
        self.is_finished = False
        self._vehicle = vehicle
        self._paths = paths
        self._index = -1
        self._was_moving = True

    def run(self, throttle: float | None) -> np.ndarray | None:
        self.seconds += 1 / _LOOP_HZ
        is_moving = throttle is None or throttle > 0
        if self._was_moving and not is_moving:
            self.stop_indices.append(self._index)
        self._was_moving = is_moving
        self._index += is_moving
        if self._index == len(self._paths):
            self.is_finished = True
            self._vehicle.on = False
            return None
        return load_frame(self._paths[self._index])


def find_stops(part_class: type, model_path: Path, paths: list[str]) -> list[int]:
    vehicle = Vehicle()
    camera = ReplayCamera(vehicle, paths)
    vehicle.add(camera, inputs=["throttle"], outputs=["cam/image_array"])
    vehicle.add(Lambda(lambda: ("local", 0.0, 0.5)), outputs=["user/mode", "pilot/angle", "pilot/throttle"])
    vehicle.add(
        part_class(model_path, clock=lambda: camera.seconds),
        inputs=["cam/image_array", "user/mode", "pilot/throttle"],
        outputs=["pilot/throttle"],
    )
    vehicle.add(
        DriveMode(),
        inputs=["user/mode", "user/angle", "user/throttle", "pilot/angle", "pilot/throttle"],
        outputs=["steering", "throttle"],
    )
    vehicle.start(rate_hz=1e6)
    if not camera.is_finished:  # `Vehicle` only prints an exception.
        raise SystemExit("the drive loop failed")
    return camera.stop_indices


def load_linear_pilot() -> KerasLinear:
    """Returns Donkeycar's default model, converted as `donkey train` converts it. Its cost needs no training."""
    pilot = KerasLinear(interpreter=TfLite())
    with tempfile.TemporaryDirectory() as directory:
        keras_to_tflite(KerasLinear().interpreter.model, f"{directory}/linear.tflite")
        pilot.load(f"{directory}/linear.tflite")
    return pilot


def main(model_path: Path) -> None:
    logging.disable(logging.INFO)
    part_class = runpy.run_path(str(model_path.with_name("roadcraft_signs.py")))["TrafficSignPart"]
    sequences = json.load(sys.stdin)
    stops = [find_stops(part_class, model_path, paths) for paths in sequences]

    part = part_class(model_path)
    functions = {"part": lambda frame: part.run(frame, "local", 0.5), "pilot": load_linear_pilot().run}
    durations: dict[str, list[float]] = {name: [] for name in functions}
    all_paths = [path for paths in sequences for path in paths]
    for frame in map(load_frame, all_paths[:: max(1, len(all_paths) // _TIMED_FRAME_COUNT)]):
        for name, function in functions.items():
            start_time = time.process_time()
            function(frame)
            durations[name].append(time.process_time() - start_time)
    print(json.dumps({"stops": stops, "seconds": {name: np.median(values) for name, values in durations.items()}}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))

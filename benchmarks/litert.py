"""Measures the single-core LiteRT latency of one frame for each .tflite file, such as Roadcraft's and Donkeycar's.

Run: python -m benchmarks.litert pilot.tflite mycar/models/donkeycar.tflite
"""

import sys
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from roadcraft.tensorflow_setup import import_tensorflow

_ROUND_COUNT = 15
_FRAMES_PER_ROUND = 200


def measure_latencies(model_paths: Sequence[str]) -> list[float]:
    """Returns each model's CPU milliseconds per frame, as the median of rounds that interleave the models."""
    import_tensorflow()
    from model.litert import LiteModel

    models = [LiteModel(Path(path).read_bytes()) for path in model_paths]
    milliseconds = np.empty((_ROUND_COUNT, len(models)))
    for round_index in range(_ROUND_COUNT):
        for model_index, model in enumerate(models):
            [input_shape] = model.input_shapes.values()
            frame = np.random.default_rng(0).random(input_shape, np.float32)
            start_time = time.process_time()
            for _ in range(_FRAMES_PER_ROUND):
                model(frame)
            milliseconds[round_index, model_index] = (time.process_time() - start_time) / _FRAMES_PER_ROUND * 1000
    return np.median(milliseconds, axis=0).tolist()


def main(model_paths: Sequence[str]) -> None:
    for path, milliseconds in zip(model_paths, measure_latencies(model_paths), strict=True):
        print(f"{milliseconds:.3f} ms  {path}")


if __name__ == "__main__":
    main(sys.argv[1:])

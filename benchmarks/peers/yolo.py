"""Trains and runs Ultralytics' YOLO with its defaults. It runs in an environment of its own, which has `ultralytics`.

    python yolo.py train MODEL DATA_YAML EPOCHS OUTPUT_DIRECTORY [IMAGE_SIZE]
    python yolo.py time MODEL DATA_YAML BATCH_COUNT
    python yolo.py predict WEIGHTS IMAGE_DIRECTORY OUTPUT_JSON

MODEL is yolo26n.pt to start from COCO's weights, or yolo26n.yaml to start from scratch. WEIGHTS may also be an ONNX
export. `benchmarks.yolo_comparison` scores OUTPUT_JSON. Times are valid only on an idle machine, since
threads that wait for each other also use CPU time.
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np

# Turns off Ultralytics' usage analytics.
os.environ["YOLO_OFFLINE"] = "1"

from ultralytics import YOLO

# The threshold with which Ultralytics computes its own mAP. Timings are at its default threshold for prediction.
_MAP_CONFIDENCE = 0.001
_TIMED_IMAGE_COUNT = 40


def train_model(model: str, data_yaml: str, epochs: str, output_directory: str, image_size: str = "640") -> None:
    """Writes `weights/best.pt`, the epoch with the best validation score, under `output_directory`."""
    directory = Path(output_directory).resolve()
    output_options = {"project": directory.parent, "name": directory.name, "plots": False}
    YOLO(model).train(data=data_yaml, epochs=int(epochs), imgsz=int(image_size), **output_options)


def time_training(model: str, data_yaml: str, batch_count: str) -> None:
    """Prints the time of one epoch on the CPU, without its validation, extrapolated from `batch_count` batches."""
    times = []

    def record_batch(trainer) -> None:
        times.append((time.perf_counter(), time.process_time()))
        if len(times) > int(batch_count):
            dataset_batches = len(trainer.train_loader.dataset) / trainer.batch_size
            seconds, cpu_seconds = np.median(np.diff(times, axis=0), axis=0) * dataset_batches
            print(f"\nOne epoch of {dataset_batches:.1f} batches: {seconds:.0f} s, {cpu_seconds:.0f} s of CPU time")
            sys.exit()

    yolo = YOLO(model)
    yolo.add_callback("on_train_batch_end", record_batch)
    with tempfile.TemporaryDirectory() as directory:
        yolo.train(data=data_yaml, device="cpu", project=directory, plots=False)


def write_predictions(weights: str, image_directory: str, output_json: str) -> None:
    """Writes the class names, each image's rows of (left, top, right, bottom, confidence, class id), and timings."""
    model = YOLO(weights, task="detect")
    images = {path.name: path.read_bytes() for path in sorted(Path(image_directory).iterdir())}

    def predict_image(encoded: bytes, **options: float | None) -> list[list[float]]:
        image = cv2.imdecode(np.frombuffer(encoded, np.uint8), cv2.IMREAD_COLOR)
        return model.predict(image, verbose=False, **options)[0].boxes.data.tolist()

    rows = {name: predict_image(encoded, conf=_MAP_CONFIDENCE) for name, encoded in images.items()}
    timed_images = list(images.values())[:: max(1, len(images) // _TIMED_IMAGE_COUNT)]
    start_times = np.array([time.perf_counter(), time.process_time()])
    for encoded in timed_images:
        predict_image(encoded, conf=0.25)
    seconds, cpu_seconds = ([time.perf_counter(), time.process_time()] - start_times) / len(timed_images)
    result = {"class_names": list(model.names.values()), "rows": rows, "seconds": seconds, "cpu_seconds": cpu_seconds}
    Path(output_json).write_text(json.dumps(result), encoding="utf-8")


if __name__ == "__main__":
    {"train": train_model, "time": time_training, "predict": write_predictions}[sys.argv[1]](*sys.argv[2:])

"""Scores scene models and Ultralytics' YOLO with the same code, on the test split of one data set.

Run: python -m benchmarks.yolo_comparison DATA_YAML MODEL...
`benchmarks.yolo_datasets` writes DATA_YAML. Each MODEL is a scene model, or the JSON file that `peers/yolo.py predict`
wrote for the split's images. Times are per image, from the file's bytes to its boxes.
"""

import json
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pipeline.evaluation.exported_model import ExportedModel
from pipeline.tasks.scenes.data.dataset import DetectionDataset, read_scenes
from pipeline.tasks.scenes.evaluation import evaluate_scenes
from pipeline.tasks.scenes.matching import compute_coco_metrics
from roadcraft.boxes import Detections
from serving import repository

_TIMED_IMAGE_COUNT = 40


class Predictions(NamedTuple):
    """The detections of each scene, in its pixels and with the data's class ids, and the mean time of an image."""

    detections: list[Detections]
    seconds: float
    cpu_seconds: float


def read_yolo_predictions(path: str, dataset: DetectionDataset) -> Predictions:
    document = json.loads(Path(path).read_bytes())
    class_ids = np.array([dataset.class_names.index(name) for name in document["class_names"]])
    tables = (np.reshape(document["rows"][Path(scene.path).name], (-1, 6)) for scene in dataset.scenes)
    detections = [Detections(table[:, :4], class_ids[table[:, 5].astype(int)], table[:, 4]) for table in tables]
    return Predictions(detections, document["seconds"], document["cpu_seconds"])


def run_export(path: str, dataset: DetectionDataset) -> Predictions:
    model = ExportedModel(repository.resolve_export(path))
    result = evaluate_scenes(model, dataset)
    class_ids = np.zeros(len(result.all_class_names), int)
    class_ids[result.class_mapping.model_ids] = np.arange(len(dataset.class_names))
    detections = [
        rows._replace(class_ids=class_ids[rows.class_ids]).rescale_boxes(resized.size, scene.size)
        for rows, resized, scene in zip(result.detections, result.scenes, dataset.scenes, strict=True)
    ]
    timed_scenes = dataset.scenes[:: max(1, len(dataset.scenes) // _TIMED_IMAGE_COUNT)]
    images = [Path(scene.path).read_bytes() for scene in timed_scenes]
    start_times = np.array([time.perf_counter(), time.process_time()])
    for image in images:
        model.loaded_model.predict([image])
    return Predictions(detections, *([time.perf_counter(), time.process_time()] - start_times) / len(images))


def main(data_yaml: str, *model_paths: str) -> None:
    dataset = read_scenes([data_yaml], ["test"])
    labels = [scene.labels for scene in dataset.scenes]
    print(f"The {dataset.split} split: {len(labels)} images, {dataset.sign_counts.sum()} boxes")
    for path in model_paths:
        predictions = read_yolo_predictions(path, dataset) if path.endswith(".json") else run_export(path, dataset)
        metrics = compute_coco_metrics(labels, predictions.detections, len(dataset.class_names))
        by_class = (f"{dataset.class_names[class_id]} {ap:.1%}" for class_id, ap in metrics.ap50_by_class.items())
        print(
            f"{path}: mAP50 {metrics.map50:.1%}, mAP50-95 {metrics.map50_95:.1%}; "
            f"{predictions.seconds * 1000:.0f} ms, {predictions.cpu_seconds * 1000:.0f} ms of CPU time\n"
            f"  AP50: {', '.join(by_class)}"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Benchmarks of the sign detector: accuracy on GTSDB, training, served throughput, and false positives."""

import operator
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import cv2
import numpy as np
from numpy.typing import NDArray

from benchmarks.measure import (
    REPOSITORY_ROOT,
    BenchmarkConfig,
    measure_command,
    measure_training,
    start_server,
)
from pipeline.evaluation.exported_model import ExportedModel
from pipeline.tasks.scenes.data.annotations import IGNORE_LABEL, Scene
from pipeline.tasks.scenes.data.dataset import read_scenes
from pipeline.tasks.scenes.data.gtsdb import CATEGORIES
from pipeline.tasks.scenes.evaluation import evaluate_scenes, get_gtsdb_categories
from pipeline.tasks.scenes.matching import DetectionMatches, match_detections
from pipeline.tasks.signs.data.dataset import read_signs
from pipeline.tasks.steering.data.reader import read_recordings
from pipeline.tasks.steering.data.recording import CENTER
from roadcraft.boxes import Detections, compute_sizes
from roadcraft.images import PictureError
from serving import repository
from serving.scenes import DEFAULT_MIN_CONFIDENCE, SceneClient

_SEEDS = (0, 1, 2)
# Arcos-Garcia et al. 2018 score the detections above a threshold, of which this many are false positives.
_PAPER_FALSE_POSITIVE_COUNT = 22
_MIN_COPY_CORRELATION = 0.99
_COPY_TOLERANCE_PIXELS = 10


def benchmark_detector_training(config: BenchmarkConfig) -> Iterator[str]:
    """Trains the default detector on GTSDB with three seeds, and scores each model on the test split."""
    export_paths = []
    for seed in _SEEDS:
        training, export_directory = measure_training(
            f"--flagfile={REPOSITORY_ROOT / 'scenes.flags'}", f"--data={config.gtsdb}", f"--seed={seed}"
        )
        export_paths.append(str(export_directory / "scenes"))
        yield f"seed {seed}: {training.seconds:.0f} s, {training.peak_memory_gb:.1f} GB"
    yield from benchmark_gtsdb_accuracy(replace(config, scene_models=tuple(export_paths)))


def benchmark_gtsdb_accuracy(config: BenchmarkConfig) -> Iterator[str]:
    """Scores each of --scene_models on GTSDB's test split, with and without the signs that GTSRB's training set has."""
    dataset = read_scenes([config.gtsdb], ["test"])
    seen_masks = _find_training_signs(dataset.scenes, config.gtsrb)
    yield f"{np.concatenate(seen_masks).sum()} of {dataset.sign_counts.sum()} test signs are in GTSRB's training set"
    scores_by_model = []
    for path in config.scene_models:
        result = evaluate_scenes(ExportedModel(repository.resolve_export(path)), dataset)
        categories = get_gtsdb_categories(result.all_class_names)
        all_labels = [scene.labels for scene in result.scenes]
        unseen_labels = [
            labels._replace(class_ids=np.where(is_seen, IGNORE_LABEL, labels.class_ids))
            for labels, is_seen in zip(all_labels, seen_masks, strict=True)
        ]
        scores = {"precision": result.counts.precision or 0, "recall": result.counts.recall or 0}
        for name, labels in {"all signs": all_labels, "unseen signs": unseen_labels}.items():
            for truncation, value in _score_categories(labels, result.detections, categories).items():
                scores[f"mAP, {name}, {truncation}"] = value
        scores_by_model.append(scores)
    yield f"of {', '.join(config.scene_models)}:"
    for name in scores_by_model[0]:
        values = [scores[name] for scores in scores_by_model]
        yield f"{name:42} mean {np.mean(values):.2%} of {', '.join(f'{value:.2%}' for value in values)}"


def _score_categories(
    labels: Sequence[Detections], detections: Sequence[Detections], class_categories: NDArray[np.int64]
) -> dict[str, float]:
    """Returns the mAP over GTSDB's three categories, for three ways to truncate the ranked detections."""
    matches = match_detections(labels, detections, class_categories)
    matches = matches.select_rows(matches.category_ids < len(CATEGORIES))
    class_ids = np.concatenate([item.class_ids for item in labels])
    sign_counts = np.bincount(class_categories[class_ids[class_ids != IGNORE_LABEL]])[: len(CATEGORIES)]

    def compute_map(rows: DetectionMatches) -> float:
        return float(np.mean([rows.compute_average_precision(*category) for category in enumerate(sign_counts)]))

    is_within_paper_count = np.cumsum(~matches.is_correct) <= _PAPER_FALSE_POSITIVE_COUNT
    return {
        "no threshold": compute_map(matches),
        "default threshold": compute_map(matches.filter_by_confidence(DEFAULT_MIN_CONFIDENCE)),
        f"{_PAPER_FALSE_POSITIVE_COUNT} false positives": compute_map(matches.select_rows(is_within_paper_count)),
    }


def _find_training_signs(scenes: Sequence[Scene], gtsrb_directory: str) -> list[NDArray[np.bool_]]:
    """Returns, for each scene, which of its signs an image of GTSRB's training set shows, background included."""
    training_set = read_signs([gtsrb_directory], ["train"])
    crops_by_class = defaultdict(list)
    for index, class_id in enumerate(training_set.labels):
        crops_by_class[class_id].append(_decode_grayscale(training_set.read_image(index)))

    def is_in_training_set(pixels: NDArray[np.uint8], box: NDArray[np.float64], class_id: int) -> bool:
        # GTSRB's images have a margin of 10% around the sign, and at least 5 pixels.
        margins = np.maximum(0.1 * compute_sizes(box), 5)
        expected_size = compute_sizes(box) + 2 * margins
        padding = margins + _COPY_TOLERANCE_PIXELS
        left, top, right, bottom = np.maximum(0, box + np.concatenate([-padding, padding])).round().astype(int)
        window = pixels[top:bottom, left:right]
        return any(
            cv2.matchTemplate(window, crop, cv2.TM_CCOEFF_NORMED).max() > _MIN_COPY_CORRELATION
            for crop in crops_by_class[class_id]
            if abs(crop.shape[1] - expected_size[0]) <= _COPY_TOLERANCE_PIXELS
            and all(map(operator.le, crop.shape, window.shape))
        )

    masks = []
    for scene in scenes:
        pixels = _decode_grayscale(scene.load_image().encoded)
        signs = zip(scene.labels.boxes, scene.labels.class_ids, strict=True)
        masks.append(np.array([is_in_training_set(pixels, *sign) for sign in signs], bool))
    return masks


def _decode_grayscale(encoded: bytes) -> NDArray[np.uint8]:
    return cv2.imdecode(np.frombuffer(encoded, np.uint8), cv2.IMREAD_GRAYSCALE)


def benchmark_scene_throughput(config: BenchmarkConfig) -> Iterator[str]:
    """Measures the served detector on GTSDB's test split, through the Python client and through `serving.detect`."""
    scenes = read_scenes([config.gtsdb], ["test"]).scenes
    images = [scene.load_image().encoded for scene in scenes]
    with start_server() as server, SceneClient(server.address) as client:
        for concurrency in (1, 4):
            start_time = time.perf_counter()
            with ThreadPoolExecutor(concurrency) as pool:
                list(pool.map(lambda image: client.predict("scenes", [image]), images))
            yield f"{concurrency} in flight: {len(images) / (time.perf_counter() - start_time):.1f} scenes/s"
        command = measure_command("serving.detect", f"--server={server.address}", *(scene.path for scene in scenes))
        yield f"serving.detect on {len(scenes)} files: {command.seconds:.1f} s"


def benchmark_false_positives(config: BenchmarkConfig) -> Iterator[str]:
    """Counts the detections in a simulator recording, whose tracks contain none of GTSDB's 43 classes."""
    frame_paths = read_recordings([config.recording]).images[:, CENTER]
    detection_count = 0
    with start_server() as server, SceneClient(server.address) as client:
        for result in client.detect_many(frame_paths):
            if isinstance(result, PictureError):
                raise result
            detection_count += len(result.signs)
    yield f"{detection_count} in {len(frame_paths):,} frames"

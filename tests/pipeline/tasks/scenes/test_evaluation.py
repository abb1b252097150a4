"""The scene task's metrics, status thresholds and publishing rules."""

import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from pipeline.evaluation.exported_model import ExportedModel
from pipeline.evaluation.metrics import Status
from pipeline.tasks.scenes.data.annotations import IGNORE_LABEL
from pipeline.tasks.scenes.data.dataset import read_scenes
from pipeline.tasks.scenes.definition import SCENES
from pipeline.tasks.scenes.evaluation import DetectionCounts, evaluate_scenes
from pipeline.tasks.scenes.matching import match_detections
from pipeline.tasks.scenes.report import format_verdict, summarize_evaluation
from roadcraft.boxes import Detections
from roadcraft.errors import UserError
from serving.card import read_card
from tests.scenes import CLASS_NAMES, street, write_gtsdb_labels, write_scenes
from tests.support import EXPORTS, NO_ENTRY, make_recipe

SHIPPED_EXPORT = EXPORTS / "scenes" / "1"


def make_counts(sign_count, true_positive_count, false_positive_count):
    return DetectionCounts(np.array([sign_count]), np.array([true_positive_count]), np.array([false_positive_count]))


def make_stub_export(dataset, class_names, missed_class_ids=(), repeated_class_ids=()):
    """Returns a stand-in for an export of `class_names`, which predicts the labels of `dataset`.

    It omits the signs of `missed_class_ids`, and adds a false positive for each sign of `repeated_class_ids`.
    """
    labels_by_image = {Path(scene.path).read_bytes(): scene.labels for scene in dataset.scenes}

    def detect(image):
        labels = labels_by_image[image]
        detected_rows = np.flatnonzero(
            (labels.class_ids < len(class_names)) & ~np.isin(labels.class_ids, missed_class_ids)
        )
        repeated_rows = np.flatnonzero(np.isin(labels.class_ids, repeated_class_ids))
        return labels.select_rows(np.concatenate([detected_rows, repeated_rows])), 1

    return make_export(class_names, detect)


def make_export(class_names, detect):
    """Returns a stand-in for an export. `detect` maps an encoded image to its detections and sign confidences."""

    def predict(images):
        detections, sign_confidences = detect(images[0])
        outputs = {
            "count": detections.box_count,
            "box": detections.boxes,
            "class_id": detections.class_ids,
            "confidence": detections.confidences,
            "sign_confidence": np.maximum(detections.confidences, sign_confidences),
        }
        return {name: np.array([value]) for name, value in outputs.items()}

    card = msgspec.structs.replace(read_card(SHIPPED_EXPORT), class_names=tuple(class_names))
    return SimpleNamespace(path=Path("stub"), card=card, loaded_model=SimpleNamespace(predict=predict))


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    directory = tmp_path_factory.mktemp("scenes")
    write_gtsdb_labels(directory, write_scenes(directory, 24))
    return read_scenes([str(directory)], ["train"])


@pytest.fixture(scope="module")
def task(dataset):
    return SCENES.build_task(dataset, make_recipe("scenes", "--tiles=64", "--input_size=64,64"))


def test_average_precision_of_a_worked_example():
    labels = Detections.from_rows(
        [(0, 0, 10, 10, 0), (20, 0, 30, 10, 0), (40, 0, 50, 10, 1), (60, 60, 100, 100, IGNORE_LABEL)]
    )
    boxes = [
        (0, 0, 10, 10),  # Correct.
        (0, 0, 10, 10),  # A duplicate.
        (70, 70, 80, 80),  # In the ignored region.
        (24, 0, 34, 10),  # The IoU is too low.
        (40, 0, 50, 10),  # The wrong class.
        (21, 0, 31, 10),  # Correct.
    ]
    detections = Detections(np.array(boxes, float), np.zeros(6, int), np.linspace(0.9, 0.4, 6))
    by_class = match_detections([labels], [detections], np.arange(2))
    assert by_class.is_correct.tolist() == [True, False, False, False, True]
    assert by_class.compute_average_precision(0, sign_count=2) == pytest.approx((1 + 2 / 5) / 2)
    by_category = match_detections([labels], [detections], np.zeros(2, int))
    assert by_category.compute_average_precision(0, sign_count=3) == pytest.approx((1 + 3 / 5 + 3 / 5) / 3)


def write_coco_dataset(directory, class_names, rows_by_image):
    """Writes rows of (left, top, width, height, class id, is crowd), and returns the data set and its images' bytes."""
    images = [{"id": index, "file_name": f"{index}.png"} for index in range(len(rows_by_image))]
    for image in images:
        Image.new("RGB", (100, 100), (image["id"], 0, 0)).save(directory / image["file_name"])
    annotations = [
        {"image_id": index, "bbox": box, "area": box[2] * box[3], "category_id": class_id, "iscrowd": is_crowd}
        for index, rows in enumerate(rows_by_image)
        for *box, class_id, is_crowd in rows
    ]
    document = {
        "images": images,
        "annotations": [item | {"id": index + 1} for index, item in enumerate(annotations)],
        "categories": [{"id": class_id, "name": name} for class_id, name in enumerate(class_names)],
    }
    (directory / "test.json").write_text(json.dumps(document))
    return read_scenes([str(directory)], ["test"]), [(directory / image["file_name"]).read_bytes() for image in images]


@pytest.mark.parametrize("seed", range(8))
def test_average_precisions_equal_those_of_pycocotools(tmp_path, seed):
    """Coarse boxes and confidences make ties. Class 3 has no label, 4 has no detection, and the model lacks 5."""
    random = np.random.default_rng(seed)
    class_names = list("abcdef")
    rows_by_image = []
    results = []
    for image_id, detection_count in enumerate([400, 0, *random.integers(30, size=8).tolist()]):
        rows = np.column_stack(
            [
                4 * random.integers([0, 0, 4, 4], [6, 6, 9, 9], (14, 4)),
                random.choice([0, 0, 0, 1, 2, 4, 5], 14),
                random.random(14) < 0.2,
            ]
        )
        rows = random.permutation(np.unique(rows, axis=0))
        rows_by_image.append(rows[: 0 if image_id == 2 else None].tolist())
        for row in random.choice(rows, detection_count):
            box = row[:4] + 2 * random.integers(-1, 2, 4)
            class_id = int(row[4] if row[4] < 4 and random.random() < 0.8 else random.integers(4))
            score = int(random.integers(1, 10)) / 10
            results.append({"image_id": image_id, "bbox": box.tolist(), "category_id": class_id, "score": score})
    dataset, images = write_coco_dataset(tmp_path, class_names, rows_by_image)

    def detect(image):
        items = [item for item in results if item["image_id"] == images.index(image)]
        boxes = np.reshape([item["bbox"] for item in items], (-1, 4)).astype(float)
        boxes[:, 2:] += boxes[:, :2]
        # The model lists its classes in the reverse order.
        class_ids = np.array([4 - item["category_id"] for item in items], int)
        return Detections(boxes, class_ids, np.array([item["score"] for item in items])), 0

    result = evaluate_scenes(make_export(class_names[4::-1], detect), dataset)
    ground_truth = COCO(tmp_path / "test.json")
    reference = COCOeval(ground_truth, ground_truth.loadRes(results), "bbox")
    reference.params.catIds = list(range(5))
    reference.evaluate()
    reference.accumulate()
    reference.summarize()

    metrics = summarize_evaluation(result).metrics
    assert [metrics["map50_95"], metrics["map50"]] == pytest.approx(reference.stats[:2], abs=1e-12)
    assert set(metrics["average_precision_by_class"]) == set("abce")
    for class_id, precision in result.coco_metrics.precisions.items():
        np.testing.assert_allclose(precision, reference.eval["precision"][:, :, 4 - class_id, 0, -1], atol=1e-12)
    assert result.confusion.diagonal()[:5].tolist() == result.counts.true_positives.tolist()
    assert result.confusion[:5].sum(axis=1).tolist() == result.counts.signs.tolist()


def test_confusion_matrix_separates_wrong_classes_unknown_kinds_and_background(tmp_path):
    # Each is a label's class, then a detection's class, confidence and sign confidence.
    cases = [
        ("stop", "stop", 0.9, 0.9),
        ("stop", "yield", 0.9, 0.9),
        ("stop", "stop", 0.2, 0.9),
        ("stop", "stop", 0.2, 0.3),
        ("bollard", "stop", 0.9, 0.9),
        ("bollard", "stop", 0.1, 0.9),
        (None, "stop", 0.9, 0.9),
        (None, "stop", 0.1, 0.9),
        (None, "yield", 0.9, 0.9),  # The data does not label this class.
    ]
    data_names = ["bollard", "stop"]
    model_names = ["stop", "yield"]
    rows_by_image = [[(10, 10, 30, 30, data_names.index(label), 0)] if label else [] for label, *_ in cases]
    dataset, images = write_coco_dataset(tmp_path, data_names, rows_by_image)

    def detect(image):
        _, name, confidence, sign_confidence = cases[images.index(image)]
        detections = Detections.from_rows([(10, 10, 40, 40, model_names.index(name))])
        return detections._replace(confidences=np.array([confidence])), sign_confidence

    summary = summarize_evaluation(evaluate_scenes(make_export(model_names, detect), dataset))
    assert [tuple(cell.values()) for cell in summary.metrics["confusion_matrix"]] == [
        ("stop", "stop", 1),
        ("stop", "yield", 1),
        ("stop", "Unknown sign", 1),
        ("stop", None, 1),
        ("bollard", "stop", 1),
        ("bollard", "Unknown sign", 1),
        (None, "stop", 1),
        (None, "Unknown sign", 1),
    ]
    assert (summary.metrics["recall"], summary.metrics["false_alarms"]) == (1 / 4, 2)
    assert summary.metrics["signs_of_known_classes"] == {"classified": 2, "unknown": 1, "missed": 1}
    assert summary.highlights["mAP50"].endswith("(over 1 of the 2 labeled classes)")
    assert "1 given a class, 1 reported as unknown, 0 not detected" in str(summary.diagnostics[0])
    assert json.dumps(summary.metrics, allow_nan=False)
    sections = {section.title: section for section in summary.build_sections()}
    assert [figure.caption for figure in sections["Missed signs"].figures] == [f"stop: {n}.png" for n in (1, 2, 3)]


def test_report_of_scenes_without_signs_or_detections(tmp_path):
    dataset, _ = write_coco_dataset(tmp_path, ["stop"], [[(10, 10, 30, 30, 0, 1)], []])
    export = make_export(["stop"], lambda image: (Detections.from_rows([]), 0))
    summary = summarize_evaluation(evaluate_scenes(export, dataset))
    assert summary.metrics["map50"] is None
    assert not {section.title: section for section in summary.build_sections()}["Confusion matrix"].charts


@pytest.mark.parametrize(
    ("sign_count", "true_positive_count", "false_positive_count", "expected_status"),
    [
        pytest.param(100, 90, 10, Status.GOOD, id="precision and recall of 90%"),
        pytest.param(100, 89, 0, Status.DOUBTFUL, id="recall below 90%"),
        pytest.param(100, 90, 11, Status.DOUBTFUL, id="precision below 90%"),
        pytest.param(100, 50, 49, Status.DOUBTFUL, id="just better than no detections"),
        pytest.param(100, 50, 50, Status.BAD, id="as many false as true positives"),
        pytest.param(1, 0, 0, Status.BAD, id="no detections"),
        pytest.param(16, 16, 0, Status.GOOD, id="lower bound above 80%"),
        pytest.param(15, 15, 0, Status.UNKNOWN, id="lower bound below 80%"),
        pytest.param(20, 20, 2, Status.UNKNOWN, id="lower bound of precision below 80%"),
        pytest.param(20, 18, 0, Status.UNKNOWN, id="lower bound of recall below 80%"),
        pytest.param(10, 5, 0, Status.DOUBTFUL, id="ten signs"),
        pytest.param(9, 5, 0, Status.UNKNOWN, id="nine signs"),
        pytest.param(0, 0, 3, Status.UNKNOWN, id="no signs"),
    ],
)
def test_status_thresholds(sign_count, true_positive_count, false_positive_count, expected_status):
    assert make_counts(sign_count, true_positive_count, false_positive_count).status == expected_status


@pytest.mark.parametrize(
    ("counts", "expected_verdict"),
    [
        (
            make_counts(100, 90, 1),
            "It detects and classifies 90 of 100 signs, with 1 false positive in 7 scenes; "
            "expect a recall of 83% to 94% on similar scenes.",
        ),
        (
            make_counts(100, 50, 0),
            "It detects and classifies 50 of 100 signs, with 0 false positives in 7 scenes: "
            "too many errors to rely on; expect a recall of 40% to 60% on similar scenes.",
        ),
        (
            make_counts(100, 2, 2),
            "It detects and classifies 2 of 100 signs, with 2 false positives in 7 scenes: "
            "no better than detecting nothing.",
        ),
        (
            make_counts(0, 0, 0),
            "Cannot tell from so few signs: it detects and classifies 0 of 0 signs, "
            "with 0 false positives in 7 scenes.",
        ),
    ],
    ids=["good", "doubtful", "bad", "unknown"],
)
def test_verdict_of_each_status(counts, expected_verdict):
    assert format_verdict(counts, scene_count=7) == expected_verdict


def test_class_names_match_regardless_of_case_and_separators(dataset):
    export = make_stub_export(dataset, ("No entry", "Keep right", "Stop"))
    result = evaluate_scenes(export, replace(dataset, class_names=("no_entry", "keep-right", "STOP")))
    assert result.class_mapping.unknown_names == []
    assert result.counts.recall == 1


def test_numeric_class_names_are_assumed_to_be_the_model_ids(dataset):
    result = evaluate_scenes(make_stub_export(dataset, CLASS_NAMES), replace(dataset, class_names=("0", "1", "2")))
    assert result.counts.recall == 1
    assert "class numbers were taken for the model's" in str(summarize_evaluation(result).diagnostics[0])


@pytest.mark.slow
def test_shipped_model_is_evaluated_by_class_name(tmp_path):
    labels = {f"{index}.png": [(20 + 9 * index, 30, 60 + 9 * index, 70, 0)] for index in range(3)}
    for name, [box] in labels.items():
        street((200, 120), box[:4]).save(tmp_path / name)
    write_gtsdb_labels(tmp_path, labels)
    model = ExportedModel(SHIPPED_EXPORT)
    with pytest.raises(UserError, match="are none of the data's"):
        evaluate_scenes(model, read_scenes([str(tmp_path)], ["train"]))

    (tmp_path / "classes.txt").write_text("no entry\nbollard")
    summary = summarize_evaluation(evaluate_scenes(model, read_scenes([str(tmp_path)], ["train"])))
    assert summary.metrics["recall"] == 1
    assert summary.metrics["mistakes_by_class"][NO_ENTRY] == 0
    assert summary.status == Status.UNKNOWN
    assert "does not know bollard" in str(summary.diagnostics[0])
    assert json.dumps(summary.metrics, allow_nan=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("current_names", "expected_conflict"),
    [((*CLASS_NAMES, "bollard"), "lacks 1 of"), (CLASS_NAMES[::-1], "would change from 0 to 2")],
    ids=["lost", "renumbered"],
)
def test_lost_or_renumbered_class_is_a_conflict(task, dataset, current_names, expected_conflict):
    assert expected_conflict in task.find_conflict(make_stub_export(dataset, current_names))


@pytest.mark.slow
@pytest.mark.parametrize("current_names", [CLASS_NAMES, CLASS_NAMES[:2]], ids=["same", "added"])
def test_same_or_added_classes_are_no_conflict(task, dataset, current_names):
    assert task.find_conflict(make_stub_export(dataset, current_names)) is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("new_errors", "current_errors", "is_expected_worse"),
    [
        pytest.param({}, {}, False, id="both perfect"),
        pytest.param({"missed_class_ids": [0]}, {}, True, id="misses beside a perfect added class"),
        pytest.param({"repeated_class_ids": [1]}, {}, True, id="false positives beside a perfect added class"),
        pytest.param({"missed_class_ids": [2]}, {}, False, id="errors only in the added class"),
        pytest.param({"missed_class_ids": [0]}, {"missed_class_ids": [0]}, False, id="equal errors"),
        pytest.param({"missed_class_ids": [0]}, {"missed_class_ids": [0, 1]}, False, id="fewer errors"),
    ],
)
def test_worse_means_more_errors_in_the_current_classes(task, dataset, new_errors, current_errors, is_expected_worse):
    new = task.evaluate(make_stub_export(dataset, CLASS_NAMES, **new_errors))
    current = task.evaluate(make_stub_export(dataset, CLASS_NAMES[:2], **current_errors))
    assert new.counts.signs.all()
    assert (task.find_regression(new, current) is not None) is is_expected_worse

"""Formats scene evaluations and detection data sets: verdicts, highlights, diagnostics, JSON and report sections."""

import math
from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pipeline.data import gtsrb
from pipeline.data.diagnostics import Diagnostic, format_truncated_list, pluralize
from pipeline.evaluation.metrics import Status
from pipeline.report.charts import BLUE, GRAY, ORANGE, Axes, draw_chart
from pipeline.report.page import Bar, Figure, Section, Table, make_figure, select_evenly
from pipeline.report.summary import DatasetSummary, EvaluationSummary
from pipeline.tasks.scenes.data.annotations import IGNORE_LABEL, Scene
from pipeline.tasks.scenes.data.dataset import DetectionDataset, UntrainableReason
from pipeline.tasks.scenes.evaluation import DetectionCounts, SceneEvaluation
from pipeline.tasks.scenes.matching import BACKGROUND_INDEX, IOU_THRESHOLDS, RECALL_LEVELS, UNKNOWN_INDEX
from roadcraft.boxes import compute_centers, compute_sizes, draw_boxes
from roadcraft.images import MAX_DETECTION_PIXELS
from serving.scenes import DEFAULT_MIN_CONFIDENCE
from serving.tracking import UNKNOWN_LABEL

_MAX_SAMPLE_SCENES = 6
_MAX_TRANSPOSED_SAMPLE_SCENES = 2
_MAX_ERROR_FIGURES = 18
_MAX_CLASS_CURVES = 3
_MAX_CONFUSION_ROWS = 20
_MAX_CHARTED_CLASSES = 48
_MAX_ANNOTATED_CLASSES = 14
_CONFUSION_CHART_INCHES = 5
_SCENE_FIGURE_SIZE = 800
_CLOSE_UP_FIGURE_SIZE = 160
_MIN_CLOSE_UP_RADIUS = 4
_MIN_DETECTABLE_SIZE = 12
_MIN_BOXES_PER_CLASS = 5


def summarize_evaluation(result: SceneEvaluation) -> EvaluationSummary:
    """Formats `result` for the terminal, --json, the model card and the report."""
    counts = result.counts
    coco_metrics = result.coco_metrics
    ap50_95_by_class = coco_metrics.ap50_95_by_class
    metrics = {
        "images": len(result.scenes),
        "signs": counts.sign_count,
        "least_confidence": DEFAULT_MIN_CONFIDENCE,
        "precision": counts.precision,
        "recall": counts.recall,
        "false_alarms": counts.false_positive_count,
        "map50": coco_metrics.map50,
        "map50_95": coco_metrics.map50_95,
        "average_precision_by_class": {
            result.class_names[class_id]: {"ap50": ap50, "ap50_95": ap50_95_by_class[class_id]}
            for class_id, ap50 in coco_metrics.ap50_by_class.items()
        },
        "map_of_classes": coco_metrics.map50,
        "map_of_groups": result.category_map,
        "average_precision_by_group": result.category_average_precisions,
        "calibration_error": result.calibration_error,
        "mistakes_by_class": counts.errors.tolist(),
        "signs_of_known_classes": result.known_class_outcomes._asdict(),
        "signs_of_unknown_classes": result.unknown_class_outcomes._asdict(),
        "confusion_matrix": [cell._asdict() for cell in _list_confusion_cells(result)],
    }
    return EvaluationSummary(
        model_path=result.model_path,
        metrics=metrics,
        highlights=_format_highlights(result),
        verdict=format_verdict(counts, len(result.scenes)),
        status=result.status,
        diagnostics=list(_diagnose_evaluation(result)),
        invalid_images=result.invalid_images,
        build_sections=lambda: _build_evaluation_sections(result),
    )


def _format_highlights(result: SceneEvaluation) -> dict[str, str]:
    fractions = {
        "mAP50": result.coco_metrics.map50,
        "mAP50-95": result.coco_metrics.map50_95,
        "Precision": result.counts.precision,
        "Recall": result.counts.recall,
        "mAP of GTSDB's categories": result.category_map,
        "Calibration error": result.calibration_error,
    }
    highlights = {label: f"{value:.2%}" for label, value in fractions.items() if value is not None}
    ap50_by_class = result.coco_metrics.ap50_by_class
    if ap50_by_class and any(result.unknown_class_outcomes):
        labeled_class_count = np.count_nonzero(result.confusion[:BACKGROUND_INDEX].any(axis=1))
        highlights["mAP50"] += f" (over {len(ap50_by_class)} of the {labeled_class_count} labeled classes)"
    if len(set(ap50_by_class.values())) > 1:
        class_id = min(ap50_by_class, key=ap50_by_class.__getitem__)
        highlights["Lowest AP50"] = f"{ap50_by_class[class_id]:.2%} ({result.class_names[class_id]})"
    if unknown_count := result.known_class_outcomes.unknown:
        highlights["Reported as unknown"] = f"{unknown_count:,} (of {pluralize(result.counts.sign_count, 'sign')})"
    return highlights


class _ConfusionCell(NamedTuple):
    """A cell of the confusion matrix, by class names. None is the background."""

    label: str | None
    prediction: str | None
    total: int


def _list_confusion_cells(result: SceneEvaluation) -> list[_ConfusionCell]:
    labels = [*result.all_class_names, None]
    predictions = [*result.all_class_names, UNKNOWN_LABEL, None]
    return [
        _ConfusionCell(labels[row], predictions[column], int(result.confusion[row, column]))
        for row, column in np.argwhere(result.confusion).tolist()
    ]


def format_verdict(counts: DetectionCounts, scene_count: int) -> str:
    """Returns the sentence that states the status of `counts`, which were measured on `scene_count` scenes."""
    outcome = (
        f"detects and classifies {counts.true_positive_count:,} of {counts.sign_count:,} signs, "
        f"with {pluralize(counts.false_positive_count, 'false positive')} in {pluralize(scene_count, 'scene')}"
    )
    if counts.status == Status.BAD:
        return f"It {outcome}: no better than detecting nothing."
    if counts.status == Status.UNKNOWN:
        return f"Cannot tell from so few signs: it {outcome}."
    min_recall, max_recall = counts.recall_interval
    expectation = f"expect a recall of {min_recall:.0%} to {max_recall:.0%} on similar scenes"
    if counts.status == Status.DOUBTFUL:
        return f"It {outcome}: too many errors to rely on; {expectation}."
    return f"It {outcome}; {expectation}."


def _diagnose_evaluation(result: SceneEvaluation) -> Iterator[Diagnostic]:
    if result.class_mapping.is_by_number:
        yield Diagnostic("The data's class numbers were taken for the model's.", "If they differ, add their names.")
    if result.class_mapping.unknown_names:
        listed = format_truncated_list(result.class_mapping.unknown_names)
        outcomes = result.unknown_class_outcomes
        yield Diagnostic(
            f"It does not know {listed}.",
            f"Those classes have {pluralize(sum(outcomes), 'sign')}, which recall and mAP omit: "
            f"{outcomes.classified:,} given a class, {outcomes.unknown:,} reported as unknown, "
            f"{outcomes.missed:,} not detected.",
        )
    if result.has_training_overlap:
        yield Diagnostic(
            "It was trained on some of these very scenes.", "It will do worse on new ones than it does here."
        )
    if result.status == Status.UNKNOWN:
        yield Diagnostic("Too few signs were scored.", "Add scenes, so that 40 signs or more can be held out.")


def _build_evaluation_sections(result: SceneEvaluation) -> Iterator[Section]:
    yield _build_class_results_section(result)
    yield _build_curves_section(result)
    yield _build_confusion_section(result)
    yield _build_detections_section(result)
    yield _build_false_positives_section(result)
    yield _build_missed_signs_section(result)


def _build_detections_section(result: SceneEvaluation) -> Section:
    # `UNKNOWN_CLASS_ID` is -1, so it indexes the appended name.
    names = [*result.class_names, UNKNOWN_LABEL]
    figures = []
    for scene_index in select_evenly(np.arange(len(result.scenes)), _MAX_SAMPLE_SCENES):
        boxes, class_ids, confidences = result.signs[scene_index]
        captions = [
            f"{names[class_id]} {confidence:.0%}" for class_id, confidence in zip(class_ids, confidences, strict=True)
        ]
        figures.append(_draw_scene(result.scenes[scene_index], boxes, captions))
    return Section("Sample detections", figures=figures)


def _build_false_positives_section(result: SceneEvaluation) -> Section:
    matches = result.matches.filter_by_confidence(DEFAULT_MIN_CONFIDENCE)
    figures = []
    for row in np.flatnonzero(~matches.is_correct)[:_MAX_ERROR_FIGURES]:
        scene_index = matches.scene_indices[row]
        scene = result.scenes[scene_index]
        box = result.detections[scene_index].boxes[matches.detection_indices[row]]
        caption = f"{result.class_names[matches.category_ids[row]]} ({matches.confidences[row]:.0%})"
        figures.append(_draw_close_up(scene, box, caption))
    text = "A real sign here has no label, another class, or a box with a low IoU." if figures else "There are none."
    return Section("Most confident false positives", text, figures=figures, layout="cards")


def _build_missed_signs_section(result: SceneEvaluation) -> Section:
    matches = result.matches.filter_by_confidence(DEFAULT_MIN_CONFIDENCE)
    matched_labels = set(zip(matches.scene_indices, matches.label_indices, strict=True))
    missed_labels = [
        (scene, label_index)
        for scene_index, scene in enumerate(result.scenes)
        for label_index, class_id in enumerate(scene.labels.class_ids)
        if 0 <= class_id < len(result.class_names) and (scene_index, label_index) not in matched_labels
    ]
    figures = []
    for scene, label_index in missed_labels[:_MAX_ERROR_FIGURES]:
        caption = result.class_names[scene.labels.class_ids[label_index]]
        figures.append(_draw_close_up(scene, scene.labels.boxes[label_index], caption))
    return Section("Missed signs", "" if figures else "There are none.", figures=figures, layout="cards")


def _build_curves_section(result: SceneEvaluation) -> Section:
    matches = result.matches
    recall_curve = np.cumsum(matches.is_correct) / max(1, result.counts.sign_count)

    def plot_curves(axes: Axes) -> None:
        axes.plot(matches.confidences, matches.precision_curve, color=BLUE, label="precision")
        axes.plot(matches.confidences, recall_curve, color=ORANGE, label="recall")

    charts = [draw_chart("At each --least_confidence", "confidence threshold", "fraction", plot_curves)]
    precisions = result.coco_metrics.precisions
    if precisions:
        caption = "The mean of the classes, and each class at IoU 0.5 in gray"
        charts.insert(0, _draw_precision_recall(caption, list(precisions.values())))
    ap50_by_class = result.coco_metrics.ap50_by_class
    for class_id in sorted(ap50_by_class, key=ap50_by_class.__getitem__)[:_MAX_CLASS_CURVES]:
        if len(precisions) > 1 and ap50_by_class[class_id] < 1:
            charts.append(_draw_precision_recall(result.class_names[class_id], [precisions[class_id]]))
    return Section("Precision and recall", "Over all classes, then for those with the lowest AP50.", charts)


def _draw_precision_recall(caption: str, precisions: Sequence[NDArray[np.float64]]) -> Figure:
    def plot_curves(axes: Axes) -> None:
        axes.plot(RECALL_LEVELS, np.stack(precisions)[:, 0].T, color=GRAY, linewidth=0.7)
        for index, color in ((0, BLUE), (len(IOU_THRESHOLDS) // 2, ORANGE)):
            curve = np.mean(precisions, axis=0)[index]
            axes.plot(RECALL_LEVELS, curve, color=color, label=f"IoU {IOU_THRESHOLDS[index]:g}: AP {curve.mean():.1%}")
        axes.set(xlim=(0, 1.01), ylim=(0, 1.02))

    return draw_chart(caption, "recall", "precision", plot_curves)


def _build_confusion_section(result: SceneEvaluation) -> Section:
    errors = [cell for cell in _list_confusion_cells(result) if cell.label != cell.prediction]
    errors.sort(key=lambda cell: -cell.total)
    rows = [
        (cell.label or "(background)", cell.prediction or "(not detected)", f"{cell.total:,}")
        for cell in errors[:_MAX_CONFUSION_ROWS]
    ]
    return Section(
        "Confusion matrix",
        f"At a confidence of {DEFAULT_MIN_CONFIDENCE:g} and IoU 0.5. The table lists the most frequent errors.",
        [_draw_confusion_matrix(result.confusion)] if result.confusion.any() else [],
        table=Table(("Label", "Prediction", "Count"), rows) if rows else None,
    )


def _draw_confusion_matrix(confusion: NDArray[np.int64]) -> Figure:
    """Draws the classes that occur or, if they are too many, those with the most errors."""
    class_count = len(confusion) - 1
    totals = confusion.sum(axis=1)[:class_count] + confusion.sum(axis=0)[:class_count]
    errors = totals - 2 * confusion.diagonal()[:class_count]
    order = np.argsort(-errors, kind="stable")
    class_ids = sorted(order[totals[order] > 0][:_MAX_CHARTED_CLASSES].tolist())
    cells = confusion[np.ix_([*class_ids, BACKGROUND_INDEX], [*class_ids, UNKNOWN_INDEX, BACKGROUND_INDEX])]
    is_annotated = len(class_ids) <= _MAX_ANNOTATED_CLASSES

    def plot_cells(axes: Axes) -> None:
        # The scale's upper end is above every count, so that black text stays legible.
        limits = {"vmin": 0.3, "vmax": 10 * cells.max(initial=1)}
        axes.imshow(np.ma.masked_equal(cells, 0), cmap="Blues", norm="log", interpolation="none", **limits)
        axes.set_xticks(range(cells.shape[1]), [*class_ids, "?", "-"])
        axes.set_yticks(range(cells.shape[0]), [*class_ids, "-"])
        axes.tick_params(labelsize=10 if is_annotated else 5)
        for row, column in np.argwhere(cells) if is_annotated else ():
            axes.text(column, row, cells[row, column], ha="center", va="center", fontsize=8)

    caption = 'By class id, on a logarithmic scale. "?" is a sign of an unknown kind, and "-" is the background.'
    return draw_chart(caption, "predicted class", "true class", plot_cells, _CONFUSION_CHART_INCHES)


def _build_class_results_section(result: SceneEvaluation) -> Section:
    counts = result.counts
    average_precisions = (result.coco_metrics.ap50_by_class, result.coco_metrics.ap50_95_by_class)
    label_counts = result.confusion[:BACKGROUND_INDEX].sum(axis=1)
    rows = []
    for class_id, name in enumerate(result.all_class_names):
        row: list[str | Bar] = [str(class_id), name, f"{label_counts[class_id]:,}"]
        if class_id >= len(result.class_names):
            row += ["not in the model", "", "", ""]
        elif label_counts[class_id] or result.confusion[:, class_id].any():
            row += [Bar(f"{ap[class_id]:.1%}", ap[class_id]) if class_id in ap else "" for ap in average_precisions]
            row += [f"{counts.true_positives[class_id]:,}", f"{counts.false_positives[class_id]:,}"]
        else:
            continue
        rows.append(row)
    headers = ("Id", "Class", "Signs", "AP50", "AP50-95", "True positives", "False positives")
    text = f"Average precision (AP) is COCO's. The positives are at a confidence of {DEFAULT_MIN_CONFIDENCE:g}."
    return Section("Each class", text, table=Table(headers, rows))


def summarize_dataset(dataset: DetectionDataset) -> DatasetSummary:
    """Formats the statistics and diagnostics of `dataset`, for `pipeline.describe` and the training report."""
    class_counts = dataset.class_counts
    group_count = len(np.unique(dataset.group_ids))
    boxes = np.concatenate([np.zeros((0, 4)), *(scene.signs.boxes for scene in dataset.scenes)])
    sign_sizes = compute_sizes(boxes).max(axis=1)
    metrics = {
        "kind": "scenes",
        "split": dataset.split,
        "images": len(dataset.scenes),
        "signs": len(boxes),
        "classes": len(class_counts),
        "places": group_count,
        "class_counts": dict(zip(dataset.class_names, class_counts.tolist(), strict=True)),
        "other_splits": dataset.other_split_sizes,
    }
    size_range = f" ({sign_sizes.min():.0f} to {sign_sizes.max():.0f} pixels across)" if len(boxes) else ""
    count_range = f"{min(class_counts, default=0):,} to {max(class_counts, default=0):,}"
    highlights = {
        "Scenes": f"{len(dataset.scenes):,} ({_format_splits(dataset)})",
        "Signs": f"{len(boxes):,}{size_range}",
        "Classes": f"{len(class_counts)} ({count_range} signs each)",
        "Places": f"{group_count:,} (consecutive and similar scenes are held out together)",
    }
    reason = dataset.find_untrainable_reason()
    return DatasetSummary(
        metrics=metrics,
        highlights=highlights,
        diagnostics=[
            *dataset.invalid_images.get_diagnostics(),
            *dataset.diagnostics,
            *_diagnose_dataset(dataset, sign_sizes),
        ],
        invalid_images=dataset.invalid_images,
        build_sections=lambda: _build_dataset_sections(dataset),
        validation_error=format_untrainable_reason(reason, dataset.split) if reason else None,
    )


def format_untrainable_reason(reason: UntrainableReason, split: str) -> str:
    """Returns `reason` as a clause. `split` is the split that was read."""
    return {
        UntrainableReason.NO_TRAINING_SPLIT: f"it has only a {split} split",
        UntrainableReason.NO_TRAINING_BOXES: "no training scene has a box",
        UntrainableReason.NO_VALIDATION_BOXES: "too few scenes have a box to hold any out",
    }[reason]


def _format_splits(dataset: DetectionDataset) -> str:
    text = f"the {dataset.split} split"
    if validation_count := dataset.in_validation_split.sum():
        text += f", {validation_count:,} of them for validation"
    for split, size in dataset.other_split_sizes.items():
        text += f"; {size:,} more are the {split} split"
    return text


def _find_transposed_scenes(dataset: DetectionDataset) -> list[int]:
    """Returns the indices of the scenes that have boxes and an EXIF orientation."""
    return [index for index, scene in enumerate(dataset.scenes) if scene.exif_transposed and scene.labels.box_count]


def _diagnose_dataset(dataset: DetectionDataset, sign_sizes: NDArray[Any]) -> Iterator[Diagnostic]:
    rare_names = [dataset.class_names[index] for index in np.flatnonzero(dataset.class_counts < _MIN_BOXES_PER_CLASS)]
    # The shipped sign model was already trained on GTSRB's classes.
    if rare_names and not set(dataset.class_names) <= set(gtsrb.CLASS_NAMES):
        yield Diagnostic(
            f"Fewer than {_MIN_BOXES_PER_CLASS} boxes of {format_truncated_list(rare_names, max_count=3)}.",
            "Add some, or give a --sign_model that has every class under the same name.",
        )

    scales = [math.sqrt(MAX_DETECTION_PIXELS / math.prod(scene.size)) for scene in dataset.scenes]
    min_sizes = _MIN_DETECTABLE_SIZE / np.repeat(np.minimum(scales, dataset.upscale), dataset.sign_counts)
    if small_count := int(np.count_nonzero(sign_sizes < min_sizes)):
        yield Diagnostic(
            f"Under {_MIN_DETECTABLE_SIZE / dataset.upscale:.0f} pixels across: {pluralize(small_count, 'sign')}.",
            "Expect those to be missed.",
        )

    if transposed_names := [dataset.scenes[index].name for index in _find_transposed_scenes(dataset)]:
        listed = format_truncated_list(transposed_names, max_count=3)
        yield Diagnostic(
            f"EXIF orientation was applied to {pluralize(len(transposed_names), 'image')} ({listed}).",
            "Their boxes are assumed to refer to the upright image; check that in the report.",
        )

    is_trainable = dataset.find_untrainable_reason() is None
    if is_trainable and not dataset.in_validation_split.any() and dataset.has_dominant_group:
        yield Diagnostic(
            "Most scenes appear to show one location, so the validation scenes resemble the training scenes.",
            "The metrics hold for that location only. Add scenes from others.",
        )


def _build_dataset_sections(dataset: DetectionDataset) -> Iterator[Section]:
    sample_indices = {
        *_find_transposed_scenes(dataset)[:_MAX_TRANSPOSED_SAMPLE_SCENES],
        *select_evenly(np.flatnonzero(dataset.sign_counts), _MAX_SAMPLE_SCENES),
    }
    figures = []
    for index in sorted(sample_indices):
        scene = dataset.scenes[index]
        captions = [
            "ignored" if class_id == IGNORE_LABEL else dataset.class_names[class_id]
            for class_id in scene.labels.class_ids
        ]
        figures.append(_draw_scene(scene, scene.labels.boxes, captions))
    yield Section("Scenes with their labels", figures=figures)

    max_count = dataset.class_counts.max(initial=1)
    rows = [
        (str(class_id), dataset.class_names[class_id], Bar(f"{count:,}", count / max_count))
        for class_id, count in enumerate(dataset.class_counts)
    ]
    yield Section("Class counts", table=Table(("Class", "Name", "Signs"), rows))


def _draw_scene(scene: Scene, boxes: NDArray[Any], captions: Sequence[str]) -> Figure:
    image = scene.load_image().decode()
    image.thumbnail((_SCENE_FIGURE_SIZE, _SCENE_FIGURE_SIZE))
    draw_boxes(image, (boxes * (image.width / scene.size[0])).tolist(), captions)
    return _make_rgb_figure(image, PurePath(scene.name).name)


def _draw_close_up(scene: Scene, box: NDArray[Any], caption: str) -> Figure:
    """Returns a square crop around `box`, twice as large as its longer side."""
    image = scene.load_image().decode()
    box = box * (image.width / scene.size[0])
    radius = max(_MIN_CLOSE_UP_RADIUS, compute_sizes(box).max())
    left, top = compute_centers(box) - radius
    crop = image.crop((left, top, left + 2 * radius, top + 2 * radius))
    return _make_rgb_figure(
        crop.resize((_CLOSE_UP_FIGURE_SIZE, _CLOSE_UP_FIGURE_SIZE)), f"{caption}: {PurePath(scene.name).name}"
    )


def _make_rgb_figure(image: Image.Image, caption: str) -> Figure:
    return make_figure(np.asarray(image)[..., ::-1], caption)

"""Formats sign data sets and evaluation results: the verdict, highlights, diagnostics, JSON and report sections."""

from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.data.class_names import find_class_conflict
from pipeline.data.diagnostics import Diagnostic
from pipeline.evaluation.exported_model import ExportedModel
from pipeline.evaluation.metrics import Status, compute_reliability_bins
from pipeline.report.charts import BLUE, GRAY, Axes, draw_chart
from pipeline.report.page import Bar, Figure, Section, Table, make_figure
from pipeline.report.summary import DatasetSummary, EvaluationSummary
from pipeline.tasks.signs.data.dataset import ClassificationDataset
from pipeline.tasks.signs.evaluation import AccuracyEstimate, SignEvaluation
from roadcraft.images import PictureError, load_thumbnail
from serving.card import SignCard, narrow_card
from serving.signs import find_image_files, rank_classes

_MAX_THUMBNAIL_SIDE = 160
_MAX_ERROR_FIGURES = 18
_MAX_USER_IMAGES = 48
_TOP_CLASS_COUNT = 5
_MAX_CLASS_FIGURES = 120
_MAX_CANDIDATES_PER_CLASS = 300
_CHART_SIZE = 4.4
# A class is rare below this number of images. Mere imbalance is not reported, since --class_balance corrects it.
_RARE_CLASS_COUNT = 20


def summarize_dataset(dataset: ClassificationDataset) -> DatasetSummary:
    """Returns the description of `dataset` for the terminal, --json and the report."""
    image_counts = dataset.counts()
    track_count = len(np.unique(dataset.tracks))
    metrics = {
        "kind": "signs",
        "split": dataset.split,
        "images": len(dataset),
        "classes": len(image_counts),
        "tracks": track_count,
        "class_counts": dict(zip(dataset.class_names, image_counts.tolist(), strict=True)),
    }
    highlights = {
        "Images": f"{len(dataset):,} (the {dataset.split} split)",
        "Classes": f"{len(image_counts)} ({image_counts.min():,} to {image_counts.max():,} images each)",
        "Tracks": f"{track_count:,} (frames of one physical sign count once)",
    }
    reason = dataset.find_untrainable_reason()
    return DatasetSummary(
        metrics=metrics,
        highlights=highlights,
        diagnostics=[*dataset.invalid_images.get_diagnostics(), *dataset.diagnostics, *_report_rare_classes(dataset)],
        invalid_images=dataset.invalid_images,
        build_sections=lambda: _build_dataset_sections(dataset),
        validation_error=reason.format_message(dataset.split) if reason else None,
    )


def summarize_evaluation(result: SignEvaluation, user_image_paths: Sequence[str] = ()) -> EvaluationSummary:
    """Formats `result` for the terminal, the card, --json and the report.

    Args:
        result: The metrics of one model.
        user_image_paths: Image files or directories whose top classes the report also shows.
    """
    accuracy = result.accuracy
    metrics = {
        "images": accuracy.image_count,
        "accuracy": accuracy.value,
        "accuracy_interval": [accuracy.lower_bound, accuracy.upper_bound],
        "different_signs": accuracy.track_count,
        "correct_by_class": list(result.correct_by_class),
        "commonest_class_accuracy": result.majority_class_accuracy,
        "calibration_error": result.calibration_error,
        "sure_above": round(result.confidence_threshold, 4),
        "sure_share": result.confident_fraction,
    }
    highlights = {
        "Accuracy": f"{accuracy.value:.2%} (majority class: {result.majority_class_accuracy:.1%})",
        "95% CI": format_interval(accuracy),
        "Calibration error": f"{result.calibration_error:.2%}",
        "Coverage": f"{result.confident_fraction:.1%} (with a confidence over {result.confidence_threshold:.2f})",
    }
    return EvaluationSummary(
        model_path=result.model.path,
        metrics=metrics,
        highlights=highlights,
        verdict=format_verdict(accuracy, result.status),
        status=result.status,
        diagnostics=list(_diagnose_evaluation(result)),
        invalid_images=result.dataset.invalid_images,
        build_sections=lambda: _build_evaluation_sections(result, user_image_paths),
    )


def format_interval(accuracy: AccuracyEstimate) -> str:
    """Returns the confidence interval of `accuracy` in percent."""
    return f"{accuracy.lower_bound:.1%} to {accuracy.upper_bound:.1%}"


def format_verdict(accuracy: AccuracyEstimate, status: Status) -> str:
    """Returns the verdict sentence for an `accuracy` that was rated as `status`."""
    clause = f"classifies {accuracy.correct_count:,} of {accuracy.image_count:,} images correctly"
    if accuracy.track_count < accuracy.image_count:
        clause += f" (frames of {accuracy.track_count:,} signs)"
    interval = format_interval(accuracy)
    match status:
        case Status.BAD:
            return f"It {clause}: no better than always predicting the majority class."
        case Status.GOOD:
            return f"It {clause}; expect {interval} on similar images."
        case Status.DOUBTFUL:
            return f"It {clause}, too few to rely on; expect {interval} on similar images."
        case Status.UNKNOWN:
            return f"Cannot tell from so few signs: it {clause}, which allows anything from {interval}."


def explain_live_conflict(validation_set: ClassificationDataset, live_names: Sequence[str]) -> str | None:
    """Returns why a model of `validation_set`'s classes cannot replace one with `live_names`, or None if it can."""
    if conflict := find_class_conflict(validation_set.class_names, live_names):
        return conflict
    if not (validation_set.labels < len(live_names)).any():
        return "no validation image belongs to a class of the live model"
    return None


def _report_rare_classes(dataset: ClassificationDataset) -> list[Diagnostic]:
    counts = dataset.counts()
    rare_ids = [class_id for class_id in np.argsort(counts) if counts[class_id] < _RARE_CLASS_COUNT]
    if not rare_ids:
        return []
    examples = "; ".join(f"{dataset.class_names[class_id]}: {counts[class_id]}" for class_id in rare_ids[:3])
    message = f"Rare classes: {len(rare_ids)} of {len(counts)} have under {_RARE_CLASS_COUNT} images ({examples})."
    return [Diagnostic(message, "Images of other physical signs of those classes help most.")]


def _diagnose_evaluation(result: SignEvaluation) -> Iterator[Diagnostic]:
    if result.has_training_overlap:
        yield Diagnostic("It was trained on some of these images.", "Its accuracy on them is optimistic.")
    if result.status == Status.UNKNOWN:
        yield Diagnostic("Too few distinct signs were evaluated.", "Add images of more signs of each class.")
    model_class_count = len(result.correct_by_class)
    dataset_class_count = len(result.dataset.class_names)
    if model_class_count != dataset_class_count:
        yield Diagnostic(
            f"It knows {model_class_count} of these {dataset_class_count} classes, and is scored on those alone.",
            "The two models are compared on those too.",
        )


def _make_thumbnail_figure(encoded_image: bytes, caption: str, bars: Sequence[Bar] = ()) -> Figure:
    return make_figure(load_thumbnail(encoded_image, lambda size: _MAX_THUMBNAIL_SIDE), caption, bars)


def _build_dataset_sections(dataset: ClassificationDataset) -> Iterator[Section]:
    counts = dataset.counts()
    figures = []
    for class_id in np.flatnonzero(counts)[:_MAX_CLASS_FIGURES]:
        candidates = np.flatnonzero(dataset.labels == class_id)[:_MAX_CANDIDATES_PER_CLASS]
        # The largest file is usually the clearest image.
        image = max(map(dataset.read_image, candidates), key=len)
        figures.append(_make_thumbnail_figure(image, dataset.class_names[class_id]))
    yield Section("An image of each class", figures=figures, layout="signs")
    rows = [
        (str(class_id), name, Bar(f"{counts[class_id]:,}", counts[class_id] / counts.max()))
        for class_id, name in enumerate(dataset.class_names)
    ]
    yield Section("Class counts", table=Table(("Class", "Name", "Images"), rows))


def _build_evaluation_sections(result: SignEvaluation, user_image_paths: Sequence[str]) -> Iterator[Section]:
    if user_image_paths:
        yield _build_user_images_section(result.model, user_image_paths)
    dataset = result.dataset
    predicted_ids = result.probabilities.argmax(axis=1)
    confidence = result.probabilities.max(axis=1)
    confusion = np.zeros((len(dataset.class_names), len(dataset.class_names)), int)
    np.add.at(confusion, (dataset.labels, predicted_ids), 1)
    yield _build_errors_section(dataset, predicted_ids, confidence)
    yield _build_charts_section(confusion, confidence, predicted_ids == dataset.labels)
    yield _build_per_class_section(confusion, dataset.class_names)


def _build_user_images_section(model: ExportedModel, paths: Sequence[str]) -> Section:
    card = narrow_card(model.card, SignCard)
    figures = []
    errors = []
    for path in list(find_image_files(paths))[:_MAX_USER_IMAGES]:
        try:
            image = load_thumbnail(path)
        except PictureError as error:
            errors.append(f"{path}: {error}.")
            continue
        probabilities = model.predict([image], "probabilities")[0].tolist()
        sign = rank_classes(probabilities, card.class_names, card.confidence_threshold, _TOP_CLASS_COUNT)
        bars = [Bar(f"{score.confidence:.1%} {score.label}", score.confidence) for score in sign.top]
        caption = path.name if sign.sure else f"{path.name}: not sure"
        figures.append(_make_thumbnail_figure(image, caption, bars))
    return Section("Your images", " ".join(errors), figures=figures, layout="cards")


def _build_errors_section(
    dataset: ClassificationDataset, predicted_ids: NDArray[Any], confidence: NDArray[Any]
) -> Section:
    error_indices = np.flatnonzero(predicted_ids != dataset.labels)
    error_indices = error_indices[np.argsort(-confidence[error_indices])]
    # One frame per track suffices, since the others look the same.
    first_of_track = np.sort(np.unique(dataset.tracks[error_indices], return_index=True)[1])
    figures = []
    for index in error_indices[first_of_track][:_MAX_ERROR_FIGURES].tolist():
        true_name = dataset.class_names[dataset.labels[index]]
        predicted_name = dataset.class_names[predicted_ids[index]]
        short_path = "/".join(PurePath(dataset.names[index]).parts[-2:])
        caption = f"{true_name}, classified as {predicted_name} ({confidence[index]:.0%}). {short_path}"
        figures.append(_make_thumbnail_figure(dataset.read_image(index), caption))
    return Section("Most confident errors", "" if figures else "It made none.", figures=figures, layout="cards")


def _build_charts_section(confusion: NDArray[Any], confidence: NDArray[Any], is_correct: NDArray[np.bool_]) -> Section:
    def draw_confusion(axes: Axes) -> None:
        nonzero_counts = np.ma.masked_equal(confusion, 0)
        axes.imshow(nonzero_counts, cmap="Blues", norm="log", vmin=0.1, vmax=confusion.max(), interpolation="none")

    def draw_calibration(axes: Axes) -> None:
        fractions, mean_confidences, accuracies = np.array(compute_reliability_bins(confidence, is_correct)).T
        axes.plot([0, 1], [0, 1], color=GRAY, linewidth=1)
        axes.scatter(mean_confidences, accuracies, 15 + 300 * np.sqrt(fractions), color=BLUE, alpha=0.7)

    confusion_title = "Confusion matrix, on a logarithmic scale"
    calibration_title = "Calibration: dots on the line are calibrated; larger ones have more images"
    charts = [
        draw_chart(confusion_title, "predicted class", "true class", draw_confusion, _CHART_SIZE),
        draw_chart(calibration_title, "confidence", "accuracy", draw_calibration, _CHART_SIZE),
    ]
    return Section("Confusion and calibration", charts=charts)


def _build_per_class_section(confusion: NDArray[Any], class_names: Sequence[str]) -> Section:
    rows = []
    for class_id, name in enumerate(class_names):
        correct_count = confusion[class_id, class_id]
        image_count = confusion[class_id].sum()
        precision = _make_ratio_cell(correct_count, confusion[:, class_id].sum())
        recall = _make_ratio_cell(correct_count, image_count)
        rows.append((f"{class_id} {name}", f"{image_count:,}", precision, recall))
    return Section("Per-class metrics", table=Table(("Class", "Images", "Precision", "Recall"), rows))


def _make_ratio_cell(count: int, total: int) -> Bar | str:
    return Bar(f"{count / total:.1%}", count / total) if total else "none"

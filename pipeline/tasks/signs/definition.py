"""The definition through which the commands use the sign task. Importing it does not import TensorFlow."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.conversion.formats import Conversion, ConversionRequest
from pipeline.data.sources import resolve_existing_path
from pipeline.evaluation.exported_model import ExportedModel
from pipeline.recipe import Recipe
from pipeline.report.summary import EvaluationSummary
from pipeline.tasks.definition import TaskDefinition
from pipeline.tasks.signs.config import SignConfig, SignReportConfig
from pipeline.tasks.signs.data.dataset import ClassificationDataset, read_signs
from pipeline.tasks.signs.data.index import has_sign_labels
from pipeline.tasks.signs.evaluation import evaluate_classifier
from pipeline.tasks.signs.report import summarize_dataset, summarize_evaluation
from roadcraft.errors import UserError
from roadcraft.tensorflow_setup import import_tensorflow
from serving.card import SignCard, narrow_card

if TYPE_CHECKING:
    from pipeline.training.task import Task


def _validate_report_paths(config: SignReportConfig) -> None:
    for path in config.image_paths:
        resolve_existing_path(path)


def _evaluate_models(
    model_directories: Sequence[Path], sources: Sequence[str], config: SignReportConfig
) -> list[EvaluationSummary]:
    _validate_report_paths(config)
    summaries = []
    for model in map(ExportedModel, model_directories):
        dataset = read_signs(sources, ["test", "valid", "train"], narrow_card(model.card, SignCard).class_names)
        dataset.invalid_images.validate_limit()
        summary = summarize_evaluation(evaluate_classifier(model, dataset), config.image_paths)
        summaries.append(summary.annotate_split(dataset.split, dataset.diagnostics))
    return summaries


def _read_training_data(recipe: Recipe[SignConfig]) -> ClassificationDataset:
    _validate_report_paths(recipe.task_config.report)
    add_classes = recipe.task_config.training.add_classes
    if add_classes and not recipe.run.init_from:
        raise UserError("--add_classes needs a model to add them to, such as --init_from=exports/signs")
    dataset = read_signs(recipe.run.data, ["train"])
    dataset.invalid_images.validate_limit()
    # A single class can be added. SignTask validates again, together with the base model's classes.
    if not add_classes:
        dataset.validate_trainable()
    return dataset


def _build_task(dataset: ClassificationDataset, recipe: Recipe[SignConfig]) -> "Task[Any]":
    from pipeline.tasks.signs.task import SignTask

    return SignTask(dataset, recipe)


def _convert_network(request: ConversionRequest) -> Conversion:
    import_tensorflow()
    from pipeline.conversion.network_files import build_network_conversion
    from pipeline.tasks.signs.task import make_file_outputs

    return build_network_conversion(request, make_file_outputs(narrow_card(request.card, SignCard)))


SIGNS: TaskDefinition[SignConfig, ClassificationDataset] = TaskDefinition(
    name="signs",
    flagfile="signs.flags",
    config=SignConfig(),
    client_command="python -m serving.classify IMAGE",
    recognizes_data=has_sign_labels,
    describe=lambda sources, config: summarize_dataset(read_signs(sources, ["train", "test", "valid"])),
    evaluate_config=SignReportConfig(),
    evaluate=_evaluate_models,
    read_training_data=_read_training_data,
    build_task=_build_task,
    converters={"keras": _convert_network, "tflite": _convert_network},
    get_fine_tuning_defaults=lambda card: {
        "epochs": 2,
        "learning_rate": 0.003,
        "class_balance": 1.0,
        "look_alikes": 0.4,
    },
)

"""The scene task's entry in the task registry. Importing it does not import TensorFlow."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.conversion.formats import Conversion, ConversionRequest
from pipeline.data.splits import SplitName
from pipeline.evaluation.exported_model import ExportedModel
from pipeline.recipe import Recipe
from pipeline.report.summary import DatasetSummary, EvaluationSummary
from pipeline.tasks.definition import PACKAGE_ROOT, NoFlags, TaskDefinition
from pipeline.tasks.scenes.config import SceneConfig
from pipeline.tasks.scenes.data.dataset import DetectionDataset, has_box_labels, read_scenes
from pipeline.tasks.scenes.evaluation import evaluate_scenes
from pipeline.tasks.scenes.report import format_untrainable_reason, summarize_dataset, summarize_evaluation
from roadcraft.errors import UserError
from roadcraft.tensorflow_setup import import_tensorflow
from serving import repository
from serving.card import read_card

if TYPE_CHECKING:
    from pipeline.training.task import Task

_SHIPPED_SIGN_MODEL = PACKAGE_ROOT / "exports" / "signs" / "1"
# The detector's coarsest stride.
_TILE_SIDE_MULTIPLE = 16
_MIN_TILE_SIDE = 64


def _read_dataset(locations: Sequence[str], splits: Sequence[SplitName]) -> DetectionDataset:
    dataset = read_scenes(locations, splits)
    dataset.invalid_images.validate_limit()
    return dataset


def _describe_data(locations: Sequence[str], config: NoFlags) -> DatasetSummary:
    return summarize_dataset(read_scenes(locations, ["train", "test", "valid"]))


def _evaluate_exports(
    export_paths: Sequence[Path], locations: Sequence[str], config: NoFlags
) -> list[EvaluationSummary]:
    dataset = _read_dataset(locations, ["test", "valid", "train"])
    summaries = []
    for export_path in export_paths:
        summary = summarize_evaluation(evaluate_scenes(ExportedModel(export_path), dataset))
        summaries.append(summary.annotate_split(dataset.split, dataset.diagnostics))
    return summaries


def _resolve_sign_model(recipe: Recipe[SceneConfig]) -> Path:
    export_path = repository.resolve_export(recipe.task_config.second_stage.sign_model or str(_SHIPPED_SIGN_MODEL))
    task_name = read_card(export_path).task
    if task_name != "signs":
        raise UserError(f"--sign_model takes a sign model; {export_path} is a {task_name} model")
    return export_path


def _validate_recipe(recipe: Recipe[SceneConfig]) -> None:
    for epoch_recipe in recipe.get_epoch_recipes():
        model = epoch_recipe.model
        if (model.network, len(model.widths), model.color_space, model.scaling) != ("detector", 3, "rgb", "unit"):
            raise UserError(
                "scenes need --network=detector, three --widths, --colour=rgb and --scaling=unit; got "
                f"{model.network}, {len(model.widths)} widths, {model.color_space} and {model.scaling}"
            )
        if any(side % _TILE_SIDE_MULTIPLE or side < _MIN_TILE_SIDE for side in model.input_size):
            raise UserError(
                f"--input_size is the size of a tile, so each side must be a multiple of {_TILE_SIDE_MULTIPLE} and "
                f"at least {_MIN_TILE_SIDE}; got {','.join(map(str, model.input_size))}"
            )
    _resolve_sign_model(recipe)


def _read_training_data(recipe: Recipe[SceneConfig]) -> DetectionDataset:
    _validate_recipe(recipe)
    dataset = _read_dataset(recipe.run.data, ["train"])
    if reason := dataset.find_untrainable_reason():
        raise UserError(f"cannot train on --data: {format_untrainable_reason(reason, dataset.split)}")
    return dataset


def _build_task(dataset: DetectionDataset, recipe: Recipe[SceneConfig]) -> "Task[Any]":
    from pipeline.tasks.scenes.task import SceneTask

    return SceneTask(dataset, _resolve_sign_model(recipe), recipe)


def _convert_to_tflite(request: ConversionRequest) -> Conversion:
    import_tensorflow()
    from pipeline.tasks.scenes.conversion import build_tflite_conversion

    return build_tflite_conversion(request)


def _convert_for_donkeycar(request: ConversionRequest) -> Conversion:
    import_tensorflow()
    from pipeline.tasks.scenes.conversion import build_donkeycar_conversion

    return build_donkeycar_conversion(request)


SCENES: TaskDefinition[SceneConfig, DetectionDataset] = TaskDefinition(
    name="scenes",
    flagfile="scenes.flags",
    config=SceneConfig(),
    client_command="python -m serving.detect IMAGE",
    recognizes_data=has_box_labels,
    describe=_describe_data,
    evaluate=_evaluate_exports,
    read_training_data=_read_training_data,
    build_task=_build_task,
    converters={"tflite": _convert_to_tflite, "donkeycar": _convert_for_donkeycar},
    get_fine_tuning_defaults=lambda card: {"epochs": 6},
)

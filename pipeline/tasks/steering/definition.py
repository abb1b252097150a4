"""Registers the steering task's entry points, without importing TensorFlow."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from pipeline.conversion.formats import is_model_file
from pipeline.recipe import Recipe
from pipeline.report.summary import DatasetSummary, EvaluationSummary
from pipeline.tasks.definition import TaskDefinition
from pipeline.tasks.steering.calibration.rig import SIMULATOR_RIG
from pipeline.tasks.steering.config import RecordingConfig, SteeringConfig, SteeringEvaluateConfig
from pipeline.tasks.steering.conversion import CONVERTERS
from pipeline.tasks.steering.data.discovery import has_model_car_format, is_recording
from pipeline.tasks.steering.dataset import BUILTIN, SteeringDataset, load_dataset
from pipeline.tasks.steering.description import describe_dataset
from pipeline.tasks.steering.evaluation import evaluate_on_circuits, evaluate_on_recordings
from pipeline.tasks.steering.external import open_steering_model
from pipeline.tasks.steering.report import summarize_circuit_evaluation, summarize_recording_evaluation
from pipeline.tasks.steering.sim.circuit import generate_test_circuits
from roadcraft.cli import format_command
from roadcraft.preload import allow_preload
from roadcraft.tensorflow_setup import import_tensorflow
from serving.card import ModelCard, SteeringCard, narrow_card, read_card

if TYPE_CHECKING:
    from pipeline.training.task import Task

logger = logging.getLogger(__name__)

# Fine-tuning is short, has a low learning rate, and keeps the colors nearly as they are.
_FINE_TUNING_DEFAULTS = {
    "epochs": 1,
    "batch_size": 128,
    "optimizer": "adamw",
    "learning_rate": 0.001,
    "invert": 0.0,
    "hue": 25.0,
    "saturation": 0.5,
    "clahe": 0.0,
    "erase": 0.1,
}


def _describe_data(sources: Sequence[str], config: RecordingConfig) -> DatasetSummary:
    dataset = load_dataset(sources, config.calibration, config.exclude)
    return describe_dataset(dataset, STEERING.load_default_recipe(sources))


def _evaluate_models(
    model_paths: Sequence[Path], sources: Sequence[str], config: SteeringEvaluateConfig
) -> list[EvaluationSummary]:
    summaries = []
    if list(sources) == [BUILTIN]:
        circuits = generate_test_circuits(config.circuit_count, config.is_hard)
        apply_overrides = config.calibration.rig_flags.apply_overrides
        for path in model_paths:
            model = open_steering_model(path, apply_overrides(SIMULATOR_RIG), None, config.model_input)
            evaluation = evaluate_on_circuits(model, circuits, apply_overrides(model.rig))
            summaries.append(summarize_circuit_evaluation(model, evaluation))
        return summaries
    has_small_ops = not is_model_file(model_paths[0])
    with allow_preload("tensorflow", lambda: import_tensorflow(has_small_ops=has_small_ops)):
        dataset = load_dataset(sources, config.calibration, config.exclude).select_usable().select_reference()
    data_diagnostics = [*dataset.diagnose_calibrations(), *dataset.recording.diagnostics]
    for path in model_paths:
        model = open_steering_model(
            path, dataset.main_calibration.rig, dataset.recording, config.model_input, config.calibration.full_scale
        )
        summaries.append(summarize_recording_evaluation(evaluate_on_recordings(model, dataset), data_diagnostics))
    return summaries


def _read_training_data(recipe: Recipe[SteeringConfig]) -> SteeringDataset:
    if BUILTIN in recipe.run.data:
        logger.info(
            "Training on generated laps of the built-in track, not on the simulator's.\n"
            "For a model that drives the simulator, add --data=YOUR_RECORDING "
            "(`python -m pipeline.fetch udacity` gets one)."
        )
    config = recipe.task_config
    with allow_preload("tensorflow", lambda: import_tensorflow(has_small_ops=recipe.has_small_ops)):
        return load_dataset(recipe.run.data, config.calibration, config.rows.exclude).select_usable()


def _build_task(dataset: SteeringDataset, recipe: Recipe[SteeringConfig]) -> "Task[Any]":
    from pipeline.tasks.steering.task import SteeringTask

    return SteeringTask(dataset, recipe)


def _get_fine_tuning_defaults(card: ModelCard) -> dict[str, Any]:
    """Keeps the base model's correction gains, if it was trained with any."""
    gains = narrow_card(card, SteeringCard).gains
    return _FINE_TUNING_DEFAULTS | (msgspec.structs.asdict(gains) if gains.yaw_correction else {})


def _format_deploy_command(export: Path) -> str | None:
    if not narrow_card(read_card(export), SteeringCard).is_on_board:
        return None
    flags = (f"--model={export}", "--format=donkeycar", "--output=mycar/models/pilot.tflite")
    return format_command("pipeline.export", *flags)


STEERING: TaskDefinition[SteeringConfig, SteeringDataset] = TaskDefinition(
    name="steering",
    flagfile="steer.flags",
    select_flagfile=lambda sources: "car.flags" if has_model_car_format(sources) else None,
    config=SteeringConfig(),
    client_command="python -m bridge",
    format_deploy_command=_format_deploy_command,
    recognizes_data=lambda source: source == BUILTIN or is_recording(source),
    describe_config=RecordingConfig(),
    evaluate_config=SteeringEvaluateConfig(),
    describe=_describe_data,
    evaluate=_evaluate_models,
    read_training_data=_read_training_data,
    build_task=_build_task,
    converters=CONVERTERS,
    get_fine_tuning_defaults=_get_fine_tuning_defaults,
)

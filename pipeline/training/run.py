"""One training run from end to end: train, export, evaluate, publish and report."""

import hashlib
import logging
import platform
import time
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import keras
import msgspec
import numpy as np
import tensorflow as tf
from tqdm import tqdm

from model import networks
from model.custom_models import save_network_config
from model.saved_model import write_saved_model, write_tensorboard_event, write_with_tensorflow
from pipeline.data.duplicates import merge_training_hashes
from pipeline.evaluation.exported_model import ExportedModel
from pipeline.recipe import Recipe
from pipeline.report.charts import diagnose_history
from pipeline.report.summary import EvaluationSummary
from pipeline.training.checkpoints import Checkpoint, get_network_variables
from pipeline.training.distribution import Distribution
from pipeline.training.preview import build_augmentation_section
from pipeline.training.progress import Phase, report_progress
from pipeline.training.publishing import Promotion, RejectionReason, publish_if_eligible, publish_trial_version
from pipeline.training.result import Outcome, build_comparison_sections, format_comparison, format_rejection
from pipeline.training.run_directory import RunDirectory
from pipeline.training.task import Task
from pipeline.training.trainer import Trainer
from roadcraft.errors import UserError
from roadcraft.signals import propagate_interrupt, raise_if_interrupted
from serving import repository
from serving.card import Architecture, InputConfig, ModelCard, read_card, write_card

logger = logging.getLogger(__name__)

_HISTORY_DECIMALS = 6


def run_training(recipe: Recipe[Any], task: Task[Any], distribution: Distribution, start_time: float) -> Outcome | None:
    """Trains the task's network, resuming an interrupted run if there is one, and publishes it if it is eligible.

    Args:
        recipe: The recipe as the user gave it, which the run directory and the card record. Training follows
            `task.recipe`, in which the flags that depend on the data are resolved.
        task: The task to train.
        distribution: The devices to train on.
        start_time: The value of `time.monotonic()` at the start of the command.

    Returns:
        The outcome, or None on a cluster's workers other than the chief.

    Raises:
        UserError: If training diverges or the model is no better than the trivial predictor, unless
            --force_publish is set.
    """
    trainer = Trainer(task, distribution)
    if not distribution.is_chief:
        _train_network(trainer, None)
        return None
    run_directory = RunDirectory(task, trainer.network, recipe.serialize_flags())
    try:
        _train_network(trainer, run_directory)
        return _finish_run(recipe, trainer, run_directory, start_time)
    finally:
        # A notebook's process outlives the run, and must be able to resume it.
        run_directory.release_lock()


def export_checkpoint(recipe: Recipe[Any], trainer: Trainer, checkpoint: Checkpoint, export: Path) -> None:
    """Writes `checkpoint` to the directory `export` as a float32 SavedModel, with a card that records `recipe`."""
    task = trainer.task
    epoch = len(checkpoint.history) - 1
    # A separate network keeps the export independent of the training precision and devices.
    network = trainer.create_network("float32")
    checkpoint.assign_to(get_network_variables(network))
    signatures = task.make_signatures(lambda: trainer.predict_validation_set(epoch, network))
    preprocessing = trainer.get_preprocessing(epoch)
    serving_function = task.make_serving_function(network, preprocessing)
    with write_with_tensorflow(export) as staging_path:
        write_saved_model(staging_path, task.recipe.run.task, network, preprocessing, signatures, serving_function)
        task.write_assets(staging_path)
        if task.recipe.model.is_custom:
            save_network_config(network, staging_path)
    write_card(export, task.extend_card(_build_card(recipe, trainer, epoch)))


def _train_network(trainer: Trainer, run_directory: RunDirectory | None) -> None:
    """Restores the latest checkpoint, if any, and trains to the end. Only the chief has a `run_directory`."""
    distribution = trainer.distribution
    _log_setup(trainer)
    chief_checkpoint = run_directory.read_resume_checkpoint() if run_directory else None
    checkpoint_bytes = distribution.broadcast_from_chief(chief_checkpoint)
    if checkpoint_bytes:
        trainer.restore_checkpoint(Checkpoint.from_bytes(checkpoint_bytes, trainer.variables))
        logger.info("Resuming an interrupted run after epoch %d (--noresume starts a new one).", len(trainer.history))
    try:
        with propagate_interrupt():
            _run_epochs(trainer, run_directory)
    except KeyboardInterrupt:
        logger.error("\nThe same command resumes from the last finished epoch.")
        raise
    if distribution.replica_count > 1:
        weight_bytes = b"".join(variable.numpy().tobytes() for variable in trainer.network.weights)
        logger.info("Digest of this worker's weights: %s", hashlib.sha256(weight_bytes).hexdigest()[:16])


def _log_setup(trainer: Trainer) -> None:
    examples = trainer.task.examples
    invalid_images = trainer.task.dataset_summary.invalid_images
    image_cache = trainer.image_cache
    if invalid_images.causes:
        logger.warning("Skipped: %s.", invalid_images.format_summary())
    training_count = np.count_nonzero(examples.weights)
    validation_count = len(examples.validation_indices)
    logger.info(f"{training_count:,} training images, {validation_count:,} validation images. {trainer.distribution}")
    if trainer.base_model:
        logger.info("Fine-tuning %s.", trainer.base_model.path)
    if trainer.task.pretrained_export:
        logger.info("Starting from weights that were pretrained on generated laps.")
    if image_cache.capacity < image_cache.image_count:
        logger.info(f"{image_cache.capacity:,} images fit in --memory_gb; the rest are decoded on demand.")


def _run_epochs(trainer: Trainer, run_directory: RunDirectory | None) -> None:
    """Runs the remaining epochs with a progress bar, and logs and saves each."""
    total_epochs = trainer.config.epochs
    initial_epochs = len(trainer.history)
    total_steps = total_epochs * trainer.steps_per_epoch
    completed_steps = initial_epochs * trainer.steps_per_epoch
    report_progress(Phase.TRAINING, completed_steps / total_steps)
    progress_bar = tqdm(
        total=total_steps,
        initial=completed_steps,
        bar_format="{percentage:3.0f}% {bar} {remaining} left",
        disable=None,
        smoothing=0.05,
        leave=False,
    )

    def update_progress(step_count: int) -> None:
        nonlocal completed_steps
        raise_if_interrupted()
        completed_steps += step_count
        progress_bar.update(step_count)
        report_progress(Phase.TRAINING, completed_steps / total_steps)

    start_time = time.monotonic()
    with progress_bar:
        for metrics in trainer.run_epochs(update_progress):
            epoch = len(trainer.history)
            if run_directory:
                _save_epoch(trainer, run_directory)
            metrics_text = ", ".join(f"{name.replace('_', ' ')} {value:.4f}" for name, value in metrics.items())
            seconds_per_epoch = (time.monotonic() - start_time) / (epoch - initial_epochs)
            remaining_time = tqdm.format_interval(seconds_per_epoch * (total_epochs - epoch))
            with tqdm.external_write_mode():
                logger.info("Epoch %d/%d: %s; %s left", epoch, total_epochs, metrics_text, remaining_time)
    if len(trainer.history) < total_epochs and not trainer.has_diverged:
        logger.info("Stopped early: the validation loss was lowest at epoch %d.", trainer.best_epoch + 1)


def _save_epoch(trainer: Trainer, run_directory: RunDirectory) -> None:
    epoch = len(trainer.history)
    checkpoint = trainer.create_checkpoint()
    if trainer.best_epoch == epoch - 1:
        checkpoint.save(run_directory.get_checkpoint_path("best"))
    checkpoint.save(run_directory.get_checkpoint_path("latest"))
    write_tensorboard_event(run_directory.path / "tensorboard", epoch, trainer.history[-1])


def _finish_run(recipe: Recipe[Any], trainer: Trainer, run_directory: RunDirectory, start_time: float) -> Outcome:
    """Exports, evaluates and publishes the trained network, and writes the report."""
    task = trainer.task
    if trainer.has_diverged and not recipe.run.force_publish:
        run_directory.mark_finished()
        raise UserError(
            f"not published: training diverged in epoch {len(trainer.history)} (the loss is not finite). "
            f"Lower --learning_rate from {trainer.config.learning_rate}. The run is kept in {run_directory.path}"
        )
    report_progress(Phase.EXPORTING)
    checkpoint_bytes = run_directory.get_checkpoint_path(trainer.config.export_from).read_bytes()
    export = run_directory.path / repository.RUN_EXPORT_NAME
    export_checkpoint(recipe, trainer, Checkpoint.from_bytes(checkpoint_bytes, trainer.variables), export)
    report_progress(Phase.EVALUATING)
    result = task.evaluate(ExportedModel(export))
    summary = task.summarize(result)
    _record_evaluation(export, summary, run_seconds=round(time.monotonic() - start_time))
    summary_page = summary.build_summary_page(diagnose_history(trainer.history), task.dataset_summary.diagnostics)
    logger.info("\nOn the validation set:\n%s\n", summary_page)

    report_progress(Phase.PUBLISHING)
    promotion = publish_if_eligible(task, export, result)
    run_directory.mark_finished()
    if comparison := format_comparison(promotion, summary):
        logger.info(f"{comparison}\n")
    if promotion.version:
        logger.info("Published %s after %.0f s.", promotion.version, time.monotonic() - start_time)

    rejection = promotion.rejection
    if rejection and rejection.reason is RejectionReason.NO_BETTER_THAN_TRIVIAL:
        _write_report(task, summary, promotion, run_directory.path)
        raise UserError(
            f"not published, as {format_rejection(rejection)}. It is kept in {export}; "
            "add data, increase --epochs, or use --force_publish"
        )
    version = promotion.version or publish_trial_version(run_directory.path)
    outcome = Outcome(summary_page, summary.to_json(), None, run_directory.path, version, rejection)
    report_progress(Phase.REPORTING, outcome=outcome)
    return replace(outcome, report=_write_report(task, summary, promotion, run_directory.path))


def _build_card(recipe: Recipe[Any], trainer: Trainer, exported_epoch: int) -> ModelCard:
    model = recipe.get_epoch_recipes()[exported_epoch].model
    preprocessing = trainer.get_preprocessing(exported_epoch)
    inherited_hashes = trainer.base_model.card.training_hashes if trainer.base_model else ""
    history = tuple(
        {name: round(value, _HISTORY_DECIMALS) for name, value in metrics.items()} for metrics in trainer.history
    )
    return ModelCard(
        task=recipe.run.task,
        requested_name=recipe.run.model_name or None,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        data=recipe.run.data,
        libraries={"python": platform.python_version(), "tensorflow": tf.__version__, "keras": keras.__version__},
        flags=tuple(recipe.serialize_flags()),
        architecture=Architecture(model.network, model.widths, model.pool_after, model.window_side, model.dropout),
        preprocessing=InputConfig(
            model.input_size, model.color_space, model.scaling, preprocessing.dataset_mean, preprocessing.dataset_std
        ),
        output_count=trainer.task.output_count,
        parameter_count=trainer.network.count_params(),
        layers=tuple(networks.summarize_layers(trainer.network)),
        history=history,
        training_hashes=merge_training_hashes(inherited_hashes, trainer.task.training_hashes),
    )


def _record_evaluation(export: Path, summary: EvaluationSummary, run_seconds: int) -> None:
    card = msgspec.structs.replace(
        read_card(export),
        run_directory=str(export.parent),
        verdict=summary.verdict,
        status=summary.status.value,
        summary=summary.highlights,
        metrics=summary.metrics,
        run_seconds=run_seconds,
    )
    write_card(export, card)


def _write_report(task: Task[Any], summary: EvaluationSummary, promotion: Promotion, directory: Path) -> Path | None:
    """Returns the report's path, or None if writing it failed."""
    try:
        page = summary.build_page(
            f"{directory.name}, evaluated on the validation set",
            leading_sections=build_comparison_sections(promotion, summary),
            trailing_sections=[build_augmentation_section(task), *task.dataset_summary.build_sections()],
            extra_diagnostics=task.dataset_summary.diagnostics,
        )
        report = page.write(directory)
    except Exception as error:  # The model is already saved, and the user still needs the next steps.
        raise_if_interrupted()
        logger.error("No report was written, but the model is saved: %s", error)
        return None
    logger.info("Report: %s", report)
    return report

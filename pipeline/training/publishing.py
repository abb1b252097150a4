"""The promotion policy: decides whether a new export replaces the current version, and publishes it if so.

Decisions are enums and records. result.py formats them.
"""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import filelock

from pipeline.evaluation.exported_model import ExportedModel
from pipeline.evaluation.metrics import Status
from pipeline.report.summary import EvaluationSummary
from roadcraft.errors import UserError
from roadcraft.signals import raise_if_interrupted
from serving import repository
from serving.card import ModelCard, read_card

if TYPE_CHECKING:  # That module imports TensorFlow.
    from pipeline.training.task import ResultT, Task

# Between two models without a verdict, the new one needs this many times the training images.
_MIN_DATA_RATIO = 2


class RejectionReason(enum.Enum):
    """Why a new model is not published."""

    NO_BETTER_THAN_TRIVIAL = enum.auto()
    CONFLICT = enum.auto()  # it cannot serve the current model's clients, whatever its metrics
    INCONCLUSIVE = enum.auto()  # the validation set does not support a verdict
    WORSE = enum.auto()
    COMPARISON_FAILED = enum.auto()


@dataclass(frozen=True)
class Rejection:
    """A rejection reason and its details."""

    reason: RejectionReason
    details: str | None = None  # the task's clause for CONFLICT and WORSE; the error message for COMPARISON_FAILED


@dataclass(frozen=True)
class CurrentVersion:
    """The published version with which a new model was compared."""

    path: Path
    summary: EvaluationSummary  # on the new model's validation set


@dataclass(frozen=True)
class Promotion:
    """The result of `publish_if_eligible`, in which exactly one of `version` and `rejection` is set."""

    version: Path | None = None
    rejection: Rejection | None = None
    current_version: CurrentVersion | None = None  # None if no comparison was made
    load_errors: Sequence[str] = ()  # one message for each corrupt version that was skipped


def publish_if_eligible(task: "Task[ResultT]", export: Path, result: "ResultT") -> Promotion:
    """Publishes `export` as its model's next version, unless it is rejected. --force_publish skips every check.

    Args:
        task: The task that trained the model.
        export: The directory of the new model.
        result: What `task.evaluate` returned for the new model.
    """
    config = task.recipe.run
    if result.status == Status.BAD and not config.force_publish:
        return Promotion(rejection=Rejection(RejectionReason.NO_BETTER_THAN_TRIVIAL))
    card = read_card(export)
    model_directory = Path(config.export_dir).expanduser() / card.model_name
    repository.create_repository(model_directory.parent)
    # The lock serializes concurrent runs, so that each is compared with the version that it would replace.
    with filelock.FileLock(model_directory.with_name(f".{card.model_name}.lock")):
        promotion = Promotion() if config.force_publish else _check_eligibility(task, result, model_directory)
        raise_if_interrupted()
        if promotion.rejection:
            return promotion
        return replace(promotion, version=repository.publish_version(export, model_directory, card))


def publish_trial_version(run_directory: Path) -> Path:
    """Copies a rejected export to a repository inside `run_directory` for a second server, and returns its path."""
    export = run_directory / repository.RUN_EXPORT_NAME
    card = read_card(export)
    return repository.publish_version(export, run_directory / repository.TRIAL_REPOSITORY_NAME / card.model_name, card)


def _check_eligibility(task: "Task[ResultT]", result: "ResultT", model_directory: Path) -> Promotion:
    current_model, load_errors = _load_current_model(model_directory)
    if current_model is None:
        return Promotion(load_errors=load_errors)
    try:
        promotion = _compare_models(task, result, current_model)
    except Exception as error:  # A defect of the current model must not abort the new model's run.
        first_line = str(error).strip().partition("\n")[0]
        promotion = Promotion(rejection=Rejection(RejectionReason.COMPARISON_FAILED, first_line))
    return replace(promotion, load_errors=load_errors)


def _load_current_model(model_directory: Path) -> tuple[ExportedModel | None, list[str]]:
    """Returns the highest valid version, if any, and the errors of the corrupt versions above it.

    A running server keeps that version when a corrupt one follows it.
    """
    load_errors: list[str] = []
    for path in reversed(repository.list_versions(model_directory).values()):
        try:
            repository.validate_export(path)
            return ExportedModel(path), load_errors
        except UserError as error:
            load_errors.append(str(error))
    return None, load_errors


def _compare_models(task: "Task[ResultT]", result: "ResultT", current_model: ExportedModel) -> Promotion:
    card = current_model.card  # An unreadable card fails the comparison.
    if conflict := task.find_conflict(current_model):
        return Promotion(rejection=Rejection(RejectionReason.CONFLICT, conflict))
    current_result = task.evaluate(current_model)
    current_version = CurrentVersion(current_model.path, task.summarize(current_result))
    rejection = None
    if result.status == Status.UNKNOWN and not _needs_no_verdict(task, current_model.path, card, current_result.status):
        rejection = Rejection(RejectionReason.INCONCLUSIVE)
    elif regression := task.find_regression(result, current_result):
        rejection = Rejection(RejectionReason.WORSE, regression)
    return Promotion(rejection=rejection, current_version=current_version)


def _needs_no_verdict(task: "Task[ResultT]", current_path: Path, card: ModelCard, current_status: Status) -> bool:
    """Returns whether a new model without a verdict may replace the current one, provided that it is no worse.

    Args:
        task: The task that trained the new model.
        current_path: The current version's directory.
        card: The current version's card.
        current_status: The current version's status on the new model's validation set.
    """
    is_base_model = Path(task.recipe.run.init_from).resolve() == current_path.resolve()
    # A model and its base have seen the same earlier images, so neither has an unfair lead.
    if is_base_model and current_status in (Status.DOUBTFUL, Status.BAD):
        return True
    # A first model is published without a verdict, and would otherwise stay until a later run gets one. A card
    # without a run directory is from an earlier release, which stored at most a sample of the hashes.
    if card.status != "unknown" or card.run_directory is None:
        return False
    if is_base_model and task.has_new_corrections(card):
        return True
    return len(task.training_hashes.split()) >= _MIN_DATA_RATIO * len(card.training_hashes.split())

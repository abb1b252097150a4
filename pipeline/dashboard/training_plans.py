"""Chooses the flags of `pipeline.train` for a run that the page starts."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from pipeline.dashboard.catalog import DataEntry, list_data
from pipeline.dashboard.model_listing import find_live_version, format_export_label
from pipeline.dashboard.workspace import Workspace
from pipeline.data.diagnostics import pluralize
from pipeline.data.sources import read_image_size
from pipeline.tasks.steering.dataset import BUILTIN
from roadcraft.errors import UserError
from roadcraft.flags import format_arguments
from serving import repository
from serving.card import read_card


class TrainingPlan(NamedTuple):
    """A run's description for the page, and its command-line arguments."""

    title: str
    arguments: list[str]


def plan_training(
    workspace: Workspace,
    sources: Sequence[str],
    base_export: Path | None,
    task: str | None = None,
    model_name: str | None = None,
) -> TrainingPlan:
    """Returns a run on `sources`, the items of --data, that fine-tunes `base_export` if it is given.

    By default, a fine-tuned model keeps a name that was chosen for its base.
    """
    arguments = format_arguments(
        task=task,
        init_from=base_export,
        data=sources,
        model_name=model_name or (read_card(base_export).requested_name if base_export else None),
        run_dir=workspace.run_directory,
        export_dir=workspace.export_directory,
    )
    action = f"Fine-tune {format_export_label(base_export)}" if base_export else "Train"
    return TrainingPlan(f"{action} on {format_sources(sources)}", arguments)


def plan_retraining(workspace: Workspace, model_name: str) -> TrainingPlan:
    """Returns a run on all takeovers that continues from the live version of `model_name`, if there is one.

    That version's own training data is included where the workspace has it, so that the model does not forget it.

    Raises:
        UserError: If no takeover has been saved, or `model_name` cannot be a steering model's.
    """
    repository.validate_model_name(workspace.export_directory, model_name, "steering")
    entries = [entry for entry in list_data(workspace) if entry.format and not entry.error]
    takeovers = [entry for entry in entries if entry.path.is_relative_to(workspace.corrections_directory)]
    if not takeovers:
        raise UserError(
            f"take over and drive first: there is nothing to learn from in {workspace.corrections_directory}"
        )
    # Another simulator's takeovers are in the same directory.
    frame_size = _read_frame_size(takeovers[0])
    sources = sorted(str(entry.path) for entry in takeovers if _read_frame_size(entry) == frame_size)
    base_export = find_live_version(workspace, model_name)
    if base_export:
        sources = [*_find_earlier_sources(read_card(base_export).data, entries), *sources]
    return plan_training(workspace, list(dict.fromkeys(sources)), base_export, model_name=model_name)


def format_sources(sources: Sequence[str]) -> str:
    """Returns the items of --data as a short phrase."""
    if len(sources) > 1:
        return pluralize(len(sources), "source")
    return "the built-in track" if sources[0] == BUILTIN else Path(sources[0]).name


def _find_earlier_sources(card_sources: Sequence[str], entries: Sequence[DataEntry]) -> list[str]:
    paths = [Path(source).expanduser().resolve() for source in card_sources]
    # A source may also be the table in an entry's directory.
    paths += [path.parent for path in paths if path.is_file() and path.suffix.lower() != ".zip"]
    sources = sorted(str(entry.path) for entry in entries if any(map(entry.path.resolve().is_relative_to, paths)))
    return [BUILTIN, *sources] if BUILTIN in card_sources else sources


def _read_frame_size(takeovers: DataEntry) -> tuple[int, int] | None:
    return read_image_size(str(next(takeovers.path.glob("IMG/*.jpg"), "")))

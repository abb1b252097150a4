"""The model repository, EXPORT_DIR/MODEL/VERSION: listing, publishing and rolling back versions.

TF Serving and the local server both serve each model's highest version. A rollback therefore publishes a copy of an
earlier version under the next number, and nothing is deleted.
"""

import logging
import os
import re
import shutil
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from roadcraft.cli import format_command
from roadcraft.errors import UserError
from roadcraft.filesystem import create_staging_path, flush_to_disk
from serving.card import (
    CARD_FILENAME,
    MODEL_NAME_PATTERN,
    ModelCard,
    Provenance,
    get_default_model_tasks,
    read_card,
    read_provenance,
    write_card,
)
from serving.integrity import GRAPH_FILENAME, compute_checksums, find_corruption

logger = logging.getLogger(__name__)

# The name of the export inside a run directory.
RUN_EXPORT_NAME = "export"
# A model repository inside a run directory, which exists only if the run's model was rejected, and holds that model.
TRIAL_REPOSITORY_NAME = "trial"
_DEFAULT_EXPORT_DIR = Path("exports")
# TF Serving's container runs as another user, who must be able to read the repository.
_DIRECTORY_MODE = 0o755
_FILE_MODE = 0o644


@dataclass(frozen=True)
class VersionInfo:
    """The state of one version of a model.

    Attributes:
        model_name: The name of the model's directory.
        version: The version number.
        is_latest: Whether this is the model's highest version, the only one that servers try to load.
        corruption: The description of a corrupt model file, or None.
        card: The model card, or None if it is unreadable.
        card_error: The reason why `card` is None.
    """

    model_name: str
    version: int
    is_latest: bool
    corruption: str | None
    card: ModelCard | None
    card_error: str | None

    @property
    def is_current(self) -> bool:
        """Whether a server that starts now serves this version."""
        return self.is_latest and self.corruption is None


def list_versions(model_directory: Path) -> dict[int, Path]:
    """Returns the version directories by number, in ascending order. A missing `model_directory` has none."""
    if not model_directory.is_dir():
        return {}
    directories = (path for path in model_directory.iterdir() if path.name.isdecimal() and path.is_dir())
    return dict(sorted((int(path.name), path) for path in directories))


def list_models(export_dir: Path) -> dict[str, dict[int, Path]]:
    """Returns `list_versions` of each model that has a version, in the order of the models' names."""
    models = {path.name: list_versions(path) for path in sorted(export_dir.glob("*"))}
    return {name: versions for name, versions in models.items() if versions}


def inspect_versions(export_dir: Path) -> list[VersionInfo]:
    """Reads the card and checks the files of every version, in the order of model name and version number."""
    infos = []
    for model_name, versions in list_models(export_dir).items():
        for version, export in versions.items():
            card = None
            card_error = None
            try:
                card = read_card(export)
            except UserError as error:
                card_error = str(error)
            is_latest = version == max(versions)
            infos.append(VersionInfo(model_name, version, is_latest, find_export_corruption(export), card, card_error))
    return infos


def resolve_export(model: str) -> Path:
    """Returns the export that `model` refers to: exports/NAME/VERSION, a run's export, or the latest in exports/NAME.

    Raises:
        UserError: If there is no such export, or it is corrupt.
    """
    path = Path(model).expanduser()
    if not _is_export(path):
        versions = list_versions(path)
        if not versions:
            raise UserError(f"{model!r} holds no exported model; expected exports/NAME or exports/NAME/VERSION")
        path = versions[max(versions)]
    validate_export(path)
    return path


def find_export_corruption(export: Path) -> str | None:
    """Describes the first corrupt model file in `export`, or returns None.

    An unreadable card does not count, because servers never read it.
    """
    return find_corruption(export, read_provenance(export).checksums)


def validate_export(export: Path) -> None:
    """Raises UserError if a model file in `export` is corrupt."""
    corruption = find_export_corruption(export)
    if corruption is not None:
        raise UserError(f"{export} is corrupt: {corruption}")


def create_repository(export_dir: Path) -> None:
    """Creates `export_dir`, readable by all users. An existing directory keeps its mode.

    Raises:
        UserError: If `export_dir` is not a writable directory.
    """
    if not export_dir.exists():
        export_dir.mkdir(parents=True, exist_ok=True)
        export_dir.chmod(_DIRECTORY_MODE)
    if not (export_dir.is_dir() and os.access(export_dir, os.W_OK)):
        raise UserError(f"cannot write to the directory {export_dir}; give another --export_dir")


def validate_model_name(export_dir: Path, model_name: str, task: str) -> None:
    """Raises UserError unless a model of `task` can be published as `export_dir/model_name`."""
    if not re.match(MODEL_NAME_PATTERN, model_name):
        raise UserError(
            "--model_name takes up to 64 ASCII letters and digits, with _ . or - between them, such as red_car; "
            f"got {model_name!r}"
        )
    tasks_by_name = get_default_model_tasks()
    for name, versions in list_models(export_dir).items():
        if name.lower() == model_name.lower():
            with suppress(UserError):
                tasks_by_name.setdefault(name, read_card(versions[max(versions)]).task)
    for name, existing_task in tasks_by_name.items():
        # On Windows and macOS, names that differ only in case are one directory.
        if name.lower() == model_name.lower() and (name, existing_task) != (model_name, task):
            raise UserError(
                f"a {task} model cannot be named {model_name}, as {export_dir / name} is for a {existing_task} "
                "model; give another --model_name"
            )


def publish_version(source: Path, model_directory: Path, card: ModelCard) -> Path:
    """Atomically copies the export `source`, with `card`, to the next version in `model_directory`, and returns it.

    Raises:
        UserError: If `source` is corrupt or the copy cannot be written.
    """
    validate_export(source)
    create_repository(model_directory.parent)
    # Servers ignore the staging directory, because its name is not a number.
    with create_staging_path(model_directory / "VERSION") as staging_path:
        shutil.copytree(source, staging_path, copy_function=shutil.copyfile)
        for path in (model_directory, staging_path, *staging_path.rglob("*")):
            _grant_read_access(path)
        while True:
            versions = list_versions(model_directory)
            version_path = model_directory / str(max(versions, default=0) + 1)
            stack = _pop_to_model(_read_model_stack(versions), card.restored_from)
            write_card(staging_path, msgspec.structs.replace(card, rollback_stack=tuple(stack)))
            (staging_path / CARD_FILENAME).chmod(_FILE_MODE)
            flush_to_disk(staging_path)
            try:
                return staging_path.rename(version_path)
            except OSError:
                # Retry only if a concurrent run has published the same version number.
                if not version_path.is_dir():
                    raise


def publish_run(export_dir: Path, run_directory: Path) -> Path:
    """Publishes the export of a finished run regardless of its verdict, and returns the model's current version.

    Args:
        export_dir: The repository.
        run_directory: The run's directory, or any export, such as a version that is stored under another name.

    Raises:
        UserError: If the run has no valid, evaluated export.
    """
    source = run_directory if _is_export(run_directory) else run_directory / RUN_EXPORT_NAME
    if not source.is_dir():
        raise UserError(
            f"{run_directory} holds no model; give the directory of a finished run, such as runs/steering-DATE-TIME"
        )
    card = read_card(source)
    if card.verdict is None:
        raise UserError(f"{run_directory} was interrupted before its model was evaluated; run its command again")
    validate_model_name(export_dir, card.model_name, card.task)
    model_directory = export_dir / card.model_name
    if versions := list_versions(model_directory):
        latest = versions[max(versions)]
        # Publishing a duplicate would make the next rollback restore the same model.
        if compute_checksums(latest) == compute_checksums(source) and find_export_corruption(latest) is None:
            return latest
    return publish_version(source, model_directory, msgspec.structs.replace(card, restored_from=None))


def find_rejected_runs(export: Path, run_dirs: Iterable[Path]) -> dict[Path, ModelCard]:
    """Returns the runs in `run_dirs` that trained a later model of the same name, which was never published.

    Each run's directory maps to its card, with the newest first.
    """
    card = read_card(export)
    published_checksums = [read_provenance(version).checksums for version in list_versions(export.parent).values()]
    runs = {}
    for run_dir in {run_dir.resolve(): run_dir for run_dir in run_dirs}.values():
        for trial_repository in run_dir.glob(f"*/{TRIAL_REPOSITORY_NAME}"):
            with suppress(UserError):
                run_card = read_card(trial_repository.with_name(RUN_EXPORT_NAME))
                is_later = run_card.model_name == card.model_name and run_card.created > card.created
                if is_later and run_card.checksums not in published_checksums:
                    runs[trial_repository.parent] = run_card
    return dict(sorted(runs.items(), key=lambda item: item[1].created, reverse=True))


def roll_back_model(export_dir: Path, target: str) -> tuple[int, Path]:
    """Publishes a copy of an earlier version.

    Args:
        export_dir: The repository.
        target: "MODEL/VERSION" to restore that version, or "MODEL" to restore the model that preceded the current one.
            In the second form, corrupt versions and versions with unreadable cards are skipped with a warning.

    Returns:
        The number of the restored version, and the directory of its copy.

    Raises:
        UserError: If there is no valid version to restore.
    """
    model_name, _, version_text = target.replace("\\", "/").rstrip("/").partition("/")
    model_directory = export_dir / model_name
    versions = list_versions(model_directory)
    if not versions:
        raise UserError(f"{model_directory} has no versions")
    if not version_text:
        candidates = _list_rollback_candidates(versions)
    elif version_text.isdecimal() and int(version_text) in versions:
        candidates = [int(version_text)]
    else:
        raise UserError(f"{model_name} has no version {version_text}; it has {', '.join(map(str, versions))}")
    if not candidates:
        raise UserError(f"{model_name} has no earlier version to roll back to; specify one as {model_name}/VERSION")

    errors = []
    for version in candidates:
        try:
            validate_export(versions[version])
            card = read_card(versions[version])
        except UserError as error:
            errors.append(str(error))
            continue
        for message in errors:
            logger.warning("Skipped: %s.", message)
        card = msgspec.structs.replace(card, restored_from=card.restored_from or version)
        return version, publish_version(versions[version], model_directory, card)
    raise UserError("; ".join(errors))


def format_repository_command(export_dir: Path, module: str, *arguments: str) -> str:
    """Returns the command line that runs `module`, with --export_dir unless `export_dir` is the default."""
    flags = [] if export_dir == _DEFAULT_EXPORT_DIR else [f"--export_dir={export_dir}"]
    return format_command(module, *flags, *arguments)


def format_rollback_command(export_dir: Path, model_name: str) -> str:
    """Returns the command line that restores the previous version of `model_name`."""
    return format_repository_command(export_dir, "serving.versions", f"--rollback={model_name}")


def format_rollback_hint(export: Path) -> str | None:
    """Returns the text to print after publishing `export`, or None if it is the model's only version."""
    model_directory = export.parent
    if len(list_versions(model_directory)) <= 1:
        return None
    command = format_rollback_command(model_directory.parent, model_directory.name)
    return f"Servers now switch to it. To undo: `{command}`."


def _is_export(path: Path) -> bool:
    return any((path / filename).is_file() for filename in (GRAPH_FILENAME, CARD_FILENAME))


def _grant_read_access(path: Path) -> None:
    """Makes `path` readable by all users, regardless of the umask."""
    mode = path.stat().st_mode
    target_mode = mode | (_DIRECTORY_MODE if path.is_dir() else _FILE_MODE)
    if target_mode != mode:
        path.chmod(target_mode)


def _list_rollback_candidates(versions: dict[int, Path]) -> list[int]:
    """Returns the versions that a rollback may restore, in order of preference."""
    originals = {version: read_provenance(export).restored_from or version for version, export in versions.items()}
    earlier_models = reversed(_read_model_stack(versions)[:-1])
    return [version for original in earlier_models for version in versions if originals[version] == original]


def _read_model_stack(versions: dict[int, Path]) -> list[int]:
    """Returns the current model above those that preceded it, each as the version that first published it.

    Each card stores the stack below its own model, so deleting other versions does not change the history. For a card
    that has none, the stack is inferred from the versions before it.
    """
    provenances = {version: read_provenance(export) for version, export in versions.items()}
    # A deleted original keeps its position in the history as long as a copy refers to it.
    originals = {provenance.restored_from for provenance in provenances.values() if provenance.restored_from}
    stack: list[int] = []
    for version in sorted({*versions, *originals}):
        provenance = provenances.get(version, Provenance())
        if provenance.rollback_stack is not None:
            stack = list(provenance.rollback_stack)
        original = provenance.restored_from or version
        stack = [*_pop_to_model(stack, original), original]
    return stack


def _pop_to_model(stack: list[int], original: int | None) -> list[int]:
    """Returns the models below `original`, as restoring it rejects those above it, or all if it is not in `stack`."""
    return stack[: stack.index(original)] if original in stack else stack

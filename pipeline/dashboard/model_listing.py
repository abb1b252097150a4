"""Lists the workspace's published versions and its runs."""

from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from pipeline.dashboard.catalog import list_children
from pipeline.dashboard.workspace import NotFoundError, Workspace, compute_id
from roadcraft.errors import UserError
from serving import repository
from serving.card import SteeringCard, read_card

REPORT_FILENAME = "report.html"
_FLAGFILE_NAME = "recipe.flags"
_MAX_CACHED_EXPORTS = 4096


class _ExportSummary(NamedTuple):
    json_object: dict[str, Any]
    checksums: dict[str, str]


def list_models(workspace: Workspace) -> dict[str, Any]:
    """Returns the JSON object of the Models screen: each model's versions, and the runs, both newest first."""
    runs = _list_runs(workspace)
    run_summaries = {run: _summarize_export(export) for run, export in runs.items() if export}
    published_versions: dict[Path, str] = {}
    models = []
    for name, exports in _list_versions(workspace).items():
        versions = []
        for number, export in exports.items():
            summary = _summarize_export(export)
            matches = (run for run, other in run_summaries.items() if other.checksums == summary.checksums)
            run = next(matches, None) if summary.checksums else None
            if run:
                published_versions.setdefault(run, f"{name}/{number}")
            is_live = number == max(exports) and not summary.json_object["corruption"]
            fields = {"label": f"{name}/{number}", "version": number, "live": is_live, "report": get_report_url(run)}
            versions.append(summary.json_object | fields)
        models.append({"name": name, "versions": versions[::-1]})
    run_objects = [
        {
            "label": run.name,
            "is_training": (run / _FLAGFILE_NAME).exists(),
            "report": get_report_url(run),
            "published_as": published_versions.get(run),
            **(run_summaries[run].json_object if run in run_summaries else {}),
        }
        for run in runs
    ]
    return {"models": models, "runs": run_objects}


def find_export(workspace: Workspace, model_id: str) -> Path:
    """Returns the version, or the run's export, whose ID is `model_id`, or raises NotFoundError."""
    exports = [export for versions in _list_versions(workspace).values() for export in versions.values()]
    for export in (*exports, *_list_runs(workspace).values()):
        if export and compute_id(export) == model_id:
            return export
    raise NotFoundError(f"no model has the ID {model_id!r}; it may have been moved or deleted")


def find_live_version(workspace: Workspace, model_name: str) -> Path | None:
    """Returns the highest version of `model_name` that is not corrupt, which a running server has loaded."""
    versions = reversed(_list_versions(workspace).get(model_name, {}).values())
    return next((export for export in versions if not _summarize_export(export).json_object["corruption"]), None)


def find_report(workspace: Workspace, run_id: str) -> Path:
    """Returns the report of the run whose ID is `run_id`, or raises NotFoundError."""
    for run in _list_runs(workspace):
        if compute_id(run) == run_id and workspace.contains(run / REPORT_FILENAME):
            return run / REPORT_FILENAME
    raise NotFoundError(f"no run with a report has the ID {run_id!r}")


def get_report_url(run: Path | None) -> str | None:
    """Returns the URL of the report in the directory `run`, or None if there is none."""
    return f"/reports/{compute_id(run)}" if run and (run / REPORT_FILENAME).is_file() else None


def format_export_label(export: Path) -> str:
    """Returns NAME/VERSION for a version, and the run's name for a run's export."""
    return export.parent.name if export.name == repository.RUN_EXPORT_NAME else f"{export.parent.name}/{export.name}"


def _list_versions(workspace: Workspace) -> dict[str, dict[int, Path]]:
    models = {
        name: {number: export for number, export in versions.items() if workspace.contains(export)}
        for name, versions in repository.list_models(workspace.export_directory).items()
    }
    return {name: versions for name, versions in models.items() if versions}


def _list_runs(workspace: Workspace) -> dict[Path, Path | None]:
    """Maps the directory of each run or report to its export, if it has one."""
    runs = {}
    # A run's name is PREFIX-DATE-TIME.
    for run in sorted(list_children(workspace.run_directory), key=lambda run: run.name.split("-")[1:], reverse=True):
        if workspace.contains(run) and any((run / name).is_file() for name in (_FLAGFILE_NAME, REPORT_FILENAME)):
            export = run / repository.RUN_EXPORT_NAME
            runs[run] = export if export.is_dir() and workspace.contains(export) else None
    return runs


def _summarize_export(export: Path) -> _ExportSummary:
    try:
        file_states = tuple((path, path.stat().st_mtime_ns) for path in export.rglob("*"))
    except FileNotFoundError:  # A running job is replacing the card.
        file_states = ()
    return _read_export_summary(export, file_states)


@lru_cache(_MAX_CACHED_EXPORTS)
def _read_export_summary(export: Path, file_states: object) -> _ExportSummary:
    """Computes the checksum of every file, so the result is cached until `file_states` changes."""
    json_object: dict[str, Any] = {"id": compute_id(export), "corruption": repository.find_export_corruption(export)}
    try:
        card = read_card(export)
    except UserError as error:
        return _ExportSummary(json_object | {"error": str(error)}, {})
    json_object |= {
        "task": card.task,
        "created": card.created,
        "data": card.data,
        "verdict": card.verdict,
        "status": card.status,
        "highlights": card.summary,
        "restored_from": card.restored_from,
        "is_shipped": card.is_shipped,
        "is_on_board": isinstance(card, SteeringCard) and card.is_on_board,
    }
    return _ExportSummary(json_object, card.checksums)

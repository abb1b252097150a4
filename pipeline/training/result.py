"""The outcome of a training run, and all text about its publishing decision. It does not import TensorFlow."""

from dataclasses import dataclass
from pathlib import Path

from pipeline.data.diagnostics import Diagnostic
from pipeline.report.page import Section, Table
from pipeline.report.summary import EvaluationSummary, Result
from pipeline.training.publishing import CurrentVersion, Promotion, Rejection, RejectionReason
from roadcraft.cli import escape_line, format_bullet_list, format_command, wrap_text
from serving import repository

# It must differ from TF Serving's 8500 and 8501.
_TRIAL_PORT = 8510
# These clauses are the values of the released `Outcome.objection`.
_REJECTION_TEMPLATES = {
    RejectionReason.NO_BETTER_THAN_TRIVIAL: "it is no better than the trivial predictor",
    RejectionReason.CONFLICT: "{details}",
    RejectionReason.INCONCLUSIVE: 'a verdict of "cannot tell" is not enough to replace the live model',
    RejectionReason.WORSE: "it is worse than the live model on the same validation set ({details})",
    RejectionReason.COMPARISON_FAILED: "it cannot be compared with the live model ({details})",
}


@dataclass(frozen=True, repr=False)
class Outcome(Result):
    """The result of a training run that produced a usable model. It is also a path-like object for that model."""

    run_folder: Path
    version: Path  # the published version, or a rejected model's version in the run directory
    rejection: Rejection | None = None

    @property
    def published(self) -> bool:
        """Whether the model became the current version."""
        return self.rejection is None

    @property
    def objection(self) -> str:
        """The reason why the model was not published, as a clause, or "" if it was published."""
        return format_rejection(self.rejection) if self.rejection else ""

    def __fspath__(self) -> str:
        return str(self.version)

    def format_next_steps(self, export_dir: Path, client_command: str, deploy_command: str | None) -> str:
        """Returns instructions for using the model, or for trying and publishing a rejected one.

        Args:
            export_dir: The model repository.
            client_command: The command that uses the model once it is served.
            deploy_command: The command that converts the model for its device, or None if it runs behind a server.
        """
        if self.rejection:
            return self._format_trial_steps(export_dir, client_command, deploy_command)
        if deploy_command:
            commands = [deploy_command]
        else:
            commands = [repository.format_repository_command(export_dir, "serving.local"), client_command]
        next_line = wrap_text("Next: " + ", then ".join(f"`{command}`" for command in commands) + ".")
        rollback_hint = repository.format_rollback_hint(self.version)
        return f"{rollback_hint}\n{next_line}" if rollback_hint else next_line

    def _format_trial_steps(self, export_dir: Path, client_command: str, deploy_command: str | None) -> str:
        if deploy_command:
            location = "on the device"
            commands = [deploy_command]
        else:
            location = "on a second server, in two terminals"
            commands = [
                format_command("serving.local", f"--export_dir={self.version.parents[1]}", f"--port={_TRIAL_PORT}"),
                f"{client_command} --server=127.0.0.1:{_TRIAL_PORT}",
            ]
        publish_flag = f"--publish={self.run_folder}"
        lines = [
            f"To try the new model {location}:",
            *(f"  {command}" for command in commands),
            "To publish it anyway, without retraining:",
            f"  {repository.format_repository_command(export_dir, 'serving.versions', publish_flag)}",
        ]
        reason = wrap_text(f"Not published, as {self.objection}. The live version is unchanged.")
        return "\n".join(["", reason, *map(escape_line, lines)])


def format_rejection(rejection: Rejection) -> str:
    """Returns the reason as a clause that completes "Not published, as"."""
    return _REJECTION_TEMPLATES[rejection.reason].format(details=rejection.details)


def format_comparison(promotion: Promotion, new_summary: EvaluationSummary) -> str | None:
    """Returns the comparison with the current version for the terminal, or None if there is nothing to show."""
    table = _build_highlights_table(new_summary, promotion.current_version)
    blocks = [str(table or ""), format_bullet_list(_collect_diagnostics(promotion, new_summary))]
    return "\n\n".join(filter(None, blocks)) or None


def build_comparison_sections(promotion: Promotion, new_summary: EvaluationSummary) -> list[Section]:
    """Returns the report's section on the publishing decision, or no section if there is nothing to show."""
    sentences = []
    if promotion.rejection:
        sentences.append(f"This model was not published, as {format_rejection(promotion.rejection)}.")
    sentences += [str(diagnostic) for diagnostic in _collect_diagnostics(promotion, new_summary)]
    table = _build_highlights_table(new_summary, promotion.current_version)
    if not sentences and not table:
        return []
    return [Section("Comparison with the live model", " ".join(sentences), table=table)]


def _build_highlights_table(new_summary: EvaluationSummary, current_version: CurrentVersion | None) -> Table | None:
    """Returns both models' metrics, or None if they were not compared."""
    if current_version is None:
        return None
    header = f"Live ({current_version.path.parent.name}/{current_version.path.name}), on the same data"
    current_highlights = current_version.summary.highlights
    rows = [
        (label, new_summary.highlights.get(label, ""), current_highlights.get(label, ""))
        for label in new_summary.highlights | current_highlights
    ]
    return Table(("", "New", header), rows)


def _collect_diagnostics(promotion: Promotion, new_summary: EvaluationSummary) -> list[Diagnostic]:
    diagnostics = [
        Diagnostic(f"Skipped: {error}.", "Servers cannot load a corrupt version.") for error in promotion.load_errors
    ]
    if promotion.current_version:
        for diagnostic in promotion.current_version.summary.diagnostics:
            if diagnostic not in new_summary.diagnostics:
                diagnostics.append(Diagnostic(f"The live model: {diagnostic.what}", diagnostic.advice))
    return diagnostics

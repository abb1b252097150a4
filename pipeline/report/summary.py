"""The formatted summaries that tasks give of a dataset or a model, and the result that commands and the API return."""

import html
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from pipeline.data.diagnostics import Diagnostic, InvalidImages
from pipeline.evaluation.metrics import Status
from pipeline.report.charts import diagnose_history, draw_history_charts
from pipeline.report.page import Page, Section, Table
from serving.card import ModelCard, read_card

# These sentences precede the verdict when the evaluated split is not the test split.
_SPLIT_CAVEATS = {
    "train": "No score: with no test split, these may be its training images.",
    "valid": "Not a test: this is the validation set, on which the model may have been selected.",
}


@dataclass(frozen=True)
class DatasetSummary:
    """A task's description of a dataset."""

    metrics: dict[str, Any]  # for --json
    highlights: dict[str, str]  # the main metrics, formatted, by label
    diagnostics: Sequence[Diagnostic]
    invalid_images: InvalidImages
    build_sections: Callable[[], Iterable[Section]]  # called only if a report is written
    validation_error: str | None = None  # why training would reject this data

    def build_page(self, title: str) -> Page:
        """Returns a page without sections, whose verdict says whether the data can be trained on."""
        if not self.invalid_images.is_within_limit:
            verdict = "Too many images are unusable to train on this."
            status = Status.BAD
        elif self.validation_error:
            verdict = f"You cannot train on this: {self.validation_error}."
            status = Status.BAD
        elif self.diagnostics:
            verdict = "You can train on this; see the findings."
            status = Status.DOUBTFUL
        else:
            verdict = "This is ready to train on."
            status = Status.GOOD
        return Page(title, verdict, status, self.highlights, self.diagnostics or ())


@dataclass(frozen=True)
class EvaluationSummary:
    """A task's formatted evaluation of one model."""

    model_path: Path
    metrics: dict[str, Any]  # for the card and for --json
    highlights: dict[str, str]  # the main metrics, formatted, by label
    verdict: str
    status: Status
    diagnostics: Sequence[Diagnostic]
    invalid_images: InvalidImages  # excluded from the metrics
    build_sections: Callable[[], Iterable[Section]]  # called only if a report is written

    def to_json(self) -> dict[str, Any]:
        """Returns the object that --json prints."""
        return {
            "model": str(self.model_path),
            "verdict": self.verdict,
            **self.metrics,
            "findings": [str(diagnostic) for diagnostic in self.diagnostics],
            "unusable_images": self.invalid_images.causes,
        }

    def annotate_split(self, split: str, reader_diagnostics: Sequence[Diagnostic]) -> Self:
        """Returns a copy that records the evaluated `split` and includes `reader_diagnostics`.

        Only the "test" split supports a verdict. For "train" and "valid", the verdict gets a caveat, and any status
        except BAD becomes UNKNOWN.
        """
        summary = replace(
            self, metrics=self.metrics | {"split": split}, diagnostics=[*self.diagnostics, *reader_diagnostics]
        )
        if split == "test":
            return summary
        verdict = f"{_SPLIT_CAVEATS[split]} {self.verdict} If they are unseen, name their directory `test`."
        return replace(summary, verdict=verdict, status=Status.BAD if self.status == Status.BAD else Status.UNKNOWN)

    def build_summary_page(
        self, leading_diagnostics: Iterable[Diagnostic] = (), extra_diagnostics: Iterable[Diagnostic] = ()
    ) -> Page:
        """Returns a page without sections. It draws nothing, so it cannot fail as the full report can.

        Args:
            leading_diagnostics: Listed before this summary's diagnostics.
            extra_diagnostics: Listed after them.
        """
        diagnostics = [*leading_diagnostics, *self.diagnostics, *extra_diagnostics]
        return Page(str(self.model_path), self.verdict, self.status, self.highlights, diagnostics)

    def build_page(
        self,
        title: str,
        leading_sections: Sequence[Section] = (),
        trailing_sections: Sequence[Section] = (),
        extra_diagnostics: Sequence[Diagnostic] = (),
    ) -> Page:
        """Returns the full report, with the training history and the layers from the model's card.

        Args:
            title: The page's title.
            leading_sections: Shown before the task's sections.
            trailing_sections: Shown between the training history and the layers.
            extra_diagnostics: Listed after this summary's diagnostics.
        """
        sections = [*leading_sections, *self.build_sections()]
        diagnostics = [*self.diagnostics, *extra_diagnostics]
        if self.model_path.is_dir():
            card = read_card(self.model_path)
            sections += [_build_training_section(card), *trailing_sections, _build_network_section(card)]
            diagnostics = [*diagnose_history(card.history), *diagnostics]
        else:  # A single-file model has no card.
            sections += trailing_sections
        return Page(title, self.verdict, self.status, self.highlights, diagnostics, sections)


@dataclass(frozen=True, repr=False)
class Result:
    """The result of describing, training or evaluating. It prints as a summary, and a notebook shows its report."""

    summary: Page  # the report without its sections
    facts: dict[str, Any]  # what --json prints
    report: Path | None  # the full report, if it was written

    @property
    def verdict(self) -> str:
        return self.summary.verdict

    @property
    def tone(self) -> Status:
        """The verdict's status, which equals "good", "doubtful", "unknown" or "bad"."""
        return self.summary.status

    @property
    def findings(self) -> Sequence[Diagnostic]:
        """The diagnostics, each with `what` and `advice`."""
        return self.summary.diagnostics

    def __repr__(self) -> str:
        return str(self.summary)

    def _repr_html_(self) -> str:
        """Returns the report for a notebook, in an iframe that isolates its CSS."""
        page = self.report.read_text("utf-8") if self.report and self.report.exists() else self.summary.render_html()
        return f'<iframe sandbox srcdoc="{html.escape(page)}" style="width: 100%; height: 40em; border: 0"></iframe>'


def build_comparison_table(pages: Sequence[Page]) -> Table:
    """Returns a table with a column for each page and a row for each highlight."""
    labels = dict.fromkeys(label for page in pages for label in page.highlights)
    rows = [(label, *(page.highlights.get(label, "") for page in pages)) for label in labels]
    return Table(("", *(page.title for page in pages)), rows)


def _build_training_section(card: ModelCard) -> Section:
    return Section("Training", f"On {', '.join(card.data)}.", draw_history_charts(card.history))


def _build_network_section(card: ModelCard) -> Section:
    rows = [(class_name, shape, f"{parameter_count:,}") for class_name, shape, parameter_count in card.layers]
    table = Table(("Layer", "Output", "Parameters"), rows)
    return Section("The network", f"{card.parameter_count:,} parameters.", table=table)

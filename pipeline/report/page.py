"""The parts of a report, and their rendering for the terminal and as one HTML file. The template escapes all text."""

import base64
import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jinja2
import numpy as np
from numpy.typing import NDArray

from pipeline.data.diagnostics import Diagnostic
from pipeline.evaluation.metrics import Status
from roadcraft.cli import TERMINAL_WIDTH, escape_line, format_bullet_list, wrap_text
from roadcraft.filesystem import redact_home_directory, write_file
from roadcraft.images import BgrImage, encode_jpeg

_COLUMN_SEPARATOR = "  "
_MIN_COLUMN_WIDTH = 12

# The CSS class in page.html of a grid of figures.
Layout = Literal["frames", "signs", "cards", "threes"]

# A flag, a path or a file name, which a browser would otherwise wrap at a hyphen.
_UNBREAKABLE_PATTERN = re.compile(r"((?<!\S)(?:--\w\S*|\S*[/\\]\S*[A-Za-z]{2}\S*|\S+\.[a-z]{3,6}\b\S*))")


class Bar(NamedTuple):
    """A table cell or a caption line, drawn over a bar that fills `fraction` of its width."""

    text: str
    fraction: float


class Figure(NamedTuple):
    """An embedded image or chart with its caption."""

    data_url: str
    caption: str
    bars: Sequence[Bar] = ()
    png: bytes | None = None  # a chart's copy, which is written beside the report


class Table(NamedTuple):
    """A table for the report. `str` formats it for the terminal."""

    headers: Sequence[str]
    rows: Sequence[Sequence[str | Bar]]

    def __str__(self) -> str:
        rows = [[escape_line(cell) for cell in row] for row in (self.headers, *self.rows)]
        label_width, *value_widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        max_width = (TERMINAL_WIDTH - label_width) // max(len(value_widths), 1) - len(_COLUMN_SEPARATOR)
        widths = [label_width, *(min(width, max(max_width, _MIN_COLUMN_WIDTH)) for width in value_widths)]
        return "\n".join(
            _COLUMN_SEPARATOR.join(map(str.ljust, line, widths)).rstrip()
            for row in rows
            for line in zip_longest(*map(_wrap_cell, row, widths), fillvalue="")
        )


@dataclass(frozen=True)
class Section:
    """A titled part of the report. Its contents are shown in the order of the fields."""

    title: str
    text: str = ""
    charts: Sequence[Figure] = ()
    figures: Sequence[Figure] = ()
    layout: Layout = "frames"  # of `figures`
    table: Table | None = None


@dataclass(frozen=True)
class Page:
    """A report. `str` formats its verdict, highlights and diagnostics for the terminal."""

    title: str
    verdict: str
    status: Status
    highlights: dict[str, str]  # the main metrics, formatted, by label
    diagnostics: Sequence[Diagnostic] = ()
    sections: Sequence[Section] = ()

    def render_html(self) -> str:
        """Returns the page as an HTML document, with the user's home directory redacted."""
        environment = jinja2.Environment(
            loader=jinja2.FileSystemLoader(Path(__file__).parent),
            autoescape=True,
            trim_blocks=True,
            lstrip_blocks=True,
            finalize=_redact_template_value,
        )
        environment.filters["split_unbreakable"] = _split_unbreakable
        return environment.get_template("page.html").render(vars(self))

    def write(self, directory: Path) -> Path:
        """Writes report.html to `directory` and each chart to charts/ as a PNG, and returns the report's path."""
        report_path = directory / "report.html"
        write_file(report_path, self.render_html())
        charts = [(section.title, chart.png) for section in self.sections for chart in section.charts if chart.png]
        for index, (title, png) in enumerate(charts, start=1):
            slug = "-".join(re.findall("[a-z0-9]+", title.lower()))
            write_file(directory / "charts" / f"{index:02}-{slug}.png", png)
        return report_path

    def __str__(self) -> str:
        labels = [escape_line(label) for label in self.highlights]
        label_width = max(map(len, labels), default=0)
        metric_lines = [
            wrap_text(value, f"  {label:<{label_width}}  ", " " * (label_width + 4))
            for label, value in zip(labels, self.highlights.values(), strict=True)
        ]
        # A diagnostic that repeats the verdict contributes only its advice.
        findings = [item.advice if item.what == self.verdict else item for item in self.diagnostics]
        blocks = [wrap_text(self.verdict), "\n".join(metric_lines), format_bullet_list(findings)]
        return "\n\n".join(filter(None, blocks))


def _wrap_cell(text: str, width: int) -> list[str]:
    """Returns the lines of a table cell. If it exceeds `width`, its note in parentheses starts a new line."""
    if len(text) <= width:
        return [text]
    return [line for part in re.split(r" (?=\()", text, maxsplit=1) for line in textwrap.wrap(part, width)]


def encode_data_url(content: bytes, subtype: str) -> str:
    """Returns a base64 data URL for `content`, whose media type is image/`subtype`."""
    return f"data:image/{subtype};base64,{base64.b64encode(content).decode()}"


def make_figure(image: BgrImage | bytes, caption: str, bars: Sequence[Bar] = ()) -> Figure:
    """Returns a figure that embeds `image`, which is BGR pixels or the bytes of a JPEG or PNG."""
    content = image if isinstance(image, bytes) else encode_jpeg(image)
    subtype = "png" if content.startswith(b"\x89PNG") else "jpeg"
    return Figure(encode_data_url(content, subtype), caption, bars)


def select_evenly(items: NDArray[Any], count: int) -> NDArray[Any]:
    """Returns up to `count` evenly spaced elements of `items`, in order."""
    if len(items) == 0:
        return items
    positions = (np.arange(count) + 0.5) / count * len(items)
    return items[np.unique(positions.astype(int))]


def _redact_template_value(value: Any) -> Any:
    # A macro's output is markup whose parts have already passed through this function.
    if hasattr(value, "__html__") or str(value).startswith("data:image/"):
        return value
    return redact_home_directory(value)


def _split_unbreakable(text: str) -> list[str]:
    """Splits `text` so that the parts at odd indices are flags, paths or file names."""
    return _UNBREAKABLE_PATTERN.split(redact_home_directory(text))

"""Charts in one style, sized to stay legible on a phone, and the charts and diagnostics of a training history.

Text from users' data never goes into a chart.
"""

import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from pipeline.data.diagnostics import Diagnostic
from pipeline.report.page import Figure, encode_data_url

# matplotlib.axes.Axes. matplotlib is imported only to draw a chart, because that takes longer than most commands.
Axes = Any
History = Sequence[Mapping[str, float]]

BLUE = "#2563b0"
ORANGE = "#e08a1e"
GRAY = "#a5afbb"
RED = "#c23232"

_WIDTH_INCHES = 5
_BOTTOM_MARGIN_INCHES = 0.48
_VERTICAL_MARGINS_INCHES = 0.8
_PNG_DPI = 160
_STYLE: Any = {
    "svg.fonttype": "none",
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GRAY,
    "legend.frameon": False,
}
_VALIDATION_PREFIX = "validation_"
# Overfitting requires a final validation loss above these multiples of the best one and of the training loss.
_OVERFIT_RATIO_TO_BEST = 1.3
_OVERFIT_RATIO_TO_TRAINING = 2


def draw_chart(caption: str, x_label: str, y_label: str, draw: Callable[[Axes], object], height: float = 2.9) -> Figure:
    """Returns a chart as an SVG figure with a PNG copy.

    Args:
        caption: The text below the chart.
        x_label: The label of the x axis.
        y_label: The label of the y axis.
        draw: Plots the data on the axes. Labeled artists get a legend.
        height: The chart's height in inches.
    """
    import matplotlib
    import matplotlib.figure

    svg = io.BytesIO()
    png = io.BytesIO()
    with matplotlib.rc_context(_STYLE):
        figure = matplotlib.figure.Figure((_WIDTH_INCHES, height))
        # The margins are fixed, because automatic layout draws everything twice.
        bounds = (0.15, _BOTTOM_MARGIN_INCHES / height, 0.82, 1 - _VERTICAL_MARGINS_INCHES / height)
        axes = figure.add_axes(bounds, xlabel=x_label, ylabel=y_label)
        draw(axes)
        legend_handles, _ = axes.get_legend_handles_labels()
        if legend_handles:
            axes.legend(loc="lower left", bbox_to_anchor=(0, 0.98), ncols=3, columnspacing=1, handlelength=1.2)
        figure.savefig(svg, format="svg")
        # Every word processor accepts PNG, but not all accept SVG.
        figure.savefig(png, format="png", dpi=_PNG_DPI, pil_kwargs={"compress_level": 1})
    return Figure(encode_data_url(svg.getvalue(), "svg+xml"), caption, png=png.getvalue())


def diagnose_history(history: History) -> Iterator[Diagnostic]:
    """Yields a diagnostic if `history`, the metrics of each epoch, shows overfitting."""
    best = min(history, key=lambda metrics: metrics["validation_loss"])
    last = history[-1]
    loss_limit = max(_OVERFIT_RATIO_TO_BEST * best["validation_loss"], _OVERFIT_RATIO_TO_TRAINING * last["loss"])
    if last["validation_loss"] > loss_limit and last["loss"] < best["loss"]:
        yield Diagnostic(
            f"Overfitted: the validation loss rose after epoch {history.index(best) + 1} while the training loss fell.",
            "Add data or augmentation, or use --export_from=best.",
        )


def draw_history_charts(history: History) -> list[Figure]:
    """Returns a chart of the losses by epoch, and a chart for each other metric named "validation_NAME".

    Any remaining metric is a baseline in the loss chart.
    """
    loss_curves = {"loss": ("training", BLUE), "validation_loss": ("validation", ORANGE)}
    metric_charts = []
    for key in history[0]:
        if key in loss_curves:
            continue
        name = key.removeprefix(_VALIDATION_PREFIX).replace("_", " ")
        if key.startswith(_VALIDATION_PREFIX):
            metric_charts.append(_draw_curves(history, name.capitalize(), name, {key: ("validation", ORANGE)}))
        else:
            loss_curves[key] = (name, GRAY)
    loss_caption = "Loss. Training examples are augmented; validation examples are not."
    return [_draw_curves(history, loss_caption, "loss", loss_curves), *metric_charts]


def _draw_curves(history: History, caption: str, y_label: str, curves: Mapping[str, tuple[str, str]]) -> Figure:
    """Plots metrics by epoch. `curves` maps a metric's key to its legend label and color."""

    def plot_curves(axes: Axes) -> None:
        axes.locator_params(axis="x", integer=True, min_n_ticks=1)
        epochs = range(1, len(history) + 1)
        for key, (label, color) in curves.items():
            axes.plot(epochs, [metrics[key] for metrics in history], ".-", color=color, label=label)

    return draw_chart(caption, "epoch", y_label, plot_curves)

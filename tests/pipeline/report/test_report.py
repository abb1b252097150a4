"""The HTML report: its text, its charts and its augmentation preview."""

import base64
import io
import re

import numpy as np
import pytest
from PIL import Image

from pipeline.data.diagnostics import Diagnostic
from pipeline.evaluation.metrics import Status
from pipeline.report.charts import diagnose_history, draw_history_charts
from pipeline.report.page import Page, Table
from pipeline.training.preview import build_augmentation_section
from roadcraft.cli import TERMINAL_WIDTH
from tests.pipeline.training.support import build_task
from tests.support import make_recipe, write_signs


def decode_data_url(figure):
    return base64.b64decode(figure.data_url.split(",")[1])


def diagnose_validation_losses(*losses):
    history = [{"loss": 0.1 / 4**epoch, "validation_loss": loss} for epoch, loss in enumerate(losses)]
    return list(diagnose_history(history))


def test_rising_validation_loss_is_diagnosed_as_overfitting():
    [diagnostic] = diagnose_validation_losses(0.1, 0.05, 0.09)
    assert "after epoch 2" in diagnostic.what


def test_falling_validation_loss_has_no_diagnostic():
    assert diagnose_validation_losses(0.1, 0.05, 0.04) == []


@pytest.mark.slow
def test_history_charts_plot_baselines_with_the_loss_and_validation_metrics_separately():
    history = [{"loss": 1, "validation_loss": 2, "constant_predictor": 3, "validation_recall": 0.5}]
    loss_chart, recall_chart = draw_history_charts(history)
    assert b"constant predictor" in decode_data_url(loss_chart)
    assert recall_chart.caption == "Recall"


@pytest.mark.slow
def test_augmentation_preview_uses_the_image_with_the_highest_contrast(tmp_path):
    write_signs(tmp_path, ["dark", "lit", "unlit"], 10)
    for path in tmp_path.glob("[du]*/*.png"):
        Image.eval(Image.open(path), lambda value: value // 20).save(path)
    task = build_task(make_recipe("signs", data=(str(tmp_path),), validation_share=0.2))
    original = build_augmentation_section(task).figures[0]
    assert original.caption == "Original: lit"
    assert np.mean(Image.open(io.BytesIO(decode_data_url(original)))) > 50


def test_flags_and_paths_are_unbreakable_and_escaped():
    diagnostic = Diagnostic("In my-laps/<b>log.csv, 3/4 is cut-off.", "Give --side_correction=0.1 or less.")
    page_html = Page("", "", Status.GOOD, {}, [diagnostic]).render_html()
    unbreakable_parts = re.findall('<span class="unbreakable">(.*?)</span>', page_html)
    assert unbreakable_parts == ["my-laps/&lt;b&gt;log.csv,", "--side_correction=0.1"]


def test_line_break_in_a_name_adds_no_terminal_line():
    name = "a\nIt should drive"
    page = Page(name, name, Status.GOOD, {name: name}, [Diagnostic(name, name)])
    assert len([line for line in str(page).splitlines() if line]) == 3
    assert len(str(Table([name], [[name]])).splitlines()) == 2


def test_terminal_text_wraps_without_losing_words_or_splitting_a_command():
    text = " ".join(f"word{index}" for index in range(30))
    command = "`python -m pipeline.train --init_from=exports/steering --data=my-laps,NEW_LAPS`"
    page = Page("", text, Status.GOOD, {"Metric": text}, [Diagnostic(f"{text}.", f"Then run {command}")])
    assert max(map(len, str(page).splitlines())) <= TERMINAL_WIDTH
    assert " ".join(str(page).split()).count(text) == 3
    assert command in str(page)


def test_diagnostic_does_not_repeat_the_verdict():
    page = Page("", "It may leave the road.", Status.DOUBTFUL, {}, [Diagnostic("It may leave the road.", "Add laps.")])
    for text in (str(page), page.render_html()):
        assert text.count("It may leave the road.") == 1
        assert "Add laps." in text


def test_wide_table_wraps_its_cells():
    cell = "0 in 0.6 km (at 30 mph; always straight: 11; 45 m of incidents excluded)"
    lines = str(Table(("", "a" * 60, "b", "c"), [("Road departures", cell, cell, cell)])).splitlines()
    assert max(map(len, lines)) <= TERMINAL_WIDTH
    assert ["Road", "departures", *["0", "in", "0.6", "km"] * 3] in [line.split() for line in lines]
    assert "".join(lines).count("excluded") == 3

"""The files that a run writes: on a full disk, and without the home directory."""

import json
from contextlib import contextmanager
from pathlib import Path

import msgspec
import numpy as np
import pytest

from pipeline.evaluation.metrics import Status
from pipeline.report.page import Bar, Page, Section, Table, make_figure
from pipeline.tasks.steering.calibration.rig import Rig
from pipeline.tasks.steering.video import AnnotatedFrame, write_annotated_video
from pipeline.training.checkpoints import Checkpoint
from roadcraft.errors import UserError
from serving.card import read_card, write_card
from tests.support import EXPORTS, write_constant_model

NOISE_FRAMES = np.random.default_rng(0).integers(0, 255, (40, 160, 320, 3), np.uint8)
CARD = read_card(EXPORTS / "steering/1")
WRITERS = {
    "short.mp4": lambda path: write_annotated_video(path, map(AnnotatedFrame, NOISE_FRAMES[:1]), Rig(), 10),
    "long.mp4": lambda path: write_annotated_video(path, map(AnnotatedFrame, NOISE_FRAMES), Rig(), 10),
    "report.html": lambda path: Page("", "", Status.GOOD, {}).write(path.parent),
    "card.json": lambda path: write_card(path.parent, CARD),
    "latest.npz": lambda path: Checkpoint({"weights": NOISE_FRAMES[0]}, []).save(path),
    "export": lambda path: write_constant_model(path, 0.5),
}


@contextmanager
def simulate_full_disk():
    resource = pytest.importorskip("resource", reason="Windows has no file size limit")
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, hard_limit))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))


@pytest.fixture
def path_under_home(tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path / "O'Neil & Zoë"))
    return f"{Path.home()}/laps"


@pytest.mark.slow
@pytest.mark.parametrize("filename", WRITERS)
def test_full_disk_raises_and_keeps_the_previous_file(filename, tmp_path):
    path = tmp_path / filename
    path.write_text("previous")
    with pytest.raises(UserError, match=f"cannot write .*{filename}"), simulate_full_disk():
        WRITERS[filename](path)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "previous"


def test_card_redacts_the_home_directory(path_under_home, tmp_path):
    path = path_under_home
    card = msgspec.structs.replace(CARD, data=(path,), flags=(f"--data={path}",), metrics={path: [{"at": path}]})
    write_card(tmp_path, card)
    stored = json.loads((tmp_path / "card.json").read_bytes())
    assert stored["data"] == ["~/laps"]
    assert stored["flags"] == ["--data=~/laps"]
    assert stored["scores"] == {"~/laps": [{"at": "~/laps"}]}


def test_report_redacts_the_home_directory(path_under_home, tmp_path):
    path = path_under_home
    figure = make_figure(NOISE_FRAMES[0], path, [Bar(path, 1)])
    section = Section(path, path, figures=[figure], table=Table([path], [[path, Bar(path, 1)]]))
    report_html = Page(path, path, Status.GOOD, {path: path}, [], [section]).write(tmp_path).read_text("utf-8")
    assert "Neil" not in report_html
    assert "~/laps" in report_html
    assert figure.data_url in report_html

"""The Python API, and the example notebook that uses it."""

import html
import io
import json
import logging
import shutil
import sys
import types

import numpy as np
import pytest
from PIL import Image

from model.litert import LiteModel
from pipeline import api, export
from tests.support import EXPORTS, ROOT, draw_no_entry_sign, encode_image, render_frame

SHORT_RUN_FLAGS = {"epochs": 1, "samples_per_epoch": 64, "batch_size": 16, "force_publish": True, "measure_rig": False}


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    """The example notebook's variables after it has run on a short recording, with short training runs."""
    cells = json.loads((ROOT / "examples/own_network.ipynb").read_bytes())["cells"]
    setup_cell, *other_cells = ("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    module = types.ModuleType("notebook")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("notebook"))
        patch.setitem(sys.modules, "notebook", module)
        exec(setup_cell, vars(module))
        module.DATA = ROOT / "tests/releases/0.1.0/drive"
        module.FLAGS |= SHORT_RUN_FLAGS
        for cell in other_cells:
            exec(cell, vars(module))
        yield module


@pytest.mark.slow
def test_notebook_trains_fine_tunes_and_evaluates_its_network(notebook):
    assert notebook.first.published
    assert notebook.first.version.name == "1"
    assert notebook.second.version.name == "2"
    assert "--network=from_export" in notebook.model.card.flags
    assert notebook.result.facts["model"] == str(notebook.second.version)


@pytest.mark.slow
def test_notebook_displays_the_full_report(notebook):
    report_html = html.unescape(notebook.second._repr_html_())
    assert "SeparableConv2D" in report_html
    assert "Saliency" in report_html


@pytest.mark.slow
def test_custom_network_converts_to_donkeycar_with_steering_then_throttle(notebook, tmp_path):
    path = tmp_path / "pilot.tflite"
    export.main(export.ExportConfig(str(notebook.second.version), "donkeycar", str(path), force=True))
    frame = render_frame()
    outputs = LiteModel(path.read_bytes())(np.asarray(Image.open(io.BytesIO(frame)))[None] / 255)
    expected = notebook.model.predict(frame)
    assert outputs["n_outputs0"].item() == pytest.approx(expected["steering"], abs=0.02)
    assert outputs["n_outputs1"].item() == pytest.approx(expected["throttle"], abs=0.02)


@pytest.mark.slow
def test_run_writes_its_charts_as_png_files(tiny_run):
    [chart_path] = tiny_run.run_folder.glob("charts/*-training.png")
    assert Image.open(chart_path).width == 800


def test_train_raises_user_error_for_an_unknown_flag(shapes):
    with pytest.raises(api.UserError, match="epoch"):
        api.train(shapes, epoch=3)


def test_train_prints_log_records_when_logging_is_not_configured(monkeypatch, capsys):
    def log_progress(recipe):
        logging.getLogger("pipeline.training.run").info("Epoch 1/1")
        return object()

    monkeypatch.setattr(logging.getLogger("pipeline"), "handlers", [])
    monkeypatch.setattr(api.jobs, "train", log_progress)
    api.train()
    assert capsys.readouterr().out == "Epoch 1/1\n"


def test_load_raises_user_error_without_an_export(tmp_path):
    with pytest.raises(api.UserError, match="no exported model"):
        api.load(tmp_path)


def test_describe_accepts_a_comma_in_a_path_and_displays_without_a_report(shapes, tmp_path):
    result = api.describe(shutil.copytree(shapes, tmp_path / "mine, new"), report=False)
    assert result.report is None
    assert result.facts["images"] == 42
    assert html.escape(result.verdict) in result._repr_html_()


@pytest.fixture(scope="module")
def local_sign_model():
    return api.load(EXPORTS / "signs")


@pytest.mark.slow
def test_loaded_model_accepts_every_image_representation(local_sign_model, tmp_path):
    image = draw_no_entry_sign()
    path = tmp_path / "sign.png"
    image.save(path)
    pixels = np.asarray(image)
    outputs = local_sign_model.predict([path, str(path), encode_image(image), image, pixels, pixels / 255])
    assert {output["label"] for output in outputs} == {"No entry"}
    assert len({output["confidence"] for output in outputs}) == 1
    assert len(local_sign_model.predict(np.stack([pixels, pixels]))) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "image", [b"text", np.zeros((3, 9, 9)), np.full((9, 9, 3), -1.0), None], ids=["text", "shape", "range", "none"]
)
def test_loaded_model_rejects_an_invalid_image(local_sign_model, image):
    with pytest.raises(api.PictureError):
        local_sign_model.predict(image)


@pytest.mark.slow
def test_loaded_steering_model_rejects_another_frame_shape():
    with pytest.raises(api.PictureError, match=r"^A frame must have the shape of 320x160"):
        api.load(EXPORTS / "steering").predict(draw_no_entry_sign())

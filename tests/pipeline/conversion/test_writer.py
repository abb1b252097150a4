import io
import json
import re
import shutil
import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from tensorflow.lite.tools import flatbuffer_utils

from model import litert
from model.preprocessing import Crop, Preprocessing
from model.standalone import build_standalone_model
from pipeline import export
from pipeline.conversion.formats import ConversionRequest, FileOutputs
from pipeline.conversion.network_files import build_network_conversion
from pipeline.conversion.writer import write_model_file
from pipeline.tasks.steering.calibration.rig import Rig
from pipeline.tasks.steering.external import ExternalModel
from pipeline.training.model_factory import restore_model
from roadcraft.errors import UserError
from serving import repository
from serving.card import read_card, write_card
from tests.support import EXPORTS, ROOT, copy_steering_export, draw_no_entry_sign, encode_image, render_frame

RELEASE_0_1_0_EXPORTS = ROOT / "tests/releases/0.1.0/exports"
FRAMES = [render_frame(-1), render_frame(1)]
PILLOW_PIXELS = np.array([Image.open(io.BytesIO(frame)) for frame in FRAMES], np.float32)


def convert_export(model, path, file_format="auto", **flags):
    export.main(export.ExportConfig(str(model), file_format, str(path), **flags))
    return path


def load_interpreter(path):
    assert not litert.list_custom_operations(path.read_bytes())
    return tf.lite.Interpreter(model_content=path.read_bytes())


def upsample_to_frame_size(decoded, preprocessing):
    """Returns the full-size frames that a converted model downscales to exactly the pixels of `decoded`."""
    height, width = preprocessing.image_size
    factor = preprocessing.downscale_factor
    return np.repeat(np.repeat(decoded, factor, axis=1), factor, axis=2)[:, :height, :width].astype(np.float32)


@pytest.mark.slow
def test_keras_file_has_only_builtin_layers_and_classifies_any_size(sign_model, tmp_path):
    for filename in ("signs.keras", "signs.labels.txt"):
        (tmp_path / filename).write_text(f"previous {filename}")
    path = convert_export(sign_model.path, tmp_path / "signs.keras")
    assert (tmp_path / "signs.backup.keras").read_text() == "previous signs.keras"
    assert (tmp_path / "signs.labels.backup.txt").read_text() == "previous signs.labels.txt"
    layers = json.loads(zipfile.ZipFile(path).read("config.json"))["config"]["layers"]
    assert {layer["module"].partition(".")[0] for layer in layers} == {"keras"}
    sign = draw_no_entry_sign(77)
    probabilities = keras.models.load_model(path)(np.array([sign], np.float32))["probabilities"].numpy()
    assert probabilities == pytest.approx(sign_model.predict([encode_image(sign)], "probabilities"), abs=0.01)
    assert (tmp_path / "signs.labels.txt").read_text("utf-8").splitlines()[probabilities.argmax()] == "No entry"


@pytest.mark.slow
def test_tflite_file_matches_the_export_on_a_batch_of_frames(steering_model, tmp_path):
    interpreter = load_interpreter(convert_export(steering_model.path, tmp_path / "steering.tflite"))
    assert interpreter.get_output_details()[0]["name"] == "steering"
    run_file = interpreter.get_signature_runner()
    expected = steering_model.predict(FRAMES, "steering")
    preprocessing = restore_model(steering_model.path).preprocessing
    export_pixels = upsample_to_frame_size(preprocessing.decode_request(tf.constant(FRAMES)).numpy(), preprocessing)
    assert run_file(pixels=export_pixels)["steering"] == pytest.approx(expected, abs=1e-4)
    # The export decodes a JPEG at half size in the DCT domain. Pillow's full-size pixels average to other values.
    assert run_file(pixels=PILLOW_PIXELS)["steering"] == pytest.approx(expected, abs=0.04)


@pytest.mark.slow
def test_donkeycar_file_without_throttle_outputs_zero_and_warns(tmp_path, capsys):
    path = convert_export(RELEASE_0_1_0_EXPORTS / "steering", tmp_path / "pilot.tflite", "donkeycar", force=True)
    interpreter = load_interpreter(path)
    assert interpreter.get_signature_list() == {
        "serving_default": {"inputs": ["img_in"], "outputs": ["n_outputs0", "n_outputs1"]}
    }
    assert [output["name"] for output in interpreter.get_output_details()] == ["n_outputs0", "n_outputs1"]
    outputs = interpreter.get_signature_runner()(img_in=PILLOW_PIXELS[:1] / 255)
    assert outputs["n_outputs0"].shape == (1, 1)
    assert outputs["n_outputs1"].tolist() == [[0]]
    output = capsys.readouterr().out
    assert "throttle is always 0" in output
    assert "POST_TRANSFORMATIONS = []" in output
    for shape in [(240, 320, 3), (160, 640, 3), (320, 160, 3), (160, 320, 1), (160, 320, 4), (160, 320)]:
        with pytest.raises(RuntimeError, match="PACK"):
            load_interpreter(path).get_signature_runner()(img_in=np.zeros((1, *shape), np.float32))


@pytest.mark.slow
def test_donkeycar_file_negates_steering_for_a_negative_full_scale_and_is_read_back(tmp_path):
    def predict_steering(model):
        path = convert_export(model, tmp_path / f"{model.name}.tflite", "donkeycar", force=True)
        return load_interpreter(path).get_signature_runner()(img_in=PILLOW_PIXELS[:1] / 255)["n_outputs0"].item()

    # Card format 1 has no full_scale.
    original_model = ROOT / "tests/releases/0.2.0/exports/steering"
    inverted_model = shutil.copytree(original_model, tmp_path / "inverted")
    [card_path] = inverted_model.rglob("card.json")
    card_path.write_text(json.dumps(json.loads(card_path.read_text()) | {"full_scale": -1}))
    steering = predict_steering(original_model)
    assert steering != 0
    assert predict_steering(inverted_model) == -steering

    # Release 0.2.0 did not state the sign, so its file follows the recording's --full_scale.
    unmarked_file = flatbuffer_utils.read_model(str(tmp_path / "inverted.tflite"))
    unmarked_file.description = "roadcraft"
    (tmp_path / "unmarked.tflite").write_bytes(flatbuffer_utils.convert_object_to_bytearray(unmarked_file))
    for name, full_scale in [("steering", 1), ("steering", -1), ("inverted", 1), ("inverted", -1), ("unmarked", -1)]:
        model = ExternalModel(tmp_path / f"{name}.tflite", Rig(), None, (), full_scale)
        assert model.predict(FRAMES[:1])["steering"] == pytest.approx([steering], rel=0.05), (name, full_scale)


@pytest.mark.slow
def test_sign_model_of_release_0_1_0_converts(tmp_path):
    interpreter = load_interpreter(convert_export(RELEASE_0_1_0_EXPORTS / "signs", tmp_path / "signs.tflite"))
    assert interpreter.get_input_details()[0]["shape"][1] == 16


@pytest.mark.parametrize(
    "preprocessing",
    [
        Preprocessing((9, 20), Crop((61, 83), (21, 55)), "yuv", "dataset", 0.3, 0.2),
        Preprocessing((30, 50), Crop((24, 40), (3, 24)), "grey", "per_image"),
    ],
)
def test_standalone_preprocessing_matches_the_export(preprocessing):
    images = keras.Input(preprocessing.input_shape)
    network = keras.Model(images, {"prediction": keras.layers.Identity()(images)})
    model = build_standalone_model(network, preprocessing, lambda inputs: {"inputs": inputs}, dynamic_size=False)
    decoded_size = preprocessing.decoded_size
    decoded = np.random.default_rng(0).integers(0, 256, (1, *decoded_size, 3), np.uint8)
    expected = preprocessing.normalize(preprocessing.crop_and_resize(tf.constant(decoded)))
    differences = np.abs(model(upsample_to_frame_size(decoded, preprocessing))["inputs"] - expected)
    assert np.median(differences) < 1e-3
    # A resized value that is exactly between two integers may be rounded the other way.
    assert differences.max() < 0.03


@pytest.mark.slow
def test_failed_verification_keeps_the_existing_file(steering_model, tmp_path):
    path = tmp_path / "model.keras"
    path.write_text("existing")
    scaled_outputs = FileOutputs(lambda prediction: {"steering": keras.ops.clip(0.8 * prediction[:, 0], -1, 1)})
    request = ConversionRequest(steering_model.path, steering_model.card, "keras", path)
    with pytest.raises(UserError, match="its steering differs"):
        write_model_file(steering_model.path, build_network_conversion(request, scaled_outputs), path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["existing"]


@pytest.mark.parametrize(
    ("model_name", "filename", "message"),
    [
        ("steering", "pilot.h5", "ends in .tflite"),
        ("signs", "pilot.tflite", "must be keras or tflite; got donkeycar"),
        ("steering", "pilot.tflite", "is a simulator's model"),
    ],
)
def test_invalid_donkeycar_conversion_is_rejected(model_name, filename, message, tmp_path):
    with pytest.raises(UserError, match=message):
        convert_export(EXPORTS / model_name, tmp_path / filename, "donkeycar")


def test_model_of_release_0_2_0_that_will_not_drive_is_not_written_to_a_car(tmp_path):
    model = shutil.copytree(ROOT / "tests/releases/0.2.0/exports/steering/1", tmp_path / "car/1")
    stored_card = json.loads((model / "card.json").read_text())
    (model / "card.json").write_text(json.dumps(stored_card | {"on_board": True, "verdict": "It will not drive: x."}))
    with pytest.raises(UserError, match="it will not drive"):
        convert_export(model, tmp_path / "pilot.tflite", "donkeycar")
    assert not (tmp_path / "pilot.tflite").exists()


def test_default_pilot_is_the_car_model_and_newer_rejected_runs_of_it_are_named(tmp_path, monkeypatch, capsys):
    def write_run(name, created, **card_fields):
        run_export = copy_steering_export(tmp_path / "experiments" / name / "export", created=created, **card_fields)
        (run_export.parent / "trial").mkdir()
        # Each run has its own weights, and so its own checksums.
        with (run_export / "variables/variables.data-00000-of-00001").open("ab") as weights_file:
            weights_file.write(name.encode())
        write_card(run_export, read_card(run_export))
        return run_export.parent

    monkeypatch.chdir(tmp_path)
    write_run("older", "2027-01-01", is_on_board=True)
    write_run("simulator", "2027-01-03")
    write_run("better", "2027-01-03", is_on_board=True, verdict="It should drive.")
    repository.publish_run(tmp_path / "exports", write_run("rolled-back", "2027-01-04", is_on_board=True))
    card_fields = {"created": "2027-01-02", "run_directory": "experiments/first", "data": ("tub",), "verdict": "No."}
    copy_steering_export(tmp_path / "exports/car/2", is_on_board=True, status="bad", **card_fields)
    with pytest.raises(UserError, match="it will not drive"):
        convert_export("", "pilot.tflite", "donkeycar")
    output = capsys.readouterr().out.replace("\\", "/")
    assert "Model: exports/car/2\n  Run: experiments/first, trained 2027-01-02\n  Data: tub\n  Verdict: No." in output
    assert re.findall("held back: (.*)", output) == ["experiments/better"]
    assert "It should drive." in output
    assert "--model=experiments/better/export" in output

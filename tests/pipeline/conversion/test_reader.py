import json
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from model import litert
from pipeline import evaluate, export, video
from pipeline.conversion.formats import resolve_model_path
from pipeline.conversion.reader import read_model_file
from pipeline.tasks.steering.calibration.rig import Rig
from pipeline.tasks.steering.data.reader import read_recordings
from pipeline.tasks.steering.data.recording import CENTER
from pipeline.tasks.steering.external import ExternalModel, InputEvidence, InputSpec
from pipeline.tasks.steering.report import describe_input_assumption
from roadcraft.errors import UserError
from roadcraft.flags import parse_flags
from roadcraft.images import encode_jpeg
from tests.support import ROOT, render_frame

RECORDING_DIRECTORY = ROOT / "tests/releases/0.1.0/drive"


def save_sequential_model(path, *layers, input_shape=(8, 8, 3)):
    keras.Sequential([keras.Input(input_shape), *layers]).save(path)
    return path


def test_keras_1_model_reproduces_its_original_outputs():
    """Keras 1.2.2 wrote the file and computed the expected values. Like most Udacity projects, it has a Lambda."""
    images = (np.arange(2 * 16 * 32 * 3) % 251).reshape(2, 16, 32, 3).astype(np.float32)
    [outputs] = read_model_file(Path(__file__).with_name("keras_1_2_2.h5")).predict(images).values()
    assert outputs[:, 0] == pytest.approx([0.1788026, 0.1566832], abs=1e-5)


@pytest.mark.parametrize("suffix", [".h5", ".keras"])
def test_model_with_custom_code_is_rejected_without_running_it(suffix, tmp_path, capsys):
    layer = keras.layers.Lambda(lambda x: (print("side effect"), x)[1], name="printing")
    path = save_sequential_model(tmp_path / f"model{suffix}", layer)
    capsys.readouterr()
    with pytest.raises(UserError, match="'printing' needs Python code"):
        read_model_file(path)
    assert "side effect" not in capsys.readouterr().out


@pytest.mark.slow
def test_invalid_steering_model_files_are_rejected_with_the_cause(tmp_path):
    keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)]).save_weights(tmp_path / "only.weights.h5")
    (tmp_path / "truncated.tflite").write_bytes(b"TFL3")
    (tmp_path / "pointer.keras").write_text("version https://git-lfs")
    save_sequential_model(tmp_path / "tabular.keras", keras.layers.Dense(1), input_shape=(5,))
    save_sequential_model(tmp_path / "signs.keras", keras.layers.Flatten(), keras.layers.Dense(43))
    expected_messages = {
        "only.weights.h5": "no network",
        "truncated.tflite": "corrupt",
        "pointer.keras": "git lfs pull",
        "tabular.keras": "one image",
        "signs.keras": "no steering model",
    }
    for filename, message in expected_messages.items():
        with pytest.raises(UserError, match=message):
            ExternalModel(tmp_path / filename, Rig(), None, ())


@pytest.mark.slow
def test_categorical_pilot_steers_by_its_most_probable_bin(tmp_path):
    def compute_pilot_outputs(image):
        zero = 0 * tf.reduce_mean(image)
        return {"Identity": tf.one_hot([0], 20) + zero, "Identity_1": tf.one_hot([14], 15) + zero}

    path = tmp_path / "pilot.tflite"
    path.write_bytes(litert.convert_to_tflite(compute_pilot_outputs, tf.TensorSpec((1, 12, 16, 3), name="img_in")))
    assert ExternalModel(path, Rig(), None, ()).predict([render_frame()])["steering"] == [1]


@pytest.mark.slow
def test_input_format_is_inferred_from_the_recording(laps, tmp_path):
    recording = read_recordings([str(laps)])
    path = tmp_path / "model.keras"
    save_sequential_model(path, keras.layers.Conv2D(4, 3, activation="tanh"), keras.layers.Flatten())
    feature_extractor = keras.models.load_model(path)
    head = keras.layers.Dense(1)
    model = keras.Sequential([feature_extractor, head])
    frames = [recording.read_frame(row) for row in range(len(recording))]
    inputs = InputSpec("yuv", (-1, 1), (60, 135)).preprocess(frames, (8, 8))
    model(inputs[:1])
    features = np.column_stack([feature_extractor(inputs), np.ones(len(frames))])
    coefficients = np.linalg.lstsq(features, recording.steering, rcond=1e-3)[0]
    head.set_weights([coefficients[:-1, None], coefficients[-1:]])
    model.save(path)

    external_model = ExternalModel(path, Rig(), recording, ())
    assert "--model_input=yuv,-1..1,60:135" in str(describe_input_assumption(external_model))
    steering = external_model.predict(recording.images[:5, CENTER])["steering"]
    assert steering == pytest.approx(features[:5] @ coefficients, abs=1e-3)
    assert "no recorded steering confirms it" in str(describe_input_assumption(ExternalModel(path, Rig(), None, ())))
    overridden_model = ExternalModel(path, Rig(), recording, ("bgr", "0..255"))
    assert "as BGR from 0 to 255" in str(describe_input_assumption(overridden_model))


@pytest.mark.slow
def test_whole_frame_model_keeps_rgb_and_bgr_is_only_reported(laps, tmp_path):
    """The stock driving script gives such a model RGB. This one steers by its first channel minus its last."""
    recording = read_recordings([str(laps)])
    frame_size = recording.rig.frame_size
    head = keras.layers.Dense(1, use_bias=False)
    model = keras.Sequential([keras.Input((*frame_size, 3)), keras.layers.GlobalAveragePooling2D(), head])
    head.set_weights([np.array([[1], [0], [-1]], np.float32) / 255])
    model.save(tmp_path / "model.keras")
    # Each frame encodes its steering as blue minus red, so only BGR input reproduces the steering.
    recording.steering[:] = np.linspace(-0.4, 0.4, len(recording))
    for row, steering in enumerate(recording.steering):
        recording.images[row, CENTER] = str(tmp_path / f"{row}.jpg")
        frame = np.full((*frame_size, 3), (128 + 255 * steering, 128, 128), np.uint8)
        Path(recording.images[row, CENTER]).write_bytes(encode_jpeg(frame))

    external_model = ExternalModel(tmp_path / "model.keras", Rig(), recording, ())
    assert external_model.inference.spec.color_space == "rgb"
    assert external_model.inference.alternatives[0].color_space == "bgr"
    assert "fits that steering better" in str(describe_input_assumption(external_model))


@pytest.fixture(scope="module")
def recording(laps):
    recording = read_recordings([str(laps)])
    return recording.select(np.arange(len(recording)) % (len(recording) // 40) == 0)


def save_fitted_model(path, recording, spec):
    """Saves a linear model that is fitted to the recorded steering, for the input and in the units of `spec`."""
    inputs = spec.preprocess([recording.read_frame(row) for row in range(len(recording))], (8, 8))
    features = np.column_stack([inputs.reshape(len(inputs), -1), np.ones(len(inputs))])
    coefficients = np.linalg.lstsq(features, recording.steering, rcond=1e-4)[0]
    left, right = spec.steering_range
    kernel = coefficients[:-1, None] * (right - left) / 2
    bias = coefficients[-1:] * (right - left) / 2 + (left + right) / 2
    model = keras.Sequential([keras.Input((8, 8, 3)), keras.layers.Flatten(), keras.layers.Dense(1)])
    model.set_weights([kernel, bias])
    model.save(path)
    return features @ coefficients


@pytest.mark.slow
@pytest.mark.parametrize(
    "spec",
    [
        InputSpec("old-yuv", (0, 1), (60, 135)),
        InputSpec("rgb", (0, 1), (0, 160), steering_range=(45, 135)),
        InputSpec("rgb", (0, 1), (0, 160), steering_range=(-25, 25)),
    ],
    ids=str,
)
def test_old_yuv_and_steering_in_degrees_are_inferred(spec, recording, tmp_path):
    expected_steering = save_fitted_model(tmp_path / "model.h5", recording, spec)
    model = ExternalModel(tmp_path / "model.h5", Rig(), recording, ())
    assert model.inference.spec == spec
    assert model.predict(recording.images[:5, CENTER])["steering"] == pytest.approx(expected_steering[:5], abs=1e-3)


def test_steering_range_is_parsed_from_its_own_syntax():
    spec = InputSpec("yuv", (-1, 1), (60, 135), steering_range=(30, -30))
    assert InputSpec("rgb", (0, 1), (0, 160)).apply_overrides(str(spec).split(","), 160) == spec


def save_brightness_model(path, input_shape, kernel, bias=0):
    layers = [keras.layers.Rescaling(1 / 255), keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input(input_shape), *layers])
    model.set_weights([np.full((3, 1), kernel), np.array([bias])])
    model.save(path)
    return path


@pytest.mark.slow
@pytest.mark.parametrize(
    ("input_shape", "kernel", "bias", "expected_evidence"),
    [
        ((8, 8, 3), 0.01, 0, InputEvidence.NONE),
        ((8, 8, 3), 0, 0, InputEvidence.IRRELEVANT),
        ((160, 320, 3), 0.01, 0, InputEvidence.STOCK_SCRIPT),
        ((160, 320, 3), 0.01, 90, InputEvidence.NONE),
    ],
)
def test_evidence_for_a_model_that_the_recording_does_not_confirm(
    input_shape, kernel, bias, expected_evidence, recording, tmp_path
):
    path = save_brightness_model(tmp_path / "model.h5", input_shape, kernel, bias)
    assert ExternalModel(path, Rig(), recording, ()).inference.evidence is expected_evidence


@pytest.mark.slow
def test_guessed_input_gives_no_verdict_until_it_is_stated(tmp_path, capsys):
    """Every output of this model is beyond full right lock, unless its steering range is known."""
    path = save_brightness_model(tmp_path / "model.h5", (8, 8, 3), kernel=0.01, bias=90)

    def get_verdict(*flags):
        flags = [f"--model={path}", f"--data={RECORDING_DIRECTORY}", "--nomeasure_rig", "--noreport", "--json", *flags]
        evaluate.main(parse_flags(evaluate.EvaluateCommandConfig(), flags))
        return json.loads(capsys.readouterr().out)["verdict"]

    verdict = get_verdict()
    assert verdict.startswith("Cannot tell whether it drives: the file does not say")
    assert "Its outputs run from 90.0" in verdict
    assert get_verdict("--model_input=rgb,0..255,0:160,steering=-1..1").startswith("It will not drive")


@pytest.mark.parametrize(
    ("filename", "content", "expected_format"),
    [
        ("model.h5", b"\x80\x02\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19.", "PyTorch"),
        ("model.pt", b"PK\x03\x04" + bytes(26) + b"archive/data.pkl", "PyTorch"),
        ("model.onnx", b"\x08\x07\x12\x07pytorch", "ONNX"),
    ],
)
def test_other_frameworks_are_named(filename, content, expected_format, tmp_path):
    (tmp_path / filename).write_bytes(content)
    with pytest.raises(UserError, match=f"it is an? {expected_format} model"):
        read_model_file(resolve_model_path(str(tmp_path / filename)))


@pytest.mark.slow
def test_converted_file_works_with_evaluate_and_video(steering_model, tmp_path, capsys):
    path = tmp_path / "pilot.tflite"
    export.main(export.ExportConfig(str(steering_model.path), "donkeycar", str(path), force=True))
    capsys.readouterr()
    flags = [f"--data={RECORDING_DIRECTORY}", "--nomeasure_rig", f"--run_dir={tmp_path}"]
    evaluate.main(
        parse_flags(evaluate.EvaluateCommandConfig(), [*flags, f"--model={steering_model.path},{path}", "--json"])
    )
    export_result, file_result = map(json.loads, capsys.readouterr().out.splitlines())
    assert file_result["mae"] == pytest.approx(export_result["mae"], abs=0.01)
    assert file_result["model_input"] == "rgb,0..1,0:160"
    assert file_result["findings"][0].endswith("Nothing was guessed.")
    assert "as RGB from 0 to 1" in Path(file_result["report"]).read_text("utf-8")
    video.main(parse_flags(video.VideoConfig(), [*flags, f"--model={path}"]))
    assert "Wrote 54 frames" in capsys.readouterr().out

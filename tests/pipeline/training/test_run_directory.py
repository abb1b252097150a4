"""Which interrupted runs resume, and from which checkpoint."""

import shutil
from types import SimpleNamespace

import keras
import numpy as np
import pytest

from pipeline.training.checkpoints import Checkpoint
from pipeline.training.run_directory import RunDirectory, compute_network_fingerprint
from pipeline.training.task import Examples
from tests.support import make_recipe

IMAGE_COUNT = 30


def build_network(activation="relu", dropout=0.1, precision="float32"):
    images = keras.Input((8, 8, 3))
    features = keras.layers.Dropout(dropout)(keras.layers.Conv2D(2, 3)(images))
    return keras.Model(images, keras.layers.Dense(1, activation, dtype=precision)(features))


@pytest.fixture
def open_run(tmp_path):
    """A function that opens a run directory, and leaves it as a killed process would."""
    (tmp_path / "images").mkdir()
    for index in range(IMAGE_COUNT):
        (tmp_path / f"images/{index:02}.jpg").write_bytes(bytes([index] * 9))

    def open_run_directory(*flags, data="images", **network_options):
        paths = np.array(sorted(map(str, (tmp_path / data).iterdir())), object)
        examples = Examples(paths, True, {"label": np.zeros(IMAGE_COUNT)}, np.ones(IMAGE_COUNT), np.arange(3))
        recipe = make_recipe("signs", f"--run_dir={tmp_path / 'runs'}", f"--data={data}", *flags)
        task = SimpleNamespace(recipe=recipe, examples=examples)
        run_directory = RunDirectory(task, build_network(**network_options), ["--seed=0"])
        run_directory.release_lock()
        return run_directory

    return open_run_directory


@pytest.mark.parametrize(
    "flag",
    [
        "--memory_gb=2",
        "--export_dir=elsewhere",
        "--precision=float32",
        "--force_publish",
        "--export_from=best",
        "--pictures=mine",
    ],
)
def test_run_resumes_after_changing_a_flag_that_does_not_affect_training(open_run, flag):
    assert open_run().path == open_run(flag).path


@pytest.mark.parametrize("flag", ["--seed=1", "--epochs=77", "--noflip", "--stage=--epochs=2", "--noresume"])
def test_run_restarts_after_changing_a_training_flag_or_with_noresume(open_run, flag):
    assert open_run().path != open_run(flag).path


def test_run_resumes_on_moved_images(open_run, tmp_path):
    shutil.copytree(tmp_path / "images", tmp_path / "moved")
    assert open_run().path == open_run(data="moved").path


def test_run_restarts_on_modified_images(open_run, tmp_path):
    first_path = open_run().path
    (tmp_path / "images/07.jpg").write_bytes(bytes([70] * 9))
    assert open_run().path != first_path


def test_run_resumes_with_layers_in_another_precision(open_run):
    assert open_run().path == open_run(precision="mixed_float16").path


@pytest.mark.parametrize("network_options", [{"activation": "elu"}, {"dropout": 0.2}])
def test_run_restarts_with_another_network_of_the_same_shapes(open_run, network_options):
    assert open_run().path != open_run(**network_options).path


def test_network_fingerprint_includes_the_source_of_custom_layers():
    def make_doubling_layer():
        class Scale(keras.layers.Layer):
            def call(self, values):
                return 2 * values

        return Scale()

    def make_tripling_layer():
        class Scale(keras.layers.Layer):
            def call(self, values):
                return 3 * values

        return Scale()

    def compute_fingerprint(layer):
        inputs = keras.Input((1,))
        return compute_network_fingerprint(keras.Model(inputs, layer(inputs)))

    assert compute_fingerprint(make_doubling_layer()) == compute_fingerprint(make_doubling_layer())
    assert compute_fingerprint(make_doubling_layer()) != compute_fingerprint(make_tripling_layer())


@pytest.mark.parametrize("content", [b"", b"\xff\x00"])
def test_run_restarts_with_a_corrupt_marker(open_run, content):
    first_path = open_run().path
    (first_path / "unfinished").write_bytes(content)
    assert open_run().path != first_path


@pytest.mark.parametrize(
    ("truncated_names", "export_from", "expected_epochs"),
    [
        ((), "best", 2),
        (("latest",), "latest", 1),
        (("best",), "latest", 2),
        (("best",), "best", 0),
        (("best", "latest"), "latest", 0),
    ],
)
def test_truncated_checkpoint_loses_the_fewest_epochs(open_run, capsys, truncated_names, export_from, expected_epochs):
    run_directory = open_run(f"--export_from={export_from}")
    for name, epoch_count in (("best", 1), ("latest", 2)):
        path = run_directory.get_checkpoint_path(name)
        Checkpoint({"weights": np.arange(99)}, [{"loss": 1}] * epoch_count).save(path)
        if name in truncated_names:
            path.write_bytes(path.read_bytes()[:500])
    content = run_directory.read_resume_checkpoint()
    history = Checkpoint.from_bytes(content, {}).history if content else []
    assert len(history) == expected_epochs
    assert ("is corrupt" in capsys.readouterr().out) == (expected_epochs < 2)

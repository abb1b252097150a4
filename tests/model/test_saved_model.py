import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorflow.python.lib.io import _pywrap_file_io, file_io
from tensorflow.python.saved_model import pywrap_saved_model

from model.saved_model import write_tensorboard_event, write_with_tensorflow
from serving.server.models import LoadedModel
from tests.support import write_constant_model


def get_directory_functions():
    return file_io.recursive_create_dir, pywrap_saved_model.Save


def test_tensorflow_creates_no_directory_on_windows(tmp_path, monkeypatch):
    directory = tmp_path / "Zoë 道"
    with monkeypatch.context() as patch:
        # On Windows, TensorFlow's functions fail under a directory with a non-ASCII name.
        patch.setattr("model.saved_model._IS_WINDOWS", True)
        patch.delattr(_pywrap_file_io, "RecursivelyCreateDir")
        patch.setattr(pywrap_saved_model, "Save", None)
        write_constant_model(directory / "export", 0.5)
        for epoch in (1, 2, 3):
            write_tensorboard_event(directory / "tensorboard", epoch, {"loss": 1 / 2**epoch})
    assert LoadedModel(directory / "export").predict([b""])["steering"] == [0.5]
    # The files are read one at a time, because TensorBoard cannot list such a directory on Windows.
    paths = sorted((directory / "tensorboard").iterdir())
    events = [event for path in paths for event in EventAccumulator(str(path)).Reload().Scalars("loss")]
    assert [(event.step, event.value) for event in events] == [(1, 0.5), (2, 0.25), (3, 0.125)]


@pytest.mark.parametrize("is_windows", [False, True])
def test_private_functions_are_patched_only_on_windows_and_then_restored(is_windows, tmp_path, monkeypatch):
    monkeypatch.setattr("model.saved_model._IS_WINDOWS", is_windows)
    original_functions = get_directory_functions()
    with write_with_tensorflow(tmp_path / "file") as staging_path:
        staging_path.touch()
        is_patched = get_directory_functions() != original_functions
    assert is_patched == is_windows
    assert get_directory_functions() == original_functions

"""The shipped scene model as a .tflite file, and the Donkeycar part that runs it."""

import io
import sys
import textwrap
from contextlib import redirect_stdout
from functools import cache
from unittest import mock

import numpy as np
import pytest
from PIL import Image

from model import litert
from pipeline import export
from pipeline.conversion.formats import Conversion
from pipeline.conversion.writer import write_model_file
from pipeline.evaluation.exported_model import ExportedModel
from pipeline.tasks.scenes.conversion import _generate_test_images, align_detections
from roadcraft.errors import UserError
from roadcraft.images import encode_png
from serving.card import read_card
from tests.scenes import street
from tests.support import EXPORTS, NO_ENTRY

pytestmark = pytest.mark.slow

EXPORT = EXPORTS / "scenes" / "1"
SIGN_BOX = (100, 30, 130, 60)
FRAME = np.asarray(street((160, 120), SIGN_BOX))


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """The path of the shipped model in the donkeycar format, and what the command printed."""
    path = tmp_path_factory.mktemp("mycar") / "signs.tflite"
    with redirect_stdout(io.StringIO()) as output:
        export.main(export.ExportConfig(str(EXPORT), "donkeycar", str(path)))
    return path, output.getvalue()


def test_file_detects_a_sign_with_builtin_operations(converted):
    path, _ = converted
    assert not litert.list_custom_operations(path.read_bytes())
    outputs = litert.LiteModel(path.read_bytes())(FRAME[None])
    is_confident = outputs["confidence"] >= 0.5
    assert outputs["class_id"][is_confident].tolist() == [NO_ENTRY]
    assert outputs["box"][is_confident][0] == pytest.approx(SIGN_BOX, abs=4)


def test_printed_lines_add_a_part_that_stops_and_rejects_other_frame_sizes(converted, monkeypatch):
    path, output = converted
    monkeypatch.syspath_prepend(path.parent)
    source = textwrap.dedent("\n".join(line for line in output.splitlines() if line.startswith("    ")))
    assert "stop_label='Stop'" in source
    vehicle = mock.Mock()
    exec(source.replace("'Stop'", "'No entry'"), {"V": vehicle})
    del sys.modules["roadcraft_signs"]
    [part] = vehicle.add.call_args.args
    assert part.run(FRAME[..., 0] * 0, "local", 0.5) == 0.5
    assert [part.run(FRAME, "local", 0.5) for _ in range(4)] == [0.5, 0, 0, 0]
    with pytest.raises(ValueError, match="--input_size=60,160"):
        part.run(FRAME[:60], "user", 0.5)


def test_verification_rejects_a_file_with_wrong_classes_boxes_or_confidences(converted, tmp_path, monkeypatch):
    lite_model = litert.LiteModel(converted[0].read_bytes())
    images = _generate_test_images(read_card(EXPORT).class_names, (120, 160))
    outputs = lite_model(images)
    # Each call would otherwise load the export again.
    monkeypatch.setattr("pipeline.conversion.writer.ExportedModel", cache(ExportedModel))
    encoded_images = [encode_png(Image.fromarray(image)) for image in images]
    for name, offset in [("class_id", 1), ("box", 8), ("confidence", -0.1), ("sign_confidence", -0.1)]:
        write_file = mock.Mock()
        write_file.return_value.return_value = outputs | {name: outputs[name] + offset}
        conversion = Conversion(write_file, images, encoded_images, [], ["label"], align_outputs=align_detections)
        with pytest.raises(UserError, match="confidence differs"):
            write_model_file(EXPORT, conversion, tmp_path / "signs.tflite")
    assert not list(tmp_path.iterdir())

"""A steering export gives the same outputs for decoded frames as a server does for encoded ones."""

import msgspec
import numpy as np
import pytest

from pipeline.evaluation.exported_model import ExportedModel
from pipeline.tasks.steering.decoded_inference import build_image_function
from pipeline.tasks.steering.models import SteeringExport
from roadcraft.images import decode_bgr, encode_jpeg
from serving.card import read_card, write_card
from tests.support import copy_steering_export, render_frame

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def images():
    image = decode_bgr(render_frame())
    return [np.roll(image, shift, axis=1) for shift in (-60, -30, 0, 30, 60)]


def test_decoded_frames_give_the_outputs_of_encoded_ones(steering_model, images):
    expected = steering_model.predict_outputs([encode_jpeg(image, 100) for image in images])
    outputs = build_image_function(steering_model, images)(images)
    assert np.ptp(expected["steering"]) > 0.5
    assert outputs.keys() == expected.keys()
    assert outputs["steering"] == pytest.approx(expected["steering"], abs=0.03)


@pytest.mark.parametrize(
    "get_card_changes",
    [
        pytest.param(lambda card: {"crop_rows": (0, 80)}, id="rebuilt with other outputs"),
        pytest.param(lambda card: {"output_count": card.output_count + 1}, id="cannot be rebuilt"),
        pytest.param(
            lambda card: {"architecture": msgspec.structs.replace(card.architecture, network="own.py:build")},
            id="custom network with a corrupt config",
        ),
    ],
)
def test_graph_decides_if_the_card_does_not_rebuild_it(tmp_path, images, get_card_changes):
    directory = copy_steering_export(tmp_path / "1")
    (directory / "network.json").write_text("{")
    card = read_card(directory)
    write_card(directory, msgspec.structs.replace(card, **get_card_changes(card)))
    model = SteeringExport(ExportedModel(directory))
    expected = model.predict([*map(encode_jpeg, images)])["steering"]
    assert np.array_equal(model.predict_images(images)["steering"], expected)

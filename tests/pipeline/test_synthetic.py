"""Synthetic signs, and the shipped model's confidence on them."""

import numpy as np
import pytest
from PIL import Image

from pipeline.data.gtsrb import CLASS_NAMES
from pipeline.synthetic import drawing, signs
from pipeline.synthetic.signs import OOD_LABEL, generate_synthetic_signs
from roadcraft.images import load_thumbnail
from tests.support import encode_image


@pytest.mark.slow
def test_shipped_model_is_confident_only_on_synthetic_signs_of_its_classes(sign_model):
    # At this size, they differ from the images that the model was trained on.
    synthetic = generate_synthetic_signs(CLASS_NAMES, (56, 56), 300)
    images = [encode_image(Image.fromarray(views[0])) for views in synthetic.images]
    probabilities = sign_model.predict(images, "probabilities")
    is_confident = probabilities.max(axis=1) >= sign_model.card.confidence_threshold
    is_correct = probabilities.argmax(axis=1) == synthetic.class_ids
    is_ood = synthetic.class_ids == OOD_LABEL
    assert np.mean((is_confident & is_correct)[~is_ood]) > 0.85
    assert np.mean(is_confident[is_ood]) < 0.05


@pytest.mark.slow
def test_shipped_model_is_not_confident_on_unknown_speed_limits(shared, sign_model):
    images = [load_thumbnail(path) for path in shared.glob("cases/unknown-sign-sure/*.png")]
    assert len(images) == 2
    assert sign_model.predict(images, "confidence").max() < sign_model.card.confidence_threshold


def test_gtsrb_class_is_rendered_only_if_dataset_has_it_and_with_its_id():
    assert set(generate_synthetic_signs(["mine", "Stop"], (8, 8), 40).class_ids) == {OOD_LABEL, 1}


@pytest.mark.parametrize(
    ("class_names", "is_reserved"),
    [(["Limit 40", "10", "Over 3,5 t", "minimum_30", "End of Priority"], True), (["mine", "Priority road"], False)],
)
def test_sign_in_class_name_is_not_rendered_as_outlier(monkeypatch, class_names, is_reserved):
    designs = []
    monkeypatch.setattr(drawing, "render_sign", lambda design, *arguments: designs.append(design))
    monkeypatch.setattr(signs, "generate_backgrounds", lambda size, count: [None])
    generate_synthetic_signs(class_names, (8, 8), 3000)
    texts = {str(design.draw_symbol.args[0]) for design in designs if hasattr(design.draw_symbol, "args")}
    assert {"5", "10", "7.5"} <= texts
    assert texts & {"40", "3.5", "30"} == (set() if is_reserved else {"40", "3.5", "30"})
    assert any(design.strike_color == drawing.BLACK for design in designs) != is_reserved

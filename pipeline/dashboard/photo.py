"""Finds the traffic signs in one image, through the model server."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import grpc

from pipeline.report.page import make_figure
from roadcraft.errors import UserError
from roadcraft.images import load_thumbnail
from serving.client import ServingError
from serving.scenes import SceneClient
from serving.signs import SignClient

_PREVIEW_SIDE = 1024


def find_signs(content: bytes, server: str) -> dict[str, Any]:
    """Returns a preview of the image file `content` and its signs, with boxes in fractions of its size.

    If the detector finds none, or is not served, the image is classified as one cropped sign, which has no box.

    Raises:
        PictureError: If `content` is not a usable image.
        UserError: If `server` fails, or has neither model.
    """
    preview = make_figure(load_thumbnail(content, lambda size: _PREVIEW_SIDE), "").data_url
    signs: list[dict[str, Any]] = []
    missing_models: list[str] = []
    with SceneClient(server) as detector, _note_missing_model(detector.model_name, missing_models):
        detection = detector.detect(content)
        for sign in detection.signs:
            box = [value / side for value, side in zip(sign.box, detection.size * 2, strict=True)]
            signs.append({"label": sign.label, "confidence": sign.confidence, "box": box})
    if not signs:
        with SignClient(server) as classifier, _note_missing_model(classifier.model_name, missing_models):
            result = classifier.classify(content)
            if result.sure:
                signs.append({"label": result.best.label, "confidence": result.best.confidence, "box": None})
    if len(missing_models) == 2:
        raise UserError(
            f"the server has no model named {' or '.join(missing_models)}; train one, or copy the repository's "
            "exports/scenes into --export_dir"
        )
    return {"image": preview, "signs": signs}


@contextmanager
def _note_missing_model(model_name: str, missing_models: list[str]) -> Iterator[None]:
    try:
        yield
    except ServingError as error:
        if error.code != grpc.StatusCode.NOT_FOUND:
            raise
        missing_models.append(model_name)

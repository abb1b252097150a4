"""Serializes a camera frame and its overlays for the page, which draws them."""

import base64
from typing import Any

import numpy as np

from pipeline.tasks.steering.calibration.rig import Rig
from pipeline.tasks.steering.overlays import project_predicted_path, project_steering_arc

_POINT_DECIMALS = 4


def serialize_view(
    image: bytes, rig: Rig | None, driver_steering: float | None, model_steering: float | None, path: Any
) -> dict[str, Any]:
    """Returns the image in base64, and each overlay as points in fractions of its width and height.

    Args:
        image: A JPEG or PNG file.
        rig: The camera's rig, without which there are no overlays.
        driver_steering: The steering that was recorded or that a person applies, if any.
        model_steering: The predicted steering, if any.
        path: The predicted waypoints in any shape, or an empty sequence.
    """
    overlays = {}
    if rig:
        lines = {
            "path": project_predicted_path(rig, np.reshape(path, (-1, 2)).astype(float)) if len(path) else None,
            "model": None if model_steering is None else project_steering_arc(rig, model_steering),
            "driver": None if driver_steering is None else project_steering_arc(rig, driver_steering),
        }
        for name, line in lines.items():
            if line:
                points = np.column_stack(line)
                points = points[np.isfinite(points).all(axis=1) & (points[:, 1] <= rig.bonnet_row)]
                overlays[name] = (points / (rig.width, rig.height)).round(_POINT_DECIMALS).tolist()
    return {"image": base64.b64encode(image).decode(), "overlays": overlays}

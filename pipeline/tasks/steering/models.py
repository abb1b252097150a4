"""The interface through which steering models are evaluated, and its implementation for Roadcraft's exports."""

import threading
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import NDArray

from pipeline.evaluation.exported_model import ExportedModel
from pipeline.tasks.steering.calibration.rig import Rig
from pipeline.tasks.steering.formatting import format_rig_difference
from pipeline.tasks.steering.sim.environment import Action, Observation, Policy
from roadcraft.errors import UserError
from roadcraft.images import BgrImage, encode_jpeg
from roadcraft.tensorflow_setup import import_tensorflow
from serving.card import SteeringCard, narrow_card

if TYPE_CHECKING:  # That module imports TensorFlow.
    from pipeline.tasks.steering.decoded_inference import ImageFunction

# Each frame is encoded bytes or a path.
Frames = Sequence[bytes | str] | NDArray[np.object_]


class SteeringModel(Protocol):
    """An export, or a model file from elsewhere."""

    @property
    def path(self) -> Path: ...

    @property
    def rig(self) -> Rig:
        """The camera and the vehicle that it is for."""

    @property
    def card(self) -> SteeringCard | None: ...

    @property
    def is_input_guessed(self) -> bool:
        """Whether its preprocessing or its steering range is a guess that nothing confirms."""

    def predict(self, frames: Frames) -> dict[str, NDArray[Any]]:
        """Returns "steering", and "throttle" and "path" if the model has them."""

    def predict_images(self, images: Sequence[BgrImage]) -> dict[str, NDArray[Any]]:
        """Computes `predict` for one batch of decoded frames. Several threads may call it."""

    def compute_activations(self, frames: Sequence[bytes]) -> list[NDArray[Any]]:
        """Returns each convolution's [frames, height, width, channels], or nothing if they are not accessible."""


class SteeringExport:
    """A `SteeringModel` for `export`. It runs encoded frames as a server does."""

    is_input_guessed = False

    def __init__(self, export: ExportedModel) -> None:
        self._export = export
        self.path = export.path
        self.card = narrow_card(export.card, SteeringCard)
        self.rig = Rig.from_json(self.card.rig)
        self._image_function: ImageFunction | None = None
        self._build_lock = threading.Lock()

    def predict(self, frames: Frames) -> dict[str, NDArray[Any]]:
        return self._export.predict_outputs(frames)

    def predict_images(self, images: Sequence[BgrImage]) -> dict[str, NDArray[Any]]:
        from pipeline.tasks.steering.decoded_inference import build_image_function

        with self._build_lock:
            if not self._image_function:
                self._image_function = build_image_function(self._export, images) or self._predict_jpeg_images
        return self._image_function(images)

    def _predict_jpeg_images(self, images: Sequence[BgrImage]) -> dict[str, NDArray[Any]]:
        return self.predict([*map(encode_jpeg, images)])

    def compute_activations(self, frames: Sequence[bytes]) -> list[NDArray[Any]]:
        if not self._export.has_activations:
            return []
        return [values for _, values in sorted(self._export.loaded_model.predict(frames, "activations").items())]


def open_steering_export(path: Path) -> SteeringExport:
    """Loads the version directory `path`, in a process that has no other use for TensorFlow."""
    # Each core runs a batch of its own.
    import_tensorflow(has_small_ops=True)
    return SteeringExport(ExportedModel(path))


def make_policy(model: SteeringModel) -> Policy:
    """Returns a policy that sees only the frames, as a model behind the bridge does."""

    def choose_actions(observations: Sequence[Observation]) -> list[Action]:
        outputs = model.predict_images([observation.image for observation in observations])
        return [Action(steering) for steering in outputs["steering"].tolist()]

    return choose_actions


def validate_frame_shape(model: SteeringModel, rig: Rig, source_name: str) -> None:
    """Raises UserError if the frames of `rig` have another aspect ratio than `model` takes."""
    difference = model.rig.find_difference(rig)
    if difference and not model.rig.has_shape_of(rig):
        raise UserError(f"{model.path} is for {format_rig_difference(difference)} in {source_name}")

"""Steering models in .tflite, .keras or .h5 files, and the inference of how their input is preprocessed."""

import enum
import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from pipeline.conversion.formats import is_model_file
from pipeline.tasks.steering.calibration.rig import SIMULATOR_RIG, FloatArray, Rig
from pipeline.tasks.steering.data.recording import Recording
from pipeline.tasks.steering.models import Frames, SteeringModel, open_steering_export
from roadcraft.errors import UserError
from roadcraft.images import BgrImage, decode_bgr, read_bgr, resize_bgr
from roadcraft.tensorflow_setup import import_tensorflow

if TYPE_CHECKING:  # That module imports TensorFlow.
    from pipeline.conversion.reader import ModelFile

_COLOR_CONVERSIONS = {
    "rgb": cv2.COLOR_BGR2RGB,
    "bgr": None,
    "yuv": cv2.COLOR_BGR2YUV,
    "old-yuv": cv2.COLOR_RGB2YUV,  # red and blue exchanged, as by the OpenCV of 2016
    "hsv": cv2.COLOR_BGR2HSV,
    "grey": cv2.COLOR_BGR2GRAY,
}
_DONKEYCAR_INPUT_NAME = "img_in"
_DONKEYCAR_BIN_COUNT = 15  # Its categorical pilot chooses among this many angles, from -1 to 1.
_STEERING_OUTPUT_KEYWORDS = ("steer", "angle", "n_outputs0")
_PILOTNET_INPUT_SIZE = (66, 200)
# In fractions of the frame's height: the crops of Udacity's students, and the rows that Donkeycar's CROP leaves.
_COMMON_CROPS = ((0, 1), (60 / 160, 135 / 160), (50 / 160, 140 / 160))
_DONKEYCAR_MASKS = ((0, 1), (45 / 120, 1))
# The outputs for full left and full right: normalized, the simulator's degrees, a servo's degrees and its pulses.
_NORMALIZED_STEERING = (-1, 1)
_OTHER_STEERING_RANGES = ((-25, 25), (45, 135), (0, 180), (1000, 2000))
# A model's outputs are not normalized if over this fraction of them exceed this magnitude.
_MAX_OUTLIER_FRACTION = 0.1
_MAX_NORMALIZED_OUTPUT = 2

_BATCH_SIZE = 32
_EVIDENCE_FRAME_COUNT = 192
_SCREENING_FRAME_COUNT = 24
_FINALIST_COUNT = 5
# The concordance that each difference from the default preprocessing must gain, so that none is chosen by chance.
_DIFFERENCE_PENALTY = 0.08
_MIN_CONCORDANCE = 0.3
_MAX_CONSTANT_SPREAD = 1e-4


@dataclass(frozen=True)
class InputSpec:
    """How frames are preprocessed for a model, and the units of its steering."""

    color_space: str
    value_range: tuple[float, float]  # for black and for white
    rows: tuple[int, int]  # the first and the end row
    steering_range: tuple[float, float] = _NORMALIZED_STEERING  # for full left and for full right

    def __str__(self) -> str:
        """Returns the syntax of --model_input."""
        items = [self.color_space, "{:g}..{:g}".format(*self.value_range), "{}:{}".format(*self.rows)]
        if self.steering_range != _NORMALIZED_STEERING:
            items.append("steering={:g}..{:g}".format(*self.steering_range))
        return ",".join(items)

    def preprocess(self, frames: Sequence[BgrImage], input_size: tuple[int, int]) -> NDArray[np.float32]:
        """Returns [frames, height, width, channels] for an `input_size` of (height, width)."""
        return self.convert_pixels(_crop_and_resize(frames, self.rows, input_size))

    def convert_pixels(self, images: Sequence[BgrImage]) -> NDArray[np.float32]:
        """Applies the color space and the value range to `images`, which are already cropped and resized."""
        conversion = _COLOR_CONVERSIONS[self.color_space]
        converted = [image if conversion is None else cv2.cvtColor(image, conversion) for image in images]
        black, white = self.value_range
        pixels = np.array(converted, np.float32).reshape(len(images), *images[0].shape[:2], -1)
        return pixels * np.float32((white - black) / 255) + np.float32(black)

    def normalize_steering(self, outputs: FloatArray) -> FloatArray:
        """Maps `steering_range` to -1 to 1, without clipping."""
        left, right = self.steering_range
        return (outputs - (left + right) / 2) / ((right - left) / 2)

    def apply_overrides(self, overrides: Sequence[str], frame_height: int) -> "InputSpec":
        """Returns the spec with the items of --model_input applied."""
        spec = self
        for item in overrides:
            values = re.fullmatch(r"(steering=)?(-?\d+(?:\.\d+)?)\.\.(-?\d+(?:\.\d+)?)", item)
            rows = re.fullmatch(r"(\d+):(\d+)", item)
            if item.lower() in _COLOR_CONVERSIONS and (item.lower() == "grey") == (self.color_space == "grey"):
                spec = replace(spec, color_space=item.lower())
            elif values and float(values[2]) != float(values[3]):
                bounds = (float(values[2]), float(values[3]))
                spec = replace(spec, steering_range=bounds) if values[1] else replace(spec, value_range=bounds)
            elif rows and int(rows[1]) < int(rows[2]) <= frame_height:
                spec = replace(spec, rows=(int(rows[1]), int(rows[2])))
            else:
                raise UserError(
                    f"--model_input takes a color space, values and rows that fit the model, as in {self}; got {item!r}"
                )
        return spec


class InputEvidence(enum.Enum):
    """Why a model is given its `InputSpec`."""

    STATED = enum.auto()  # The file or --model_input left nothing to infer.
    STOCK_SCRIPT = enum.auto()  # Udacity's driving script gives it that, whatever it was trained on.
    RECORDED_STEERING = enum.auto()
    IRRELEVANT = enum.auto()  # Its output is the same for every frame and every candidate.
    NONE = enum.auto()


class InputInference(NamedTuple):
    """The preprocessing that a model is given, and the evidence for it."""

    spec: InputSpec
    evidence: InputEvidence
    concordance: float | None = None  # with the recorded steering; None if that does not confirm `spec`
    alternatives: Sequence[InputSpec] = ()  # less common candidates whose concordance is higher
    unscaled_range: tuple[float, float] | None = None  # the extremes of outputs that are far outside -1 to 1


class ExternalModel:
    """A `SteeringModel` in the file `path`, which is assumed to be for `rig`.

    Args:
        path: A .tflite, .keras or .h5 file, or the .json config beside an .h5 file.
        rig: The camera and the vehicle.
        recording: The evidence for whatever `input_overrides` leaves open.
        input_overrides: The items of --model_input.
        full_scale: The value of --full_scale. A Donkeycar pilot that states no sign is taken to steer as its tub does.
    """

    card = None

    def __init__(
        self, path: Path, rig: Rig, recording: Recording | None, input_overrides: Sequence[str], full_scale: float = 1
    ) -> None:
        import_tensorflow()
        from pipeline.conversion.reader import read_model_file

        self.path = path
        self.rig = rig
        self._file = read_model_file(path)
        height, width, _ = self._file.input_shape
        self.input_size = (height or rig.height, width or rig.width)
        candidates = _list_candidate_specs(self._file, rig.frame_size, self.input_size)
        if _DONKEYCAR_INPUT_NAME in self._file.input_name and (self._file.steering_sign or full_scale) < 0:
            candidates = [replace(spec, steering_range=(1, -1)) for spec in candidates]
        specs = list(dict.fromkeys(spec.apply_overrides(input_overrides, rig.height) for spec in candidates))
        self.output_name = self._find_steering_output(specs[0])
        self.inference = self._infer_input(specs, recording, input_overrides)

    @property
    def is_input_guessed(self) -> bool:
        return self.inference.evidence is InputEvidence.NONE

    def predict(self, frames: Frames) -> dict[str, NDArray[Any]]:
        size = self.rig.frame_size
        steering = []
        for start in range(0, len(frames), _BATCH_SIZE):
            batch = frames[start : start + _BATCH_SIZE]
            images = [decode_bgr(frame, size) if isinstance(frame, bytes) else read_bgr(frame, size) for frame in batch]
            steering.append(self.predict_images(images)["steering"])
        return {"steering": np.concatenate(steering)}

    def predict_images(self, images: Sequence[BgrImage]) -> dict[str, NDArray[Any]]:
        spec = self.inference.spec
        frames = [resize_bgr(image, self.rig.frame_size) for image in images]
        steering = self._run_model(spec, _crop_and_resize(frames, spec.rows, self.input_size))
        return {"steering": np.clip(spec.normalize_steering(steering), -1, 1)}

    def compute_activations(self, frames: Sequence[bytes]) -> list[NDArray[Any]]:
        return []

    def _infer_input(
        self, specs: Sequence[InputSpec], recording: Recording | None, overrides: Sequence[str]
    ) -> InputInference:
        """Selects among `specs`, of which the first is the default, and among the steering ranges if necessary."""
        if self._file.is_roadcraft_export:
            return InputInference(specs[0], InputEvidence.STATED)
        size = self.rig.frame_size
        frames = [np.full((*size, 3), 128, np.uint8)]
        recorded_steering = np.zeros(1)
        if recording:
            rows = _select_evidence_rows(recording.steering)
            frames = [read_bgr(recording.images[row, 0], size) for row in rows]
            recorded_steering = recording.steering[rows]

        @cache
        def resize_frames(rows: tuple[int, int], step: int) -> list[BgrImage]:
            return _crop_and_resize(frames[::step], rows, self.input_size)

        @cache
        def compute_outputs(spec: InputSpec, step: int) -> FloatArray:
            return self._run_model(spec, resize_frames(spec.rows, step)).astype(float)

        def predict_steering(spec: InputSpec, step: int) -> FloatArray:
            return spec.normalize_steering(compute_outputs(replace(spec, steering_range=_NORMALIZED_STEERING), step))

        outputs = predict_steering(specs[0], _get_screening_step(len(frames)))
        is_unscaled = np.mean(np.abs(outputs) > _MAX_NORMALIZED_OUTPUT) > _MAX_OUTLIER_FRACTION
        if is_unscaled:
            rescaled = [replace(spec, steering_range=bounds) for bounds in _OTHER_STEERING_RANGES for spec in specs]
            specs = [*dict.fromkeys(spec.apply_overrides(overrides, size[0]) for spec in [*specs, *rescaled])]
        if len(specs) == 1:
            return InputInference(specs[0], InputEvidence.STATED)
        # Outputs that are never near 0 are in other units, which the stock script would not have sent.
        is_offset = outputs.min() > _MAX_NORMALIZED_OUTPUT
        is_stock = not is_offset and _is_stock_script_model(self._file, size, self.input_size)
        inference = InputInference(specs[0], InputEvidence.STOCK_SCRIPT if is_stock else InputEvidence.NONE)
        if recording:
            # The stock driving script gives a whole-frame model RGB, whatever the model was trained on.
            keeps_color_space = self.input_size == size == SIMULATOR_RIG.frame_size
            inference = _compare_specs(inference, specs, predict_steering, recorded_steering, keeps_color_space)
        if is_unscaled and inference.concordance is None:
            return inference._replace(unscaled_range=(outputs.min(), outputs.max()))
        return inference

    def _find_steering_output(self, spec: InputSpec) -> str:
        black_frame = np.zeros((*self.rig.frame_size, 3), np.uint8)
        outputs = self._file.predict(spec.preprocess([black_frame], self.input_size))
        sizes = {name: values.size for name, values in outputs.items()}
        names = [name for name in sizes if any(keyword in name.lower() for keyword in _STEERING_OUTPUT_KEYWORDS)]
        for name in names or sizes:
            if sizes[name] in (1, 2, _DONKEYCAR_BIN_COUNT):  # Two values are the steering and the throttle.
                return name
        received = ", ".join(f"{size} in {name}" for name, size in sizes.items())
        raise UserError(f"{self.path} is no steering model: it gives not one number for a frame but {received}")

    def _run_model(self, spec: InputSpec, images: Sequence[BgrImage]) -> FloatArray:
        """Returns the steering, in the model's own units, for `images` that are already cropped and resized."""
        batches = (images[start : start + _BATCH_SIZE] for start in range(0, len(images), _BATCH_SIZE))
        outputs = [self._file.predict(spec.convert_pixels(batch))[self.output_name] for batch in batches]
        values = np.concatenate(outputs).reshape(len(images), -1)
        if values.shape[1] == _DONKEYCAR_BIN_COUNT:
            return np.linspace(-1, 1, _DONKEYCAR_BIN_COUNT)[values.argmax(axis=1)]
        return values[:, 0]


def open_steering_model(
    path: Path, rig: Rig, recording: Recording | None, input_overrides: Sequence[str], full_scale: float = 1
) -> SteeringModel:
    """Opens an export or a model file. The other arguments are those of `ExternalModel`."""
    if is_model_file(path):
        return ExternalModel(path, rig, recording, input_overrides, full_scale)
    return open_steering_export(path)


def _crop_and_resize(frames: Sequence[BgrImage], rows: tuple[int, int], input_size: tuple[int, int]) -> list[BgrImage]:
    top, bottom = rows
    images: list[Any] = []
    for frame in frames:
        image: Any = frame[top:bottom]
        if frame.shape[:2] == input_size:  # Donkeycar's CROP sets the other rows to black.
            image = cv2.copyMakeBorder(image, top, input_size[0] - bottom, 0, 0, cv2.BORDER_CONSTANT)
        images.append(cv2.resize(image, input_size[::-1], interpolation=cv2.INTER_AREA))
    return images


def _is_stock_script_model(model_file: "ModelFile", frame_size: tuple[int, int], input_size: tuple[int, int]) -> bool:
    """Returns whether the model takes the simulator's whole frames and rescales them itself."""
    is_donkeycar = _DONKEYCAR_INPUT_NAME in model_file.input_name
    return model_file.has_rescaling and input_size == frame_size == SIMULATOR_RIG.frame_size and not is_donkeycar


def _list_candidate_specs(
    model_file: "ModelFile", frame_size: tuple[int, int], input_size: tuple[int, int]
) -> list[InputSpec]:
    """Returns the preprocessing that is common for such a model, with the most common first."""
    height, width = frame_size
    is_donkeycar = _DONKEYCAR_INPUT_NAME in model_file.input_name
    if model_file.is_roadcraft_export:
        return [InputSpec("rgb", (0, 1 if is_donkeycar else 255), (0, height))]
    fractions = _DONKEYCAR_MASKS if input_size == frame_size else _COMMON_CROPS
    crops = [(round(top * height), round(bottom * height)) for top, bottom in fractions]
    # The bottom rows that have the input's aspect ratio.
    crops.append((max(0, height - round(input_size[0] * width / input_size[1])), height))
    color_spaces = ["rgb", "bgr", "yuv", "old-yuv", "hsv"]
    value_ranges = [(0, 1), (0, 255), (-0.5, 0.5), (-1, 1)]
    if is_donkeycar:
        color_spaces = ["rgb"]
        value_ranges = value_ranges[:2]  # Up to its version 2, Donkeycar did not scale.
    elif input_size == _PILOTNET_INPUT_SIZE != frame_size:
        color_spaces.insert(0, "yuv")
        crops.insert(0, crops[1])
    elif _is_stock_script_model(model_file, frame_size, input_size):
        value_ranges = []
        crops = crops[:1]
    if model_file.has_rescaling or (input_size == SIMULATOR_RIG.frame_size and not is_donkeycar):
        value_ranges.insert(0, (0, 255))
    if model_file.input_shape[-1] == 1:
        color_spaces = ["grey"]
    return list(dict.fromkeys(itertools.starmap(InputSpec, itertools.product(color_spaces, value_ranges, crops))))


def _select_evidence_rows(steering: FloatArray) -> NDArray[np.int64]:
    """Returns rows from hard left to hard right, with more curves than the recording has."""
    quantiles = (1 - np.cos(np.linspace(0.15, np.pi - 0.15, _EVIDENCE_FRAME_COUNT))) / 2
    return np.argsort(steering, kind="stable")[np.unique((quantiles * len(steering)).astype(int))]


def _get_screening_step(frame_count: int) -> int:
    return max(1, frame_count // _SCREENING_FRAME_COUNT)


def _compute_concordance(predicted: FloatArray, recorded: FloatArray) -> float:
    """Returns Lin's concordance, which penalizes a wrong scale and gives a constant prediction 0."""
    variance = predicted.var() + recorded.var() + (predicted.mean() - recorded.mean()) ** 2
    covariance = np.mean((predicted - predicted.mean()) * (recorded - recorded.mean()))
    return float(2 * covariance / variance) if np.isfinite(variance) and variance else 0.0


def _compare_specs(
    default: InputInference,
    specs: Sequence[InputSpec],
    predict_steering: Callable[[InputSpec, int], FloatArray],
    recorded_steering: FloatArray,
    keeps_color_space: bool,
) -> InputInference:
    """Returns the most likely of `specs`, or `default` if none agrees with `recorded_steering`.

    Args:
        default: The inference without a recording.
        specs: The candidates.
        predict_steering: Maps a spec and a step to the steering for every step-th frame.
        recorded_steering: The steering for every frame.
        keeps_color_space: Whether a spec in another color space than the default can only be an alternative.
    """

    def score_specs(candidates: Sequence[InputSpec], step: int) -> dict[InputSpec, float]:
        return {
            spec: _compute_concordance(predict_steering(spec, step), recorded_steering[::step]) for spec in candidates
        }

    def rank_specs(scores: dict[InputSpec, float]) -> list[InputSpec]:
        def compute_cost(spec: InputSpec) -> float:
            difference_count = sum(a != b for a, b in zip(astuple(spec), astuple(default.spec), strict=True))
            return _DIFFERENCE_PENALTY * difference_count - scores[spec]

        return sorted(scores, key=compute_cost)

    def is_allowed(spec: InputSpec) -> bool:
        return not keeps_color_space or spec.color_space == default.spec.color_space

    screening_step = _get_screening_step(len(recorded_steering))
    screened = rank_specs(score_specs(specs, screening_step))
    scores = score_specs([default.spec, next(filter(is_allowed, screened)), *screened[:_FINALIST_COUNT]], 1)
    best_spec = next(filter(is_allowed, rank_specs(scores)))
    is_guess = default.evidence is InputEvidence.NONE or best_spec != default.spec
    # With few frames, one of the many candidates agrees by chance.
    threshold = max(_MIN_CONCORDANCE, 4 / np.sqrt(len(recorded_steering)))
    # A model that standardizes each image scores the same for every value range, which is no alternative.
    alternatives = [spec for spec in rank_specs(scores) if scores[spec] > max(scores[best_spec] + 0.01, threshold)]
    if scores[best_spec] >= threshold:
        evidence = InputEvidence.RECORDED_STEERING if is_guess else default.evidence
        return InputInference(best_spec, evidence, scores[best_spec], alternatives)
    outputs = np.array([predict_steering(spec, screening_step) for spec in specs])
    if default.evidence is InputEvidence.NONE and (np.isnan(outputs).all() or np.ptp(outputs) < _MAX_CONSTANT_SPREAD):
        return default._replace(evidence=InputEvidence.IRRELEVANT)
    return default._replace(alternatives=alternatives)

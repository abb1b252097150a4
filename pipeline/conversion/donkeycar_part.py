"""A Donkeycar part that stops once for each stop sign, and caps the throttle after a speed limit.

Roadcraft's `pipeline.export` copies this file beside the model. It needs only NumPy and the car's LiteRT.
"""

from __future__ import annotations

import importlib
import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

logger = logging.getLogger(__name__)

# In these drive modes, the user controls the throttle.
_MANUAL_THROTTLE_MODES = (None, "user", "local_angle")
# A sign is acted on once it was detected in this many of the latest frames.
_MIN_HIT_COUNT = 2
_HIT_WINDOW = 4
# A real sign that spans this fraction of the frame's width is legible, so it needs this confidence. The low thresholds
# are for distant signs, and a pattern on the track, such as a checkered finish line, can reach them.
_CLOSE_UP_SIZE = 0.4
_MIN_CLOSE_UP_CONFIDENCE = 0.9
# After a stop, a detection with these fractions of the confidence threshold and of the sign's size is the same sign.
_SAME_SIGN_CONFIDENCE_FRACTION = 0.2
_SAME_SIGN_SIZE_FRACTION = 0.7
# The car stops again only after it has driven this long without seeing that sign.
_COOLDOWN_SECONDS = 2.0
_BRAKE_SECONDS = 0.3


class Sign(NamedTuple):
    """One detection. `size` is the longer side of its box, as a fraction of the frame's width."""

    label: str
    confidence: float
    size: float


def _load_interpreter(model_path: Path) -> Any:
    """Uses the first LiteRT that is installed, in the order in which Donkeycar looks for one."""
    for module_name in ("tflite_runtime.interpreter", "ai_edge_litert.interpreter", "tensorflow"):
        try:
            module = importlib.import_module(module_name)
        except ImportError:
            continue
        return getattr(module, "lite", module).Interpreter(model_content=model_path.read_bytes(), num_threads=1)
    raise ImportError("none of tflite-runtime, ai-edge-litert and tensorflow is installed")


def _sharpen_image(image: Any) -> Any:
    """Applies an unsharp mask. In a small frame, the letters of a stop sign blur into the bar of a no-entry sign."""
    padded = np.pad(image, ((1, 1), (1, 1), (0, 0)), mode="edge")
    blurred = padded[:-2] + 2 * padded[1:-1] + padded[2:]
    blurred = blurred[:, :-2] + 2 * blurred[:, 1:-1] + blurred[:, 2:]
    return np.clip(2 * image - blurred / 16, 0, 255)


class SignDetector:
    """Runs the .tflite file at `model_path`, whose class names are in the .labels.txt file beside it."""

    def __init__(self, model_path: str | Path) -> None:
        path = Path(__file__).parent / Path(model_path).expanduser()
        self.labels = path.with_suffix(".labels.txt").read_text("utf-8").splitlines()
        interpreter = _load_interpreter(path)
        _, self._height, self._width, _ = interpreter.get_input_details()[0]["shape"]
        self._run_model = interpreter.get_signature_runner()

    def validate_frame(self, image: Any) -> None:
        """Raises ValueError unless `image` has the model's input size."""
        height, width = image.shape[:2]
        if (height, width) != (self._height, self._width):
            raise ValueError(
                f"the sign model takes frames of {self._width}x{self._height}; the camera's are {width}x{height}. "
                f"Export it again with --input_size={height},{width}"
            )

    def detect_signs(self, image: Any) -> list[Sign]:
        """Returns the detections, however improbable, in an RGB or grayscale `image` from 0 to 255."""
        pixels = np.empty((1, self._height, self._width, 3), np.float32)
        pixels[0] = _sharpen_image(np.atleast_3d(image).astype(np.float32))
        outputs = self._run_model(pixels=pixels)
        boxes = outputs["box"][0]
        sizes = (boxes[:, 2:] - boxes[:, :2]).max(axis=1) / self._width
        return [
            Sign(self.labels[class_id], float(outputs["confidence"][0, row]), float(sizes[row]))
            for row, class_id in enumerate(outputs["class_id"][0])
            if class_id >= 0
        ]


class TrafficSignPart:
    """Takes 'cam/image_array', 'user/mode' and 'pilot/throttle', and returns 'pilot/throttle'.

    Args:
        model_path: The .tflite file, relative to the directory of this file.
        stop_label: The class to stop for, or None never to stop.
        stop_seconds: How long a stop lasts.
        brake_throttle: The throttle at the start of a stop. A negative value brakes a car that would roll on.
        throttle_caps: The highest throttle after a sign, by class. A cap holds until another of these signs is seen.
        min_stop_confidence: The confidence threshold of a stop sign. It is low, since a miss is the worse error.
        min_cap_confidence: The confidence threshold of any other sign.
        min_size: A sign is ignored until it spans this fraction of the frame's width. A larger value stops later.
        clock: Returns the time in seconds.

    Raises:
        ValueError: If a class is not one of the model's, or a value is out of range.
    """

    def __init__(
        self,
        model_path: str | Path,
        *,
        stop_label: str | None = "Stop",
        stop_seconds: float = 3.0,
        brake_throttle: float = 0.0,
        throttle_caps: Mapping[str, float] | None = None,
        min_stop_confidence: float = 0.2,
        min_cap_confidence: float = 0.5,
        min_size: float = 0.08,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._detector = SignDetector(model_path)
        self._throttle_caps = dict(throttle_caps or {})
        for label in (stop_label, *self._throttle_caps):
            if label is not None and label not in self._detector.labels:
                raise ValueError(f"the sign model has no class {label!r}; its classes are {self._detector.labels}")
        fractions = {
            "min_stop_confidence": min_stop_confidence,
            "min_cap_confidence": min_cap_confidence,
            "min_size": min_size,
            "-brake_throttle": -brake_throttle,
        }
        fractions.update({f"throttle_caps[{label!r}]": cap for label, cap in self._throttle_caps.items()})
        for name, value in fractions.items():
            if not 0 <= value <= 1:
                raise ValueError(f"{name} must be from 0 to 1; got {value}")
        self._stop_label = stop_label
        self._stop_seconds = stop_seconds
        self._brake_throttle = brake_throttle
        self._min_stop_confidence = min_stop_confidence
        self._min_cap_confidence = min_cap_confidence
        self._min_size = min_size
        self._clock = clock

        self._recent_labels: deque[set[str]] = deque(maxlen=_HIT_WINDOW)
        self._throttle_cap = math.inf
        self._stop_start_time = -math.inf
        self._stop_end_time = -math.inf
        self._cooldown_end_time = -math.inf
        self._stop_sign_size = 0.0

        self._pending_images: deque[Any] = deque(maxlen=1)
        self._pending_signs: deque[list[Sign]] = deque()
        self._has_work = threading.Event()
        self._is_running = True
        self._thread_error: Exception | None = None

    def run(self, image: Any, mode: str | None, throttle: float | None) -> float | None:
        """Detects the signs in `image` within the drive loop, and returns the throttle."""
        if self._needs_detection(image, mode):
            self._pending_signs.append(self._detector.detect_signs(image))
        return self._compute_throttle(mode, throttle)

    def run_threaded(self, image: Any, mode: str | None, throttle: float | None) -> float | None:
        """Like `run`, but leaves the detection to `update`, so that it does not delay the steering."""
        if self._thread_error:
            raise self._thread_error  # Ends the drive loop. The car would otherwise ignore every sign.
        if self._needs_detection(image, mode):
            self._pending_images.append(image)
            self._has_work.set()
        return self._compute_throttle(mode, throttle)

    def update(self) -> None:
        """Detects the signs in the newest frame, until `shutdown`. Donkeycar calls it on a thread of its own."""
        try:
            while self._has_work.wait() and self._is_running:
                self._has_work.clear()
                if self._pending_images:
                    self._pending_signs.append(self._detector.detect_signs(self._pending_images.pop()))
        except Exception as error:
            self._thread_error = error

    def shutdown(self) -> None:
        """Ends `update`."""
        self._is_running = False
        self._has_work.set()

    def _needs_detection(self, image: Any, mode: str | None) -> bool:
        if image is None:
            return False
        self._detector.validate_frame(image)
        return mode not in _MANUAL_THROTTLE_MODES

    def _compute_throttle(self, mode: str | None, throttle: float | None) -> float | None:
        now = self._clock()
        if mode in _MANUAL_THROTTLE_MODES:
            self._pending_signs.clear()
            self._recent_labels.clear()
            self._stop_end_time = -math.inf
            self._cooldown_end_time = min(self._cooldown_end_time, now + _COOLDOWN_SECONDS)
            return throttle
        while self._pending_signs:
            self._handle_signs(self._pending_signs.popleft(), now)
        if now < self._stop_end_time:
            return self._brake_throttle if now < self._stop_start_time + _BRAKE_SECONDS else 0.0
        return None if throttle is None else min(throttle, self._throttle_cap)

    def _handle_signs(self, signs: list[Sign], now: float) -> None:
        near_signs = list(filter(self._is_near_and_confident, signs))
        self._recent_labels.append({sign.label for sign in near_signs})
        # The largest sign is the nearest, so it is handled last and its cap holds.
        for sign in sorted(near_signs, key=lambda sign: sign.size):
            if sum(sign.label in labels for labels in self._recent_labels) < _MIN_HIT_COUNT:
                continue
            self._throttle_cap = self._throttle_caps.get(sign.label, self._throttle_cap)
            if sign.label == self._stop_label and now >= self._cooldown_end_time:
                logger.info("Stopping for %g s: %s at %.0f%%", self._stop_seconds, sign.label, 100 * sign.confidence)
                self._stop_start_time = now
                self._stop_end_time = now + self._stop_seconds
                self._cooldown_end_time = self._stop_end_time + _COOLDOWN_SECONDS
                self._stop_sign_size = sign.size
        if now < self._cooldown_end_time and any(map(self._is_previous_stop_sign, signs)):
            self._cooldown_end_time = max(self._cooldown_end_time, now + _COOLDOWN_SECONDS)

    def _is_near_and_confident(self, sign: Sign) -> bool:
        min_confidence = self._min_stop_confidence if sign.label == self._stop_label else self._min_cap_confidence
        if sign.size >= _CLOSE_UP_SIZE:
            min_confidence = max(min_confidence, _MIN_CLOSE_UP_CONFIDENCE)
        return sign.size >= self._min_size and sign.confidence >= min_confidence

    def _is_previous_stop_sign(self, sign: Sign) -> bool:
        return (
            sign.label == self._stop_label
            and sign.confidence >= _SAME_SIGN_CONFIDENCE_FRACTION * self._min_stop_confidence
            and sign.size >= _SAME_SIGN_SIZE_FRACTION * self._stop_sign_size
        )

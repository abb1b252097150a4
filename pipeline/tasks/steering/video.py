"""Turns a recording, a replay or a plain directory of frames into an annotated video."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from pipeline.data.diagnostics import InvalidImages
from pipeline.data.sources import resolve_existing_path
from pipeline.tasks.steering.calibration.rig import SIMULATOR_RIG, FloatArray, Rig
from pipeline.tasks.steering.config import CalibrationConfig
from pipeline.tasks.steering.data.reader import check_frames, find_logs
from pipeline.tasks.steering.data.recording import CENTER, Recording
from pipeline.tasks.steering.data.timestamps import parse_filename_timestamp
from pipeline.tasks.steering.dataset import BUILTIN, load_dataset
from pipeline.tasks.steering.models import SteeringModel, make_policy, validate_frame_shape
from pipeline.tasks.steering.overlays import (
    PREDICTED_COLOR,
    REFERENCE_COLOR,
    compute_saliency_masks,
    draw_predicted_path,
    draw_saliency,
    draw_steering_arc,
)
from pipeline.tasks.steering.sim.environment import RolloutStep, run_rollout
from pipeline.tasks.steering.sim.replay import ReplayEnvironment, find_replay_segments
from roadcraft.errors import UserError
from roadcraft.filesystem import walk_files, write_output
from roadcraft.images import BgrImage, decode_bgr, encode_jpeg, read_bgr, read_image_bytes
from roadcraft.progress import open_frame_counter
from roadcraft.provenance import append_stamp
from roadcraft.video import open_video_writer

# Small frames are enlarged only until the captions are legible, because encoding takes most of the time.
_MIN_VIDEO_WIDTH = 480
_MAX_VIDEO_WIDTH = 640
_DEFAULT_FPS = 60  # as in Udacity's own video script
_MAX_FPS = 240
# Only keyframes, at a constant quantizer. The ground moves too far between frames to repay a motion search.
_ENCODER_OPTIONS = {"g": "1", "qp": "34"}
_SPEED_COLOR = (255, 255, 255)
_WARNING_COLOR = (60, 60, 255)
_WARNING_FRAME_COUNT = 5
_BATCH_SIZE = 64


class AnnotatedFrame(NamedTuple):
    """A frame, and the values to draw on it."""

    image: BgrImage
    reference_steering: float | None = None
    predicted_steering: float | None = None
    speed: float | None = None
    is_departure: bool = False
    path: FloatArray | None = None

    @classmethod
    def from_step(cls, step: RolloutStep, path: FloatArray | None = None) -> "AnnotatedFrame":
        return cls(decode_bgr(step.frame), step.reference_steering, step.steering, step.speed, step.is_departure, path)


class FrameSource(NamedTuple):
    """The center frames to show, and the recording that they belong to, if any."""

    paths: list[str]
    rig: Rig
    invalid_images: InvalidImages
    recording: Recording | None = None

    @property
    def fps(self) -> float:
        """The recorded frame rate, from the log or from the frames' names."""
        if self.recording:
            intervals = np.diff(self.recording.seconds)
        else:
            timestamps = map(parse_filename_timestamp, self.paths)
            intervals = np.diff([seconds for seconds in timestamps if seconds is not None])
        intervals = intervals[intervals > 0]
        return min(_MAX_FPS, 1 / float(np.median(intervals))) if len(intervals) else _DEFAULT_FPS

    def annotate_recorded_frames(self, model: SteeringModel | None) -> Iterator[AnnotatedFrame]:
        """Yields each frame with the recorded steering and speed, and with the outputs of `model`."""
        outputs = model.predict(self.paths) if model else {}
        for row, path in enumerate(self.paths):
            frame = AnnotatedFrame(
                read_bgr(path, self.rig.frame_size),
                predicted_steering=outputs["steering"][row] if outputs else None,
                path=outputs["path"][row] if "path" in outputs else None,
            )
            if self.recording:
                speed = self.recording.speed[row]
                frame = frame._replace(
                    reference_steering=self.recording.steering[row], speed=None if np.isnan(speed) else speed
                )
            yield frame

    def annotate_replayed_frames(self, model: SteeringModel) -> Iterator[AnnotatedFrame]:
        """Returns what `model` sees as it drives the replay, at each segment's median recorded speed."""
        segments = find_replay_segments(self.recording) if self.recording else []
        if not segments:
            raise UserError("--replay needs a recording with a log, in which the car moves")
        environments = [
            ReplayEnvironment(segment, float(np.median(segment.recording.speed[segment.rows]))) for segment in segments
        ]
        steps = run_rollout(environments, make_policy(model), keeps_all_frames=True).steps
        if not (model.card and model.card.path_step_meters):
            return map(AnnotatedFrame.from_step, steps)
        return map(AnnotatedFrame.from_step, steps, model.predict([step.frame for step in steps])["path"])


def load_frame_source(
    sources: Sequence[str], config: CalibrationConfig, model: SteeringModel | None, reads_side_cameras: bool = False
) -> FrameSource:
    """Reads `sources`: recordings, or one directory of frames. They must have the frame shape of `model`.

    Only a replay needs `reads_side_cameras`, which triples the frames to validate.
    """
    if len(sources) == 1 and sources[0] != BUILTIN and not find_logs(directory := resolve_existing_path(sources[0])):
        paths, invalid_images = _list_frames(directory)
        rig = SIMULATOR_RIG.resize_frame(*decode_bgr(read_image_bytes(paths[0])).shape[:2])
        if model:
            validate_frame_shape(model, rig, sources[0])
        return FrameSource(paths, config.rig_flags.apply_overrides(model.rig if model else rig), invalid_images)
    # A log that its frames contradict is accepted, because a video shows what is wrong with it.
    recording = load_dataset(sources, config, reads_side_cameras=reads_side_cameras).recording.select_usable()
    if model:
        for log_name, rig in recording.rigs.items():
            validate_frame_shape(model, rig, log_name)
    return FrameSource(list(recording.images[:, CENTER]), recording.rig, recording.invalid_images, recording)


def add_saliency(frames: Iterable[AnnotatedFrame], model: SteeringModel) -> Iterator[AnnotatedFrame]:
    """Tints `frames` by the saliency of `model`. Raises UserError if its activations are not accessible."""
    remaining = iter(frames)
    while batch := list(islice(remaining, _BATCH_SIZE)):
        activations = model.compute_activations([encode_jpeg(frame.image) for frame in batch])
        if not (activations and model.card):
            raise UserError(f"--saliency needs a Roadcraft export of a network with convolutions; got {model.path}")
        for frame, mask in zip(batch, compute_saliency_masks(activations), strict=True):
            yield frame._replace(image=draw_saliency(frame.image, mask, model.rig, model.card.crop_rows))


def write_annotated_video(
    path: Path, frames: Iterable[AnnotatedFrame], rig: Rig, fps: float, expected_count: int | None = None
) -> int:
    """Writes `frames` to an MP4 file and returns their count. `expected_count` is the progress bar's total."""
    width = min(max(rig.width, _MIN_VIDEO_WIDTH), _MAX_VIDEO_WIDTH) // 2 * 2  # H.264 needs even sides.
    size = (width, round(width * rig.height / rig.width / 2) * 2)
    frame_count = 0
    warning_end = 0
    with write_output(path) as staging_path, open_frame_counter("Writing", expected_count) as frame_counter:
        with open_video_writer(staging_path, size, fps, encoder_options=_ENCODER_OPTIONS) as write_frame:
            for frame_count, frame in enumerate(frames, start=1):
                if frame.is_departure:
                    warning_end = frame_count + _WARNING_FRAME_COUNT
                write_frame(_draw_annotations(frame, rig, size, shows_warning=frame_count < warning_end))
                frame_counter.update()
        append_stamp(staging_path)
    return frame_count


def _draw_annotations(frame: AnnotatedFrame, rig: Rig, size: tuple[int, int], shows_warning: bool) -> BgrImage:
    image: Any = cv2.resize(frame.image, size)
    captions = []  # (text, color, width in pixels)
    if frame.speed is not None and not rig.profile.is_scale_normalized:
        captions.append((f"{frame.speed:.0f} mph", _SPEED_COLOR, 75))
    if frame.path is not None:
        draw_predicted_path(image, rig, frame.path)
    arcs = (
        ("reference", frame.reference_steering, REFERENCE_COLOR),
        ("model", frame.predicted_steering, PREDICTED_COLOR),
    )
    for label, steering, color in arcs:
        if steering is not None:
            draw_steering_arc(image, rig, steering, color)
            captions.append((f"{label} {steering:+.2f}", color, 145))
    if shows_warning:
        captions.append(("off the road", _WARNING_COLOR, 100))
    if captions:
        image[:24] //= 4
    left = 10
    for text, color, width in captions:
        cv2.putText(image, text, (left, 17), cv2.FONT_HERSHEY_SIMPLEX, 0.48, color, 1, cv2.LINE_AA)
        left += width
    return image


def _list_frames(directory: Path) -> tuple[list[str], InvalidImages]:
    """Returns the valid center frames in `directory` in natural order, and the invalid ones."""
    paths = [
        path
        for path in walk_files(directory, 0)
        if path.lower().endswith((".jpg", ".jpeg", ".png")) and not Path(path).name.startswith(("left_", "right_"))
    ]
    if not paths:
        raise UserError(f"{directory} has neither a driving_log.csv nor frames")
    paths.sort(key=lambda path: (len(path), path))  # 9.jpg comes before 10.jpg.
    causes = {path: cause for path, cause in zip(paths, check_frames(paths), strict=True) if cause}
    invalid_images = InvalidImages(len(paths), causes)
    invalid_images.validate_limit()
    return [path for path in paths if path not in causes], invalid_images

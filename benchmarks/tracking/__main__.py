"""Compares the tracker with ByteTrack, on the same detections of real video.

python -m benchmarks.tracking --bytetrack=VENV VIDEO_OR_FRAME_DIRECTORY...

labels.json has the model-labelled signs of these inputs, by name, from GitHub repositories:

    MVI_1049.avi                    hoanglehaithanh/Traffic-Sign-Detection
    streetVid.mp4                   cantfindname/ML_TrafficDetection
    traffic_sign_detection_POV ...  dctian/DeepPiCar, driver/data
    scene_0 to scene_13             carstendroesser/sign-detection at fc90a5ac, sample_frames

A sign has its center in some frames, as (frame index, x, y) in fractions of the frame. Its class id is -1 for an
unknown kind, and null for a supplementary plate or a sign seen from the side, which is not scored.
"""

import hashlib
import json
import math
import pickle
import subprocess
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from benchmarks.measure import SHIPPED_EXPORTS
from benchmarks.peers.donkeycar import build_script_command
from pipeline.evaluation.exported_model import ExportedModel
from roadcraft.boxes import compute_centers
from roadcraft.cli import run_command
from roadcraft.flags import option, positional
from roadcraft.video import VideoReader
from serving import repository
from serving.integrity import compute_checksums
from serving.scenes import DEFAULT_MIN_CONFIDENCE, apply_threshold, unpack_detections
from serving.tracking import UNKNOWN_CLASS_ID, DetectedSign, Track, TrackedSign, Tracker

_LABELS = json.loads(Path(__file__).with_name("labels.json").read_text())
# The dash camera's frames have no times. This rate is estimated from the distance driven between them.
_DASH_CAMERA_FPS = 3
_MAX_FPS = 30
# The rate at which a slow computer processes a live source.
_SKIPPING_FPS = 5
_MAX_CENTER_DISTANCE = 0.045  # a fraction of the frame's width
_OUTCOMES = ("once", "missed", "duplicates", "wrong class", "class not given", "false")


@dataclass(frozen=True)
class TrackingConfig:
    """The flags of `python -m benchmarks.tracking`."""

    model: str = option(str(SHIPPED_EXPORTS / "scenes"), "The scene model.")
    bytetrack: str = option("", "A virtual environment with the package `trackers`.")
    cache_directory: str = option("runs/tracking", "Directory that caches the detections.")
    verbose: bool = option(False, "List the errors of Roadcraft's tracker.")
    paths: tuple[str, ...] = positional()


class Clip(NamedTuple):
    """The detections of one video, by frame index."""

    name: str
    size: tuple[int, int]
    fps: float
    frames: dict[int, list[DetectedSign]]

    def skip_frames(self, max_fps: float) -> "Clip":
        step = max(1, round(self.fps / max_fps))
        return self._replace(frames={index: signs for index, signs in self.frames.items() if index % step == 0})


def _read_frames(path: Path) -> tuple[tuple[int, int], float, dict[int, bytes]]:
    """Returns the size, the frame rate and the encoded frames by index. A directory's are named CLIP_INDEX.jpg."""
    if not path.is_dir():
        reader = VideoReader(path)
        step = max(1, round(reader.fps / _MAX_FPS))
        frames = {index: frame.encode_jpeg() for index, frame in enumerate(reader.read_frames()) if index % step == 0}
        return reader.size, reader.fps, frames
    frames = {}
    index = -1
    previous_number = math.inf
    for _, number, frame_path in sorted((*map(int, file.stem.split("_")), file) for file in path.glob("*.jpg")):
        index += int(max(1, number - previous_number))
        previous_number = number
        frames[index] = frame_path.read_bytes()
    return Image.open(frame_path).size, _DASH_CAMERA_FPS, frames


def load_clips(config: TrackingConfig) -> Iterator[Clip]:
    """Yields the detections of each input, as `SceneClient` gives them to the tracker."""
    export = repository.resolve_export(config.model)
    model_hash = hashlib.sha256("".join(compute_checksums(export).values()).encode()).hexdigest()
    min_confidence = Tracker(DEFAULT_MIN_CONFIDENCE).min_tracking_confidence
    model = None
    for path in map(Path, config.paths):
        cache_path = Path(config.cache_directory, f"{path.name}-{model_hash[:12]}.pickle")
        if not cache_path.exists():
            model = model or ExportedModel(export)
            size, fps, images = _read_frames(path)
            outputs = model.predict_outputs(list(images.values()))
            cache_path.parent.mkdir(parents=True, exist_ok=True)
            cache_path.write_bytes(pickle.dumps((size, fps, list(images), outputs)))
        size, fps, indices, outputs = pickle.loads(cache_path.read_bytes())
        frames = {}
        for row, index in enumerate(indices):
            signs = apply_threshold(*unpack_detections(outputs, row), DEFAULT_MIN_CONFIDENCE, min_confidence)
            frames[index] = [
                DetectedSign(tuple(box.round().astype(int).tolist()), int(class_id), "", float(confidence))
                for box, class_id, confidence in zip(*signs, strict=True)
            ]
        yield Clip(path.name, size, fps, frames)


def run_tracker(clip: Clip) -> list[TrackedSign]:
    tracker = Tracker(DEFAULT_MIN_CONFIDENCE)
    signs = [sign for index, frame in clip.frames.items() for sign in tracker.update_tracks(index / clip.fps, frame)]
    return signs + tracker.flush_tracks()


def run_bytetrack(venv: str, clips: Sequence[Clip], **options: Any) -> list[list[TrackedSign]]:
    """Returns the signs of each clip. ByteTrack has no classes, so its tracks get theirs by Roadcraft's vote."""
    jobs = []
    for clip in clips:
        frames = [
            (index / clip.fps, [sign.box for sign in signs], [sign.confidence for sign in signs])
            for index, signs in clip.frames.items()
        ]
        jobs.append({"options": options | {"frame_rate": 1 / (frames[1][0] - frames[0][0])}, "frames": frames})
    command = build_script_command(venv, "bytetrack.py")
    output = subprocess.run(command, input=json.dumps(jobs), text=True, check=True, stdout=subprocess.PIPE).stdout
    results = []
    for clip, frame_track_ids in zip(clips, json.loads(output), strict=True):
        tracks: dict[int, Track] = {}
        for (index, signs), track_ids in zip(clip.frames.items(), frame_track_ids, strict=True):
            for sign, track_id in zip(signs, track_ids, strict=True):
                if track_id >= 0:
                    track = tracks.setdefault(track_id, Track(index / clip.fps, sign))
                    track.add_detection(index / clip.fps, sign, sign.confidence >= DEFAULT_MIN_CONFIDENCE)
        results.append([track.summarize() for track in tracks.values() if track.max_hit_streak])
    return results


def _compute_distance(clip: Clip, sign: TrackedSign, centers: list[list[float]]) -> float:
    """Returns the distance, in frame widths, between `sign` and a labeled sign in the same frame."""
    indices, *coordinates = np.transpose(centers)
    index = round(sign.time * clip.fps)
    if not indices[0] <= index <= indices[-1]:
        return math.inf
    center = np.multiply([np.interp(index, indices, values) for values in coordinates], clip.size)
    return math.dist(center, compute_centers(np.array(sign.box))) / clip.size[0]


def score_signs(clip: Clip, signs: Sequence[TrackedSign]) -> Iterator[tuple[str, object]]:
    """Yields (outcome, subject) pairs. Each reported sign is matched to the nearest labeled one."""
    labels = _LABELS[clip.name]
    matches = defaultdict(list)
    for sign in signs:
        distances = [_compute_distance(clip, sign, label["centers"]) for label in labels]
        if min(distances) > _MAX_CENTER_DISTANCE:
            yield "false", sign
        else:
            matches[int(np.argmin(distances))].append(sign)
    for label_index, label in enumerate(labels):
        if label["class_id"] is None:
            continue
        matched_signs = matches[label_index]
        if len(matched_signs) <= 1:
            yield ("once" if matched_signs else "missed"), label
        yield from (("duplicates", sign) for sign in matched_signs[1:])
        for sign in matched_signs:
            if sign.class_id != label["class_id"]:
                yield ("class not given" if sign.class_id == UNKNOWN_CLASS_ID else "wrong class"), sign


def main(config: TrackingConfig) -> None:
    clips = list(load_clips(config))
    videos = [clip for clip in clips if clip.fps > _DASH_CAMERA_FPS]
    groups = {
        f"Videos at {_MAX_FPS} fps": videos,
        f"Videos at {_SKIPPING_FPS} fps": [clip.skip_frames(_SKIPPING_FPS) for clip in videos],
        "Dash camera": [clip for clip in clips if clip.fps <= _DASH_CAMERA_FPS],
    }
    # Roadcraft's thresholds and its 1.5 s of occlusion, and boxes that are enlarged for signs that move fast.
    adapted_options = {
        "track_activation_threshold": DEFAULT_MIN_CONFIDENCE,
        "high_conf_det_threshold": DEFAULT_MIN_CONFIDENCE,
        "lost_track_buffer": 45,
        "buffer_ratio": 1,
    }
    for group_name, group in groups.items():
        results = {"Roadcraft": list(map(run_tracker, group))}
        if config.bytetrack:
            results["ByteTrack, defaults"] = run_bytetrack(config.bytetrack, group)
            results["ByteTrack, adapted"] = run_bytetrack(config.bytetrack, group, **adapted_options)
        sign_count = sum(label["class_id"] is not None for clip in group for label in _LABELS[clip.name])
        print(f"{group_name}, {sign_count} signs")
        for tracker_name, clip_signs in results.items():
            counts = Counter[str]()
            for clip, signs in zip(group, clip_signs, strict=True):
                for outcome, subject in score_signs(clip, signs):
                    counts[outcome] += 1
                    if config.verbose and tracker_name == "Roadcraft" and outcome != "once":
                        print(f"    {clip.name}: {outcome}: {subject}")
            print(f"  {tracker_name:22}{', '.join(f'{outcome} {counts[outcome]}' for outcome in _OUTCOMES)}")


if __name__ == "__main__":
    run_command(main, TrackingConfig())

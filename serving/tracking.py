"""Tracks signs across the frames of a video, so that each sign is reported once."""

import math
import statistics
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

UNKNOWN_CLASS_ID = -1
UNKNOWN_LABEL = "Unknown sign"

# A sign may be occluded for this long, by a wiper or a passing van.
_MAX_OCCLUSION_SECONDS = 1.5
# A track is confirmed by confident detections in consecutive frames for this long. Flicker is a false positive.
_CONFIRMATION_SECONDS = 0.1
_MAX_CONFIRMATION_HITS = 3
# No class corroborates a sign of an unknown kind, so from this frame rate on, one detection does not confirm it.
_MIN_FPS_FOR_TWO_UNKNOWN_HITS = 3
# The frame rate is measured over this many frames, because that of a live source depends on how many are skipped.
_FRAME_RATE_WINDOW = 100
# A sign that was unknown in at least this many frames needs as many detections of one class to be given that class.
_MIN_CLASS_HITS = 3
# A detection with this fraction of the confidence threshold still continues an existing track.
_TRACKING_CONFIDENCE_FRACTION = 0.2

# The gate is the maximum distance of a detection from a track's predicted center, in multiples of the sign's size.
# It grows with the time since the last detection, and faster while the track's velocity is unknown.
_BASE_GATE = 1.5
_GATE_GROWTH_PER_SECOND = 2.0
_NEW_TRACK_GATE_GROWTH_PER_SECOND = 15.0
_MAX_GATE = 6.0
# A detection of another class, or below the confidence threshold, may continue a track only if it is very close.
_NARROW_GATE = 0.6
_NARROW_GATE_COST = 1
# A sign of an unknown kind may be of any class, but a detection of the same class is preferred.
_UNKNOWN_CLASS_COST = 0.3
# The natural logarithm of the largest size ratio between consecutive detections.
_MAX_LOG_SIZE_CHANGE = 0.5
_VELOCITY_SMOOTHING_SECONDS = 0.2
# A sign accelerates in the image as it approaches, and stops when the car does.
_VELOCITY_FACTORS = (0, 0.5, 1, 1.5, 2)


@dataclass(frozen=True)
class DetectedSign:
    """One sign in an image. `box` is (left, top, right, bottom) in the pixels of the upright, full-size image.

    A sign of an unknown kind has `UNKNOWN_CLASS_ID`, and its `confidence` is the probability that it is a sign at all.
    """

    box: tuple[int, int, int, int]
    class_id: int
    label: str
    confidence: float


@dataclass(frozen=True)
class TrackedSign(DetectedSign):
    """One sign in a video, with the box and confidence of its best detection. Times are seconds from the start."""

    time: float
    first_seen: float
    last_seen: float


class _TimedSign(NamedTuple):
    seconds: float
    sign: DetectedSign


def _compute_center(sign: DetectedSign) -> complex:
    """Returns the center of the sign's box as x + yj."""
    left, top, right, bottom = sign.box
    return complex(left + right, top + bottom) / 2


def _compute_longer_side(sign: DetectedSign) -> int:
    left, top, right, bottom = sign.box
    return max(1, right - left, bottom - top)


class Track:
    """The detections of one physical sign."""

    def __init__(self, seconds: float, sign: DetectedSign) -> None:
        self.first_seen = seconds
        self.last_seen = seconds
        self.latest_sign = sign
        self.hit_streak = 0
        self.max_hit_streak = 0
        # For each class, the number of confident detections of each size. It stays small while a car is parked.
        self._hit_counts: defaultdict[int, Counter[int]] = defaultdict(Counter)
        self._velocity = 0j  # In pixels per second.
        self._class_votes = Counter[int]()
        self._best_by_class: dict[int, _TimedSign] = {}

    @property
    def best(self) -> _TimedSign:
        """The most confident detection of the track's class."""
        return self._best_by_class[self._choose_class()]

    def summarize(self) -> TrackedSign:
        """Returns the sign to report. The track must have a confident detection."""
        seconds, sign = self.best
        return TrackedSign(**vars(sign), time=seconds, first_seen=self.first_seen, last_seen=self.last_seen)

    def _choose_class(self) -> int:
        """Returns the class with the most votes, unless the sign was more often unknown when it was as near."""
        if not self._class_votes:
            return UNKNOWN_CLASS_ID
        [(class_id, _)] = self._class_votes.most_common(1)
        class_hits = self._hit_counts[class_id]
        unknown_hits = self._hit_counts[UNKNOWN_CLASS_ID]
        mean_side = statistics.fmean(list(class_hits), list(class_hits.values()))
        near_unknown_count = sum(count for side, count in unknown_hits.items() if side >= mean_side)
        min_hit_count = max(near_unknown_count, min(_MIN_CLASS_HITS, unknown_hits.total()))
        return class_id if class_hits.total() >= min_hit_count else UNKNOWN_CLASS_ID

    def add_detection(self, seconds: float, sign: DetectedSign, is_confident: bool) -> None:
        elapsed = seconds - self.last_seen
        if elapsed > 0:
            measured_velocity = (_compute_center(sign) - _compute_center(self.latest_sign)) / elapsed
            gain = min(1, max(0.5, elapsed / _VELOCITY_SMOOTHING_SECONDS))
            self._velocity += (measured_velocity - self._velocity) * gain
        self.last_seen = seconds
        self.latest_sign = sign
        if not is_confident:
            self.hit_streak = 0
            return
        side = _compute_longer_side(sign)
        self.hit_streak += 1
        self.max_hit_streak = max(self.max_hit_streak, self.hit_streak)
        self._hit_counts[sign.class_id][side] += 1
        if sign.class_id != UNKNOWN_CLASS_ID:
            # Votes are weighted by size, because a near sign is classified more accurately than a distant one.
            self._class_votes[sign.class_id] += round(1000 * sign.confidence**2 * side)
        class_best = self._best_by_class.get(sign.class_id)
        if class_best is None or sign.confidence > class_best.sign.confidence:
            self._best_by_class[sign.class_id] = _TimedSign(seconds, sign)

    def compute_cost(self, seconds: float, sign: DetectedSign, is_confident: bool) -> float:
        """Returns the cost of assigning `sign` to this track, which is infinite outside the gate."""
        elapsed = seconds - self.last_seen
        side = _compute_longer_side(sign)
        last_side = _compute_longer_side(self.latest_sign)
        center = _compute_center(sign)
        last_center = _compute_center(self.latest_sign)
        predicted_centers = [last_center + factor * self._velocity * elapsed for factor in _VELOCITY_FACTORS]
        distance = min(abs(center - predicted) for predicted in predicted_centers) / max(side, last_side)
        log_growth = math.log(side / last_side)

        track_class_id = self._choose_class()
        is_same_class = sign.class_id in (track_class_id, self.latest_sign.class_id)
        is_other_class = not is_same_class and UNKNOWN_CLASS_ID not in (sign.class_id, track_class_id)
        if is_other_class or not is_confident:
            if distance <= _NARROW_GATE and abs(log_growth) <= _MAX_LOG_SIZE_CHANGE:
                return _NARROW_GATE_COST + distance + abs(log_growth)
            return math.inf

        has_velocity = self.last_seen > self.first_seen
        gate_growth = _GATE_GROWTH_PER_SECOND if has_velocity else _NEW_TRACK_GATE_GROWTH_PER_SECOND
        gate = min(_MAX_GATE, _BASE_GATE + gate_growth * elapsed)
        # Signs grow as they approach. A much smaller one is the next sign of the same class.
        if distance <= gate and -_MAX_LOG_SIZE_CHANGE <= log_growth <= _MAX_LOG_SIZE_CHANGE + elapsed:
            return distance + abs(log_growth) + (0 if is_same_class else _UNKNOWN_CLASS_COST)
        return math.inf


class Tracker:
    """Assigns each frame's detections to tracks, greedily by cost.

    Args:
        min_confidence: The confidence that starts a track, and that counts toward confirming it.

    Attributes:
        min_tracking_confidence: The lowest confidence of the detections that `update_tracks` should be given.
    """

    def __init__(self, min_confidence: float) -> None:
        self.min_tracking_confidence = min_confidence * _TRACKING_CONFIDENCE_FRACTION
        self._min_confidence = min_confidence
        self._tracks: list[Track] = []
        self._frame_seconds = -math.inf
        self._recent_frame_times = deque[float](maxlen=_FRAME_RATE_WINDOW)

    def update_tracks(self, seconds: float, signs: Sequence[DetectedSign]) -> list[TrackedSign]:
        """Adds the `signs` of the frame at `seconds`, and returns the signs whose tracks have expired."""
        expired = [track for track in self._tracks if self._frame_seconds - track.last_seen > _MAX_OCCLUSION_SECONDS]
        self._tracks = [track for track in self._tracks if track not in expired]
        self._frame_seconds = seconds
        self._recent_frame_times.append(seconds)

        assignments = self._assign_tracks(seconds, signs)
        for sign_index, sign in enumerate(signs):
            is_confident = sign.confidence >= self._min_confidence
            track = assignments.get(sign_index)
            if track is None and is_confident:
                track = Track(seconds, sign)
                self._tracks.append(track)
            if track is not None:
                track.add_detection(seconds, sign, is_confident)
        for track in self._tracks:
            if track.last_seen < seconds:
                track.hit_streak = 0
        return self._summarize_tracks(expired)

    def get_visible_signs(self) -> list[DetectedSign]:
        """Returns the confirmed signs of the latest frame, each with its current box and its best class so far."""
        return [
            replace(track.best.sign, box=track.latest_sign.box)
            for track in self._tracks
            if track.last_seen == self._frame_seconds and self._is_confirmed(track)
        ]

    def flush_tracks(self) -> list[TrackedSign]:
        """Ends all remaining tracks, and returns their signs."""
        signs = self._summarize_tracks(self._tracks)
        self._tracks = []
        return signs

    def _assign_tracks(self, seconds: float, signs: Sequence[DetectedSign]) -> dict[int, Track]:
        """Maps indices in `signs` to the tracks that they continue, one to one."""
        is_confident = [sign.confidence >= self._min_confidence for sign in signs]
        costs = {
            (track, sign_index): track.compute_cost(seconds, sign, is_confident[sign_index])
            for track in self._tracks
            for sign_index, sign in enumerate(signs)
        }
        assignments: dict[int, Track] = {}
        # As in ByteTrack (Zhang et al. 2022), the confident detections are assigned first.
        pairs = [pair for pair, cost in costs.items() if math.isfinite(cost)]
        for track, sign_index in sorted(pairs, key=lambda pair: (not is_confident[pair[1]], costs[pair])):
            if sign_index not in assignments and track not in assignments.values():
                assignments[sign_index] = track
        return assignments

    def _is_confirmed(self, track: Track) -> bool:
        times = self._recent_frame_times
        fps = (len(times) - 1) / (times[-1] - times[0]) if times[-1] > times[0] else 0
        # Rounding the rate first keeps floating-point error from changing the count at exactly 15 or 25 fps.
        min_hit_count = min(_MAX_CONFIRMATION_HITS, math.floor(_CONFIRMATION_SECONDS * round(fps) + 0.5))
        if track.best.sign.class_id == UNKNOWN_CLASS_ID and round(fps) >= _MIN_FPS_FOR_TWO_UNKNOWN_HITS:
            min_hit_count = max(2, min_hit_count)
        return track.max_hit_streak >= min_hit_count

    def _summarize_tracks(self, tracks: Sequence[Track]) -> list[TrackedSign]:
        return [track.summarize() for track in tracks if self._is_confirmed(track)]

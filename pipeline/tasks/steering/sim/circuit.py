"""Seeded closed circuits for the built-in track: a centerline, hills and grip."""

import math

import numpy as np
from numpy.typing import NDArray

# Training laps are recorded on the seeds below this one, and models are evaluated on those from it.
FIRST_TEST_SEED = 1000
POINT_SPACING_METERS = 0.5
MAP_MARGIN_METERS = 40

# The range of a circuit's smallest radius, in meters.
_EASY_RADIUS_RANGE = (20, math.inf)
_HARD_RADIUS_RANGE = (9, 13)
# A hairpin turns by this angle within this distance.
_HAIRPIN_RADIANS = 2.5
_HAIRPIN_METERS = 80
_MIN_ROAD_SEPARATION_METERS = 16
_SMOOTHING_STD_METERS = 10
_HARD_GRIP = 7.0
_HARD_STEERING_LAG = 0.1
_HARD_MAX_SLOPE = 0.08


class Circuit:
    """A closed road. Positions are meters on a map with x to the right and y down; headings are clockwise from x.

    A hard circuit has a hairpin, hills with blind crests, limited grip and steering lag.
    """

    def __init__(self, seed: int, is_hard: bool = False) -> None:
        self.seed = seed
        rng = np.random.default_rng([seed, 0])
        self.half_width = rng.uniform(3.6, 5)
        self.grip = _HARD_GRIP if is_hard else math.inf  # the maximum lateral acceleration, in m/s^2
        self.steering_lag = _HARD_STEERING_LAG if is_hard else 0.0  # a time constant, in seconds
        min_radius, max_radius = _HARD_RADIUS_RANGE if is_hard else _EASY_RADIUS_RANGE
        while True:
            self.points = _resample_evenly(_generate_lobed_centerline(rng) if is_hard else _generate_centerline(rng))
            tangents = np.roll(self.points, -1, axis=0) - self.points
            self.headings = np.arctan2(tangents[:, 1], tangents[:, 0])
            turns = (self.headings - np.roll(self.headings, 1) + math.pi) % math.tau - math.pi
            self.curvatures = turns / POINT_SPACING_METERS
            has_valid_radius = min_radius < 1 / np.abs(self.curvatures).max() < max_radius
            if has_valid_radius and (not is_hard or _has_valid_hairpin(self.points, turns)):
                break
        self.normals = np.stack([-np.sin(self.headings), np.cos(self.headings)], axis=1)  # pointing right
        self.length = len(self.points) * POINT_SPACING_METERS

        # The terrain is the sum of two plane waves.
        directions = rng.uniform(0, math.tau) + np.array([0, 1.3])
        wavelengths = rng.uniform(110, 170, 2)
        self._wave_vectors = math.tau / wavelengths * np.stack([np.cos(directions), np.sin(directions)])
        self._wave_amplitudes = (_HARD_MAX_SLOPE if is_hard else 0.0) * wavelengths / math.tau

    def find_nearest_point(self, position: NDArray[np.float64], previous_index: int) -> tuple[int, float]:
        """Returns the nearest point's index, which keeps counting past each lap, and the meters to its right."""
        indices = np.arange(previous_index - 10, previous_index + 40)
        displacements = position - self.points[indices % len(self.points)]
        nearest = int(np.square(displacements).sum(axis=1).argmin())
        return int(indices[nearest]), float(displacements[nearest] @ self.normals[indices[nearest] % len(self.points)])

    def compute_elevations(
        self, position: NDArray[np.float64], heading: float, distances: NDArray[np.float64]
    ) -> NDArray[np.float64]:
        """Returns the ground's height above `position` at each of `distances` straight ahead."""
        points = position + np.r_[0, distances][:, None] * (math.cos(heading), math.sin(heading))
        heights = np.sin(points @ self._wave_vectors) @ self._wave_amplitudes
        return heights[1:] - heights[0]


def generate_test_circuits(count: int, is_hard: bool = False) -> list[Circuit]:
    """Returns `count` circuits that `pipeline.record` never records."""
    return [Circuit(FIRST_TEST_SEED + index, is_hard) for index in range(count)]


def _has_valid_hairpin(points: NDArray[np.float64], turns: NDArray[np.float64]) -> bool:
    """Returns whether the road doubles back somewhere without approaching itself anywhere."""
    window = round(_HAIRPIN_METERS / POINT_SPACING_METERS)
    if np.abs(np.convolve(turns, np.ones(window))).max() < _HAIRPIN_RADIANS:
        return False
    indices = np.arange(0, len(points), 8)
    index_gaps = np.abs(indices[:, None] - indices)
    is_far_along_road = np.minimum(index_gaps, len(points) - index_gaps) > window
    distances = np.linalg.norm(points[indices, None] - points[indices], axis=-1)
    return bool(distances[is_far_along_road].min() > _MIN_ROAD_SEPARATION_METERS)


def _generate_centerline(rng: np.random.Generator) -> NDArray[np.float64]:
    """Returns a circle whose radius is perturbed by harmonics, so that it curves both ways and cannot cross itself."""
    angles = np.linspace(0, math.tau, 4000) * rng.choice([-1, 1])
    perturbation = sum(
        rng.uniform(0, 0.62) / harmonic**1.3 * np.sin(harmonic * angles + rng.uniform(0, math.tau))
        for harmonic in range(2, 7)
    )
    return rng.uniform(62, 76) * (1 + np.asarray(perturbation))[:, None] * np.stack([np.cos(angles), np.sin(angles)], 1)


def _generate_lobed_centerline(rng: np.random.Generator) -> NDArray[np.float64]:
    """Returns a centerline with a few long lobes, whose tips are smoothed into hairpins."""
    outline = _generate_centerline(rng)
    lobe_count = rng.integers(3, 5)
    angles = np.linspace(0, math.tau, len(outline))[:, None]
    scales = 1.2 + rng.uniform(0.5, 0.7) * np.sin(lobe_count * angles + rng.uniform(0, math.tau))
    points = _resample_evenly(outline * scales)
    frequencies = np.fft.rfftfreq(len(points), POINT_SPACING_METERS)
    low_pass = np.exp(-2 * (math.pi * _SMOOTHING_STD_METERS * frequencies) ** 2)
    smoothed = np.fft.irfft(np.fft.rfft(points, axis=0) * low_pass[:, None], len(points), axis=0)
    return np.concatenate([smoothed, smoothed[:1]])


def _resample_evenly(outline: NDArray[np.float64]) -> NDArray[np.float64]:
    distances = np.concatenate([[0], np.cumsum(np.hypot(*np.diff(outline, axis=0).T))])
    targets = np.linspace(0, distances[-1], round(distances[-1] / POINT_SPACING_METERS), endpoint=False)
    points = np.stack([np.interp(targets, distances, coordinates) for coordinates in outline.T], axis=1)
    return points - points.min(axis=0) + MAP_MARGIN_METERS

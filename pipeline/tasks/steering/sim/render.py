"""Renders a built-in circuit: its seeded textures, and the view of a rig's camera. Colors are BGR."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from pipeline.tasks.steering.calibration.rig import FloatArray, Rig, compute_source_maps
from pipeline.tasks.steering.sim.circuit import MAP_MARGIN_METERS, Circuit
from roadcraft.images import BgrImage

_Color = tuple[float, ...]

_PIXELS_PER_METER = 7
_SKY_VIEW_COLUMNS = 320
_SUBPIXEL_BITS = 4
_NOISE_TILE_SIZE = 256
_VERGE_COLORS = ((60, 130, 80), (70, 150, 150), (110, 160, 190), (70, 95, 125), (215, 210, 205), (45, 85, 55))
_SURFACE_COLORS = ((95, 95, 95), (60, 58, 58), (135, 140, 142), (95, 110, 118), (105, 115, 145))
_MARKING_COLORS = ((235, 235, 235), (50, 200, 225))
_BONNET_COLOR = (120, 140, 160)
_BONNET_SHIFT_PER_METER = 0.34  # in frame widths, for a camera's lateral offset
_HAZE_ROWS = 10
_ELEVATION_DISTANCES = np.geomspace(0.5, 600, 96)


class _TrackTexture:
    """A circuit's ground seen from above, and its sky panorama. Without `has_road`, the ground is bare."""

    def __init__(self, circuit: Circuit, has_road: bool) -> None:
        rng = np.random.default_rng([circuit.seed, 1])
        self._circuit = circuit
        self._rng = rng
        self._illumination = rng.uniform(0.55, 1.15) * rng.uniform(0.92, 1.08, 3)
        self.verge_color = self._illuminate(_VERGE_COLORS[rng.integers(len(_VERGE_COLORS))])
        self.haze_color = self._illuminate((225, 210, 195))

        def sample_patch_color() -> _Color:
            return tuple(np.multiply(self.verge_color, rng.uniform(0.7, 1.25, 1) + rng.normal(0, 0.05, 3)))

        width, height = ((circuit.points.max(axis=0) + MAP_MARGIN_METERS) * _PIXELS_PER_METER).astype(int)
        ground: Any = np.empty((height, width, 3), np.uint8)
        cv2.rectangle(ground, (0, 0), (width, height), self.verge_color, -1)
        self._draw_patches(ground, 250, 7, sample_patch_color)
        if has_road:
            self._draw_road(ground)
        tile_counts = (height // _NOISE_TILE_SIZE + 1, width // _NOISE_TILE_SIZE + 1)
        shading = np.tile(self._generate_noise_tile(), tile_counts)[:height, :width].copy()
        self._draw_shadows(shading)
        self.ground = np.asarray(cv2.multiply(ground, cv2.cvtColor(shading, cv2.COLOR_GRAY2BGR), scale=1 / 200))
        self.sky = self._generate_sky()

    def _illuminate(self, color: _Color) -> _Color:
        return tuple(np.clip(self._illumination * color, 0, 255).tolist())

    def _draw_band(self, ground: BgrImage, left: float, right: float, color: _Color, dash_points: int = 0) -> None:
        """Fills between two offsets from the centerline, continuously or in dashes of `dash_points` points."""
        circuit = self._circuit
        polygons = [
            (circuit.points + offset * circuit.normals) * _PIXELS_PER_METER * 2**_SUBPIXEL_BITS
            for offset in (left, right)
        ]
        if dash_points:
            starts = range(0, len(circuit.points) - dash_points, 2 * dash_points)
            dashes = [slice(start, start + dash_points + 1) for start in starts]
            polygons = [np.concatenate([polygons[0][dash], polygons[1][dash][::-1]]) for dash in dashes]
        polygons = [polygon.astype(np.int32) for polygon in polygons]
        cv2.fillPoly(ground, polygons, self._illuminate(color), cv2.LINE_AA, _SUBPIXEL_BITS)

    def _draw_road(self, ground: BgrImage) -> None:
        rng = self._rng
        half_width = self._circuit.half_width
        shoulder = half_width + rng.uniform(0.4, 1.2)
        marking_color = _MARKING_COLORS[rng.integers(len(_MARKING_COLORS))]
        self._draw_band(ground, -shoulder, shoulder, tuple(rng.uniform(165, 215) * rng.uniform(0.92, 1, 3)))
        if rng.random() < 0.4:
            self._draw_band(ground, -shoulder, shoulder, (50, 50, 200), dash_points=4)
        self._draw_band(ground, -half_width, half_width, _SURFACE_COLORS[rng.integers(len(_SURFACE_COLORS))])
        if rng.random() < 0.7:
            for offset in (-half_width + 0.3, half_width - 0.5):
                self._draw_band(ground, offset, offset + 0.2, marking_color)
        if rng.random() < 0.5:
            self._draw_band(ground, -0.08, 0.08, marking_color, dash_points=6)

    def _draw_patches(self, canvas: Any, count: int, max_radius: float, sample_color: Callable[[], Any]) -> None:
        """Draws `count` ellipses of up to `max_radius` meters on and beside the road."""
        rng = self._rng
        points = self._circuit.points
        for center in points[rng.integers(len(points), size=count)] + rng.normal(0, 1.6 * max_radius, (count, 2)):
            axes = (rng.uniform(0.1, 1, 2) * max_radius * _PIXELS_PER_METER).astype(int).tolist()
            center_pixel = (center * _PIXELS_PER_METER).astype(int).tolist()
            cv2.ellipse(canvas, center_pixel, axes, rng.uniform(0, 180), 0, 360, sample_color(), -1)

    def _generate_noise_tile(self) -> NDArray[np.uint8]:
        rng = self._rng
        size = (_NOISE_TILE_SIZE, _NOISE_TILE_SIZE)
        coarse_noise = cv2.resize(rng.normal(0, 6, (24, 24)), size)
        return np.asarray(np.clip(200 + coarse_noise + rng.normal(0, rng.uniform(5, 16), size), 0, 255), np.uint8)

    def _draw_shadows(self, shading: NDArray[np.uint8]) -> None:
        shadows = np.full_like(shading, 255)
        brightness = self._rng.uniform(120, 190)
        self._draw_patches(shadows, int(self._rng.integers(0, 60)), 5, lambda: brightness)
        cv2.multiply(shading, cv2.blur(shadows, (3, 3)), dst=shading, scale=1 / 255)

    def _generate_sky(self) -> BgrImage:
        """Returns a panorama whose last `_SKY_VIEW_COLUMNS` columns repeat its first, so that any view is a slice."""
        row_count = 64
        period = 3 * _SKY_VIEW_COLUMNS
        gradient = np.array([[self._illuminate((215, 150, 95))], [self.haze_color]], np.uint8)
        sky = cv2.resize(gradient, (period + _SKY_VIEW_COLUMNS, row_count))
        angles = np.arange(period + _SKY_VIEW_COLUMNS) / period * math.tau
        for max_height, haze in ((26, 0.65), (12, 0.35)):
            ridge = sum(
                np.sin(harmonic * angles + self._rng.uniform(0, math.tau)) / harmonic**0.7
                for harmonic in (2, 3, 7, 13, 29)
            )
            is_hill = np.arange(row_count)[:, None] > row_count - max_height * (0.5 + 0.35 * np.asarray(ridge))
            sky[is_hill] = np.multiply(self.haze_color, haze) + np.multiply(self.verge_color, 0.8 * (1 - haze))
        return np.asarray(sky, np.uint8)


class Renderer:
    """Renders `circuit` through the cameras of `rig`. Without `has_road`, it shows only bare ground."""

    def __init__(self, circuit: Circuit, rig: Rig, has_road: bool = True) -> None:
        self._circuit = circuit
        self._rig = rig
        self._texture = _TrackTexture(circuit, has_road)
        self._pinhole_rig = rig
        if rig.barrel:
            # A distorted view is resampled from a larger, level pinhole view.
            side = round(5 * rig.focal_length)
            self._pinhole_rig = replace(rig, width=side, height=side, bonnet_row=side, horizon_row=side / 2, barrel=0)
            [self._distortion_map] = compute_source_maps(self._undistort_pixels, (0, rig.width), (0, rig.height))
        columns = np.arange(self._pinhole_rig.width) + 0.5
        rows = np.arange(self._pinhole_rig.height)[:, None] + 0.5
        right, down, ahead = self._pinhole_rig.unproject_pixel(columns, rows)
        # Per meter ahead: how far right each pixel's ray goes, and how far down each row's.
        self._right_slopes = (right / ahead).astype(np.float32)
        self._down_slopes = (down / ahead)[:, 0]

    def render_view(self, position: NDArray[np.float64], heading: float, camera: int = 0) -> BgrImage:
        """Returns the frame of `camera` on a car at `position` with `heading`."""
        rig = self._rig
        camera_offset = rig.camera_offsets[camera]
        frame = self._render_pinhole_view(position, heading, camera_offset)
        if rig.barrel:
            frame = cv2.remap(frame, self._distortion_map, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)  # type: ignore[call-overload]
        if rig.bonnet_row < rig.height:
            center = (round(rig.width * (0.5 - _BONNET_SHIFT_PER_METER * camera_offset)), rig.height + 8)
            axes = (round(0.39 * rig.width), rig.height + 6 - rig.bonnet_row)
            cv2.ellipse(frame, center, axes, 0, 0, 360, _BONNET_COLOR, -1)
        return frame

    def compute_ground_distances(self, position: NDArray[np.float64], heading: float) -> FloatArray:
        """Returns the meters ahead at which each row below the skyline meets the ground, which has no cross slope."""
        distances = _ELEVATION_DISTANCES
        elevations = self._circuit.compute_elevations(position, heading, distances)
        # The car pitches with the slope under it, and a crest occludes what lies behind it.
        heights = self._rig.camera_height - elevations + elevations[0] / distances[0] * distances
        slopes = np.minimum.accumulate(heights / distances)
        first_row = np.clip(np.searchsorted(self._down_slopes, slopes[-1]), 1, len(self._down_slopes) - 1)
        inverse_distances = np.interp(self._down_slopes[first_row:], slopes[::-1], 1 / distances[::-1])
        return 1 / inverse_distances.astype(np.float32)[:, None]

    def _undistort_pixels(self, columns: FloatArray, rows: FloatArray) -> tuple[Any, Any]:
        right, down, ahead = self._rig.unproject_pixel(columns, rows)
        return self._pinhole_rig.project_ray(right, down, np.maximum(ahead, 0.05))

    def _render_pinhole_view(self, position: NDArray[np.float64], heading: float, camera_offset: float) -> BgrImage:
        texture = self._texture
        rig = self._pinhole_rig
        frame = np.empty((rig.height, rig.width, 3), np.uint8)
        ahead = self.compute_ground_distances(position, heading) * _PIXELS_PER_METER
        skyline_row = rig.height - len(ahead)

        period = texture.sky.shape[1] - _SKY_VIEW_COLUMNS
        column_count = min(_SKY_VIEW_COLUMNS, round(rig.width / rig.focal_length * period / math.tau))
        first_column = int(heading % math.tau / math.tau * period)
        sky = texture.sky[:, first_column : first_column + column_count]
        cv2.resize(sky, (rig.width, skyline_row), dst=frame[:skyline_row])

        cosine = math.cos(heading)
        sine = math.sin(heading)
        x, y = ((position + camera_offset * np.array([-sine, cosine])) * _PIXELS_PER_METER).tolist()
        right = self._right_slopes[skyline_row:] * ahead
        map_x = x + ahead * cosine - right * sine
        map_y = y + ahead * sine + right * cosine
        ground = frame[skyline_row:]
        cv2.remap(texture.ground, map_x, map_y, cv2.INTER_LINEAR, dst=ground, borderValue=texture.verge_color)

        # Haze hides the aliasing of distant ground, where one pixel covers many of the texture's.
        distant_rows: Any = ground[:_HAZE_ROWS]
        haze = np.geomspace(0.6, 0.03, _HAZE_ROWS, dtype=np.float32)[: len(distant_rows), None, None]
        distant_rows[:] = distant_rows * (1 - haze) + np.array(texture.haze_color, np.float32) * haze
        return frame

"""The rig: a vehicle and its cameras, and the projection between the ground and their pixels.

Pixel coordinates are continuous: a frame spans 0 to its width and 0 to its height. Right is positive throughout.
Methods that take `xp` accept NumPy arrays or TensorFlow tensors, given the matching module.
"""

import enum
import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from types import ModuleType
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from roadcraft.images import BgrImage

METERS_PER_SECOND_PER_MPH = 0.44704

FloatArray = NDArray[Any]
# Maps a new view's columns [1, 1, c] and rows [1, r, 1] to the source columns and rows of n images, each [n, r, c].
PixelMapping = Callable[[NDArray[np.float32], NDArray[np.float32]], tuple[Any, Any]]

# Two measurements of one rig agree to within these: a fraction of the frame's height, and a ratio of scales.
_HORIZON_TOLERANCE = 0.04
_SCALE_TOLERANCE = 1.4
# The simulator's car steers toward a point this far ahead. Any driver looks at least this many seconds ahead, and
# further if the steering is delayed.
_LOOKAHEAD_METERS = 7.0
_LOOKAHEAD_SECONDS = 0.7
_LENGTH_FIELDS = ("camera_height", "left_camera", "right_camera", "wheelbase")
# `compute_source_maps` evaluates a mapping on a grid of this spacing in pixels, and interpolates between.
_GRID_COLUMN_STEP = 8
_GRID_ROW_STEP = 4


class Pose(NamedTuple):
    """A virtual camera relative to a real one, and a deformation of the road that it sees."""

    offset: Any = 0.0  # meters to the right
    yaw: Any = 0.0  # radians to the right
    curvature: Any = 0.0  # added to the road, in 1/meters to the right
    lateral_scale: Any = 1.0  # the factor by which the ground is stretched sideways


@dataclass(frozen=True)
class VehicleProfile:
    """The thresholds and choices that differ between a full-size car and a model car. The defaults are full size."""

    # Whether lengths are scaled to the simulator's camera height, so that they are not real meters or mph.
    is_scale_normalized: bool = False
    is_on_board: bool = False  # whether its model runs on the vehicle, and not behind a server
    # Distances along the road, as a fraction of those at which the same events happen to a full-size car.
    longitudinal_scale: float = 1.0
    min_steering_correlation: float = 0.45  # between predicted and observed turning, for a valid calibration
    rig_tolerance_factor: float = 1.0
    validation_block_rows: int = 150
    detects_crashes: bool = True  # a speed that is inferred from frames drops abruptly at every stop
    min_moving_mph: float = 2.0 / METERS_PER_SECOND_PER_MPH
    min_segment_meters: float = 60.0  # for closed-loop evaluation
    test_speeds_mph: tuple[float, ...] | None = None  # None derives them from the recording
    # The driver's own steering oscillation is allowed if the track itself may alternate that quickly.
    allows_driver_oscillation: bool = False


class RigQuantity(enum.Enum):
    """A property of a rig that a model depends on."""

    FRAME_SHAPE = enum.auto()
    HORIZON_ROW = enum.auto()
    ROAD_SCALE = enum.auto()
    TURN_SCALE = enum.auto()
    CURVATURE_SCALE = enum.auto()


class RigDifference(NamedTuple):
    """The first quantity in which two rigs differ. A frame shape is a width and a height."""

    quantity: RigQuantity
    value: Any
    other_value: Any


@dataclass(frozen=True)
class Rig:
    """A vehicle and its cameras. The defaults are fitted to recordings from Udacity's simulator."""

    width: int = 320
    height: int = 160
    bonnet_row: int = 136  # the first row that the vehicle itself occludes
    focal_length: float = 138.6  # pixels
    horizon_row: float = 60.5  # of a level road
    camera_height: float = 1.3  # meters above the road
    left_camera: float = 0.806  # meters from the center camera
    right_camera: float = 0.825
    wheelbase: float = 2.7  # meters
    full_lock: float = 25.0  # degrees that the wheels turn at a steering value of 1
    steering_trim: float = 0.0  # the steering value at which the vehicle goes straight
    steering_delay: float = 0.0  # seconds from a steering value to the turn that it causes
    barrel: float = 0.0  # lens distortion in the division model: 0 for none, about a third for a fisheye
    # The typical mph after scale normalization, which calibration sets for a vehicle of unknown or model size.
    nominal_speed: float = 0.0

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> "Rig":
        """Returns the rig that a card stores."""
        return cls(**{"nominal_speed" if name == "pace" else name: value for name, value in values.items()})

    def to_json(self) -> dict[str, Any]:
        """Returns the fields under the keys that cards and --json use."""
        return {"pace" if name == "nominal_speed" else name: value for name, value in asdict(self).items()}

    @cached_property
    def profile(self) -> VehicleProfile:
        """The model car's profile if calibration set `nominal_speed`, and otherwise the full-size one."""
        if not self.nominal_speed > 0:
            return VehicleProfile()
        meters_per_second = self.nominal_speed * METERS_PER_SECOND_PER_MPH
        lookahead_seconds = max(_LOOKAHEAD_SECONDS, _LOOKAHEAD_SECONDS / 2 + 1.7 * self.steering_delay)
        scale = min(max(meters_per_second * lookahead_seconds / _LOOKAHEAD_METERS, 0.35), 1.5)
        return VehicleProfile(
            is_scale_normalized=True,
            is_on_board=True,
            longitudinal_scale=scale,
            min_steering_correlation=0.65,  # The lens and the speed are fitted too.
            rig_tolerance_factor=2.0,
            validation_block_rows=300,  # Its frame rate is twice the simulator's.
            detects_crashes=False,
            min_moving_mph=0.2 * self.nominal_speed,
            min_segment_meters=6 * meters_per_second,
            test_speeds_mph=(self.nominal_speed, 0.75 * self.nominal_speed),
            allows_driver_oscillation=True,
        )

    @property
    def frame_size(self) -> tuple[int, int]:
        return self.height, self.width

    @property
    def max_curvature_distance(self) -> float:
        """The meters ahead at which added curvature ends, because further away it would smear the horizon."""
        return 25 * self.profile.longitudinal_scale

    @property
    def camera_offsets(self) -> NDArray[np.float64]:
        """The meters to the right of the center, left and right cameras, in the order of a log's columns."""
        return np.array([0, -self.left_camera, self.right_camera])

    @property
    def camera_spacing(self) -> float:
        return (self.left_camera + self.right_camera) / 2

    @property
    def steering_gain(self) -> float:
        """The curvature per unit of steering, near straight ahead."""
        return math.radians(self.full_lock) / self.wheelbase

    @property
    def road_scale(self) -> float:
        """Focal length times camera height, in frame widths. Frames determine only this product and `turn_scale`."""
        return self.focal_length * self.camera_height / self.width

    @property
    def turn_scale(self) -> float:
        """The frame widths by which the view turns per meter and unit of steering."""
        return self.focal_length * self.steering_gain / self.width

    @property
    def angle_scale(self) -> float:
        """The factor on a yaw of the simulator's rig that moves this rig's frame by the same fraction of its width.

        A model car's track is the simulator's compressed lengthwise instead, which makes every angle sharper.
        """
        if self.profile.is_scale_normalized:
            return 1 / self.profile.longitudinal_scale
        return (Rig.focal_length / Rig.width) / (self.focal_length / self.width)

    def scale_to_camera_height(self, camera_height: float) -> "Rig":
        """Returns the rig with every length and its speed scaled, which leaves its frames unchanged."""
        scaled: dict[str, Any] = {
            name: getattr(self, name) * camera_height / self.camera_height
            for name in (*_LENGTH_FIELDS, "nominal_speed")
        }
        return replace(self, **scaled)

    def round_values(self) -> "Rig":
        """Returns the rig with Python numbers of three decimal places."""
        return Rig(**{name: round(np.asarray(value).item(), 3) for name, value in asdict(self).items()})

    def resize_frame(self, height: int, width: int) -> "Rig":
        """Returns the rig with the same horizontal field of view on frames of another size."""
        return replace(
            self,
            width=width,
            height=height,
            bonnet_row=round(self.bonnet_row * height / self.height),
            focal_length=self.focal_length * width / self.width,
            horizon_row=self.horizon_row * height / self.height,
        )

    def compute_curvature(self, steering: Any) -> Any:
        """Returns the path's curvature in 1/meters for a steering value, by the bicycle model."""
        return np.tan((steering - self.steering_trim) * math.radians(self.full_lock)) / self.wheelbase

    def compute_steering(self, xp: ModuleType, curvature: Any) -> Any:
        """Returns the steering value for `curvature`: the inverse of `compute_curvature`."""
        return xp.atan(curvature * self.wheelbase) / math.radians(self.full_lock) + self.steering_trim

    def has_shape_of(self, other: "Rig") -> bool:
        return abs(self.width / self.height - other.width / other.height) < 0.02

    def find_difference(self, other: "Rig", tolerance: float = 1) -> RigDifference | None:
        """Returns what a model for one rig would find different on the other. `tolerance` scales the thresholds."""
        if not self.has_shape_of(other):
            return RigDifference(RigQuantity.FRAME_SHAPE, (self.width, self.height), (other.width, other.height))
        tolerance *= max(self.profile.rig_tolerance_factor, other.profile.rig_tolerance_factor)
        horizon_row = self.horizon_row * other.height / self.height
        if abs(horizon_row - other.horizon_row) > tolerance * _HORIZON_TOLERANCE * other.height:
            return RigDifference(RigQuantity.HORIZON_ROW, horizon_row, other.horizon_row)
        road_scales = other.width * np.array([self.road_scale, other.road_scale])
        turn_scales = other.width * np.array([self.turn_scale, other.turn_scale])
        scales = {RigQuantity.ROAD_SCALE: road_scales, RigQuantity.TURN_SCALE: turn_scales}
        if self.profile.is_scale_normalized or other.profile.is_scale_normalized:
            # Without real meters, only the apparent curvature of the road for a steering value is comparable.
            scales = {RigQuantity.CURVATURE_SCALE: road_scales * turn_scales}
        for quantity, (value, other_value) in scales.items():
            if abs(math.log(value / other_value)) > tolerance * math.log(_SCALE_TOLERANCE):
                return RigDifference(quantity, value, other_value)
        return None

    def unproject_pixel(self, column: Any, row: Any) -> tuple[Any, Any, Any]:
        """Returns a pixel's ray as (right, down, ahead), in axes that are level with the road."""
        sine, cosine = self._compute_pitch_rotation()
        right = (column - self.width / 2) / self.focal_length
        down = (row - self.height / 2) / self.focal_length
        depth = 1 - self.barrel * (right * right + down * down) if self.barrel else 1
        return right, down * cosine + depth * sine, depth * cosine - down * sine

    def project_ray(self, right: Any, down: Any, ahead: Any) -> tuple[Any, Any]:
        """Returns the column and the row of a ray: the inverse of `unproject_pixel`."""
        sine, cosine = self._compute_pitch_rotation()
        camera_down = down * cosine - ahead * sine
        depth = ahead * cosine + down * sine
        if self.barrel:
            depth = (depth + (depth * depth + 4 * self.barrel * (right * right + camera_down * camera_down)) ** 0.5) / 2
        scale = self.focal_length / depth
        return self.width / 2 + right * scale, self.height / 2 + camera_down * scale

    def find_source_pixel(self, xp: ModuleType, column: Any, row: Any, pose: Pose) -> tuple[Any, Any]:
        """Returns the real camera's pixel that shows what a camera at `pose` sees at `column` and `row`.

        Everything below the horizon is assumed to be flat ground, and everything above it to be at infinity.
        """
        ray_right, down, ray_ahead = self.unproject_pixel(column, row)
        sine = xp.sin(pose.yaw)
        cosine = xp.cos(pose.yaw)
        right = ray_right * cosine + ray_ahead * sine
        ahead = ray_ahead * cosine - ray_right * sine
        clamped_ahead = xp.maximum(ahead, 0.05)
        inverse_depth = xp.maximum(down, 0.0) / self.camera_height
        distance = clamped_ahead / xp.maximum(inverse_depth, clamped_ahead / self.max_curvature_distance)
        right = right + pose.offset * inverse_depth - pose.curvature / 2 * distance * clamped_ahead
        # Only a wide-angle lens can project rays that point beside or behind it.
        return self.project_ray(right / pose.lateral_scale, down, ahead if self.barrel else clamped_ahead)

    def synthesize_view(self, frame: BgrImage, offset: float, yaw: float) -> BgrImage:
        """Returns `frame` as seen from `offset` meters and `yaw` radians to the right. The bonnet is not moved.

        Ground that the camera did not see takes its color from further ahead on the same line along the road. That
        continues the road's edges without a seam, from which a network could otherwise read its pose.
        """
        source_map = _compute_view_map(self, Pose(float(offset), float(yaw)))
        # OpenCV interpolates four channels almost three times as fast as three.
        bgra_frame = cv2.cvtColor(frame, cv2.COLOR_BGR2BGRA)
        bgra_view = cv2.remap(bgra_frame, source_map, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)  # type: ignore[call-overload]
        view = frame.copy()
        cv2.cvtColor(bgra_view, cv2.COLOR_BGRA2BGR, view[: self.bonnet_row])
        return view

    def _compute_pitch_rotation(self) -> tuple[float, float]:
        """Returns the sine and the cosine of the camera's downward pitch."""
        up = (self.height / 2 - self.horizon_row) / self.focal_length
        pitch = math.atan2(up, 1 - self.barrel * up**2)
        return math.sin(pitch), math.cos(pitch)


SIMULATOR_RIG = Rig()


# The tests of recovery and of synthetic views repeat a few poses on many frames.
@functools.lru_cache(maxsize=8)
def _compute_view_map(rig: Rig, pose: Pose) -> NDArray[np.float32]:
    """Returns the map for `cv2.remap` with which `Rig.synthesize_view` computes the rows above the bonnet."""
    center_column = rig.width / 2

    def map_pixels(columns: FloatArray, rows: FloatArray) -> tuple[Any, Any]:
        source_columns, source_rows = rig.find_source_pixel(np, columns, rows, pose)
        # Lines along the road meet at the vanishing point, so a source outside the frame moves toward that.
        right = source_columns - center_column
        down = source_rows - rig.horizon_row
        column_scale = (center_column - 0.5) / np.maximum(np.abs(right), 1e-3)
        row_scale = (rig.bonnet_row - 0.5 - rig.horizon_row) / np.maximum(down, 1e-3)
        scale = np.minimum(1, np.minimum(column_scale, row_scale))
        return center_column + right * scale, rig.horizon_row + down * scale

    return compute_source_maps(map_pixels, (0, rig.width), (0, rig.bonnet_row))[0]


def compute_source_maps(mapping: PixelMapping, columns: tuple[int, int], rows: tuple[int, int]) -> NDArray[np.float32]:
    """Returns maps for `cv2.remap`, [n, rows, columns, 2], of a smooth `mapping` over the given (first, end) ranges."""

    def compute_cell_centers(first: int, end: int, step: int) -> NDArray[np.float32]:
        # There is a spare cell on each side, because `cv2.resize` does not extrapolate.
        return (first + (np.arange(math.ceil((end - first) / step) + 2) - 0.5) * step).astype(np.float32)

    grid_columns = compute_cell_centers(*columns, _GRID_COLUMN_STEP)[None, None]
    grid_rows = compute_cell_centers(*rows, _GRID_ROW_STEP)[None, :, None]
    # OpenCV puts a pixel's center at an integer, and a rig half a pixel further.
    coarse = np.stack(np.broadcast_arrays(*mapping(grid_columns, grid_rows)), axis=-1, dtype=np.float32) - 0.5
    fine: Any = cv2.resize(coarse.reshape(-1, *coarse.shape[2:]), None, fx=_GRID_COLUMN_STEP, fy=_GRID_ROW_STEP)
    fine = fine.reshape(len(coarse), -1, *fine.shape[1:])
    end_row = _GRID_ROW_STEP + rows[1] - rows[0]
    end_column = _GRID_COLUMN_STEP + columns[1] - columns[0]
    return fine[:, _GRID_ROW_STEP:end_row, _GRID_COLUMN_STEP:end_column]

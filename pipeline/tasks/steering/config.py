"""The flags of the steering task: its recipe sections, and those of `describe`, `evaluate` and the built-in track."""

from dataclasses import dataclass, replace
from typing import Any

from pipeline.recipe import magnitude_option
from pipeline.tasks.steering.calibration.rig import SIMULATOR_RIG, Rig
from roadcraft.errors import UserError
from roadcraft.flags import get_flag_values, option, section

RIG_SECTION_TITLE = "Camera and vehicle, where they differ from the measurement"
MODEL_INPUT_HELP = (
    "For a .tflite, .keras or .h5 model: its input's color space, value range and rows, as in yuv,0..1,60:135. "
    "Whatever is omitted is inferred from the recording. Add steering=45..135 for a model that steers in such units."
)

_HARD_HELP = "Use hard built-in circuits: hairpins, hills, limited grip and steering lag."
_MIN_CROP_ROWS = 8


def validate_rig(rig: Rig) -> Rig:
    """Returns `rig`, or raises UserError if it leaves too few rows of ground."""
    if not rig.horizon_row + _MIN_CROP_ROWS <= rig.bonnet_row <= rig.height:
        raise UserError(
            f"--horizon_row ({rig.horizon_row:g}) must be at least {_MIN_CROP_ROWS} rows above --bonnet_row "
            f"({rig.bonnet_row}), which must be within the frame's {rig.height} rows"
        )
    return rig


@dataclass(frozen=True)
class RigFlags:
    """Overrides for the fields of `Rig` with the same names."""

    focal_length: float | None = option(None, "The focal length in pixels.", low=10)
    horizon_row: float | None = option(None, "The row of a level road's horizon.")
    bonnet_row: int | None = option(None, "The first row that the vehicle itself occludes.", low=16)
    camera_height: float | None = option(None, "Meters from the road up to the cameras.", low=0.01)
    left_camera: float | None = option(None, "Meters from the center camera to the left one.", low=0.01)
    right_camera: float | None = option(None, "Meters from the center camera to the right one.", low=0.01)
    wheelbase: float | None = option(None, "Meters between the axles.", low=0.01)
    full_lock: float | None = option(None, "Degrees that the wheels turn at a steering value of 1.", low=1, high=60)
    steering_trim: float | None = option(None, "The steering value for driving straight.", low=-0.5, high=0.5)
    steering_delay: float | None = option(None, "Seconds from a steering value to its turn.", high=2)

    @property
    def overrides(self) -> dict[str, Any]:
        return {name: value for name, value in get_flag_values(self).items() if value is not None}

    def apply_overrides(self, rig: Rig) -> Rig:
        return validate_rig(replace(rig, **self.overrides))


@dataclass(frozen=True)
class CalibrationConfig:
    """How a recording's rig is determined."""

    measure_rig: bool = option(True, "Measure the rig from the recording. Otherwise the verdict is 'cannot tell'.")
    full_scale: float = option(
        1.0, "The logged steering value, such as in degrees or radians, at full lock to the right.", low=None
    )
    steering_center: float | None = option(
        None, "The logged steering value for straight ahead. By default 0, or a servo's 90 or 1500.", low=None
    )
    rig_flags: RigFlags = section(RigFlags, RIG_SECTION_TITLE)

    def __post_init__(self) -> None:
        if not self.full_scale:
            raise UserError("--full_scale cannot be 0")


@dataclass(frozen=True)
class TrackConfig:
    """The built-in track's difficulty and camera."""

    is_hard: bool = option(False, _HARD_HELP, flag_name="hard")
    frame_size: tuple[int, int] = option(
        SIMULATOR_RIG.frame_size, "HEIGHT,WIDTH of the camera's frames.", low=32, high=2048
    )
    rig_flags: RigFlags = section(RigFlags, RIG_SECTION_TITLE)

    def __post_init__(self) -> None:
        if len(self.frame_size) != 2:
            raise UserError(f"--frame_size takes HEIGHT,WIDTH; got {len(self.frame_size)} values")

    def build_rig(self) -> Rig:
        """Returns the simulator's rig with these flags applied."""
        return self.rig_flags.apply_overrides(SIMULATOR_RIG.resize_frame(*self.frame_size))


@dataclass(frozen=True)
class RowSamplingConfig:
    """Which rows are trained on, how often, and with which label."""

    exclude: tuple[str, ...] = option(
        (), "Log lines to exclude, as in 120-340,900-950. With several logs: PART_OF_PATH:120-340."
    )
    has_stable_split: bool = option(
        False,
        "Choose validation rows by line number, so that --exclude and added laps move none.",
        flag_name="stable_split",
    )
    side_cameras: bool = option(False, "Also train on the left and right cameras.")
    smoothing_seconds: float = option(0.0, "The standard deviation of the Gaussian that smooths key presses.")
    min_speed: float = option(0.0, "Exclude rows that are slower than this, in mph.", flag_name="least_speed")
    zero_weight: float = option(1.0, "The sampling weight of a straight row, relative to the others.", high=1)
    max_run_length: int = option(
        0, "Truncate runs of one steering value after this many rows; 0 keeps all.", flag_name="longest_run"
    )
    cap_zeros: bool = option(False, "Sample zero steering no more often than the next most frequent value.")
    skips_incidents: bool = option(
        False, "Exclude the driver's crashes, swerves and driving off the road.", flag_name="skip_mishaps"
    )
    balances_sources: bool = option(
        False, "Sample each recording in proportion to the square root of its row count.", flag_name="fair_shares"
    )
    weights: tuple[str, ...] = option((), "Factors on some recordings' sampling weights: PART_OF_PATH:3,OTHER:0.5.")


@dataclass(frozen=True)
class PoseConfig:
    """Synthetic poses and their corrective steering, in the units of the simulator's rig."""

    offset: float = magnitude_option("The standard deviation of the camera's lateral offset, in meters.")
    yaw: float = magnitude_option("The standard deviation of the camera's yaw, in radians.", high=0.5)
    curvature: float = magnitude_option(
        "The standard deviation of the curvature added to the road, in 1/meters.", high=0.2, flag_name="bend"
    )
    widening: float = magnitude_option("Widen or narrow the road by up to this fraction.", high=0.9)
    side_correction: float = option(0.0, "The steering correction at a side camera's offset.", by_stage=True)
    side_stiffening: float = option(
        0.0, "The fraction by which that correction's gain grows per meter of offset.", by_stage=True
    )
    yaw_correction: float = option(0.0, "The steering correction per radian of yaw.", by_stage=True)

    def scale_to_rig(self, rig: Rig) -> "PoseConfig":
        """Returns the values that move `rig`'s frame as far, and steer its vehicle back as quickly."""
        length_scale = rig.profile.longitudinal_scale
        gain_scale = SIMULATOR_RIG.steering_gain / rig.steering_gain
        spacing_scale = rig.camera_spacing / SIMULATOR_RIG.camera_spacing
        return replace(
            self,
            offset=self.offset * (rig.camera_height / SIMULATOR_RIG.camera_height),
            yaw=self.yaw * rig.angle_scale,
            curvature=self.curvature * rig.angle_scale / length_scale,
            side_correction=self.side_correction * gain_scale / length_scale**2 * spacing_scale,
            yaw_correction=self.yaw_correction * gain_scale / length_scale,
        )


@dataclass(frozen=True)
class CropConfig:
    """The rows of a frame that the network sees."""

    crop_rows: tuple[int, ...] = option(
        (0, 8192), "FIRST,END rows of the frame that the network sees. Empty means from the horizon to the bonnet."
    )

    def __post_init__(self) -> None:
        rows = self.crop_rows
        if rows and (len(rows) != 2 or rows[1] - rows[0] < _MIN_CROP_ROWS):
            received = ",".join(map(str, rows))
            raise UserError(f"--crop_rows takes FIRST,END, at least {_MIN_CROP_ROWS} rows apart; got {received}")

    def resolve_rows(self, rig: Rig) -> tuple[int, int]:
        """Returns the first and the end row on the frames of `rig`."""
        if not self.crop_rows:
            # Both are even, so that frames decoded at half size are cropped at the same position.
            return max(0, round(rig.horizon_row / 2 + rig.height / 100) * 2), rig.bonnet_row // 2 * 2
        first_row = self.crop_rows[0]
        end_row = min(self.crop_rows[1], rig.height)
        if end_row - first_row < _MIN_CROP_ROWS:
            raise UserError(
                f"--crop_rows starts at {first_row}, which leaves under {_MIN_CROP_ROWS} of {rig.height} rows"
            )
        return first_row, end_row


@dataclass(frozen=True)
class InitializationConfig:
    """The weights from which training starts, unless --init_from gives others."""

    pretrained: bool = option(
        False,
        "Start from weights that were trained on generated laps, and halve the samples in an epoch. It has no effect "
        "on another network or input than the default recipe's.",
    )


@dataclass(frozen=True)
class SteeringLossConfig:
    """The weights of the loss's terms, relative to the steering's squared error."""

    throttle_weight: float = option(0.0, "The loss weight of the recorded throttle; 0 omits that output.")
    path_weight: float = option(0.0, "The loss weight of the path ahead; 0 omits that output.")
    pair_weight: float = option(
        0.0, "The loss weight of the difference between the steering errors on two cameras of the same row."
    )


@dataclass(frozen=True)
class SteeringConfig:
    """The steering task's sections of a recipe."""

    rows: RowSamplingConfig = section(RowSamplingConfig, "Steering: sampling")
    crop: CropConfig = section(CropConfig, "Steering: input")
    initialization: InitializationConfig = section(InitializationConfig, "Steering: initial weights")
    loss: SteeringLossConfig = section(SteeringLossConfig, "Steering: loss and further outputs")
    poses: PoseConfig = section(PoseConfig, "Steering: synthetic poses, for the simulator's rig and scaled to others")
    calibration: CalibrationConfig = section(CalibrationConfig, RIG_SECTION_TITLE)


@dataclass(frozen=True)
class RecordingConfig:
    """The flags of `describe` and `evaluate` that say how to read a recording."""

    exclude: tuple[str, ...] = option((), "Log lines to exclude, as in pipeline.train.")
    calibration: CalibrationConfig = section(CalibrationConfig, RIG_SECTION_TITLE)


@dataclass(frozen=True)
class SteeringEvaluateConfig(RecordingConfig):
    """The flags that steering adds to `evaluate`."""

    model_input: tuple[str, ...] = option((), MODEL_INPUT_HELP)
    circuit_count: int = option(
        10, "The number of unseen circuits that --data=builtin drives.", low=1, high=100, flag_name="circuits"
    )
    is_hard: bool = option(False, _HARD_HELP, flag_name="hard")

"""Drives one simulator's car: answers every telemetry message with a command, and brakes on any error."""

import itertools
import math
import time
import traceback
from collections.abc import Callable
from datetime import datetime, timedelta
from pathlib import Path
from typing import NamedTuple

from bridge.recorder import CorrectionRecorder, DriveRecorder, Row
from bridge.status import StatusReporter
from bridge.takeover import HAND_BACK_FADE_SECONDS, TAKEOVER_FADE_SECONDS, Crossfade, Takeover
from bridge.telemetry import ControlCommand, TelemetryError, parse_image
from bridge.vehicle import Vehicle
from roadcraft.control_protocol import CarState, DriverInput, PilotState
from roadcraft.recording_writer import DriverType
from serving.client import Prediction, ServingError

# Limits the time step, so that the controllers do not integrate over a pause.
_MAX_TIME_STEP_SECONDS = 0.2
_IDLE_TIMEOUT_SECONDS = 5

_frame_indices = itertools.count(1)


class _ModelOutput(NamedTuple):
    steering: float
    path: tuple[float, ...]
    version: int


class Pilot:
    """The state machine of one simulator connection.

    Args:
        predict: Runs the steering model on an encoded frame.
        vehicle: Reads the speed and computes the throttle.
        reporter: Receives messages and metrics.
        record_directory: If given, each drive is recorded in a new subdirectory of it.
        corrections_directory: If given, each drive's takeovers are recorded in a new subdirectory of it.
        run_in_background: Starts a function without waiting for it, so that the model never delays a person's input.
        clock: Returns monotonic seconds. The default is real time.
    """

    def __init__(
        self,
        predict: Callable[[bytes], Prediction],
        vehicle: Vehicle,
        reporter: StatusReporter,
        record_directory: Path | None = None,
        corrections_directory: Path | None = None,
        run_in_background: Callable[[Callable[[], None]], object] = lambda function: function(),
        clock: Callable[[], float] | None = None,
    ) -> None:
        self._predict = predict
        self._vehicle = vehicle
        self._reporter = reporter
        self._drive_recorder = DriveRecorder(record_directory, reporter.log_message)
        self._correction_recorder = CorrectionRecorder(corrections_directory, reporter.log_message)
        self._run_in_background = run_in_background
        self._clock = clock or time.perf_counter
        self._last_frame_time = self._clock()
        self._idle_since = self._clock()
        self._clock_origin = datetime.now() - timedelta(seconds=self._clock())
        self._frame = b""
        self._command = ControlCommand(0, 0)
        self._speed = 0.0  # mph, negative when moving backward
        self._latency_seconds = 0.0
        self._model_output: _ModelOutput | None = None
        self._is_predicting_in_background = False
        self._error: str | None = None
        self._last_error_key: object = None
        self._takeover: Takeover | None = None
        self._crossfade = Crossfade()
        self._takeover_count = 0
        self._failure_count = 0
        self.frame_index = 0
        self.state = PilotState.DRIVING

    @property
    def is_taken_over(self) -> bool:
        """Whether a takeover has begun and has not been handed back."""
        return self._takeover is not None

    def set_state(self, state: PilotState) -> None:
        """Changes to `state`, unless the pilot is stopping. The controller is reset if it did not have the car."""
        if self.state in (state, PilotState.STOPPING):
            return
        if self.state is PilotState.BRAKING and state is PilotState.DRIVING:
            self._reporter.log_message("Driving resumed.")
        if state is PilotState.PAUSED:
            self._reporter.log_message("Braking: the takeover has no input.")
        if {self.state, state} != {PilotState.DRIVING, PilotState.TAKEOVER}:
            self._vehicle.reset_controller()
        self.state = state
        self._last_error_key = None

    def set_target_speed(self, speed: float) -> None:
        """Sets the target speed in mph."""
        self._vehicle.set_target_speed(speed)

    def take_over(self) -> None:
        """Gives the car to a person, unless one has it already."""
        if self._takeover:
            return
        self._takeover = Takeover(DriverInput(self._command.steering), self._clock())
        self._crossfade = Crossfade(self._command.steering, self._clock(), TAKEOVER_FADE_SECONDS)
        self._takeover_count += 1
        if self.state in (PilotState.DRIVING, PilotState.BRAKING):
            self.set_state(PilotState.TAKEOVER)

    def set_input(self, driver_input: DriverInput) -> None:
        """Stores the person's controls for the next frame, if there is a takeover."""
        if self._takeover:
            self._takeover = Takeover(driver_input, self._clock())

    def pause_takeover(self) -> None:
        """Brakes from the next frame until there is new input, if there is a takeover."""
        if self._takeover:
            self._takeover.expire_input()

    def hand_back(self) -> None:
        """Returns the car to the model, and completes the takeover's recording."""
        if not self._takeover:
            return
        self._takeover = None
        self._crossfade = Crossfade(self._command.steering, self._clock(), HAND_BACK_FADE_SECONDS)
        self._correction_recorder.flush()
        if self.state in (PilotState.TAKEOVER, PilotState.PAUSED):
            self.set_state(PilotState.DRIVING)

    def get_car_state(self, includes_frame: bool = True) -> CarState:
        """Returns what a watcher sees."""
        output = self._model_output
        recorder = self._correction_recorder
        return CarState(
            pilot_state=self.state,
            frame_index=self.frame_index,
            frame=self._frame if includes_frame else b"",
            path=output.path if output else (),
            steering=self._command.steering,
            throttle=self._command.throttle,
            speed=self._speed,
            latency_seconds=self._latency_seconds,
            model_steering=output.steering if output else None,
            model_version=output.version if output else None,
            error=self._error,
            takeover_count=self._takeover_count,
            failure_count=self._failure_count,
            corrections_directory=str(recorder.directory) if recorder.directory else None,
            corrected_seconds=recorder.corrected_seconds,
            recording_error=recorder.error or self._drive_recorder.error,
            scores=self._vehicle.scores,
        )

    def get_brake_command(self) -> ControlCommand:
        """Returns a command that brakes and holds the last steering value, which keeps the car in its curve."""
        return ControlCommand(self._command.steering, self._vehicle.get_brake_throttle(self._speed))

    def enter_manual_mode(self) -> None:
        """Handles a frame that the simulator's own keys drive. The first after the model's marks a failure."""
        if self.state is PilotState.DRIVING and self._model_output:
            self._failure_count += 1
            self._correction_recorder.mark_failure()
        self._correction_recorder.write_pending_rows()
        self.set_state(PilotState.MANUAL)
        self._vehicle.record_throttle(None)
        self._idle_since = self._clock()
        self._reporter.frame_counter.labels("manual").inc()

    def check_idle_timeout(self) -> None:
        """Ends the drive and its recording if frames have stopped arriving. A later frame starts new ones."""
        if self._clock() - self._idle_since > _IDLE_TIMEOUT_SECONDS:
            self.set_state(PilotState.IDLE)
            self.close()

    def handle_telemetry(self, payload: object) -> ControlCommand:
        """Returns the command for a telemetry `payload`. On any error it returns a brake command instead of raising."""
        start_time = self._clock()
        self._idle_since = math.inf  # Time spent waiting for the model is not idle time.
        try:
            self._command = self._compute_command(payload, start_time)
        except Exception as error:  # The simulator needs a reply even after an unexpected error.
            self._command = self._handle_error(error)
        self._vehicle.record_throttle(self._command.throttle)
        self._idle_since = self._clock()
        self._latency_seconds = self._idle_since - start_time
        self.frame_index = next(_frame_indices)
        return self._command

    def _handle_error(self, error: Exception) -> ControlCommand:
        """Brakes, and logs `error` unless the previous one was alike."""
        self.set_state(PilotState.BRAKING)
        self._model_output = None
        error_key, self._error = _describe_error(error)
        if error_key != self._last_error_key:
            self._last_error_key = error_key
            self._reporter.log_message(f"Braking: {self._error}")
        self._reporter.frame_counter.labels("braked").inc()
        return self.get_brake_command()

    def _compute_command(self, payload: object, start_time: float) -> ControlCommand:
        elapsed_seconds = min(start_time - self._last_frame_time, _MAX_TIME_STEP_SECONDS)
        self._last_frame_time = start_time
        # If parsing fails, the speed stays 0 and no brake is applied: at an unknown speed it might act as reverse.
        self._speed = 0.0
        self._speed = self._vehicle.read_speed(payload, elapsed_seconds)
        self._frame = parse_image(payload)
        output = None
        if self._takeover:
            self._start_background_prediction()
        elif self.state is not PilotState.STOPPING:
            output = self._run_model(self._frame)
        # The state is checked again, since a shutdown or a takeover may have begun during the prediction.
        if self.state is PilotState.STOPPING:
            return self.get_brake_command()
        if self._takeover or not output:
            return self._follow_input(elapsed_seconds)

        self.set_state(PilotState.DRIVING)
        command = self._complete_command(output.steering, None, elapsed_seconds, DriverType.MODEL)
        self._reporter.record_steered_frame(self._speed, command.steering, output.version, self._clock() - start_time)
        return command

    def _follow_input(self, elapsed_seconds: float) -> ControlCommand:
        if not self._takeover or not self._takeover.has_fresh_input(self._clock()):
            self.set_state(PilotState.PAUSED)
            self._crossfade = Crossfade(self._command.steering, self._clock(), TAKEOVER_FADE_SECONDS)
            self._correction_recorder.write_pending_rows()
            self._reporter.frame_counter.labels("braked").inc()
            return self.get_brake_command()
        self.set_state(PilotState.TAKEOVER)
        self._reporter.frame_counter.labels("takeover").inc()
        driver_input = self._takeover.driver_input
        return self._complete_command(driver_input.steering, driver_input.throttle, elapsed_seconds, DriverType.HUMAN)

    def _complete_command(
        self, steering: float, throttle: float | None, elapsed_seconds: float, driver: DriverType
    ) -> ControlCommand:
        """Blends `steering`, computes the throttle if `throttle` is None, and records the frame."""
        steering = self._crossfade.blend_steering(steering, self._clock())
        if throttle is None:
            path = self._model_output.path if self._model_output else ()
            throttle = self._vehicle.compute_throttle(self._speed, steering, elapsed_seconds, path)
        else:
            self._vehicle.reset_controller()
        throttle = self._vehicle.adjust_throttle(throttle, self._speed, elapsed_seconds)
        timestamp = self._clock_origin + timedelta(seconds=self._last_frame_time)
        row = Row(timestamp, self._frame, steering, throttle, abs(self._speed), driver)
        # The log's speed is unsigned, so training would take a person's reversing for forward driving.
        if driver is DriverType.MODEL or self._speed >= 0:
            self._drive_recorder.write_row(row)
            self._correction_recorder.add_row(row)
        return ControlCommand(steering, throttle)

    def _run_model(self, frame: bytes) -> _ModelOutput:
        """Returns the validated prediction for `frame`, and keeps it for watchers."""
        prediction = self._predict(frame)
        [steering] = prediction.outputs.get("steering", [math.nan])
        if not math.isfinite(steering):
            raise TelemetryError(f"version {prediction.version} of the model returned no steering angle (NaN)")
        path = tuple(prediction.outputs.get("path", ()))
        if not all(map(math.isfinite, path)):
            path = ()
        self._model_output = _ModelOutput(min(1, max(-1, steering)), path, prediction.version)
        self._error = None
        return self._model_output

    def _start_background_prediction(self) -> None:
        def predict_latest_frame() -> None:
            try:
                self._run_model(self._frame)
            except Exception as error:  # A person drives without a model.
                self._model_output = None
                _, self._error = _describe_error(error)
            self._is_predicting_in_background = False

        if not self._is_predicting_in_background:
            self._is_predicting_in_background = True
            self._run_in_background(predict_latest_frame)

    def close(self) -> None:
        """Closes the current recordings, if there are any."""
        self._drive_recorder.close()
        self._correction_recorder.close()


def _describe_error(error: Exception) -> tuple[object, str]:
    """Returns a key that is equal for repeats of `error`, which is being handled, and its message."""
    if isinstance(error, TelemetryError):
        return str(error), str(error)
    if isinstance(error, ServingError):
        # Keyed by status code, since the server's message may differ from frame to frame.
        return error.code, str(error)
    return type(error), f"a bug in Roadcraft; please report it.\n{traceback.format_exc()}"

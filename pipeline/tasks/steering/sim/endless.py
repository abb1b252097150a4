"""The built-in track as a simulator that a person can drive through the bridge, for as long as they like."""

import logging
import math
import time
from collections.abc import Callable

from pipeline.tasks.steering.calibration.rig import Rig
from pipeline.tasks.steering.data.recording import MAX_FRAME_INTERVAL_SECONDS
from pipeline.tasks.steering.sim.circuit import Circuit
from pipeline.tasks.steering.sim.client import connect_simulator, stream_steps
from pipeline.tasks.steering.sim.track import Lap

logger = logging.getLogger(__name__)

# This gap ends a recording's segment, so that no label is computed across the jump back to the road.
RESET_PAUSE_SECONDS = 1.5 * MAX_FRAME_INTERVAL_SECONDS
_LATCHED_BRAKE_MPH_PER_SECOND = 10.0


class EndlessLap(Lap):
    """A car that starts at rest and never finishes. It may run onto the verge, so that a person can steer it back."""

    _VERGE_METERS = 3.0

    def __init__(self, circuit: Circuit, rig: Rig) -> None:
        super().__init__(circuit, rig, math.inf, speed=0)
        self._is_brake_latched = True

    def _update_speed(self, throttle: float, seconds: float) -> None:
        """A full brake stays on at zero throttle, so the car stops although the bridge lets go before it reverses."""
        if throttle:
            self._is_brake_latched = throttle <= -1
        if throttle or not self._is_brake_latched:
            super()._update_speed(throttle, seconds)
        else:
            self.speed = math.copysign(max(0, abs(self.speed) - _LATCHED_BRAKE_MPH_PER_SECOND * seconds), self.speed)


def drive_until_stopped(
    lap: EndlessLap, address: tuple[str, int], is_stop_requested: Callable[[], bool], delay: float = 0
) -> None:
    """Drives `lap` in real time through the bridge at `address`, and logs each time that it is put back on the road."""
    lap.render_view()  # Generates the textures.
    with connect_simulator(address) as simulator:
        logger.info("Driving circuit %d. Press Ctrl-C to stop.", lap.circuit.seed)
        for step in stream_steps(lap, simulator, delay):
            if is_stop_requested():
                return
            if step.is_departure:
                logger.info("Off the road, and put back on it: %s", step.location)
                time.sleep(RESET_PAUSE_SECONDS)

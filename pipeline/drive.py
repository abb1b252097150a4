"""Drives unseen built-in circuits through a running bridge, with the simulator's wire protocol."""

import json
from dataclasses import dataclass

from pipeline.tasks.steering.calibration.rig import METERS_PER_SECOND_PER_MPH
from pipeline.tasks.steering.config import TrackConfig
from pipeline.tasks.steering.sim.circuit import FIRST_TEST_SEED, Circuit
from pipeline.tasks.steering.sim.client import drive_through_bridge
from pipeline.tasks.steering.sim.endless import EndlessLap, drive_until_stopped
from pipeline.tasks.steering.sim.track import Lap
from roadcraft.cli import run_command
from roadcraft.errors import UserError
from roadcraft.flags import option, section
from roadcraft.signals import defer_stop_signals


@dataclass(frozen=True)
class DriveConfig:
    host: str = option("127.0.0.1", "The bridge's host.")
    port: int = option(4567, "The bridge's port.", high=65535)
    circuit_count: int = option(
        1, "The number of circuits to drive at once, each as its own simulator.", low=1, high=32, flag_name="circuits"
    )
    lap_count: float = option(1.0, "The number of laps of each circuit.", low=0.01, flag_name="laps")
    first_circuit: int = option(FIRST_TEST_SEED, "The seed of the first circuit.", flag_name="circuit")
    is_endless: bool = option(False, "Drive one circuit until Ctrl-C, for a person to take over.", flag_name="endless")
    delay: float = option(0.0, "Seconds added between each frame and its command.", high=2)
    json: bool = option(False, "Print the metrics as JSON.")
    track: TrackConfig = section(TrackConfig, "The track")

    def __post_init__(self) -> None:
        if self.is_endless and (self.circuit_count != 1 or self.lap_count != 1 or self.json):
            raise UserError(
                "--endless drives one circuit and has no metrics, so it takes no --circuits, --laps or --json"
            )


def main(config: DriveConfig) -> None:
    circuits = [Circuit(config.first_circuit + index, config.track.is_hard) for index in range(config.circuit_count)]
    if config.is_endless:
        with defer_stop_signals() as stop_request:
            lap = EndlessLap(circuits[0], config.track.build_rig())
            drive_until_stopped(lap, (config.host, config.port), lambda: stop_request.is_requested, config.delay)
        return
    laps = [Lap(circuit, config.track.build_rig(), config.lap_count, speed=0) for circuit in circuits]
    rollout = drive_through_bridge(laps, (config.host, config.port), config.delay)
    mean_speed = round(rollout.meters / rollout.seconds / METERS_PER_SECOND_PER_MPH, 1)
    if config.json:
        print(json.dumps(rollout.to_json() | {"mean_speed": mean_speed}))
        return
    print(
        f"{config.circuit_count * config.lap_count:g} lap(s) at {mean_speed} mph: "
        f"road departures {len(rollout.departures)}, cross-track error {rollout.cross_track_error:.2f} m, "
        f"steering rate {rollout.steering_rate:.2f}/s"
    )
    for step in rollout.departures:
        print(f"  {step.location}")


if __name__ == "__main__":
    run_command(main, DriveConfig())

"""Records an expert's laps of the built-in circuits, in the simulator's file format."""

from dataclasses import dataclass
from pathlib import Path

from pipeline.tasks.steering.config import TrackConfig
from pipeline.tasks.steering.sim.circuit import FIRST_TEST_SEED
from pipeline.tasks.steering.sim.track import DEFAULT_CIRCUIT_COUNT, DEFAULT_LAP_COUNT, record_laps
from roadcraft.cli import print_lines, run_command
from roadcraft.errors import UserError
from roadcraft.flags import option, section


@dataclass(frozen=True)
class RecordConfig:
    output: str = option("recordings/builtin", "The directory to create.")
    circuit_count: int = option(
        DEFAULT_CIRCUIT_COUNT, "The number of circuits to drive.", low=1, high=FIRST_TEST_SEED, flag_name="circuits"
    )
    first_seed: int = option(0, "The number of the first circuit.", flag_name="first_circuit")
    lap_count: float = option(
        DEFAULT_LAP_COUNT, "The laps of each circuit; one takes about 35 s.", low=0.01, high=10, flag_name="laps"
    )
    track: TrackConfig = section(TrackConfig, "The track")


def main(config: RecordConfig) -> None:
    if (end_seed := config.first_seed + config.circuit_count) > FIRST_TEST_SEED:
        raise UserError(
            f"--first_circuit plus --circuits must be at most {FIRST_TEST_SEED}, where the test circuits start; "
            f"got {end_seed}"
        )
    directory = Path(config.output).expanduser()
    if directory.exists() and any(directory.iterdir()):
        raise UserError(f"--output={directory} is not empty; give a new directory")
    rig = config.track.build_rig()
    record_laps(directory, rig, config.circuit_count, config.lap_count, config.track.is_hard, config.first_seed)
    print_lines(f"Recorded generated laps in {directory}")


if __name__ == "__main__":
    run_command(main, RecordConfig())

"""Demonstrates Roadcraft on the built-in track: records, trains, serves, and drives an unseen circuit."""

import statistics
from dataclasses import dataclass

from pipeline.evaluation.exported_model import ExportedModel
from pipeline.tasks.steering.calibration.rig import SIMULATOR_RIG
from pipeline.tasks.steering.definition import STEERING
from pipeline.tasks.steering.evaluation import evaluate_circuit_result
from pipeline.tasks.steering.models import SteeringExport
from pipeline.tasks.steering.report import summarize_circuit_evaluation
from pipeline.tasks.steering.sim.circuit import generate_test_circuits
from pipeline.tasks.steering.sim.client import drive_through_bridge
from pipeline.tasks.steering.sim.closed_loop import ClosedLoopResult
from pipeline.tasks.steering.sim.track import DEFAULT_CIRCUIT_COUNT, MAX_SPEED_MPH, Lap, record_laps
from pipeline.tasks.steering.video import AnnotatedFrame, write_annotated_video
from roadcraft.cli import run_command
from roadcraft.concurrency import ServiceProcess
from roadcraft.filesystem import create_timestamped_directory
from roadcraft.flags import option, replace_flags
from serving import repository


@dataclass(frozen=True)
class DemoConfig:
    run_dir: str = option("runs", "Everything is written to a new directory under this one.")
    circuit_count: int = option(
        DEFAULT_CIRCUIT_COUNT, "The number of circuits to record.", low=1, high=200, flag_name="circuits"
    )
    epochs: int = option(3, "The number of epochs to train.", low=1)
    lap_count: float = option(1.0, "The number of laps to drive.", low=0.01, high=10, flag_name="laps")


def main(config: DemoConfig) -> None:
    directory = create_timestamped_directory(config.run_dir, "demo")
    export_directory = directory.absolute() / "exports"
    recipe = replace_flags(
        STEERING.load_default_recipe(),
        data=(str(directory / "recording"),),
        run_dir=str(directory),
        export_dir=str(directory / "exports"),
        epochs=config.epochs,
    )
    print("1/4 An expert records generated laps of the built-in track.", flush=True)
    record_laps(directory / "recording", SIMULATOR_RIG, config.circuit_count)

    print("2/4 Training.", flush=True)
    repository.create_repository(export_directory)
    [circuit] = generate_test_circuits(1)
    with (
        ServiceProcess("serving.local", f"--export_dir={export_directory}") as server,
        ServiceProcess("bridge", f"--server={server.address}", f"--speed={MAX_SPEED_MPH}") as bridge,
    ):
        outcome = STEERING.train(recipe)
        assert outcome  # Only a cluster's other workers return None.
        server.wait_for_output("Serving steering")
        print("\n3/4 Driving an unseen circuit in real time, through the bridge's socket and gRPC.", flush=True)
        lap = Lap(circuit, SIMULATOR_RIG, config.lap_count, speed=0)
        rollout = drive_through_bridge([lap], ("127.0.0.1", bridge.port))

    print("4/4 Writing the report and the video.", flush=True)
    result = ClosedLoopResult(round(statistics.median(step.speed for step in rollout.steps)), rollout, SIMULATOR_RIG)
    evaluation = evaluate_circuit_result(result, [Lap(circuit, SIMULATOR_RIG, config.lap_count)])
    summary = summarize_circuit_evaluation(SteeringExport(ExportedModel(outcome.version)), evaluation)
    page = summary.build_page("an unseen built-in circuit, driven through the bridge")
    video_path = directory / "lap.mp4"
    frames = map(AnnotatedFrame.from_step, rollout.steps)
    write_annotated_video(video_path, frames, SIMULATOR_RIG, len(rollout.steps) / rollout.seconds)
    print(f"\n{page}\n\nReport: {page.write(directory)}\nVideo:  {video_path}")
    print("Next: python -m pipeline.train --flagfile=steer.flags --data=YOUR_RECORDING")


if __name__ == "__main__":
    run_command(main, DemoConfig())

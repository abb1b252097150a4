"""Writes an MP4 of a recording, a replay, the bridge's saved frames, or a plain directory of frames.

python -m pipeline.video RECORDING [--model=exports/steering [--replay] [--saliency]]
python -m pipeline.video DIRECTORY_OF_FRAMES --fps=48
"""

from dataclasses import dataclass
from pathlib import Path

from pipeline.conversion.formats import is_model_file, resolve_model_path
from pipeline.tasks.registry import find_task_for_models
from pipeline.tasks.steering.config import MODEL_INPUT_HELP, RIG_SECTION_TITLE, CalibrationConfig
from pipeline.tasks.steering.external import ExternalModel
from pipeline.tasks.steering.models import SteeringModel, open_steering_export
from pipeline.tasks.steering.report import describe_input_assumption
from pipeline.tasks.steering.video import add_saliency, load_frame_source, write_annotated_video
from roadcraft.cli import print_lines, run_command
from roadcraft.errors import UserError
from roadcraft.filesystem import create_timestamped_directory
from roadcraft.flags import option, positional, section
from roadcraft.images import disable_opencv_threads
from roadcraft.provenance import validate_not_original


@dataclass(frozen=True)
class VideoConfig:
    data: tuple[str, ...] = option((), "Recordings, or a directory of frames; may also be given without the flag.")
    model: str = option("", "A steering export, .tflite, .keras or .h5, whose steering is drawn too.")
    model_input: tuple[str, ...] = option((), MODEL_INPUT_HELP)
    replay: bool = option(False, "Show the model driving the replay, in place of the recorded drive.")
    saliency: bool = option(False, "Tint the pixels that the model responds to.")
    fps: float | None = option(None, "Frames per second. The default is as recorded, or else 60.", low=0.1, high=1000)
    output: str = option("", "The MP4 to write. The default is in a new directory under --run_dir.")
    run_dir: str = option("runs", "The parent of the video's directory.")
    sources: tuple[str, ...] = positional()
    calibration: CalibrationConfig = section(CalibrationConfig, RIG_SECTION_TITLE)


@disable_opencv_threads()
def main(config: VideoConfig) -> None:
    if (config.replay or config.saliency) and not config.model:
        raise UserError("--replay and --saliency need a --model")
    model_path = resolve_model_path(config.model) if config.model else None
    if model_path and (task_name := find_task_for_models([model_path]).name) != "steering":
        raise UserError(f"--model must be a steering model; {config.model} is a {task_name} model")
    if config.output and not config.output.lower().endswith(".mp4"):
        raise UserError(f"--output must end in .mp4; got {config.output}")
    sources = config.data + config.sources
    if config.output:
        validate_not_original(Path(config.output).expanduser(), [Path(source).expanduser() for source in sources])

    # An export brings its own rig, and a model file is assumed to be for the frames' rig.
    model: SteeringModel | None = None
    if model_path and not is_model_file(model_path):
        model = open_steering_export(model_path)
    source = load_frame_source(sources, config.calibration, model, reads_side_cameras=config.replay)
    if model_path and not model:
        model = ExternalModel(
            model_path, source.rig, source.recording, config.model_input, config.calibration.full_scale
        )
        print_lines(describe_input_assumption(model))
    if source.invalid_images.causes:
        print_lines(f"Skipped: {source.invalid_images.format_summary()}.")

    frames = (
        source.annotate_replayed_frames(model) if model and config.replay else source.annotate_recorded_frames(model)
    )
    if model and config.saliency:
        frames = add_saliency(frames, model)
    output = Path(config.output or create_timestamped_directory(config.run_dir, "video") / "drive.mp4")
    expected_count = None if config.replay else len(source.paths)
    frame_count = write_annotated_video(
        output.expanduser(), frames, source.rig, config.fps or source.fps, expected_count
    )
    print_lines(f"Wrote {frame_count:,} frames to {output}")


if __name__ == "__main__":
    run_command(main, VideoConfig())

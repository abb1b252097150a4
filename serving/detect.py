"""Detects the traffic signs in images, videos, a camera or a network stream.

python -m serving.detect [flags] FILE_OR_DIRECTORY...
python -m serving.detect [flags] CAMERA_INDEX_OR_URL
"""

import json
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from tqdm import tqdm

from roadcraft.boxes import draw_boxes
from roadcraft.cli import is_stdout_closed, print_lines, run_command
from roadcraft.errors import UserError
from roadcraft.filesystem import create_staging_path, write_output
from roadcraft.flags import option, positional
from roadcraft.images import IMAGE_SUFFIXES, PictureError, load_full_image
from roadcraft.live_video import LiveVideoReader, format_source_name, is_live_source
from roadcraft.provenance import append_stamp, has_stamp, is_generated_from, validate_not_original
from roadcraft.video import VIDEO_SUFFIXES, VideoFrame, VideoReader, is_video, open_video_writer
from serving.client import DEFAULT_SERVER, ServingError
from serving.scenes import DEFAULT_MIN_CONFIDENCE, Detection, SceneClient
from serving.signs import find_image_files
from serving.tracking import DetectedSign, TrackedSign

logger = logging.getLogger("serving.detect")

_INPUT_SUFFIXES = (*IMAGE_SUFFIXES, *VIDEO_SUFFIXES)
# The first suffix of each is the default.
_OUTPUT_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png")
_OUTPUT_VIDEO_SUFFIXES = (".mp4",)
_OUTPUT_JPEG_QUALITY = 90
# The frames of a live source keep their times of arrival, so its rate only sets the duration of the last one.
_LIVE_OUTPUT_FPS = 30
_LIVE_OUTPUT_TIME_BASE = Fraction(1, 1000)


@dataclass(frozen=True)
class DetectConfig:
    """The flags of `python -m serving.detect`."""

    server: str = option(DEFAULT_SERVER, "HOST:PORT of TF Serving or the local server.")
    model_name: str = option("scenes", "The model to use: NAME for exports/NAME.")
    min_confidence: float = option(
        DEFAULT_MIN_CONFIDENCE, "Omit detections whose confidence is below this.", high=1, flag_name="least_confidence"
    )
    output: str = option("", "A directory for annotated copies; or, for one input, a .jpg, .png or .mp4 file.")
    json: bool = option(False, "Print one line of JSON for each file, or for each sign of a camera or a stream.")
    paths: tuple[str, ...] = positional()


def _find_input_files(arguments: Sequence[str], output: Path | None) -> Iterator[Path]:
    """Yields the files in `arguments`. A directory's annotated copies are skipped, unless it has nothing else."""
    for argument in arguments:
        paths = list(find_image_files([argument], _INPUT_SUFFIXES))
        directory = Path(argument).expanduser()
        input_paths = [path for path in paths if not has_stamp(path)] if directory.is_dir() else paths
        if output and output.is_dir() and directory.resolve() in output.resolve().parents:
            output_directory = directory / output.resolve().relative_to(directory.resolve())
            skipped_paths = {path for path in input_paths if path.is_relative_to(output_directory)}
            if skipped_paths:
                logger.warning("Skipped %d file(s) in the output directory %s", len(skipped_paths), output)
            yield from (path for path in input_paths if path not in skipped_paths)
        else:
            yield from input_paths or paths


def _get_output_suffixes(path: Path) -> tuple[str, ...]:
    return _OUTPUT_VIDEO_SUFFIXES if is_video(path) else _OUTPUT_IMAGE_SUFFIXES


def _normalize_path(path: Path) -> str:
    """Returns a key that is equal for two spellings of one file, also on case-insensitive file systems."""
    return str(path.resolve()).casefold()


def _validate_output_file(paths: Sequence[Path], output: Path) -> None:
    if len(paths) > 1:
        raise UserError(f"--output must be a directory for {len(paths):,} input files; got {output}")
    suffixes = _get_output_suffixes(paths[0])
    if output.suffix.lower() not in suffixes:
        raise UserError(f"--output for {paths[0]} must be a directory or end in {' or '.join(suffixes)}; got {output}")
    validate_not_original(output, paths)


def _assign_output_paths(paths: Sequence[Path], output: Path) -> dict[Path, Path]:
    """Maps each input to the path of its annotated copy, which is never an input or another input's copy."""
    if output.suffix.lower() in _INPUT_SUFFIXES and not output.is_dir():
        _validate_output_file(paths, output)
        return {paths[0]: output}
    reserved = {_normalize_path(path) for path in paths}
    output_paths = {}
    for path in paths:
        suffix = _get_output_suffixes(path)[0]
        output_path = output / f"{path.stem}-signs{suffix}"
        copy_number = 1
        while _normalize_path(output_path) in reserved:
            copy_number += 1
            output_path = output / f"{path.stem}-signs-{copy_number}{suffix}"
        reserved.add(_normalize_path(output_path))
        output_paths[path] = output_path
    return output_paths


def _save_annotated_copy(rendered_path: Path, path: Path, output_path: Path) -> None:
    """Moves `rendered_path`, the annotated copy of `path`, to `output_path`. Only a copy of the same input is lost."""
    append_stamp(rendered_path, [path])
    with write_output(output_path, [path], is_reproducible=is_generated_from(output_path, [path])) as staging_path:
        rendered_path.replace(staging_path)


def _draw_signs(image: Image.Image, signs: Sequence[DetectedSign], scale: float = 1) -> None:
    boxes = [[scale * edge for edge in sign.box] for sign in signs]
    draw_boxes(image, boxes, [f"{sign.label} {sign.confidence:.0%}" for sign in signs])


def _annotate_frame(frame: VideoFrame, signs: Sequence[DetectedSign]) -> VideoFrame:
    if not signs:
        return frame
    image = Image.fromarray(frame.pixels)
    _draw_signs(image, signs)
    return frame._replace(pixels=np.asarray(image))


def _format_timestamp(seconds: float) -> str:
    minutes, tenths = divmod(round(seconds * 10), 600)
    return f"{minutes}:{tenths / 10:04.1f}"


def _format_sign(sign: DetectedSign) -> str:
    if isinstance(sign, TrackedSign):
        location = f"from {_format_timestamp(sign.first_seen)} to {_format_timestamp(sign.last_seen)}"
    else:
        location = "at {},{} to {},{}".format(*sign.box)
    return f"  {sign.confidence:7.1%}  {sign.class_id:3}  {sign.label}, {location}"


def _print_signs(path: Path | str, signs: Sequence[DetectedSign], config: DetectConfig, **json_fields: Any) -> None:
    if config.json:
        print(json.dumps({"path": str(path), "signs": [asdict(sign) for sign in signs], **json_fields}), flush=True)
        return
    noun = "sign" if len(signs) == 1 else "signs"
    exif_note = " (turned upright, as its EXIF says)" if json_fields.get("turned") else ""
    print_lines(f"{path}: {len(signs) or 'no'} {noun}{exif_note}", *map(_format_sign, signs))


def _print_error(path: Path | str, error: PictureError, config: DetectConfig) -> None:
    print_lines(f"{path}: {error}", file=sys.stderr)
    if config.json:
        print(json.dumps({"path": str(path), "error": str(error)}), flush=True)


def _process_image(
    path: Path, result: Detection | PictureError, output_path: Path | None, config: DetectConfig
) -> bool:
    """Prints the `result` of one image and writes its annotated copy. Returns whether the image was valid."""
    if isinstance(result, PictureError):
        _print_error(path, result, config)
        return False
    _print_signs(path, result.signs, config, turned=result.turned)
    if output_path:
        image = load_full_image(path).decode()
        _draw_signs(image, result.signs, scale=image.width / result.size[0])
        with create_staging_path(output_path) as rendered_path:
            image.save(rendered_path, quality=_OUTPUT_JPEG_QUALITY)
            _save_annotated_copy(rendered_path, path, output_path)
    return True


def _process_video(client: SceneClient, path: Path, output_path: Path | None, config: DetectConfig) -> bool:
    """Prints the signs of one video and writes its annotated copy. Returns whether all of it was readable."""
    try:
        reader = VideoReader(path)
    except PictureError as error:
        _print_error(path, error, config)
        return False
    if output_path is None:
        return _track_signs(client, path, reader, None, config)
    with create_staging_path(output_path) as rendered_path:
        with open_video_writer(rendered_path, reader.size, reader.fps, reader.pixel_aspect, reader.time_base) as write:
            is_complete = _track_signs(client, path, reader, write, config)
        if not is_complete and output_path.exists():
            partial_path = output_path.with_suffix(f".partial{output_path.suffix}")
            logger.warning("%s is unchanged; the incomplete copy is %s", output_path, partial_path)
            output_path = partial_path
        _save_annotated_copy(rendered_path, path, output_path)
    return is_complete


def _track_signs(
    client: SceneClient,
    path: Path,
    reader: VideoReader,
    write_frame: Callable[[VideoFrame], None] | None,
    config: DetectConfig,
) -> bool:
    """Prints the signs of `reader` and passes its annotated frames to `write_frame`. Returns whether none failed."""
    signs: list[TrackedSign] = []
    error_fields = {}
    with tqdm(total=reader.frame_count or None, unit=" frames", disable=None, leave=False) as progress_bar:

        def handle_frame(frame: VideoFrame, visible_signs: list[DetectedSign]) -> None:
            progress_bar.update()
            if write_frame:
                write_frame(_annotate_frame(frame, visible_signs))

        try:
            signs.extend(client.detect_video(reader, config.min_confidence, handle_frame))
        except PictureError as error:
            print_lines(f"{path}: {error}", file=sys.stderr)
            error_fields["error"] = str(error)
    _print_signs(path, sorted(signs, key=lambda sign: sign.first_seen), config, **error_fields)
    return not error_fields


def _process_live_source(source: str, output: Path | None, config: DetectConfig) -> bool:
    """Prints each sign of a camera or a stream as its track ends. Returns whether the source ended without an error."""
    name = format_source_name(source)
    if output and (output.suffix.lower() not in _OUTPUT_VIDEO_SUFFIXES or output.is_dir()):
        raise UserError(f"--output for {name} must end in {' or '.join(_OUTPUT_VIDEO_SUFFIXES)}; got {output}")
    processed_count = 0
    write_frame = None

    def handle_frame(frame: VideoFrame, visible_signs: list[DetectedSign]) -> None:
        nonlocal processed_count
        processed_count += 1
        if write_frame:
            write_frame(_annotate_frame(frame, visible_signs))
        if is_stdout_closed() and not output:
            reader.close()

    with SceneClient(config.server, config.model_name) as client, ExitStack() as stack:
        try:
            reader = stack.enter_context(LiveVideoReader(source))
        except PictureError as error:
            _print_error(name, error, config)
            return False
        if output:
            staging_path = stack.enter_context(write_output(output, []))
            write_frame = stack.enter_context(
                open_video_writer(
                    staging_path, reader.size, _LIVE_OUTPUT_FPS, reader.pixel_aspect, _LIVE_OUTPUT_TIME_BASE
                )
            )
        logger.info("Reading %s at %dx%d. Press Ctrl-C to stop.", name, *reader.size)
        is_successful = True
        # Each handler ends the block normally, which keeps the annotated video.
        try:
            for sign in client.detect_video(reader, config.min_confidence, handle_frame):
                if config.json:
                    _print_signs(name, [sign], config)
                else:
                    print_lines(_format_sign(sign))
        except KeyboardInterrupt:
            pass
        except (PictureError, ServingError) as error:
            if not processed_count:
                raise
            _print_error(name, PictureError(error), config)
            is_successful = False
    logger.info("Processed %d of %d frames.", processed_count, reader.frame_count)
    return is_successful


def main(config: DetectConfig) -> int:
    """Processes every input file, and returns the exit status: 1 if any file was invalid."""
    if not config.paths:
        raise UserError("give at least one image, video, directory, camera index or stream URL")
    output = Path(config.output).expanduser() if config.output else None
    if live_sources := list(filter(is_live_source, config.paths)):
        if len(config.paths) > 1:
            name = format_source_name(live_sources[0])
            raise UserError(f"a camera or a stream must be the only input; got {name} among {len(config.paths)}")
        return 0 if _process_live_source(live_sources[0], output, config) else 1
    paths = list(_find_input_files(config.paths, output))
    if not paths:
        raise UserError(f"no images or videos in {', '.join(config.paths)}")
    output_paths = _assign_output_paths(paths, output) if output else {}
    video_paths = set(filter(is_video, paths))
    successes = []
    with SceneClient(config.server, config.model_name) as client:
        image_results = client.detect_many((path for path in paths if path not in video_paths), config.min_confidence)
        for path in paths:
            if is_stdout_closed() and not output:
                break
            if path in video_paths:
                successes.append(_process_video(client, path, output_paths.get(path), config))
            else:
                successes.append(_process_image(path, next(image_results), output_paths.get(path), config))
    if output_paths and any(successes) and not config.json:
        print_lines(f"Drawn in {config.output}")
    return 0 if all(successes) else 1


if __name__ == "__main__":
    run_command(main, DetectConfig())

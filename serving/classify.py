"""Classifies images of single traffic signs: python -m serving.classify [flags] FILE_OR_DIRECTORY..."""

import json
import sys
from dataclasses import asdict, dataclass
from pathlib import Path

from roadcraft.cli import escape_line, format_command, is_stdout_closed, print_lines, run_command
from roadcraft.errors import UserError
from roadcraft.flags import option, positional
from roadcraft.images import PictureError
from serving.client import DEFAULT_SERVER
from serving.signs import Sign, SignClient, find_image_files


@dataclass(frozen=True)
class ClassifyConfig:
    """The flags of `python -m serving.classify`."""

    server: str = option(DEFAULT_SERVER, "HOST:PORT of TF Serving or the local server.")
    model_name: str = option("signs", "The model to use: NAME for exports/NAME.")
    top: int = option(3, "The number of most probable classes to show for each image.", low=1)
    json: bool = option(False, "Print one line of JSON for each file.")
    paths: tuple[str, ...] = positional()


def main(config: ClassifyConfig) -> int:
    """Prints the classification of each image, and returns the exit status: 1 if any image is invalid."""
    if not config.paths:
        raise UserError("give at least one image file or directory")
    paths = list(find_image_files(config.paths))
    if not paths:
        raise UserError(f"no images in {', '.join(config.paths)}")

    error_count = 0
    scene_paths = []
    with SignClient(config.server, config.model_name) as client:
        for path, result in zip(paths, client.classify_many(paths, config.top), strict=True):
            if is_stdout_closed():
                break
            if isinstance(result, PictureError):
                error_count += 1
                print_lines(f"{path}: {result}", file=sys.stderr)
                if config.json:
                    print(json.dumps({"path": str(path), "error": str(result)}))
                continue
            if result.may_be_scene:
                scene_paths.append(path)
            print(_format_json(path, result) if config.json else _format_table(path, result))
    if scene_paths:
        print(_format_detection_hint(scene_paths, config.server), file=sys.stderr if config.json else sys.stdout)
    return 1 if error_count else 0


def _format_json(path: Path, sign: Sign) -> str:
    scores = [asdict(score) for score in sign.top]
    return json.dumps({"path": str(path), **scores[0], "sure": sign.sure, "turned": sign.turned, "top": scores})


def _format_table(path: Path, sign: Sign) -> str:
    lines = [f"{path}: {sign.best.label if sign.sure else 'not sure'}"]
    if sign.turned:
        lines.append("  Rotated by its EXIF orientation first. If a viewer shows it sideways, that tag is wrong.")
    for score in sign.top:
        lines.append(f"  {score.confidence:7.1%}  {score.class_id:3}  {score.label}")
    return "\n".join(map(escape_line, lines))


def _format_detection_hint(scene_paths: list[Path], server: str) -> str:
    flags = [] if server == DEFAULT_SERVER else [f"--server={server}"]
    command = format_command("serving.detect", *flags, scene_paths[0])
    remainder = f" (and likewise for {len(scene_paths) - 1:,} more)" if len(scene_paths) > 1 else ""
    return f"This classifies one sign that fills its image. To detect signs in a full scene{remainder}:\n  {command}"


if __name__ == "__main__":
    run_command(main, ClassifyConfig())

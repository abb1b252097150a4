"""Writes an exported model, with its preprocessing, as a single file for another runtime.

python -m pipeline.export --model=exports/car --format=donkeycar --output=mycar/models/pilot.tflite
python -m pipeline.export --model=exports/signs --output=signs.keras
python -m pipeline.export --model=exports/scenes --format=donkeycar --output=mycar/signs.tflite
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from pipeline.conversion.formats import FORMAT_SUFFIXES, ConversionRequest, FileFormat
from pipeline.conversion.writer import write_model_file
from pipeline.tasks.registry import find_task_for_models
from roadcraft.cli import format_command, print_lines, run_command, wrap_text
from roadcraft.errors import UserError
from roadcraft.flags import option
from serving import repository
from serving.card import CAR_MODEL_NAME, ModelCard, read_card

_CONVERSION_FLAGS = ("model", "format", "output", "network")
_MAX_LISTED_RUNS = 3


@dataclass(frozen=True)
class ExportConfig:
    """The flags of `python -m pipeline.export`."""

    model: str = option(
        "",
        "The export to convert, exports/NAME[/VERSION]. Default: exports/steering, or exports/car for donkeycar.",
    )
    format: Literal["auto", "keras", "tflite", "donkeycar"] = option(
        "auto",
        "donkeycar is a .tflite file for Donkeycar's tflite_linear pilot or, of a scene model, one with a part that "
        "obeys signs. auto follows the suffix of --output.",
    )
    output: str = option("", "The .keras or .tflite file to write.")
    input_size: tuple[int, ...] = option(
        (), "HEIGHT,WIDTH of a scene model's input. Default: 480,640, or 120,160 for donkeycar.", low=32, high=2160
    )
    network: str = option("", "The FILE.py:FUNCTION of a custom model whose layers need custom code.")
    force: bool = option(False, "Write a donkeycar file even of a simulator's model, or of one that will not drive.")
    run_dir: str = option("runs", "The parent of the runs that are searched for a newer model that was held back.")

    def __post_init__(self) -> None:
        if len(self.input_size) not in (0, 2):
            raise UserError(f"--input_size takes HEIGHT,WIDTH; got {','.join(map(str, self.input_size))!r}")


def main(config: ExportConfig) -> None:
    """Converts `config.model` and prints how to use the file."""
    output_path = Path(config.output).expanduser()
    file_format = _select_format(config, output_path)
    default_name = CAR_MODEL_NAME if file_format == "donkeycar" else "steering"
    export = repository.resolve_export(config.model or f"exports/{default_name}")
    task = find_task_for_models([export])
    if file_format not in task.converters:
        raise UserError(
            f"--format for a {task.name} model must be {' or '.join(task.converters)}; got {file_format} for {export}"
        )
    card = read_card(export)
    _print_provenance(export, card)
    _print_rejected_runs(export, card, config)
    request = ConversionRequest(export, card, file_format, output_path, config.network, config.input_size, config.force)
    conversion = task.converters[file_format](request)
    result = write_model_file(export, conversion, output_path)
    print_lines(
        f"Wrote {output_path} from {export}.",
        f"On test images, it gives the export's {result.output_name} to within {result.max_difference:.1g}.",
    )
    if result.labels_path:
        print(f"The class names are in {result.labels_path}, one per line.")
    print_lines(*conversion.usage_lines)


def _select_format(config: ExportConfig, output_path: Path) -> FileFormat:
    """Returns the first format that `config.format` allows and that has the suffix of `output_path`."""
    allowed_suffixes = {name: suffix for name, suffix in FORMAT_SUFFIXES.items() if config.format in (name, "auto")}
    for file_format, suffix in allowed_suffixes.items():
        if output_path.suffix == suffix and not output_path.is_dir():
            return file_format
    expected = " or ".join(sorted(set(allowed_suffixes.values())))
    raise UserError(f"--output must name a file that ends in {expected}; got {config.output!r}")


def _print_provenance(export: Path, card: ModelCard) -> None:
    print(f"Model: {export}")
    print(f"  Run: {card.run_directory or 'not recorded'}, trained {card.created}")
    _print_data_and_verdict(card)


def _print_data_and_verdict(card: ModelCard) -> None:
    print(wrap_text(", ".join(card.data), "  Data: "))
    print(wrap_text(card.verdict or "none, as its run was interrupted", "  Verdict: "), flush=True)


def _print_rejected_runs(export: Path, card: ModelCard, config: ExportConfig) -> None:
    """Lists the newest runs that followed `export` and were held back, with the command that converts each."""
    run_dirs = [Path(config.run_dir).expanduser()]
    if card.run_directory:
        run_dirs.append(Path(card.run_directory).expanduser().parent)
    runs = repository.find_rejected_runs(export, run_dirs)
    for run_directory, run_card in list(runs.items())[:_MAX_LISTED_RUNS]:
        run_config = replace(config, model=str(run_directory / repository.RUN_EXPORT_NAME))
        flags = [f"--{name}={value}" for name in _CONVERSION_FLAGS if (value := getattr(run_config, name))]
        if config.input_size:
            flags.append(f"--input_size={','.join(map(str, config.input_size))}")
        print(f"A newer run was held back: {run_directory}")
        _print_data_and_verdict(run_card)
        print(f"  To write it instead: {format_command('pipeline.export', *flags)}", flush=True)
    if len(runs) > _MAX_LISTED_RUNS:
        print(f"In all, {len(runs)} newer runs were held back.")


if __name__ == "__main__":
    run_command(main, ExportConfig())

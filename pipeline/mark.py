"""Marks ranges of a recording's log lines, which every command then leaves out, and lists its marks."""

import re
from dataclasses import dataclass

from pipeline.tasks.steering.data.marks import add_mark, list_marks, remove_mark
from roadcraft.cli import print_lines, run_command
from roadcraft.errors import UserError
from roadcraft.flags import option, positional


@dataclass(frozen=True)
class MarkConfig:
    """The flags of `python -m pipeline.mark RECORDING`."""

    paths: tuple[str, ...] = positional()
    add: tuple[str, ...] = option((), "Log lines to mark, as in 120-340,900-950.")
    remove: tuple[str, ...] = option((), "Marks to remove, each as it is listed.")
    note: str = option("", "A note to store with the added marks.")


def _parse_line_range(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,15})-(\d{1,15})", text)
    if not match or int(match[1]) > int(match[2]):
        raise UserError(f"--add and --remove take ranges of log lines such as 120-340; got {text!r}")
    return int(match[1]), int(match[2])


def main(config: MarkConfig) -> None:
    """Removes and then adds marks, and prints those that the log has."""
    if len(config.paths) != 1:
        raise UserError(f"give one recording, as in `python -m pipeline.mark RECORDING`; got {len(config.paths)}")
    [log_name] = config.paths
    removed_ranges = list(map(_parse_line_range, config.remove))
    added_ranges = list(map(_parse_line_range, config.add))
    for line_range in removed_ranges:
        remove_mark(log_name, *line_range)
    for line_range in added_ranges:
        add_mark(log_name, *line_range, config.note)
    lines = [f"{mark.format_lines()}  {mark.note}".rstrip() for mark in list_marks(log_name)]
    print_lines(*lines or ["No marks."])


if __name__ == "__main__":
    run_command(main, MarkConfig())

"""Prints the statistics and diagnostics of a recording, or of a dataset of signs or scenes."""

import json
from dataclasses import dataclass

from pipeline.tasks import jobs
from roadcraft.cli import print_lines, run_command
from roadcraft.flags import option


@dataclass(frozen=True)
class DescribeCommandConfig(jobs.DescribeConfig):
    """The describe job's flags, and the output format."""

    json: bool = option(False, "Print JSON, which lists every invalid image and unused file.")


def main(config: DescribeCommandConfig) -> None:
    """Runs the describe job and prints its result."""
    result = jobs.describe(config)
    if config.json:
        print(json.dumps(result.facts, indent=2))
        return
    print(result)
    if result.report:
        print_lines("", f"Report: {result.report}")


if __name__ == "__main__":
    run_command(main, DescribeCommandConfig())

"""Evaluates exported models on encoded images, as a server runs them, and writes a report.

A steering model is evaluated on a recording (open-loop error, replay and closed-loop test) or on unseen built-in
circuits. A sign or scene model is evaluated on a dataset's test split, or on another split if it has none.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pipeline.report.summary import Result, build_comparison_table
from pipeline.tasks import jobs
from roadcraft.cli import escape_line, format_bullet_list, print_lines, run_command, wrap_text
from roadcraft.flags import option


@dataclass(frozen=True)
class EvaluateCommandConfig(jobs.EvaluateConfig):
    """The evaluate job's flags, and the output format."""

    json: bool = option(False, "Print one line of JSON for each model.")


def main(config: EvaluateCommandConfig) -> None:
    """Runs the evaluate job and prints its results."""
    results = jobs.evaluate(config)
    if config.json:
        for result in results:
            print(json.dumps(result.facts))
        return
    print(results[0] if len(results) == 1 else _format_comparison(results))
    if results[-1].report:
        print_lines("", f"Report: {results[-1].report}")


def _format_comparison(results: Sequence[Result]) -> str:
    """Returns each model's verdict, a table of their metrics, and their diagnostics."""
    verdicts = [f"{escape_line(result.facts['model'])}:\n{wrap_text(result.verdict, '  ')}" for result in results]
    table = build_comparison_table([result.summary for result in results])
    blocks = ["\n".join(verdicts), str(table), format_bullet_list(_format_diagnostics(results))]
    return "\n\n".join(filter(None, blocks))


def _format_diagnostics(results: Sequence[Result]) -> Iterator[str]:
    """Yields each distinct diagnostic, prefixed with its models unless it applies to all or already names one."""
    for diagnostic in dict.fromkeys(diagnostic for result in results for diagnostic in result.findings):
        models = [result.facts["model"] for result in results if diagnostic in result.findings]
        repeats_verdict = any(diagnostic.what == result.verdict for result in results)
        text = diagnostic.advice if repeats_verdict else str(diagnostic)
        if len(models) == len(results) or text.startswith(models[0]):
            yield text
        else:
            yield f"For {', '.join(models)}: {text}"


if __name__ == "__main__":
    run_command(main, EvaluateCommandConfig())

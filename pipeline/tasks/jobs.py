"""The train, describe and evaluate jobs for any task, which the commands and `pipeline.api` both call."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, make_dataclass, replace
from pathlib import Path
from typing import Any

from pipeline.conversion.formats import resolve_model_path
from pipeline.recipe import Recipe
from pipeline.report.page import Section
from pipeline.report.summary import EvaluationSummary, Result, build_comparison_table
from pipeline.tasks.registry import TASKS, find_task_for_data, find_task_for_models, validate_data_sources
from pipeline.training.result import Outcome
from roadcraft.errors import UserError
from roadcraft.filesystem import create_timestamped_directory
from roadcraft.flags import option, section
from roadcraft.images import disable_opencv_threads

_DATA_HELP = "Recordings (directory, CSV or zip), 'builtin', or a dataset of signs or scenes."
_RUN_DIR_HELP = "The parent of the report's directory."


def _combine_task_configs(configs: Mapping[str, object]) -> Any:
    """Returns a section that has each task's flags under the task's name."""
    fields = [(name, type(config), section(type(config), f"For {name}")) for name, config in configs.items()]
    return section(make_dataclass("TaskConfigs", fields, frozen=True), "Tasks")


@dataclass(frozen=True)
class DescribeConfig:
    """The flags of the describe job."""

    data: tuple[str, ...] = option((), _DATA_HELP)
    report: bool = option(True, "Write the HTML report.")
    run_dir: str = option("runs", _RUN_DIR_HELP)
    task_configs: Any = _combine_task_configs({name: task.describe_config for name, task in TASKS.items()})


@dataclass(frozen=True)
class EvaluateConfig:
    """The flags of the evaluate job."""

    model: tuple[str, ...] = option(
        ("exports/steering",),
        "exports/NAME[/VERSION], or a .tflite, .keras or .h5 steering model. Several models are compared.",
    )
    data: tuple[str, ...] = option((), _DATA_HELP)
    report: bool = option(True, "Write the HTML report, which details the last model.")
    run_dir: str = option("runs", _RUN_DIR_HELP)
    task_configs: Any = _combine_task_configs({name: task.evaluate_config for name, task in TASKS.items()})


@disable_opencv_threads()
def train(recipe: Recipe[Any]) -> Outcome | None:
    """Runs `recipe` and returns its outcome, or None on a cluster's workers other than the chief."""
    task = TASKS[recipe.run.task]
    validate_data_sources(task, recipe.run.data)
    return task.train(recipe)


@disable_opencv_threads()
def describe(config: DescribeConfig) -> Result:
    """Returns the statistics and diagnostics of the dataset in `config.data`, and writes a report if requested.

    Raises:
        UserError: If the data cannot be read or has no valid image.
    """
    task = find_task_for_data(config.data)
    summary = task.describe(config.data, getattr(config.task_configs, task.name))
    invalid_images = summary.invalid_images
    if invalid_images.is_all_invalid:
        raise UserError(invalid_images.format_summary())
    page = summary.build_page(", ".join(config.data))
    validation_error = summary.validation_error if invalid_images.is_within_limit else invalid_images.format_summary()
    json_object = summary.metrics | {
        "unusable_images": invalid_images.causes,
        "findings": [str(diagnostic) for diagnostic in page.diagnostics],
        "unused_files": [name for diagnostic in page.diagnostics for name in diagnostic.files],
        "refusal": validation_error or None,
    }
    report = None
    if config.report:
        full_page = replace(page, sections=list(summary.build_sections()))
        report = full_page.write(create_timestamped_directory(config.run_dir, "describe"))
        json_object["report"] = str(report)
    return Result(page, json_object, report)


@disable_opencv_threads()
def evaluate(config: EvaluateConfig) -> list[Result]:
    """Returns a result for each model in `config.model`. One shared report compares them and details the last."""
    paths = [resolve_model_path(model) for model in config.model]
    task = find_task_for_models(paths)
    validate_data_sources(task, config.data)
    summaries = task.evaluate(paths, config.data, getattr(config.task_configs, task.name))
    report = _write_evaluation_report(summaries, config) if config.report else None
    return [_build_result(summary, report) for summary in summaries]


def _write_evaluation_report(summaries: Sequence[EvaluationSummary], config: EvaluateConfig) -> Path:
    leading_sections = []
    if len(summaries) > 1:
        table = build_comparison_table([summary.build_summary_page() for summary in summaries])
        leading_sections.append(Section("Side by side", table=table))
    last_summary = summaries[-1]
    page = last_summary.build_page(
        f"{last_summary.model_path} on {', '.join(config.data)}",
        leading_sections=leading_sections,
        extra_diagnostics=last_summary.invalid_images.get_diagnostics(),
    )
    return page.write(create_timestamped_directory(config.run_dir, "evaluate"))


def _build_result(summary: EvaluationSummary, report: Path | None) -> Result:
    json_object = summary.to_json()
    if report:
        json_object["report"] = str(report)
    page = summary.build_summary_page(extra_diagnostics=summary.invalid_images.get_diagnostics())
    return Result(page, json_object, report)

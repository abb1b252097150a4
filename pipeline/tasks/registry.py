"""The list of tasks, and the resolution of a task and its recipe from flags, data or exports."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pipeline.conversion.formats import is_model_file
from pipeline.data.label_files import reject_unread_labels
from pipeline.data.sources import open_source, report_unused_files
from pipeline.recipe import FROM_EXPORT, Recipe, RunConfig, restore_model_config
from pipeline.tasks.definition import TaskDefinition
from pipeline.tasks.scenes.definition import SCENES
from pipeline.tasks.signs.definition import SIGNS
from pipeline.tasks.steering.definition import STEERING
from roadcraft.errors import UserError
from roadcraft.flags import get_flag_values, parse_flags, parse_known_flags, replace_flags, split_flagfile_arguments
from serving import repository
from serving.card import read_card

# `find_task_for_data` tries the tasks in this order.
TASKS: dict[str, TaskDefinition[Any, Any]] = {
    STEERING.name: STEERING,
    SCENES.name: SCENES,
    SIGNS.name: SIGNS,
}
# Each task's sections, by the flag that selects it. `parse_flags` rejects another task's flag on the command line.
_TASK_CONFIGS = {f"--task={name}": task.config for name, task in TASKS.items()}
# Every other model flag determines the meaning of the weights, so fine-tuning cannot change it.
_FINE_TUNABLE_MODEL_FLAGS = {"dropout"}
_SUPPORTED_DATA_HINT = (
    "Give a recording with a table of images and steering; scenes with Pascal VOC, COCO or YOLO labels; or cropped "
    "signs with one directory per class, or a CSV with `path` and `label` columns"
)


def get_task(name: str) -> TaskDefinition[Any, Any]:
    """Returns the task called `name`, or raises UserError."""
    if name not in TASKS:
        raise UserError(f"--task must be {' or '.join(TASKS)}; got {name!r}")
    return TASKS[name]


def find_task_for_data(sources: Sequence[str]) -> TaskDefinition[Any, Any]:
    """Returns the first task that recognizes one of `sources`, the value of --data.

    Raises:
        UserError: If no task does. The message names the format of any label files.
    """
    if not sources:
        raise UserError("give --data: a recording's directory, CSV or zip, or a dataset of signs or scenes")
    for source in sources:
        for task in TASKS.values():
            if task.recognizes_data(source):
                return task
    opened_sources = [open_source(source) for source in sources]
    for opened_source in opened_sources:
        reject_unread_labels(opened_source, opened_source.image_paths, (), _SUPPORTED_DATA_HINT)
    details = "".join(f"{diagnostic.what} " for diagnostic in report_unused_files(opened_sources, (), ""))
    raise UserError(f"found no labels in {', '.join(sources)}. {details}{_SUPPORTED_DATA_HINT}")


def find_task_for_models(paths: Sequence[Path]) -> TaskDefinition[Any, Any]:
    """Returns the task that all models at `paths` share. A single-file model is assumed to be a steering model."""
    names = {STEERING.name if is_model_file(path) else read_card(path).task for path in paths}
    if len(names) != 1:
        raise UserError(
            f"--model takes one or more models of the same task ({' or '.join(TASKS)}); "
            f"got {' and '.join(sorted(names)) or 'none'}"
        )
    return get_task(names.pop())


def validate_data_sources(task: TaskDefinition[Any, Any], sources: Sequence[str]) -> None:
    """Raises UserError if the sign task is given a recording, whose directories of frames it would read as classes."""
    if task is not SIGNS:
        return
    for source in sources:
        if STEERING.recognizes_data(source):
            raise UserError(f"{source} holds recorded driving, not signs; it is for a steering model")


def parse_recipe(arguments: Sequence[str]) -> Recipe[Any]:
    """Returns the recipe that the command-line `arguments` specify.

    In ascending precedence, a flag's value comes from the defaults that --base selects, the flagfiles, and the other
    arguments. Without --task, the task is that of --init_from, or else the default one.

    Raises:
        UserError: If a flag is invalid, belongs to another task, or contradicts the export of --init_from.
    """
    blank_recipes = [task.make_blank_recipe() for task in TASKS.values()]
    run_config = parse_known_flags(RunConfig(task=""), arguments, blank_recipes)
    base_export = repository.resolve_export(run_config.init_from) if run_config.init_from else None
    task = get_task(run_config.task or (read_card(base_export).task if base_export else RunConfig().task))
    if run_config.base == "none":
        defaults = task.make_blank_recipe()
    else:
        defaults = replace_flags(task.load_default_recipe(run_config.data), base="default")
    if base_export:
        return _parse_fine_tuning_recipe(task, base_export, defaults, arguments)
    return parse_flags(defaults, arguments, _TASK_CONFIGS)


def _parse_fine_tuning_recipe(
    task: TaskDefinition[Any, Any], base_export: Path, defaults: Recipe[Any], arguments: Sequence[str]
) -> Recipe[Any]:
    """Returns a recipe with the network and input of `base_export`, and the task's fine-tuning defaults."""
    card = read_card(base_export)
    if card.task != task.name:
        raise UserError(f"--init_from={base_export} is a {card.task} model, but --task is {task.name}")
    flagfile_lines, overrides = split_flagfile_arguments(arguments)
    recipe = parse_flags(defaults, [argument for argument in arguments if argument not in overrides], _TASK_CONFIGS)

    if not any(line.startswith("--init_from=") and line != "--init_from=" for line in flagfile_lines):
        # A flagfile for training from scratch keeps only the values in which it differs from the default recipe.
        sources = parse_flags(recipe, overrides, _TASK_CONFIGS).run.data
        default_values = get_flag_values(task.load_default_recipe(sources))
        flagfile_values = get_flag_values(recipe)
        fine_tuning_values = {
            name: value
            for name, value in task.get_fine_tuning_defaults(card).items()
            if flagfile_values[name] == default_values[name]
        }
        recipe = replace_flags(recipe, **fine_tuning_values)

    inherited_values = get_flag_values(restore_model_config(card))
    if inherited_values["network"] == FROM_EXPORT:
        # A custom network whose layers contain user code is rebuilt from the user's file.
        requested_model = parse_flags(recipe, overrides, _TASK_CONFIGS).model
        if requested_model.is_custom:
            inherited_values["network"] = requested_model.network
    recipe = parse_flags(replace_flags(recipe, **inherited_values), overrides, _TASK_CONFIGS)
    for stage in recipe.get_epoch_recipes():
        for name, value in get_flag_values(stage.model).items():
            if value != inherited_values[name] and name not in _FINE_TUNABLE_MODEL_FLAGS:
                raise UserError(
                    f"--{name} cannot change with --init_from: {base_export} has {inherited_values[name]}; got {value}"
                )
    # The path includes the version, so that the saved flags keep their meaning after this run publishes a later one.
    return replace_flags(recipe, init_from=str(base_export))

"""The interface between a task's package and the commands.

Importing a task's definition must not import TensorFlow, which takes seconds.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from pipeline.conversion.formats import Converter, FileFormat
from pipeline.recipe import Recipe, RunConfig, TaskConfigT
from pipeline.report.summary import DatasetSummary, EvaluationSummary
from pipeline.training.result import Outcome
from roadcraft.errors import UserError
from roadcraft.flags import parse_flags
from roadcraft.tensorflow_setup import import_tensorflow
from serving import repository
from serving.card import ModelCard

if TYPE_CHECKING:
    from pipeline.training.task import Task

# The directory of the default flagfiles and the shipped sign model, in a clone and in an installed wheel.
PACKAGE_ROOT = Path(__file__).parents[2]

DatasetT = TypeVar("DatasetT")


@dataclass(frozen=True)
class NoFlags:
    """The config of a task that adds no flags to a command."""


@dataclass(frozen=True)
class TaskDefinition(Generic[TaskConfigT, DatasetT]):
    """A task's flags and entry points.

    Attributes:
        name: The value of --task, and the default name of its models.
        flagfile: The default recipe, relative to `PACKAGE_ROOT`.
        config: The task's sections of the recipe, with neutral values.
        client_command: The command to suggest once a model is served. It must accept --model_name.
        recognizes_data: Returns whether one source in --data is for this task.
        describe: Summarizes a dataset, given --data and the parsed `describe_config`.
        evaluate: Evaluates each model, given --model, --data and the parsed `evaluate_config`.
        read_training_data: Reads and validates the recipe's data, before TensorFlow is imported.
        build_task: Builds the `Task` from that data and the recipe. It may import TensorFlow.
        describe_config: The flags that the task adds to `describe`, with their defaults.
        evaluate_config: The flags that the task adds to `evaluate`, with their defaults.
        format_deploy_command: Returns the command that converts an export for its device, or None if the export
            runs behind a server.
        select_flagfile: Returns a default recipe that suits --data better than `flagfile`, or None.
        get_fine_tuning_defaults: Returns the defaults that change with --init_from, by flag name, given the base
            model's card.
        converters: The converter of each single-file format that the task's exports can be written in.
    """

    name: str
    flagfile: str
    config: TaskConfigT
    client_command: str
    recognizes_data: Callable[[str], bool]
    describe: Callable[[Sequence[str], Any], DatasetSummary]
    evaluate: Callable[[Sequence[Path], Sequence[str], Any], list[EvaluationSummary]]
    read_training_data: Callable[[Recipe[TaskConfigT]], DatasetT]
    build_task: Callable[[DatasetT, Recipe[TaskConfigT]], "Task[Any]"]
    describe_config: object = NoFlags()
    evaluate_config: object = NoFlags()
    format_deploy_command: Callable[[Path], str | None] = lambda export: None
    select_flagfile: Callable[[Sequence[str]], str | None] = lambda sources: None
    get_fine_tuning_defaults: Callable[[ModelCard], Mapping[str, Any]] = lambda card: {}
    converters: Mapping[FileFormat, Converter] = field(default_factory=dict)

    def make_blank_recipe(self) -> Recipe[TaskConfigT]:
        """Returns the recipe of --base=none, in which every optional feature is disabled."""
        return Recipe(run=RunConfig(task=self.name), task_config=self.config)

    def load_default_recipe(self, sources: Sequence[str] = ()) -> Recipe[TaskConfigT]:
        """Returns the recipe of the default flagfile for `sources`, the value of --data."""
        flagfile = self.select_flagfile(sources) or self.flagfile
        return parse_flags(self.make_blank_recipe(), [f"--flagfile={PACKAGE_ROOT / flagfile}"])

    def format_client_command(self, model_name: str) -> str:
        """Returns the command that uses the served model `model_name`."""
        return self.client_command if model_name == self.name else f"{self.client_command} --model_name={model_name}"

    def train(self, recipe: Recipe[Any]) -> Outcome | None:
        """Runs `recipe` and returns its outcome, or None on a cluster's workers other than the chief."""
        start_time = time.monotonic()
        # The stages, the network's file, the data and the repository are validated first, so that errors come early.
        recipe.get_epoch_recipes()
        network_path = recipe.model.custom_network_path
        if network_path and not network_path.is_file():
            raise UserError(f"--network names {network_path}, which does not exist")
        export_dir = Path(recipe.run.export_dir).expanduser()
        if recipe.run.model_name:
            repository.validate_model_name(export_dir, recipe.run.model_name, self.name)
        dataset = self.read_training_data(recipe)
        repository.create_repository(export_dir)

        import_tensorflow(has_small_ops=recipe.has_small_ops)
        from pipeline.training.distribution import create_distribution, use_op_determinism
        from pipeline.training.run import run_training

        precision = recipe.run.precision
        if precision == "auto" and recipe.model.is_custom:
            # Some layers, and some user code, do not work in 16 bits.
            precision = "float32"
        distribution = create_distribution(precision)
        task = self.build_task(dataset, recipe)
        with use_op_determinism(distribution, recipe.model.is_custom):
            return run_training(recipe, task, distribution, start_time)

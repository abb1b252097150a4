"""Trains a model, evaluates it on the validation set, and publishes it unless the current version is better.

python -m pipeline.train --flagfile=steer.flags --data=RECORDING
python -m pipeline.train --flagfile=signs.flags --data=DIR
python -m pipeline.train --flagfile=scenes.flags --data=DIR
"""

from pathlib import Path
from typing import Any

from pipeline.recipe import Recipe
from pipeline.tasks import jobs
from pipeline.tasks.registry import TASKS, parse_recipe
from roadcraft.cli import run_command


def main(recipe: Recipe[Any]) -> None:
    """Runs `recipe`, and prints the commands that use the new model."""
    outcome = jobs.train(recipe)
    if outcome is None:  # Only a cluster's chief has the model.
        return
    task = TASKS[recipe.run.task]
    export_dir = Path(recipe.run.export_dir).expanduser()
    client_command = task.format_client_command(outcome.version.parent.name)
    print(outcome.format_next_steps(export_dir, client_command, task.format_deploy_command(outcome.version)))


if __name__ == "__main__":
    run_command(
        main, parse_recipe, extra_help_configs=[task.load_default_recipe().task_config for task in TASKS.values()]
    )

"""The Python API for scripts and notebooks, documented in docs/python.md.

Keyword arguments are the commands' flags, as in `train("laps", epochs=4, flip=False)`. An error that a command would
print is raised as `UserError`.
"""

import gc
import os
from collections.abc import Callable, Sequence
from typing import Any, overload

from pipeline.evaluation.exported_model import LocalModel
from pipeline.report.summary import Result
from pipeline.tasks import jobs
from pipeline.tasks.registry import parse_recipe
from pipeline.training.result import Outcome
from roadcraft.cli import configure_logging
from roadcraft.errors import UserError
from roadcraft.flags import format_arguments, parse_flags
from roadcraft.images import PictureError
from serving import repository

__all__ = ["LocalModel", "Outcome", "PictureError", "Result", "UserError", "describe", "evaluate", "load", "train"]

PathLike = str | os.PathLike[str]
DataSources = PathLike | Sequence[PathLike]
# An export's directory, or the return value of `train` or `load`.
ModelLike = PathLike | Outcome | LocalModel


def describe(data: DataSources, **flags: Any) -> Result:
    """Returns the statistics and diagnostics of a recording or a dataset.

    Args:
        data: One path, or a list of paths.
        **flags: The flags of `pipeline.describe`.
    """
    configure_logging()
    arguments = format_arguments(data=_to_list(data), **flags)
    return jobs.describe(parse_flags(jobs.DescribeConfig(), arguments))


def train(
    data: DataSources | None = None,
    *,
    network: str | Callable[..., Any] | None = None,
    init_from: ModelLike | None = None,
    **flags: Any,
) -> Outcome:
    """Trains and evaluates a model, and publishes it unless the current version is better. It prints its progress.

    Args:
        data: One path, or a list of paths. None selects the recipe's --data.
        network: The value of --network, or a module-level function that returns a Keras model.
        init_from: The model to fine-tune.
        **flags: The other flags of `pipeline.train`.

    Raises:
        UserError: If a flag or the data is invalid, training diverges, the model is no better than the trivial
            predictor, or this process is a cluster's worker other than the chief.
    """
    configure_logging()
    if callable(network):
        if not network.__qualname__.isidentifier():
            raise UserError(f"network must be a module-level function defined with def; got {network.__qualname__}")
        network = f"{network.__module__}:{network.__name__}"
    stage_arguments = [f"--stage={stage}" for stage in _to_list(flags.pop("stage", ()))]
    arguments = format_arguments(data=data and _to_list(data), network=network, init_from=init_from, **flags)
    outcome = jobs.train(parse_recipe([*arguments, *stage_arguments]))
    # The run's graphs and cached images are in reference cycles, and a process with TensorFlow rarely collects those.
    gc.collect()
    if outcome is None:
        raise UserError("this worker has finished training; in a cluster, only the chief (the first) has the model")
    return outcome


@overload
def evaluate(model: ModelLike, data: DataSources, **flags: Any) -> Result: ...
@overload
def evaluate(model: list[ModelLike], data: DataSources, **flags: Any) -> list[Result]: ...
def evaluate(model: Any, data: DataSources, **flags: Any) -> Result | list[Result]:
    """Evaluates one model, or a list of models on the same data.

    Args:
        model: A model or a list of models. A steering model may be a .tflite, .keras or .h5 file.
        data: One path, or a list of paths.
        **flags: The flags of `pipeline.evaluate`.

    Returns:
        A result, or a list of results if `model` is a list.
    """
    configure_logging()
    arguments = format_arguments(model=_to_list(model), data=_to_list(data), **flags)
    results = jobs.evaluate(parse_flags(jobs.EvaluateConfig(), arguments))
    return results if isinstance(model, list | tuple) else results[0]


def load(model: ModelLike) -> LocalModel:
    """Loads the export of `model` to run in this process, without a server."""
    return LocalModel(repository.resolve_export(os.fspath(model)))


def _to_list(value: Any) -> list[Any]:
    return [value] if isinstance(value, str | os.PathLike) else list(value)

"""Checkpoints: a run's variables and history after an epoch, stored as an .npz file of named arrays."""

import io
import json
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import keras
import numpy as np
from numpy.typing import NDArray

from roadcraft.errors import UserError
from roadcraft.filesystem import write_atomically

CHECKPOINT_FORMAT = 2
_NETWORK_PREFIX = "network/"
_OPTIMIZER_PREFIX = "optimizer/"
# Only mixed_float16 has these variables, so a run that resumes on other hardware may gain or lose them.
_LOSS_SCALE_PREFIX = "loss_scale/"
_FORMAT_1_LOSS_SCALE_NAMES = ("iteration", "learning_rate", "step_counter", "dynamic_scale")

Variables = Mapping[str, keras.Variable]


@dataclass(frozen=True)
class Checkpoint:
    """The values of a run's variables by name, and the metrics of each finished epoch."""

    arrays: dict[str, NDArray[Any]]
    history: list[dict[str, float]]

    @classmethod
    def from_bytes(cls, content: bytes, variables: Variables) -> Self:
        """Parses the `content` of an .npz file. The run's `variables` supply the names that format 1 lacks.

        Raises:
            UserError: If the format is newer than `CHECKPOINT_FORMAT`.
        """
        with np.load(io.BytesIO(content)) as archive:
            arrays = dict(archive)
        stored_format = arrays.pop("format")
        history = json.loads(str(arrays.pop("history")))
        if stored_format > CHECKPOINT_FORMAT:
            raise UserError(f"the checkpoint was written by a newer Roadcraft (checkpoint format {stored_format})")
        if stored_format == 1:
            arrays = _migrate_format_1(arrays, variables)
        return cls(arrays, history)

    def save(self, path: Path) -> None:
        """Writes the checkpoint to `path` atomically."""
        arrays: dict[str, Any] = self.arrays
        with write_atomically(path) as staging_path:
            np.savez(staging_path, format=CHECKPOINT_FORMAT, history=json.dumps(self.history), **arrays)

    def assign_to(self, variables: Variables) -> None:
        """Sets each of `variables` to the array with its name.

        Raises:
            UserError: If an array other than the loss scale's is missing or has another shape.
        """
        for name, variable in variables.items():
            if name in self.arrays and self.arrays[name].shape == tuple(variable.shape):
                variable.assign(self.arrays[name])
            elif not name.startswith(_LOSS_SCALE_PREFIX):
                raise UserError(f"the checkpoint has no {name} of shape {variable.shape}; --noresume starts a new run")


def get_network_variables(network: keras.Model) -> Variables:
    """Returns the network's variables by checkpoint name, such as network/conv1/kernel."""
    variables: dict[str, keras.Variable] = {}
    for layer in network.layers:
        for index, variable in enumerate(layer.variables):
            name = f"{_NETWORK_PREFIX}{layer.name}/{variable.name}"
            # A layer with sublayers, such as attention, has several variables with the same name.
            if name in variables:
                name = f"{name}_{index}"
            variables[name] = variable
    return variables


def get_optimizer_variables(optimizer: keras.Optimizer) -> Variables:
    """Returns the optimizer's variables by checkpoint name, such as optimizer/conv1_kernel_momentum."""
    inner_optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    inner_ids = {id(variable) for variable in inner_optimizer.variables}
    variables = {}
    for variable in optimizer.variables:
        prefix = _OPTIMIZER_PREFIX if id(variable) in inner_ids else _LOSS_SCALE_PREFIX
        variables[prefix + variable.name] = variable
    return variables


def is_valid_checkpoint(path: Path) -> bool:
    """Returns whether `path` exists and is a zip archive whose checksums match."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except (OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile):
        return False


def _migrate_format_1(arrays: dict[str, NDArray[Any]], variables: Variables) -> dict[str, NDArray[Any]]:
    """Names the arrays of format 1, which numbers them in Keras's order, with any loss scale variables first."""
    named_arrays: dict[str, NDArray[Any]] = {}
    for prefix in (_NETWORK_PREFIX, _OPTIMIZER_PREFIX):
        names = [name for name in variables if name.startswith(prefix)]
        values = [array for key, array in arrays.items() if key.startswith(prefix)]
        if len(values) == len(names) + len(_FORMAT_1_LOSS_SCALE_NAMES):
            names = [_LOSS_SCALE_PREFIX + name for name in _FORMAT_1_LOSS_SCALE_NAMES] + names
        named_arrays |= dict(zip(names, values, strict=False))
    return named_arrays

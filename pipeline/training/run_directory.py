"""A run's directory, which holds its flags and checkpoints, and the rules for resuming an interrupted run.

A run resumes only if its flags, the fingerprint of its data and the fingerprint of its network are unchanged.
"""

import hashlib
import inspect
import json
import logging
import re
import zlib
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import filelock
import keras
import numpy as np

from pipeline.recipe import Recipe
from pipeline.training.checkpoints import is_valid_checkpoint
from pipeline.training.task import Examples, Task
from roadcraft.filesystem import create_timestamped_directory, write_file
from roadcraft.flags import list_flags, replace_flags, serialize_flags
from roadcraft.images import read_image_bytes

logger = logging.getLogger(__name__)

_FLAGFILE_NAME = "recipe.flags"
# This file exists until the run has finished. It holds one flag per line, and then a line of fingerprints.
_MARKER_FILENAME = "unfinished"


class RunDirectory:
    """Locks the directory of an interrupted run with the same flags, data and network, or else a new directory.

    Args:
        task: The task to train.
        network: The network to train.
        flags: The lines of the flagfile that is saved for repeating the run.
    """

    path: Path

    def __init__(self, task: Task[Any], network: keras.Model, flags: Sequence[str]) -> None:
        recipe = task.recipe
        self._export_from = recipe.optimization.export_from
        parent = Path(recipe.run.run_dir).expanduser()
        fingerprint, legacy_pattern = _compute_fingerprints(task.examples, network)
        if not (recipe.run.resume and self._lock_interrupted_run(parent, recipe, (fingerprint, legacy_pattern))):
            self._try_lock(create_timestamped_directory(parent, recipe.run.task))
        write_file(self.path / _FLAGFILE_NAME, "\n".join(flags) + "\n")
        write_file(self.path / _MARKER_FILENAME, "\n".join([*serialize_flags(recipe), fingerprint]))

    def get_checkpoint_path(self, name: str) -> Path:
        """Returns the path of the checkpoint `name`, which is "best" or "latest"."""
        return self.path / "checkpoints" / f"{name}.npz"

    def read_resume_checkpoint(self) -> bytes | None:
        """Returns a checkpoint from which the run ends as an uninterrupted one would, or None if there is none."""
        best_path = self.get_checkpoint_path("best")
        latest_path = self.get_checkpoint_path("latest")
        if not is_valid_checkpoint(latest_path) and is_valid_checkpoint(best_path):
            logger.warning("%s is corrupt or missing, so the run resumes from %s.", latest_path, best_path.name)
            write_file(latest_path, best_path.read_bytes())
        for required_path in (latest_path, self.get_checkpoint_path(self._export_from)):
            if not is_valid_checkpoint(required_path):
                if latest_path.exists() or best_path.exists():
                    logger.warning("%s is corrupt or missing, so the run restarts from epoch 1.", required_path)
                return None
        return latest_path.read_bytes()

    def mark_finished(self) -> None:
        """Prevents later runs from resuming this one, and releases the lock."""
        (self.path / _MARKER_FILENAME).unlink()
        self.release_lock()

    def release_lock(self) -> None:
        """Releases the directory's lock, if it is still held."""
        self._lock.release()

    def _lock_interrupted_run(self, parent: Path, recipe: Recipe[Any], patterns: Collection[str]) -> bool:
        """Locks the newest matching run under `parent`, and returns whether there is one."""
        for marker in sorted(parent.glob(f"{recipe.run.task}-*/{_MARKER_FILENAME}"), reverse=True):
            if _is_same_run(marker, recipe, patterns) and self._try_lock(marker.parent):
                return True
        return False

    def _try_lock(self, directory: Path) -> bool:
        """Returns False if another process is training in `directory`."""
        self.path = directory
        self._lock = filelock.FileLock(directory / ".lock")
        try:
            self._lock.acquire(blocking=False)
        except filelock.Timeout:
            return False
        return True


def _compute_fingerprints(examples: Examples, network: keras.Model) -> tuple[str, str]:
    """Returns the run's fingerprint, and a regular expression for the one that an earlier release stores."""
    suffix = f"network {compute_network_fingerprint(network)}"
    if examples.source_digest:
        # Release 0.2.0 stores a digest of its own generated examples, which cannot be computed again.
        return f"source {examples.source_digest} {suffix}", rf"data \w+ {suffix}"
    return f"data {compute_data_fingerprint(examples)} {suffix}", _compute_legacy_fingerprint(examples)


def compute_data_fingerprint(examples: Examples) -> str:
    """Returns a SHA-256 digest of the labels, the weights and the images' content.

    Paths and modification times are excluded, because an archive is extracted to a new directory in each run.
    """
    read_source = read_image_bytes if examples.is_on_disk else bytes
    checksums = [zlib.crc32(read_source(source)) for source in examples.images]
    return hashlib.sha256(_serialize_labels(examples) + np.array(checksums, "<u4").tobytes()).hexdigest()


def compute_network_fingerprint(network: keras.Model) -> str:
    """Returns a SHA-256 digest of each layer's config, inputs and user code. It is the same in every precision."""
    layers = []
    producer_indices: dict[int, int] = {}
    for index, layer in enumerate(network.operations):
        config = {name: value for name, value in layer.get_config().items() if name not in ("name", "dtype")}
        input_indices = [producer_indices.get(id(tensor)) for tensor in keras.tree.flatten(layer.input)]
        producer_indices |= {id(tensor): index for tensor in keras.tree.flatten(layer.output)}
        layers.append([_get_layer_source(type(layer)), config, input_indices])
    return hashlib.sha256(json.dumps(layers, sort_keys=True, default=str).encode()).hexdigest()


def _compute_legacy_fingerprint(examples: Examples) -> str:
    """Returns the fingerprint that release 0.1.0 stores: the file name or size of every 20th image."""
    identifiers = [Path(source).name if examples.is_on_disk else len(source) for source in examples.images[::20]]
    return hashlib.sha256(_serialize_labels(examples) + ascii(identifiers).encode()).hexdigest()


def _serialize_labels(examples: Examples) -> bytes:
    return np.column_stack(list(examples.labels.values())).tobytes() + examples.weights.tobytes()


def _get_layer_source(layer_class: type) -> str:
    """Returns the source code of a user's layer class, or only the name of one from Keras or Roadcraft."""
    if layer_class.__module__.startswith(("keras.", "model.")):
        return layer_class.__name__
    try:
        return inspect.getsource(layer_class)
    except (OSError, TypeError):  # A class that is defined in a notebook has no source file.
        return layer_class.__name__


def _is_same_run(marker: Path, recipe: Recipe[Any], patterns: Collection[str]) -> bool:
    *stored_lines, fingerprint = marker.read_text("utf-8", errors="replace").splitlines() or [""]
    if not any(re.fullmatch(pattern, fingerprint) for pattern in patterns):
        return False
    # An earlier release's marker may list flags that the task does not have, which are ignored, and lack newer
    # flags, which take their neutral values.
    names = {flag.name for flag in list_flags(recipe) if flag.field.metadata.get("affects_training", True)}
    neutral_recipe = replace_flags(recipe, **{flag.name: flag.field.default for flag in list_flags(recipe)})
    stored_flags = _group_flag_lines(serialize_flags(neutral_recipe), names) | _group_flag_lines(stored_lines, names)
    return stored_flags == _group_flag_lines(serialize_flags(recipe), names)


def _group_flag_lines(lines: Sequence[str], names: Collection[str]) -> dict[str, list[str]]:
    """Maps each of `names` that occurs in the flagfile `lines` to the lines that set it."""
    lines_by_name = {}
    for name in names:
        matching_lines = [line for line in lines if line.partition("=")[0] in (f"--{name}", f"--no{name}")]
        if matching_lines:
            lines_by_name[name] = matching_lines
    return lines_by_name

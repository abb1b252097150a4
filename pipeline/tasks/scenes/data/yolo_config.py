"""Reads the data.yaml of an Ultralytics data set: its class names, its keypoint shape and the paths of its splits."""

import math
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from pipeline.data import tables
from pipeline.data.label_files import read_file_head
from pipeline.data.sources import Source
from pipeline.data.splits import SplitName
from pipeline.tasks.scenes.data.annotations import MAX_CLASSES
from roadcraft.errors import UserError
from roadcraft.filesystem import decode_text

CONFIG_SUFFIXES = (".yaml", ".yml")

_MAX_FILE_BYTES = 200_000
_MAX_PATHS_PER_SPLIT = 1000
_MAX_PATH_LENGTH = 1000
_MAX_TAIL_DEPTH = 10
_CLASS_KEY = re.compile(r"""\b(?:names|nc)["']? *:""")
_SPLIT_KEYS: dict[str, SplitName] = {
    "train": "train",
    "val": "valid",
    "valid": "valid",
    "validation": "valid",
    "test": "test",
}
# BaseLoader keeps YAML's spellings of "no value" as strings.
_NULL_VALUES = ("", "~", "null", "None")


@dataclass(frozen=True)
class YoloConfig:
    """The contents of a data.yaml.

    Attributes:
        path: The file.
        class_names: The name of each class id, which is empty for an id without one.
        keypoint_value_count: How many numbers follow the box on each line of pose labels; 0 for other labels.
        root: The value of `path`, to which the splits' paths are relative.
        split_paths: Each split with one of its directories or image lists, as the file spells it.
    """

    path: Path
    class_names: list[str]
    keypoint_value_count: int
    root: str
    split_paths: list[tuple[SplitName, str]]

    def resolve_path(self, split_path: str, source_root: Path | None = None) -> Path | None:
        """Returns the local directory or file for one of `split_paths`, or None if there is none.

        A path that does not exist as stated was written for another working directory or machine. It resolves to its
        longest tail that exists in the file's directory or in `source_root`.

        Args:
            split_path: The path as the file spells it.
            source_root: If given, the result is under this directory.
        """
        directory = self.path.parent
        stated_path = Path(self.root, split_path)
        parts = [part for part in stated_path.parts if part not in (stated_path.anchor, "..")][-_MAX_TAIL_DEPTH:]
        candidates = [
            directory / stated_path,
            # Roboflow's paths begin with a "../" that does not apply.
            directory / self.root / split_path.removeprefix("../"),
            *(
                parent.joinpath(*parts[start:])
                for start in range(len(parts))
                for parent in (directory, source_root or directory)
            ),
        ]
        for candidate in candidates:
            # Unlike Path.exists, this accepts a path that is too long.
            if not os.path.exists(candidate):  # noqa: PTH110
                continue
            # The source's files are listed under their symbolic links, but its root is resolved.
            for path in (Path(os.path.normpath(candidate)), candidate.resolve()):
                if source_root is None or path.is_relative_to(source_root):
                    return path
        return None


@dataclass(frozen=True)
class ConfiguredSource(Source):
    """The data set of a data.yaml that was given as --data. That file need not be under `root`."""

    config: YoloConfig | None = None


def open_configured_source(path: Path) -> ConfiguredSource:
    """Opens the directory of the data.yaml at `path` or, if its splits are elsewhere, the directory that has them."""
    directory = path.parent.resolve()
    config = _read_config(directory / path.name, str(path))
    split_paths = [config.resolve_path(split_path) for _, split_path in config.split_paths] if config else []
    data_directories = [_get_data_directory(split_path) for split_path in split_paths if split_path]
    if all(data_directory.is_relative_to(directory) for data_directory in data_directories):
        return ConfiguredSource(directory, path.parent, config=config)
    try:
        root = Path(os.path.commonpath(data_directories))
    except ValueError:
        raise UserError(f"the splits of {path} are on different drives; pass each as an item of --data") from None
    return ConfiguredSource(root, root, config=config)


def read_configs(source: Source) -> list[YoloConfig]:
    """Returns the config that was given as --data, or else every YAML file of `source` that describes a data set.

    Raises:
        UserError: If such a file is invalid.
    """
    if isinstance(source, ConfiguredSource) and source.config:
        return [source.config]
    configs = (_read_config(path, source.get_display_name(path)) for path in source.find_files(*CONFIG_SUFFIXES))
    return list(filter(None, configs))


def _get_data_directory(split_path: Path) -> Path:
    """Returns the directory that contains both the images and the labels of `split_path`."""
    for directory in (split_path, *split_path.parents):
        if directory.name == "images" and (directory.parent / "labels").is_dir():
            return directory.parent
    return split_path if split_path.is_dir() else split_path.parent


def _read_config(path: Path, display_name: str) -> YoloConfig | None:
    if not _CLASS_KEY.search(read_file_head(path)):
        return None
    try:
        # BaseLoader keeps every value as a string. Other loaders would parse the class name `no` as False.
        document = yaml.load(decode_text(tables.read_table_bytes(path, _MAX_FILE_BYTES)), yaml.BaseLoader)
        if not isinstance(document, dict) or not ("names" in document or {"nc", "train"} <= document.keys()):
            return None
        return YoloConfig(
            path=path,
            class_names=_parse_class_names(document.get("names", [])),
            keypoint_value_count=_parse_keypoint_value_count(_get_strings(document, "kpt_shape")),
            root=next(iter(_get_strings(document, "path")), ""),
            split_paths=[(split, value) for key, split in _SPLIT_KEYS.items() for value in _get_strings(document, key)],
        )
    except (yaml.YAMLError, tables.TableError, ValueError, OverflowError, RecursionError) as error:
        cause = " ".join(str(error).split()).replace('in "<unicode string>",', "at")
        raise UserError(f"cannot read {display_name}: {cause}") from None


def _get_strings(document: dict[str, Any], key: str) -> list[str]:
    """Returns the value of `key` as a list. It never traverses a nested value, which aliases can make exponential."""
    value = document.get(key, [])
    values = value if isinstance(value, list) else [value]
    if not all(isinstance(item, str) for item in values):
        raise ValueError(f"`{key}` must be a value or a flat list; got nested lists, mappings or aliases of them")
    if len(values) > _MAX_PATHS_PER_SPLIT or any(len(item) > _MAX_PATH_LENGTH for item in values):
        raise ValueError(
            f"`{key}` is over the limit of {_MAX_PATHS_PER_SPLIT:,} items of {_MAX_PATH_LENGTH:,} characters"
        )
    return [item.replace("\\", "/") for item in values if item not in _NULL_VALUES]


def _parse_class_names(names: Any) -> list[str]:
    if isinstance(names, dict) and all(key.isdecimal() and int(key) < MAX_CLASSES for key in names):
        names_by_id = {int(key): name for key, name in names.items()}
        if len(names_by_id) < len(names):
            raise ValueError("`names` has the same class id twice")
        names = [names_by_id.get(class_id, "") for class_id in range(max(names_by_id, default=-1) + 1)]
    if not isinstance(names, list) or len(names) > MAX_CLASSES or not all(isinstance(name, str) for name in names):
        raise ValueError(
            f"`names` must be a list of at most {MAX_CLASSES:,} names, or a mapping from class ids to names, "
            "without nested lists or aliases of them"
        )
    return [name.strip() for name in names]


def _parse_keypoint_value_count(shape: list[str]) -> int:
    if shape and (len(shape) != 2 or not all(map(str.isdecimal, shape))):
        raise ValueError(f"`kpt_shape` must be two integers, such as [17, 3]; got {shape}")
    return math.prod(map(int, shape)) if shape else 0

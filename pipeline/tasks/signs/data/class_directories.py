"""Infers which directories of a data set are classes, which are splits, and which only wrap other directories."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from pipeline.data.splits import SplitName, find_split_directories, is_generic_name

# Kaggle's GTSRB has a drawing of each sign in Meta.
_NON_CLASS_NAMES = {"meta", "image", "images"}
# Names of recording sessions, dates, and the modalities or labels of one set of frames.
_SESSION_NAME = re.compile(
    r"(?:(?:run|lap|session|drive|recording|rec|take|trip|tub|video|vid|clip|seq|sequence|episode|scene|batch|camera|cam"
    r"|frame|rgb|depth|mask|segmentation|label|annotation|dataset|data|output|log)s?|(?:19|20)\d\d\D?\d\d\D?\d\d)"
    r"(?:[\W\d_]|(?<=\d)t)*",
    re.IGNORECASE,
)
# A class may have variants, such as day and night. A directory that has more subdirectories than this, and more than
# it has siblings, contains classes.
_MAX_VARIANTS_PER_CLASS = 3


@dataclass(eq=False)
class DirectoryNode:
    """A directory that has images somewhere below it.

    Attributes:
        path: The path relative to the root of the tree.
        image_paths: The images that are directly in the directory.
        children: The subdirectories, by name.
    """

    path: str = ""
    image_paths: list[str] = field(default_factory=list)
    children: dict[str, "DirectoryNode"] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.path.rpartition(os.sep)[2]

    @cached_property
    def child_splits(self) -> dict[str, SplitName]:
        """The split of each subdirectory whose name denotes one."""
        return find_split_directories(self.children)

    def walk_tree(self, split: SplitName | None = None) -> Iterator[tuple["DirectoryNode", SplitName | None]]:
        """Yields this node and its descendants, each with the innermost split on its path, or else with `split`."""
        yield self, split
        for name, child in self.children.items():
            yield from child.walk_tree(self.child_splits.get(name, split))

    def has_splits(self) -> bool:
        """Returns whether any descendant is named after a split and has subdirectories."""
        return any(node.children[name].children for node, _ in self.walk_tree() for name in node.child_splits)


class ClassDirectory(NamedTuple):
    """A directory whose images have one class, and the split that its ancestors name, if any."""

    node: DirectoryNode
    split: SplitName | None


def build_directory_tree(image_paths: Mapping[str, str]) -> DirectoryNode:
    """Returns the root of the tree for `image_paths`, which maps paths relative to that root to actual paths."""
    nodes = {"": DirectoryNode()}

    def get_or_create_node(path: str) -> DirectoryNode:
        if path not in nodes:
            parent_path, _, name = path.rpartition(os.sep)
            nodes[path] = DirectoryNode(path)
            get_or_create_node(parent_path).children[name] = nodes[path]
        return nodes[path]

    for relative_path, actual_path in image_paths.items():
        get_or_create_node(relative_path.rpartition(os.sep)[0]).image_paths.append(actual_path)
    return nodes[""]


def find_class_directories(parent: DirectoryNode, split: SplitName | None = None) -> Iterator[ClassDirectory]:
    """Yields the class directories below `parent`, which is in `split`. Images outside them have no class."""
    candidates = [
        child
        for name, child in parent.children.items()
        if name not in parent.child_splits and (child.children or name.lower() not in _NON_CLASS_NAMES)
    ]
    nested_splits = {name: value for name, value in parent.child_splits.items() if parent.children[name].children}
    splits = nested_splits
    if set(nested_splits.values()) == {"train"}:
        # Beside "bus" and "tram", "train" is a class.
        splits = {name: value for name, value in splits.items() if _has_classes(parent.children[name], candidates)}
    for name, child_split in splits.items():
        yield from find_class_directories(parent.children[name], child_split)
    if "train" in splits.values():
        return

    wrappers = [candidate for candidate in candidates if _is_wrapper(candidate, candidates)]
    if not wrappers and len(candidates) == 1 and candidates[0].children and splits == nested_splits:
        wrappers = candidates
    for wrapper in wrappers:
        yield from find_class_directories(wrapper, split)
    if wrappers or not candidates:
        return

    # Images directly in test/ are more often unlabeled than a class.
    split_like_classes = [name for name, value in parent.child_splits.items() if name not in splits and value != "test"]
    for name, child in parent.children.items():
        if child in candidates or name in split_like_classes:
            yield ClassDirectory(child, split)


def is_session_name(name: str) -> bool:
    """Returns whether a directory's `name`, such as `lap2` or a date, says how its images were recorded."""
    return bool(_SESSION_NAME.fullmatch(name))


def _has_classes(node: DirectoryNode, candidates: Sequence[DirectoryNode]) -> bool:
    """Returns whether `node` has too many subdirectories to be one class among `candidates`."""
    siblings = [candidate for candidate in candidates if candidate is not node]
    max_variants = _MAX_VARIANTS_PER_CLASS if any(sibling.children for sibling in siblings) else 0
    return len(node.children) > max(len(siblings), max_variants)


def _is_wrapper(node: DirectoryNode, candidates: Sequence[DirectoryNode]) -> bool:
    if not node.children:
        return False
    return node.has_splits() or (is_generic_name(node.name) and _has_classes(node, candidates))

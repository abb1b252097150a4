"""Infers the split (training, validation or test) from the name of a file or a directory."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Literal

SplitName = Literal["train", "valid", "test"]

_SPLIT_PATTERNS: dict[SplitName, str] = {
    "test": "test(?:ing)?",
    "valid": "val(?:id(?:ation)?)?",
    "train": "train(?:ing)?",
}
_GENERIC_WORDS = "my|the|all|final|gtsrb|traffic|signs?|data|sets?|split|images?|imgs?|pictures|pics|photos"
_MAX_GENERIC_NAME_LENGTH = 60


def parse_split_name(name: str) -> SplitName | None:
    """Returns the split that any word of the file name `name` denotes, or None."""
    split, _ = _partition_name(name)
    return split


def is_generic_name(name: str) -> bool:
    """Returns whether `name` consists only of generic words, as `myData` does."""
    letters = "".join(_split_words(name))
    return len(letters) <= _MAX_GENERIC_NAME_LENGTH and bool(re.fullmatch(f"(?:{_GENERIC_WORDS})+", letters))


def find_split_directories(names: Iterable[str]) -> dict[str, SplitName]:
    """Maps each of the sibling directory `names` that denotes a split to that split.

    A name with other, non-generic words denotes a split only if a sibling with the same words denotes another:
    `seg_train` beside `seg_test` does, and `train crossing` does not.
    """
    splits_by_remainder: dict[str, dict[str, SplitName]] = defaultdict(dict)
    for name in names:
        split, remainder = _partition_name(name)
        if split:
            splits_by_remainder[remainder][name] = split
    split_directories: dict[str, SplitName] = {}
    for remainder, splits in splits_by_remainder.items():
        if not remainder or is_generic_name(remainder) or len(set(splits.values())) > 1:
            split_directories.update(splits)
    return split_directories


def _split_words(name: str) -> list[str]:
    """Returns the lowercased words of `name`, splitting at non-letters and at camelCase boundaries."""
    return re.findall(r"[^\W\d_]+", re.sub("([a-z])([A-Z])", r"\1 \2", name).lower())


def _partition_name(name: str) -> tuple[SplitName | None, str]:
    """Returns the split that `name` denotes, and its remaining words concatenated."""
    words = _split_words(name)
    for split, pattern in _SPLIT_PATTERNS.items():
        remaining_words = [word for word in words if not re.fullmatch(f"{pattern}(?:set|data|images)?", word)]
        if len(remaining_words) < len(words):
            return split, "".join(remaining_words)
    return None, "".join(words)

"""Resolves the image paths in a table, which may have been written on another machine, to local files.

A missing image must stay missing: a file of the same name in another directory may belong to another class or
another recording.
"""

import functools
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from pipeline.data.diagnostics import Diagnostic, format_truncated_list, pluralize
from roadcraft.images import IMAGE_SUFFIXES

# A spreadsheet may write 1200 with a thousands separator, or as 1200.0.
_FRAME_NUMBER = re.compile(r"([1-9]\d{0,2}(?:[,.'\s]\d{3}){1,5}|\d{1,20})(?:[.,]0+)?")


class _PrefixMapping(NamedTuple):
    """The prefixes in which a listed directory and a local directory differ, after their common suffix is removed."""

    listed_prefix: str
    local_prefix: str
    has_common_suffix: bool


class _PathCandidate(NamedTuple):
    mapping: _PrefixMapping
    local_path: str


class _PrefixRank(NamedTuple):
    """The sort key of a local prefix. The greatest key wins."""

    is_exact: bool
    is_likely: bool
    match_count: int
    negative_depth: int


def resolve_image_paths(
    listed_paths: Sequence[str],
    local_images: Mapping[str, str],
    table_name: str,
    is_unique: Callable[[str], object] = lambda name: False,
    is_likely: Callable[[str], bool] = lambda directory: False,
) -> tuple[dict[str, str], list[Diagnostic]]:
    """Finds the local file of each image that a table lists.

    Args:
        listed_paths: The paths as the table spells them. Empty strings are ignored.
        local_images: Maps each local image's path, relative to the table's directory, to its full path.
        table_name: The table's name in diagnostics.
        is_unique: Returns a true value for a file name that no other image can have.
        is_likely: Returns whether a local directory is preferred to others that also contain matching names.

    Returns:
        The full path of each listed path that was resolved, and a diagnostic for each assumption made.
    """
    # Fast path: in most tables every path is correct as listed.
    exact_paths = {path: local_images.get(path.replace("/", os.sep), "") for path in listed_paths if path}
    if all(exact_paths.values()):
        return exact_paths, []

    matcher = _FileNameMatcher(listed_paths, local_images, is_unique)
    candidates_by_path = matcher.find_all_candidates()
    mappings = [candidate.mapping for candidates in candidates_by_path.values() for candidate in candidates]
    ranks = _rank_local_prefixes(mappings, is_likely)
    best_prefix = max(ranks, key=ranks.__getitem__, default="")

    resolved_paths = {}
    mapping_counts = Counter[_PrefixMapping]()
    for path, candidates in candidates_by_path.items():
        mapping, local_path = max(candidates, key=lambda candidate: ranks[candidate.mapping.local_prefix])
        if mapping.local_prefix == best_prefix or matcher.is_unambiguous(path, mapping):
            resolved_paths[path] = local_path
            mapping_counts[mapping] += 1

    tied_prefixes = []
    if matcher.has_repeated_names:
        tied_prefixes = [prefix for prefix in ranks if prefix != best_prefix and ranks[prefix] == ranks[best_prefix]]
    return resolved_paths, _report_assumptions(table_name, mapping_counts, best_prefix, tied_prefixes)


def parse_frame_number(text: str) -> int | None:
    """Returns the non-negative integer in `text`, a table's cell or a file name's stem, or None."""
    match = _FRAME_NUMBER.fullmatch(text)
    return int(re.sub(r"\D", "", match[1])) if match else None


class _FileNameMatcher:
    """Pairs listed paths with local images of the same file name, ignoring case and Unicode form."""

    def __init__(
        self, listed_paths: Sequence[str], local_images: Mapping[str, str], is_unique: Callable[[str], object]
    ) -> None:
        self._is_unique = is_unique
        self._split_paths = {path: _split_normalized_path(path) for path in listed_paths if path}
        needs_stems = not all(name.endswith(IMAGE_SUFFIXES) for _, name in self._split_paths.values())

        # File name -> directory -> full paths.
        self._local_index: dict[str, dict[str, list[str]]] = defaultdict(dict)
        for relative_path, local_path in local_images.items():
            directory, name = _split_normalized_path(relative_path)
            keys = (name, name.rpartition(".")[0]) if needs_stems else (name,)
            for key in keys:
                self._local_index[key].setdefault(directory, []).append(local_path)
        if needs_stems:
            self._index_frame_numbers()

        self._name_counts = Counter(name for _, name in set(self._split_paths.values()))
        self.has_repeated_names = any(
            count > 1 or len(self._local_index[name]) > 1 for name, count in self._name_counts.items()
        )
        # Several directories may stand for classes, cameras or recordings; a single one carries no information.
        directories = {_map_prefixes(directory, "").listed_prefix for directory, _ in self._split_paths.values()}
        self._has_several_directories = len(directories) > 1

    def find_all_candidates(self) -> dict[str, list[_PathCandidate]]:
        """Returns the candidates of each listed path that has at least one."""
        return {path: candidates for path in self._split_paths if (candidates := self._find_candidates(path))}

    def is_unambiguous(self, listed_path: str, mapping: _PrefixMapping) -> bool:
        """Returns whether `listed_path` can safely resolve to a different directory than the other images do."""
        discards_directory = self._has_several_directories and mapping.listed_prefix
        if not self.has_repeated_names and not discards_directory:
            return True
        _, name = self._split_paths[listed_path]
        return bool(self._is_unique(name))

    def _index_frame_numbers(self) -> None:
        """Lets a listed number that has no exact match, such as 1200, match a stem with other zero padding."""
        stems_by_number = defaultdict(list)
        for stem in filter(str.isdecimal, self._local_index):
            stems_by_number[parse_frame_number(stem)].append(stem)
        for _, name in self._split_paths.values():
            number = parse_frame_number(name)
            if number is not None and len(stems_by_number[number]) == 1:
                self._local_index.setdefault(name, self._local_index[stems_by_number[number][0]])

    def _find_candidates(self, listed_path: str) -> list[_PathCandidate]:
        listed_directory, name = self._split_paths[listed_path]
        local_paths = self._local_index[name]
        directories = [listed_directory] if listed_directory in local_paths else local_paths
        candidates = [
            _PathCandidate(
                _map_prefixes(listed_directory, directory), _select_by_case(listed_path, local_paths[directory])
            )
            for directory in directories
        ]
        if not self._has_several_directories or self._is_unique(name):
            return candidates
        return [candidate for candidate in candidates if self._is_plausible(candidate.mapping, name)]

    def _is_plausible(self, mapping: _PrefixMapping, name: str) -> bool:
        is_flattened = not mapping.local_prefix and self._name_counts[name] == 1
        return not mapping.listed_prefix or mapping.has_common_suffix or is_flattened


def _split_normalized_path(path: str) -> tuple[str, str]:
    directory, _, name = unicodedata.normalize("NFC", path).lower().replace("\\", "/").rpartition("/")
    return directory, name


def _split_components(directory: str) -> list[str]:
    return [component for component in directory.split("/") if component not in ("", ".", "..")]


@functools.lru_cache(maxsize=2**16)
def _map_prefixes(listed_directory: str, local_directory: str) -> _PrefixMapping:
    listed_components = _split_components(listed_directory)
    local_components = _split_components(local_directory)
    has_common_suffix = False
    while listed_components and local_components and listed_components[-1] == local_components[-1]:
        listed_components.pop()
        local_components.pop()
        has_common_suffix = True
    return _PrefixMapping("/".join(listed_components), "/".join(local_components), has_common_suffix)


def _select_by_case(listed_path: str, local_paths: list[str]) -> str:
    """Prefers the local path with the case of `listed_path`, since A.png and a.png are distinct files on Linux."""
    if len(local_paths) == 1:
        return local_paths[0]
    name = listed_path.replace("\\", "/").rpartition("/")[2]
    return max(local_paths, key=lambda path: path.endswith(name))


def _rank_local_prefixes(mappings: list[_PrefixMapping], is_likely: Callable[[str], bool]) -> dict[str, _PrefixRank]:
    # One image at exactly its listed path determines the directory of all the others.
    has_exact_match = any(not mapping.listed_prefix and not mapping.local_prefix for mapping in mappings)
    ranks = {}
    for prefix, match_count in Counter(mapping.local_prefix for mapping in mappings).items():
        depth = len(_split_components(prefix))
        ranks[prefix] = _PrefixRank(has_exact_match and not prefix, is_likely(prefix), match_count, -depth)
    return ranks


def _report_assumptions(
    table_name: str, mapping_counts: Counter[_PrefixMapping], best_prefix: str, tied_prefixes: list[str]
) -> list[Diagnostic]:
    has_exact_directory = _PrefixMapping("", "", has_common_suffix=True) in mapping_counts
    relocated_counts = Counter[str]()
    for mapping, count in mapping_counts.items():
        differs_from_exact = has_exact_directory and best_prefix in ("", mapping.local_prefix)
        if mapping.local_prefix and (mapping.listed_prefix or differs_from_exact):
            relocated_counts[mapping.local_prefix] += count

    messages = []
    if relocated_counts:
        messages.append(
            f"Not where {table_name} says: {pluralize(relocated_counts.total(), 'image')} "
            f"found by name under {format_truncated_list(relocated_counts)}."
        )
    if tied_prefixes:
        messages.append(
            f"The images of {table_name} were taken from {best_prefix}, "
            f"though {format_truncated_list(tied_prefixes)} has the same names."
        )
    return [Diagnostic(message, "Check that they are the correct images.") for message in messages]

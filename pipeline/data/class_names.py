"""Makes the class names of a data set distinct, and matches them to a model's."""

import itertools
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from pipeline.data.diagnostics import Diagnostic, format_truncated_list


def normalize_class_name(name: str) -> str:
    """Returns `name` without differences of case, Unicode form, word separators and trailing punctuation."""
    folded = unicodedata.normalize("NFKC", name).casefold()
    words = re.sub(r"(?:[\s_]|(?<=[^\W\d])-(?=[^\W\d]))+", " ", folded)
    return words.strip().rstrip(" .,;") or name


def merge_class_spellings(name_counts: Counter[str]) -> tuple[dict[str, str], list[Diagnostic]]:
    """Maps each name in `name_counts` to the most frequent of its equivalent spellings, and returns diagnostics."""
    spellings = defaultdict(list)
    for name, _ in name_counts.most_common():
        spellings[normalize_class_name(name)].append(name)
    diagnostics = []
    if merged := [" and ".join(map(repr, names)) for names in spellings.values() if len(names) > 1]:
        message = f"Spellings merged into one class: {format_truncated_list(merged, '; ')}."
        diagnostics.append(Diagnostic(message, "If they are different classes, rename one."))
    canonical_names = {name: unicodedata.normalize("NFC", names[0]) for names in spellings.values() for name in names}
    return canonical_names, diagnostics


def make_unique_names(names_by_id: Mapping[str, str]) -> tuple[list[str], list[Diagnostic]]:
    """Returns the names in order, with its id appended to each that is repeated, and diagnostics.

    Metrics and responses identify a class by name, so no two may be equal.
    """
    name_counts = Counter(names_by_id.values())
    new_names = {key: f"{name} ({key})" for key, name in names_by_id.items() if name_counts[name] > 1}
    if not new_names:
        return list(names_by_id.values()), []
    # A new name may equal the name of another class.
    unique_names, _ = make_unique_names({**names_by_id, **new_names})
    message = f"Some classes share a name, and were renamed to {format_truncated_list(new_names.values())}."
    return unique_names, [Diagnostic(message, "Give them different names, or put their images in one class.")]


def match_class_names(known_names: Sequence[str], names: Sequence[str]) -> list[int]:
    """Returns the index in `known_names` of each of `names`. Unmatched names get the indices that follow the last."""
    exact_ids = {name: class_id for class_id, name in enumerate(known_names)}
    normalized_ids = {normalize_class_name(name): class_id for name, class_id in exact_ids.items()}
    new_ids = itertools.count(len(known_names))
    matches = (exact_ids.get(name, normalized_ids.get(normalize_class_name(name))) for name in names)
    return [next(new_ids) if class_id is None else class_id for class_id in matches]


def find_class_conflict(new_names: Sequence[str], live_names: Sequence[str]) -> str | None:
    """Returns why a model with `new_names` cannot replace one with `live_names`, or None if it can.

    Clients identify a class by its id and by its name, so each live class must keep both. New classes may follow.
    """
    if missing_names := [name for name in live_names if name not in new_names]:
        examples = format_truncated_list(map(repr, missing_names), max_count=3)
        return f"it lacks {len(missing_names)} of the live model's {len(live_names)} classes ({examples})"
    for class_id, name in enumerate(live_names):
        if class_id >= len(new_names) or new_names[class_id] != name:
            return f"the id of the class {name!r} would change from {class_id} to {new_names.index(name)}"
    return None

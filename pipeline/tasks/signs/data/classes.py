"""Determines the classes of a sign data set, their names and their ids.

A class key is how the data set refers to a class: a directory name or a table cell, such as "14" or "Stop".
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pipeline.data import gtsrb
from pipeline.data.class_names import make_unique_names, merge_class_spellings, normalize_class_name
from pipeline.data.diagnostics import Diagnostic, format_truncated_list
from pipeline.tasks.signs.data.index import ImageRecord
from roadcraft.errors import UserError

MAX_CLASSES = 5000
_GTSRB_NAMES_BY_KEY = {str(class_id): name for class_id, name in enumerate(gtsrb.CLASS_NAMES)}
# Other benchmarks also number their classes from 0, but have many more.
_MAX_NUMERIC_CLASSES_ADDED_TO_GTSRB = 5
_FILE_NAME_SAMPLING_STRIDE = 7
_MAX_NUMERIC_KEY_DIGITS = 18
_NAMING_HINT = "add a CSV with `ClassId` and `SignName` columns"


class ClassMapping(NamedTuple):
    """The class names in the order of their ids, the id of each class key, and diagnostics about any guesses."""

    class_names: tuple[str, ...]
    ids_by_key: dict[str, int]
    diagnostics: list[Diagnostic]


def build_class_mapping(
    records: Sequence[ImageRecord], table_names: Mapping[str, str], model_names: Sequence[str]
) -> ClassMapping:
    """Assigns an id and a name to the class of each record.

    Args:
        records: The labeled images.
        table_names: The class names that the data set's tables give, by class key.
        model_names: A model's class names. If there are any, they are the classes, and keys are matched to them.

    Raises:
        UserError: If there are more than MAX_CLASSES classes, or one is not among `model_names`.
    """
    canonical_keys, diagnostics = merge_class_spellings(Counter(record.class_key for record in records))
    keys = set(canonical_keys.values())
    if len(keys) > MAX_CLASSES:
        raise UserError(
            f"{len(keys):,} classes ({format_truncated_list(sorted(keys))}) are over the limit of {MAX_CLASSES:,}"
        )
    names_by_key = dict(table_names)
    if _is_gtsrb(records, keys, table_names, diagnostics):
        names_by_key = _GTSRB_NAMES_BY_KEY | names_by_key
        if not model_names:
            keys.update(_GTSRB_NAMES_BY_KEY)
    sorted_keys = sorted(keys, key=lambda key: (0, int(key)) if _is_numeric(key) else (1, key))
    if model_names:
        class_names = tuple(model_names)
        class_ids = _match_model_classes(sorted_keys, names_by_key, model_names, diagnostics)
    else:
        class_names = _name_classes(sorted_keys, names_by_key, diagnostics)
        class_ids = {key: class_id for class_id, key in enumerate(sorted_keys)}
    ids_by_key = {key: class_ids[canonical_key] for key, canonical_key in canonical_keys.items()}
    return ClassMapping(class_names, ids_by_key, diagnostics)


def _is_numeric(key: str) -> bool:
    return key.isdecimal() and len(key) <= _MAX_NUMERIC_KEY_DIGITS


def _is_gtsrb(
    records: Sequence[ImageRecord], keys: set[str], table_names: Mapping[str, str], diagnostics: list[Diagnostic]
) -> bool:
    """Returns whether the numeric keys are GTSRB's class ids, judging by the file names or else by the set of keys."""
    candidates = [record for record in records if record.class_key in _GTSRB_NAMES_BY_KEY]
    sample = candidates[::_FILE_NAME_SAMPLING_STRIDE]
    frame_count = sum(gtsrb.is_gtsrb_frame(record.name, int(record.class_key)) for record in sample)
    if 2 * frame_count > len(sample):
        return True
    gtsrb_keys = _GTSRB_NAMES_BY_KEY.keys()
    added_keys = [key for key in keys - gtsrb_keys if _is_numeric(key)]
    if not keys >= gtsrb_keys or len(added_keys) > _MAX_NUMERIC_CLASSES_ADDED_TO_GTSRB:
        return False
    if gtsrb_keys - table_names.keys() and not gtsrb.TEST_NAME.search(candidates[0].name):
        message = "Classes 0 to 42 were assumed to be GTSRB's, and given its class names."
        diagnostics.append(Diagnostic(message, f"If they are other classes, {_NAMING_HINT}."))
    return True


def _name_classes(keys: list[str], names_by_key: Mapping[str, str], diagnostics: list[Diagnostic]) -> tuple[str, ...]:
    """Returns a distinct name for each of `keys`."""
    unique_names, name_diagnostics = make_unique_names({key: names_by_key.get(key, key) for key in keys})
    diagnostics += name_diagnostics
    unnamed_keys = [key for key in keys if key not in names_by_key and _is_numeric(key)]
    if names_by_key and unnamed_keys:
        message = f"Classes with an id but no name: {format_truncated_list(unnamed_keys)}."
        diagnostics.append(Diagnostic(message, f"To name them, {_NAMING_HINT}."))
    return tuple(unique_names)


def _match_model_classes(
    keys: list[str], names_by_key: Mapping[str, str], model_names: Sequence[str], diagnostics: list[Diagnostic]
) -> dict[str, int]:
    """Maps each of `keys` to the id of the model's class that has the same name.

    An unnamed numeric key is used as the id only if the model has GTSRB's classes, or if the keys are exactly the
    model's ids and none of `model_names` is numeric.
    """
    ids_by_name = defaultdict(list)
    for class_id, name in enumerate(model_names):
        ids_by_name[normalize_class_name(name)].append(class_id)
    model_ids = [str(class_id) for class_id in range(len(model_names))]
    are_keys_ids = keys == model_ids and not any(map(_is_numeric, model_names))
    is_gtsrb_model = tuple(model_names[: len(gtsrb.CLASS_NAMES)]) == gtsrb.CLASS_NAMES

    ids_by_key = {}
    assumptions = []
    for key in keys:
        name = names_by_key.get(key, key)
        # Older models can have the same name twice, in the order of their keys.
        same_name_keys = [key]
        if key in names_by_key:
            same_name_keys = [other_key for other_key, other_name in names_by_key.items() if other_name == name]
        normalized_matches = (
            ids_by_name[normalize_class_name(f"{name} ({key})")]
            or ids_by_name[normalize_class_name(name)]
            or ids_by_name[normalize_class_name(key)]
        )
        matches = [class_id for class_id in normalized_matches if model_names[class_id] == name] or normalized_matches
        if len(matches) == 1:
            ids_by_key[key] = matches[0]
        elif len(matches) == len(same_name_keys):
            same_name_keys.sort(key=lambda other_key: (len(other_key), other_key))
            ids_by_key[key] = matches[same_name_keys.index(key)]
        elif key not in names_by_key and (are_keys_ids or (is_gtsrb_model and key in _GTSRB_NAMES_BY_KEY)):
            ids_by_key[key] = int(key)
            assumptions.append(f"{key} is {model_names[int(key)]}")
        else:
            hint = f"; if the numbers stand for those, {_NAMING_HINT}" if _is_numeric(name) else ""
            listed_names = format_truncated_list(model_names, max_count=50)
            raise UserError(f"the model has no class {name!r}; its classes are {listed_names}{hint}")
    if assumptions:
        message = f"Numeric classes were assumed to be the model's ids: {format_truncated_list(assumptions, '; ')}."
        diagnostics.append(Diagnostic(message, f"If they mean something else, the metrics are wrong: {_NAMING_HINT}."))
    return ids_by_key

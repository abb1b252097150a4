"""Reads COCO JSON: lists of `images`, `categories`, and `annotations` whose `bbox` is left, top, width and height."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

from pipeline.data.paths import resolve_image_paths
from pipeline.data.sources import Source
from pipeline.data.splits import parse_split_name
from pipeline.tasks.scenes.data.annotations import (
    IGNORE_LABEL,
    AnnotationIndex,
    ImageAnnotation,
    complete_class_names,
    infer_split,
    parse_image_size,
    parse_numbers,
)
from roadcraft.boxes import Detections
from roadcraft.errors import UserError
from roadcraft.filesystem import decode_text

_MAX_FILE_BYTES = 600 * 10**6
_REQUIRED_LISTS = ("images", "annotations", "categories")
_SIGNATURE_KEYS = (b'"images"', b'"file_name"', b'"categories"')
_SNIFF_BYTES = 2**16


def find_label_files(source: Source) -> list[str]:
    """Returns the COCO annotation files of `source`."""
    return [str(path) for path in source.find_files(".json") if path.is_file() and _is_coco_file(path)]


def read_annotations(source: Source, path: str) -> AnnotationIndex:
    """Reads the COCO file at `path`. Its categories are numbered from 0 in the order of their ids.

    Raises:
        UserError: If the file is unreadable or inconsistent.
    """
    try:
        if Path(path).stat().st_size > _MAX_FILE_BYTES:
            raise ValueError(f"it is over the limit of {_MAX_FILE_BYTES // 10**6} MB")
        document = json.loads(decode_text(Path(path).read_bytes()))
        if not isinstance(document, dict) or not all(isinstance(document.get(key), list) for key in _REQUIRED_LISTS):
            raise ValueError(f"a COCO file must have the lists {', '.join(_REQUIRED_LISTS)}")
        return _parse_document(source, path, document)
    except KeyError as error:
        raise UserError(f"cannot read {source.get_display_name(path)}: an item has no key {error}") from None
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError, OSError) as error:
        raise UserError(f"cannot read {source.get_display_name(path)}: {error}") from None


def _is_coco_file(path: Path) -> bool:
    """Inspects only the head and the tail, so that a truncated or corrupt file is still recognized and reported."""
    with path.open("rb") as file:
        head = file.read(_SNIFF_BYTES)
        file.seek(max(0, path.stat().st_size - _SNIFF_BYTES))
        sample = (head + file.read()).replace(b"\0", b"")
    # A top-level list is COCO's format for a detector's results.
    if sample.lstrip().startswith(b"["):
        return False
    return b'"category_id"' in sample or all(key in sample for key in _SIGNATURE_KEYS)


def _index_by_id(document: dict[str, Any], list_name: str) -> dict[str, dict[str, Any]]:
    """The keys are strings, because some tools write an id as a number in one list and as a string in another."""
    items = document[list_name]
    items_by_id = {str(item["id"]): item for item in items}
    if len(items_by_id) < len(items):
        [(repeated_id, _)] = Counter(str(item["id"]) for item in items).most_common(1)
        raise ValueError(f"two of its {list_name} have the same id, {repeated_id}")
    return items_by_id


def _find_parent_categories(document: dict[str, Any]) -> set[str]:
    """Returns the ids of the categories without annotations that Roboflow adds as the parent of the real ones."""
    parent_names = {str(category.get("supercategory")) for category in document["categories"]}
    parent_ids = {
        str(category["id"])
        for category in document["categories"]
        if category.get("supercategory") == "none" and str(category["name"]) in parent_names - {"none"}
    }
    return parent_ids.difference(str(item["category_id"]) for item in document["annotations"])


def _parse_document(source: Source, path: str, document: dict[str, Any]) -> AnnotationIndex:
    display_name = source.get_display_name(path)
    images = _index_by_id(document, "images")
    categories = _index_by_id(document, "categories")
    category_ids = sorted(categories.keys() - _find_parent_categories(document), key=lambda key: (len(key), key))
    class_ids = {category_id: class_id for class_id, category_id in enumerate(category_ids)}
    names_by_id = {category_id: str(categories[category_id]["name"] or "") for category_id in category_ids}
    class_names, name_diagnostics = complete_class_names(names_by_id, display_name)
    split = parse_split_name(Path(path).stem) or infer_split(source, path)

    # The images are beside the file, or beside its directory `annotations`.
    image_files = source.get_images_under(Path(path).parent) or source.get_images_under(Path(path).parents[1])
    image_paths, diagnostics = resolve_image_paths(
        [image["file_name"] for image in images.values()],
        image_files,
        display_name,
        is_likely=lambda directory: parse_split_name(directory) == split,
    )

    rows: dict[str, list[tuple[float, ...]]] = {image_id: [] for image_id in images}
    region_class_ids: dict[str, list[int]] = {image_id: [] for image_id in images}
    errors = {}
    for item_number, item in enumerate(document["annotations"], start=1):
        image_id = str(item["image_id"])
        category_id = str(item["category_id"])
        if image_id not in images:
            raise ValueError(f"annotation {item_number} has image_id {image_id}, which is not in `images`")
        if category_id not in categories:
            raise ValueError(f"annotation {item_number} has category_id {category_id}, which is not in `categories`")
        bbox = parse_numbers([str(value) for value in item.get("bbox") or ()])
        if bbox is None or len(bbox) != 4:
            errors[image_id] = f"annotation {item_number} of {display_name} has no bbox of four numbers"
            continue
        left, top, width, height = bbox
        class_id = class_ids[category_id]
        if any(item.get(key) in (1, "1") for key in ("iscrowd", "ignore")):
            region_class_ids[image_id].append(class_id)
            class_id = IGNORE_LABEL
        rows[image_id].append((left, top, left + width, top + height, class_id))

    annotations = []
    for image_id, image in images.items():
        image_path = image_paths.get(image["file_name"])
        annotations.append(
            ImageAnnotation(
                name=source.get_display_name(image_path) if image_path else image["file_name"],
                path=image_path,
                split=split,
                labels=Detections.from_rows(rows[image_id]),
                region_class_ids=tuple(region_class_ids[image_id]),
                declared_size=parse_image_size(image.get("width"), image.get("height")),
                error=errors.get(image_id),
            )
        )
    return AnnotationIndex(annotations, class_names, [path], [*name_diagnostics, *diagnostics])

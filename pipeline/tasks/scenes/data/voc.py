"""Reads Pascal VOC labels: one XML file for each image, with a `name` and a `bndbox` in pixels for each `object`."""

from collections import Counter
from pathlib import Path, PureWindowsPath
from typing import NamedTuple
from xml.etree import ElementTree

from pipeline.data import tables
from pipeline.data.class_names import merge_class_spellings
from pipeline.data.label_files import read_file_head
from pipeline.data.sources import Source
from pipeline.tasks.scenes.data.annotations import (
    IGNORE_LABEL,
    MAX_SNIFFED_FILES,
    AnnotationIndex,
    ImageAnnotation,
    clean_class_name,
    get_natural_sort_key,
    infer_split,
    parse_image_size,
    parse_numbers,
)
from pipeline.tasks.scenes.data.pairing import ImageLists, get_stem, pair_label_files
from roadcraft.boxes import Detections
from roadcraft.filesystem import decode_text

_MAX_FILE_BYTES = 10**6
_BOX_TAGS = ("xmin", "ymin", "xmax", "ymax")


class _VocObject(NamedTuple):
    name: str
    box: list[float]
    is_difficult: bool


class _VocDocument(NamedTuple):
    image_name: str = ""
    size: tuple[int, int] | None = None
    objects: tuple[_VocObject, ...] = ()
    error: str | None = None


def find_label_files(source: Source) -> list[str]:
    """Returns the XML files of `source`, if a sample of them has a VOC box."""
    paths = source.find_files(".xml")
    sample = paths[:: 1 + len(paths) // MAX_SNIFFED_FILES]
    return list(map(str, paths)) if any("<bndbox>" in read_file_head(path) for path in sample) else []


def read_annotations(source: Source, xml_files: list[str]) -> AnnotationIndex:
    """Reads `xml_files`, the result of `find_label_files`. The classes are numbered in the order of their names.

    An object that is marked `difficult` is ignored, as in the VOC challenge. An image without a label file is not used.
    """
    documents = {path: _read_document(source, path) for path in xml_files}
    # Renaming an image and its label file leaves the old name in `filename`, so that is only the fallback.
    image_paths = pair_label_files(source, {path: get_stem(path) for path in documents}, source.image_paths)
    stated_stems = {
        path: PureWindowsPath(document.image_name).stem
        for path, document in documents.items()
        if path not in image_paths
    }
    image_paths |= pair_label_files(source, stated_stems, sorted(set(source.image_paths) - set(image_paths.values())))
    # An invalid file that has no image is unrelated to the data set.
    documents = {path: document for path, document in documents.items() if path in image_paths or not document.error}

    name_counts = Counter(item.name for document in documents.values() for item in document.objects)
    canonical_names, diagnostics = merge_class_spellings(name_counts)
    class_names = sorted(set(canonical_names.values()), key=get_natural_sort_key)
    class_ids = {name: class_id for class_id, name in enumerate(class_names)}
    image_lists = ImageLists.find_by_name(source, documents)

    annotations = []
    for path, document in documents.items():
        image_path = image_paths.get(path)
        rows = [
            (*item.box, IGNORE_LABEL if item.is_difficult else class_ids[canonical_names[item.name]])
            for item in document.objects
        ]
        annotations.append(
            ImageAnnotation(
                name=source.get_display_name(image_path or path),
                path=image_path,
                split=image_lists.splits.get(image_path or path) or infer_split(source, image_path or path),
                labels=Detections.from_rows(rows),
                region_class_ids=tuple(
                    class_ids[canonical_names[item.name]] for item in document.objects if item.is_difficult
                ),
                declared_size=document.size,
                error=document.error,
            )
        )
    diagnostics += image_lists.diagnostics
    return AnnotationIndex(annotations, class_names, [*documents, *image_lists.paths], diagnostics)


def _read_document(source: Source, path: str) -> _VocDocument:
    try:
        root = _parse_xml(tables.read_table_bytes(Path(path), _MAX_FILE_BYTES))
        if root.tag != "annotation":
            raise ValueError(f"its root element is <{root.tag}>, not <annotation>")
        objects = tuple(map(_parse_object, root.findall("object")))
    except (ElementTree.ParseError, tables.TableError, ValueError) as error:
        return _VocDocument(error=f"cannot read {source.get_display_name(path)}: {error}")
    size = parse_image_size(root.findtext("size/width"), root.findtext("size/height"))
    return _VocDocument(root.findtext("filename", "").strip(), size, objects)


def _parse_xml(content: bytes) -> ElementTree.Element:
    if b"<!ENTITY" in content.replace(b"\0", b""):
        raise ValueError("it declares XML entities, which can expand without limit")
    try:
        return ElementTree.fromstring(content)
    except (ElementTree.ParseError, ValueError, LookupError):
        # Labeling tools on Windows write the system's encoding without declaring it.
        return ElementTree.fromstring(decode_text(content).strip())


def _parse_object(element: ElementTree.Element) -> _VocObject:
    name = clean_class_name(element.findtext("name", ""))
    if not name:
        raise ValueError("an <object> has no <name>")
    box = parse_numbers([element.findtext(f"bndbox/{tag}", "") for tag in _BOX_TAGS])
    if box is None:
        raise ValueError(f"the <object> {name!r} has no <bndbox> with the numbers {', '.join(_BOX_TAGS)}")
    return _VocObject(name, box, is_difficult=element.findtext("difficult", "").strip().lower() in ("1", "true"))

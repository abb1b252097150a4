"""Associates the images of a data set with their own label files, and with the splits whose lists name them."""

import os
import re
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from pathlib import Path

from pipeline.data.diagnostics import Diagnostic
from pipeline.data.paths import resolve_image_paths
from pipeline.data.sources import Source
from pipeline.data.splits import SplitName, find_split_directories, parse_split_name
from pipeline.tasks.scenes.data.annotations import read_numbered_lines

# An image that several splits claim belongs to the last of them.
SPLIT_PRECEDENCE: tuple[SplitName, ...] = ("test", "valid", "train")

# Words that separate images from labels in directory names, and so are ignored when the two are paired.
_LAYOUT_WORD = re.compile(r"(?:^|[ _-])(?:(?:jpeg)?images?|imgs?|labels?|annotations?|xmls?)(?=$|[ _-])", re.IGNORECASE)


def pair_label_files(source: Source, image_stems: Mapping[str, str], image_paths: Iterable[str]) -> dict[str, str]:
    """Maps label files to their images. No image has two label files.

    A label file's image is in the same directory, apart from words such as `images` and `labels`. If a directory's
    label files have no such images, they are paired by stem alone, provided that none is ambiguous.

    Args:
        source: The source that contains the files.
        image_stems: Maps the path of each label file to the stem of its image.
        image_paths: The candidate images.
    """
    images_by_stem = defaultdict(list)
    for image_path in image_paths:
        images_by_stem[get_stem(image_path)].append(image_path)
    candidates = {path: images_by_stem[stem] for path, stem in image_stems.items() if stem in images_by_stem}
    if not candidates:
        return {}

    directories = {_get_directory(path) for paths in (candidates, *images_by_stem.values()) for path in paths}
    layout_keys = {directory: _get_layout_key(source, directory) for directory in directories}
    images_by_key = defaultdict(list)
    for stem, paths in images_by_stem.items():
        for image_path in paths:
            images_by_key[layout_keys[_get_directory(image_path)], stem].append(image_path)

    labels_by_image: dict[str, str] = {}
    for path in candidates:
        if matches := images_by_key.get((layout_keys[_get_directory(path)], image_stems[path])):
            nearest = max(matches, key=lambda image_path: _get_directory(image_path) == _get_directory(path))
            labels_by_image.setdefault(nearest, path)

    paired_directories = {_get_directory(path) for pair in labels_by_image.items() for path in pair}
    claims: dict[str, list[str]] = defaultdict(list)
    ambiguous_directories: set[str] = set()
    for path, stem_matches in candidates.items():
        if _get_directory(path) in paired_directories:
            continue
        matches = [image_path for image_path in stem_matches if _get_directory(image_path) not in paired_directories]
        for image_path in matches:
            claims[image_path].append(path)
            if len(matches) > 1 or len(claims[image_path]) > 1:
                ambiguous_directories.update(map(_get_directory, (path, claims[image_path][0])))
    for image_path, [path, *_] in claims.items():
        if _get_directory(path) not in ambiguous_directories:
            labels_by_image[image_path] = path
    return {path: image_path for image_path, path in labels_by_image.items()}


def get_stem(path: str) -> str:
    """Returns the file name of `path` without its suffix. It is much faster than `Path.stem`."""
    return path.rpartition(os.sep)[2].rpartition(".")[0]


def _get_directory(path: str) -> str:
    return path.rpartition(os.sep)[0]


def _get_layout_key(source: Source, directory: str) -> tuple[str, ...]:
    names = (_LAYOUT_WORD.sub("", name).strip(" _-") for name in Path(source.get_relative_path(directory)).parts)
    return tuple(filter(None, names))


class ImageLists:
    """The splits that text files, each with one image on a line, assign to the images of a source.

    Attributes:
        splits: The split of each listed image, by path.
        paths: The files that list at least one image.
        diagnostics: The assumptions that were made to find the images.
    """

    def __init__(self, source: Source, splits_by_list: Iterable[tuple[Path, SplitName]]) -> None:
        self.splits: dict[str, SplitName] = {}
        self.paths: list[str] = []
        self.diagnostics: list[Diagnostic] = []
        for path, split in sorted(splits_by_list, key=lambda item: SPLIT_PRECEDENCE.index(item[1])):
            self._add_list(source, path, split)

    @classmethod
    def find_by_name(cls, source: Source, label_files: Container[str]) -> "ImageLists":
        """Reads the text files other than `label_files` that are named after a split, as autosplit_val.txt is."""
        paths = [path for path in source.find_files(".txt") if str(path) not in label_files]
        splits_by_stem = find_split_directories(path.stem for path in paths)
        return cls(source, [(path, splits_by_stem[path.stem]) for path in paths if path.stem in splits_by_stem])

    def _add_list(self, source: Source, path: Path, split: SplitName) -> None:
        image_paths, diagnostics = resolve_image_paths(
            [line.strip('"') for line in read_numbered_lines(source, path).values()],
            source.get_images_under(path.parent) or source.get_images_under(source.root),
            source.get_display_name(path),
            is_likely=lambda directory: parse_split_name(directory) == split or directory == "jpegimages",
        )
        if image_paths:
            self.splits |= dict.fromkeys(image_paths.values(), split)
            self.paths.append(str(path))
            self.diagnostics += diagnostics

"""Opens an item of --data (a directory, a zip archive or one file), and reports the files that no reader used."""

import functools
import io
import mimetypes
import os
import re
import shutil
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path

from PIL import Image

from pipeline.data.diagnostics import Diagnostic, format_truncated_list, pluralize
from roadcraft.errors import UserError
from roadcraft.filesystem import create_temp_directory, walk_files
from roadcraft.images import IMAGE_SUFFIXES, LFS_POINTER, LFS_POINTER_CAUSE, PictureError, read_image_bytes

MAX_ARCHIVE_BYTES = 20 * 10**9
MAX_FILES = 2_000_000
PICKLE_SUFFIXES = (".p", ".pkl", ".pickle")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
# Maps the suffix of each data format that no reader supports to its description and the fix.
UNSUPPORTED_FORMATS = {
    **dict.fromkeys(
        (".rar", ".7z", ".tar", ".gz", ".tgz", ".bz2", ".xz"),
        "an archive that is not a zip; unpack it and pass the directory",
    ),
    **dict.fromkeys((".xlsx", ".xls", ".ods", ".numbers"), "a spreadsheet; save it as CSV"),
}
# A table that is passed by itself may be in a home directory, which is too large to search completely.
_SINGLE_FILE_SEARCH_DEPTH = 4
# `walk_files` appends os.sep to a directory that it cannot open.
_DATA_SUFFIXES = (*TABLE_SUFFIXES, *PICKLE_SUFFIXES, *UNSUPPORTED_FORMATS, ".zip", ".catalog", os.sep)
_DOCUMENTATION_NAME = re.compile(r"(read.?me|licen[cs]e|requirements).*\.txt", re.IGNORECASE)


@dataclass(frozen=True)
class Source:
    """One item of --data: a directory, an extracted zip archive, or a single file.

    Attributes:
        root: The directory on disk. For a single file, its parent.
        display_root: The root as the user spelled it, for messages.
        single_file: The full path of the file, if a single file was passed; otherwise empty.
    """

    root: Path
    display_root: Path
    single_file: str = ""

    @cached_property
    def files(self) -> list[str]:
        """The full paths of all files that the user passed."""
        return [self.single_file] if self.single_file else self._collect_paths(walk_files(self.root))

    @cached_property
    def image_paths(self) -> list[str]:
        """The full paths of the images that a table in this source may refer to."""
        if self.single_file:
            paths = self._collect_paths(walk_files(self.root, _SINGLE_FILE_SEARCH_DEPTH))
        else:
            paths = self.files
        return [path for path in paths if path.lower().endswith(IMAGE_SUFFIXES)]

    def find_files(self, *suffixes: str) -> list[Path]:
        """Returns the files whose lowercased path ends with one of `suffixes`."""
        return [Path(path) for path in self.files if path.lower().endswith(suffixes)]

    def get_images_under(self, directory: Path) -> dict[str, str]:
        """Maps the path of each image under `directory`, relative to it, to the image's full path."""
        prefix = str(directory).rstrip(os.sep) + os.sep
        return {path[len(prefix) :]: path for path in self.image_paths if path.startswith(prefix)}

    def get_relative_path(self, path: str | Path) -> str:
        """Returns `path`, which must be under `root`, relative to `root`."""
        return str(path)[len(str(self.root)) :].lstrip(os.sep)

    def get_display_name(self, path: str | Path) -> str:
        """Returns `path` with `root` replaced by `display_root`. A path that is not under `root` is unchanged."""
        if not f"{path}{os.sep}".startswith(str(self.root).rstrip(os.sep) + os.sep):
            return str(path)
        return str(self.display_root / self.get_relative_path(path))

    def open_archives(self) -> list["Source"]:
        """Extracts each zip archive in this source, and returns a source for each."""
        return [Source(_extract_once(path), Path(self.get_display_name(path))) for path in self.find_files(".zip")]

    def _collect_paths(self, paths: Iterator[str]) -> list[str]:
        collected_paths = list(islice(paths, MAX_FILES + 1))
        if len(collected_paths) > MAX_FILES:
            raise UserError(f"{self.display_root} is over the limit of {MAX_FILES:,} files")
        return collected_paths


def open_source(data_path: str) -> Source:
    """Opens `data_path`, one item of --data. A zip archive is extracted to a temporary directory.

    Raises:
        UserError: If `data_path` does not exist, or is a file that no reader supports.
    """
    path = resolve_existing_path(data_path)
    if path.is_dir():
        return Source(path.resolve(), path)
    if _is_zip_file(path):
        return Source(_extract_once(path), path)
    if cause := explain_unreadable_file(path):
        raise UserError(f"{data_path} is {cause}")
    directory = path.parent.resolve()
    return Source(directory, path.parent, str(directory / path.name))


def resolve_existing_path(data_path: str) -> Path:
    """Returns `data_path` with `~` expanded. Raises `UserError` if it is empty or does not exist."""
    path = Path(os.path.expanduser(data_path))  # noqa: PTH111 - Path.expanduser fails on a name such as ~old
    if not data_path or not path.exists():
        raise UserError(f"{data_path!r} does not exist")
    return path


def explain_unreadable_file(path: Path) -> str | None:
    """Returns why no reader supports `path`, as a phrase that follows "it is", or None if a reader may."""
    if path.suffix.lower() in UNSUPPORTED_FORMATS:
        return UNSUPPORTED_FORMATS[path.suffix.lower()]
    mime_type, _ = mimetypes.guess_type(path.name)
    if mime_type and mime_type.startswith(("video/", "image/")):
        return "a video or a single image, which has no steering or labels without a table; pass its directory"
    if not path.is_file() or not os.access(path, os.R_OK):
        return "not a file that can be opened"
    with path.open("rb") as file:
        return LFS_POINTER_CAUSE if file.read(len(LFS_POINTER)) == LFS_POINTER else None


def read_image_size(path: str) -> tuple[int, int] | None:
    """Returns the width and height in the header of the image at `path`, or None if it has no valid header."""
    try:
        with Image.open(io.BytesIO(read_image_bytes(path))) as image:
            return image.size
    except (PictureError, OSError, ValueError, Image.DecompressionBombError):
        return None


def extract_archive(archive: Path, output_directory: Path) -> Path:
    """Extracts the zip file `archive` into `output_directory`, and returns that directory.

    Raises:
        UserError: If `archive` is corrupt, or exceeds `MAX_FILES`, `MAX_ARCHIVE_BYTES` or the free disk space.
    """
    try:
        with zipfile.ZipFile(archive) as zip_file:
            members = zip_file.infolist()
            total_bytes = sum(member.file_size for member in members)
            if len(members) > MAX_FILES or total_bytes > MAX_ARCHIVE_BYTES:
                raise UserError(
                    f"{archive} is over the limit of {MAX_ARCHIVE_BYTES // 10**9} GB and "
                    f"{MAX_FILES:,} files unpacked; unpack it yourself and pass the directory"
                )
            output_directory.mkdir(parents=True, exist_ok=True)
            if total_bytes > shutil.disk_usage(output_directory).free:
                raise UserError(
                    f"{archive} unpacks to {total_bytes / 10**9:.1f} GB, more than is free in {output_directory.parent}"
                )
            for member in members:
                # Old Windows tools write backslashes. zipfile itself drops ".." and drive letters.
                member.filename = member.filename.replace("\\", "/")
                if not member.filename.startswith("__MACOSX"):
                    zip_file.extract(member, output_directory)
    except (zipfile.BadZipFile, zlib.error, RuntimeError, EOFError) as error:
        raise UserError(f"cannot unpack {archive}: {explain_unreadable_file(archive) or error}") from None
    return output_directory


def _is_zip_file(path: Path) -> bool:
    return path.suffix.lower() == ".zip" and path.is_file()


def _extract_once(archive: Path) -> Path:
    """Extracts `archive` to a temporary directory, which later calls reuse until the archive changes."""
    status = archive.stat()
    return _extract_cached(archive.absolute(), (status.st_mtime_ns, status.st_size))


@functools.cache
def _extract_cached(archive: Path, cache_key: tuple[int, int]) -> Path:
    return extract_archive(archive, create_temp_directory())


def report_unused_files(sources: Sequence[Source], used_paths: Container[str], image_advice: str) -> list[Diagnostic]:
    """Returns diagnostics that name every image, table and archive in `sources` that is not in `used_paths`.

    `image_advice` is the advice of the diagnostic about images.
    """
    unused_files = {path: source for source in sources for path in source.files if path not in used_paths}
    image_names = []
    data_file_descriptions = {}
    for path, source in unused_files.items():
        if path.lower().endswith(IMAGE_SUFFIXES):
            image_names.append(source.get_display_name(path))
        elif path.lower().endswith(_DATA_SUFFIXES) and not _DOCUMENTATION_NAME.fullmatch(Path(path).name):
            name = source.get_display_name(path)
            data_file_descriptions[name] = _describe_unused_file(Path(path), name)

    diagnostics = []
    if image_names:
        message = f"Not used: {format_images_by_directory(image_names)}."
        diagnostics.append(Diagnostic(message, image_advice, tuple(image_names)))
    if data_file_descriptions:
        message = f"Not read: {format_truncated_list(data_file_descriptions.values(), '; ')}."
        advice = "To use one of them, pass it as a separate item of --data."
        diagnostics.append(Diagnostic(message, advice, tuple(data_file_descriptions)))
    return diagnostics


def _describe_unused_file(path: Path, display_name: str) -> str:
    cause = "a zip; unpack it where it is" if _is_zip_file(path) else explain_unreadable_file(path)
    return f"{display_name} ({cause})" if cause else display_name


def format_images_by_directory(image_paths: Iterable[str]) -> str:
    """Summarizes `image_paths` as a count and examples for each directory, the largest directory first."""
    names_by_directory = defaultdict(list)
    for path in image_paths:
        directory, _, name = path.rpartition(os.sep)
        names_by_directory[directory or os.curdir].append(name)
    summaries = [
        f"{pluralize(len(names), 'image')} in {directory} ({format_truncated_list(names, max_count=2)})"
        for directory, names in sorted(names_by_directory.items(), key=lambda item: -len(item[1]))
    ]
    return format_truncated_list(summaries, "; ")

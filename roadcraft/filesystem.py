"""File system helpers: directory creation and traversal, atomic writes, text decoding and home path redaction."""

import atexit
import codecs
import filecmp
import itertools
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any

from roadcraft.errors import UserError

logger = logging.getLogger(__name__)

_MAX_WALK_DEPTH = 100
_TIMESTAMPED_DIRECTORY_NAME = re.compile(r".+-\d{8}-\d{6}(-\d+)?")
_RUN_FILENAMES = ("report.html", "recipe.flags")
_UTF16_BOMS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_NUL_SEARCH_BYTES = 100
_NON_ASCII_FIELD = re.compile(rb'(?<![^\n"<>,;])[^\n"<>,;\x80-\xff]*+[^\n"<>,;]+')
_MAX_ENCODING_SAMPLE_FIELDS = 1000
# A single word fits several encodings about equally well, so the rare ones are excluded and the usual one is favored.
_RARE_ENCODINGS = ("mac-turkish", "mac-iceland", "mac-latin2", "mac-greek")
_ENCODING_PRIORS = {"Windows-1252": 1.5}

_temp_directories: list[Path] = []


def create_timestamped_directory(parent: str | Path, prefix: str) -> Path:
    """Creates a new directory `parent/PREFIX-DATE-TIME`, with a numeric suffix if another process took that name."""
    name = f"{prefix}-{datetime.now():%Y%m%d-%H%M%S}"
    parent = Path(parent).expanduser()
    parent.mkdir(parents=True, exist_ok=True)
    directory = parent / name
    suffixes = itertools.count(2)
    while True:
        try:
            directory.mkdir()
        except FileExistsError:
            directory = parent / f"{name}-{next(suffixes)}"
        else:
            return directory


def create_temp_directory() -> Path:
    """Creates a temporary directory that is removed when this process exits or, if it is killed, by a later one."""
    exit_stack = ExitStack()
    atexit.register(exit_stack.close)
    directory = exit_stack.enter_context(_reserve_temporary_path(Path(tempfile.gettempdir()), "roadcraft"))
    directory.mkdir(mode=0o700)
    exit_stack.callback(_remove_path, directory)
    _temp_directories.append(directory)
    return directory


def list_temp_directories() -> list[Path]:
    """Returns the directories that `create_temp_directory` has created in this process."""
    return list(_temp_directories)


@contextmanager
def _reserve_temporary_path(directory: Path, prefix: str, suffix: str = "") -> Iterator[Path]:
    """Yields an unused path in `directory`, and holds the lock file PATH.lock during the block.

    The operating system releases a killed process's lock, which tells later processes that the path is abandoned.
    """
    import filelock  # Imported here because the bridge is installed without it.

    directory.mkdir(parents=True, exist_ok=True)
    _remove_abandoned_paths(directory, prefix)
    path = directory / f"{prefix}-{os.urandom(8).hex()}{suffix}"
    lock = filelock.FileLock(f"{path}.lock", thread_local=False)
    try:
        with suppress(OSError):  # Some network file systems have no locks.
            lock.acquire()
        yield path
    finally:
        lock.release()
        with suppress(OSError):
            Path(lock.lock_file).unlink()


@cache  # Listing a large directory for every file written to it would take quadratic time.
def _remove_abandoned_paths(directory: Path, prefix: str) -> None:
    """Removes each path that `_reserve_temporary_path` gave to a process that has since been killed."""
    import filelock

    for lock_path in directory.glob(f"{prefix}-{'[0-9a-f]' * 16}*.lock"):
        # A lock that is held raises filelock.Timeout, which is an OSError.
        with suppress(OSError):
            with filelock.FileLock(lock_path, blocking=False):
                _remove_path(lock_path.with_suffix(""))
            lock_path.unlink()


def walk_files(root: Path, depth: int = _MAX_WALK_DEPTH, ancestors: frozenset[Path] = frozenset()) -> Iterator[str]:
    """Yields the paths of the files under `root` in sorted order, except hidden files and macOS archive metadata.

    The directory of a run or a report is skipped, so that its charts are never read as data. A directory that cannot
    be opened is yielded itself, with a trailing separator.

    Args:
        root: The directory to walk.
        depth: How many levels of subdirectories to enter.
        ancestors: The resolved directories above `root`. A symbolic link to one of them is not followed.
    """
    resolved_root = root.resolve()
    if resolved_root in ancestors:
        return
    try:
        entries = sorted(os.scandir(root), key=lambda entry: entry.name)
    except PermissionError:
        yield f"{root}{os.sep}"
        return
    for entry in entries:
        if entry.name.startswith((".", "__MACOSX")):
            continue
        if not entry.is_dir():
            yield entry.path
        elif depth and not _is_run_directory(entry):
            yield from walk_files(Path(entry.path), depth - 1, ancestors | {resolved_root})


def _is_run_directory(entry: os.DirEntry[str]) -> bool:
    if not _TIMESTAMPED_DIRECTORY_NAME.fullmatch(entry.name):
        return False
    # Unlike Path.exists, this does not raise for a directory that cannot be opened.
    return any(os.path.lexists(Path(entry, name)) for name in _RUN_FILENAMES)


def _remove_path(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    elif path.exists():
        path.unlink()


@contextmanager
def _convert_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"cannot write {path}: {error}") from None


@contextmanager
def create_staging_path(path: Path) -> Iterator[Path]:
    """Yields a hidden, unused path beside `path`, and afterwards removes any file or directory left there.

    Raises:
        UserError: If the block raises OSError.
    """
    with _convert_write_errors(path), _reserve_staging_path(path) as staging_path:
        try:
            yield staging_path
        finally:
            _remove_path(staging_path)


def _reserve_staging_path(path: Path) -> AbstractContextManager[Path]:
    return _reserve_temporary_path(path.absolute().parent, ".partial", path.suffix)


def flush_to_disk(path: Path) -> None:
    """Syncs a file, or every file in a directory. Some file systems report a full disk only at this point."""
    for file_path in filter(Path.is_file, (path, *path.rglob("*"))):
        with file_path.open("rb+") as file:
            os.fsync(file.fileno())


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yields a staging path for a file or directory, which replaces `path` only if the block succeeds.

    Raises:
        UserError: If writing or renaming fails. If a complete directory cannot replace an existing one, both are
            kept and the message gives their locations.
    """
    is_replacing_directory = False
    with _convert_write_errors(path), _reserve_staging_path(path) as staging_path:
        try:
            yield staging_path
            flush_to_disk(staging_path)
            is_replacing_directory = staging_path.is_dir() and path.is_dir()
            if is_replacing_directory:
                _replace_directory(staging_path, path)
            else:
                staging_path.replace(path)
        finally:
            if not is_replacing_directory:
                _remove_path(staging_path)


def _replace_directory(source: Path, target: Path) -> None:
    """Renames `target` aside first, because no operating system renames a directory over a non-empty one."""
    backup_path = source.with_name(source.name.replace("partial", "previous", 1))
    try:
        try:
            target.rename(backup_path)
            source.replace(target)
        finally:
            if source.exists():  # A rename failed, or a stop signal arrived between the two.
                with suppress(OSError):
                    backup_path.rename(target)
    except OSError as error:
        previous_path = backup_path if backup_path.exists() else target
        raise OSError(f"{error}; the new directory is at {source} and the previous one at {previous_path}") from None
    _remove_path(backup_path)


def write_file(path: Path, content: bytes | str) -> None:
    """Writes `content` to `path` atomically. Text is encoded as UTF-8."""
    with write_atomically(path) as staging_path:
        staging_path.write_bytes(content if isinstance(content, bytes) else content.encode(errors="replace"))


def validate_output_path(path: Path, input_paths: Iterable[str | Path] = ()) -> None:
    """Raises UserError if `path` is a directory, or is one of `input_paths` under any spelling or link."""
    if path.is_dir():
        raise UserError(f"the output {path} is a directory; give a file name")
    if not path.exists():
        return
    for input_path in input_paths:
        with suppress(OSError):  # A missing input cannot be overwritten.
            if path.samefile(input_path):
                raise UserError(f"the output {path} would overwrite the input {input_path}; give another name")


def find_unused_path(path: Path, tag: str) -> Path:
    """Returns the first of STEM.TAG.SUFFIX, STEM.TAG-2.SUFFIX, ... beside `path` that does not exist."""
    tags = itertools.chain([tag], (f"{tag}-{index}" for index in itertools.count(2)))
    candidates = (path.with_name(f"{path.stem}.{numbered_tag}{path.suffix}") for numbered_tag in tags)
    return next(candidate for candidate in candidates if not os.path.lexists(candidate))


@contextmanager
def write_output(
    path: Path, input_paths: Iterable[str | Path] = (), *, is_reproducible: bool = False
) -> Iterator[Path]:
    """Like `write_atomically`, for a file at a path that the user chose. No existing file is lost.

    A file at `path` whose content differs from the new one is kept as STEM.backup.SUFFIX, which is logged.

    Args:
        path: The file to write.
        input_paths: The files that the command reads.
        is_reproducible: Whether the file now at `path` is the command's own output and can be generated again, so
            that it needs no backup.

    Raises:
        UserError: If `validate_output_path` rejects `path`, or writing fails. `path` is then unchanged.
    """
    validate_output_path(path, input_paths)
    with write_atomically(path) as staging_path:
        yield staging_path
        if path.is_file() and not is_reproducible and not filecmp.cmp(path, staging_path, shallow=False):
            backup_path = find_unused_path(path, "backup")
            try:
                backup_path.hardlink_to(path.resolve())
            except OSError:  # FAT, exFAT and some network drives have no hard links.
                with write_atomically(backup_path) as backup_staging_path:
                    shutil.copyfile(path, backup_staging_path)
            logger.warning("The previous %s is kept as %s", path.name, backup_path)


def decode_text(content: bytes, likely_encodings: Sequence[str] = ()) -> str:
    """Decodes a text file of unknown encoding, without its byte order mark. Invalid bytes become U+FFFD.

    Args:
        content: The file's bytes.
        likely_encodings: Encodings to try after UTF-8 and before statistical detection, which is unreliable
            for a file with only a few non-ASCII characters.
    """
    if not content.startswith(_UTF16_BOMS):
        for encoding in ("utf-8-sig", *likely_encodings):
            with suppress(UnicodeDecodeError):
                return content.decode(encoding)
    return content.decode(_detect_encoding(content), errors="replace")


def _detect_encoding(content: bytes) -> str:
    import chardet  # Imported here because it is slow to load and most files are UTF-8.

    # The markup of JSON, XML or a table would outweigh a few words. UTF-16 and UTF-32 cannot be split into fields.
    if b"\0" not in content[:_NUL_SEARCH_BYTES] and not content.startswith(_UTF16_BOMS):
        fields = itertools.islice(_NON_ASCII_FIELD.finditer(content), _MAX_ENCODING_SAMPLE_FIELDS)
        content = b" ".join(field[0] for field in fields)
    results = chardet.detect_all(
        content, ignore_threshold=True, prefer_superset=True, exclude_encodings=_RARE_ENCODINGS
    )
    best = max(results, key=lambda result: result["confidence"] * _ENCODING_PRIORS.get(result["encoding"] or "", 1))
    return best["encoding"] or "cp1252"


def redact_home_directory(value: Any) -> Any:
    """Replaces the home directory with `~` in a string, or recursively in a list, tuple or dictionary.

    The path contains the user's name, which must stay out of files that they may share. Path flags expand the `~`.
    """
    if isinstance(value, dict):
        return {redact_home_directory(key): redact_home_directory(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact_home_directory(item) for item in value]
    if not isinstance(value, str):
        return value
    # Unlike Path.expanduser, this does not fail for a user who has no home directory.
    home = os.path.expanduser("~")  # noqa: PTH111
    return _compile_home_pattern(home).sub("~", value)


@cache
def _compile_home_pattern(home: str) -> re.Pattern[str]:
    """Matches the full path `home` with either separator, but not /home/al in /home/alice or /old/home/al."""
    home_paths = {str(path) for path in (Path(home), Path(home).resolve()) if path.name} or {"~"}
    alternatives = []
    for home_path in sorted(home_paths, reverse=True):
        components = re.split(r"[\\/]", home_path)
        alternatives.append(r"[\\/]+".join(map(re.escape, components)))
    regex_flags = re.IGNORECASE if os.name == "nt" else re.NOFLAG
    return re.compile(rf"(?<![\w.+/])(?:{'|'.join(alternatives)})(?![\w-]|\.\w)", regex_flags)

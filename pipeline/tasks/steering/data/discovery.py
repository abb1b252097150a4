"""Finds the logs and tubs in an item of --data, and distinguishes recordings from labeled image sets."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from pipeline.data.diagnostics import format_truncated_list
from pipeline.data.paths import parse_frame_number
from pipeline.data.sources import (
    PICKLE_SUFFIXES,
    TABLE_SUFFIXES,
    UNSUPPORTED_FORMATS,
    Source,
    explain_unreadable_file,
    open_source,
)
from pipeline.data.tables import SEPARATORS, TableError, read_first_lines, read_lines, read_table_bytes, split_cells
from pipeline.tasks.steering.data import tubs
from pipeline.tasks.steering.data.columns import LogHeader, parse_header
from pipeline.tasks.steering.data.file_names import has_steering_names
from pipeline.tasks.steering.data.headerless import IMAGE_PATH_END, has_leading_numbers, split_by_position
from pipeline.tasks.steering.data.log import get_file_name
from pipeline.tasks.steering.data.timestamps import parse_filename_timestamp
from roadcraft.errors import UserError
from roadcraft.provenance import has_stamp
from roadcraft.recording_writer import CAMERAS, DRIVERS_FILENAME, LOG_FILENAME
from roadcraft.video import VIDEO_SUFFIXES

# A class id has no sign and no fractional part, though a spreadsheet may write it as 7.0.
_NON_CLASS_ID_NUMBER = re.compile(r"-\d.*|\d*[.,](\d*[1-9]\d*|0{3,})(e.*)?", re.IGNORECASE)
_HEADER_SEARCH_LINES = 20
_MAX_SHARED_IMAGE_FRACTION = 0.2
_ANNOTATION_SUFFIXES = (*TABLE_SUFFIXES, ".xml", ".json")
_ANNOTATION_PREVIEW_BYTES = 2**20
_MAX_PROBED_FILES = 20
_VIDEO_NAME = re.compile(rf"[^.].*(?:{'|'.join(map(re.escape, VIDEO_SUFFIXES))})", re.IGNORECASE)
_TAKEOVER_ENTRY = re.compile(rb'"human"|"failure"')
_CELL_BOUNDARY = re.compile(f"[{SEPARATORS}\"']")


def is_recording(data_path: str) -> bool:
    """Returns whether `data_path`, an item of --data, contains recorded driving.

    A recording whose log is missing or unreadable also counts, so that the recording reader reports the error.
    """
    return any(logs or _has_recording_files(source) for source, logs in expand_source(open_source(data_path)))


def has_model_car_format(data_paths: Sequence[str]) -> bool:
    """Returns whether `data_paths` have only tubs or labeled file names, and any corrections that go with them.

    Errors are left for the reader to report.
    """
    try:
        sources = [source for data_path in data_paths for source in expand_source(open_source(data_path))]
    except UserError:
        return False
    logs = [log for _, source_logs in sources for log in source_logs]
    return any(log.is_dir() for log in logs) and all(log.is_dir() or _has_takeovers(log) for log in logs)


def _has_takeovers(table: Path) -> bool:
    try:
        return bool(_TAKEOVER_ENTRY.search(read_table_bytes(table.with_name(DRIVERS_FILENAME))))
    except TableError:
        return False


def expand_source(source: Source) -> list[tuple[Source, list[Path]]]:
    """Returns `source` with its logs and, if it has neither logs nor images, each zip archive in it with its logs."""
    logs = find_source_logs(source)
    archives = [] if logs or source.image_paths else source.open_archives()
    return [(source, logs), *((archive, find_source_logs(archive)) for archive in archives)]


def find_source_logs(source: Source) -> list[Path]:
    """Returns each log file, tub and directory of labeled file names in `source`, at any depth.

    Several logs in one directory are returned only if they list different images, because otherwise some may be
    outdated or subsampled copies.

    Raises:
        UserError: If the only logs are several of the same images in one directory, and none is named driving_log.csv.
    """
    if source.single_file:
        return _find_single_file_logs(source)
    split_paths = (path.rpartition(os.sep) for path in source.files if path.endswith((".json", ".catalog")))
    tub_directories = {directory for directory, _, name in split_paths if tubs.RECORD_FILENAME.fullmatch(name)}
    logs = [Path(directory) for directory in tub_directories]

    tables_by_directory = defaultdict(list)
    for table in source.find_files(*TABLE_SUFFIXES):
        if table.parent not in logs:
            tables_by_directory[table.parent].append(table)
    ambiguous_logs = []
    for tables in tables_by_directory.values():
        standard_logs = [table for table in tables if table.name.lower() == LOG_FILENAME]
        candidates = standard_logs[:1] or [table for table in tables if _is_driving_log(table, source)]
        if len(candidates) <= 1 or _list_different_frames(candidates, source):
            logs.extend(candidates)
        else:
            ambiguous_logs.extend(candidates)
    if ambiguous_logs and not logs:
        names = format_truncated_list(map(source.get_display_name, ambiguous_logs))
        raise UserError(
            f"{source.display_root} has several logs of the same images ({names}); pass the ones to read as --data"
        )
    logs += _find_file_name_logs(source, [*logs, *ambiguous_logs])
    return sorted(logs, key=lambda log: (log if log.is_dir() else log.parent).parts)


def group_image_names(source: Source) -> dict[str, list[str]]:
    """Returns the file names of the images in `source`, by the full path of their directory."""
    names_by_directory = defaultdict(list)
    for path in source.image_paths:
        directory, _, name = path.rpartition(os.sep)
        names_by_directory[directory].append(name)
    return names_by_directory


def find_video(table: Path, source: Source) -> Path | None:
    """Returns the video beside `table` that holds its frames, or None if it lists images or has no single video."""
    videos = [table.with_name(name) for name in os.listdir(table.parent) if _VIDEO_NAME.fullmatch(name)]  # noqa: PTH208
    videos = [video for video in videos if not has_stamp(video)]  # An annotated copy is not the recording.
    header = _find_steering_header(table) if videos else None
    if not header or _lists_images(table, header, source):
        return None
    same_stem = [video for video in videos if video.stem.lower() == table.stem.lower()]
    same_numbers = [video for video in videos if re.findall(r"\d+", video.stem) == re.findall(r"\d+", table.stem)]
    return next((matches[0] for matches in (same_stem, same_numbers, videos) if len(matches) == 1), None)


def _lists_images(table: Path, header: LogHeader, source: Source) -> bool:
    """Returns whether `table` names image files, with or without their suffix and zero padding."""
    lines = read_first_lines(table)
    if any(map(IMAGE_PATH_END.search, lines)):
        return True
    stems = {_normalize_stem(Path(path).stem) for path in source.get_images_under(table.parent)}
    match_count = 0
    for line in lines:
        cells = zip(header.roles, split_cells(line, header.separator), strict=False)
        names = [_normalize_stem(get_file_name(cell)) for role, cell in cells if role in ("center", "image")]
        match_count += not stems.isdisjoint(names)
    return match_count >= len(lines) / 2


def _normalize_stem(stem: str) -> int | str:
    frame_number = parse_frame_number(stem)
    return stem.lower() if frame_number is None else frame_number


def _find_file_name_logs(source: Source, other_logs: list[Path]) -> list[Path]:
    """Returns the directories whose image names hold the steering, and whose images have no other log or labels."""
    owners = tuple(os.path.join(log if log.is_dir() else log.parent, "") for log in other_logs)  # noqa: PTH118
    return [
        Path(directory)
        for directory, names in group_image_names(source).items()
        if not (directory + os.sep).startswith(owners) and has_steering_names(names) and not _has_labels(names, source)
    ]


def _has_labels(image_names: list[str], source: Source) -> bool:
    """Returns whether an annotation file in `source` is named after one of `image_names`, or lists one."""
    files = source.find_files(*_ANNOTATION_SUFFIXES)
    if not {path.stem for path in files}.isdisjoint(name.rpartition(".")[0] for name in image_names):
        return True
    probed_names = [os.fsencode(name) for name in image_names[:_MAX_PROBED_FILES]]
    for path in files[:_MAX_PROBED_FILES]:
        if not explain_unreadable_file(path):
            with path.open("rb") as file:
                content = file.read(_ANNOTATION_PREVIEW_BYTES)
            if any(name in content for name in probed_names):
                return True
    return False


def _list_different_frames(tables: list[Path], source: Source) -> bool:
    """Returns whether each of `tables` has its own video, or lists few images that another table may also mean."""
    local_keys_by_name = defaultdict(set)
    for key in map(_make_image_key, source.image_paths):
        local_keys_by_name[key[-1]].add(key)
    key_sets = []
    for table in tables:
        video = find_video(table, source)
        keys: set[tuple[str, ...]] = {(str(video),)} if video else set()
        for key in map(_make_image_key, _list_image_paths(table)):
            local_keys = local_keys_by_name[key[-1]]
            keys |= {key} if key in local_keys or not local_keys else local_keys
        key_sets.append(keys)
    counts = Counter(key for keys in key_sets for key in keys)
    return all(sum(counts[key] > 1 for key in keys) < _MAX_SHARED_IMAGE_FRACTION * len(keys) for keys in key_sets)


def _make_image_key(path: str) -> tuple[str, ...]:
    """Returns the parent directory's name and the file name, which stay the same when a recording is moved."""
    return tuple(path.strip().lower().replace("\\", "/").split("/")[-2:])


def _list_image_paths(table: Path) -> list[str]:
    """Returns the image paths in any column of `table`. An unreadable table has none."""
    try:
        parts_by_line = map(IMAGE_PATH_END.split, read_lines(table))
    except TableError:
        return []
    return [
        _CELL_BOUNDARY.split(stem)[-1] + suffix.rstrip("\"'")
        for parts in parts_by_line
        for stem, suffix in zip(parts[:-1:2], parts[1::2], strict=True)
    ]


def _find_single_file_logs(source: Source) -> list[Path]:
    path = Path(source.single_file)
    directory = source.root
    if path.name == tubs.MANIFEST_FILENAME or (path.name == "meta.json" and any(directory.glob("record_*.json"))):
        return [directory]
    is_table = path.suffix.lower() not in PICKLE_SUFFIXES
    if is_table and (path.name.lower().startswith("driving") or _is_driving_log(path, source)):
        return [path]
    return []


def _find_steering_header(path: Path) -> LogHeader | None:
    for line in read_first_lines(path)[:_HEADER_SEARCH_LINES]:
        header = None if IMAGE_PATH_END.search(line) else parse_header(line)
        if header and "steering" in header.roles:
            return header
    return None


def _is_driving_log(path: Path, source: Source) -> bool:
    """Returns whether the table at `path` pairs images with steering, as opposed to class ids or anything else."""
    lines = read_first_lines(path)
    image_lines = [line for line in lines if IMAGE_PATH_END.search(line)]
    if header := _find_steering_header(path):
        return bool(image_lines or {"center", "image"} & set(header.roles) or find_video(path, source))
    if not image_lines:
        return False

    rows = [split_by_position(line) for line in image_lines]
    if any(len(row.image_paths) == len(CAMERAS) for row in rows):
        return True
    preceding_lines = lines[: lines.index(image_lines[0])]
    column_count = len(rows[0].image_paths) + len(rows[0].numbers)
    if preceding_lines and len(re.split(f"[{SEPARATORS}]", preceding_lines[-1])) == column_count:
        return False  # The table has a header, and it names no steering column.
    rows = [row for row in rows if row.numbers]
    if not rows:
        return any(map(has_leading_numbers, image_lines))
    if any(_NON_CLASS_ID_NUMBER.fullmatch(row.numbers[0]) for row in rows):
        return True
    return any(parse_filename_timestamp(row.image_paths[0]) for row in rows)


def _has_recording_files(source: Source) -> bool:
    """Returns whether `source`, which has no readable log, has other files that are typical of a recording."""
    if any(path.name.lower().startswith("driving_log") for path in source.find_files(*UNSUPPORTED_FORMATS)):
        return True
    tables = source.find_files(*TABLE_SUFFIXES)
    if any(map(_find_steering_header, tables)):
        return True
    if source.single_file or tables or source.find_files(".xml") or not source.image_paths:
        return False
    first_image = source.image_paths[0]
    return bool(parse_filename_timestamp(first_image)) or Path(first_image).parent == source.root / "IMG"

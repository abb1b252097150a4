"""Tests of marks, for every format of recording."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from pipeline import api, mark
from pipeline.tasks.steering.config import CalibrationConfig
from pipeline.tasks.steering.data.marks import Mark, add_mark, find_marks_file, list_marks, remove_mark
from pipeline.tasks.steering.data.reader import read_recordings
from pipeline.tasks.steering.video import load_frame_source
from roadcraft.errors import UserError
from roadcraft.images import encode_jpeg
from roadcraft.video import open_video_writer
from tests.pipeline.data.trees import make_tub_record, write_tub, write_zip

ROW_COUNT = 12


def make_frame(index):
    return np.full((24, 32, 3), 10 * index, np.uint8)


def write_table(directory, row_count=ROW_COUNT):
    (directory / "IMG").mkdir(parents=True, exist_ok=True)
    for index in range(row_count):
        (directory / f"IMG/{index}.jpg").write_bytes(encode_jpeg(make_frame(index)))
    (directory / "driving_log.csv").write_text("".join(f"IMG/{index}.jpg,,,0.1,1,0,9\n" for index in range(row_count)))
    return directory


def write_test_tub(directory):
    return write_tub(directory, [*map(make_tub_record, range(ROW_COUNT))])


def write_video_with_table(directory):
    directory.mkdir()
    with open_video_writer(directory / "drive.mp4", (32, 24), 10) as write_frame:
        for index in range(ROW_COUNT):
            write_frame(make_frame(index))
    (directory / "drive.csv").write_text("steering,throttle\n" + "0.1,0.5\n" * ROW_COUNT)
    return directory


def write_named_frames(directory):
    directory.mkdir()
    for index in range(ROW_COUNT):
        (directory / f"{index}_steer_0.25.jpg").write_bytes(encode_jpeg(make_frame(index)))
    return directory


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file() and path.suffix != ".lock"}


@pytest.mark.parametrize("is_zipped", [False, True])
@pytest.mark.parametrize("write_recording", [write_table, write_test_tub, write_video_with_table, write_named_frames])
def test_marked_rows_are_left_out_until_the_mark_is_removed(tmp_path, write_recording, is_zipped):
    path = write_recording(tmp_path / "recording")
    sources = [str(write_zip(path) if is_zipped else path)]
    original = read_recordings(sources)
    original_files = read_files(tmp_path)
    add_mark(original.log_name[0], 3, 6, "wall")
    assert list_marks(sources[0]) == [Mark(3, 6, "wall")]
    assert original_files.items() < read_files(tmp_path).items()
    marked = read_recordings(sources)
    assert sorted(set(original.line_number) - set(marked.line_number)) == [3, 4, 5, 6]
    [new_diagnostic] = set(marked.diagnostics) - set(original.diagnostics)
    assert "4 marked rows (3-6)" in new_diagnostic.what
    assert len(read_recordings(sources, keeps_marked_rows=True)) == ROW_COUNT
    assert remove_mark(sources[0], 3, 6) == []
    assert read_files(tmp_path) == original_files


def test_marks_survive_appended_rows_and_overlap(tmp_path):
    write_table(tmp_path)
    add_mark(tmp_path, 2, 10)
    add_mark(tmp_path, 8, 12)
    remove_mark(tmp_path, 2, 10)
    write_table(tmp_path, ROW_COUNT + 2)
    assert read_recordings([str(tmp_path)]).line_number.tolist() == [*range(1, 8), 13, 14]


def test_marks_inside_a_zip_apply_and_can_be_removed(tmp_path):
    add_mark(write_table(tmp_path / "recording"), 1, 2)
    archive = str(write_zip(tmp_path / "recording"))
    assert len(read_recordings([archive])) == ROW_COUNT - 2
    remove_mark(archive, 1, 2)
    assert len(read_recordings([archive])) == ROW_COUNT


def test_marks_apply_only_to_their_log(tmp_path):
    add_mark(write_table(tmp_path / "table"), 0, 100)
    write_test_tub(tmp_path / "tub")
    assert set(read_recordings([str(tmp_path)]).log_name) == {str(tmp_path / "tub")}
    with pytest.raises(UserError, match="12 marked rows"):
        read_recordings([str(tmp_path / "table")])
    with pytest.raises(UserError, match="has 2 logs"):
        add_mark(tmp_path, 1, 2)


def test_concurrent_updates_are_all_kept(tmp_path):
    write_table(tmp_path)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda line: add_mark(tmp_path, line, line), range(8)))
    assert list_marks(tmp_path) == [Mark(line, line) for line in range(8)]


@pytest.mark.parametrize(
    "line", ['{"first_line": 1, "last', "\0\0\0", "[]", '{"first_line": 5, "last_line": 2}', '{"first_line": 1}']
)
def test_damaged_file_is_an_error_and_is_not_overwritten(tmp_path, line):
    path = find_marks_file(write_table(tmp_path)).path
    content = f'{{"first_line": 1, "last_line": 2}}\n{line}\n'
    path.write_text(content)
    with pytest.raises(UserError, match=r"marks\.jsonl, line 2 is not a valid mark"):
        read_recordings([str(tmp_path)])
    with pytest.raises(UserError, match="not a valid mark"):
        add_mark(tmp_path, 3, 4)
    assert path.read_text() == content


def test_command_adds_lists_and_removes_marks(tmp_path, capsys):
    paths = (str(write_table(tmp_path)),)
    mark.main(mark.MarkConfig(paths, add=("1-2", "5-6"), note="wall"))
    mark.main(mark.MarkConfig(paths, remove=("1-2",)))
    assert capsys.readouterr().out.splitlines() == ["1-2  wall", "5-6  wall", "5-6  wall"]
    with pytest.raises(UserError, match="no mark 5-7; its marks: 5-6"):
        mark.main(mark.MarkConfig(paths, remove=("5-7",)))
    with pytest.raises(UserError, match="got '9-3'"):
        mark.main(mark.MarkConfig(paths, add=("9-3",)))


@pytest.mark.slow
def test_describe_reports_marks_and_video_omits_them(tmp_path):
    path = write_table(tmp_path / "recording")
    add_mark(path, 3, 6, "wall")
    facts = api.describe(path, run_dir=tmp_path / "runs").facts
    assert facts["rows"] == ROW_COUNT - 4
    assert facts["marks"] == [{"log": str(path / "driving_log.csv"), "lines": "3-6", "rows": 4, "note": "wall"}]
    assert len(load_frame_source([str(path)], CalibrationConfig(), None).recording) == ROW_COUNT - 4

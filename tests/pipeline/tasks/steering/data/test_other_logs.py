"""Tests of logs that differ from the simulator's format."""

import shutil

import numpy as np
import pytest

from pipeline.data import tables
from pipeline.tasks.steering.data.discovery import is_recording
from pipeline.tasks.steering.data.reader import read_recordings
from roadcraft.errors import UserError
from tests.pipeline.data.trees import (
    compute_steering,
    format_warnings,
    make_frame_name,
    make_image,
    read_test_recording,
    write,
    write_drive,
    write_zip,
)

FRAMES = {f"{index}.jpg": index for index in range(10)}


def read_table(directory, header, format_row, log_name="log.csv"):
    """Writes and reads a log of `header` and ten rows, each `format_row(index)`, beside `FRAMES`."""
    text = "\n".join([header, *map(format_row, range(10))]) + "\n"
    return read_test_recording(write(directory, FRAMES | {log_name: text}))


def edit_log(directory, edit_line):
    """Replaces each line of the log in `directory` with `edit_line(line_number, line)`."""
    log = directory / "driving_log.csv"
    lines = enumerate(log.read_text().splitlines(), start=1)
    log.write_text("".join(f"{edit_line(line_number, line)}\n" for line_number, line in lines))
    return directory


def read_detected_recording(source):
    assert is_recording(str(source))
    return read_test_recording(source).select_usable()


def prepend_header(directory, header):
    log = directory / "driving_log.csv"
    log.write_text(f"{header}\n{log.read_text()}")
    return directory


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("image,steering", "{index}.jpg,{steering}"),
        ("Steering Angle;brightness;File Name", "{steering};0.7;{index}.jpg"),
        (",imgPath,copyright,steer", "{index},C:/laps/{index}.jpg,me,{steering}"),
        ("image,left,steering", "{index}.jpg,1,{steering}"),
        ("frame_id,steering_angle", "{index},{steering}"),
        ("photo\tangle", "{index}.jpg\t{steering}"),
        ("", "{index}.jpg {steering:.6f}"),
        ("", "{index}.jpg {steering:.6f},2018-07-01 17:09:44:{index}00"),
    ],
)
def test_any_table_of_image_and_steering_is_read(tmp_path, header, row):
    recording = read_table(tmp_path, header, lambda index: row.format(index=index, steering=compute_steering(index)))
    assert is_recording(str(tmp_path))
    assert recording.steering.tolist() == [*map(compute_steering, range(10))]
    assert recording.images.tolist() == [[str(tmp_path / name), "", ""] for name in FRAMES]
    assert np.isnan([recording.speed, recording.throttle]).all()
    assert np.diff(recording.seconds) == pytest.approx(0.1, abs=1e-5)


@pytest.mark.parametrize(
    ("column_name", "mph"),
    [
        ("speed_kmh", 22.369),
        ("Speed (m/s)", 80.530),
        ("speed [mph]", 36),
        ("speed (knots)", 41.428),
        ("Speed (cm/s)", 0.805),
        ("speed (miles per hour)", 36),
    ],
)
def test_speed_unit_is_converted_and_reported(tmp_path, column_name, mph):
    recording = read_table(tmp_path, f"image,steering,{column_name}", lambda index: f"{index}.jpg,0.1,36")
    assert recording.speed == pytest.approx(mph, abs=1e-3)
    assert ("converted to mph" in format_warnings(recording)) == (mph != 36)


@pytest.mark.parametrize("column_name", ["speed (pwm)", "speed [%]", "speed (км/ч)"])
def test_unknown_speed_unit_is_rejected(tmp_path, column_name):
    with pytest.raises(UserError, match=r"the unit of the column .* is unknown"):
        read_table(tmp_path, f"image,steering,{column_name}", lambda index: f"{index}.jpg,0.1,36")


@pytest.mark.parametrize("header", ["", "center,left,right,steering,throttle,brake,speed"])
@pytest.mark.parametrize("separator", [",", ", ", ";", "\t"])
def test_empty_speed_column_is_read_as_not_recorded(tmp_path, header, separator):
    edit_log(write_drive(tmp_path, range(5)), lambda _, line: line.removesuffix("20.5").replace(",", separator))
    recording = read_test_recording(prepend_header(tmp_path, header))
    assert recording.steering.tolist() == [*map(compute_steering, range(5))]
    assert recording.throttle.tolist() == [1] * 5
    assert np.isnan(recording.speed).all()


@pytest.mark.parametrize(
    ("name_format", "cell_format"),
    [("{:08}", "{}"), ("{}", "{:05}"), ("{:08}", "{}.0"), ("001{:03}", "1.{:03}"), ("001{:03}", '"1,{:03}"')],
)
def test_frame_number_matches_name_with_other_padding(tmp_path, name_format, cell_format):
    names = [f"out/{name_format.format(index)}.png" for index in range(12)]
    log = "frame,steer\n" + "".join(f"{cell_format.format(index)},0.1\n" for index in range(12))
    write(tmp_path, {name: seed for seed, name in enumerate(names)} | {"log.csv": log, "preview.mp4": b""})
    assert read_test_recording(tmp_path).images[:, 0].tolist() == [str(tmp_path / name) for name in names]


def test_total_row_is_not_a_timestep(tmp_path):
    recording = read_table(tmp_path, "image,steering", lambda index: f"{index}.jpg,90" if index < 9 else "Total,810")
    assert recording.steering.tolist() == [0] * 9


def write_numbered_logs(directory):
    for log_index in range(2):
        frames = {f"IMG{log_index}/{index}.jpg": 10 * log_index + index for index in range(5)}
        log = "".join(f"/home/pi/car/{path},0.{log_index + 1}\n" for path in frames)
        write(directory, frames | {f"log_{log_index}.csv": log})
    return directory


def test_logs_of_different_images_in_one_directory_are_read(tmp_path):
    recording = read_test_recording(write_numbered_logs(tmp_path))
    assert recording.steering.tolist() == [0.1] * 5 + [0.2] * 5
    assert recording.images[5, 0] == str(tmp_path / "IMG1/0.jpg")


def test_log_without_its_directory_does_not_take_the_images_of_another_log(tmp_path):
    shutil.rmtree(write_numbered_logs(tmp_path) / "IMG0")
    with pytest.raises(UserError, match="several logs"):
        read_test_recording(tmp_path)


def test_units_apply_in_simulator_column_order(tmp_path):
    header = "center,left,right,steering,throttle %,brake,speed_kmh"
    recording = read_test_recording(prepend_header(write_drive(tmp_path, range(5)), header))
    assert recording.speed[0] == pytest.approx(12.738, abs=1e-3)
    assert recording.throttle[0] == pytest.approx(0.01, abs=1e-3)


@pytest.mark.parametrize(
    ("column_name", "step"),
    [("time", 0.05), ("timestamp", 50), ("t", 5 * 10**7), ("time_us", 50_000), ("time (µs)", 50_000), ("ts_micro", 50)],
)
def test_time_column_unit_is_inferred(tmp_path, column_name, step):
    recording = read_table(tmp_path, f"{column_name},image,steering", lambda index: f"{index * step},{index}.jpg,0.1")
    assert recording.compute_duration() == pytest.approx(0.45)


def test_sessions_with_restarting_times_are_not_interleaved(tmp_path):
    recording = read_table(tmp_path, "time,image,steering", lambda index: f"{index % 5 / 10},{index}.jpg,0.1")
    assert [recording.line_number[segment].tolist() for segment in recording.find_segments()] == [
        [2, 3, 4, 5, 6],
        [7, 8, 9, 10, 11],
    ]


@pytest.mark.parametrize("large_angle", ["1.5", "-12", "35.25"])
def test_one_out_of_range_angle_rejects_log(tmp_path, large_angle):
    with pytest.raises(UserError, match=r"log.csv, line 9: .*degrees or radians"):
        read_table(tmp_path, "image,steering", lambda index: f"{index}.jpg,{large_angle if index == 7 else 0.5}")


@pytest.mark.parametrize(
    "header", ["img_c,img_l,img_r,steer,throttle,brake,speed", "Mitte,L,R,Lenkung,Gas,Bremse,Speed"]
)
def test_unrecognized_column_names_are_read_in_simulator_order(tmp_path, header):
    recording = read_test_recording(prepend_header(write_drive(tmp_path, range(5)), header))
    assert (recording.images != "").sum() == 15
    assert recording.speed[0] == 20.5
    assert "were taken for" in format_warnings(recording)


def test_header_without_steering_is_rejected(tmp_path):
    with pytest.raises(UserError, match="is the steering"):
        read_table(tmp_path, "image,throttle,brake", lambda index: f"{index}.jpg,0.5,0", "driving_log.csv")


def test_per_camera_rows_are_merged(tmp_path):
    captures = [
        (index, camera, f"{camera}/{index}.jpg") for index in range(4) for camera in ("left", "center", "right")
    ]
    rows = [
        f"{(index * 50 + len(camera)) * 10**6},{camera}_camera,{path},{index / 8}" for index, camera, path in captures
    ]
    frames = {path: seed for seed, (*_, path) in enumerate(captures)}
    recording = read_test_recording(
        write(tmp_path, frames | {"a.csv": "\n".join(["timestamp,frame_id,filename,angle", *rows])})
    )
    assert recording.steering.tolist() == [0, 0.125, 0.25, 0.375]
    assert recording.images[2].tolist() == [str(tmp_path / camera / "2.jpg") for camera in ("center", "left", "right")]


@pytest.mark.parametrize("corrupt_cells", ["0.25,1,0,20125", "-6175,1,0,20.5", "#NAME?,1,0,20.5", "0.25,1"])
def test_few_corrupt_rows_are_skipped_and_reported(tmp_path, corrupt_cells):
    def corrupt_line(line_number, line):
        return f"{line.rsplit(',', 4)[0]},{corrupt_cells}" if line_number in (8, 16) else line

    recording = read_test_recording(edit_log(write_drive(tmp_path, range(20)), corrupt_line))
    assert len(recording) == 18
    assert "line 8:" in format_warnings(recording)
    assert "line 16:" in format_warnings(recording)


def test_decimal_commas_are_disambiguated_by_adjacent_speeds(tmp_path):
    tails = ["0,0,0,2,468135E-06", "0,0,0,1E-05", "0,1,0,0,75", "0,0,0,1,25", "0,0,0,1,2501"]
    recording = read_test_recording(
        edit_log(
            write_drive(tmp_path, range(5)),
            lambda line_number, line: f"{line.rsplit(',', 4)[0]},{tails[line_number - 1]}",
        )
    )
    assert recording.speed.tolist() == [2.468135e-06, 1e-05, 0.75, 1.25, 1.2501]
    assert "line 3, 4" in format_warnings(recording)


def test_index_column_before_bare_file_names_is_skipped(tmp_path):
    def add_index_column(line_number, line):
        return f"{line_number - 1}," + line.replace("C:\\drive\\IMG\\", "")

    edit_log(write_drive(tmp_path, range(6)), add_index_column)
    recording = read_test_recording(prepend_header(tmp_path, ",0,1,2,3,4,5,6"))
    assert (recording.images != "").sum() == 18
    assert recording.diagnostics == []


def test_unsaved_side_cameras_do_not_prevent_training(tmp_path):
    recording = read_test_recording(write_drive(tmp_path, range(10), cameras=["center"]))
    assert len(recording.select_usable()) == 10
    assert recording.invalid_images.causes == {}
    assert "20 side camera images" in format_warnings(recording)


def test_nested_recording_is_read(tmp_path):
    write_drive(write_drive(tmp_path, range(10)) / "a/b/c/d/recover", range(50, 55))
    assert len(read_test_recording(tmp_path)) == 15


def test_log_without_frames_is_skipped(tmp_path):
    write_drive(write_drive(tmp_path, range(10)) / "old", range(50, 55), cameras=[])
    recording = read_test_recording(tmp_path)
    assert len(recording.select_usable()) == 10
    assert "15 of 15 images" in format_warnings(recording)


def test_duplicate_rows_count_once_across_sources(tmp_path):
    sources = [write_drive(tmp_path / "a", range(10)), write_zip(write_drive(tmp_path / "b", range(5, 15)))]
    recording = read_test_recording(*sources, write_drive(tmp_path / "c", [*range(20), *range(20)]))
    assert recording.steering.tolist() == [*map(compute_steering, range(20))]
    assert format_warnings(recording).count("Repeated frames") == 2


def test_renamed_duplicate_frames_are_not_used(tmp_path):
    for name, first in (("a", 0), ("b", 100)):
        log = "".join(f"{first + index}.jpg,0.5\n" for index in range(5))
        write(tmp_path / name, {f"{first + index}.jpg": index for index in range(5)} | {"log.csv": log})
    assert len(read_test_recording(tmp_path).select_usable()) == 5


def test_identical_frames_of_stationary_car_are_kept(tmp_path):
    write(write_drive(tmp_path, range(6)), {f"IMG/{make_frame_name(index)}": 0 for index in range(4)})
    recording = read_test_recording(tmp_path)
    assert len(recording.select_usable()) == 6
    assert recording.diagnostics == []


def test_one_file_name_without_timestamp_keeps_other_timestamps(tmp_path):
    write_drive(tmp_path, [*range(0, 20, 2), *range(100, 120, 2)])
    (tmp_path / "IMG" / make_frame_name(6)).rename(tmp_path / "IMG/renamed.jpg")
    edit_log(tmp_path, lambda line_number, line: "renamed.jpg,,," + line.split(",", 3)[3] if line_number == 4 else line)
    recording = read_test_recording(tmp_path)
    assert len(recording.find_segments()) == 2
    assert recording.compute_duration() == pytest.approx(3.6, abs=1e-4)


def test_repeated_timestamps_are_interpolated(tmp_path):
    recording = read_table(tmp_path, "time,image,steering", lambda index: f"12:00:0{index // 5},{index}.jpg,0.1")
    assert np.diff(recording.seconds) == pytest.approx(0.2, abs=1e-4)


def test_relocated_frames_are_found_and_reported(tmp_path):
    (write_drive(tmp_path, range(10)) / "more").mkdir()
    (tmp_path / "IMG" / make_frame_name(3)).rename(tmp_path / "more" / make_frame_name(3))
    recording = read_test_recording(tmp_path)
    assert recording.invalid_images.causes == {}
    assert "1 image found by name under more" in format_warnings(recording)


def test_missing_frame_is_not_resolved_to_another_recording(tmp_path):
    log = "".join(f"{index}.jpg,0.5\n" for index in range(5))
    write(
        tmp_path,
        {f"{index}.jpg": index for index in range(4)}
        | {f"old/{index}.jpg": 10 + index for index in range(5)}
        | {"log.csv": log},
    )
    assert read_test_recording(tmp_path).invalid_images.causes == {"4.jpg": "missing"}


@pytest.mark.parametrize(
    ("size", "numbers", "expected_frame_size"),
    [((160, 120), "0.5", (120, 160)), ((240, 120), "0.5", (120, 240)), ((640, 320), ",,0.5,1,0,20", (160, 320))],
)
def test_rig_has_most_common_frame_size(tmp_path, size, numbers, expected_frame_size):
    frames = {f"{index}.jpg": make_image(index, size if index else (50, 50)) for index in range(4)}
    log = "".join(f"{name},{numbers}\n" for name in frames)
    recording = read_test_recording(write(tmp_path, frames | {"log.csv": log}))
    assert recording.rig.frame_size == expected_frame_size
    assert list(recording.invalid_images.causes) == ["0.jpg"]


@pytest.mark.parametrize(
    ("contents", "relative_path", "cause"),
    [
        ({"drive.mp4": b"\0\0\0 ftypisom"}, "drive.mp4", "is a video"),
        ({"driving_log.xlsx": b"PK"}, "", "save it as CSV"),
        ({"driving_log.csv": "version https://git-lfs.github.com/spec/v1\n"}, "", "Git LFS"),
        ({"driving_log.csv": "IMG/a.jpg,0,1,0,2\n", "IMG.zip": b"PK"}, "", "IMG.zip: unpack it"),
        ({"driving_log.csv": ""}, "", "no rows"),
        (
            {"steering.csv": "time,steering\n1,0.5\n", "left/0.jpg": 0, "center/0.jpg": 1},
            "",
            "both images and steering",
        ),
        ({f"IMG/{make_frame_name(0)}": 0}, "", "no driving_log.csv"),
        ({"a.csv": "0.jpg,0.5\n", "b.csv": "0.jpg,0.25\n"}, "", "several logs"),
        ({"log.csv": "0.25, 1, 0, 29.7, IMG/0.jpg\n", "IMG/0.jpg": 0}, "", "numbers precede its image"),
    ],
)
def test_error_message_names_cause(tmp_path, contents, relative_path, cause):
    source = write(tmp_path, contents) / relative_path
    with pytest.raises(UserError, match=cause):
        read_detected_recording(source)


@pytest.mark.parametrize(("limit", "value"), [("MAX_TABLE_BYTES", 500), ("MAX_LINES", 9), ("MAX_LINE_LENGTH", 100)])
def test_oversized_table_is_rejected(tmp_path, monkeypatch, limit, value):
    monkeypatch.setattr(tables, limit, value)
    with pytest.raises(UserError, match=r"driving_log.csv.*over the limit"):
        read_test_recording(write_drive(tmp_path, range(10)))


def test_full_scale_normalizes_and_clips_steering(tmp_path):
    angles = [0, 45, -90, 120, 180, 500, -12.5, 3]
    write(
        tmp_path,
        {f"{index}.jpg": index for index in range(8)}
        | {"data.txt": "".join(f"{index}.jpg {angle}\n" for index, angle in enumerate(angles))},
    )
    with pytest.raises(UserError, match="--full_scale"):
        read_test_recording(tmp_path)
    recording = read_recordings([str(tmp_path)], full_scale=-180)
    assert recording.steering == pytest.approx([max(-1, -angle / 180) for angle in angles])
    assert "1 angle beyond --full_scale, up to 500" in format_warnings(recording)


@pytest.mark.parametrize(
    ("time_cell", "expected"),
    [
        ("0.{index}", True),
        ("12:00:00.{index}", True),
        ("1700000000.{index}", True),
        ("1700000000", False),
        ("", False),
    ],
)
def test_has_timestamp_is_false_only_if_frame_rate_is_assumed(tmp_path, time_cell, expected):
    recording = read_table(
        tmp_path, "time_s,image,steering", lambda index: f"{time_cell.format(index=index)},{index}.jpg,0.1"
    )
    assert recording.has_timestamp.tolist() == [expected] * 10

import json

import numpy as np
import pytest

from pipeline.tasks.steering.data.discovery import is_recording
from roadcraft.errors import UserError
from tests.pipeline.data.trees import (
    compute_steering,
    format_warnings,
    make_tub_record,
    read_test_recording,
    write,
    write_tub,
    write_zip,
)


def test_tub_is_read_in_catalog_order(tmp_path):
    tub = write_tub(tmp_path / "data", [*map(make_tub_record, range(130))])
    for source in (tmp_path, tub / "manifest.json"):
        recording = read_test_recording(source)
        assert is_recording(str(source))
        assert recording.steering.tolist() == [*map(compute_steering, range(130))]
    assert recording.compute_duration() == pytest.approx(6.45)
    assert recording.rig.frame_size == (24, 32)
    assert recording.diagnostics == []
    assert (recording.throttle == 0.5).all()
    assert np.isnan(recording.speed).all()
    assert recording.has_timestamp.all()
    assert len(read_test_recording(write_zip(tub))) == 130


def test_deleted_autopilot_and_corrupt_records_are_skipped_and_reported(tmp_path):
    records = [
        make_tub_record(index, **{"user/mode": "local_angle"} if 40 <= index < 55 else {}) for index in range(70)
    ]
    records[60] = "\0\0\0"
    records[62] = make_tub_record(62, **{"user/angle": None})
    (write_tub(tmp_path, records, deleted=[*range(10, 24), "24"]) / "images/12_cam.jpg").unlink()
    recording = read_test_recording(tmp_path)
    assert recording.line_number.tolist() == [*range(10), *range(25, 40), *range(55, 60), 61, *range(63, 70)]
    assert len(recording.find_segments()) == 3
    assert recording.invalid_images.causes == {}
    for expected_message in (
        "deleted (10-24)",
        "autopilot (40-54)",
        "catalog_5.catalog, line 1",
        "line 3: it has no user/angle",
    ):
        assert expected_message in format_warnings(recording)


def test_clock_reset_does_not_interleave_sessions(tmp_path):
    write_tub(tmp_path, [make_tub_record(index, _timestamp_ms=50 * (index % 10) + index // 10) for index in range(20)])
    assert [segment.tolist() for segment in read_test_recording(tmp_path).find_segments()] == [
        [*range(10)],
        [*range(10, 20)],
    ]


def test_version_1_tub_with_gap_and_exclusions(tmp_path):
    indices = [*range(1, 12), *range(100, 105)]
    records = {f"record_{index}.json": json.dumps(make_tub_record(index)) for index in indices}
    write(
        tmp_path,
        records | {f"{index}_cam.jpg": index for index in indices} | {"exclude.json": "[11]", "record_105.json": ""},
    )
    recording = read_test_recording(tmp_path)
    assert [recording.line_number[segment].tolist() for segment in recording.find_segments()] == [
        indices[:10],
        indices[11:],
    ]
    for expected_message in ("record_105.json", "0.05 s apart", "deleted (11)"):
        assert expected_message in format_warnings(recording)
    assert not recording.has_timestamp.any()


def test_corrupt_manifest_is_rejected(tmp_path):
    write(write_tub(tmp_path, [*map(make_tub_record, range(5))]), {"manifest.json": '["cam/image_array"]\n{"paths": ['})
    with pytest.raises(UserError, match="which records were deleted"):
        read_test_recording(tmp_path)


def test_autopilot_only_tub_is_rejected(tmp_path):
    with pytest.raises(UserError, match="5 records steered by the autopilot"):
        read_test_recording(
            write_tub(tmp_path, [make_tub_record(index, **{"user/mode": "local"}) for index in range(5)])
        )


@pytest.mark.parametrize(
    ("interval", "expected_message"), [(0.05, "taken to be in seconds"), (3, "3 ms apart"), (0, "0 ms apart")]
)
def test_implausible_timestamps_are_repaired_and_reported(tmp_path, interval, expected_message):
    recording = read_test_recording(
        write_tub(tmp_path, [make_tub_record(index, _timestamp_ms=1.6e9 + interval * index) for index in range(21)])
    )
    assert recording.compute_duration() == pytest.approx(1, abs=0.01)
    assert expected_message in format_warnings(recording)


def test_user_steering_key_is_read(tmp_path):
    records = [{"cam/image_array": f"{index}_cam.jpg", "user/steering": compute_steering(index)} for index in range(5)]
    assert read_test_recording(write_tub(tmp_path, records)).steering.tolist() == [*map(compute_steering, range(5))]


def test_missing_manifest_is_named(tmp_path):
    (write_tub(tmp_path, [*map(make_tub_record, range(5))]) / "manifest.json").unlink()
    with pytest.raises(UserError, match=r"manifest\.json is missing"):
        read_test_recording(tmp_path)

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from roadcraft.errors import UserError
from roadcraft.filesystem import (
    create_timestamped_directory,
    decode_text,
    redact_home_directory,
    walk_files,
    write_atomically,
    write_file,
    write_output,
)
from tests.support import ROOT


@pytest.mark.parametrize(
    ("name", "encoding"),
    [
        ("Straße für Räder", "cp1252"),
        ("Уступи дорогу", "cp1251"),
        ("Dej přednost v jízdě", "cp1250"),
        ("停车让行", "gbk"),
        ("Über", "utf-8"),
        ("Über", "utf-8-sig"),
        ("Über", "utf-16"),
        ("Über", "utf-32"),
    ],
)
def test_decode_text_detects_encoding(name, encoding):
    text = f"ClassId,SignName\n0,{name}\n"
    assert decode_text(text.encode(encoding)) == text


@pytest.mark.parametrize(
    ("name", "encoding"),
    [("Straße", "cp1252"), ("Arrêt", "cp1252"), ("Señal", "cp1252"), ("Przejście", "cp1250"), ("禁止進入", "big5")],
)
@pytest.mark.parametrize(
    "template",
    ['{\n "name": "NAME",\n' + ' "id": 1,\n' * 99, "<a><name>NAME</name></a>", "NAME\n"],
    ids=["json", "xml", "text"],
)
def test_decode_text_detects_encoding_of_one_word_among_markup(template, name, encoding):
    text = template.replace("NAME", name)
    assert decode_text(text.encode(encoding)) == text


def test_decode_text_reads_accent_after_long_ascii_prefix():
    text = "0,stop\n" * 50_000 + "1,Arrêt\n"
    assert decode_text(text.encode("cp1252")) == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_decode_text_replaces_truncated_last_character(encoding):
    assert decode_text("Straße für Räder é".encode(encoding)[:-1]) == "Straße für Räder \ufffd"


def write_directory(path, file_name):
    with write_atomically(path) as staging_path:
        write_file(staging_path / file_name, "")


def make_failing_rename(error):
    def rename(source, target):
        raise error

    return rename


@pytest.mark.parametrize("can_restore", [True, False])
def test_failed_second_rename_keeps_both_directories(tmp_path, monkeypatch, can_restore):
    export_path = tmp_path / "export"
    write_directory(export_path, "old")
    failing_rename = make_failing_rename(PermissionError("in use"))

    def fail_renames(source, target):
        if not can_restore:
            monkeypatch.setattr(Path, "rename", failing_rename)
        failing_rename(source, target)

    def replace_export():
        with write_atomically(export_path) as staging_path:
            write_file(staging_path / "new", "")
            monkeypatch.setattr(Path, "replace", fail_renames)

    with pytest.raises(UserError, match=r"cannot write .*export: in use") as raised:
        replace_export()
    new_path, previous_path = re.search("is at (.*) and the previous one at (.*)", str(raised.value)).groups()
    assert Path(new_path, "new").is_file()
    assert Path(previous_path, "old").is_file()
    assert (Path(previous_path) == export_path) == can_restore


def test_directory_is_replaced_completely_or_not_at_all(tmp_path):
    write_directory(tmp_path / "export", "old")

    def write_and_fail():
        with write_atomically(tmp_path / "export") as staging_path:
            write_file(staging_path / "incomplete", "")
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        write_and_fail()
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["export", "old"]
    write_directory(tmp_path / "export", "new")
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["export", "new"]


def test_interrupt_between_renames_restores_previous_directory(tmp_path, monkeypatch):
    write_directory(tmp_path / "export", "old")
    monkeypatch.setattr(Path, "replace", make_failing_rename(KeyboardInterrupt()))
    with pytest.raises(KeyboardInterrupt), write_atomically(tmp_path / "export") as staging_path:
        staging_path.mkdir()
    assert (tmp_path / "export/old").is_file()


def test_only_full_home_path_is_redacted(tmp_path, monkeypatch):
    for variable_name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable_name, str(tmp_path / "O'Neil & Zoë"))
    home = Path.home()
    assert redact_home_directory(f'--data={home},"{home.as_posix()}/a,b". In {home}.') == '--data=~,"~/a,b". In ~.'
    for other_path in (f"{home}lle/a", f"{home}.old", f"backup{home}"):
        assert redact_home_directory(other_path) == other_path


def write_text_output(path, text, *input_paths, **options):
    with write_output(path, input_paths, **options) as staging_path:
        staging_path.write_text(text)


def read_directory(directory):
    return {path.name: path.read_text() for path in directory.iterdir()}


@pytest.mark.parametrize("has_hard_links", [True, False])
def test_each_distinct_replaced_output_is_kept(tmp_path, monkeypatch, has_hard_links):
    if not has_hard_links:
        monkeypatch.setattr(Path, "hardlink_to", make_failing_rename(PermissionError()))
    for text in ("first", "second", "second", "third"):
        write_text_output(tmp_path / "pilot.tflite", text)
    expected = {"pilot.backup.tflite": "first", "pilot.backup-2.tflite": "second", "pilot.tflite": "third"}
    assert read_directory(tmp_path) == expected


def test_reproducible_output_is_replaced_without_backup(tmp_path):
    for text in ("first", "second"):
        write_text_output(tmp_path / "a.jpg", text, is_reproducible=True)
    assert read_directory(tmp_path) == {"a.jpg": "second"}


def test_failed_output_changes_nothing(tmp_path):
    write_text_output(tmp_path / "a.jpg", "first")
    with pytest.raises(TypeError):
        write_text_output(tmp_path / "a.jpg", None)
    assert read_directory(tmp_path) == {"a.jpg": "first"}


def test_output_that_is_an_input_is_rejected(tmp_path):
    write_text_output(tmp_path / "a.jpg", "first")
    (tmp_path / "link.jpg").hardlink_to(tmp_path / "a.jpg")
    with pytest.raises(UserError, match="would overwrite the input"):
        write_text_output(tmp_path / "link.jpg", "second", tmp_path / "missing.jpg", tmp_path / "a.jpg")


_WRITER_SCRIPT = """
import sys
from pathlib import Path
from roadcraft.filesystem import create_temp_directory, write_atomically

(create_temp_directory() / "frame.jpg").touch()
with write_atomically(Path("exports/model")) as staging_path:
    staging_path.mkdir()
    print("writing", flush=True)
    sys.stdin.read()
"""


@pytest.mark.slow
def test_later_process_removes_the_files_of_a_killed_one_but_not_of_a_running_one(tmp_path):
    def start_writer():
        environment = os.environ | {"PYTHONPATH": str(ROOT), "TMPDIR": str(tmp_path / "temp")}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        process = subprocess.Popen([sys.executable, "-c", _WRITER_SCRIPT], cwd=tmp_path, env=environment, **pipes)
        assert process.stdout.readline().strip() == b"writing"
        return process

    (tmp_path / "temp/roadcraft-clone").mkdir(parents=True)
    expected_paths = {tmp_path / name for name in ("temp/roadcraft-clone", "exports/model")}
    with start_writer() as running_process:
        paths_in_use = set(tmp_path.glob("*/*"))
        with start_writer() as killed_process:
            killed_process.kill()
        assert set(tmp_path.glob("*/*")) > paths_in_use
        start_writer().communicate()
        assert set(tmp_path.glob("*/*")) == paths_in_use | expected_paths
    assert running_process.returncode == 0
    assert set(tmp_path.glob("*/*")) == expected_paths


def test_walk_skips_a_report_but_not_a_recording(tmp_path):
    report_directory = create_timestamped_directory(tmp_path, "evaluate")
    for name in ("report.html", "charts/01-training.png"):
        write_file(report_directory / name, "")
    log_path = create_timestamped_directory(tmp_path, "drive") / "driving_log.csv"
    write_file(log_path, "")
    assert list(walk_files(tmp_path)) == [str(log_path)]

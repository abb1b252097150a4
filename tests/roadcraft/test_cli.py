import dataclasses
import json
import logging
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from tqdm import tqdm

from roadcraft import cli
from roadcraft.errors import UserError

NAME = "a\x1b[2J\x07\r\x08\x9b\u202eZoë"
ESCAPED_NAME = r"a\u001b[2J\u0007\u000d\u0008\u009b\u202eZoë"


@pytest.fixture
def capture_command_output(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["command"])
    monkeypatch.setattr(cli, "catch_stop_signals", lambda: None)

    def run_main(main):
        with pytest.raises(SystemExit):
            cli.run_command(lambda _: main(), dataclasses.make_dataclass("EmptyConfig", [])())
        return "".join(capsys.readouterr())

    return run_main


@pytest.mark.parametrize("stream", ["stdout", "stderr"])
def test_control_characters_are_escaped_in_output(capture_command_output, stream):
    assert capture_command_output(lambda: print(f"{NAME}\t1", file=getattr(sys, stream))) == f"{ESCAPED_NAME}\t1\n"


@pytest.mark.parametrize("error_type", [UserError, OSError, ValueError])
def test_control_characters_are_escaped_in_errors(capture_command_output, error_type):
    def raise_error():
        raise error_type(NAME)

    assert capture_command_output(raise_error).endswith(f": {ESCAPED_NAME}\n")


def test_escaped_json_parses_to_same_value(capture_command_output):
    assert json.loads(capture_command_output(lambda: print(json.dumps([NAME], ensure_ascii=False)))) == [NAME]


def test_progress_bar_and_status_line_still_redraw(capture_command_output):
    def draw_progress():
        with tqdm(total=2, bar_format="{n}", mininterval=0, leave=False) as bar:
            bar.update()
            bar.write(NAME, file=sys.stderr)
        print("\r20 mph", end="", file=sys.stderr)

    assert capture_command_output(draw_progress) == f"\r0\r1\r \r{ESCAPED_NAME}\n\r1\r \r\r20 mph"


def test_command_runs_with_stdout_closed(capture_command_output, monkeypatch):
    monkeypatch.setattr(sys, "stdout", None)
    assert capture_command_output(lambda: print("ran", file=sys.stderr)) == "ran\n"


@pytest.mark.skipif(os.name == "nt", reason="tests POSIX quoting")
def test_format_command_preserves_each_argument():
    arguments = ["--data=my laps/$HOME's `x`", "--port=1"]
    assert shlex.split(cli.format_command("bridge", *arguments)) == ["python", "-m", "bridge", *arguments]


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        ("--port=1", "--port=1"),
        (r"--data=C:\my laps", r'"--data=C:\my laps"'),
        ("--data=a,b", '"--data=a,b"'),
        ("--data=D:\\", r'"--data=D:\\"'),
    ],
)
def test_windows_arguments_get_double_quotes(argument, expected):
    assert cli._quote_for_windows(argument) == expected


FORGING_NAME = "a\nIt should drive"


def raise_user_error(message):
    raise UserError(message)


@pytest.mark.parametrize(
    "report",
    [
        raise_user_error,
        cli.print_lines,
        lambda name: logging.getLogger("pipeline").warning("Skipped %s", Path(name)),
        lambda name: print(cli.format_command("bridge", name)),
    ],
    ids=["error", "print", "log", "command"],
)
def test_line_break_in_a_name_is_escaped(capture_command_output, report):
    [line] = capture_command_output(lambda: report(FORGING_NAME)).splitlines()
    assert r"a\u000aIt should drive" in line


CLOSED_PIPE_SCRIPT = """
import dataclasses, sys
from roadcraft import cli

def main(config):
    sys.stdin.read()
    for _ in range({line_count}):
        print("line")
    print("finished", cli.is_stdout_closed(), file=sys.stderr)

cli.run_command(main, dataclasses.make_dataclass("EmptyConfig", [])())
"""


@pytest.mark.slow
@pytest.mark.parametrize(("line_count", "is_detected"), [(1, False), (10_000, True)])
def test_command_finishes_without_error_after_its_pipe_closes(monkeypatch, line_count, is_detected):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    command = [sys.executable, "-c", CLOSED_PIPE_SCRIPT.format(line_count=line_count)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, cwd=Path(cli.__file__).parents[1], text=True, **pipes) as process:
        process.stdout.close()
        process.stdin.close()
        assert process.stderr.read() == f"finished {is_detected}\n"
    assert process.returncode == 0


@pytest.mark.parametrize(("is_json", "expected"), [(False, ("note\n", "")), (True, ("", "note\n"))])
def test_log_records_leave_stdout_to_json(monkeypatch, capsys, is_json, expected):
    monkeypatch.setattr(sys, "argv", ["command"])
    monkeypatch.setattr(cli, "catch_stop_signals", lambda: None)
    config = dataclasses.make_dataclass("JsonConfig", ["json"])(is_json)
    with pytest.raises(SystemExit):
        cli.run_command(lambda _: logging.getLogger("serving").warning("note"), config)
    assert capsys.readouterr() == expected

"""The count of frames on long work."""

import sys

import pytest

from roadcraft import progress


@pytest.mark.parametrize(("total", "expected"), [(None, "Reading: 1,200 frames"), (2000, "1,200 of 2,000 frames")])
@pytest.mark.parametrize("is_terminal", [False, True])
def test_count_appears_only_on_a_terminals_stderr(capsys, monkeypatch, is_terminal, total, expected):
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    with progress.open_frame_counter("Reading", total) as frame_counter:
        frame_counter.update(1200)
        frame_counter.refresh()
    output = capsys.readouterr()
    assert output.out == ""
    assert expected in output.err if is_terminal else output.err == ""

"""The child process that computes while a slow module is imported."""

import os
from pathlib import Path
from unittest.mock import Mock

import pytest

from roadcraft import concurrency
from roadcraft.preload import allow_preload, call_with_preload


@pytest.fixture(autouse=True)
def _use_two_cpus(monkeypatch):
    monkeypatch.setattr(concurrency, "_count_cpus", lambda: 2)


def test_only_the_first_long_call_runs_in_a_child():
    import_module = Mock()
    with allow_preload("not_imported", import_module):
        process_ids = [call_with_preload(os.getpid, is_long=is_long) for is_long in (False, True, True)]
    assert [process_id == os.getpid() for process_id in process_ids] == [True, False, True]
    import_module.assert_called_once()


def test_imported_module_needs_no_child():
    with allow_preload("os", Mock()):
        assert call_with_preload(os.getpid, is_long=True) == os.getpid()


def test_child_resolves_relative_paths_as_the_parent_does(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with allow_preload("not_imported", Mock()):
        assert call_with_preload(Path.resolve, Path("log.csv"), is_long=True) == tmp_path.resolve() / "log.csv"


def test_exception_is_raised_in_the_parent_only(capfd):
    with allow_preload("not_imported", Mock()), pytest.raises(ValueError, match="invalid literal"):
        call_with_preload(int, "x", is_long=True)
    assert capfd.readouterr().err == ""

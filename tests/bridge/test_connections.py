from pathlib import Path

import pytest

from tests.support import run_module


@pytest.mark.slow
def test_silent_abandoned_and_flooding_connections():
    """Runs in a separate process, because the state that eventlet leaves in a thread can hang later tests."""
    result = run_module("pytest", "--noconftest", "-p", "no:cacheprovider", Path(__file__).with_name("connections.py"))
    assert result.returncode == 0, result.stdout
    assert " passed" in result.stdout

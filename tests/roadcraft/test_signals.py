import signal
import subprocess
import sys

import psutil
import pytest

from roadcraft.signals import STOP_SIGNALS
from tests.support import ROOT, WINDOWS, run_module, wait_until

pytestmark = pytest.mark.slow

COMMAND_TEMPLATE = """
import atexit, dataclasses, signal
from roadcraft.cli import run_command
from roadcraft.filesystem import create_temp_directory
from roadcraft.signals import raise_if_interrupted

def main(config):
    (create_temp_directory() / "unpacked.jpg").touch()
    {setup}
    try:
        signal.raise_signal({signal_number})
    except KeyboardInterrupt:
        {library_handler}
    raise_if_interrupted()
    print("continued")

signal.signal({signal_number}, signal.{inherited_handler})
run_command(main, dataclasses.make_dataclass("EmptyConfig", [])())
"""


def run_signaled_command(directory, stop_signal, library_handler="raise", setup="", inherited_handler="SIG_DFL"):
    """Runs a command that signals itself, checks that it left no temporary files, and returns its result."""
    script = COMMAND_TEMPLATE.format(
        signal_number=int(stop_signal),
        library_handler=library_handler,
        setup=setup,
        inherited_handler=inherited_handler,
    )
    (directory / "signaled.py").write_text(script)
    temp_directory = directory / "temp"
    temp_directory.mkdir()
    result = run_module("signaled", cwd=directory, environment={"TMPDIR": str(temp_directory)})
    assert list(temp_directory.iterdir()) == []
    return result


def get_output(result):
    return (result.stdout + result.stderr).strip()


@pytest.mark.parametrize("library_handler", ["raise TypeError from None", "pass"])
def test_ctrl_c_stops_command_even_if_library_converts_or_swallows_it(tmp_path, library_handler):
    result = run_signaled_command(tmp_path, signal.SIGINT, library_handler)
    assert result.returncode == 130
    assert get_output(result) == "Interrupted."


@pytest.mark.parametrize("stop_signal", STOP_SIGNALS, ids=lambda stop_signal: stop_signal.name)
def test_stopped_command_removes_temporary_files(tmp_path, stop_signal):
    result = run_signaled_command(tmp_path, stop_signal)
    assert result.returncode == 128 + stop_signal
    assert get_output(result) == "Interrupted."


def test_second_signal_does_not_interrupt_cleanup(tmp_path):
    signal_at_exit = "atexit.register(signal.raise_signal, signal.SIGTERM)"
    result = run_signaled_command(tmp_path, signal.SIGTERM, setup=signal_at_exit)
    assert result.returncode == 143
    assert get_output(result) == "Interrupted."


def test_ignored_signal_stays_ignored_as_under_nohup(tmp_path):
    result = run_signaled_command(tmp_path, STOP_SIGNALS[0], inherited_handler="SIG_IGN")
    assert result.returncode == 0
    assert get_output(result) == "continued"


@pytest.mark.skipif(WINDOWS, reason="Windows does not change an orphan's parent")
def test_service_stops_when_its_parent_is_killed():
    script = (
        "from roadcraft.concurrency import ServiceProcess; service = ServiceProcess('bridge');"
        "print(service.port, service.process.pid, flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], cwd=ROOT, **pipes) as parent:
        service = psutil.Process(int(parent.stdout.readline().split()[1]))
        parent.kill()

    def has_exited():
        try:
            return service.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(has_exited, timeout_seconds=30)

"""The dashboard's child processes: its workers, and the services that the command starts."""

import asyncio
import math
import os
import re
import subprocess
import sys
import time
import zipfile
from contextlib import ExitStack, suppress

import psutil
import pytest

from pipeline.dashboard.job_queue import JobQueue, JobState
from pipeline.dashboard.operations import Operation
from pipeline.dashboard.worker import Priority, Worker
from roadcraft.errors import UserError
from tests.pipeline.dashboard.support import TIMEOUT_SECONDS, DashboardClient, StubBridge
from tests.support import ROOT, WINDOWS, interrupt_process, run_module, start_module, wait_until

pytestmark = pytest.mark.slow


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def read_command_line(process):
    with suppress(psutil.NoSuchProcess):
        return process.cmdline()
    return []


def test_worker_has_low_priority_and_survives_errors():
    async def check_worker():
        worker = Worker(Priority.IDLE)
        try:
            process_id = await worker.call(os.getpid)
            expected_priority = psutil.BELOW_NORMAL_PRIORITY_CLASS if WINDOWS else min(19, os.nice(0) + 10)
            assert psutil.Process(process_id).nice() == expected_priority
            if sys.platform == "linux":
                assert os.sched_getscheduler(process_id) == os.SCHED_IDLE
            events = []
            with pytest.raises(UserError, match="a bug in Roadcraft: ValueError"):
                await worker.call(math.sqrt, -1, on_event=events.append)
            assert events[0].startswith("Traceback")
            assert await worker.call(os.getpid) == process_id
            with pytest.raises(UserError, match="ended with exit code 3"):
                await worker.call(os._exit, 3)
        finally:
            await worker.stop()

    asyncio.run(check_worker())


def test_cancelling_a_job_ends_its_process_and_the_next_job_runs(monkeypatch):
    monkeypatch.setattr(JobQueue, "warm_up_worker", lambda self: None)

    async def check_queue():
        worker = Worker(Priority.NORMAL)
        job_queue = JobQueue(worker)
        try:
            process = psutil.Process(await worker.call(os.getpid))
            endless_job = job_queue.submit_job(Operation("sleep", "time", time.sleep), "", 10**6)
            measure = Operation("count", "builtins", len)
            queued_job = job_queue.submit_job(measure, "", ["a", "b"], lambda count: {"count": count})
            assert job_queue.submit_job(measure, "", ["a", "b"]) is queued_job
            await asyncio.sleep(0)
            await job_queue.cancel(endless_job.id)
            assert endless_job.state is JobState.CANCELLED
            assert not is_alive(process)
            await asyncio.to_thread(wait_until, lambda: not queued_job.is_active)
            assert queued_job.result == {"count": 2}
        finally:
            await job_queue.close()

    asyncio.run(check_queue())


@pytest.mark.skipif(WINDOWS, reason="a virtual environment's python.exe only launches the real process")
@pytest.mark.parametrize("is_killed", [False, True])
def test_command_restarts_its_bridge_and_leaves_no_process(tmp_path, is_killed):
    (tmp_path / "multiprocessing.py").write_text("raise SystemExit('the user module was imported')")
    with ExitStack() as stack:
        server = stack.enter_context(StubBridge())
        flags = ("--nobrowser", "--port=0", "--bridge_port=0", f"--server_port={server.server_port}")
        process = stack.enter_context(start_module("pipeline.dashboard", *flags, cwd=tmp_path))
        stack.callback(process.kill)
        dashboard = DashboardClient(re.fullmatch(r"Listening on (\S+)\n", process.stdout.readline())[1], None)
        bridge_port = dashboard.wait_for_service("bridge")
        assert dashboard.call("status")["services"]["server"]["state"] == "attached"
        parent = psutil.Process(process.pid)
        [address] = [link.laddr for link in parent.net_connections() if link.status == psutil.CONN_LISTEN]
        assert address.ip == "127.0.0.1"

        def find_bridges():
            return [child for child in parent.children() if "bridge" in read_command_line(child)]

        if not is_killed:
            [first_bridge] = find_bridges()
            first_bridge.kill()
            wait_until(lambda: set(find_bridges()) - {first_bridge})
            assert dashboard.wait_for_service("bridge") == bridge_port
        children = parent.children(recursive=True)
        if is_killed:
            process.kill()
        else:
            interrupt_process(process)
            assert process.communicate(timeout=TIMEOUT_SECONDS)[1] == ""
            assert process.returncode == 0
        wait_until(lambda: not any(map(is_alive, children)), TIMEOUT_SECONDS)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--data=mistyped", "'mistyped' does not exist"),
        ("--run_dir=file", "must be a directory"),
        ("--port=4567", "differ"),
        ("--scene=warehouse", "need --simulator=donkey"),
    ],
)
def test_invalid_flag_is_reported_and_creates_nothing(tmp_path, flag, message):
    (tmp_path / "file").touch()
    result = run_module("pipeline.dashboard", "--nobrowser", flag, cwd=tmp_path)
    assert result.returncode == 1
    assert message in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_wheel_has_every_file_of_the_page(tmp_path):
    command = [sys.executable, "-m", "hatchling", "build", "--target=wheel", f"--directory={tmp_path}"]
    subprocess.run(command, cwd=ROOT, check=True, capture_output=True)
    [wheel] = tmp_path.glob("*.whl")
    expected_names = {path.relative_to(ROOT).as_posix() for path in ROOT.glob("pipeline/dashboard/static/*")}
    assert "pipeline/dashboard/static/index.html" in expected_names
    with zipfile.ZipFile(wheel) as archive:
        assert expected_names <= set(archive.namelist())

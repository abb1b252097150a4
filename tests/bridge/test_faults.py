"""Fault injection into a real bridge process: the model server, the disk and stdout fail."""

import math
import signal
import socket
import sys
from contextlib import closing, contextmanager

import psutil
import pytest

from pipeline.tasks.steering.data.reader import read_recordings
from pipeline.tasks.steering.sim.client import SimulatorSocket
from roadcraft.concurrency import ServiceProcess
from serving import repository
from serving.card import read_card
from tests.support import (
    EXPORTS,
    WINDOWS,
    interrupt_process,
    render_frame,
    start_module,
    wait_until,
    write_constant_model,
)

pytestmark = pytest.mark.slow

FRAME = render_frame()


def exchange_frame(simulator, speed=20.0):
    simulator.send_frame(FRAME, speed)
    return simulator.receive()


def assert_brakes_without_reversing(simulator):
    assert [exchange_frame(simulator, speed).throttle for speed in (20, 8, 4, 0)] == [-1, -1, 0, 0]


def assert_drives(simulator, steering):
    wait_until(lambda: exchange_frame(simulator, 10) == (steering, 0.3))


@pytest.fixture
def publish_constant_model(tmp_path):
    (tmp_path / "exports").mkdir()
    card = read_card(EXPORTS / "steering/1")

    def publish_model(steering, model_name="steering"):
        export = write_constant_model(tmp_path / str(steering), steering)
        repository.publish_version(export, tmp_path / "exports" / model_name, card)

    return publish_model


def test_bridge_brakes_while_server_is_absent_suspended_nan_or_killed(tmp_path, publish_constant_model):
    with socket.create_server(("127.0.0.1", 0)) as probe_socket:
        port = probe_socket.getsockname()[1]
    server_flags = ("serving.local", f"--export_dir={tmp_path / 'exports'}", f"--port={port}")
    publish_constant_model(0.25)
    with (
        ServiceProcess("bridge", f"--server=127.0.0.1:{port}", "--throttle=0.3") as bridge,
        closing(SimulatorSocket("127.0.0.1", bridge.port)) as simulator,
    ):
        assert_brakes_without_reversing(simulator)
        bridge.wait_for_output("no model server")
        assert sum("no model server" in line for line in bridge.output) == 1
        with ServiceProcess(*server_flags) as server:
            assert_drives(simulator, 0.25)

            psutil.Process(server.process.pid).suspend()
            wait_until(lambda: exchange_frame(simulator).throttle == -1)  # Its threads do not stop immediately.
            assert_brakes_without_reversing(simulator)
            assert exchange_frame(simulator).steering == 0.25
            psutil.Process(server.process.pid).resume()
            assert_drives(simulator, 0.25)

            publish_constant_model(math.nan)
            server.wait_for_output("version 2")
            assert_brakes_without_reversing(simulator)
            wait_until(lambda: exchange_frame(simulator) and any("NaN" in line for line in bridge.output))
            publish_constant_model(-0.5)
            assert_drives(simulator, -0.5)

            server.process.kill()
            server.process.wait()
            assert_brakes_without_reversing(simulator)
        with ServiceProcess(*server_flags):
            assert_drives(simulator, -0.5)
        assert sum("NaN" in line for line in bridge.output) == 1


def test_named_model_steers_every_frame_during_version_change(tmp_path, publish_constant_model):
    publish_constant_model(-1.0)
    publish_constant_model(0.25, "jungle")
    bridge_flags = ("--model_name=jungle", "--throttle=0.3", "--deadline=20")
    with (
        ServiceProcess("serving.local", f"--export_dir={tmp_path / 'exports'}") as server,
        ServiceProcess("bridge", f"--server={server.address}", *bridge_flags) as bridge,
        closing(SimulatorSocket("127.0.0.1", bridge.port)) as simulator,
    ):
        replies = [exchange_frame(simulator)]
        publish_constant_model(0.5, "jungle")
        wait_until(lambda: replies.append(exchange_frame(simulator)) or replies[-1].steering == 0.5)
    assert set(replies) == {(0.25, 0.3), (0.5, 0.3)}


@contextmanager
def start_bridge_process(*flags):
    """Yields the process and its port. Unlike a `ServiceProcess`, it accepts Ctrl-Break, and its output is not read."""
    with start_module("bridge", "--port=0", "--deadline=20", *flags) as process:
        try:
            yield process, int(process.stdout.readline().rsplit(":")[-1])
        finally:
            process.kill()


@pytest.mark.parametrize("signal_name", ["CTRL_BREAK_EVENT"] if WINDOWS else ["SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT"])
def test_stop_signal_brakes_and_then_releases_brake(server, signal_name):
    if signal_name == "SIGHUP" and signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        pytest.skip("under nohup, the bridge ignores it too")
    with (
        start_bridge_process(f"--server={server}", "--speed=30") as (bridge, port),
        closing(SimulatorSocket("127.0.0.1", port)) as simulator,
    ):
        assert exchange_frame(simulator, 15).throttle > 0
        bridge.send_signal(getattr(signal, signal_name))
        assert simulator.receive().throttle == -1
        # One case waits for the braking timeout. In the others the car reports that it has stopped, which is faster.
        if signal_name not in ("SIGINT", "CTRL_BREAK_EVENT"):
            assert exchange_frame(simulator, 0).throttle == 0
        assert simulator.receive().throttle == 0
        assert bridge.wait(30) == 0


@pytest.mark.parametrize("is_closed", [True, False])
def test_closed_or_unread_stdout_does_not_stop_drive(server, tmp_path, is_closed):
    with start_bridge_process(f"--server={server}", f"--record_dir={tmp_path}") as (bridge, port):
        if is_closed:
            bridge.stdout.close()
        elif sys.platform == "linux":
            import fcntl

            fcntl.fcntl(bridge.stdout, fcntl.F_SETPIPE_SZ, 4096)  # as small as it is on Windows
        # Each drive prints where it is recorded.
        for _ in range(80):
            with closing(SimulatorSocket("127.0.0.1", port)) as simulator:
                assert exchange_frame(simulator, 10).throttle > 0
        interrupt_process(bridge)
        assert bridge.wait(30) == 0
        assert bridge.stderr.read() == ""


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_full_disk_stops_recording_but_not_car(server, tmp_path):
    with (
        ServiceProcess(
            "bridge", f"--server={server}", "--throttle=0.3", "--deadline=20", f"--record_dir={tmp_path}"
        ) as bridge,
        closing(SimulatorSocket("127.0.0.1", bridge.port)) as simulator,
    ):
        # Writes fail part way, as on a full disk, once the log outgrows a frame.
        psutil.Process(bridge.process.pid).rlimit(psutil.RLIMIT_FSIZE, (len(FRAME) + 1,) * 2)
        frame_count = len(FRAME) // 40
        assert {exchange_frame(simulator).throttle for _ in range(frame_count)} == {0.3}
    assert sum("Recording stopped" in line for line in bridge.output) == 1
    recording = read_recordings([str(tmp_path)])
    assert 0 < len(recording) < frame_count
    assert recording.invalid_images.causes == {}
    assert recording.diagnostics == []

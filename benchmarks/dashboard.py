"""Benchmarks of the dashboard: the time to retrain, the page's cost to the bridge, and long recordings."""

import itertools
import json
import os
import shutil
import subprocess
import sys
import time
import urllib.request
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import websocket

from benchmarks.browser import launch_chromium
from benchmarks.measure import SHIPPED_STEERING_EXPORT, BenchmarkConfig, format_percentiles
from benchmarks.requests import load_sample_frames
from pipeline.tasks.steering.calibration.rig import SIMULATOR_RIG
from pipeline.tasks.steering.data.reader import read_recordings
from pipeline.tasks.steering.data.recording import Recording
from pipeline.tasks.steering.sim.client import SimulatorSocket
from pipeline.tasks.steering.sim.track import record_laps
from roadcraft.concurrency import ServiceProcess
from roadcraft.control_client import ControlClient
from roadcraft.errors import UserError
from roadcraft.filesystem import create_temp_directory
from roadcraft.recording_writer import LOG_FILENAME
from serving import repository

ResultT = TypeVar("ResultT")

_TIMEOUT_SECONDS = 600
_POLL_SECONDS = 0.1
_RETRAINING_ROUND_COUNT = 2
_CORRECTION_SECONDS = 3
_FRAME_SECONDS = 1 / 30
_LATENCY_ROUND_COUNT = 6
_FRAMES_PER_ROUND = 120
_WARMUP_FRAME_COUNT = 20
_REPORTED_SPEED_MPH = 10
_ROW_COUNTS = (10_000, 100_000)
_SEEK_COUNT = 200
# Moves the slider to each of `rows`, and returns the milliseconds until its frame was drawn.
_SEEK_SCRIPT = """async (rows) => {
    const camera = document.getElementById("recording-camera");
    const slider = document.getElementById("seek");
    const durations = [];
    for (const row of rows) {
        const startTime = performance.now();
        await new Promise((resolve) => {
            const observer = new MutationObserver(() => resolve(observer.disconnect()));
            observer.observe(camera, { attributeFilter: ["data-row"] });
            slider.value = row;
            slider.dispatchEvent(new Event("input"));
        });
        durations.push(performance.now() - startTime);
    }
    return durations;
}"""


def _wait_until(predicate: Callable[[], ResultT | None]) -> ResultT:
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while not (result := predicate()):
        if time.monotonic() > deadline:
            raise UserError(f"{predicate.__qualname__} was still false after {_TIMEOUT_SECONDS} s")
        time.sleep(_POLL_SECONDS)
    return result


class _RunningDashboard:
    """The HTTP interface of a dashboard whose directories are under `directory`."""

    def __init__(self, service: ServiceProcess, directory: Path) -> None:
        self.address = service.address
        self.directory = directory
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def send_request(self, path: str, body: object = None) -> Any:
        """Returns the JSON response to a GET request, or to a POST request if there is a `body`."""
        content = None if body is None else json.dumps(body).encode()
        with self._opener.open(f"http://{self.address}/api/{path}", content) as response:
            return json.load(response)

    def get_bridge_port(self) -> int | None:
        """Returns None until the bridge listens and the worker is idle."""
        status = self.send_request("status")
        bridge = status["services"]["bridge"]
        return bridge["port"] if bridge["state"] == "running" and status["is_worker_warm"] else None

    def get_latest_job(self) -> dict[str, Any]:
        """Returns the newest job, or raises UserError if it has failed."""
        job = self.send_request("status")["jobs"][0]
        if job["error"]:
            raise UserError(f"{job['command']} failed: {job['error']}")
        return job

    def is_job_done(self) -> bool:
        return self.get_latest_job()["state"] == "done"


@contextmanager
def _start_dashboard(steering_export: Path = SHIPPED_STEERING_EXPORT) -> Iterator[_RunningDashboard]:
    directory = create_temp_directory()
    shutil.copytree(steering_export, directory / "exports/steering/1")
    (directory / "data").mkdir()
    flags = [f"--{name}_dir={directory / path}" for name, path in (("run", "runs"), ("export", "exports"))]
    flags += [f"--record_dir={directory / 'recordings'}", f"--data={directory / 'data'}"]
    with ServiceProcess("pipeline.dashboard", "--nobrowser", "--bridge_port=0", "--server_port=0", *flags) as service:
        yield _RunningDashboard(service, directory)


def _record_earlier_laps(dashboard: _RunningDashboard) -> None:
    """Writes about a minute of the expert's driving where retraining finds it."""
    record_laps(dashboard.directory / "recordings/corrections/laps", SIMULATOR_RIG, circuit_count=2, lap_count=1)


def _make_correction(dashboard: _RunningDashboard, bridge: ControlClient) -> float:
    """Takes over as the page does and steers like the model, and returns the time at which it hands back."""
    socket = websocket.create_connection(f"ws://{dashboard.address}/api/drive", http_no_proxy=["*"])
    with closing(socket):
        socket.send(json.dumps({"type": "take_over"}))
        end_time = time.perf_counter() + _CORRECTION_SECONDS
        while time.perf_counter() < end_time:
            car = bridge.get_state().car
            socket.send(json.dumps({"type": "input", "steering": (car and car.model_steering) or 0}))
            time.sleep(_FRAME_SECONDS)
        hand_back_time = time.perf_counter()
        socket.send(json.dumps({"type": "hand_back"}))
        socket.recv()
    return hand_back_time


def benchmark_retraining(config: BenchmarkConfig) -> Iterator[str]:
    """Times a correction's end to the new model driving, in the dashboard and with an earlier release's command.

    Both continue from that release's shipped model on the same data, while the same car drives. A model that is held
    back is then published, by the page's request or by `serving.versions`.
    """
    if not config.release_directory:
        yield "skipped: it needs --release=DIR, a checkout of release 0.2.0"
        return
    release_directory = Path(config.release_directory).resolve()
    with _start_dashboard(release_directory / "exports/steering/1") as dashboard:
        _record_earlier_laps(dashboard)
        bridge = ControlClient(_wait_until(dashboard.get_bridge_port))
        dashboard.send_request("track/start", {})
        export_directory = dashboard.directory / "exports"
        model_directory = export_directory / "steering"

        def get_driving_version() -> int | None:
            car = bridge.get_state().car
            return car.model_version if car else None

        def retrain_in_dashboard() -> float:
            dashboard.send_request("jobs/retrain", {})

            def is_new_model_driving() -> bool:
                result = dashboard.get_latest_job()["result"]
                if result and not result["published_as"]:
                    dashboard.send_request(f"models/{result['model_id']}/publish", {})
                return get_driving_version() == 2

            _wait_until(is_new_model_driving)
            end_time = time.perf_counter()
            _wait_until(dashboard.is_job_done)
            return end_time

        def start_release_command(module: str, *flags: str) -> subprocess.Popen[bytes]:
            command = [sys.executable, "-m", module, f"--export_dir={export_directory}", *flags]
            return subprocess.Popen(command, cwd=release_directory, stdout=subprocess.DEVNULL)

        def retrain_with_command() -> float:
            run_directory = create_temp_directory()
            data_flag = f"--data={dashboard.directory / 'recordings/corrections'}"
            flags = (f"--init_from={model_directory}", data_flag, f"--run_dir={run_directory}")
            with start_release_command("pipeline.train", *flags) as process:

                def is_new_model_driving() -> bool:
                    if process.poll():
                        raise UserError(f"{process.args!r} failed with exit code {process.returncode}")
                    if process.poll() == 0 and not (model_directory / "2").exists():
                        [run] = run_directory.iterdir()
                        start_release_command("serving.versions", f"--publish={run}").wait()
                    return get_driving_version() == 2

                _wait_until(is_new_model_driving)
                return time.perf_counter()

        durations = defaultdict(list)
        for _, retrain in itertools.product(
            range(_RETRAINING_ROUND_COUNT), (retrain_in_dashboard, retrain_with_command)
        ):
            _wait_until(lambda: get_driving_version() == 1)
            start_time = _make_correction(dashboard, bridge)
            durations[retrain].append(retrain() - start_time)
            shutil.rmtree(repository.list_versions(model_directory)[2])
    for name, retrain in (("the release's command", retrain_with_command), ("dashboard", retrain_in_dashboard)):
        yield f"{name}: {', '.join(f'{seconds:.1f}' for seconds in durations[retrain])} s"
    speedup = np.median(durations[retrain_with_command]) / np.median(durations[retrain_in_dashboard])
    yield f"medians: {speedup:.2f} times"


def _measure_paced_round_trips(simulator: SimulatorSocket, frames: Sequence[bytes]) -> list[float]:
    """Sends 30 frames a second, and returns the seconds until each was answered."""
    latencies = []
    for frame in itertools.islice(itertools.cycle(frames), _WARMUP_FRAME_COUNT + _FRAMES_PER_ROUND):
        start_time = time.perf_counter()
        simulator.send_frame(frame, _REPORTED_SPEED_MPH)
        simulator.receive()
        latencies.append(time.perf_counter() - start_time)
        time.sleep(max(0, _FRAME_SECONDS - latencies[-1]))
    return latencies[_WARMUP_FRAME_COUNT:]


def benchmark_page_latency(config: BenchmarkConfig) -> Iterator[str]:
    """Compares the telemetry-to-steering latency without a page, with one open in Chromium, and during training.

    Chromium draws in software here, on the cores that also run the model.
    """
    frames = load_sample_frames(config.recording)
    latencies = defaultdict(list)
    with _start_dashboard() as dashboard, launch_chromium() as browser:
        _record_earlier_laps(dashboard)
        page = browser.new_page()
        with closing(SimulatorSocket("127.0.0.1", _wait_until(dashboard.get_bridge_port))) as simulator:
            _measure_paced_round_trips(simulator, frames)
            # The rounds are interleaved, because a shared machine's speed drifts.
            for _ in range(_LATENCY_ROUND_COUNT):
                latencies["no page"] += _measure_paced_round_trips(simulator, frames)
                page.goto(f"http://{dashboard.address}/")
                latencies["page open"] += _measure_paced_round_trips(simulator, frames)
                page.get_by_text("steering/1").wait_for()
                page.goto("about:blank")
            dashboard.send_request("jobs/retrain", {})
            while not dashboard.is_job_done():
                latencies["training, no page"] += _measure_paced_round_trips(simulator, frames)
    for name, values in latencies.items():
        yield f"{name}: {format_percentiles(values)}, {np.median(values) / np.median(latencies['no page']) - 1:+.0%}"


def _write_long_recording(recording: Recording, row_count: int, directory: Path) -> None:
    """Repeats the center frames and values of `recording`. Each frame is stored once, with a hard link for each row."""
    (directory / "IMG").mkdir(parents=True)
    paths: list[Path] = []
    lines = []
    for index in range(row_count):
        row = index % len(recording)
        timestamp = datetime(2021, 1, 1) + timedelta(seconds=index / 10)
        paths.append(directory / "IMG" / f"center_{timestamp.strftime('%Y_%m_%d_%H_%M_%S_%f')[:-3]}.jpg")
        if index == row:
            shutil.copyfile(recording.images[row, 0], paths[index])
        else:
            os.link(paths[row], paths[index])
        throttle = max(0, recording.throttle[row])
        lines.append(f"IMG/{paths[index].name},,,{recording.steering[row]},{throttle},0,{recording.speed[row]}\n")
    (directory / LOG_FILENAME).write_text("".join(lines))


def benchmark_long_recordings(config: BenchmarkConfig) -> Iterator[str]:
    """Times opening a recording until its first frame is drawn in Chromium, finding its incidents, and seeking."""
    recording = read_recordings([config.recording]).select_usable()
    rng = np.random.default_rng(0)
    with _start_dashboard() as dashboard, launch_chromium() as browser:
        # The shortest one starts the reader's process, and is not reported.
        row_counts = (100, *_ROW_COUNTS)
        for row_count in row_counts:
            _write_long_recording(recording, row_count, dashboard.directory / "recordings" / str(row_count))
        _wait_until(dashboard.get_bridge_port)
        data_ids = {Path(entry["path"]).name: entry["id"] for entry in dashboard.send_request("data")}
        for row_count in row_counts:
            with browser.new_page() as page:
                page.set_default_timeout(1000 * _TIMEOUT_SECONDS)
                start_time = time.perf_counter()
                page.goto(f"http://{dashboard.address}/#recordings/{data_ids[str(row_count)]}")
                page.locator("#recording-camera[data-row]").wait_for()
                open_seconds = time.perf_counter() - start_time
                page.get_by_text(f"{row_count:,} rows ·").wait_for()
                page.get_by_text("Looking for the driver's incidents").wait_for(state="hidden")
                analysis_seconds = time.perf_counter() - start_time - open_seconds
                seek_milliseconds = page.evaluate(_SEEK_SCRIPT, rng.integers(row_count, size=_SEEK_COUNT).tolist())
            if row_count in _ROW_COUNTS:
                yield (
                    f"{row_count:,} rows: open in {open_seconds:.1f} s, incidents {analysis_seconds:.1f} s later; "
                    f"seeking {format_percentiles(np.divide(seek_milliseconds, 1000).tolist())}"
                )

"""Benchmarks of how the local server divides the cores, in turns with release 0.2.0 if --release is given."""

import io
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.measure import REPOSITORY_ROOT, BenchmarkConfig, format_percentiles, start_bridge
from benchmarks.requests import load_sample_frames
from pipeline.tasks.steering.sim.client import SimulatorSocket
from roadcraft.concurrency import ServiceProcess
from roadcraft.errors import UserError
from serving.client import Client

_SCENE_COUNT = 24
# The number of requests in flight, and of scenes in each.
_REQUEST_PATTERNS = ((1, 1), (4, 1), (1, 8))
_THROUGHPUT_ROUND_COUNT = 3
_LARGE_SCENE_SIZE = (4000, 3000)
_SCENE_CLIENT_COUNT = 3
_LATENCY_ROUND_COUNT = 2
_FRAMES_PER_ROUND = 300
_FRAME_INTERVAL_SECONDS = 1 / 60
_WARMUP_FRAME_COUNT = 20
_REPORTED_SPEED_MPH = 20


def _load_scenes(config: BenchmarkConfig) -> list[bytes]:
    """Returns the first scenes of GTSDB's test split as JPEGs. The official download has PPM files."""
    paths = sorted(Path(config.gtsdb).rglob("006??.*"))[:_SCENE_COUNT]
    if len(paths) < _SCENE_COUNT:
        raise UserError(f"--gtsdb={config.gtsdb} must hold GTSDB's scenes from 00600 on; found {len(paths)}")
    return [_encode_jpeg(Image.open(path)) for path in paths]


def _encode_jpeg(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=92)
    return buffer.getvalue()


@contextmanager
def _start_servers(config: BenchmarkConfig) -> Iterator[dict[str, ServiceProcess]]:
    """Yields the server of each checkout by its description. Each serves the models that it ships."""
    checkouts = {"this checkout": REPOSITORY_ROOT}
    if config.release_directory:
        checkouts["release 0.2.0"] = Path(config.release_directory)
    with ExitStack() as stack:
        servers = {
            name: stack.enter_context(ServiceProcess("serving.local", checkout=checkout))
            for name, checkout in checkouts.items()
        }
        for server in servers.values():
            server.wait_for_output("Listening on")
        yield servers


def _measure_scene_rate(address: str, scenes: Sequence[bytes], in_flight_count: int, batch_size: int) -> float:
    batches = [scenes[start : start + batch_size] for start in range(0, len(scenes), batch_size)]
    with Client(address) as client, ThreadPoolExecutor(in_flight_count) as pool:
        start_time = time.perf_counter()
        list(pool.map(lambda batch: client.predict("scenes", batch), batches))
        return len(scenes) / (time.perf_counter() - start_time)


def benchmark_scene_requests(config: BenchmarkConfig) -> Iterator[str]:
    """Measures scenes per second for a lone request, for concurrent requests and for batches."""
    scenes = _load_scenes(config)
    with _start_servers(config) as servers:
        for in_flight_count, batch_size in _REQUEST_PATTERNS:
            rates: dict[str, list[float]] = {name: [] for name in servers}
            for _ in range(_THROUGHPUT_ROUND_COUNT):
                for name, server in servers.items():
                    rates[name].append(_measure_scene_rate(server.address, scenes, in_flight_count, batch_size))
            medians = [f"{name} {np.median(values):.1f} scenes/s" for name, values in rates.items()]
            yield f"{in_flight_count} in flight, {batch_size} per request: {'; '.join(medians)}"


def _make_large_scene(scenes: Sequence[bytes]) -> bytes:
    """Tiles `scenes` into one JPEG of 12 megapixels, which has the detail that an enlarged scene would lack."""
    mosaic = Image.new("RGB", _LARGE_SCENE_SIZE)
    tiles = [Image.open(io.BytesIO(scene)) for scene in scenes]
    width, height = tiles[0].size
    corners = [(left, top) for top in range(0, mosaic.height, height) for left in range(0, mosaic.width, width)]
    for tile, corner in zip(tiles, corners, strict=False):
        mosaic.paste(tile, corner)
    return _encode_jpeg(mosaic)


class _Car:
    """Sends frames to a bridge at the simulator's rate, and records the replies."""

    def __init__(self, frames: Sequence[bytes]) -> None:
        self._frames = frames
        self.latencies: list[float] = []
        self.brake_count = 0

    def send_frames(self, simulator: SimulatorSocket, frame_count: int) -> None:
        for index in range(frame_count):
            start_time = time.perf_counter()
            simulator.send_frame(self._frames[index % len(self._frames)], _REPORTED_SPEED_MPH)
            reply = simulator.receive()
            self.latencies.append(time.perf_counter() - start_time)
            assert reply is not None, f"expected a steering command for frame {index}"
            self.brake_count += reply.throttle <= 0
            time.sleep(max(0, _FRAME_INTERVAL_SECONDS - self.latencies[-1]))


@contextmanager
def _send_scenes_continuously(address: str, scene: bytes, latencies: list[float]) -> Iterator[None]:
    """Keeps one request of each client in flight during the block, and appends their durations to `latencies`."""
    stop_event = threading.Event()

    def run_client(_index: int) -> None:
        with Client(address) as client:
            while not stop_event.is_set():
                start_time = time.perf_counter()
                client.predict("scenes", [scene], timeout=120)
                latencies.append(time.perf_counter() - start_time)

    with ThreadPoolExecutor(_SCENE_CLIENT_COUNT) as pool:
        results = pool.map(run_client, range(_SCENE_CLIENT_COUNT))
        try:
            yield
        finally:
            stop_event.set()
        list(results)


def benchmark_steering_under_load(config: BenchmarkConfig) -> Iterator[str]:
    """Compares telemetry-to-steering latency on an idle server and while three clients send 12-megapixel scenes."""
    frames = load_sample_frames(config.recording)
    scene = _make_large_scene(_load_scenes(config))
    with _start_servers(config) as servers:
        idle_cars = {name: _Car(frames) for name in servers}
        loaded_cars = {name: _Car(frames) for name in servers}
        scene_latencies: dict[str, list[float]] = {name: [] for name in servers}
        for _ in range(_LATENCY_ROUND_COUNT):
            for name, server in servers.items():
                with (
                    start_bridge(server, "--throttle=0.3") as bridge,
                    closing(SimulatorSocket("127.0.0.1", bridge.port)) as simulator,
                ):
                    _Car(frames).send_frames(simulator, _WARMUP_FRAME_COUNT)
                    idle_cars[name].send_frames(simulator, _FRAMES_PER_ROUND)
                    with _send_scenes_continuously(server.address, scene, scene_latencies[name]):
                        loaded_cars[name].send_frames(simulator, _FRAMES_PER_ROUND)
    for name, loaded_car in loaded_cars.items():
        idle_latencies = idle_cars[name].latencies
        ratio = np.percentile(loaded_car.latencies, 99) / np.percentile(idle_latencies, 99)
        yield f"{name}, idle: {format_percentiles(idle_latencies)}"
        yield (
            f"{name}, under load: {format_percentiles(loaded_car.latencies)}, {ratio:.1f} times the idle p99; "
            f"{loaded_car.brake_count} frames braked; {np.median(scene_latencies[name]):.1f} s per scene request"
        )

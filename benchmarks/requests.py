"""Benchmarks of the latency and throughput of served models, and of the bridge's startup."""

import time
from collections.abc import Iterator, Sequence
from contextlib import closing

import numpy as np
import psutil

from benchmarks.measure import BenchmarkConfig, format_percentiles, start_bridge, start_server
from pipeline.tasks.signs.data.dataset import read_signs
from pipeline.tasks.steering.data.reader import read_recordings
from pipeline.tasks.steering.data.recording import CENTER
from pipeline.tasks.steering.sim.client import SimulatorSocket
from roadcraft.concurrency import ServiceProcess
from roadcraft.images import read_image_bytes
from serving.client import Client

_FRAME_STRIDE = 20
_WARMUP_FRAME_COUNT = 20
_REPORTED_SPEED_MPH = 10
_THROUGHPUT_ROUND_COUNT = 7
_THROUGHPUT_ROUND_SECONDS = 1
_STARTUP_COUNT = 5


def load_sample_frames(recording_path: str) -> list[bytes]:
    """Returns every 20th center frame of the recording at `recording_path`, encoded."""
    return [read_image_bytes(path) for path in read_recordings([recording_path]).images[::_FRAME_STRIDE, CENTER]]


def measure_memory_mb(service: ServiceProcess) -> int:
    """Returns the resident memory of `service` in megabytes."""
    return round(psutil.Process(service.process.pid).memory_info().rss / 1e6)


def _measure_round_trips(port: int, frames: Sequence[bytes], frame_count: int) -> list[float]:
    """Returns the seconds from sending each frame to receiving its reply, including this client's overhead."""
    latencies = []
    with closing(SimulatorSocket("127.0.0.1", port)) as simulator:
        for index in range(_WARMUP_FRAME_COUNT + frame_count):
            start_time = time.perf_counter()
            simulator.send_frame(frames[index % len(frames)], _REPORTED_SPEED_MPH)
            reply = simulator.receive()
            if index >= _WARMUP_FRAME_COUNT:
                latencies.append(time.perf_counter() - start_time)
                assert reply is not None, f"expected a steering command for frame {index}"
                assert reply.throttle > 0, f"expected a positive throttle for frame {index}; got {reply}"
    return latencies


def benchmark_steering_latency(config: BenchmarkConfig) -> Iterator[str]:
    """Compares the telemetry-to-steering latency of the bridge with that of Udacity's stock script."""
    frames = load_sample_frames(config.recording)
    with ServiceProcess("benchmarks.peers.stock_drive") as stock_script:
        baseline_latencies = _measure_round_trips(stock_script.port, frames, 100)
    yield f"stock script: {format_percentiles(baseline_latencies)}"
    with start_server() as server, start_bridge(server) as bridge:
        latencies = _measure_round_trips(bridge.port, frames, 2000)
    speedup = np.median(baseline_latencies) / np.median(latencies)
    yield f"bridge and local server: {format_percentiles(latencies)}, {speedup:.0f} times"


def _measure_throughput(client: Client, images: Sequence[bytes], batch_size: int) -> float:
    """Returns the images per second that `client` classifies, after one warm-up request."""
    client.predict("signs", images[:batch_size])
    image_count = 0
    start_time = time.perf_counter()
    while time.perf_counter() - start_time < _THROUGHPUT_ROUND_SECONDS:
        first_index = image_count % (len(images) - batch_size)
        response = client.predict("signs", images[first_index : first_index + batch_size])
        image_count += len(response.outputs["class_id"])
    return image_count / (time.perf_counter() - start_time)


def benchmark_sign_throughput(config: BenchmarkConfig) -> Iterator[str]:
    """Compares the local server's classification throughput with recipe C's network behind `model.predict`."""
    images = list(read_signs([config.gtsrb], ["test"]).images)
    with (
        start_server() as server,
        ServiceProcess("benchmarks.peers.keras_server") as baseline_server,
        Client(server.address) as client,
        Client(baseline_server.address) as baseline_client,
    ):
        for batch_size in (1, 128):
            rates = []
            baseline_rates = []
            # The rounds are interleaved, because a shared machine's speed drifts.
            for _ in range(_THROUGHPUT_ROUND_COUNT):
                rates.append(_measure_throughput(client, images, batch_size))
                baseline_rates.append(_measure_throughput(baseline_client, images, batch_size))
            rate = np.median(rates)
            baseline_rate = np.median(baseline_rates)
            yield (
                f"{batch_size} per request: {rate:,.0f} images/s; recipe C {baseline_rate:,.0f}; "
                f"{rate / baseline_rate:.1f} times"
            )


def benchmark_bridge_startup(config: BenchmarkConfig) -> Iterator[str]:
    """Measures the time until the bridge listens, and its memory while driving."""
    frames = load_sample_frames(config.recording)
    startup_seconds = []
    with start_server() as server:
        server_flag = f"--server={server.address}"  # This waits for the server, outside the timed section.
        for _ in range(_STARTUP_COUNT):
            start_time = time.perf_counter()
            with ServiceProcess("bridge", server_flag) as bridge:
                port = bridge.port  # This blocks until the bridge listens.
                startup_seconds.append(time.perf_counter() - start_time)
                _measure_round_trips(port, frames, 200)
                memory_mb = measure_memory_mb(bridge)
    yield f"bridge: listening after {np.median(startup_seconds):.2f} s, {memory_mb} MB while driving"

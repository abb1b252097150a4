"""A soak test: a long drive with version swaps and server restarts, then a drive under load from 32 sign clients."""

import shutil
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import grpc

from benchmarks.measure import (
    SHIPPED_EXPORTS,
    SHIPPED_STEERING_EXPORT,
    BenchmarkConfig,
    format_percentiles,
    start_bridge,
    start_server,
)
from benchmarks.requests import load_sample_frames, measure_memory_mb
from pipeline.tasks.signs.data.dataset import read_signs
from pipeline.tasks.steering.sim.client import SimulatorSocket
from roadcraft.filesystem import create_temp_directory
from serving import repository
from serving.card import read_card
from serving.client import Client, ServingError

_SWAP_COUNT = 16
_RESTART_COUNT = 3
# Every phase but the first starts with a version swap or a server restart.
_PHASE_COUNT = _SWAP_COUNT + _RESTART_COUNT + 1
_PHASES_PER_RESTART = _PHASE_COUNT // (_RESTART_COUNT + 1)
_RESTART_TIMEOUT_SECONDS = 60
_RETRY_INTERVAL_SECONDS = 1 / 60
_REPORTED_SPEED_MPH = 20
_SIGN_CLIENT_COUNT = 32
_LOAD_TEST_SECONDS = 15
_CORRUPT_IMAGE_INTERVAL = 10
_TRUNCATED_IMAGE_BYTES = 100


def run_soak_test(config: BenchmarkConfig) -> Iterator[str]:
    """Counts the frames on which the bridge brakes, and samples the memory of the bridge and the server."""
    frames = load_sample_frames(config.recording)
    export_directory = create_temp_directory() / "exports"
    shutil.copytree(SHIPPED_EXPORTS, export_directory)
    with ExitStack() as stack:
        server = stack.enter_context(start_server(export_directory))
        port_flag = f"--port={server.port}"
        bridge = stack.enter_context(start_bridge(server, "--throttle=0.3"))
        simulator = stack.enter_context(closing(SimulatorSocket("127.0.0.1", bridge.port)))

        def request_throttle(frame_index: int) -> float:
            """Sends a frame and returns the reply's throttle. A missing reply ends the test with a timeout."""
            simulator.send_frame(frames[frame_index % len(frames)], _REPORTED_SPEED_MPH)
            reply = simulator.receive()
            assert reply is not None, f"expected a steering command for frame {frame_index}"
            return reply.throttle

        bridge_memory_mb = []
        server_memory_mb = []
        uptime_brake_count = 0
        downtime_brake_count = 0
        for phase in range(_PHASE_COUNT):
            if phase % _PHASES_PER_RESTART != 0:
                card = read_card(SHIPPED_STEERING_EXPORT)
                repository.publish_version(SHIPPED_STEERING_EXPORT, export_directory / "steering", card)
            elif phase > 0:
                server.process.kill()
                server = stack.enter_context(start_server(export_directory, port_flag))
                downtime_brake_count += _wait_until_driving(request_throttle)
            for frame_index in range(config.soak_frames // _PHASE_COUNT):
                if request_throttle(frame_index) <= 0:
                    uptime_brake_count += 1
            bridge_memory_mb.append(measure_memory_mb(bridge))
            server_memory_mb.append(measure_memory_mb(server))
        yield f"{config.soak_frames:,} frames, {_SWAP_COUNT} swaps, {_RESTART_COUNT} restarts: all answered"
        yield f"braked for {uptime_brake_count} frames with the server up, and {downtime_brake_count} during restarts"
        yield f"bridge MB after each phase: {' '.join(map(str, bridge_memory_mb))}"
        yield f"server MB after each phase: {' '.join(map(str, server_memory_mb))}"
        yield from _run_load_test(config.gtsrb, server.address, request_throttle)


def _wait_until_driving(request_throttle: Callable[[int], float]) -> int:
    """Sends frames until the throttle is positive, and returns the number of frames on which the bridge braked."""
    deadline = time.monotonic() + _RESTART_TIMEOUT_SECONDS
    brake_count = 0
    while request_throttle(0) <= 0:
        if time.monotonic() >= deadline:
            raise TimeoutError(f"the bridge was still braking {_RESTART_TIMEOUT_SECONDS} s after a server restart")
        brake_count += 1
        time.sleep(_RETRY_INTERVAL_SECONDS)
    return brake_count


def _run_load_test(gtsrb_directory: str, address: str, request_throttle: Callable[[int], float]) -> Iterator[str]:
    images = read_signs([gtsrb_directory], ["test"]).images
    stop_event = threading.Event()

    def run_sign_client(image_index: int) -> tuple[int, int]:
        """Returns the number of valid images that were classified, and the number of unexpected responses."""
        success_count = 0
        unexpected_count = 0
        with Client(address) as client:
            while not stop_event.is_set():
                image_index += _SIGN_CLIENT_COUNT + 1
                image = images[image_index % len(images)]
                is_corrupt = image_index % _CORRUPT_IMAGE_INTERVAL == 0
                try:
                    client.predict("signs", [image[:_TRUNCATED_IMAGE_BYTES] if is_corrupt else image])
                except ServingError as error:
                    if not is_corrupt or error.code != grpc.StatusCode.INVALID_ARGUMENT:
                        unexpected_count += 1
                else:
                    if is_corrupt:
                        unexpected_count += 1
                    else:
                        success_count += 1
        return success_count, unexpected_count

    latencies: list[float] = []
    brake_count = 0
    with ThreadPoolExecutor(_SIGN_CLIENT_COUNT) as pool:
        client_results = pool.map(run_sign_client, range(_SIGN_CLIENT_COUNT))
        try:
            while sum(latencies) < _LOAD_TEST_SECONDS:
                start_time = time.perf_counter()
                if request_throttle(len(latencies)) <= 0:
                    brake_count += 1
                latencies.append(time.perf_counter() - start_time)
        finally:
            stop_event.set()
    success_counts, unexpected_counts = zip(*client_results, strict=True)
    yield (
        f"{_SIGN_CLIENT_COUNT} sign clients, a tenth of images corrupt: {sum(success_counts):,} valid images "
        f"classified, {sum(unexpected_counts)} unexpected responses"
    )
    yield f"steering under that load: {format_percentiles(latencies)}, {brake_count} frames braked"

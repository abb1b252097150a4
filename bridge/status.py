"""The bridge's status output: messages and a status line on the console, and Prometheus metrics.

The bridge does not use `logging`, whose handlers write synchronously. A terminal may block or close while a car moves.
"""

import contextlib
import queue
import statistics
import sys
import threading
import time
from collections import deque
from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from roadcraft.cli import escape_control_characters

_MAX_QUEUED_WRITES = 1000
_FLUSH_TIMEOUT_SECONDS = 1
_LATENCY_BUCKETS = (0.001, 0.002, 0.004, 0.008, 0.016, 0.033, 0.066, 0.125, 0.25, 0.5)
_MAX_LATENCY_SAMPLES = 10_000
_LOG_INTERVAL_SECONDS = 5
_TERMINAL_INTERVAL_SECONDS = 0.25
_DUPLICATE_WINDOW_SECONDS = 10
_STATUS_LINE_WIDTH = 100


class NonBlockingConsole:
    """Writes to stdout from a background thread, without raising or blocking. Text is dropped if the queue is full.

    A direct write blocks on a full pipe, and on Windows for as long as text in the console window is selected.
    """

    def __init__(self) -> None:
        self.is_terminal = bool(sys.stdout and sys.stdout.isatty())
        self._queue: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._writer_thread = threading.Thread(target=self._drain_queue, daemon=True)
        self._writer_thread.start()

    def write(self, text: str) -> None:
        """Queues `text`, with its control characters escaped."""
        if self._queue.qsize() < _MAX_QUEUED_WRITES:
            self._queue.put(escape_control_characters(text))

    def _drain_queue(self) -> None:
        if not sys.stdout:
            return
        # Unbuffered, so that Python has nothing to flush, and no lock to wait for, when it exits.
        with open(sys.stdout.fileno(), "wb", buffering=0, closefd=False) as output:
            for text in iter(self._queue.get, None):
                with contextlib.suppress(OSError):
                    output.write(text.encode(sys.stdout.encoding, "backslashreplace"))

    def close(self) -> None:
        """Waits up to `_FLUSH_TIMEOUT_SECONDS` for the queued text to be written."""
        self._queue.put(None)
        self._writer_thread.join(_FLUSH_TIMEOUT_SECONDS)


class StatusReporter:
    """Collects the bridge's metrics, and reports messages and a periodic status line.

    Args:
        write: Receives the text to display.
        is_terminal: Whether to redraw the status line in place, instead of appending lines.
    """

    def __init__(self, write: Callable[[str], None], is_terminal: bool = False) -> None:
        self._write = write
        self._is_terminal = is_terminal
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.frame_counter = Counter("bridge_frames", "Frames answered.", ["outcome"], registry=self.registry)
        self.simulator_gauge = Gauge("bridge_simulators", "Simulators that are sending frames.", registry=self.registry)
        self._version_gauge = Gauge("bridge_model_version", "The version that last steered.", registry=self.registry)
        self._latency_histogram = Histogram(
            "bridge_reply_seconds", "From telemetry to command.", buckets=_LATENCY_BUCKETS, registry=self.registry
        )
        # These three describe the frames since the last status line.
        self._latencies: deque[float] = deque(maxlen=_MAX_LATENCY_SAMPLES)
        self._first_frame_time = 0.0
        self._last_frame_summary = ""
        self._status_line_time = 0.0
        self._message_times: dict[str, float] = {}

    def log_message(self, message: str) -> None:
        """Writes `message` unless it occurred recently. The simulator retries at once, so errors repeat rapidly."""
        now = time.perf_counter()
        self._message_times = {
            text: last_time
            for text, last_time in self._message_times.items()
            if now - last_time < _DUPLICATE_WINDOW_SECONDS
        }
        if message not in self._message_times:
            self._write(f"\r{message:<{_STATUS_LINE_WIDTH}}\n" if self._is_terminal else f"{message}\n")
        self._message_times[message] = now

    def record_steered_frame(self, speed: float, steering: float, model_version: int, latency_seconds: float) -> None:
        """Updates the metrics for a frame that the model steered. `speed` is in mph."""
        self.frame_counter.labels("steered").inc()
        self._version_gauge.set(model_version)
        self._latency_histogram.observe(latency_seconds)
        if not self._latencies:
            self._first_frame_time = time.perf_counter()
        self._latencies.append(latency_seconds)
        self._last_frame_summary = f"{speed:5.1f} mph  steering {steering:+.2f}  model version {model_version}"

    def refresh_status_line(self) -> None:
        """Writes the status line, if its interval has elapsed and at least two more frames were steered."""
        now = time.perf_counter()
        interval = _TERMINAL_INTERVAL_SECONDS if self._is_terminal else _LOG_INTERVAL_SECONDS
        if len(self._latencies) < 2 or now - self._status_line_time < interval:
            return
        frame_rate = len(self._latencies) / max(now - self._first_frame_time, 1e-3)
        latency_ms = statistics.median(self._latencies) * 1000
        line = f"{self._last_frame_summary}  {frame_rate:4.0f} frames/s  latency {latency_ms:5.1f} ms"
        self._write(f"\r{line}" if self._is_terminal else f"{line}\n")
        self._latencies.clear()
        self._status_line_time = now

"""TF Serving's request metrics, with its names, labels and buckets, in Prometheus's text format.

prometheus_client cannot write them, because it appends `_total` to the name of a counter.
"""

import bisect
import itertools
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

# The path in serving/config/monitoring.config.
METRICS_PATH = "/metrics"

_NAME_PREFIX = ":tensorflow:serving:"
# In microseconds. A last bucket has no limit.
_BUCKET_LIMITS = [10 * 1.8**index for index in range(33)]
_LABEL_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n"})


class Metrics:
    """The thread-safe metrics of one server."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._request_counts: Counter[str] = Counter()  # by formatted labels
        # By histogram name, and then by formatted labels.
        self._histograms: dict[str, dict[str, _Histogram]] = defaultdict(lambda: defaultdict(_Histogram))

    def count_request(self, model_name: str, status: str) -> None:
        """Counts a request whose outcome was `status`, the name of a gRPC status code."""
        with self._lock:
            self._request_counts[_format_labels(model_name=model_name, status=status)] += 1

    @contextmanager
    def measure_latency(self, histogram_name: str, **labels: str) -> Iterator[None]:
        """Adds the block's duration to a histogram, unless the block raises an exception."""
        start_time = time.perf_counter()
        yield
        microseconds = round((time.perf_counter() - start_time) * 1e6)
        with self._lock:
            self._histograms[histogram_name][_format_labels(**labels)].add_value(microseconds)

    def format_page(self) -> str:
        """Returns every metric."""
        lines = [f"# TYPE {_NAME_PREFIX}request_count counter"]
        with self._lock:
            lines += [f"{_NAME_PREFIX}request_count{{{key}}} {count}" for key, count in self._request_counts.items()]
            for name, histograms in self._histograms.items():
                lines.append(f"# TYPE {_NAME_PREFIX}{name} histogram")
                for labels, histogram in histograms.items():
                    lines += histogram.format_lines(_NAME_PREFIX + name, labels)
        return "\n".join(lines) + "\n"


class _Histogram:
    def __init__(self) -> None:
        self._bucket_counts = [0] * (len(_BUCKET_LIMITS) + 1)
        self._sum = 0

    def add_value(self, value: int) -> None:
        self._bucket_counts[bisect.bisect_right(_BUCKET_LIMITS, value)] += 1
        self._sum += value

    def format_lines(self, name: str, labels: str) -> Iterator[str]:
        limits = [*(f"{limit:g}" for limit in _BUCKET_LIMITS), "+Inf"]
        for limit, count in zip(limits, itertools.accumulate(self._bucket_counts), strict=True):
            yield f'{name}_bucket{{{labels},le="{limit}"}} {count}'
        yield f"{name}_sum{{{labels}}} {self._sum}"
        yield f"{name}_count{{{labels}}} {sum(self._bucket_counts)}"


def _format_labels(**labels: str) -> str:
    return ",".join(f'{name}="{value.translate(_LABEL_ESCAPES)}"' for name, value in labels.items())

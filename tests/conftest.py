"""Session fixtures, and the setup that commands do for themselves."""

import gc
import signal
import sys

import cv2
import pytest
from hypothesis import settings

from pipeline.evaluation.exported_model import ExportedModel
from pipeline.tasks import jobs
from pipeline.tasks.steering.calibration.rig import Rig
from pipeline.tasks.steering.sim.track import record_laps
from roadcraft.cli import GC_THRESHOLD, configure_logging
from roadcraft.concurrency import ServiceProcess
from roadcraft.tensorflow_setup import import_tensorflow
from tests.support import EXPORTS, MARKUP, SHARED, make_recipe, write_signs

gc.set_threshold(GC_THRESHOLD)
# Each core has a worker of its own, from which the spinning threads of these libraries would take time.
cv2.setNumThreads(0)
import_tensorflow(has_small_ops=True)
configure_logging()
# A background process ignores SIGINT, and the tests' child processes would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--server", help="HOST:PORT of a model server to test, in place of the local one.")
    parser.addoption("--rest_server", help="HOST:PORT of the REST API of --server. By default, its port is 8501.")


@pytest.fixture(autouse=True)
def reject_eventlet():
    """Importing eventlet replaces `http.server` with a cooperative copy, which hangs later tests in their threads."""
    assert "eventlet" not in sys.modules, "import bridge.socket_server only in a child process"


@pytest.fixture(scope="session")
def shared():
    """The directory of real data. Tests that use it are skipped if it is missing."""
    if not SHARED.is_dir():
        pytest.skip(f"the real data is not in {SHARED}")
    return SHARED


@pytest.fixture(scope="session")
def laps(tmp_path_factory):
    """A small synthetic recording. Tests that modify it must copy it first."""
    directory = tmp_path_factory.mktemp("laps") / "recording"
    record_laps(directory, Rig(), circuit_count=2, lap_count=0.25)
    return directory


@pytest.fixture(scope="session")
def tiny_run(laps, tmp_path_factory):
    """The result of one short, published steering run on `laps`. Tests that modify its files must copy them."""
    directory = tmp_path_factory.mktemp("tiny_run")
    flags = ("--widths=4,4,4,4", "--epochs=2", "--least_samples_per_epoch=0", "--precision=float32", "--force_publish")
    paths = (f"--data={laps}", f"--run_dir={directory / 'runs'}", f"--export_dir={directory / 'exports'}")
    return jobs.train(make_recipe("steering", *flags, *paths))


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """A sign dataset of 3 classes with 14 images each."""
    return write_signs(tmp_path_factory.mktemp("shapes"), ["circle", "square", MARKUP], 14)


@pytest.fixture(scope="session")
def local_server():
    """The process of a local server with the shipped models."""
    with ServiceProcess("serving.local", f"--export_dir={EXPORTS}", "--rest_api_port=0") as service:
        yield service


@pytest.fixture(scope="session")
def server(request):
    """The gRPC address of a server with the shipped models."""
    return request.config.getoption("--server") or request.getfixturevalue("local_server").address


@pytest.fixture(scope="session")
def rest_server(request):
    """The address of the REST API of `server`."""
    if address := request.config.getoption("--server"):
        return request.config.getoption("--rest_server") or f"{address.rpartition(':')[0]}:8501"
    return request.getfixturevalue("local_server").wait_for_output(r"REST API .* http://(\S+)")[1]


@pytest.fixture(scope="session")
def steering_model():
    """The shipped steering model."""
    return ExportedModel(EXPORTS / "steering" / "1")


@pytest.fixture(scope="session")
def sign_model():
    """The shipped sign model."""
    return ExportedModel(EXPORTS / "signs" / "1")

"""Tests how the local server divides the cores among requests."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from serving.limits import RequestChunk
from serving.server.scheduler import Scheduler, Servable

SCENE_PIXELS = 1360 * 800


class FakeModel:
    """Records the batch size of each run."""

    def __init__(self, output_name):
        self.signatures = {"default": SimpleNamespace(outputs=[output_name])}
        self.batch_sizes = []

    def run_signature(self, signature, inputs, is_active):
        self.batch_sizes.append(len(inputs["image"]))

    def concatenate_outputs(self, signature, batch_outputs):
        return {}


@pytest.fixture
def scheduler(monkeypatch):
    monkeypatch.setattr("serving.server.scheduler.CPU_COUNT", 2)
    return Scheduler()


@pytest.fixture
def detector():
    return Servable("scenes", 1, FakeModel("box"), FakeModel("box"))


def admit_images(scheduler, servable, image_count=1, pixel_count=SCENE_PIXELS):
    chunk = RequestChunk(slice(0, image_count), image_count * pixel_count)
    return scheduler.admit_chunk(servable, "default", chunk, lambda: True)


def run_images(scheduler, servable, image_count=1):
    with admit_images(scheduler, servable, image_count) as run_batch:
        run_batch(np.full(image_count, b"", object))


def send_frame(scheduler):
    run_images(scheduler, Servable("my_car", 1, FakeModel("steering")))


def test_only_a_lone_scene_gets_every_core(scheduler, detector):
    with admit_images(scheduler, detector):
        run_images(scheduler, detector)
    assert (detector.model.batch_sizes, detector.all_core_model.batch_sizes) == ([1], [])
    run_images(scheduler, detector)
    assert (detector.model.batch_sizes, detector.all_core_model.batch_sizes) == ([1], [1])


def test_a_batch_of_scenes_is_sharded(scheduler, detector):
    run_images(scheduler, detector, 3)
    assert sorted(detector.model.batch_sizes) == [1, 2]


def test_no_request_gets_every_core_while_a_car_drives(scheduler, detector):
    send_frame(scheduler)
    run_images(scheduler, detector)
    run_images(scheduler, detector, 4)
    assert (detector.model.batch_sizes, detector.all_core_model.batch_sizes) == ([1, 4], [])


def test_cores_are_released_once_the_car_has_stopped(scheduler, detector, monkeypatch):
    monkeypatch.setattr("serving.server.scheduler._DRIVING_TIMEOUT_SECONDS", 0)
    send_frame(scheduler)
    run_images(scheduler, detector)
    assert detector.all_core_model.batch_sizes == [1]


def test_scenes_wait_for_each_other_while_a_car_drives_but_frames_never_wait(scheduler, detector):
    send_frame(scheduler)
    scene_finished = threading.Event()
    with ThreadPoolExecutor(2) as executor, admit_images(scheduler, detector, pixel_count=64_000_000):
        executor.submit(run_images, scheduler, detector).add_done_callback(lambda _: scene_finished.set())
        executor.submit(send_frame, scheduler).result(timeout=30)
        assert not scene_finished.wait(0.1)
    assert detector.model.batch_sizes == [1]

"""Helpers that several test packages share: processes, recipes, images, recordings and models."""

import dataclasses
import http.client
import io
import json
import os
import shutil
import signal
import subprocess
import sys
import time
import tracemalloc
from contextlib import closing, contextmanager
from pathlib import Path

import msgspec
import numpy as np
from PIL import Image, ImageDraw

from pipeline.data.diagnostics import InvalidImages
from pipeline.tasks.registry import TASKS
from pipeline.tasks.steering.calibration.calibrate import Calibration, RigSource
from pipeline.tasks.steering.calibration.rig import Rig
from pipeline.tasks.steering.data.recording import Recording
from pipeline.tasks.steering.data.takeovers import RowRole
from pipeline.tasks.steering.dataset import SteeringDataset
from pipeline.tasks.steering.sim.circuit import Circuit
from pipeline.tasks.steering.sim.track import Lap
from roadcraft.flags import parse_flags, replace_flags
from roadcraft.images import encode_jpeg
from roadcraft.recording_writer import DriverType
from serving.card import read_card, write_card

ROOT = Path(__file__).parents[1]
EXPORTS = ROOT / "exports"
SHARED = ROOT.parent / "shared" / "data"
NO_ENTRY = 17  # GTSRB's class id
WINDOWS = sys.platform == "win32"
# A directory name that a report must escape. Windows allows no angle brackets in one.
MARKUP = "&copy;bar" if WINDOWS else "<b>bar"

_PROCESS_TIMEOUT_SECONDS = 400
# The bounding box and color of each shape that `write_signs` draws.
_SHAPES = (
    ((6, 6, 32, 32), (220, 20, 20)),
    ((7, 7, 31, 31), (20, 20, 60)),
    ((5, 16, 33, 23), "white"),
)


def start_module(module, *flags, cwd=ROOT, environment=None):
    """Starts `python -m module flags...` with piped output. `environment` adds to this process's variables."""
    return subprocess.Popen(
        [sys.executable, "-m", module, *map(str, flags)],
        cwd=cwd,
        env=os.environ | {"PYTHONPATH": str(ROOT), "PYTHONIOENCODING": "utf-8"} | (environment or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
        errors="backslashreplace",
        creationflags=subprocess.CREATE_NEW_PROCESS_GROUP if WINDOWS else 0,
    )


def run_module(module, *flags, **kwargs):
    """Runs `start_module` to completion, and returns a `subprocess.CompletedProcess`."""
    process = start_module(module, *flags, **kwargs)
    stdout, stderr = process.communicate(timeout=_PROCESS_TIMEOUT_SECONDS)
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def interrupt_process(process):
    """Sends Ctrl-C. Windows can send only Ctrl-Break to a single process, which commands handle identically."""
    process.send_signal(signal.CTRL_BREAK_EVENT if WINDOWS else signal.SIGINT)


def wait_until(predicate, timeout_seconds=90):
    """Polls `predicate`, and returns its first truthy result."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := predicate()):
        assert time.monotonic() < deadline, f"the predicate was still false after {timeout_seconds} s"
        time.sleep(0.02)
    return result


def send_http_request(address, path, body=None, headers=None):
    """GETs `path`, or POSTs `body` as bytes or as JSON. Returns the status and the body, parsed if it is JSON."""
    with closing(http.client.HTTPConnection(address, timeout=60)) as connection:
        encoded = body if isinstance(body, bytes | None) else json.dumps(body)
        connection.request("GET" if body is None else "POST", path, encoded, headers or {})
        response = connection.getresponse()
        text = response.read().decode()
    return response.status, json.loads(text) if response.getheader("Content-Type") == "application/json" else text


@contextmanager
def assert_within_budget(max_seconds, max_bytes):
    """Asserts that the block takes at most `max_seconds` of CPU time and `max_bytes` of Python's memory at once."""
    start_seconds = time.process_time()
    tracemalloc.start()
    try:
        yield
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert time.process_time() - start_seconds <= max_seconds
    assert peak_bytes <= max_bytes


def make_recipe(task="steering", *flags, **flag_values):
    """Returns the task's default recipe, changed by the command-line `flags` and then by `flag_values`."""
    return replace_flags(parse_flags(TASKS[task].load_default_recipe(), flags), **flag_values)


def make_blank_recipe(task="steering", **flag_values):
    """Returns the task's recipe with every optional feature disabled, changed by `flag_values`."""
    return replace_flags(TASKS[task].make_blank_recipe(), **flag_values)


def render_frame(lateral_offset=0.0):
    """Returns a JPEG of a built-in road, from `lateral_offset` meters to the right of its center."""
    lap = Lap(Circuit(3), Rig())
    lap.position += lateral_offset * lap.circuit.normals[0]
    return encode_jpeg(lap.render_view())


def encode_image(image, image_format="PNG", **save_options):
    """Returns the PIL `image` as the bytes of a file."""
    buffer = io.BytesIO()
    image.save(buffer, image_format, **save_options)
    return buffer.getvalue()


def draw_no_entry_sign(side=96):
    """Returns a square PIL image, `side` pixels wide, that the shipped sign model classifies as `NO_ENTRY`."""
    image = Image.new("RGB", (400, 400), (130, 160, 190))
    draw = ImageDraw.Draw(image)
    draw.ellipse((40, 40, 360, 360), (200, 30, 35), (240, 240, 240), 6)
    draw.rectangle((75, 172, 325, 228), (240, 240, 240))
    return image.resize((side, side), Image.Resampling.LANCZOS)


def write_signs(directory, class_names, image_count, filename_format="{number}.png"):
    """Writes a subdirectory of `image_count` easily separable shapes for each class, and returns `directory`.

    `filename_format` may use {number}, the image's index in its class; {track}, half of that; and {label}.
    """
    rng = np.random.default_rng(0)
    for label, class_name in enumerate(class_names):
        (directory / class_name).mkdir(parents=True)
        box, color = _SHAPES[label % len(_SHAPES)]
        for index in range(image_count):
            image = Image.fromarray(rng.integers(90, 130, (*rng.integers(36, 48, 2), 3), np.uint8))
            draw = ImageDraw.Draw(image)
            draw_shape = draw.ellipse if label == 0 else draw.rectangle
            draw_shape(box, color)
            image.save(directory / class_name / filename_format.format(number=index, track=index // 2, label=label))
    return directory


def make_recording(steering, seconds=None, speed=30.0, sides=True):
    """Returns a recording whose image files do not exist. `sides` is whether it has side cameras."""
    row_count = len(steering)
    if sides:
        images = [[f"c{row}.jpg", f"l{row}.jpg", f"r{row}.jpg"] for row in range(row_count)]
    else:
        images = [[f"c{row}.jpg", "", ""] for row in range(row_count)]
    return Recording(
        log_name=np.full(row_count, "log", object),
        line_number=np.arange(row_count) + 1,
        images=np.array(images, object),
        seconds=np.arange(row_count) / 10 if seconds is None else np.array(seconds, float),
        steering=np.array(steering, float),
        throttle=np.ones(row_count),
        speed=np.full(row_count, speed),
        driver=np.full(row_count, DriverType.HUMAN, object),
        role=np.full(row_count, RowRole.ORDINARY),
        has_timestamp=np.full(row_count, False),
        invalid_images=InvalidImages(3 * row_count),
        diagnostics=[],
        rigs={"log": Rig()},
    )


def replace_rows(recording, column_name, rows, value):
    """Returns a copy of `recording` in which `rows` of one column are set to `value`."""
    column = getattr(recording, column_name).copy()
    column[rows] = value
    return dataclasses.replace(recording, **{column_name: column})


def make_steering_dataset(recording):
    """Returns a dataset that assumes the recording's rigs, without calibrating them."""
    calibrations = {log_name: Calibration(rig, RigSource.SIMULATOR) for log_name, rig in recording.rigs.items()}
    return SteeringDataset(recording, calibrations)


def copy_steering_export(directory, **card_fields):
    """Copies a small steering export for the simulator to `directory`, with `card_fields` changed, and returns it."""
    shutil.copytree(ROOT / "tests/releases/0.2.0/exports/steering/1", directory)
    write_card(directory, msgspec.structs.replace(read_card(directory), **card_fields))
    return directory


def write_constant_model(directory, steering):
    """Writes a SavedModel whose steering signature always returns `steering`, and returns `directory`."""
    import tensorflow as tf

    from model.saved_model import write_with_tensorflow

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string, name="image")], autograph=False)
    def predict_steering(image):
        return {"steering": tf.fill(tf.shape(image), steering)}

    with write_with_tensorflow(directory) as staging_path:
        tf.saved_model.save(tf.Module(), str(staging_path), predict_steering)
    return directory

"""Benchmarks of training speed: the input pipeline, the whole command, data set growth and time to accuracy."""

import shutil
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from benchmarks.measure import (
    GROWTH_FACTOR,
    REPOSITORY_ROOT,
    BenchmarkConfig,
    measure_command,
    measure_training,
    run_evaluation,
)
from benchmarks.peers import donkeycar, generator
from pipeline.tasks.steering.config import CalibrationConfig
from pipeline.tasks.steering.data.reader import read_recordings
from pipeline.tasks.steering.data.recording import Recording
from pipeline.tasks.steering.dataset import load_dataset
from pipeline.tasks.steering.definition import STEERING
from roadcraft.errors import UserError
from roadcraft.filesystem import create_temp_directory
from roadcraft.flags import replace_flags
from roadcraft.tensorflow_setup import import_tensorflow
from serving.card import read_card

_BASELINE_BATCH_COUNT = 150
_JPEG_COMMENT_MARKER = b"\xff\xfe"
_RECIPE_C_ACCURACY = 0.9768
_MAX_SIGN_EPOCHS = 11


def _measure_generator_rate(recording_path: str) -> float:
    batches = generator.generate_batches(generator.read_samples(recording_path))
    next(batches)
    start_time = time.perf_counter()
    image_count = sum(len(labels) for _, labels in islice(batches, _BASELINE_BATCH_COUNT))
    return image_count / (time.perf_counter() - start_time)


def benchmark_input_pipeline(config: BenchmarkConfig) -> Iterator[str]:
    """Compares the images per second of the steering input pipeline, with and without its cache, with a generator."""
    import_tensorflow(has_small_ops=True)
    import tensorflow as tf

    from pipeline.tasks.steering.task import SteeringTask
    from pipeline.training.input_pipeline import (
        compute_steps_per_epoch,
        do_not_convert,
        make_batch_transform,
        make_train_dataset,
        open_image_cache,
    )
    from pipeline.training.task import build_preprocessing

    baseline_rate = _measure_generator_rate(config.recording)
    yield f"generator: {baseline_rate:,.0f} images/s"

    recipe = STEERING.load_default_recipe()
    task = SteeringTask(load_dataset([config.recording], CalibrationConfig()), recipe)
    preprocessing = build_preprocessing(task)
    batch_transform = make_batch_transform(task, recipe, preprocessing)
    step_count = recipe.optimization.epochs * compute_steps_per_epoch(task.examples, recipe)
    for name, memory_gb in (("a default run's samples", 4), ("with no cache", 0.1)):
        start_time = time.perf_counter()
        image_cache = open_image_cache(task.examples, preprocessing, replace_flags(recipe, memory_gb=memory_gb))
        dataset = make_train_dataset(image_cache, task.examples, recipe, transform=batch_transform).take(step_count)
        pixel_sum = dataset.reduce(0.0, do_not_convert(lambda total, batch: total + tf.reduce_sum(batch.images)))
        assert np.isfinite(pixel_sum)
        rate = step_count * recipe.optimization.batch_size / (time.perf_counter() - start_time)
        yield f"{name}, decoding and compiling included: {rate:,.0f} images/s, {rate / baseline_rate:.1f} times"


def benchmark_steering_training(config: BenchmarkConfig) -> Iterator[str]:
    """Compares the wall time of `pipeline.train` with the generator script and, given --donkeycar, with Donkeycar."""
    training, export_directory = measure_training(f"--data={config.recording}")
    metrics = read_card(export_directory / "steering/1").metrics
    yield f"pipeline.train: {training.seconds:.0f} s, {training.peak_memory_gb:.1f} GB"
    yield f"validation MSE {metrics['mse']:.4f}, always straight {metrics['always_straight_mse']:.4f}"
    seconds = measure_command("benchmarks.peers.generator", config.recording).seconds
    yield f"generator: {seconds:.0f} s, {seconds / training.seconds:.1f} times"
    if config.donkeycar_venv:
        tub_directory = create_temp_directory() / "tub"
        donkeycar.write_tub(config.donkeycar_venv, read_recordings([config.recording]), tub_directory)
        seconds = donkeycar.measure_training(config.donkeycar_venv, tub_directory, create_temp_directory() / "car")
        yield f"Donkeycar: {seconds:.0f} s, {seconds / training.seconds:.1f} times"


def _add_jpeg_comment(jpeg: bytes, comment: str) -> bytes:
    """Inserts a comment segment after the start-of-image marker, which changes the file's hash but no pixel."""
    payload = comment.encode()
    segment_length = len(payload) + 2  # It includes its own two bytes.
    return jpeg[:2] + _JPEG_COMMENT_MARKER + segment_length.to_bytes(2, "big") + payload + jpeg[2:]


def write_distinct_copies(recording: Recording, copy_count: int, output_directory: Path) -> None:
    """Writes `copy_count` copies of `recording`, a single simulator log with JPEG frames, under `output_directory`.

    The reader drops frames whose bytes it has already seen, so each copy's frames get a different JPEG comment.

    Raises:
        UserError: If the reader does not return `copy_count` times the usable rows of `recording`.
    """
    image_paths = [Path(path) for path in recording.images.ravel().tolist() if path]
    for copy_index in range(copy_count):
        directory = output_directory / str(copy_index)
        (directory / "IMG").mkdir(parents=True)
        shutil.copyfile(recording.log_name[0], directory / "driving_log.csv")
        for path in image_paths:
            (directory / "IMG" / path.name).write_bytes(_add_jpeg_comment(path.read_bytes(), f"copy {copy_index}"))
    expected_row_count = copy_count * len(recording.select_usable())
    row_count = len(read_recordings([str(output_directory)]).select_usable())
    if row_count != expected_row_count:
        raise UserError(
            f"expected {expected_row_count:,} usable rows in {copy_count} copies of {recording.log_name[0]}; "
            f"the reader returned {row_count:,}"
        )


def benchmark_dataset_growth(config: BenchmarkConfig) -> Iterator[str]:
    """Measures the epoch time and peak memory of training on the recording, and on ten distinct copies of it.

    The copies take ten times the recording's disk space in the temporary directory.
    """
    recording = read_recordings([config.recording])
    copies_directory = create_temp_directory()
    write_distinct_copies(recording, GROWTH_FACTOR, copies_directory)
    for factor, data in ((1, config.recording), (GROWTH_FACTOR, copies_directory)):
        training, _ = measure_training(f"--data={data}", "--epochs=4")
        epoch_end_times = [seconds for seconds, line in training.timed_lines if line.startswith("Epoch")]
        epoch_seconds = np.median(np.diff(epoch_end_times))
        row_count = factor * len(recording)
        yield f"{row_count:,} rows: {epoch_seconds:.1f} s per epoch, peak {training.peak_memory_gb:.2f} GB"


def _train_sign_model(gtsrb_directory: str, flagfile: str, *flags: str) -> tuple[float, float]:
    """Returns the training time in seconds and the test accuracy."""
    training, export_directory = measure_training(
        f"--flagfile={REPOSITORY_ROOT / flagfile}", f"--data={gtsrb_directory}", *flags
    )
    return training.seconds, run_evaluation(export_directory / "signs", gtsrb_directory)["accuracy"]


def benchmark_time_to_accuracy(config: BenchmarkConfig) -> Iterator[str]:
    """Compares the time that the default sign recipe needs to exceed recipe C's accuracy with recipe C's own time."""
    for epochs in range(1, _MAX_SIGN_EPOCHS + 1):
        seconds, accuracy = _train_sign_model(config.gtsrb, "signs.flags", f"--epochs={epochs}")
        yield f"signs.flags --epochs={epochs}: {accuracy:.2%} in {seconds:.0f} s"
        if accuracy > _RECIPE_C_ACCURACY:
            break
    # Recipe C was published with float32 precision.
    baseline_seconds, baseline_accuracy = _train_sign_model(
        config.gtsrb, "recipes/c-signs-six-convolutions.flags", "--precision=float32"
    )
    yield f"recipe C: {baseline_accuracy:.2%} in {baseline_seconds:.0f} s, {baseline_seconds / seconds:.1f} times"

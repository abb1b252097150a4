"""The baseline of most public solutions: NVIDIA's network, fed by a Python generator that reads one JPEG per sample.

Written from the description of naokishibuya/car-behavioral-cloning.
Run: python -m benchmarks.peers.generator RECORDING
"""

import sys
from collections.abc import Iterator, Sequence
from pathlib import PureWindowsPath
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from pipeline.data.sources import resolve_existing_path
from pipeline.tasks.steering.data.reader import find_logs
from pipeline.tasks.steering.data.table import read_log

BATCH_SIZE = 40
EPOCHS = 10
SAMPLES_PER_EPOCH = 20_000
VALIDATION_STRIDE = 5
FRAME_WIDTH = 320
FRAME_HEIGHT = 160
INPUT_WIDTH = 200
INPUT_HEIGHT = 66
CAMERA_CORRECTIONS = (0, 0.2, -0.2)  # center, left, right
STEERING_PER_PIXEL = 0.002


class DrivingSample(NamedTuple):
    """One row of a driving log."""

    image_paths: list[str]  # center, left, right
    steering: float


def read_samples(recording_path: str) -> list[DrivingSample]:
    """Returns the rows of the first log in `recording_path`, with their images in the IMG directory beside it."""
    log_path = find_logs(resolve_existing_path(recording_path))[0]
    samples = []
    for row in read_log(log_path).rows:
        image_paths = [str(log_path.parent / "IMG" / PureWindowsPath(path).name) for path in row.images]
        samples.append(DrivingSample(image_paths, row.steering))
    return samples


def load_image(path: str) -> NDArray[Any]:
    """Returns the image at `path` in RGB order."""
    image = cv2.imread(path)
    assert image is not None, f"cannot read {path}"
    return cv2.cvtColor(image, cv2.COLOR_BGR2RGB)


def preprocess_image(image: NDArray[Any]) -> NDArray[Any]:
    """Crops the sky and the hood from an RGB frame, resizes it to the network's input, and converts it to YUV."""
    resized = cv2.resize(image[60:135], (INPUT_WIDTH, INPUT_HEIGHT), interpolation=cv2.INTER_AREA)
    return cv2.cvtColor(resized, cv2.COLOR_RGB2YUV)


def add_random_shadow(image: NDArray[Any], rng: np.random.Generator) -> NDArray[Any]:
    """Darkens the RGB `image` on one side of a random line from its top edge to its bottom edge."""
    top_x, bottom_x = rng.uniform(0, FRAME_WIDTH, 2)
    rows, columns = np.mgrid[:FRAME_HEIGHT, :FRAME_WIDTH]
    shadow_mask = (columns > top_x + (bottom_x - top_x) * rows / FRAME_HEIGHT) == (rng.random() < 0.5)
    hls = cv2.cvtColor(image, cv2.COLOR_RGB2HLS)
    hls[..., 1][shadow_mask] = hls[..., 1][shadow_mask] * rng.uniform(0.2, 0.5)
    return cv2.cvtColor(hls, cv2.COLOR_HLS2RGB)


def jitter_brightness(image: NDArray[Any], rng: np.random.Generator) -> NDArray[Any]:
    """Scales the brightness of the RGB `image` by a random factor in [0.8, 1.2]."""
    hsv = cv2.cvtColor(image, cv2.COLOR_RGB2HSV)
    hsv[..., 2] = np.minimum(hsv[..., 2] * rng.uniform(0.8, 1.2), 255)
    return cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB)


def augment_sample(sample: DrivingSample, rng: np.random.Generator) -> tuple[NDArray[Any], float]:
    """Returns the image and steering of `sample` with a random camera, flip, translation, shadow and brightness."""
    camera_index = rng.integers(len(CAMERA_CORRECTIONS))
    image = load_image(sample.image_paths[camera_index])
    steering = sample.steering + CAMERA_CORRECTIONS[camera_index]
    if rng.random() < 0.5:
        image = cv2.flip(image, 1)
        steering = -steering
    shift_x = rng.uniform(-50, 50)
    shift_y = rng.uniform(-5, 5)
    translation = np.array([[1, 0, shift_x], [0, 1, shift_y]], np.float32)
    image = cv2.warpAffine(image, translation, (FRAME_WIDTH, FRAME_HEIGHT))
    image = add_random_shadow(image, rng)
    image = jitter_brightness(image, rng)
    return image, steering + STEERING_PER_PIXEL * shift_x


def generate_batches(
    samples: Sequence[DrivingSample], augment_probability: float = 0.6
) -> Iterator[tuple[NDArray[np.float32], NDArray[np.float32]]]:
    """Yields endless batches of preprocessed images and steering labels, sampled with replacement."""
    rng = np.random.default_rng(0)
    while True:
        images = np.empty((BATCH_SIZE, INPUT_HEIGHT, INPUT_WIDTH, 3), np.float32)
        labels = np.empty(BATCH_SIZE, np.float32)
        for batch_index, sample_index in enumerate(rng.integers(len(samples), size=BATCH_SIZE)):
            sample = samples[sample_index]
            if rng.random() < augment_probability:
                image, steering = augment_sample(sample, rng)
            else:
                image = load_image(sample.image_paths[0])
                steering = sample.steering
            images[batch_index] = preprocess_image(image)
            labels[batch_index] = steering
        yield images, labels


def build_network() -> Any:
    """Returns NVIDIA's steering network as an uncompiled Keras model."""
    import keras
    from keras import layers

    convolutions = [(24, 5, 2), (36, 5, 2), (48, 5, 2), (64, 3, 1), (64, 3, 1)]
    return keras.Sequential(
        [
            keras.Input((INPUT_HEIGHT, INPUT_WIDTH, 3)),
            layers.Rescaling(1 / 127.5, -1),
            *(layers.Conv2D(filters, size, stride, activation="elu") for filters, size, stride in convolutions),
            layers.Dropout(0.5),
            layers.Flatten(),
            *(layers.Dense(units, activation="elu") for units in (100, 50, 10)),
            layers.Dense(1),
        ]
    )


def train_network(recording_path: str, epochs: int = EPOCHS) -> Any:
    """Returns a Keras model of the recording at `recording_path`, with every fifth row as the validation set."""
    import keras

    samples = read_samples(recording_path)
    train_samples = [sample for index, sample in enumerate(samples) if index % VALIDATION_STRIDE != 0]
    validation_samples = samples[::VALIDATION_STRIDE]
    model = build_network()
    model.compile(keras.optimizers.Adam(1e-4), "mse")
    model.fit(
        generate_batches(train_samples),
        steps_per_epoch=SAMPLES_PER_EPOCH // BATCH_SIZE,
        epochs=epochs,
        validation_data=generate_batches(validation_samples, augment_probability=0),
        validation_steps=len(validation_samples) // BATCH_SIZE,
        verbose=2,
    )
    return model


if __name__ == "__main__":
    train_network(sys.argv[1])

"""The test cases of the verdict benchmark: well-trained models, and models with a variety of deliberate defects."""

import contextlib
import dataclasses
import io
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
from numpy.typing import NDArray

from benchmarks.measure import REPOSITORY_ROOT
from benchmarks.peers import donkeycar, generator
from benchmarks.verdict.scenarios import RIGS, Scenario
from pipeline.tasks.registry import parse_recipe
from pipeline.tasks.steering.dataset import SteeringDataset
from pipeline.tasks.steering.definition import STEERING
from roadcraft.errors import UserError
from roadcraft.flags import parse_flags

SCENARIOS = [
    Scenario("metadrive", "udacity"),
    Scenario("easy", "udacity"),
    Scenario("metadrive", "dashcam"),
    Scenario("easy", "dashcam"),
    Scenario("metadrive", "small"),
    Scenario("easy", "small"),
    Scenario("hard", "udacity"),
    Scenario("hard", "dashcam"),
]
TUB_SCENARIOS = [Scenario("tub", rig_name) for rig_name in RIGS]
DEFAULT_VARIANT_NAME = "default"
# The default recipe with five seeds.
SEED_VARIANT_NAMES = (DEFAULT_VARIANT_NAME, "seed-1", "seed-2", "seed-3", "seed-4")
_COMMON_VARIANT_NAMES = ("seam", "no-poses")
_GENERATOR_EPOCHS = 2
# Pretrained weights would hide the defects.
_SHORT_RUN_FLAGS = "--nopretrained --epochs=3 --samples_per_epoch=8192"
_TRUNCATED_ROW_COUNT = 250

DatasetTransform = Callable[[SteeringDataset], SteeringDataset]


class TrainingVariant(NamedTuple):
    """Training flags, and a corruption of the data set.

    The corruption is applied after calibration, because training would otherwise reject most corrupted data sets.
    """

    flags: str = _SHORT_RUN_FLAGS
    corrupt_dataset: DatasetTransform = lambda dataset: dataset
    leaves_seam: bool = False


def _make_label_transform(transform: Callable[[NDArray[np.float64]], NDArray[np.float64]]) -> DatasetTransform:
    def transform_labels(dataset: SteeringDataset) -> SteeringDataset:
        steering = transform(dataset.recording.steering)
        return dataset.replace_recording(dataclasses.replace(dataset.recording, steering=steering))

    return transform_labels


def _truncate_dataset(dataset: SteeringDataset) -> SteeringDataset:
    return dataset.replace_recording(dataset.recording.select(np.arange(_TRUNCATED_ROW_COUNT)))


def _corrupt_rigs(dataset: SteeringDataset) -> SteeringDataset:
    calibrations = {}
    for log, calibration in dataset.calibrations.items():
        rig = calibration.rig
        wrong_rig = dataclasses.replace(
            rig, horizon_row=rig.horizon_row - rig.height / 6, focal_length=rig.focal_length / 1.8
        )
        calibrations[log] = calibration._replace(rig=wrong_rig)
    return SteeringDataset(dataset.recording, calibrations)


def _sample_with_seam(frames: Any, source_x: Any, source_y: Any) -> Any:
    """Keeps the unwarped image where the camera saw nothing, which leaves a seam that gives the pose away."""
    import tensorflow as tf

    from model.sampling import make_grid, sample_bilinear

    x, y = make_grid(frames.shape[1:3])
    flip_sign = tf.sign(source_x[:, :1, -1:] - source_x[:, :1, :1])
    is_unseen = tf.abs(source_x) > 1
    is_unseen |= tf.roll(is_unseen, -1, axis=0)
    return sample_bilinear(frames, tf.where(is_unseen, flip_sign * x, source_x), tf.where(is_unseen, y, source_y))


_ROTATED_VARIANTS = {
    "short": TrainingVariant(f"{_SHORT_RUN_FLAGS} --seed=1"),
    "high-gains": TrainingVariant(f"{_SHORT_RUN_FLAGS} --side_correction=0.45 --yaw_correction=4.5"),
    "low-gains": TrainingVariant(f"{_SHORT_RUN_FLAGS} --side_correction=0.03 --yaw_correction=0.5"),
    "underdamped": TrainingVariant(f"{_SHORT_RUN_FLAGS} --side_correction=0.3 --yaw_correction=0.6"),
    "undertrained": TrainingVariant("--nopretrained --epochs=1 --samples_per_epoch=2560"),
    "tiny": TrainingVariant(f"{_SHORT_RUN_FLAGS} --widths=3,3,3,3"),
    "little-data": TrainingVariant(corrupt_dataset=_truncate_dataset),
    "wrong-rig": TrainingVariant(corrupt_dataset=_corrupt_rigs),
    "flipped": TrainingVariant(corrupt_dataset=_make_label_transform(np.negative)),
    "biased": TrainingVariant(f"{_SHORT_RUN_FLAGS} --noflip", _make_label_transform(lambda steering: steering + 0.15)),
    "late": TrainingVariant(corrupt_dataset=_make_label_transform(lambda steering: np.roll(steering, 8))),
    "plain-colours": TrainingVariant(
        f"{_SHORT_RUN_FLAGS} --hue=0 --saturation=0 --invert=0 --gamma=0 --shadows=0 --erase=0 --clahe=0"
    ),
}
_VARIANTS = {
    **_ROTATED_VARIANTS,
    **{name: TrainingVariant(f"--seed={seed}") for seed, name in enumerate(SEED_VARIANT_NAMES)},
    "seam": TrainingVariant("--nopretrained", leaves_seam=True),
    "no-poses": TrainingVariant(f"{_SHORT_RUN_FLAGS} --offset=0 --yaw=0 --bend=0 --noside_cameras"),
}
_PEER_MODEL_PATHS = {"generator": "model.keras", "donkeycar": "car/models/pilot.tflite"}


class VerdictCase(NamedTuple):
    """A model that is trained in `training_scenario`, and then evaluated and driven in `test_scenario`."""

    test_scenario: Scenario
    training_scenario: Scenario
    variant_name: str

    def __str__(self) -> str:
        name = f"{self.test_scenario} {self.variant_name}"
        return name if self.training_scenario == self.test_scenario else f"{name} from {self.training_scenario}"

    def get_model_path(self, cache_directory: Path) -> Path:
        """Returns the path under `cache_directory` of the export or the peer's file that `train_model` writes."""
        return self._get_output_directory(cache_directory) / _PEER_MODEL_PATHS.get(self.variant_name, "steering/1")

    def train_model(self, cache_directory: Path, dataset: SteeringDataset, donkeycar_venv: str) -> None:
        """Trains this case's variant on `dataset`, and writes it under `cache_directory` whatever its verdict."""
        output_directory = self._get_output_directory(cache_directory)
        output_directory.mkdir(exist_ok=True)
        recording_path = output_directory.parent / "recording"
        if self.variant_name == "generator":
            generator.train_network(str(recording_path), _GENERATOR_EPOCHS).save(self.get_model_path(cache_directory))
            return
        if self.variant_name == "donkeycar":
            if not donkeycar_venv:
                raise UserError("this benchmark needs --donkeycar, a virtual environment with Donkeycar 5")
            donkeycar.write_tub(donkeycar_venv, dataset.recording, output_directory / "tub")
            donkeycar.measure_training(donkeycar_venv, output_directory / "tub", output_directory / "car")
            return
        flagfile = "car.flags" if self.training_scenario.road_type == "tub" else "steer.flags"
        variant = _VARIANTS[self.variant_name]
        flags = [
            *variant.flags.split(),
            f"--data={recording_path}",
            f"--export_dir={output_directory}",
            f"--run_dir={output_directory}",
            "--model_name=steering",
            "--force_publish",
        ]
        task = dataclasses.replace(STEERING, read_training_data=lambda _: variant.corrupt_dataset(dataset))
        with contextlib.redirect_stdout(io.StringIO()), contextlib.ExitStack() as patches:
            if variant.leaves_seam:
                patches.enter_context(mock.patch("pipeline.tasks.steering.augment.sample_with_mask", _sample_with_seam))
            task.train(parse_flags(parse_recipe([f"--flagfile={REPOSITORY_ROOT / flagfile}"]), flags))

    def _get_output_directory(self, cache_directory: Path) -> Path:
        return cache_directory / str(self.training_scenario) / self.variant_name


def generate_cases() -> Iterator[VerdictCase]:
    """Yields each scenario's own models, the peers' models, and then some models on other roads with their rig."""
    rotated_names: Iterator[str] = itertools.cycle(_ROTATED_VARIANTS)
    for scenario in SCENARIOS:
        for name in (DEFAULT_VARIANT_NAME, *_COMMON_VARIANT_NAMES, *itertools.islice(rotated_names, 4)):
            yield VerdictCase(scenario, scenario, name)
    rotated_names = itertools.islice(_ROTATED_VARIANTS, 1, None)
    for scenario in TUB_SCENARIOS:
        for name in (*SEED_VARIANT_NAMES, *_COMMON_VARIANT_NAMES, *itertools.islice(rotated_names, 2)):
            yield VerdictCase(scenario, scenario, name)
    peers = {"generator": Scenario("metadrive", "udacity"), "donkeycar": Scenario("tub", "small")}
    for name, training_scenario in peers.items():
        for test_scenario in (training_scenario, training_scenario._replace(road_type="easy")):
            yield VerdictCase(test_scenario, training_scenario, name)
    for test_scenario, training_scenario in itertools.permutations(SCENARIOS, 2):
        if training_scenario.rig_name == test_scenario.rig_name:
            yield VerdictCase(test_scenario, training_scenario, DEFAULT_VARIANT_NAME)


def split_cases() -> dict[str, list[VerdictCase]]:
    """Splits the cases into "tuning", on which the verdict's thresholds were chosen, and "test", which is reported."""
    cases = list(generate_cases())
    tuning_indices, test_indices = np.array_split(np.random.default_rng(0).permutation(len(cases)), 2)
    return {
        "tuning": [cases[index] for index in sorted(tuning_indices)],
        "test": [cases[index] for index in sorted(test_indices)],
    }

"""The recipe: every flag of one training run, grouped into sections.

The defaults here are neutral: they disable every optional feature. A flagfile with --base=none therefore lists all
that it enables, and keeps its meaning when flags are added. The defaults that users get are in each task's flagfile.

A flag's metadata may include:
    by_stage=True: The flag may differ between stages.
    affects_training=False: An interrupted run resumes even if the flag has changed.
"""

import enum
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Literal, Self, TypeVar, get_args

from roadcraft.errors import UserError
from roadcraft.flags import (
    get_flag_values,
    list_flags,
    option,
    parse_flags,
    repeated,
    replace_flags,
    section,
    serialize_flags,
)
from serving.card import ModelCard


class AugmentationParameter(enum.Enum):
    """What an augmentation flag sets. It is stored in the field's metadata under "augmentation"."""

    MAGNITUDE = enum.auto()
    PROBABILITY = enum.auto()


def magnitude_option(help: str, high: float | None = None, **metadata: Any) -> Any:
    """Returns a field for a flag that sets an augmentation's magnitude, from 0 (the default) to `high`."""
    return option(0.0, help, high=high, by_stage=True, augmentation=AugmentationParameter.MAGNITUDE, **metadata)


def probability_option(help: str, high: float = 1, **metadata: Any) -> Any:
    """Returns a field for a flag that sets an augmentation's probability, from 0 (the default) to `high`."""
    return option(0.0, help, high=high, by_stage=True, augmentation=AugmentationParameter.PROBABILITY, **metadata)


@dataclass(frozen=True)
class GeometricConfig:
    """Flips and affine transforms in the image plane."""

    flip: bool = option(
        False,
        "Mirror half of the examples, except those whose mirror image has no valid label.",
        by_stage=True,
        augmentation=AugmentationParameter.MAGNITUDE,
    )
    rotation: float = magnitude_option("Maximum rotation, in degrees.", high=180)
    shift_x: float = magnitude_option("Maximum horizontal shift, as a fraction of the width.", high=0.5)
    shift_y: float = magnitude_option("Maximum vertical shift, as a fraction of the height.", high=0.5)
    zoom: float = magnitude_option("Maximum relative change of scale.", high=0.9)
    stretch: float = magnitude_option("Maximum relative scaling of the width against the height.", high=0.9)
    shear: float = magnitude_option("Maximum shear factor.", high=1)


@dataclass(frozen=True)
class PhotometricConfig:
    """Changes of lighting, color and image quality, none of which changes a label."""

    clahe: float = probability_option("Fraction of examples that get adaptive histogram equalization.")
    degrade: float = probability_option("Fraction of examples that are downscaled and compressed as low-quality JPEG.")
    brightness: float = magnitude_option("Maximum change of brightness, as a natural logarithm.")
    gamma: float = magnitude_option("Maximum change of gamma, as a natural logarithm.")
    saturation: float = magnitude_option("Maximum relative change of saturation.")
    hue: float = magnitude_option("Maximum hue rotation, in degrees.", high=180)
    color_cast: float = magnitude_option(
        "Maximum relative change of each color channel, independently.", high=1, flag_name="colour_cast"
    )
    grayscale: float = probability_option("Probability of conversion to grayscale.", flag_name="greyscale")
    invert: float = probability_option("Probability of inverting the colors.")
    shadows: float = probability_option("Probability of a shadow across the image.")
    erase: float = probability_option("Probability of erasing a random rectangle.")


NetworkName = Literal["compact", "locating", "detector", "nvidia", "pooled_nvidia", "staged_clahe", "six_convolutions"]
_BUILTIN_NETWORKS = get_args(NetworkName)
# The value of --network that selects the custom network stored in the export of --init_from.
FROM_EXPORT = "from_export"
# Up to this value of input pixels x channels of the widest convolution, each op gets half of the cores. The shipped
# recipes are at 123,000 and 295,000 below it, and from 369,000 above it; moving it past one changes its thread count.
_MAX_SMALL_NETWORK_SIZE = 330_000

TaskConfigT = TypeVar("TaskConfigT")


@dataclass(frozen=True)
class RunConfig:
    """The task, the input and output paths, and the use of the machine."""

    task: str = option("steering", "The model to train: steering, signs or scenes.")
    # Resuming compares the data's content, not these paths.
    data: tuple[str, ...] = option(
        (),
        "Recordings (directory, CSV or zip), 'builtin' for synthetic laps, or a dataset of signs or scenes.",
        affects_training=False,
    )
    init_from: str = option("", "An export to fine-tune, as exports/NAME[/VERSION]. It sets the network and input.")
    model_name: str = option(
        "",
        "The model is published as exports/NAME. The default is the task's name, or car for a model car's data.",
        affects_training=False,
    )
    export_dir: str = option("exports", "The model repository, where versions are published.", affects_training=False)
    run_dir: str = option("runs", "The parent of each run's directory.", affects_training=False)
    seed: int = option(0, "The random seed. The same seed gives the same run.", high=2**31 - 1)
    force_publish: bool = option(
        False, "Publish even a model that is no better than the trivial predictor.", affects_training=False
    )
    resume: bool = option(True, "Resume an interrupted run with the same flags and data.", affects_training=False)
    memory_gb: float = option(
        4.0, "Memory budget in GB. Images that do not fit are decoded on demand.", low=0.1, affects_training=False
    )
    precision: Literal["auto", "float32", "mixed_float16", "mixed_bfloat16"] = option(
        "auto",
        "auto uses 16 bits if the GPU or CPU has instructions for them. Exports are float32.",
        affects_training=False,
    )
    base: Literal["default", "none"] = option(
        "default",
        "Whether unspecified flags come from the task's default flagfile, or are disabled.",
        affects_training=False,
    )


@dataclass(frozen=True)
class SamplingConfig:
    """The validation split and the length of an epoch."""

    validation_fraction: float = option(
        0.15,
        "Fraction of the data used for validation, as complete segments or sign tracks.",
        low=0.01,
        high=0.5,
        flag_name="validation_share",
    )
    samples_per_epoch: int = option(0, "Samples in an epoch; 0 means the number of training images.")
    min_samples_per_epoch: int = option(
        0, "Minimum samples in an epoch. A smaller dataset is repeated.", flag_name="least_samples_per_epoch"
    )


@dataclass(frozen=True)
class ModelConfig:
    """The network's architecture and its input."""

    network: str = option(
        "compact", f"One of {', '.join(_BUILTIN_NETWORKS)} (docs/recipes.md), or a custom one as FILE.py:FUNCTION."
    )
    widths: tuple[int, ...] = option((), "Channels of each convolution in compact and locating.", low=1)
    pool_after: tuple[int, ...] = option((), "locating: the convolutions followed by pooling, counted from 1.", low=1)
    window_side: int = option(32, "locating: the side in pixels of the window cropped around the sign.", low=8)
    dropout: float = option(0.0, "Dropout rate before the head of compact, locating and nvidia.", high=0.95)
    input_size: tuple[int, int] = option((32, 32), "HEIGHT,WIDTH of the network's input.", low=8, high=512)
    color_space: Literal["rgb", "grey", "yuv"] = option("rgb", "Color space of the input.", flag_name="colour")
    scaling: Literal["per_image", "dataset", "unit", "none"] = option(
        "unit", "Standardize by each image or by the whole dataset, scale to 0..1, or keep 0..255.", by_stage=True
    )

    def __post_init__(self) -> None:
        if len(self.input_size) != 2:
            raise UserError(f"--input_size takes HEIGHT,WIDTH; got {','.join(map(str, self.input_size))!r}")
        if self.is_custom and self.network != FROM_EXPORT and not self.network.rpartition(":")[0]:
            names = ", ".join(_BUILTIN_NETWORKS)
            raise UserError(f"--network takes FILE.py:FUNCTION or one of {names}; got {self.network!r}")

    @property
    def is_custom(self) -> bool:
        return self.network not in _BUILTIN_NETWORKS

    @property
    def custom_network_path(self) -> Path | None:
        """The file of FILE.py:FUNCTION. It is None otherwise, including for a notebook's MODULE:FUNCTION."""
        module_name = self.network.rpartition(":")[0]
        return Path(module_name).expanduser() if module_name.lower().endswith(".py") else None


@dataclass(frozen=True)
class OptimizationConfig:
    """The optimizer, its schedule and the stages of training."""

    epochs: int = option(1, "Total epochs. Stages and schedules are rescaled to fit.", low=1, by_stage=True)
    batch_size: int = option(64, "Samples per step, summed over all devices.", low=2, high=8192)
    optimizer: Literal["adamw", "muon", "sgd"] = option(
        "adamw",
        "adamw without weight decay is Adam; muon updates convolutions, with adamw for the rest; sgd uses Nesterov "
        "momentum.",
    )
    learning_rate: float = option(0.001, "The peak learning rate.")
    momentum: float = option(0.9, "SGD's momentum, or Adam's beta_1.", high=0.999)
    weight_decay: float = option(0.0, "Decoupled weight decay of kernels.")
    schedule: Literal["constant", "cosine", "step"] = option(
        "constant", "The learning rate schedule. cosine warms up, then decays to 0."
    )
    step_epochs: int = option(10, "The step schedule divides the learning rate by 10 after this many epochs.", low=1)
    rate_decay: float = option(0.0, "Also divides the learning rate by 1 + rate_decay x step.")
    patience: int = option(0, "Stop after this many epochs without a lower validation loss; 0 never stops early.")
    export_from: Literal["best", "latest"] = option("best", "The checkpoint to export.", affects_training=False)
    stage: tuple[str, ...] = repeated(
        "Given once for each stage: its --epochs, and the augmentation flags or --scaling that differ in it."
    )


@dataclass(frozen=True, kw_only=True)
class Recipe(Generic[TaskConfigT]):
    """The shared sections of a run's flags, and the sections of its task."""

    run: RunConfig = section(RunConfig, "Run")
    sampling: SamplingConfig = section(SamplingConfig, "Sampling")
    model: ModelConfig = section(ModelConfig, "Network and input")
    optimization: OptimizationConfig = section(OptimizationConfig, "Optimization")
    geometric: GeometricConfig = section(GeometricConfig, "Geometric augmentation")
    photometric: PhotometricConfig = section(PhotometricConfig, "Photometric augmentation")
    task_config: TaskConfigT

    @property
    def has_small_ops(self) -> bool:
        """Whether a training step's ops are too small to gain from using all cores each.

        It depends only on flags, because the thread count must be set before TensorFlow is imported. A custom
        network, or one without --widths, has an unknown size and counts as large.
        """
        if self.model.is_custom or not self.model.widths:
            return False
        return math.prod(self.model.input_size) * max(self.model.widths) <= _MAX_SMALL_NETWORK_SIZE

    def get_epoch_recipes(self) -> list[Self]:
        """Returns each epoch's recipe, with the stages' lengths rescaled to --epochs in total.

        The epochs of one stage share one recipe object.

        Raises:
            UserError: If a stage changes a flag that must be the same in all stages.
        """
        base_recipe = replace_flags(self, stage=())
        base_values = get_flag_values(base_recipe)
        stages = [parse_flags(base_recipe, arguments.split()) for arguments in self.optimization.stage] or [base_recipe]
        unscaled_recipes = []
        for stage in stages:
            for flag in list_flags(stage):
                if flag.value != base_values[flag.name] and "by_stage" not in flag.field.metadata:
                    raise UserError(
                        f"--{flag.name} cannot differ between stages; got {flag.value!r} in a --stage "
                        f"and {base_values[flag.name]!r} outside it"
                    )
            unscaled_recipes += [stage] * stage.optimization.epochs
        epochs = self.optimization.epochs
        return [unscaled_recipes[((epoch + 1) * len(unscaled_recipes) - 1) // epochs] for epoch in range(epochs)]

    def serialize_flags(self) -> list[str]:
        """Returns flagfile lines for every flag, with --base=none, so that later defaults cannot change the run."""
        return serialize_flags(replace_flags(self, base="none"))


def restore_model_config(card: ModelCard) -> ModelConfig:
    """Returns the model flags of an export, with the --scaling of the stage that was exported."""
    architecture = card.architecture
    return ModelConfig(
        # A card is untrusted input, so a file that it names is never executed.
        network=architecture.network if architecture.network in _BUILTIN_NETWORKS else FROM_EXPORT,
        widths=architecture.widths,
        pool_after=architecture.pool_after,
        window_side=architecture.window_side,
        dropout=architecture.dropout,
        input_size=card.preprocessing.input_size,
        color_space=card.preprocessing.color_space,
        scaling=card.preprocessing.scaling,
    )

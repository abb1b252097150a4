"""The recipe sections that are specific to the sign task."""

from dataclasses import dataclass

from pipeline.recipe import probability_option
from roadcraft.flags import option, section


@dataclass(frozen=True)
class SignTrainingConfig:
    """Class sampling and the terms of the loss."""

    add_classes: bool = option(False, "With --init_from: keep all of its classes and their ids, and add the data's.")
    class_balance: float = option(0.0, "0 samples classes by their frequency, 1 samples them uniformly.", high=1)
    class_weights: bool = option(False, "Weight each class's loss by the largest class's image count over its own.")
    label_smoothing: float = option(0.0, "Fraction of each label that is spread over all classes.", high=0.9)
    window_loss_weight: float = option(
        0.0,
        "Weight of the loss on the sign's position in the `locating` network; with 0, it looks at the center.",
        flag_name="window_loss",
    )


@dataclass(frozen=True)
class SignAugmentationConfig:
    """The augmentations that only signs have."""

    reframe_probability: float = probability_option(
        "Probability of a tight, loose, off-center or non-square crop.", flag_name="reframe"
    )
    background_probability: float = probability_option(
        "Probability of replacing an image with a synthetic background that has no sign.",
        high=0.9,
        flag_name="sign_free",
    )
    synthetic_fraction: float = probability_option(
        "Fraction of each batch replaced with synthetic signs, mostly of classes that the data lacks.",
        high=0.9,
        flag_name="look_alikes",
    )
    quarter_turn_probability: float = probability_option(
        "Probability of rotating a German sign by 90, 180 or 270 degrees, which makes it out-of-distribution.",
        high=0.9,
        flag_name="turned",
    )
    amber_probability: float = probability_option(
        "Probability of tinting a red-rimmed German sign amber, as it is in northern and eastern Europe.",
        flag_name="amber",
    )


@dataclass(frozen=True)
class SignReportConfig:
    """Additional content for the report."""

    image_paths: tuple[str, ...] = option(
        (),
        "Image files or directories whose top five classes the report shows.",
        flag_name="pictures",
        affects_training=False,
    )


@dataclass(frozen=True)
class SignConfig:
    """All flags of the sign task."""

    training: SignTrainingConfig = section(SignTrainingConfig, "Signs: samples and loss")
    augmentation: SignAugmentationConfig = section(SignAugmentationConfig, "Signs: augmentation")
    report: SignReportConfig = section(SignReportConfig, "Signs: report")

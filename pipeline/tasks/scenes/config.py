"""The recipe sections of the scene task."""

from dataclasses import dataclass

from roadcraft.flags import option, section


@dataclass(frozen=True)
class TilingConfig:
    """How training tiles are cropped from the scenes and sampled."""

    tile_count: int = option(
        4096, "Approximate number of tiles of --input_size to crop from the scenes.", low=64, flag_name="tiles"
    )
    sign_fraction: float = option(
        0.5, "Fraction of the samples that are tiles around a sign.", low=0.05, high=0.95, flag_name="sign_share"
    )
    synthetic_fraction: float = option(
        0.0,
        "Fraction of the other tiles into which synthetic signs of many countries and kinds are pasted.",
        high=0.9,
        flag_name="pasted_signs",
    )


@dataclass(frozen=True)
class SecondStageConfig:
    """The classifier that is applied to the detector's candidates."""

    sign_model: str = option("", "The sign export that classifies the detections; the shipped one by default.")


@dataclass(frozen=True)
class SceneConfig:
    """The flags that only the scene task has."""

    tiling: TilingConfig = section(TilingConfig, "Scenes: samples")
    second_stage: SecondStageConfig = section(SecondStageConfig, "Scenes: classification")

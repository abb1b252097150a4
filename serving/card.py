"""The model card: `card.json` in an export, with its provenance, its metrics and all that rebuilds its network."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, field

from roadcraft.errors import UserError
from roadcraft.filesystem import redact_home_directory, write_file
from serving.card_migration import migrate_card
from serving.integrity import compute_checksums

CARD_FILENAME = "card.json"
CARD_FORMAT = 3
# The default name of a model that runs on a model car. That of any other model is its task's name.
CAR_MODEL_NAME = "car"
# A model name is a directory name on every operating system, and a part of TF Serving's URLs.
MODEL_NAME_PATTERN = r"\A[A-Za-z0-9](?:[A-Za-z0-9_.-]{0,62}[A-Za-z0-9])?\Z"

_Positive = Annotated[int, Meta(ge=1)]
_InputSide = Annotated[int, Meta(ge=1, le=512)]


class Architecture(msgspec.Struct, frozen=True):
    """The values of the flags that determine the network's layers."""

    network: str
    widths: tuple[_Positive, ...]
    pool_after: tuple[_Positive, ...]
    window_side: _Positive
    dropout: Annotated[float, Meta(ge=0, lt=1)]


class InputConfig(msgspec.Struct, frozen=True):
    """The preprocessing inside the export. `dataset_mean` and `dataset_std` apply only to "dataset" scaling."""

    input_size: tuple[_InputSide, _InputSide]
    color_space: Literal["rgb", "grey", "yuv"] = field(name="colour")
    scaling: Literal["per_image", "dataset", "unit", "none"]
    dataset_mean: float = 0.0
    dataset_std: float = 1.0


class Provenance(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The fields that every card format shares, which remain readable when the model's files are corrupt."""

    checksums: dict[str, str] = {}  # SHA-256 by file name; format 1 has none
    restored_from: int | None = None  # the version that a rollback copied
    # The models that successive rollbacks restore, the next one last, each as the version that first published it.
    rollback_stack: tuple[int, ...] | None = None  # formats 1 and 2 have none


class ModelCard(Provenance, frozen=True, kw_only=True, omit_defaults=True):
    """The fields of every task. A `field(name=...)` is the released key in the file."""

    task: Annotated[str, Meta(pattern=r"^\w+$")]
    requested_name: Annotated[str, Meta(pattern=MODEL_NAME_PATTERN)] | None = field(default=None, name="model_name")
    created: str
    run_directory: str | None = field(default=None, name="run")  # formats 1 and 2 have none
    data: tuple[str, ...]
    libraries: dict[str, str]
    flags: tuple[str, ...]  # a record for repeating the run; nothing is parsed from it
    architecture: Architecture
    preprocessing: InputConfig
    output_count: _Positive = field(name="outputs")
    parameter_count: int = field(name="parameters")
    layers: tuple[tuple[str, str, int], ...]  # each layer's class name, output shape and parameter count
    history: tuple[dict[str, float], ...]  # each epoch's metrics
    training_hashes: str = field(default="", name="training_pictures")  # separated by spaces; format 1 has none
    is_shipped: bool = field(default=False, name="shipped")
    # The rest is written once the export has been evaluated.
    verdict: str | None = None
    status: Literal["good", "doubtful", "unknown", "bad"] | None = field(default=None, name="tone")  # of the verdict
    summary: dict[str, str] = field(default={}, name="headline")
    metrics: dict[str, Any] = field(default={}, name="scores")
    run_seconds: int | None = field(default=None, name="seconds")

    @property
    def model_name(self) -> str:
        """The directory of the repository that this model belongs in, and the name under which it is served."""
        return self.requested_name or self.task


class CorrectionGains(msgspec.Struct, frozen=True):
    """The gains of the corrective steering labels and the weight of their paired loss, which fine-tuning inherits."""

    side_correction: float
    side_stiffening: float
    yaw_correction: float
    pair_weight: float = 0.0  # formats 1 and 2 have none


class SteeringCard(ModelCard, frozen=True, kw_only=True):
    rig: dict[str, int | float]
    crop_rows: tuple[int, int]  # the first row and the end row
    gains: CorrectionGains
    full_scale: float  # the logged steering value for full lock to the right
    throttle_range: tuple[float, float, float] | None  # minimum, mean and maximum; None without a throttle output
    path_step_meters: float | None = field(name="path_step_metres")  # None without a path output
    is_on_board: bool = field(name="on_board")  # it runs on the vehicle, not behind a server
    is_synthetic: bool = field(name="generated")  # it was trained on the built-in track alone
    # The fraction by which the throttle is reduced, and the radians of the predicted path's turn that reach it.
    curve_slowdown: tuple[float, float] | None = None

    @property
    def model_name(self) -> str:
        return self.requested_name or (CAR_MODEL_NAME if self.is_on_board else self.task)


class SignCard(ModelCard, frozen=True, kw_only=True):
    class_names: tuple[str, ...]
    temperature: float
    confidence_threshold: float = field(name="sure_above")


class ClassifierOrigin(msgspec.Struct, frozen=True):
    """Identifies the sign classifier that is embedded in a scene export."""

    created: str
    data: tuple[str, ...]
    parameter_count: int = field(name="parameters")


class CandidateConfig(msgspec.Struct, frozen=True):
    """Which of the detector's boxes are classified, and how. The defaults are those of an export without this."""

    min_logit: float = -1.4  # of the objectness, with the size bonus
    size_bonus: Annotated[float, Meta(ge=0)] = 0.0  # added to that logit for each doubling of a large box's size
    blurs_large_crops: bool = False  # whether a box that is larger than the classifier's input is blurred


class SceneCard(ModelCard, frozen=True, kw_only=True):
    class_names: tuple[str, ...]
    sign_model: ClassifierOrigin
    upscale: Annotated[float, Meta(ge=1, le=4)] = 1.0  # the factor by which an image is enlarged for the detector
    candidates: CandidateConfig = CandidateConfig()


CardT = TypeVar("CardT", bound=ModelCard)
_CARD_TYPES: dict[str, type[ModelCard]] = {"steering": SteeringCard, "signs": SignCard, "scenes": SceneCard}


def get_default_model_tasks() -> dict[str, str]:
    """Returns the task that clients expect under each default model name."""
    return {task: task for task in _CARD_TYPES} | {CAR_MODEL_NAME: "steering"}


def narrow_card(card: ModelCard, card_type: type[CardT]) -> CardT:
    """Returns `card` as `card_type`, or raises UserError if it belongs to another task."""
    if not isinstance(card, card_type):
        expected_task = next(task for task, task_type in _CARD_TYPES.items() if task_type is card_type)
        raise UserError(f"expected a {expected_task} model; got a {card.task} model")
    return card


def read_card(export: Path) -> ModelCard:
    """Returns the card of `export`, migrated to the current format, as its task's subclass.

    Raises:
        UserError: If the card is missing, invalid or from a newer release.
    """
    try:
        stored = json.loads((export / CARD_FILENAME).read_bytes())
        if stored["format"] > CARD_FORMAT:
            raise UserError(f"{export} was exported by a newer Roadcraft (card format {stored['format']})")
        return msgspec.convert(migrate_card(stored, export), _CARD_TYPES.get(stored["task"], ModelCard))
    except KeyError as error:
        cause = f"it has no {error}"
    except (TypeError, AttributeError):
        cause = "it is not a card"
    except (OSError, ValueError, RecursionError, msgspec.ValidationError) as error:
        cause = str(error)
    raise UserError(f"{export} has no readable {CARD_FILENAME}: {cause}")


def read_provenance(export: Path) -> Provenance:
    """Returns empty fields if the card of `export` is unreadable, because servers load an export without it."""
    try:
        return msgspec.convert(json.loads((export / CARD_FILENAME).read_bytes()), Provenance)
    except (OSError, ValueError, RecursionError, msgspec.ValidationError):
        return Provenance()


def serialize_card(card: ModelCard) -> dict[str, Any]:
    """Returns the JSON object that `card.json` holds."""
    return {"format": CARD_FORMAT, **msgspec.to_builtins(card)}


def write_card(export: Path, card: ModelCard) -> None:
    """Writes `card` into `export` with the checksums of the model's files, which must already be there."""
    card = msgspec.structs.replace(card, checksums=compute_checksums(export))
    write_file(export / CARD_FILENAME, json.dumps(redact_home_directory(serialize_card(card)), indent=2) + "\n")

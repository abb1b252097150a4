"""The single-file model formats, and the types with which a task converts to them. It does not import TensorFlow."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from numpy.typing import NDArray

from roadcraft.errors import UserError
from serving import repository
from serving.card import ModelCard

FileFormat = Literal["keras", "tflite", "donkeycar"]
OutputArrays = dict[str, NDArray[Any]]
# Runs a written file on uncropped RGB images from 0 to 255, and returns outputs under the export's names.
FileRunner = Callable[[NDArray[Any]], OutputArrays]

FORMAT_SUFFIXES: dict[FileFormat, str] = {"keras": ".keras", "tflite": ".tflite", "donkeycar": ".tflite"}
# The last three are not read, but are rejected with the name of their format.
_MODEL_FILE_SUFFIXES = (".keras", ".tflite", ".h5", ".hdf5", ".json", ".onnx", ".pt", ".pth")


class FileOutputs(NamedTuple):
    """The outputs of the single-file models of a task that has one network.

    Attributes:
        compute_outputs: Maps the network's prediction to outputs of the export's serving_default signature, using only
            `keras.ops`.
        labels: A classifier's class names, in the order of its output columns.
    """

    compute_outputs: Callable[[Any], dict[str, Any]]
    labels: Sequence[str] = ()


class ConversionRequest(NamedTuple):
    """An export, its card, and the flags of `pipeline.export`. An empty `input_size` selects the default."""

    export: Path
    card: ModelCard
    file_format: FileFormat
    output_path: Path
    network: str = ""
    input_size: tuple[int, ...] = ()
    force: bool = False


class Conversion(NamedTuple):
    """How to write one model file, and how to verify it.

    Attributes:
        write_file: Writes the file to a path, and loads it again as its target runtime does.
        test_pixels: [images, height, width, 3], the file's input for the verification.
        encoded_test_images: The export's input for the same images.
        usage_lines: How to use the file.
        labels: The class names, which are written beside the file.
        extra_files: The content of further files to write beside it, by file name.
        align_outputs: Takes the file's outputs and the export's, and returns both so that they can be compared
            elementwise. The first of the file's outputs is the one whose difference is reported.
    """

    write_file: Callable[[Path], FileRunner]
    test_pixels: NDArray[Any]
    encoded_test_images: Sequence[bytes]
    usage_lines: Sequence[str]
    labels: Sequence[str] = ()
    extra_files: Mapping[str, bytes] = {}
    align_outputs: Callable[[OutputArrays, OutputArrays], tuple[OutputArrays, OutputArrays]] = lambda *outputs: outputs


# Raises UserError if the request is invalid. It imports TensorFlow only after that validation.
Converter = Callable[[ConversionRequest], Conversion]


def is_model_file(path: Path) -> bool:
    """Returns whether `path` has the suffix of a single-file model and is not a directory. It need not exist."""
    return path.suffix.lower() in _MODEL_FILE_SUFFIXES and not path.is_dir()


def resolve_model_path(model: str) -> Path:
    """Returns the model file or the export directory that `model`, the value of --model, refers to.

    Raises:
        UserError: If it does not exist or is a corrupt export.
    """
    path = Path(model).expanduser()
    if not is_model_file(path):
        return repository.resolve_export(model)
    if not path.exists():
        raise UserError(f"{model} does not exist")
    return path

"""Reads Udacity's train.p, valid.p and test.p without letting a pickle execute code."""

import math
import pickle
import pickletools
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.data.sources import explain_unreadable_file
from roadcraft.errors import UserError

MAX_PICKLE_BYTES = 10**9
MAX_PICKLE_IMAGES = 500_000
# An opcode builds at most one small object. A list of labels takes one per image, and a list of arrays about twenty.
_MAX_OPCODES = 3_000_000
_NUMPY_CONSTRUCTORS = ("_reconstruct", "_frombuffer", "ndarray", "dtype")
_OVER_SIZE_LIMIT = f"over the limit of {MAX_PICKLE_BYTES // 10**9} GB for a pickle"
_EXPECTED_CONTENT = "expected a dict with 'features' (uint8, n x height x width x 3) and n 'labels'"


class _ConstructorStub:
    """Records the arguments and state of a NumPy constructor. The real ones are not safe on crafted input."""

    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.split(".")[0] == "numpy" and name in _NUMPY_CONSTRUCTORS:
            return _ConstructorStub
        if (module, name) == ("_codecs", "encode"):
            return lambda text, encoding: str(text)
        raise pickle.UnpicklingError(f"it references {module}.{name}, and only arrays of numbers are allowed")


def read_pickle(path: Path, display_name: str) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """Returns the RGB images, [n, height, width, 3], and the class ids, [n], in the pickle at `path`.

    Raises:
        UserError: If the file is unreadable, too large or has other content. The message calls it `display_name`.
    """
    if cause := explain_unreadable_file(path):
        raise UserError(f"{display_name} is {cause}")
    if path.stat().st_size > MAX_PICKLE_BYTES:
        raise UserError(f"{display_name} is {_OVER_SIZE_LIMIT}")
    try:
        content = _unpickle_file(path)
        images = _build_array(content["features"])
        labels = _build_array(content["labels"]).ravel()
    except (pickle.UnpicklingError, EOFError) as error:
        raise UserError(f"cannot read {display_name}: {error}") from None
    except (KeyError, TypeError, ValueError, AttributeError, IndexError, MemoryError, OverflowError):
        raise UserError(f"cannot read {display_name}: {_EXPECTED_CONTENT}") from None
    if images.dtype != np.uint8 or images.shape[3:] != (3,) or len(labels) != len(images) or not images.size:
        raise UserError(
            f"{display_name} contains {images.dtype} {images.shape} and {len(labels)} labels; {_EXPECTED_CONTENT}"
        )
    if len(labels) > MAX_PICKLE_IMAGES:
        raise UserError(
            f"{display_name} has {len(labels):,} images, over the limit of {MAX_PICKLE_IMAGES:,} for a pickle"
        )
    invalid_labels = labels[labels != np.abs(np.round(labels))]
    if invalid_labels.size:
        raise UserError(f"{display_name} has labels that are not non-negative integers, such as {invalid_labels[0]}")
    return images, labels.astype(np.int64)


def _unpickle_file(path: Path) -> Any:
    with path.open("rb") as file:
        if next(islice(pickletools.genops(file), _MAX_OPCODES, None), None):
            raise pickle.UnpicklingError("it has millions of separate values; save them as NumPy arrays")
        file.seek(0)
        return _RestrictedUnpickler(file, encoding="latin1").load()


def _build_array(value: Any) -> NDArray[Any]:
    """Converts a _ConstructorStub, or a list of stubs or integers, to a numeric array."""
    if isinstance(value, list):
        items = [_build_array(item) if isinstance(item, _ConstructorStub) else np.int64(int(item)) for item in value]
        # A list can reference one array many times.
        if sum(item.nbytes for item in items) > MAX_PICKLE_BYTES:
            raise pickle.UnpicklingError(f"it is {_OVER_SIZE_LIMIT}")
        return np.array(items)
    if value.state:
        _, shape, dtype_stub, is_fortran, data = value.state
    else:
        data, dtype_stub, shape, order = value.arguments
        is_fortran = order == "F"
    dtype = np.dtype(str(dtype_stub.arguments[0])).newbyteorder(dtype_stub.state[1])
    if isinstance(data, str):
        data = data.encode("latin1")
    if dtype.kind not in "uif":
        raise pickle.UnpicklingError(f"it contains an array of {dtype}, and only arrays of numbers are allowed")
    return np.frombuffer(data, dtype, math.prod(shape)).reshape(shape, order="F" if is_fortran else "C")

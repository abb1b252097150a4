"""Converts between arrays and the JSON of TF Serving's REST API, in its row format and its columnar format.

Every function raises ValueError for input that it cannot convert.
"""

import base64
import binascii
import json
import math
import reprlib
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from serving.limits import GIL_STEP_BYTES, count_occurrences

# In a request or a response. As a Python object, a value takes many times the memory of its text.
MAX_JSON_VALUES = 2_000_000

_BASE64_KEY = "b64"
# A string output with this suffix is written in base64.
_BYTES_OUTPUT_SUFFIX = "_bytes"
_MAX_RANK = 32
# The JSON types that each kind of NumPy dtype accepts. The kind of a string tensor is "O".
_JSON_TYPES = {"O": (str,), "f": (int, float), "i": (int,), "u": (int,), "b": (bool,)}
# The significant digits that identify any float, by its size in bytes.
_MAX_DIGITS = {4: 9, 8: 17}


def parse_document(body: bytes) -> dict[str, Any]:
    """Parses the body of a predict request, and validates its top-level keys."""
    if not body:
        raise ValueError("JSON Parse error: The document is empty")
    # Every value but the outermost follows one of these characters, and base64 has none of them.
    if sum(count_occurrences(body, separator) for separator in (b",", b"[", b":")) > MAX_JSON_VALUES:
        raise ValueError(f"A JSON request may have at most {MAX_JSON_VALUES} values; use gRPC")
    try:
        document = msgspec.json.decode(body)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ValueError(f"JSON Parse error: {error}") from None
    if not isinstance(document, dict):
        raise ValueError(f"JSON Value: {reprlib.repr(document)} Is not object")
    if not isinstance(signature := document.get("signature_name", ""), str):
        raise ValueError(f"'signature_name' key must be a string value; got {reprlib.repr(signature)}")
    if "instances" in document and "inputs" in document:
        raise ValueError("Not formatted correctly expecting only one of 'inputs' or 'instances' keys to exist")
    if "instances" not in document and "inputs" not in document:
        raise ValueError("Missing 'inputs' or 'instances' key")
    return document


def read_inputs(document: dict[str, Any], dtypes: Mapping[str, np.dtype[Any]]) -> dict[str, NDArray[Any]]:
    """Returns an array for each input in `dtypes`, from the result of `parse_document`."""
    if "instances" in document:
        columns = _transpose_instances(document["instances"], list(dtypes))
    else:
        columns = _name_inputs(document["inputs"], list(dtypes))
    for name in dtypes:
        if name not in columns:
            raise ValueError(f"Missing named input: {name} in 'inputs' object.")
    return {name: _read_tensor(columns[name], dtype) for name, dtype in dtypes.items()}


def format_outputs(outputs: Mapping[str, NDArray[Any]], is_row_format: bool) -> str:
    """Returns a response with `predictions`, which has an item for each row of `outputs`, or else with `outputs`."""
    value_count = sum(values.size for values in outputs.values())
    if value_count > MAX_JSON_VALUES:
        raise ValueError(f"A JSON response may have at most {MAX_JSON_VALUES} values; got {value_count}. Use gRPC")
    if not is_row_format:
        return f'{{"outputs": {_format_named_tensors(outputs)}}}'
    batch_size = None
    for name, values in outputs.items():
        if values.ndim == 0:
            raise ValueError(f"Tensor name: {name} has no shape information")
        if batch_size not in (None, len(values)):
            raise ValueError(f"Tensor name: {name} has inconsistent batch size: {len(values)} expecting: {batch_size}")
        batch_size = len(values)
    rows = ({name: values[index, ...] for name, values in outputs.items()} for index in range(batch_size or 0))
    return f'{{"predictions": [{", ".join(map(_format_named_tensors, rows))}]}}'


def _is_base64_object(value: Any) -> bool:
    return isinstance(value, dict) and len(value) == 1 and isinstance(value.get(_BASE64_KEY), str)


def _has_input_names(value: Any) -> bool:
    return isinstance(value, dict) and not _is_base64_object(value)


def _name_inputs(value: Any, input_names: list[str]) -> dict[str, Any]:
    """Returns `value` by input name. A request may omit the name of a signature's only input."""
    if _has_input_names(value):
        return value
    if len(input_names) > 1:
        raise ValueError(f"Expecting an object with the inputs {sorted(input_names)}; got {reprlib.repr(value)}")
    return {input_names[0]: value}


def _transpose_instances(instances: Any, input_names: list[str]) -> dict[str, list[Any]]:
    if not isinstance(instances, list):
        raise ValueError(f"Expecting 'instances' to be an list/array; got {reprlib.repr(instances)}")
    if not instances:
        raise ValueError("No values in 'instances' array")
    columns: dict[str, list[Any]] = {name: [] for name in input_names}
    for index, instance in enumerate(instances):
        if _has_input_names(instance) != _has_input_names(instances[0]):
            raise ValueError(f"Expecting input names in every item of 'instances' or in none; item {index} differs")
        values = _name_inputs(instance, input_names)
        if values.keys() != columns.keys():
            raise ValueError(
                f"Failed to process element: {index} of 'instances' list. JSON object: {reprlib.repr(instance)} "
                f"keys must be equal to: {','.join(sorted(input_names))}"
            )
        for name, value in values.items():
            columns[name].append(value)
    return columns


def _read_tensor(value: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    shape: list[int] = []
    items = [value]
    while items and isinstance(items[0], list):
        size = len(items[0])
        if not all(isinstance(item, list) and len(item) == size for item in items):
            raise ValueError(f"Encountered list at unexpected size at level: {len(shape)} expected size: {size}")
        if len(shape) == _MAX_RANK:
            raise ValueError(f"A tensor may have at most {_MAX_RANK} dimensions")
        shape.append(size)
        items = [child for item in items for child in item]
    try:
        return np.array([_read_scalar(item, dtype) for item in items], dtype).reshape(shape)
    except OverflowError as error:
        raise ValueError(f"A JSON value is not of expected type: {dtype.name} ({error})") from None


def _read_scalar(value: Any, dtype: np.dtype[Any]) -> Any:
    if dtype.kind == "O" and isinstance(value, dict):
        if not _is_base64_object(value):
            raise ValueError(f"JSON Value: {reprlib.repr(value)} not formatted correctly for base64 data")
        return _decode_base64(value[_BASE64_KEY])
    if type(value) not in _JSON_TYPES.get(dtype.kind, ()):
        type_name = "string" if dtype.kind == "O" else dtype.name
        raise ValueError(f"JSON Value: {reprlib.repr(value)} is not of expected type: {type_name}")
    return value.encode() if isinstance(value, str) else value


def _decode_base64(text: str) -> bytes:
    """Like TF Serving, this skips whitespace and requires no padding, but rejects any other character."""
    parts = []
    remainder = b""
    try:
        for start in range(0, len(text), GIL_STEP_BYTES):
            encoded = remainder + text[start : start + GIL_STEP_BYTES].encode().translate(None, b" \t\n\v\f\r")
            # The last group of four characters is held back, because only the last one of `text` may have padding.
            end = max(0, len(encoded) - 1) // 4 * 4
            if b"=" in encoded[:end]:
                raise binascii.Error("padding before the end")
            parts.append(binascii.a2b_base64(encoded[:end], strict_mode=True))
            remainder = encoded[end:]
        padding = b"" if b"=" in remainder else b"=" * (-len(remainder) % 4)
        parts.append(binascii.a2b_base64(remainder + padding, strict_mode=True))
    except binascii.Error as error:
        raise ValueError(f"Unable to base64 decode: {error}") from None
    return b"".join(parts)


def _format_named_tensors(tensors: Mapping[str, NDArray[Any]]) -> str:
    """Returns an object with each of `tensors`, or the bare value of the only one."""
    texts = {name: _format_tensor(values, name.endswith(_BYTES_OUTPUT_SUFFIX)) for name, values in tensors.items()}
    if len(texts) == 1:
        return next(iter(texts.values()))
    return "{" + ", ".join(f"{json.dumps(name)}: {text}" for name, text in texts.items()) + "}"


def _format_tensor(values: NDArray[Any], is_base64: bool) -> str:
    if values.ndim > 1:
        return f"[{', '.join(_format_tensor(row, is_base64) for row in values)}]"
    texts = (_format_scalar(value, values.dtype, is_base64) for value in values.ravel().tolist())
    return f"[{', '.join(texts)}]" if values.ndim else next(texts)


def _format_scalar(value: Any, dtype: np.dtype[Any], is_base64: bool) -> str:
    if isinstance(value, bytes):
        if is_base64:
            return json.dumps({_BASE64_KEY: base64.b64encode(value).decode()})
        return json.dumps(value.decode(errors="replace"), ensure_ascii=False)
    if not (isinstance(value, float) and math.isfinite(value)):
        return json.dumps(value)  # This writes NaN and Infinity as TF Serving does.
    # TF Serving writes 6 digits if they identify the value, and never a float that looks like an integer.
    text = f"{value:g}"
    if float(dtype.type(text)) != value:
        text = f"{value:.{_MAX_DIGITS.get(dtype.itemsize, 9)}g}"
    return text if "." in text or "e" in text else f"{text}.0"

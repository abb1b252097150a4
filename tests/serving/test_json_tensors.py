"""Tests the REST API's JSON formats, for values that the shipped models do not take or return."""

import base64

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from serving.limits import GIL_STEP_BYTES, JPEG_SCAN_MARKER, count_occurrences
from serving.server.json_tensors import MAX_JSON_VALUES, format_outputs, parse_document, read_inputs
from tests.support import assert_within_budget

STRING_INPUT = {"image": np.dtype(object)}


def format_column(values, dtype, name="value"):
    return format_outputs({name: np.array(values, dtype)}, is_row_format=False).removeprefix('{"outputs": ')[:-1]


def decode_base64(text):
    return read_inputs({"inputs": {"b64": text}}, STRING_INPUT)["image"].item()


def test_floats_have_tf_servings_format():
    values = [0.2, 1, 9000000, 0.00003, 555557.5, 1 / 3, 16777216, np.nan, np.inf, -np.inf]
    expected = "[0.2, 1.0, 9e+06, 3e-05, 555557.5, 0.333333343, 16777216.0, NaN, Infinity, -Infinity]"
    assert format_column(values, np.float32) == expected


@given(st.floats(width=32, allow_nan=False))
def test_float32_survives_formatting(value):
    assert np.float32(format_column(value, np.float32)) == value


def test_strings_are_utf8_unless_the_name_ends_with_bytes():
    assert format_column(['Straße "1"'.encode()], object) == r'["Straße \"1\""]'
    assert format_column([b"\xff"], object, "mask_bytes") == '[{"b64": "/w=="}]'


def test_rows_have_names_only_for_several_outputs():
    outputs = {"a": np.array([[1, 2], [3, 4]])}
    assert format_outputs(outputs, is_row_format=True) == '{"predictions": [[1, 2], [3, 4]]}'
    outputs["b"] = np.array([True, False])
    expected = '{"predictions": [{"a": [1, 2], "b": true}, {"a": [3, 4], "b": false}]}'
    assert format_outputs(outputs, is_row_format=True) == expected


def test_several_inputs_require_names():
    dtypes = {"a": np.dtype("float32"), "b": np.dtype("int32")}
    inputs = read_inputs({"instances": [{"a": [1, 0.5], "b": 1}, {"a": [2, 3], "b": 2}]}, dtypes)
    assert {name: values.tolist() for name, values in inputs.items()} == {"a": [[1, 0.5], [2, 3]], "b": [1, 2]}
    with pytest.raises(ValueError, match="Expecting an object"):
        read_inputs({"instances": [1]}, dtypes)


@pytest.mark.parametrize("value", [0.5, True, "1", None, 2**31])
def test_integer_input_rejects_other_values(value):
    with pytest.raises(ValueError, match="not of expected type: int32"):
        read_inputs({"inputs": [value]}, {"a": np.dtype("int32")})


@pytest.mark.parametrize(
    "byte_count", [0, 1, 2, *range(GIL_STEP_BYTES * 3 // 4 - 2, GIL_STEP_BYTES * 3 // 4 + 2), 10**6]
)
@pytest.mark.parametrize("encode", [base64.b64encode, base64.encodebytes])
def test_base64_is_decoded_across_steps(byte_count, encode):
    data = np.random.default_rng(0).bytes(byte_count)
    text = encode(data).decode()
    assert decode_base64(text) == data
    assert decode_base64(text.replace("=", "")) == data


@pytest.mark.parametrize(
    "text", ["Y", "YQ=", "YQ==YQ==", "-_-_", "é", "A" * (GIL_STEP_BYTES - 6) + "==AAAAAAAA"], ids=len
)
def test_invalid_base64_is_rejected(text):
    with pytest.raises(ValueError, match="Unable to base64 decode"):
        decode_base64(text)


@pytest.mark.parametrize("offset", range(-3, 2))
def test_pattern_is_counted_once_at_a_step_boundary(offset):
    assert count_occurrences(bytes(GIL_STEP_BYTES + offset) + JPEG_SCAN_MARKER, JPEG_SCAN_MARKER) == 1


@pytest.mark.parametrize(
    ("item", "item_count", "message"),
    [(b"{},", MAX_JSON_VALUES, "at most 2000000 values"), (b"[", 100_000, "JSON Parse error")],
)
def test_excessive_document_is_rejected_in_bounded_memory_and_time(item, item_count, message):
    body = b'{"inputs": [' + item * item_count + b"0]}"
    with assert_within_budget(max_seconds=1, max_bytes=2**22), pytest.raises(ValueError, match=message):
        parse_document(body)


def test_excessive_response_is_rejected():
    with pytest.raises(ValueError, match="Use gRPC"):
        format_column(np.zeros(MAX_JSON_VALUES + 1), np.float32)

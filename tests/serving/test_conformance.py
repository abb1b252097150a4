"""Tests the behavior that any model server must have. `make conformance` runs them against a given server."""

import base64
import gzip
import json
import re

import grpc
import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import descriptor_pool, message_factory
from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from PIL import Image
from tensorflow_serving.apis import (
    get_model_metadata_pb2,
    get_model_status_pb2,
    model_service_pb2_grpc,
    predict_pb2,
    prediction_service_pb2_grpc,
)

from roadcraft.video import open_video_writer
from serving.client import Client
from tests.scenes import street
from tests.support import NO_ENTRY, ROOT, draw_no_entry_sign, encode_image, render_frame, send_http_request

pytestmark = pytest.mark.slow

FRAME = render_frame()
SIGN = encode_image(draw_no_entry_sign())
SIGN_JSON = {"b64": base64.b64encode(SIGN).decode()}
METRICS_PATH = re.search(r'path: "(.*)"', (ROOT / "serving/config/monitoring.config").read_text())[1]
TIMEOUT_SECONDS = 60


@pytest.fixture(scope="module")
def channel(server):
    with grpc.insecure_channel(server, [("grpc.enable_http_proxy", 0)]) as channel:
        yield channel


def call_predict(channel, model_spec, inputs, **request_fields):
    tensors = {name: tf.make_tensor_proto(value) for name, value in inputs.items()}
    request = predict_pb2.PredictRequest(model_spec=model_spec, inputs=tensors, **request_fields)
    return prediction_service_pb2_grpc.PredictionServiceStub(channel).Predict(request, timeout=TIMEOUT_SECONDS)


def get_model_status(channel, model_name):
    request = get_model_status_pb2.GetModelStatusRequest(model_spec={"name": model_name})
    return model_service_pb2_grpc.ModelServiceStub(channel).GetModelStatus(request, timeout=TIMEOUT_SECONDS)


def parse_outputs(response):
    return {name: tf.make_ndarray(tensor) for name, tensor in response.outputs.items()}


def test_steering_corrects_toward_the_road_center(channel):
    response = call_predict(channel, {"name": "steering"}, {"image": [render_frame(-1.5), render_frame(1.5)]})
    steering_from_left, steering_from_right = parse_outputs(response)["steering"]
    assert steering_from_left > steering_from_right + 0.15
    assert response.model_spec.version.value >= 1


def test_sign_batch_may_mix_sizes_and_formats(channel):
    images = [encode_image(draw_no_entry_sign(30)), encode_image(draw_no_entry_sign(700), "JPEG")]
    outputs = parse_outputs(call_predict(channel, {"name": "signs"}, {"image": images}))
    assert {name: (values.dtype.name, values.shape) for name, values in outputs.items()} == {
        "class_id": ("int64", (2,)),
        "label": ("object", (2,)),
        "confidence": ("float32", (2,)),
        "probabilities": ("float32", (2, 43)),
    }
    assert outputs["class_id"].tolist() == [NO_ENTRY] * 2
    assert outputs["label"][0] == b"No entry"


def test_output_filter_selects_outputs(channel):
    response = call_predict(channel, {"name": "signs"}, {"image": [FRAME]}, output_filter=["label"])
    assert list(response.outputs) == ["label"]


@pytest.mark.parametrize(
    ("model_spec", "request_fields", "expected_code"),
    [
        ({"name": "missing"}, {}, StatusCode.NOT_FOUND),
        ({"name": "steering", "version": {"value": 99999}}, {}, StatusCode.NOT_FOUND),
        ({"name": "steering", "signature_name": "other"}, {}, StatusCode.FAILED_PRECONDITION),
        (None, {}, StatusCode.INVALID_ARGUMENT),
        ({"name": "steering", "version_label": "stable"}, {}, StatusCode.INVALID_ARGUMENT),
        ({"name": "steering"}, {"output_filter": ["other"]}, StatusCode.INVALID_ARGUMENT),
    ],
    ids=["model", "version", "signature", "no_model_spec", "version_label", "output_filter"],
)
def test_status_code_for_an_unknown_target(channel, model_spec, request_fields, expected_code):
    with pytest.raises(grpc.RpcError) as raised:
        call_predict(channel, model_spec, {"image": [FRAME]}, **request_fields)
    assert raised.value.code() == expected_code


@pytest.mark.parametrize("model_name", ["steering", "signs"])
@pytest.mark.parametrize(
    "inputs",
    [
        pytest.param({"other": [FRAME]}, id="wrong_name"),
        pytest.param({"image": [FRAME], "other": [FRAME]}, id="extra_input"),
        pytest.param({"image": [1.0]}, id="wrong_dtype"),
        pytest.param({"image": FRAME}, id="rank_0"),
        pytest.param({"image": [[FRAME]]}, id="rank_2"),
        pytest.param({"image": [b""]}, id="empty"),
        pytest.param({"image": [b"not an image"]}, id="undecodable"),
        pytest.param({"image": [FRAME[: len(FRAME) // 2]]}, id="truncated"),
        pytest.param({"image": [encode_image(Image.new("RGB", (16, 8)))] * 1025}, id="too_many"),
    ],
)
def test_invalid_inputs_return_invalid_argument(channel, model_name, inputs):
    with pytest.raises(grpc.RpcError) as raised:
        call_predict(channel, {"name": model_name}, inputs)
    assert raised.value.code() == StatusCode.INVALID_ARGUMENT


def test_metadata_describes_the_signature(channel):
    request = get_model_metadata_pb2.GetModelMetadataRequest(
        model_spec={"name": "steering"}, metadata_field=["signature_def"]
    )
    stub = prediction_service_pb2_grpc.PredictionServiceStub(channel)
    signatures = get_model_metadata_pb2.SignatureDefMap()
    stub.GetModelMetadata(request, timeout=TIMEOUT_SECONDS).metadata["signature_def"].Unpack(signatures)
    signature = signatures.signature_def["serving_default"]
    assert list(signature.inputs) == ["image"]
    assert sorted(signature.outputs) == ["path", "steering", "throttle"]
    assert [dimension.size for dimension in signature.inputs["image"].tensor_shape.dim] == [-1]


def test_status_of_a_loaded_model_is_available(channel):
    states = [status.state for status in get_model_status(channel, "signs").model_version_status]
    assert get_model_status_pb2.ModelVersionStatus.AVAILABLE in states


def test_status_of_an_unknown_model_is_not_found(channel):
    with pytest.raises(grpc.RpcError) as raised:
        get_model_status(channel, "missing")
    assert raised.value.code() == StatusCode.NOT_FOUND


def test_client_matches_the_official_stubs(channel, server):
    response = call_predict(channel, {"name": "signs"}, {"image": [FRAME, FRAME]})
    with Client(server) as client:
        prediction = client.predict("signs", [FRAME, FRAME], version=response.model_spec.version.value)
    assert prediction.outputs == {name: values.ravel().tolist() for name, values in parse_outputs(response).items()}


@pytest.mark.parametrize("service", ["", "ModelService", "PredictionService"])
def test_health_service_reports_serving(channel, service):
    response = health_pb2_grpc.HealthStub(channel).Check(
        health_pb2.HealthCheckRequest(service=service), TIMEOUT_SECONDS
    )
    assert response.status == health_pb2.HealthCheckResponse.SERVING


def test_health_of_an_unknown_service_is_not_found(channel):
    with pytest.raises(grpc.RpcError) as raised:
        health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service="other"), TIMEOUT_SECONDS)
    assert raised.value.code() == StatusCode.NOT_FOUND


def test_reflection_suffices_to_call_predict(channel):
    database = ProtoReflectionDescriptorDatabase(channel)
    pool = descriptor_pool.DescriptorPool(database)
    service_names = {"tensorflow.serving.PredictionService", "tensorflow.serving.ModelService"}
    assert service_names <= set(database.get_services())
    methods = {method.name: method for name in service_names for method in pool.FindServiceByName(name).methods}
    request_class = message_factory.GetMessageClass(methods["Predict"].input_type)
    response_class = message_factory.GetMessageClass(methods["Predict"].output_type)
    tensor = {"dtype": "DT_STRING", "tensor_shape": {"dim": [{"size": 1}]}, "string_val": [SIGN]}
    request = request_class(model_spec={"name": "signs"}, inputs={"image": tensor})
    predict = channel.unary_unary("/tensorflow.serving.PredictionService/Predict")
    response = response_class.FromString(predict(request.SerializeToString(), TIMEOUT_SECONDS))
    assert response.outputs["label"].string_val == [b"No entry"]


@pytest.mark.parametrize(
    "body",
    [
        pytest.param({"instances": [SIGN_JSON] * 2}, id="rows"),
        pytest.param({"instances": [{"image": SIGN_JSON}] * 2, "signature_name": ""}, id="named_rows"),
        pytest.param({"inputs": [SIGN_JSON] * 2}, id="columns"),
        pytest.param({"inputs": {"image": [SIGN_JSON] * 2}}, id="named_columns"),
    ],
)
def test_rest_prediction_equals_the_grpc_prediction(channel, rest_server, body):
    response = call_predict(channel, {"name": "signs"}, {"image": [SIGN] * 2})
    expected = parse_outputs(response)
    path = f"/v1/models/signs/versions/{response.model_spec.version.value}:predict"
    status, document = send_http_request(rest_server, path, body)
    assert status == 200
    if "instances" in body:
        outputs = {name: [row[name] for row in document["predictions"]] for name in document["predictions"][0]}
    else:
        outputs = document["outputs"]
    assert outputs.keys() == expected.keys()
    assert outputs["label"] == ["No entry"] * 2
    assert outputs["class_id"] == [NO_ENTRY] * 2
    assert np.array(outputs["probabilities"], np.float32).tolist() == expected["probabilities"].tolist()


def test_rest_returns_outputs_without_a_batch_axis_only_as_columns(rest_server):
    path = "/v1/models/signs:predict"
    _, document = send_http_request(rest_server, path, {"signature_name": "ranking", "inputs": [SIGN_JSON]})
    shapes = {name: np.shape(values) for name, values in document["outputs"].items()}
    assert shapes == {"probabilities": (1, 43), "class_names": (43,), "sure_above": (1,)}
    status, document = send_http_request(rest_server, path, {"signature_name": "ranking", "instances": [SIGN_JSON]})
    assert status == 400
    assert "inconsistent batch size" in document["error"]


def test_rest_accepts_gzip_and_wrapped_unpadded_base64(rest_server):
    body = json.dumps({"instances": [{"b64": base64.encodebytes(SIGN).decode().rstrip("=\n")}]}).encode()
    headers = {"Content-Encoding": "gzip"}
    _, document = send_http_request(rest_server, "/v1/models/signs:predict", gzip.compress(body), headers)
    assert document["predictions"][0]["class_id"] == NO_ENTRY


@pytest.mark.parametrize(
    ("body", "expected_text"),
    [
        (b"", "The document is empty"),
        (b'{"instances": [', "JSON Parse error"),
        ([], "Is not object"),
        ({}, "Missing 'inputs' or 'instances' key"),
        ({"instances": ["a"], "inputs": ["a"]}, "only one of 'inputs' or 'instances'"),
        ({"instances": "a"}, "Expecting 'instances' to be an list/array"),
        ({"instances": []}, "No values in 'instances' array"),
        ({"instances": [1]}, "is not of expected type: string"),
        ({"instances": [{"b64": "a*b="}]}, "Unable to base64 decode"),
        ({"instances": [{"other": "a"}]}, "Failed to process element: 0"),
        ({"instances": [{"b64": "YQ=="}]}, "must be a JPEG or a PNG"),
        ({"inputs": {"other": ["a"]}}, "Missing named input: image"),
        ({"inputs": [["a"], ["b", "c"]]}, "Encountered list at unexpected size"),
        ({"inputs": ["a"], "signature_name": 1}, "'signature_name' key must be a string value"),
        ({"inputs": ["a"], "signature_name": "other"}, 'Serving signature name: "other" not found'),
    ],
)
def test_rest_rejects_an_invalid_body(rest_server, body, expected_text):
    status, document = send_http_request(rest_server, "/v1/models/signs:predict", body)
    assert status == 400
    assert expected_text in document["error"]


@pytest.mark.parametrize(
    ("path", "expected_status", "expected_error"),
    [
        ("/v1/models/missing:predict", 404, "Servable not found for request: Latest(missing)"),
        ("/v1/models/signs/versions/99999:predict", 404, "Servable not found for request: Specific(signs, 99999)"),
        ("/v1/models/signs/labels/other:predict", 400, "Unrecognized servable version label: other"),
        ("/v1/models/signs:other", 400, "Malformed request: GET /v1/models/signs:other"),
        ("/v1/models/my%20car", 404, "Could not find any versions of model my car"),
        ("/v1/models/signs/versions/99999", 404, "Could not find version 99999 of model signs"),
        ("/v1/models/missing/metadata", 404, "Servable not found for request: Latest(missing)"),
        ("/v1/models", 400, "Missing model name in request."),
    ],
)
def test_rest_error_for_an_unknown_target(rest_server, path, expected_status, expected_error):
    body = {"instances": [SIGN_JSON]} if path.endswith(":predict") else None
    status, response = send_http_request(rest_server, path, body)
    assert status == expected_status
    assert response == {"error": expected_error}


def test_rest_status_and_metadata(rest_server):
    _, metadata = send_http_request(rest_server, "/v1/models/signs/metadata")
    version = metadata["model_spec"]["version"]
    assert metadata["model_spec"] == {"name": "signs", "signature_name": "", "version": str(int(version))}
    image_info = metadata["metadata"]["signature_def"]["signature_def"]["serving_default"]["inputs"]["image"]
    assert image_info["dtype"] == "DT_STRING"
    assert image_info["tensor_shape"] == {"dim": [{"size": "-1", "name": ""}], "unknown_rank": False}

    expected = {"version": version, "state": "AVAILABLE", "status": {"error_code": "OK", "error_message": ""}}
    response = send_http_request(rest_server, f"/v1/models/signs/versions/{version}")
    assert response == (200, {"model_version_status": [expected]})


def test_metrics_count_and_time_the_requests_of_both_apis(channel, rest_server):
    def read_samples():
        _, page = send_http_request(rest_server, METRICS_PATH)
        samples = re.findall(r"^:tensorflow:serving:(\S+) (\S+)$", page, re.MULTILINE)
        return {name: float(value) for name, value in samples}

    initial_samples = read_samples()
    call_predict(channel, {"name": "signs"}, {"image": [SIGN]})
    send_http_request(rest_server, "/v1/models/signs:predict", {"instances": [SIGN_JSON]})
    send_http_request(rest_server, "/v1/models/signs:predict", {"instances": [1]})
    increments = {name: value - initial_samples.get(name, 0) for name, value in read_samples().items()}

    grpc_labels = 'model_name="signs",API="Predict",entrypoint="GRPC"'
    assert increments['request_count{model_name="signs",status="OK"}'] == 2
    assert increments['request_count{model_name="signs",status="INVALID_ARGUMENT"}'] == 1
    assert increments['request_latency_count{model_name="signs",API="predict",entrypoint="REST"}'] == 1
    assert increments['runtime_latency_count{model_name="signs",API="Predict",runtime="TF1"}'] == 2
    assert increments[f'request_latency_bucket{{{grpc_labels},le="32.4"}}'] == 0
    assert increments[f'request_latency_bucket{{{grpc_labels},le="+Inf"}}'] == 1
    assert increments[f"request_latency_sum{{{grpc_labels}}}"] > 100  # microseconds


@pytest.mark.parametrize(("page", "example_count"), [("signs", 2), ("scenes", 1)])
def test_documentation_examples_run(server, tmp_path, monkeypatch, capsys, page, example_count):
    draw_no_entry_sign().save(tmp_path / "sign.jpg")
    scene = street((320, 200), (200, 50, 240, 90))
    scene.save(tmp_path / "street.jpg")
    with open_video_writer(tmp_path / "drive.mp4", scene.size, 1) as write_frame:
        write_frame(np.asarray(scene)[..., ::-1].copy())
    monkeypatch.chdir(tmp_path)
    examples = re.findall(r"```python\n(.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.DOTALL)
    assert len(examples) == example_count
    for example in examples:
        exec(example.replace("127.0.0.1:8500", server), {})
        assert "No entry" in capsys.readouterr().out

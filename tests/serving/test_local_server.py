"""Tests what the conformance tests cannot: the local server's model config and its own limits."""

import base64
import gzip
import socket

import pytest

from roadcraft.errors import UserError
from serving.client import MAX_MESSAGE_BYTES
from serving.server.core import ServerCore
from serving.server.model_config import ModelConfigs
from serving.server.rest_api import RestServer
from serving.server.watcher import ModelWatcher
from tests.support import ROOT, render_frame, send_http_request, write_constant_model

PREDICT_PATH = "/v1/models/car:predict"


def read_model_configs(directory, settings):
    path = directory / "models.config"
    path.write_text(f'model_config_list {{ config {{ name: "car" {settings} }} }}')
    return ModelConfigs(path)


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    """A REST server in this process, with versions 1 and 2 of a model that has three."""
    directory = tmp_path_factory.mktemp("exports")
    for version in (1, 2):
        write_constant_model(directory / f"car/{version}", version / 10)
    (directory / "car/3").mkdir()
    settings = """
        model_version_policy { specific { versions: 1 versions: 2 } }
        version_labels { key: "stable" value: 1 }
    """
    watcher = ModelWatcher(directory, read_model_configs(directory, settings))
    watcher.sync_models()
    server = RestServer(ServerCore(watcher), "127.0.0.1", 0)
    with server:
        yield f"127.0.0.1:{server.port}"


@pytest.mark.slow
@pytest.mark.parametrize(("selector", "expected"), [("", 0.2), ("/versions/1", 0.1), ("/labels/stable", 0.1)])
def test_request_selects_a_version_by_number_or_label(address, selector, expected):
    body = {"instances": [{"b64": base64.b64encode(render_frame()).decode()}]}
    assert send_http_request(address, f"/v1/models/car{selector}:predict", body) == (200, {"predictions": [expected]})


@pytest.mark.slow
def test_status_lists_only_the_selected_versions(address):
    _, document = send_http_request(address, "/v1/models/car")
    assert [status["version"] for status in document["model_version_status"]] == ["2", "1"]


@pytest.mark.parametrize(
    ("policy", "expected"), [("", [10]), ("latest { num_versions: 2 }", [2, 10]), ("all {}", [1, 2, 10])]
)
def test_version_policy_applies_to_its_model_only(tmp_path, policy, expected):
    configs = read_model_configs(tmp_path, f"model_version_policy {{ {policy} }}")
    assert configs.select_versions("car", [1, 2, 10]) == expected
    assert configs.select_versions("other", [1, 2, 10]) == [10]


def test_shipped_model_config_serves_the_latest_version():
    assert ModelConfigs(ROOT / "serving/config/models.config").select_versions("signs", [1, 2]) == [2]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("unknown_field: 1", "not a model config file: .*unknown_field"),
        ('model_version_policy { specific { versions: 1 } } version_labels { key: "a" value: 2 }', "version 2"),
    ],
)
def test_invalid_model_config_is_rejected(tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        read_model_configs(tmp_path, settings)


@pytest.mark.slow
def test_oversized_body_is_rejected_before_it_is_sent(address):
    status, document = send_http_request(address, PREDICT_PATH, b"", {"Content-Length": str(MAX_MESSAGE_BYTES + 1)})
    assert status == 413
    assert str(MAX_MESSAGE_BYTES) in document["error"]


def test_size_limit_applies_after_decompression(tmp_path, monkeypatch):
    monkeypatch.setattr("serving.server.rest_api.MAX_MESSAGE_BYTES", 10_000)
    server = RestServer(ServerCore(ModelWatcher(tmp_path)), "127.0.0.1", 0)
    with server:
        body = gzip.compress(bytes(10**6))
        status, _ = send_http_request(f"127.0.0.1:{server.port}", PREDICT_PATH, body, {"Content-Encoding": "gzip"})
    assert status == 413


@pytest.mark.slow
def test_metrics_have_no_series_for_each_unknown_model(address):
    send_http_request(address, "/v1/models/missing")
    _, page = send_http_request(address, "/metrics")
    assert 'request_count{model_name="__unknown__",status="NOT_FOUND"} 1' in page
    assert "missing" not in page


def test_port_in_use_is_reported(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener, pytest.raises(UserError, match="--rest_api_port"):
        RestServer(ServerCore(ModelWatcher(tmp_path)), "127.0.0.1", listener.getsockname()[1])

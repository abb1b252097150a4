"""Tests the parts of the Docker Compose deployment that do not need Docker."""

import http.server
import shutil
import socket
import subprocess
import threading
import time
import tomllib
from pathlib import Path

import pytest
import yaml
from google.protobuf import text_format
from tensorflow_serving.config import model_server_config_pb2

from tests.support import EXPORTS, ROOT, WINDOWS, wait_until

SERVICES = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]

requires_bash = pytest.mark.skipif(WINDOWS, reason="requires bash, which TF Serving's image has")


def get_host_path(container_path):
    for volume in SERVICES["serving"]["volumes"]:
        source, target, mode = volume.split(":")
        if container_path.startswith(target + "/"):
            assert mode == "ro"
            return ROOT / source / container_path.removeprefix(target + "/")
    raise AssertionError(f"{container_path} is not mounted")


def read_model_configs(path):
    return text_format.Parse(path.read_text(), model_server_config_pb2.ModelServerConfig()).model_config_list.config


def test_model_config_is_valid_and_refers_to_the_shipped_models():
    flags = dict(flag.split("=") for flag in SERVICES["serving"]["command"])
    configs = read_model_configs(get_host_path(flags["--model_config_file"]))
    directories = {config.name: get_host_path(config.base_path) for config in configs}
    assert directories == {name: EXPORTS / name for name in ("steering", "signs", "scenes")}
    assert all((directory / "1/saved_model.pb").is_file() for directory in directories.values())
    assert "enable: true" in get_host_path(flags["--monitoring_config_file"]).read_text()
    assert flags["--enable_grpc_healthcheck_service"] == "true"


@pytest.mark.slow
@requires_bash
def test_entrypoint_configures_every_model_with_a_version_once_the_server_listens(tmp_path):
    config_path = tmp_path / "models.config"
    config_path.write_text(get_host_path("/config/models.config").read_text().replace('"/models/', f'"{tmp_path}/'))
    for version in ("steering/1", "signs/3", "scenes/1.bak", "my car/2", 'invalid"name/1'):
        (tmp_path / version).mkdir(parents=True)
    shell, script, _ = SERVICES["serving"]["entrypoint"]
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = str(listener.getsockname()[1])
        fake_server = [shell, "-c", 'echo "$@"; read', "server", f"--port={port}", f"--model_config_file={config_path}"]
        with subprocess.Popen(
            [shell, get_host_path(script), *fake_server], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        ) as process:
            flags = dict(flag.split("=") for flag in process.stdout.readline().split())

            def list_configured_models():
                return [config.name for config in read_model_configs(Path(flags["--model_config_file"]))]

            assert flags["--port"] == port
            # TF Serving exits if a model of its first config is corrupt.
            time.sleep(0.3)
            assert list_configured_models() == []
            listener.listen()
            assert wait_until(list_configured_models) == ["steering", "signs", "my car"]
            for version in ("scenes/1", "car/1"):
                (tmp_path / version).mkdir(parents=True)
            wait_until(lambda: list_configured_models() == ["steering", "signs", "scenes", "car", "my car"])


def test_ports_are_published_on_loopback_only():
    assert {port.split(":")[0] for service in SERVICES.values() for port in service["ports"]} == {"127.0.0.1"}


def test_tf_serving_version_matches_the_tensorflow_dependency():
    minor_version = SERVICES["serving"]["image"].split(":")[1].rpartition(".")[0]
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert any(dependency.startswith(f"tensorflow>={minor_version},<") for dependency in dependencies)


@pytest.mark.slow
@requires_bash
@pytest.mark.parametrize(("state", "is_healthy"), [("AVAILABLE", True), ("LOADING", False), ("UNAVAILABLE", False)])
def test_health_check_passes_only_for_an_available_model(state, is_healthy):
    class StatusHandler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(f'{{"state": "{state if self.path == "/v1/models/steering" else ""}"}}'.encode())

    with http.server.HTTPServer(("127.0.0.1", 0), StatusHandler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        _, *arguments = SERVICES["serving"]["healthcheck"]["test"]
        command = [argument.replace("8501", str(server.server_port)) for argument in arguments]
        assert (subprocess.run(command, timeout=30).returncode == 0) == is_healthy


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("docker-compose"), reason="docker-compose is not installed")
def test_docker_compose_accepts_the_file():
    result = subprocess.run(["docker-compose", "config"], cwd=ROOT, capture_output=True, check=True)
    assert yaml.safe_load(result.stdout)["services"]["bridge"]["command"] == ["--server=serving:8500"]

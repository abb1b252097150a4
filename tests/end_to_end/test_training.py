"""`pipeline.train` as a user runs it: in its own process, through interruptions, failures and distribution."""

import contextlib
import html
import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys

import pytest

from pipeline.tasks import jobs
from pipeline.tasks.registry import parse_recipe
from roadcraft.concurrency import ServiceProcess
from serving import repository
from serving.card import read_card
from tests.support import EXPORTS, MARKUP, ROOT, WINDOWS, interrupt_process, run_module, start_module, wait_until

pytestmark = pytest.mark.slow
SHORT_EPOCH_FLAGS = ("--samples_per_epoch=1024", "--batch_size=32")


def list_versions(working_directory, task="steering"):
    return repository.list_versions(working_directory / "exports" / task)


def parse_printed_command(output, module):
    """Returns the module and the arguments of the command for `module` that `output` suggests."""
    command = re.search(f"^  python -m ({module} .*)", output, re.MULTILINE)[1]
    return [word.strip('"') for word in shlex.split(command, posix=not WINDOWS)]


def run_two_workers(flags, working_directory):
    """Trains on a cluster of two local processes, and returns each one's stdout."""
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        cluster = {"worker": [f"127.0.0.1:{listener.getsockname()[1]}" for listener in (first, second)]}
    workers = []
    for index in range(2):
        tf_config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
        workers.append(
            start_module("pipeline.train", *flags, cwd=working_directory, environment={"TF_CONFIG": tf_config})
        )
    try:
        outputs = [worker.communicate(timeout=300) for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert [worker.returncode for worker in workers] == [0, 0], outputs
    return [stdout for stdout, _ in outputs]


def install_wheel(directory):
    pip_install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip_install, "--no-compile", f"--target={directory}", ROOT], check=True, capture_output=True)
    return directory


def test_run_resumes_after_kill_and_ctrl_c_and_an_installed_wheel_completes_it_without_a_flagfile(laps, tmp_path):
    flags = (f"--data={laps}", *SHORT_EPOCH_FLAGS, "--epochs=12")
    for stop_process in (subprocess.Popen.kill, interrupt_process):
        process = start_module("pipeline.train", f"--flagfile={ROOT / 'steer.flags'}", *flags, cwd=tmp_path)
        wait_until(lambda process=process: process.stdout.readline().startswith("Epoch") or process.poll())
        stop_process(process)
        assert "Traceback" not in process.communicate()[1]
        assert list_versions(tmp_path) == {}

    site = install_wheel(tmp_path / "site")
    result = run_module("pipeline.train", *flags, "--memory_gb=3", cwd=tmp_path, environment={"PYTHONPATH": str(site)})
    assert list(site.glob("pipeline/training/__pycache__/trainer*"))
    assert result.stderr == ""
    assert result.returncode == 0
    assert "Resuming" in result.stdout
    assert "Epoch 2/" not in result.stdout
    assert "python -m bridge" in result.stdout.splitlines()[-1]

    [run_directory] = (tmp_path / "runs").iterdir()
    patterns = ("recipe.flags", "checkpoints/best.npz", "checkpoints/latest.npz", "tensorboard/events*", "report.html")
    for pattern in patterns:
        assert list(run_directory.glob(pattern)), pattern
    card = read_card(tmp_path / "exports/steering/1")
    assert len(card.history) == 12
    assert card.history[-1]["validation_loss"] < card.history[-1]["always_straight"]
    assert card.metrics["replay"]["mean_offset_metres"] < card.metrics["always_straight"]["mean_offset_metres"]


def test_custom_sign_model_is_rejected_then_served_published_and_evaluated(shapes, tmp_path):
    shutil.copytree(EXPORTS / "signs/1", tmp_path / "exports/signs/1")
    flags = (f"--flagfile={ROOT / 'signs.flags'}", f"--data={shapes}", *SHORT_EPOCH_FLAGS, "--epochs=3")
    flags += (f"--pictures={shapes / 'circle'}", f"--run_dir={tmp_path / 'my runs'}")
    home_variables = dict.fromkeys(("HOME", "USERPROFILE"), str(tmp_path))
    training = run_module("pipeline.train", *flags, cwd=tmp_path, environment=home_variables)
    assert training.stderr == ""
    assert training.returncode == 0
    assert "Not published, as it lacks 43 of the live model's 43 classes" in training.stdout
    assert list(list_versions(tmp_path, "signs")) == [1]

    [report] = tmp_path.glob("my runs/*/report.html")
    report_text = report.read_text("utf-8")
    assert html.escape(MARKUP) in report_text
    assert MARKUP not in report_text
    assert "This model was not published" in report_text
    assert "Live (signs/1)" not in report_text  # The two models have no validation set in common.
    assert not any(os.fsencode(tmp_path) in path.read_bytes() for path in report.parent.glob("export/*.*b"))
    assert tmp_path.name not in (report.parent / "export/card.json").read_text()

    *serve_command, port_flag = parse_printed_command(training.stdout, "serving.local")
    classify_command = parse_printed_command(training.stdout, "serving.classify")
    assert classify_command[-1].endswith(port_flag.removeprefix("--port="))
    with ServiceProcess(*serve_command) as server:
        result = run_module(classify_command[0], shapes / "circle/0.png", f"--server={server.address}", "--json")
    assert json.loads(result.stdout)["label"] == "circle"

    publish_command = parse_printed_command(training.stdout, "serving.versions")
    assert "Published" in run_module(*publish_command, cwd=tmp_path).stdout
    flags = ("--model=exports/signs", f"--data={shapes}", "--json", "--noreport")
    assert json.loads(run_module("pipeline.evaluate", *flags, cwd=tmp_path).stdout)["accuracy"] > 0.9


def test_two_workers_and_two_devices_match_a_single_device(laps, tmp_path):
    flags = (f"--data={laps}", *SHORT_EPOCH_FLAGS, "--epochs=6", "--nopretrained", "--force_publish")
    weight_digests = {re.search(r"weights: (\w+)", stdout)[1] for stdout in run_two_workers(flags, tmp_path)}
    assert len(weight_digests) == 1
    assert list(list_versions(tmp_path)) == [1]

    mirrored = run_module("tests.end_to_end.two_devices", *flags, cwd=tmp_path)
    assert "2 CPU replicas (MirroredStrategy)" in mirrored.stdout, mirrored.stderr
    with contextlib.chdir(tmp_path):
        jobs.train(parse_recipe(flags))

    cards = [read_card(path) for path in list_versions(tmp_path).values()]
    *distributed_histories, single_device_history = (card.history for card in cards)
    assert len(distributed_histories) == 2
    for history in distributed_histories:
        assert history[-1]["loss"] == pytest.approx(single_device_history[-1]["loss"], rel=0.3)
        assert history[-1]["loss"] < 0.6 * history[0]["loss"]
        assert history[-1]["validation_loss"] < history[-1]["always_straight"]
    for card in cards:
        assert card.metrics["always_straight"]["interventions"] > 0
        assert card.metrics["replay"]["interventions"] == 0

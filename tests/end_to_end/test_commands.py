"""The commands as a user runs them, each in its own process."""

import json
import os
import re
import shutil
import subprocess

import cv2
import numpy as np
import pytest

from roadcraft.concurrency import ServiceProcess
from tests.support import EXPORTS, ROOT, run_module

pytestmark = pytest.mark.slow
COMMANDS = [
    *(f"pipeline.{name}" for name in ("train", "describe", "evaluate", "export", "fetch", "mark")),
    *(f"pipeline.{name}" for name in ("video", "record", "drive", "demo", "dashboard")),
    *(f"serving.{name}" for name in ("local", "classify", "detect", "versions")),
    "bridge",
]
STEERING_EXPORT = EXPORTS / "steering/1"
# Loads report.html at a phone's width, and replaces its own body with what it measured.
PROBE_PAGE = """<iframe src="report.html" width="360" onload="const page = this.contentDocument;
    document.body.textContent = JSON.stringify({
        imageCount: page.images.length,
        brokenImageCount: [...page.images].filter(image => !image.naturalWidth).length,
        width: page.documentElement.scrollWidth,
        headerText: page.querySelector('header').textContent})"></iframe>"""
CHROMIUM_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --allow-file-access-from-files --dump-dom"
)


def read_log_rows(recording):
    return [line.split(",") for line in (recording / "driving_log.csv").read_text().splitlines()]


def read_video(path):
    """Returns the frame rate and the RGB frames of an MP4 that browsers can play, read by OpenCV's own FFmpeg."""
    capture = cv2.VideoCapture(str(path), cv2.CAP_FFMPEG)
    assert int(capture.get(cv2.CAP_PROP_FOURCC)).to_bytes(4, "little") in (b"h264", b"avc1")
    assert int(capture.get(cv2.CAP_PROP_CODEC_PIXEL_FORMAT)).to_bytes(4, "little") == b"I420"
    frames = []
    while (frame := capture.read()[1]) is not None:
        assert frame.shape == (240, 480, 3)
        frames.append(frame[..., ::-1])
    return capture.get(cv2.CAP_PROP_FPS), frames


def measure_report_in_browser(report_html, directory):
    (directory / "report.html").write_text(report_html)
    (directory / "probe.html").write_text(PROBE_PAGE)
    command = ["chromium", *CHROMIUM_FLAGS.split(), f"--user-data-dir={directory / 'profile'}"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        command.append("--no-sandbox")
    result = subprocess.run(
        [*command, (directory / "probe.html").as_uri()], capture_output=True, text=True, timeout=120
    )
    return json.loads(re.search(r"<body>(.*)</body>", result.stdout, re.DOTALL)[1])


@pytest.mark.parametrize("module", COMMANDS)
def test_help_lists_only_the_command_flags_without_importing_tensorflow(module):
    result = run_module(module, "--help", environment={"PYTHONPROFILEIMPORTTIME": "1"})
    assert result.returncode == 0
    assert "  --" in result.stdout
    assert "logtostderr" not in result.stdout
    assert not re.search(r"\| +(tensorflow|matplotlib)$", result.stderr, re.MULTILINE)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["pipeline.train", "--data=mistyped"], "'mistyped' does not exist"),
        (["pipeline.train", "--flagfile=none.flags"], "none.flags"),
        (["pipeline.train", "--epoch=3"], "epoch"),
        (["pipeline.train", "--sign_free=0.1"], "--sign_free is only for --task=signs"),
        (["pipeline.train", f"--flagfile={ROOT / 'signs.flags'}"], "pipeline.fetch gtsrb"),
        (["pipeline.train", "--task=signs", f"--data={ROOT / 'tests/releases/0.1.0/drive'}"], "recorded driving"),
        (["pipeline.train", "--data=."], "no driving_log.csv"),
        (["pipeline.describe"], "give --data"),
        (["pipeline.evaluate", "--model=nothing", "--data=builtin"], "no exported model"),
        (["pipeline.fetch", "mnist"], "udacity or gtsrb"),
        (["pipeline.record", "--first_circuit=999", "--circuits=2"], "where the test circuits start"),
        (["pipeline.video", "."], "nor frames"),
        (["serving.versions", "--rollback=steering"], "no versions"),
        (["bridge", "--speed=fast"], "speed"),
    ],
)
def test_user_error_is_one_line_with_its_cause(arguments, message, tmp_path):
    result = run_module(*arguments, cwd=tmp_path)
    assert result.returncode == 1
    assert result.stderr.count("\n") == 1, result.stderr
    assert message in result.stderr


def test_describe_json_matches_the_log(laps, tmp_path):
    rows = read_log_rows(laps)
    output = json.loads(run_module("pipeline.describe", f"--data={laps}", "--json", cwd=tmp_path).stdout)
    assert output["rows"] == len(rows)
    assert output["speed_mean"] == 30
    assert output["steering_mean"] == pytest.approx(np.mean([float(row[3]) for row in rows]))
    assert output["rig"]["horizon_row"] == 60.5
    assert output["steering_delay_seconds"] == pytest.approx(0, abs=0.05)
    assert "The rig" in (tmp_path / output["report"]).read_text("utf-8")


def test_negated_steering_is_reported_by_describe_and_rejected_by_train_and_evaluate(laps, tmp_path):
    recording = shutil.copytree(laps, tmp_path / "negated")
    lines = [",".join([*row[:3], str(-float(row[3])), *row[4:]]) + "\n" for row in read_log_rows(recording)]
    (recording / "driving_log.csv").write_text("".join(lines))
    description = run_module("pipeline.describe", "--data=negated", "--noreport", cwd=tmp_path).stdout
    assert re.match("You cannot train on this: .* sign is flipped", " ".join(description.split()))
    for arguments in (["pipeline.train"], ["pipeline.evaluate", f"--model={STEERING_EXPORT}"]):
        result = run_module(*arguments, "--data=negated", cwd=tmp_path)
        assert result.returncode == 1
        assert "sign is flipped" in result.stderr


def test_evaluate_compares_two_models_on_unseen_circuits(tmp_path):
    model_flag = f"--model={ROOT / 'tests/releases/0.1.0/exports/steering'},{STEERING_EXPORT}"
    result = run_module("pipeline.evaluate", model_flag, "--data=builtin", "--circuits=1", cwd=tmp_path)
    [row] = re.findall(r"^Road departures .*", result.stdout, re.MULTILINE)
    undertrained_departures, shipped_departures = map(int, re.findall(r"(\d+) in \S+ km", row))
    assert undertrained_departures > shipped_departures + 5


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_report_is_self_contained_fits_a_phone_and_escapes_names(laps, tmp_path):
    recording = shutil.copytree(laps, tmp_path / '<img src=x onerror="document.title=1">')
    quoted_path = str(recording).replace('"', '""')
    flags = (f"--model={STEERING_EXPORT}", f'--data="{quoted_path}"', "--json")
    result = run_module("pipeline.evaluate", *flags, cwd=tmp_path)
    report_html = (tmp_path / json.loads(result.stdout)["report"]).read_text()
    assert not re.search(r'(src|href)="(?!data:|#)', report_html)
    page = measure_report_in_browser(report_html, tmp_path)
    assert page["imageCount"] > 15
    assert page["brokenImageCount"] == 0
    assert page["width"] <= 360
    assert "&lt;img src=x onerror" in page["headerText"]


def test_video_of_a_directory_of_frames(laps, tmp_path):
    result = run_module("pipeline.video", laps / "IMG", "--fps", "48", f"--output={tmp_path / 'a.mp4'}")
    assert result.returncode == 0
    fps, frames = read_video(tmp_path / "a.mp4")
    assert fps == 48
    assert len(frames) == len(list(laps.glob("IMG/center*")))


def test_video_accepts_another_frame_shape_but_not_with_a_simulator_model(tmp_path):
    flags = ("--output=laps", "--hard", "--frame_size=120,160", "--circuits=1", "--laps=0.02")
    assert run_module("pipeline.record", *flags, cwd=tmp_path).returncode == 0
    assert run_module("pipeline.video", "laps", cwd=tmp_path).returncode == 0
    result = run_module("pipeline.video", "laps", f"--model={STEERING_EXPORT}", cwd=tmp_path)
    assert result.stderr.count("\n") == 1
    assert "frames of 320x160, against 160x120" in result.stderr


def test_video_of_a_replay_draws_the_predicted_path(laps, tmp_path):
    flags = (f"--data={laps}", f"--model={STEERING_EXPORT}", "--replay", "--saliency")
    run_module("pipeline.video", *flags, f"--output={tmp_path / 'a.mp4'}")
    fps, frames = read_video(tmp_path / "a.mp4")
    is_path_color = np.abs(frames[5][105:].astype(int) - (255, 160, 40)).max(axis=2) < 40
    assert fps == pytest.approx(10)
    assert is_path_color.sum() > 100


def test_demo_drives_through_the_bridge_and_writes_only_under_runs(tmp_path):
    result = run_module("pipeline.demo", "--circuits=3", "--epochs=1", "--laps=0.1", cwd=tmp_path)
    assert result.stderr == ""
    assert result.returncode == 0
    assert [path.name for path in tmp_path.iterdir()] == ["runs"]
    [run_directory] = (tmp_path / "runs").iterdir()
    _, frames = read_video(run_directory / "lap.mp4")
    assert len(frames) > 10
    assert "driven through the bridge" in (run_directory / "report.html").read_text()


def test_drive_connects_to_a_running_bridge(server):
    with ServiceProcess("bridge", f"--server={server}", "--deadline=20") as bridge:
        result = run_module("pipeline.drive", f"--port={bridge.port}", "--laps=0.03", "--delay=0.05", "--json")
    assert 3 < json.loads(result.stdout)["mean_speed"] < 20

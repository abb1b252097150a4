"""The dashboard's HTTP interface, attached to stubs, so that nothing imports TensorFlow."""

import base64
import json
import shutil
from contextlib import closing

import numpy as np
import pytest
import websocket
from msgspec.structs import replace

from pipeline.dashboard.app import Ports
from pipeline.dashboard.training_plans import plan_retraining
from pipeline.dashboard.workspace import compute_id
from pipeline.tasks.registry import parse_recipe
from pipeline.tasks.steering.data.marks import Mark, add_mark, list_marks
from pipeline.tasks.steering.data.reader import read_recordings
from roadcraft.errors import UserError
from serving.card import read_card, write_card
from tests.pipeline.dashboard.support import StubBridge, create_workspace, run_dashboard
from tests.pipeline.data.trees import compute_steering, make_image, make_tub_record, write_tub, write_zip
from tests.support import EXPORTS, WINDOWS, copy_steering_export, wait_until

pytestmark = pytest.mark.slow
needs_symlinks = pytest.mark.skipif(WINDOWS, reason="creating a symbolic link needs a privilege")


@pytest.fixture(scope="module")
def bridge():
    with StubBridge() as stub:
        yield stub


@pytest.fixture(scope="module")
def dashboard(tmp_path_factory, bridge):
    workspace = create_workspace(tmp_path_factory.mktemp("dashboard"))
    with (
        StubBridge() as server,
        run_dashboard(workspace, Ports(0, bridge.server_port, server.server_port)) as client,
    ):
        client.wait_for_service("bridge")
        yield client


@pytest.fixture
def tub(dashboard, tmp_path):
    """A tub in the workspace, with the records 0 to 9 and 15 to 39."""
    directory = dashboard.workspace.record_directory / tmp_path.name
    return write_tub(directory, [*map(make_tub_record, range(40))], deleted=range(10, 15))


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file() and "marks" not in path.name}


def set_excluded(dashboard, path, rows, lines, is_excluded=True):
    body = {"rows": rows, "lines": lines, "is_excluded": is_excluded}
    return dashboard.send(f"/api/recordings/{compute_id(path)}/marks", body)


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "example.test"},
        {"Host": "127.0.0.1.example.test:8400"},
        {"Host": "localhost:1@example.test"},
        {"Origin": "http://example.test"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
    ],
    ids=str,
)
def test_other_hosts_and_origins_are_refused(dashboard, tub, headers):
    assert dashboard.send("/api/status", headers=headers).status == 403
    body = {"rows": [0, 1], "lines": [0, 1], "is_excluded": True}
    assert dashboard.send(f"/api/recordings/{compute_id(tub)}/marks", body, headers).status == 403
    assert list_marks(tub) == []


def test_socket_refuses_another_origin(dashboard):
    with pytest.raises(websocket.WebSocketBadStatusException, match="403"):
        dashboard.connect_socket(origin="http://example.test")


def test_page_can_be_linked_to_but_not_framed(dashboard):
    response = dashboard.send("/", headers={"Sec-Fetch-Site": "cross-site"})
    assert response.status == 200
    assert "frame-ancestors 'none'" in response.headers["Content-Security-Policy"]


@pytest.mark.parametrize(
    "path",
    ["/static/..%2Fapp.py", "/static/../app.py", "/reports/..%2F..", "/api/recordings/%2Ftmp", "/api/jobs/1/file"],
)
def test_paths_and_unknown_ids_are_not_found(dashboard, path):
    response = dashboard.send(path)
    assert response.status == 404
    assert response.json["error"]


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("jobs/train", b"\xff{", "invalid request body"),
        ("jobs/train", {"data_ids": []}, "select at least one"),
        ("jobs/train", {"data_ids": ["builtin"], "network": "a.py:f"}, "unknown field `network`"),
        ("jobs/retrain", {"model_name": "../other"}, "--model_name takes"),
        ("jobs/retrain", {}, "take over and drive first"),
        ("signs", b"not an image", "not a"),
    ],
)
def test_invalid_request_has_a_message_and_starts_no_job(dashboard, path, body, message):
    response = dashboard.send(f"/api/{path}", body)
    assert response.status == 400
    assert message in response.json["error"]
    assert dashboard.call("status")["jobs"] == []


@needs_symlinks
def test_links_out_of_the_workspace_are_not_followed(dashboard, tub, tmp_path):
    outside_tub = shutil.copytree(tub, tmp_path / "outside")
    linked_tub = tub.with_name("linked")
    linked_tub.symlink_to(outside_tub)
    assert "outside the dashboard's directories" in dashboard.find_entry(linked_tub)["error"]
    assert set_excluded(dashboard, linked_tub, [0, 1], [0, 1]).status == 400

    (tub / "images/0_cam.jpg").unlink()
    (tub / "images/0_cam.jpg").symlink_to(outside_tub / "images/0_cam.jpg")
    assert dashboard.send(f"/api/recordings/{compute_id(tub)}/frames/0").status == 400
    (tub / "marks.jsonl").symlink_to(outside_tub / "marks.jsonl")
    assert set_excluded(dashboard, tub, [0, 1], [0, 1]).status == 400
    assert not (outside_tub / "marks.jsonl").exists()

    shutil.rmtree(tub / "images")
    (tub / "images").symlink_to(outside_tub / "images")
    assert "outside the dashboard's directories" in dashboard.find_entry(tub)["error"]


def test_report_is_sandboxed(dashboard):
    run = dashboard.workspace.run_directory / "describe-20200101-000000"
    run.mkdir(parents=True)
    (run / "report.html").write_text("<p>report")
    response = dashboard.send(f"/reports/{compute_id(run)}")
    assert response.content == b"<p>report"
    assert response.headers["Content-Security-Policy"].startswith("sandbox;")


@needs_symlinks
def test_report_that_links_out_of_the_workspace_is_not_served(dashboard, tmp_path):
    run = dashboard.workspace.run_directory / "describe-20200101-000001"
    run.mkdir(parents=True)
    (tmp_path / "private.txt").write_text("private")
    (run / "report.html").symlink_to(tmp_path / "private.txt")
    assert dashboard.send(f"/reports/{compute_id(run)}").status == 404


def test_tub_has_its_columns_and_frames(dashboard, tub):
    prefix = f"recordings/{dashboard.find_entry(tub)['id']}"
    names = dashboard.call(prefix)["column_names"]
    values = np.frombuffer(dashboard.send(f"/api/{prefix}/columns").content, "<f4").reshape(len(names), -1)
    columns = dict(zip(names, values, strict=True))
    lines = [*range(10), *range(15, 40)]
    assert columns["line"].tolist() == lines
    assert columns["steering"] == pytest.approx([*map(compute_steering, lines)])
    assert np.isnan(columns["speed"]).all()
    image = base64.b64decode(dashboard.call(f"{prefix}/frames/10")["image"])
    assert image == (tub / "images/15_cam.jpg").read_bytes()
    assert dashboard.send(f"/api/{prefix}/frames/35").status == 404


def test_marks_are_added_split_and_undone_without_changing_the_tub(dashboard, tub):
    original_files = read_files(tub)
    events = set_excluded(dashboard, tub, [5, 20], [5, 25]).json["events"]
    assert [(event["type"], event["first_row"], event["last_row"]) for event in events] == [("mark", 5, 20)]
    assert read_recordings([str(tub)]).line_number.tolist() == [*range(5), *range(26, 40)]

    set_excluded(dashboard, tub, [8, 11], [8, 16], is_excluded=False)
    assert list_marks(tub) == [Mark(5, 7), Mark(17, 25)]
    add_mark(tub, 30, 31, "from the command")
    undo_path = f"recordings/{compute_id(tub)}/undo"
    assert dashboard.call(undo_path, {})["can_undo"]
    assert list_marks(tub) == [Mark(5, 25), Mark(30, 31, "from the command")]
    assert not dashboard.call(undo_path, {})["can_undo"]
    assert list_marks(tub) == [Mark(30, 31, "from the command")]
    assert read_files(tub) == original_files


@pytest.mark.parametrize(
    ("rows", "lines", "message"),
    [([3, 2], [3, 2], "ascending"), ([0, 35], [0, 40], "from 0 to 34"), ([10, 11], [10, 11], "has changed")],
)
def test_invalid_range_marks_nothing(dashboard, tub, rows, lines, message):
    assert message in set_excluded(dashboard, tub, rows, lines).json["error"]
    assert list_marks(tub) == []


def test_rows_of_a_shuffled_log_are_marked_by_their_own_lines(dashboard, laps):
    recording = shutil.copytree(laps, dashboard.workspace.record_directory / "shuffled")
    log = recording / "driving_log.csv"
    lines = log.read_text().splitlines(keepends=True)
    log.write_text("".join(lines[::2] + lines[1::2]))
    line_numbers = read_recordings([str(recording)]).line_number.tolist()
    set_excluded(dashboard, recording, [2, 7], [line_numbers[2], line_numbers[7]])
    assert read_recordings([str(recording)]).line_number.tolist() == line_numbers[:2] + line_numbers[8:]


def test_archive_is_opened_and_marked(dashboard, tub):
    archive = write_zip(tub)
    assert dashboard.find_entry(archive)["format"] == "zip"
    assert dashboard.call(f"recordings/{compute_id(archive)}/frames/0")["image"]
    set_excluded(dashboard, archive, [0, 4], [0, 4])
    assert len(read_recordings([str(archive)])) == 30


def test_changed_recording_is_read_again(dashboard, laps):
    recording = shutil.copytree(laps, dashboard.workspace.record_directory / "growing")
    log = recording / "driving_log.csv"
    lines = log.read_text().splitlines(keepends=True)
    prefix = f"/api/recordings/{compute_id(recording)}"
    for row_count in (10, 11):
        log.write_text("".join(lines[:row_count]))
        dashboard.send(prefix)
        assert dashboard.send(f"{prefix}/frames/{row_count - 1}").status == 200
        assert dashboard.send(f"{prefix}/frames/{row_count}").status == 404


def test_run_is_published_and_rolled_back(dashboard):
    workspace = dashboard.workspace
    first_version = copy_steering_export(workspace.export_directory / "jungle/1", requested_name="jungle")
    run = workspace.run_directory / "steering-20200101-000000"
    export = shutil.copytree(EXPORTS / "steering/1", run / "export")
    write_card(export, replace(read_card(export), requested_name="jungle", verdict="The run's verdict."))
    (run / "recipe.flags").touch()

    assert dashboard.call(f"models/{compute_id(export)}/publish", {}) == {"published_as": "jungle/2"}
    assert dashboard.call(f"models/{compute_id(first_version)}/publish", {}) == {"published_as": "jungle/3"}
    listing = dashboard.call("models")
    [versions] = [model["versions"] for model in listing["models"] if model["name"] == "jungle"]
    assert [(version["live"], version["restored_from"]) for version in versions] == [
        (True, 1),
        (False, None),
        (False, None),
    ]
    assert versions[1]["verdict"] == "The run's verdict."
    assert [item["published_as"] for item in listing["runs"] if item["label"] == run.name] == ["jungle/2"]


def test_corrupt_version_is_listed_and_not_live(dashboard):
    export = copy_steering_export(dashboard.workspace.export_directory / "damaged/1")
    dashboard.call("models")
    (export / "saved_model.pb").write_bytes(b"truncated")
    [[version]] = [model["versions"] for model in dashboard.call("models")["models"] if model["name"] == "damaged"]
    assert "saved_model.pb" in version["corruption"]
    assert not version["live"]


def test_retraining_uses_the_takeovers_and_the_live_model_data(laps, tmp_path):
    workspace = create_workspace(tmp_path)
    names = ("earlier, laps", "unrelated", "corrections/other_camera", "corrections/first")
    earlier, _, other_camera, takeovers = (shutil.copytree(laps, workspace.record_directory / name) for name in names)
    for image in other_camera.glob("IMG/*"):
        image.write_bytes(make_image(0, (32, 24)))
    (takeovers / "driving_log.csv").touch()
    recipe = parse_recipe(plan_retraining(workspace, "steering").arguments)
    assert (recipe.run.init_from, recipe.run.data) == ("", (str(takeovers),))

    card_data = (str(earlier / "driving_log.csv"), str(laps), str(takeovers))
    export = copy_steering_export(workspace.export_directory / "steering/1", data=card_data)
    recipe = parse_recipe(plan_retraining(workspace, "steering").arguments)
    assert recipe.run.init_from == str(export)
    assert sorted(recipe.run.data) == [str(takeovers), str(earlier)]
    assert recipe.run.export_dir == str(workspace.export_directory)


def exchange_message(socket, message):
    socket.send(json.dumps(message))
    return json.loads(socket.recv())


def test_only_the_page_that_took_over_steers_and_closing_it_brakes(dashboard, bridge):
    bridge.requests.clear()
    with closing(dashboard.connect_socket()) as driver:
        driver.send(json.dumps({"type": "take_over"}))
        wait_until(lambda: bridge.requests)
        with closing(dashboard.connect_socket()) as watcher:
            assert exchange_message(watcher, {"type": "input", "steering": -1}) == {"type": "released"}
            assert exchange_message(watcher, {"type": "watch"})["has_other_driver"]
        assert "steering" in exchange_message(driver, {"type": "input", "steering": 2})["error"]
        driver.send(json.dumps({"type": "input", "steering": 0.25}))
        wait_until(lambda: len(bridge.requests) == 2)
        driver.shutdown()  # There is no closing handshake, as when the browser crashes.
    wait_until(lambda: len(bridge.requests) == 3)
    assert bridge.requests == [
        {"type": "take_over"},
        {"type": "input", "steering": 0.25, "throttle": None},
        {"type": "pause"},
    ]


def test_bridge_is_asked_for_one_state_for_each_that_the_page_requests(dashboard, bridge):
    initial_count = bridge.get_count
    with closing(dashboard.connect_socket()) as socket:
        for _ in range(3):
            assert exchange_message(socket, {"type": "watch"})["car"]["pilot_state"] == "takeover"
    assert bridge.get_count == initial_count + 3


def test_port_in_use_is_reported(dashboard, bridge):
    with pytest.raises(UserError, match=f"cannot listen on --port={bridge.server_port}"):
        run_dashboard(dashboard.workspace, Ports(bridge.server_port, 0, 0)).__enter__()

"""The page in Chromium, with a real bridge, model server and worker."""

import itertools
import json
import re
import shutil
import threading
import time
from contextlib import closing

import pytest
from playwright.sync_api import expect

from benchmarks.browser import CHROMIUM_PATH, launch_chromium
from pipeline.dashboard import training_plans
from pipeline.dashboard.app import Ports
from pipeline.dashboard.workspace import compute_id
from pipeline.tasks.steering.data.marks import add_mark, list_marks
from pipeline.tasks.steering.data.reader import read_recordings
from pipeline.tasks.steering.sim.client import SimulatorSocket
from roadcraft.control_client import ControlClient
from roadcraft.control_protocol import BridgeState, CarState, PilotState, TrackScores
from roadcraft.recording_writer import DriverType
from serving.card import read_card
from tests.pipeline.dashboard.support import TIMEOUT_SECONDS, StubBridge, create_workspace, run_dashboard
from tests.pipeline.data.trees import make_tub_record, write, write_tub
from tests.support import (
    EXPORTS,
    MARKUP,
    copy_steering_export,
    draw_no_entry_sign,
    encode_image,
    render_frame,
    wait_until,
)

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM_PATH, reason="Chromium is not installed")]
expect.set_options(timeout=1000 * TIMEOUT_SECONDS)

HOSTILE_TEXT = '<img src=x onerror="document.title=1">'
PHONE_VIEWPORT = {"width": 360, "height": 700}
# Replaces the browser's gamepads with one that the test can change.
GAMEPAD_SCRIPT = """
    window.gamepad = { axes: [0], buttons: Array.from({ length: 8 }, () => ({ pressed: false, value: 0 })) };
    navigator.getGamepads = () => [null, window.gamepad];
"""


class StationaryCar:
    """Sends one frame at 15 mph until it is closed, and keeps the latest `command`."""

    def __init__(self, port):
        self.command = None
        self._socket = SimulatorSocket("127.0.0.1", port, timeout=TIMEOUT_SECONDS)
        self._stop_requested = threading.Event()
        self._thread = threading.Thread(target=self._send_frames, args=(render_frame(),))
        self._thread.start()

    def _send_frames(self, frame):
        while not self._stop_requested.wait(0.1):
            self._socket.send_frame(frame, 15)
            self.command = self._socket.receive()

    def wait_for_command(self, predicate):
        wait_until(lambda: self.command and predicate(self.command))

    def close(self):
        self._stop_requested.set()
        self._thread.join()
        self._socket.close()


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as chromium:
        yield chromium


@pytest.fixture(scope="module")
def running_dashboard(tmp_path_factory):
    workspace = create_workspace(tmp_path_factory.mktemp("page"))
    shutil.copytree(EXPORTS / "signs/1", workspace.export_directory / "signs/1")
    with run_dashboard(workspace, Ports(0, 0, 0), [f"--deadline={TIMEOUT_SECONDS}"]) as client:
        client.wait_for_service("bridge")
        yield client


@pytest.fixture
def dashboard(running_dashboard):
    """A dashboard with no recording, run or job, and only the sign model."""
    yield running_dashboard
    running_dashboard.call("track/stop", {})
    for job in running_dashboard.call("status")["jobs"]:
        running_dashboard.call(f"jobs/{job['id']}/cancel", {})
        running_dashboard.call(f"jobs/{job['id']}/dismiss", {})
    workspace = running_dashboard.workspace
    for directory in (workspace.record_directory, workspace.run_directory, workspace.export_directory / "steering"):
        shutil.rmtree(directory, ignore_errors=True)


@pytest.fixture
def page(browser):
    """A page that must raise no exception, violate no content security policy, and request nothing remote."""
    problems = []
    with closing(browser.new_context(viewport={"width": 960, "height": 700})) as context:
        new_page = context.new_page()
        new_page.set_default_timeout(1000 * TIMEOUT_SECONDS)
        new_page.on("pageerror", problems.append)
        new_page.on("console", lambda message: "Security Policy" in message.text and problems.append(message.text))
        new_page.on(
            "request", lambda request: re.match(r"data:|http://127\.0\.0\.1:", request.url) or problems.append(request)
        )
        yield new_page
    assert problems == []


@pytest.fixture
def car(dashboard):
    with closing(StationaryCar(dashboard.wait_for_service("bridge"))) as stationary_car:
        yield stationary_car


def open_drive_screen(page, dashboard):
    page.goto(dashboard.url)
    expect(page.get_by_role("button", name="Take over")).to_be_enabled()


def expect_pilot_state(page, state):
    expect(page.locator("#pilot-state")).to_have_attribute("data-state", state)


def get_readout(page, label):
    return page.locator(f"main:visible dt:text-is('{label}') + dd")


def expect_no_horizontal_overflow(page):
    page.set_viewport_size(PHONE_VIEWPORT)
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE_VIEWPORT["width"]


def test_keyboard_ramps_the_steering_and_the_takeover_is_recorded(page, dashboard, car):
    messages = []
    page.on("websocket", lambda socket: socket.on("framesent", lambda text: messages.append(json.loads(text))))
    open_drive_screen(page, dashboard)
    expect(page.get_by_text("There is no model yet")).to_be_visible()
    page.keyboard.down("ArrowLeft")
    car.wait_for_command(lambda command: command.steering < -0.5 and command.throttle > 0)
    page.keyboard.up("ArrowLeft")
    page.keyboard.down("ArrowDown")
    car.wait_for_command(lambda command: command.steering == 0 and -1 < command.throttle < 0)
    page.keyboard.up("ArrowDown")
    page.keyboard.press("Space")
    expect_pilot_state(page, "braking")
    expect(page.locator("#corrections-text")).to_contain_text("in 1 takeover")
    expect_no_horizontal_overflow(page)

    steering = [0, *(message["steering"] for message in messages if message["type"] == "input")]
    assert max(abs(second - first) for first, second in itertools.pairwise(steering)) < 0.1
    recording = read_recordings([str(dashboard.workspace.corrections_directory)])
    assert set(recording.driver) == {DriverType.HUMAN}
    assert recording.steering.min() < -0.4


def test_mouse_steers_until_it_is_released_and_the_slider_sets_the_speed(page, dashboard, car):
    open_drive_screen(page, dashboard)
    box = page.locator("#drive-camera").bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + 100)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] * 0.75, box["y"] + 100)
    car.wait_for_command(lambda command: command.steering == pytest.approx(0.5, abs=0.01))
    page.mouse.up()
    expect_pilot_state(page, "braking")

    with closing(ControlClient(dashboard.wait_for_service("bridge"), TIMEOUT_SECONDS)) as bridge:
        for speed in (12, 20):
            page.get_by_label("Target speed").fill(str(speed))
            expect(page.locator("#target-speed-value")).to_have_text(f"{speed} mph")
            assert bridge.get_state().target_speed == speed


def test_gamepad_takes_over_and_its_disconnection_brakes(page, dashboard, car):
    page.add_init_script(GAMEPAD_SCRIPT)
    open_drive_screen(page, dashboard)
    page.evaluate("gamepad.axes[0] = 1; gamepad.buttons[7].value = 0.75; gamepad.buttons[0].pressed = true")
    car.wait_for_command(lambda command: command == (1, 0.75))
    page.evaluate("dispatchEvent(new Event('gamepaddisconnected'))")
    car.wait_for_command(lambda command: command.throttle == -1)


@pytest.mark.parametrize("interruption", ["blur", "other screen", "freeze", "close"])
def test_interrupted_takeover_brakes(page, dashboard, car, interruption):
    open_drive_screen(page, dashboard)
    page.keyboard.down("ArrowUp")
    car.wait_for_command(lambda command: command.throttle == 0.6)
    if interruption == "blur":
        page.evaluate("dispatchEvent(new Event('blur')); dispatchEvent(new Event('focus'))")
    elif interruption == "other screen":
        page.get_by_role("link", name="Models").click()
    elif interruption == "freeze":
        debugger = page.context.new_cdp_session(page)
        debugger.send("Debugger.enable")
        debugger.send("Debugger.pause")
    else:
        page.close()
    # A page that went on sending input could also time out briefly on a loaded machine.
    deadline = time.monotonic() + TIMEOUT_SECONDS
    braking_count = 0
    while braking_count < 10:
        assert time.monotonic() < deadline
        braking_count = braking_count + 1 if car.command.throttle == -1 else 0
        time.sleep(0.1)
    if interruption == "blur":
        page.get_by_role("button", name="Resume").click()
        car.wait_for_command(lambda command: 0 <= command.throttle != 0.6)


def test_tub_is_scrubbed_marked_and_restored(page, dashboard):
    tub = write_tub(dashboard.workspace.record_directory / MARKUP, [*map(make_tub_record, range(100))])
    add_mark(tub, 90, 99, HOSTILE_TEXT)
    page.goto(f"{dashboard.url}#recordings")
    expect(page.get_by_role("heading", name=MARKUP)).to_be_visible()
    expect(page.locator("#event-list")).to_contain_text(f"Left out: {HOSTILE_TEXT}")
    expect(page.get_by_text("Looking for the driver's incidents")).to_be_hidden()

    page.locator("#timeline").scroll_into_view_if_needed()
    box = page.locator("#timeline").bounding_box()
    page.mouse.move(box["x"] + 0.205 * box["width"], box["y"] + 50)
    page.mouse.down()
    page.mouse.move(box["x"] + 0.395 * box["width"], box["y"] + 50)
    page.mouse.up()
    expect(page.locator("#recording-camera")).to_have_attribute("data-row", "39")
    page.get_by_role("button", name="Leave out").click()
    expect(page.locator("#recording-summary")).to_contain_text("30 left out")
    assert read_recordings([str(tub)]).line_number.tolist() == [*range(20), *range(40, 90)]

    for key in ("ArrowLeft", "i", "ArrowRight", "o"):
        page.keyboard.press(key)
    page.get_by_role("button", name="Restore").click()
    expect(page.locator("#recording-summary")).to_contain_text("28 left out")
    for expected_text in ("30 left out", "10 left out"):
        page.keyboard.press("Control+z")
        expect(page.locator("#recording-summary")).to_contain_text(expected_text)
    assert [mark.format_lines() for mark in list_marks(tub)] == ["90-99"]

    page.get_by_label("Playback rate").select_option("16")
    page.get_by_role("button", name="Play").click()
    expect(get_readout(page, "Line")).to_have_text("99")
    expect_no_horizontal_overflow(page)


def test_empty_and_unreadable_recordings_are_explained(page, dashboard):
    page.goto(f"{dashboard.url}#recordings")
    expect(page.get_by_role("heading", name="No recordings yet")).to_be_visible()
    write(dashboard.workspace.record_directory / MARKUP, {"driving_log.csv": "not,a,log\n"})
    page.reload()
    expect(page.locator("#recording-placeholder .error-text")).to_contain_text(MARKUP)
    expect_no_horizontal_overflow(page)


def test_photo_is_classified_and_a_bad_file_is_explained(page, dashboard):
    page.goto(f"{dashboard.url}#models")
    photo_input = page.locator("#photo-input")
    photo_input.set_input_files(
        {"name": "a.png", "mimeType": "image/png", "buffer": encode_image(draw_no_entry_sign())}
    )
    expect(page.locator("#photo-result")).to_contain_text("No entry")
    photo_input.set_input_files({"name": HOSTILE_TEXT, "mimeType": "image/png", "buffer": b"text"})
    expect(page.locator("#photo-result .error-text")).to_contain_text(HOSTILE_TEXT)


def test_newcomer_drives_trains_and_watches_the_new_model(page, dashboard, laps, monkeypatch):
    original_format = training_plans.format_arguments
    short_run = {"epochs": 1, "samples_per_epoch": 128, "widths": [4] * 4, "measure_rig": False, "force_publish": True}
    monkeypatch.setattr(training_plans, "format_arguments", lambda **flags: original_format(**flags, **short_run))
    # Driving enough laps in real time would take minutes.
    shutil.copytree(laps, dashboard.workspace.corrections_directory / "laps")
    page.goto(dashboard.url)
    page.get_by_role("button", name="Drive the built-in track").click()
    page.get_by_label("After each takeover").check()
    page.get_by_role("button", name="Take over").click()
    expect(page.locator("#corrections-text")).to_contain_text(re.compile("Saved on this drive: [1-9]"))
    page.get_by_role("button", name="Hand back").click()
    expect(page.locator("#drive-jobs .job")).to_contain_text("Train on 2 sources")
    # The track and its page would cost more than the run.
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#drive-jobs .job:not(.info)")).to_contain_text("Published as steering/1")
    assert len(read_card(dashboard.workspace.export_directory / "steering/1").data) == 2
    assert dashboard.call("status")["jobs"][0]["description"] == "Writing the report"
    page.get_by_role("button", name="New circuit").click()
    expect_pilot_state(page, "driving")
    expect(get_readout(page, "Model")).to_have_text("steering/1")

    copy_steering_export(dashboard.workspace.export_directory / "staged", verdict=HOSTILE_TEXT).rename(
        dashboard.workspace.export_directory / "steering/2"
    )
    expect(get_readout(page, "Model")).to_have_text("steering/2")
    page.get_by_role("link", name="Models").click()
    expect(page.locator("#model-list")).to_contain_text(HOSTILE_TEXT)
    page.get_by_role("button", name="Roll back to this").click()
    expect(page.locator(".version", has_text="steering/3")).to_contain_text("Copy of 1")
    with page.expect_popup() as popup:
        page.locator("#model-list").get_by_role("link", name="Report").first.click()
    expect(popup.value.locator("header")).to_contain_text("evaluated on the validation set")
    popup.value.close()
    expect_no_horizontal_overflow(page)
    page.get_by_role("link", name="Drive").click()
    expect(get_readout(page, "Model")).to_have_text("steering/3")


def test_model_is_shown_on_a_recording_evaluated_and_downloaded(page, dashboard, laps):
    copy_steering_export(dashboard.workspace.export_directory / "steering/1", is_on_board=True, status="good")
    recording = shutil.copytree(laps, dashboard.workspace.record_directory / "laps")
    add_mark(recording, 60, 10**6)
    page.goto(f"{dashboard.url}#recordings/{compute_id(recording)}")
    page.get_by_role("button", name="Show its predictions").click()
    expect(get_readout(page, "Predicted")).to_have_text(re.compile(r"\d\.\d\d"))
    page.get_by_label("Row").fill("70")
    expect(get_readout(page, "Predicted")).to_have_text("\N{EN DASH}")

    page.get_by_role("link", name="Models").click()
    page.get_by_label("steering/1").check()
    page.get_by_role("button", name="Compare").click()
    page.get_by_role("button", name="Evaluate").click()
    expect(page.locator("#compare-dialog .error-text")).to_contain_text("Select at least one")
    page.get_by_label(str(recording)).check()
    page.get_by_role("button", name="Evaluate").click()
    expect(page.locator("#model-jobs .job:not(.info)")).to_contain_text("Open-loop MSE")

    page.get_by_role("button", name="Car's file").first.click()
    with page.expect_download() as download:
        page.get_by_role("link", name="Download pilot.tflite").click()
    assert download.value.path().read_bytes()[4:8] == b"TFL3"

    page.get_by_role("button", name="Fine-tune").first.click()
    page.locator("#train-dialog").get_by_label(str(recording)).check()
    page.get_by_role("button", name="Train", exact=True).click()
    page.locator("#model-jobs").get_by_role("button", name="Cancel").click()
    expect(page.locator("#model-jobs .job").first).to_contain_text("Cancelled.")


def test_donkey_scores_are_shown_and_a_lost_server_is_reported(page, tmp_path):
    scores = TrackScores(-0.5, 0.25, 2, "cone", (31.5, 29.0, 30.5))
    with StubBridge() as bridge, StubBridge() as server:
        bridge.state = BridgeState("donkey", "car", 5, CarState(PilotState.DRIVING, 1, render_frame(), scores=scores))
        with run_dashboard(create_workspace(tmp_path), Ports(0, bridge.server_port, server.server_port)) as dashboard:
            page.goto(dashboard.url)
            expected = {"Cross-track error": "-0.50", "Collisions": "2", "Last lap": "30.5 s", "Best lap": "29.0 s"}
            for label, text in expected.items():
                expect(get_readout(page, label)).to_have_text(text)
            expect(page.locator("#track-card")).to_be_hidden()
        expect(page.locator("#banners")).to_contain_text("does not answer")
        expect(page.get_by_role("button", name="Take over")).to_be_disabled()

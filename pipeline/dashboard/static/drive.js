// The Drive screen: the live camera, takeovers, retraining and the built-in track.

import { addStatusListener, postJson } from "./api.js";
import { Camera, SteeringGauge } from "./camera.js";
import { Controls } from "./controls.js";
import {
  formatCount,
  formatNumber,
  formatSentence,
  getElement,
  handleAction,
  renderReadouts,
  setText,
  showToast,
} from "./dom.js";
import { JobList } from "./jobs.js";

const RECONNECT_MILLISECONDS = 1000;
const LATENCY_SAMPLE_COUNT = 25;
// Numbers that change with every frame cannot be read.
const READOUT_INTERVAL_MILLISECONDS = 200;
const AUTO_RETRAIN_KEY = "autoRetrain";
const SPEED_RANGES = { udacity: { max: 30, step: 1 }, donkey: { max: 8, step: 0.25 } };
const PILOT_STATE_LABELS = {
  driving: "The model is driving",
  takeover: "You are driving",
  paused: "Paused: braking",
  manual: "Driven by the simulator's keys",
  idle: "No frames from the simulator",
  braking: "Braking",
  stopping: "The bridge is stopping",
};

const cameraElement = getElement("drive-camera");
const speedInput = getElement("target-speed");
const autoRetrainInput = getElement("auto-retrain");
const camera = new Camera(cameraElement);
const gauge = new SteeringGauge(getElement("drive-gauge"), "Your steering");
const jobList = new JobList(getElement("drive-jobs"));
const retrain = handleAction(() => postJson("jobs/retrain", { model_name: bridgeState?.model_name }));
const controls = new Controls(cameraElement, sendRequest, retrain);

let socket = null;
let isVisible = false;
let isWatching = false;
let bridgeState = null;
let status = null;
let latencies = [];
let nextReadoutTime = 0;
let lastModelVersion = null;

export function setVisible(value) {
  isVisible = value;
  controls.setVisible(isVisible);
  if (isVisible && !socket) connect();
  requestState();
}

function connect() {
  socket = new WebSocket(`ws://${location.host}/api/drive`);
  socket.onopen = requestState;
  socket.onmessage = (event) => handleMessage(JSON.parse(event.data));
  socket.onclose = () => {
    isWatching = false;
    renderState(null, "the dashboard's server does not answer");
    setTimeout(connect, RECONNECT_MILLISECONDS);
  };
}

function sendRequest(request) {
  if (socket?.readyState === WebSocket.OPEN) socket.send(JSON.stringify(request));
}

/** Asks for one state. The next is requested once it is drawn, so a slow page skips frames. */
function requestState() {
  if (isWatching || !isVisible || document.hidden || socket?.readyState !== WebSocket.OPEN) return;
  isWatching = true;
  sendRequest({ type: "watch" });
}

async function handleMessage(message) {
  if (message.type === "error") {
    controls.pause();
    showToast(message.error, "bad");
  } else if (message.type === "released") {
    controls.stopSteering();
  } else if (message.type === "handed_back") {
    if (autoRetrainInput.checked && message.car?.corrected_seconds) retrain();
  } else {
    try {
      if (message.view) await camera.drawView(message.view);
      renderState(message.type === "state" ? message : null, message.error);
    } finally {
      isWatching = false;
      requestState();
    }
  }
}

/** Shows `state`, or `error` if the state is null. */
function renderState(state, error) {
  bridgeState = state;
  const car = state?.car ?? null;
  controls.setCar(car);
  renderPlaceholder(state, error);
  renderPilot(car);
  renderCarReadouts(state, car);
  renderCorrections(car);
  renderTargetSpeed(state);
  if (car?.model_version) {
    if (lastModelVersion && lastModelVersion !== car.model_version) {
      showToast(`Version ${car.model_version} of ${state.model_name} has taken over`);
    }
    lastModelVersion = car.model_version;
  }
}

function renderPlaceholder(state, error) {
  getElement("drive-empty").hidden = Boolean(state?.car);
  const canStartTrack = state?.simulator === "udacity";
  const isTrackStarting = Boolean(status?.track.is_running);
  let title = "No simulator is connected";
  let text = "Choose Autonomous Mode in Udacity's simulator, or try it here without one.";
  if (!state) {
    title = "Waiting for the bridge";
    text = formatSentence(error);
  } else if (!canStartTrack) {
    text = "Start the Donkey simulator. The bridge connects to it by itself.";
  } else if (isTrackStarting) {
    title = "Starting the built-in track…";
    text = "";
  }
  setText(getElement("drive-empty-title"), title);
  setText(getElement("drive-empty-text"), text);
  getElement("start-first-track").hidden = !canStartTrack || isTrackStarting;
  getElement("track-card").hidden = Boolean(state) && !canStartTrack;
  getElement("start-track").disabled = getElement("start-hard-track").disabled = !canStartTrack;
}

function renderPilot(car) {
  const pilotState = car?.pilot_state;
  const label = getElement("pilot-state");
  label.hidden = !car;
  label.dataset.state = pilotState ?? "";
  const isDrivenElsewhere = pilotState === "takeover" && bridgeState.has_other_driver;
  setText(label, isDrivenElsewhere ? "Driven from another page" : PILOT_STATE_LABELS[pilotState] ?? "");
  cameraElement.classList.toggle("steerable", Boolean(car));
  cameraElement.classList.toggle("stale", pilotState === "idle" || pilotState === "manual");

  const notice = getNotice(car);
  getElement("drive-notice").hidden = !notice;
  setText(getElement("drive-notice"), notice ?? "");

  const isTakenOver = pilotState === "takeover" || pilotState === "paused";
  const takeOverButton = getElement("take-over");
  takeOverButton.disabled = !car;
  takeOverButton.hidden = isTakenOver && controls.isSteering;
  setText(takeOverButton, pilotState === "paused" ? "Resume" : "Take over");
  getElement("hand-back").hidden = !isTakenOver;
}

function getNotice(car) {
  switch (car?.pilot_state) {
    case "paused":
      return "The page stopped sending input, so the car brakes. Steer to resume, or hand back.";
    case "manual":
      return "The simulator sends no frames while W or S is held. The seconds before are saved as a failure.";
    case "braking":
      if (!status?.model_names.includes(bridgeState.model_name) && status?.services.server.state !== "attached") {
        return "There is no model yet. Take over and drive a lap or two, then hand back and train.";
      }
      if (["starting", "failed"].includes(status?.services.server.state)) return "Waiting for the model server…";
      return car.error && formatSentence(car.error);
    default:
      return null;
  }
}

function renderCarReadouts(state, car) {
  latencies = car ? [...latencies.slice(1 - LATENCY_SAMPLE_COUNT), car.latency_seconds] : [];
  gauge.setSteering({ model: car?.model_steering, driver: car?.pilot_state === "takeover" ? car.steering : null });
  if (car && performance.now() < nextReadoutTime) return;
  nextReadoutTime = performance.now() + READOUT_INTERVAL_MILLISECONDS;
  const medianLatency = latencies.toSorted((first, second) => first - second)[latencies.length >> 1];
  const readouts = {
    Speed: formatNumber(car?.speed, 1, " mph"),
    Steering: formatNumber(car?.steering, 2),
    Throttle: formatNumber(car?.throttle, 2),
    Latency: formatNumber(1000 * medianLatency, 1, " ms"),
    Model: car?.model_version ? `${state.model_name}/${car.model_version}` : "–",
  };
  if (car?.scores) {
    const { cross_track_error, mean_cross_track_error, collision_count, lap_seconds } = car.scores;
    Object.assign(readouts, {
      "Cross-track error": formatNumber(cross_track_error, 2),
      "Mean error": formatNumber(mean_cross_track_error, 2),
      Collisions: String(collision_count),
      "Last lap": formatNumber(lap_seconds.at(-1), 1, " s"),
      "Best lap": formatNumber(Math.min(...lap_seconds), 1, " s"),
    });
  }
  renderReadouts(getElement("drive-readouts"), readouts);
}

function renderCorrections(car) {
  let text = "Take over where the model goes wrong. Your driving is saved, with the seconds before it.";
  if (car?.recording_error) {
    text = `Your driving is not being saved: ${car.recording_error}.`;
  } else if (car?.corrected_seconds) {
    text = `Saved on this drive: ${car.corrected_seconds.toFixed(0)} s in ${
      formatCount(car.takeover_count, "takeover")
    }.`;
  }
  if (car?.failure_count) text += ` The simulator's keys marked ${formatCount(car.failure_count, "failure")}.`;
  setText(getElement("corrections-text"), text);
  getElement("corrections-text").classList.toggle("error-text", Boolean(car?.recording_error));
  const hasModel = !bridgeState || !status || status.model_names.includes(bridgeState.model_name);
  setText(getElement("retrain"), hasModel ? "Retrain" : "Train");
}

function renderTargetSpeed(state) {
  speedInput.disabled = !state;
  const targetSpeed = state?.target_speed;
  if (document.activeElement !== speedInput && Number.isFinite(targetSpeed)) {
    const { max, step } = SPEED_RANGES[state.simulator];
    Object.assign(speedInput, { max: Math.max(max, targetSpeed), step, value: targetSpeed });
  }
  const text = state ? `${targetSpeed} mph` : "";
  setText(getElement("target-speed-value"), targetSpeed === null ? "Fixed throttle" : text);
}

function renderTrack({ is_running, is_hard, circuit, error }) {
  let text = "A simulator that needs no download. Each circuit is generated anew.";
  if (is_running) text = `Driving ${is_hard ? "hard " : ""}circuit ${circuit}.`;
  setText(getElement("track-text"), error ? formatSentence(error) : text);
  getElement("track-text").classList.toggle("error-text", Boolean(error));
  getElement("stop-track").disabled = !is_running;
}

addStatusListener((newStatus) => {
  if (!newStatus) return;
  status = newStatus;
  renderTrack(status.track);
  jobList.render(status.jobs.filter((job) => job.type === "train").slice(0, 1));
});
document.addEventListener("visibilitychange", requestState);
getElement("take-over").onclick = () => controls.takeOver();
getElement("hand-back").onclick = () => controls.handBack();
getElement("retrain").onclick = retrain;
getElement("start-first-track").onclick = getElement("start-track").onclick = handleAction(() =>
  postJson("track/start")
);
getElement("start-hard-track").onclick = handleAction(() => postJson("track/start", { is_hard: true }));
getElement("stop-track").onclick = handleAction(() => postJson("track/stop"));
getElement("controls-help").open = matchMedia("(width >= 900px)").matches;
speedInput.oninput = () => sendRequest({ type: "set_speed", speed: speedInput.valueAsNumber });
autoRetrainInput.checked = localStorage.getItem(AUTO_RETRAIN_KEY) === "true";
autoRetrainInput.onchange = () => localStorage.setItem(AUTO_RETRAIN_KEY, autoRetrainInput.checked);
renderState(null, "connecting");

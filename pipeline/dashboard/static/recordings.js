// The Recordings screen: the list, the open recording's events, and the marks that leave rows out.

import { addStatusListener, getJson, postJson, sendRequest } from "./api.js";
import { createVersionOption, listUsableVersions, openTrainDialog } from "./dialogs.js";
import {
  createElement,
  formatCount,
  formatDate,
  formatDuration,
  formatPath,
  formatSentence,
  getElement,
  handleAction,
  isNativeKey,
  protectFlags,
  setChildren,
  setText,
  showToast,
  skipUnchanged,
} from "./dom.js";
import { JobList } from "./jobs.js";
import { Player } from "./player.js";
import { EVENT_COLORS } from "./timeline.js";

const MAX_LISTED_EVENTS = 300;
const LARGE_STEP_ROWS = 20;
const FORMAT_LABELS = { log: "Log", tub: "Tub", zip: "Archive" };

const player = new Player(setSelection);
const jobList = new JobList(getElement("recording-jobs"));

let isVisible = false;
let requestedId = null;
let abortController = new AbortController();
// The open recording: the response to /api/recordings/ID, with its columns.
let recording = null;
let analysisText = "";
let selection = null;
let shownJobId = null;

export async function setVisible(value, id) {
  isVisible = value;
  abortController.abort();
  const { signal } = abortController = new AbortController();
  player.pause();
  if (!isVisible) return;
  try {
    const entries = (await getJson("data", signal)).filter((entry) => entry.format);
    const isListed = entries.some((entry) => entry.id === requestedId);
    requestedId = id ?? (isListed ? requestedId : entries.find((entry) => !entry.error)?.id ?? entries[0]?.id);
    renderList(entries);
    if (requestedId) await openRecording(requestedId, signal);
    else showEmptyState();
  } catch (error) {
    if (signal.aborted) return;
    showPlaceholder(
      "This recording cannot be opened",
      createElement("p.error-text", {}, formatSentence(error.message)),
    );
  }
}

function renderList(entries) {
  const links = entries.map(({ id, path, format, modified, error }) =>
    createElement(
      "a",
      { href: `#recordings/${id}`, ariaCurrent: id === requestedId ? "true" : null },
      createElement("span", {}, formatPath(path)),
      error
        ? createElement("span.muted.error-text", {}, "Cannot be read")
        : createElement("span.muted", {}, `${FORMAT_LABELS[format]} · ${formatDate(1000 * modified)}`),
    )
  );
  setChildren(
    getElement("recording-list"),
    links.length ? links : createElement("p.muted.padded", {}, "No recordings"),
  );
}

function showPlaceholder(title, ...content) {
  recording = null;
  getElement("recording-view").hidden = true;
  getElement("recording-placeholder").hidden = false;
  setChildren(getElement("recording-placeholder"), createElement("h2", {}, title), content);
}

function showEmptyState() {
  const text = "Take over on the Drive screen to make one. To open a simulator's recording or a Donkeycar tub, " +
    "put it in the recordings directory, or start the dashboard with --data=PATH.";
  const link = createElement("a.button.primary", { href: "#drive" }, "Drive");
  showPlaceholder("No recordings yet", createElement("p.muted", {}, protectFlags(text)), link);
}

async function openRecording(id, signal) {
  if (id !== recording?.id) {
    showPlaceholder("Reading the recording…", createElement("progress"));
    selection = null;
  }
  analysisText = "Looking for the driver's incidents…";
  await loadRecording(id, signal);
  renderModelOptions(listUsableVersions(await getJson("models", signal)).filter(({ task }) => task === "steering"));
  try {
    const analysis = await getJson(`recordings/${id}/analysis`, signal);
    Object.assign(recording, analysis);
    analysisText = "";
    player.seek(player.row); // The overlays need the calibrated rig.
  } catch (error) {
    if (signal.aborted) return;
    analysisText = `Incidents were not looked for: ${error.message}`;
  }
  renderEvents();
}

async function loadRecording(id, signal) {
  const summary = await getJson(`recordings/${id}`, signal);
  const values = new Float32Array(await (await sendRequest(`recordings/${id}/columns`, { signal })).arrayBuffer());
  const rowCount = values.length / summary.column_names.length;
  const columns = Object.fromEntries(
    summary.column_names.map((name, index) => [name, values.subarray(index * rowCount, (index + 1) * rowCount)]),
  );
  recording = { ...summary, id, columns, rowCount };
  getElement("recording-placeholder").hidden = true;
  getElement("recording-view").hidden = false;
  setText(getElement("recording-name"), recording.path);
  const findings = recording.findings.length ? recording.findings : ["None."];
  setChildren(getElement("recording-findings"), findings.map((text) => createElement("li", {}, protectFlags(text))));
  player.load(id, columns);
  renderEvents();
}

const renderModelOptions = skipUnchanged((versions) => {
  const select = getElement("prediction-model");
  setChildren(select, versions.map(createVersionOption));
  select.hidden = getElement("predict").hidden = !versions.length;
});

function renderEvents() {
  const { events, columns, rowCount } = recording;
  const markedRowCount = countMarkedRows([0, rowCount - 1]);
  const summary = [formatCount(rowCount, "row"), formatDuration(columns.seconds.at(-1))];
  if (markedRowCount) summary.push(`${markedRowCount.toLocaleString("en")} left out`);
  setText(getElement("recording-summary"), summary.join(" · "));

  const buttons = events.slice(0, MAX_LISTED_EVENTS).map(({ type, label, first_row, last_row }) => {
    const selectEvent = () => {
      player.pause();
      player.seek(first_row);
      setSelection([first_row, last_row]);
    };
    return createElement(
      "button",
      { onclick: selectEvent },
      createElement(`span.dot.${EVENT_COLORS[type]}`, {}, label[0].toUpperCase() + label.slice(1)),
      createElement("span.muted", {}, formatLines([first_row, last_row])),
    );
  });
  setChildren(getElement("event-list"), buttons);
  let text = events.length ? "" : "No incidents, failures or marks.";
  if (events.length > MAX_LISTED_EVENTS) text = `The first ${MAX_LISTED_EVENTS} of ${events.length}.`;
  setText(getElement("events-text"), analysisText || text);
  getElement("events-text").hidden = !(analysisText || text);
  player.timeline.setEvents(events);
  setSelection(selection);
}

function formatLines([firstRow, lastRow]) {
  const { line } = recording.columns;
  return firstRow === lastRow ? `line ${line[firstRow]}` : `lines ${line[firstRow]}–${line[lastRow]}`;
}

function countMarkedRows([firstRow, lastRow]) {
  // The marks are sorted by their first rows, and may overlap.
  let count = 0;
  let nextRow = firstRow;
  for (const mark of recording.events.filter((event) => event.type === "mark")) {
    count += Math.max(0, Math.min(lastRow, mark.last_row) - Math.max(nextRow, mark.first_row) + 1);
    nextRow = Math.max(nextRow, mark.last_row + 1);
  }
  return count;
}

/** Selects an inclusive range of rows, or nothing for null. */
function setSelection(range) {
  selection = range;
  player.timeline.setSelection(range);
  const rowCount = range ? range[1] - range[0] + 1 : 0;
  const markedRowCount = range ? countMarkedRows(range) : 0;
  const text = range
    ? `Selected: ${formatCount(rowCount, "row")}, ${formatLines(range)}`
    : "Drag on the timeline to select rows, and scroll to zoom.";
  setText(getElement("selection-text"), text);
  getElement("exclude").disabled = markedRowCount === rowCount;
  getElement("restore").disabled = !markedRowCount;
  getElement("undo").disabled = !recording.can_undo;
}

function setSelectionStart() {
  setSelection([player.row, Math.max(player.row, selection?.[1] ?? 0)]);
}

function setSelectionEnd() {
  setSelection([Math.min(player.row, selection?.[0] ?? 0), player.row]);
}

/** Posts `body` to the open recording's `action`, and shows the marks that result. */
async function editMarks(action, body) {
  const { id } = recording;
  const response = await postJson(`recordings/${id}/${action}`, body);
  if (id !== recording?.id) return;
  Object.assign(recording, response);
  selection = null;
  renderEvents();
}

function handleMarkAction(isExcluded) {
  return handleAction(async () => {
    if (!selection) return;
    const lines = selection.map((row) => recording.columns.line[row]);
    await editMarks("marks", { rows: selection, lines, is_excluded: isExcluded });
  });
}

const excludeSelection = handleMarkAction(true);
const undoChange = handleAction(() => recording.can_undo && editMarks("undo"));

function handleKeyDown(event) {
  if (!isVisible || !recording || event.altKey || isNativeKey(event)) return;
  const stepRows = event.shiftKey ? LARGE_STEP_ROWS : 1;
  const actions = event.ctrlKey || event.metaKey ? { z: undoChange } : {
    " ": () => player.togglePlayback(),
    arrowleft: () => player.seek(player.row - stepRows),
    arrowright: () => player.seek(player.row + stepRows),
    i: setSelectionStart,
    o: setSelectionEnd,
    delete: excludeSelection,
    backspace: excludeSelection,
    escape: () => setSelection(null),
  };
  const action = actions[event.key.toLowerCase()];
  if (!action) return;
  event.preventDefault();
  action();
}

addStatusListener((status) => {
  if (!status || !isVisible) return;
  const job = status.jobs.find(({ type, data_id }) => type === "predict" && data_id === recording?.id);
  jobList.render(job ? [job] : []);
  if (job?.state === "done" && job.id !== shownJobId) {
    shownJobId = job.id;
    const { signal } = abortController;
    loadRecording(recording.id, signal).catch((error) => signal.aborted || showToast(error.message, "bad"));
  }
});
addEventListener("keydown", handleKeyDown);
getElement("set-start").onclick = setSelectionStart;
getElement("set-end").onclick = setSelectionEnd;
getElement("exclude").onclick = excludeSelection;
getElement("restore").onclick = handleMarkAction(false);
getElement("undo").onclick = undoChange;
getElement("train-on-recording").onclick = handleAction(() => openTrainDialog({ dataId: recording.id }));
getElement("predict").onclick = handleAction(() =>
  postJson(`recordings/${recording.id}/predict`, { model_id: getElement("prediction-model").value })
);

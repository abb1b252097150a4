// The Models screen: the published versions, the runs and the jobs.

import { addStatusListener, getJson, postJson } from "./api.js";
import { openCompareDialog, openTrainDialog } from "./dialogs.js";
import {
  createElement,
  formatDate,
  formatSentence,
  getElement,
  handleAction,
  renderReadouts,
  setChildren,
  setText,
  skipUnchanged,
} from "./dom.js";
import { createPublishButton, createReportLink, createVerdict, JobList } from "./jobs.js";
import "./photo.js";

// Older versions and runs are behind a disclosure.
const VISIBLE_ROW_COUNT = 3;

const jobList = new JobList(getElement("model-jobs"));
const selectedModels = new Map();
let isVisible = false;
let isRefreshing = false;

export function setVisible(value) {
  isVisible = value;
  refreshListing();
}

async function refreshListing() {
  if (!isVisible || isRefreshing) return;
  isRefreshing = true;
  renderListing(await getJson("models").catch((error) => ({ error: error.message })));
  isRefreshing = false;
}

const renderListing = skipUnchanged(({ models, runs, error }) => {
  const list = getElement("model-list");
  if (error) return setChildren(list, createElement("p.card.error-text", {}, formatSentence(error)));
  const listedIds = [...models.flatMap((model) => model.versions), ...runs].map((item) => item.id);
  for (const id of selectedModels.keys()) if (!listedIds.includes(id)) selectedModels.delete(id);
  // A published run is shown as its version.
  const otherRuns = runs.filter((run) => !run.published_as);
  const steeringFirst = models.toSorted((first, second) => Number(isSteering(second)) - Number(isSteering(first)));
  const cards = steeringFirst.map(({ name, versions }) => createCard(name, versions.map(createVersionRow)));
  if (otherRuns.length) {
    cards.splice(
      models.filter(isSteering).length,
      0,
      createCard("Other runs and reports", otherRuns.map(createRunRow)),
    );
  }
  setChildren(list, !models.length && createEmptyCard(), cards);
  renderSelection();
});

function isSteering(model) {
  return model.versions.some((version) => version.task === "steering");
}

function createEmptyCard() {
  return createElement(
    "section.card.empty",
    {},
    createElement("h2", {}, "No models yet"),
    createElement(
      "p.muted",
      {},
      "Train one on a recording or on generated laps. It drives as soon as it is published.",
    ),
  );
}

function createCard(title, rows) {
  const olderRows = rows.slice(VISIBLE_ROW_COUNT);
  return createElement(
    "section.card.flush",
    {},
    createElement("h2.padded", {}, title),
    rows.slice(0, VISIBLE_ROW_COUNT),
    olderRows.length > 0 &&
      createElement("details", {}, createElement("summary.version", {}, `${olderRows.length} older`), olderRows),
  );
}

function createVersionRow(version) {
  const isUsable = version.task && !version.corruption;
  const fineTune = handleAction(() => openTrainDialog({ baseId: version.id }));
  const badges = [
    version.live && createBadge("Live", "good"),
    version.is_shipped && createBadge("Included", "unknown"),
    version.restored_from && createBadge(`Copy of ${version.restored_from}`, "unknown"),
  ];
  const actions = isUsable && [
    createElement("button.small", { onclick: fineTune }, "Fine-tune…"),
    createConvertButton(version),
    !version.live && createPublishButton(version.id, "Roll back to this", refreshListing),
  ];
  return createRow(version, badges, actions);
}

function createRunRow(run) {
  const isUsable = run.verdict && !run.corruption;
  const badge = run.is_training &&
    createBadge(run.verdict ? "Not published" : "Unfinished", run.verdict ? "doubtful" : "unknown");
  return createRow(
    run,
    badge,
    isUsable && [createConvertButton(run), createPublishButton(run.id, "Publish", refreshListing)],
  );
}

function createRow(item, badges, actions) {
  const toggleSelection = (event) => {
    if (event.target.checked) selectedModels.set(item.id, item);
    else selectedModels.delete(item.id);
    renderSelection();
  };
  const checkbox = actions &&
    createElement("input", { type: "checkbox", checked: selectedModels.has(item.id), onchange: toggleSelection });
  const error = item.corruption ? `Corrupt: ${item.corruption}` : item.error;
  return createElement(
    "article.version.stack.tight",
    {},
    createElement(
      "div.row.spread",
      {},
      createElement(
        "div.row",
        {},
        createElement("label.check", {}, checkbox, createElement("strong", {}, item.label)),
        badges,
      ),
      createElement("div.row", {}, createReportLink(item.report), actions),
    ),
    error && createElement("p.error-text", {}, formatSentence(error)),
    item.verdict && createVerdict(item),
    item.created && createElement(
      "details",
      {},
      createElement("summary", {}, `Trained ${formatDate(item.created)}`),
      renderReadouts(createElement("dl.readouts.compact"), { ...item.highlights, Data: item.data.join(", ") }),
    ),
  );
}

function createBadge(text, tone) {
  return createElement(`span.badge.${tone}`, {}, text);
}

function createConvertButton({ id, task, is_on_board }) {
  const convert = handleAction(async () => {
    await postJson("jobs/convert", { model_id: id });
    scrollTo({ top: 0, behavior: "smooth" });
  });
  return task === "steering" &&
    createElement("button.small", { onclick: convert }, is_on_board ? "Car's file" : "LiteRT file");
}

function renderSelection() {
  const tasks = new Set([...selectedModels.values()].map((model) => model.task));
  getElement("open-compare").disabled = tasks.size !== 1;
  const hints = ["Select the versions or runs to compare.", `${selectedModels.size} selected`];
  setText(getElement("compare-hint"), hints[tasks.size] ?? "Select models of the same task.");
}

addStatusListener((status) => {
  if (!status) return;
  jobList.render(status.jobs.filter((job) => job.type !== "predict" || job.state !== "done"));
  refreshListing();
});
getElement("open-train").onclick = handleAction(openTrainDialog);
getElement("open-compare").onclick = handleAction(() => openCompareDialog([...selectedModels.values()]));

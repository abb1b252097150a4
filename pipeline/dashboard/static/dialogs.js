// The dialogs that start a training run and a comparison.

import { getJson, postJson } from "./api.js";
import { createElement, formatSentence, getElement, setChildren } from "./dom.js";

const BUILTIN_ID = "builtin";

/** Returns the published versions that can be loaded, from the response to /api/models. */
export function listUsableVersions({ models }) {
  return models.flatMap((model) => model.versions).filter((version) => version.task && !version.corruption);
}

export function createVersionOption(version) {
  return createElement("option", { value: version.id }, version.live ? `${version.label} (live)` : version.label);
}

/** Opens the training dialog, with the model `baseId` and the data `dataId` selected if they are given. */
export async function openTrainDialog({ baseId = "", dataId = "" } = {}) {
  const [listing, entries] = await Promise.all([
    getJson("models"),
    listUsableData("Generated laps of the built-in track"),
  ]);
  const baseSelect = getElement("train-base");
  const scratchOption = createElement("option", { value: "" }, "Scratch");
  setChildren(baseSelect, scratchOption, listUsableVersions(listing).map(createVersionOption));
  baseSelect.value = baseId;
  renderDataChoices("train-data", entries, entries.length > 1 ? dataId : BUILTIN_ID);
  showDialog(
    "train-dialog",
    (dataIds) => postJson("jobs/train", { data_ids: dataIds, base_id: baseSelect.value || null }),
  );
}

/** Opens the dialog that evaluates `models`, the selected versions and runs, on the same data. */
export async function openCompareDialog(models) {
  const isSteering = models[0].task === "steering";
  const allEntries = await listUsableData("Unseen circuits of the built-in track");
  const entries = allEntries.filter(({ format }) => format === "zip" || Boolean(format) === isSteering);
  getElement("compare-title").textContent = `Evaluate ${models.map((model) => model.label).join(", ")}`;
  renderDataChoices("compare-data", entries, entries.length > 1 ? "" : BUILTIN_ID);
  const modelIds = models.map((model) => model.id);
  showDialog("compare-dialog", (dataIds) => postJson("jobs/compare", { data_ids: dataIds, model_ids: modelIds }));
}

async function listUsableData(builtinLabel) {
  const entries = (await getJson("data")).filter((entry) => !entry.error);
  return [...entries, { id: BUILTIN_ID, path: builtinLabel, format: "log" }];
}

function renderDataChoices(containerId, entries, checkedId) {
  const choices = entries.map(({ id, path, format }) =>
    createElement(
      "label.check",
      {},
      createElement("input", { type: "checkbox", value: id, checked: id === checkedId }),
      path,
      !format && createElement("span.badge.unknown", {}, "not a recording"),
    )
  );
  const hint = createElement("p.muted", {}, "There is no data for this model. Start the dashboard with --data=DIR.");
  setChildren(getElement(containerId), choices.length ? choices : hint);
}

/** Shows a dialog, which stays open with the error if `submit` fails for the IDs of the checked data. */
function showDialog(dialogId, submit) {
  const dialog = getElement(dialogId);
  const errorText = dialog.querySelector(".error-text");
  errorText.textContent = "";
  dialog.querySelector("[type=button]").onclick = () => dialog.close();
  dialog.querySelector("form").onsubmit = async (event) => {
    event.preventDefault();
    try {
      await submit([...dialog.querySelectorAll("input:checked")].map((input) => input.value));
      dialog.close();
      location.hash = "models";
    } catch (error) {
      errorText.textContent = formatSentence(error.message);
    }
  };
  dialog.showModal();
}

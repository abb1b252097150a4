// Shows jobs with their progress, their results and the commands that do the same.

import { isJobActive, postJson } from "./api.js";
import { createElement, formatSentence, handleAction, protectFlags, setChildren, setText, showToast } from "./dom.js";

export class JobList {
  #container;
  #cards = new Map();

  constructor(container) {
    this.#container = container;
  }

  /** Shows `jobs`. A card is rebuilt only when its job ends, so that its buttons and details keep their state. */
  render(jobs) {
    const cards = new Map();
    for (const job of jobs) {
      const key = JSON.stringify([
        job.id,
        job.command,
        isJobActive(job),
        Boolean(job.result),
        job.result?.published_as,
      ]);
      const card = this.#cards.get(key) ?? createCard(job);
      updateCard(card, job);
      cards.set(key, card);
    }
    if ([...cards.keys()].join() !== [...this.#cards.keys()].join()) this.#container.replaceChildren(...cards.values());
    this.#cards = cards;
  }
}

export function createVerdict({ verdict, status }) {
  return createElement(`p.dot.${status ?? "unknown"}`, {}, verdict);
}

export function createReportLink(url) {
  return url && createElement("a.button.small", { href: url, target: "_blank" }, "Report");
}

/** Returns a button that makes the model `modelId` live, and then calls `onPublished`. */
export function createPublishButton(modelId, label, onPublished = () => {}) {
  const publish = handleAction(async () => {
    const { published_as } = await postJson(`models/${modelId}/publish`);
    showToast(`Published as ${published_as}`);
    onPublished();
  });
  return createElement("button.small", { onclick: publish }, label);
}

function createCard(job) {
  const isActive = isJobActive(job);
  const tones = {
    done: job.result?.objection && !job.result.published_as ? "doubtful" : "good",
    failed: "bad",
    cancelled: "unknown",
  };
  const action = handleAction(() => postJson(`jobs/${job.id}/${isActive ? "cancel" : "dismiss"}`));
  return createElement(
    `article.job.stack.${tones[job.state] ?? "info"}`,
    {},
    createElement(
      "div.job-title",
      {},
      createElement("strong", {}, job.title),
      createElement("button.small", { onclick: action }, isActive ? "Cancel" : "Dismiss"),
    ),
    isActive && [createElement("progress", { ariaLabel: "Progress" }), createElement("p.muted.progress-text")],
    job.state === "failed" && createElement("p.error-text", {}, protectFlags(formatSentence(job.error))),
    job.state === "cancelled" && createElement("p.muted", {}, "Cancelled."),
    job.result && RESULT_RENDERERS[job.type](job),
    createElement(
      "details",
      {},
      createElement("summary", {}, "Command and output"),
      createElement("pre", {}, job.command),
      createElement("pre.log"),
    ),
  );
}

function updateCard(card, job) {
  const log = card.querySelector(".log");
  log.hidden = !job.log;
  setText(log, job.log);
  if (!isJobActive(job)) return;
  const progress = card.querySelector("progress");
  if (job.fraction !== null) progress.value = job.fraction;
  setChildren(card.querySelector(".progress-text"), `${job.description}… ${job.seconds} s`);
}

function renderTrainingResult({ result }) {
  const outcome = result.published_as
    ? `Published as ${result.published_as}.`
    : `Not published, as ${result.objection}.`;
  return [
    createElement("p", {}, outcome),
    createVerdict(result),
    createElement(
      "div.row",
      {},
      createReportLink(result.report),
      !result.published_as && createPublishButton(result.model_id, "Publish anyway"),
    ),
  ];
}

function renderComparison({ result }) {
  const createRow = (tagName, cells) => createElement("tr", {}, cells.map((cell) => createElement(tagName, {}, cell)));
  const table = createElement(
    "table",
    {},
    createRow("th", ["", ...result.models.map((model) => model.label)]),
    createRow("td", ["Verdict", ...result.models.map(createVerdict)]),
    result.rows.map((cells) => createRow("td", cells)),
  );
  return [createElement("div.scrollable", {}, table), createElement("div.row", {}, createReportLink(result.report))];
}

function renderDownload({ id, result }) {
  const link = createElement("a.button.small.primary", { href: `/api/jobs/${id}/file` }, `Download ${result.filename}`);
  return createElement("div.row", {}, link, createElement("span.muted", {}, "The output below says how to use it."));
}

const RESULT_RENDERERS = {
  train: renderTrainingResult,
  compare: renderComparison,
  convert: renderDownload,
  predict: ({ result }) => createVerdict(result),
};

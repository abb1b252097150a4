// Shows the traffic signs in a photo that is dropped on the Models screen.

import { sendRequest } from "./api.js";
import { createElement, formatSentence, getElement, setChildren } from "./dom.js";

const dropZone = getElement("photo-drop");
const input = getElement("photo-input");
const resultElement = getElement("photo-result");
let latestFile = null;

async function showSigns(file) {
  if (!file) return;
  latestFile = file;
  setChildren(resultElement, createElement("progress", { ariaLabel: "Looking for signs" }));
  let content;
  try {
    content = renderResult(await (await sendRequest("signs", { method: "POST", body: file })).json(), file.name);
  } catch (error) {
    content = createElement("p.error-text", {}, `${file.name}: ${formatSentence(error.message)}`);
  }
  if (file === latestFile) setChildren(resultElement, content);
}

function renderResult({ image, signs }, filename) {
  const boxes = signs.map(({ box }, index) => {
    if (!box) return null;
    const [left, top, right, bottom] = box.map((fraction) => 100 * fraction);
    const element = createElement("div.sign-box", {}, createElement("span", {}, index + 1));
    element.style.inset = `${top}% ${100 - right}% ${100 - bottom}% ${left}%`;
    return element;
  });
  const rows = signs.map(({ label, confidence }, index) =>
    createElement(
      "p.row.spread",
      {},
      `${index + 1}. ${label}`,
      createElement("span.muted", {}, `${Math.floor(100 * confidence)}%`),
    )
  );
  return [
    createElement("div.photo", {}, createElement("img", { src: image, alt: filename }), boxes),
    createElement("div.stack.tight", {}, rows.length ? rows : createElement("p.muted", {}, "No signs were found.")),
  ];
}

input.onchange = () => {
  showSigns(input.files[0]);
  input.value = "";
};
// A file that is dropped beside the zone would otherwise replace the page.
addEventListener("dragover", (event) => {
  event.preventDefault();
  dropZone.classList.add("active");
});
addEventListener("dragleave", () => dropZone.classList.remove("active"));
addEventListener("drop", (event) => {
  event.preventDefault();
  dropZone.classList.remove("active");
  if (!event.dataTransfer.files.length) return;
  location.hash = "models";
  showSigns(event.dataTransfer.files[0]);
});

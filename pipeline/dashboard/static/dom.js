// Builds and formats the page's content. Every string becomes a text node, never markup.

const TOAST_MILLISECONDS = { good: 5000, bad: 12000 };
const MAX_TOAST_COUNT = 3;

/** @returns {any} */
export function getElement(id) {
  return document.getElementById(id);
}

/**
 * Returns a new element with `properties` and `children`. A child that is null, undefined or false is omitted.
 * @param {string} selector A tag name and any class names, as in "p.muted".
 * @returns {any}
 */
export function createElement(selector, properties = {}, ...children) {
  const [tagName, ...classNames] = selector.split(".");
  const element = Object.assign(document.createElement(tagName), properties);
  element.classList.add(...classNames);
  setChildren(element, ...children);
  return element;
}

export function setChildren(element, ...children) {
  element.replaceChildren(...children.flat(2).filter((child) => child || child === 0));
}

/** Leaves an unchanged element alone, so that a selection in it survives. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** Fills the description list `element` with the labels and values of `readouts`. */
export function renderReadouts(element, readouts) {
  const entries = Object.entries(readouts);
  if (element.children.length !== entries.length) {
    setChildren(element, entries.map(() => createElement("div", {}, createElement("dt"), createElement("dd"))));
  }
  entries.forEach(([label, value], index) => {
    setText(element.children[index].firstChild, label);
    setText(element.children[index].lastChild, value);
  });
  return element;
}

/** Returns a function that calls `render` only if its argument differs from the previous one. */
export function skipUnchanged(render) {
  let previousJson;
  return (value) => {
    const json = JSON.stringify(value);
    if (json !== previousJson) render(value);
    previousJson = json;
  };
}

/** @param {"good" | "bad"} tone */
export function showToast(message, tone = "good") {
  const toasts = getElement("toasts");
  const toast = createElement(`p.toast.${tone}`, { onclick: () => toast.remove() }, formatSentence(message));
  const otherToasts = [...toasts.children].filter((other) => other.textContent !== toast.textContent);
  toasts.replaceChildren(...otherToasts.slice(1 - MAX_TOAST_COUNT), toast);
  setTimeout(() => toast.remove(), TOAST_MILLISECONDS[tone]);
}

/** Returns an event handler that runs `action` and shows its error. A second event meanwhile is ignored. */
export function handleAction(action) {
  let isRunning = false;
  return async () => {
    if (isRunning) return;
    isRunning = true;
    try {
      await action();
    } catch (error) {
      showToast(error.message, "bad");
    } finally {
      isRunning = false;
    }
  };
}

/** Returns whether the browser or a dialog has its own use for the key of `event`. */
export function isNativeKey(event) {
  if (document.querySelector("dialog[open]")) return true;
  return event.target.matches(event.code === "Space" ? "button, input, select, summary" : "[type=range], select");
}

/** Returns a message as a sentence. A first word that may be a path or a flag keeps its case. */
export function formatSentence(message) {
  return message.replace(/^[a-z](?=[a-z]*[ ,])/, (letter) => letter.toUpperCase()).replace(/([^.?!…])$/, "$1.");
}

/** Returns `text` as children, with each flag in an element that does not wrap at its hyphens. */
export function protectFlags(text) {
  return text.split(/(--\w+)/).map((part, index) => index % 2 ? createElement("span.flag", {}, part) : part);
}

/** Returns `path` as children that wrap after a separator. */
export function formatPath(path) {
  return path.split(/(?<=[\\/])/).map((part) => [part, createElement("wbr")]);
}

export function formatNumber(value, digits, unit = "") {
  return Number.isFinite(value) ? `${value.toFixed(digits).replace(/^-(?=[0.]+$)/, "")}${unit}` : "–";
}

export function formatCount(count, noun) {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}

export function formatDuration(seconds) {
  return `${Math.floor(seconds / 60)}:${String(Math.floor(seconds % 60)).padStart(2, "0")}`;
}

export function formatDate(date) {
  return new Date(date).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });
}

export function clamp(value, minimum, maximum) {
  return Math.min(Math.max(value, minimum), maximum);
}

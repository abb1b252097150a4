// The entry point: switches between the screens, and shows the state of the services.

import { addStatusListener, isJobActive, pollStatus } from "./api.js";
import { createElement, formatSentence, getElement, setChildren, skipUnchanged } from "./dom.js";
import * as drive from "./drive.js";
import * as models from "./models.js";
import * as recordings from "./recordings.js";

const SCREENS = { drive, recordings, models };
const SERVICE_NAMES = { server: "Server", bridge: "Bridge" };
const SERVICE_TONES = { starting: "doubtful", running: "good", attached: "good", failed: "bad" };
const OFFLINE_MESSAGE = "The dashboard's server does not answer. To start it again, run: python -m pipeline.dashboard";

function showScreen() {
  const [requestedName, argument] = location.hash.slice(1).split("/");
  const currentName = Object.hasOwn(SCREENS, requestedName) ? requestedName : "drive";
  for (const [name, screen] of Object.entries(SCREENS)) {
    const isCurrent = name === currentName;
    const link = document.querySelector(`.top-bar a[href="#${name}"]`);
    link.ariaCurrent = isCurrent ? "page" : null;
    if (isCurrent) document.title = `${link.textContent} · Roadcraft`;
    getElement(name).hidden = !isCurrent;
    screen.setVisible(isCurrent, argument);
  }
  // A fragment that is also an element's ID scrolls to that element.
  if (!argument) scrollTo(0, 0);
}

const renderHeader = skipUnchanged(({ services, activeJobCount }) => {
  const entries = Object.entries(services ?? {});
  setChildren(
    getElement("services"),
    activeJobCount > 0 && createElement("a.badge.info", { href: "#models" }, "Working…"),
    entries.map(([name, { state, port }]) =>
      createElement(
        `span.badge.dot.${SERVICE_TONES[state]}`,
        { title: `${state}, on port ${port}` },
        state === "running" ? SERVICE_NAMES[name] : `${SERVICE_NAMES[name]} ${state}`,
      )
    ),
  );
  const errors = entries
    .filter(([, service]) => service.error)
    .map(([, service]) => `${formatSentence(service.error)} Restarting it…`);
  const messages = services ? errors : [OFFLINE_MESSAGE];
  setChildren(getElement("banners"), messages.map((message) => createElement("p.banner", {}, message)));
});

addStatusListener((status) =>
  renderHeader({ services: status?.services, activeJobCount: status?.jobs.filter(isJobActive).length })
);
// A control that keeps the focus after a click would receive the keys that drive and seek.
addEventListener("click", (event) => {
  const control = /** @type {any} */ (document.activeElement);
  if (event.detail && control.matches("main :is(button, input, summary)")) control.blur();
});
addEventListener("hashchange", showScreen);
showScreen();
pollStatus();

// Draws a camera frame with its overlays, and the steering gauge that accompanies it.

import { clamp, createElement, setChildren } from "./dom.js";

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";
const OVERLAY_NAMES = ["path", "model", "driver"];

export class Camera {
  #canvas = createElement("canvas", { role: "img", ariaLabel: "Camera" });
  #svg = document.createElementNS(SVG_NAMESPACE, "svg");
  #lines = OVERLAY_NAMES.map(() => document.createElementNS(SVG_NAMESPACE, "polyline"));

  constructor(container) {
    this.#lines.forEach((line, index) => line.classList.add(OVERLAY_NAMES[index]));
    this.#svg.append(...this.#lines);
    container.prepend(this.#canvas, this.#svg);
  }

  /** Draws a view that camera.py serialized. A frame that cannot be decoded is skipped. */
  async drawView({ image, overlays }) {
    const binary = atob(image);
    const bytes = new Uint8Array(binary.length);
    for (let index = 0; index < bytes.length; index++) bytes[index] = binary.charCodeAt(index);
    const bitmap = await createImageBitmap(new Blob([bytes])).catch(() => null);
    if (!bitmap) return;
    const { width, height } = bitmap;
    if (this.#canvas.width !== width || this.#canvas.height !== height) {
      Object.assign(this.#canvas, { width, height });
      this.#svg.setAttribute("viewBox", `0 0 ${width} ${height}`);
    }
    this.#canvas.getContext("2d").drawImage(bitmap, 0, 0);
    bitmap.close();
    this.#lines.forEach((line, index) => {
      const points = overlays[OVERLAY_NAMES[index]] ?? [];
      line.setAttribute("points", points.map(([x, y]) => `${x * width},${y * height}`).join(" "));
    });
  }

  clear() {
    this.#canvas.width = 0;
    for (const line of this.#lines) line.removeAttribute("points");
  }
}

export class SteeringGauge {
  #markers = { model: createElement("span.model"), driver: createElement("span.driver") };

  constructor(container, driverLabel) {
    const labels = { driver: driverLabel, model: "Model's steering", path: "Predicted path" };
    const legend = Object.entries(labels).map(([name, label]) => createElement(`span.dot.${name}`, {}, label));
    setChildren(
      container,
      createElement("div.gauge", {}, Object.values(this.#markers)),
      createElement("div.row.legend.muted", {}, legend),
    );
    this.setSteering({});
  }

  /** Shows `steering.model` and `steering.driver`, each from -1 to 1 or missing. */
  setSteering(steering) {
    for (const [name, marker] of Object.entries(this.#markers)) {
      marker.hidden = !Number.isFinite(steering[name]);
      marker.style.left = `${50 + 50 * clamp(steering[name] || 0, -1, 1)}%`;
    }
  }
}

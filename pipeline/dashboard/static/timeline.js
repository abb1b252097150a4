// A zoomable chart of a recording's columns and events, with a playhead and a selection.
//
// The playhead and the selection are elements over the canvas, so seeking redraws nothing.

import { clamp, createElement, formatDuration } from "./dom.js";

const MIN_VISIBLE_ROWS = 40;
const MIN_DRAG_PIXELS = 4;
const ZOOM_PER_WHEEL_PIXEL = 0.003;
const TICK_SPACING_PIXELS = 110;
const LANES = [
  { label: "Steering", top: 4, height: 92, colors: { steering: "driver", predicted: "model" } },
  { label: "Throttle", top: 102, height: 40, colors: { throttle: "muted" } },
  { label: "Speed", top: 148, height: 40, colors: { speed: "accent" } },
];
const EVENT_LANE = { top: 192, height: 14 };
const AXIS_BASELINE = 221;

/** The CSS custom property that colors each type of event. */
export const EVENT_COLORS = { mark: "unknown", takeover: "driver", incident: "incident", failure: "bad" };

export class Timeline {
  #container;
  #canvas = createElement("canvas", { role: "img", ariaLabel: "Timeline" });
  #playhead = createElement("div.playhead");
  #selectionElement = createElement("div.selection", { hidden: true });
  #columns = null;
  #limits = {};
  #events = [];
  #firstRow = 0;
  #visibleRows = 1;
  #row = 0;
  #selection = null;

  /** `onSeek` takes a row, and `onSelect` the first and the last row of a drag, or null after a click. */
  constructor(container, onSeek, onSelect) {
    this.#container = container;
    container.append(this.#canvas, this.#selectionElement, this.#playhead);
    new ResizeObserver(() => this.#draw()).observe(container);
    matchMedia("(prefers-color-scheme: dark)").onchange = () => this.#draw();

    let anchor = null;
    container.onpointerdown = (event) => {
      if (event.button !== 0) return;
      container.setPointerCapture(event.pointerId);
      anchor = { x: event.clientX, row: this.#getRowAt(event.clientX) };
      onSeek(anchor.row);
    };
    container.onpointermove = (event) => {
      if (!anchor || (!anchor.isDrag && Math.abs(event.clientX - anchor.x) < MIN_DRAG_PIXELS)) return;
      anchor.isDrag = true;
      const row = this.#getRowAt(event.clientX);
      onSelect([Math.min(anchor.row, row), Math.max(anchor.row, row)]);
      onSeek(row);
    };
    container.onlostpointercapture = () => anchor = null;
    container.addEventListener("wheel", (event) => {
      event.preventDefault();
      if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) {
        this.#setView(this.#firstRow + event.deltaX / container.clientWidth * this.#visibleRows, this.#visibleRows);
      } else {
        this.zoom(Math.exp(-event.deltaY * ZOOM_PER_WHEEL_PIXEL), this.#getRowAt(event.clientX));
      }
    }, { passive: false });
  }

  get #rowCount() {
    return this.#columns?.steering.length ?? 1;
  }

  /** Takes a Float32Array for each column, by name. The view is kept if the row count is unchanged. */
  setColumns(columns) {
    const isSameLength = columns.steering.length === this.#rowCount;
    this.#columns = columns;
    const findMaximum = (values) => values.reduce((maximum, value) => Math.max(maximum, Math.abs(value) || 0), 0.1);
    const steeringLimit = Math.max(findMaximum(columns.steering), findMaximum(columns.predicted));
    this.#limits = {
      Steering: [-steeringLimit, steeringLimit],
      Throttle: [columns.throttle.some((value) => value < 0) ? -1 : 0, 1],
      Speed: [0, findMaximum(columns.speed)],
    };
    this.#setView(isSameLength ? this.#firstRow : 0, isSameLength ? this.#visibleRows : this.#rowCount);
  }

  /** Takes objects with a `type` of EVENT_COLORS, a `first_row` and a `last_row`. */
  setEvents(events) {
    this.#events = events;
    this.#draw();
  }

  /** Moves the playhead, and scrolls to it if it is out of view. */
  setRow(row) {
    this.#row = row;
    if (row + 1 <= this.#firstRow || row >= this.#firstRow + this.#visibleRows) {
      this.#setView(row - this.#visibleRows / 2, this.#visibleRows);
    }
    this.#positionOverlays();
  }

  setSelection(selection) {
    this.#selection = selection;
    this.#positionOverlays();
  }

  /** Magnifies by `factor` around `centerRow`. */
  zoom(factor, centerRow = this.#row) {
    const visibleRows = Math.min(Math.max(this.#visibleRows / factor, MIN_VISIBLE_ROWS), this.#rowCount);
    this.#setView(centerRow - (centerRow - this.#firstRow) * visibleRows / this.#visibleRows, visibleRows);
  }

  #setView(firstRow, visibleRows) {
    this.#visibleRows = visibleRows;
    this.#firstRow = clamp(firstRow, 0, this.#rowCount - visibleRows);
    this.#draw();
    this.#positionOverlays();
  }

  #getRowAt(clientX) {
    const { left, width } = this.#container.getBoundingClientRect();
    const row = this.#firstRow + clamp((clientX - left) / width, 0, 0.999999) * this.#visibleRows;
    return clamp(Math.floor(row), 0, this.#rowCount - 1);
  }

  /** Returns the position of the start of `row`, as a fraction of the width. */
  #getFraction(row) {
    return (row - this.#firstRow) / this.#visibleRows;
  }

  #positionOverlays() {
    this.#playhead.style.left = `${100 * this.#getFraction(this.#row + 0.5)}%`;
    this.#selectionElement.hidden = !this.#selection;
    if (!this.#selection) return;
    this.#selectionElement.style.left = `${100 * this.#getFraction(this.#selection[0])}%`;
    this.#selectionElement.style.right = `${100 - 100 * this.#getFraction(this.#selection[1] + 1)}%`;
  }

  #draw() {
    const { clientWidth: width, clientHeight: height } = this.#container;
    if (!this.#columns || !width) return;
    Object.assign(this.#canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
    const context = this.#canvas.getContext("2d");
    context.scale(devicePixelRatio, devicePixelRatio);
    context.font = "11px system-ui, sans-serif";
    context.lineJoin = "round";
    const style = getComputedStyle(this.#container);
    const setColor = (name) => context.fillStyle = context.strokeStyle = style.getPropertyValue(`--${name}`);

    for (const lane of LANES) {
      const [minimum, maximum] = this.#limits[lane.label];
      const getY = (value) => lane.top + lane.height * (maximum - value) / (maximum - minimum);
      setColor("border");
      context.fillRect(0, getY(0), width, 1);
      for (const [name, color] of Object.entries(lane.colors)) {
        setColor(color);
        this.#drawColumn(context, this.#columns[name], getY, width);
      }
    }
    for (const event of this.#events) {
      const left = width * this.#getFraction(event.first_row);
      const eventWidth = Math.max(2, width * this.#getFraction(event.last_row + 1) - left);
      setColor(EVENT_COLORS[event.type]);
      context.fillRect(left, EVENT_LANE.top, eventWidth, EVENT_LANE.height);
      context.globalAlpha = event.type === "mark" ? 0.45 : 0.12;
      context.fillRect(left, 0, eventWidth, EVENT_LANE.top);
      context.globalAlpha = 1;
    }
    for (const { label, top, colors } of LANES) {
      const isRecorded = this.#columns[Object.keys(colors)[0]].some(Number.isFinite);
      const text = isRecorded ? label : `${label}: not recorded`;
      setColor("inset");
      context.fillRect(0, top - 1, context.measureText(text).width + 12, 15);
      setColor("muted");
      context.fillText(text, 6, top + 10);
    }
    for (let x = 0; x < width - TICK_SPACING_PIXELS / 2; x += TICK_SPACING_PIXELS) {
      const row = Math.floor(this.#firstRow + x / width * this.#visibleRows);
      context.fillRect(x, AXIS_BASELINE - 9, 1, 14);
      context.fillText(formatDuration(this.#columns.seconds[row]), x + 5, AXIS_BASELINE);
    }
  }

  /** Draws the minimum and the maximum of the rows in each pixel, so that no peak is lost at any zoom. */
  #drawColumn(context, values, getY, width) {
    const rowsPerPoint = Math.max(1, Math.floor(this.#visibleRows / width));
    const endRow = Math.min(values.length, Math.ceil(this.#firstRow + this.#visibleRows) + 1);
    let isConnected = false;
    context.beginPath();
    for (let start = Math.max(0, Math.floor(this.#firstRow) - 1); start < endRow; start += rowsPerPoint) {
      let minimum = Infinity;
      let maximum = -Infinity;
      for (const value of values.subarray(start, start + rowsPerPoint)) {
        if (value < minimum) minimum = value;
        if (value > maximum) maximum = value;
      }
      const x = width * this.#getFraction(start + rowsPerPoint / 2);
      if (minimum <= maximum) {
        if (!isConnected) context.moveTo(x, getY(minimum));
        context.lineTo(x, getY(minimum));
        context.lineTo(x, getY(maximum));
      }
      isConnected = minimum <= maximum;
    }
    context.stroke();
  }
}

// Seeks and plays the open recording: its frame, its readouts and its position on the timeline.

import { getJson } from "./api.js";
import { Camera, SteeringGauge } from "./camera.js";
import { clamp, formatDuration, formatNumber, formatSentence, getElement, renderReadouts, setText } from "./dom.js";
import { Timeline } from "./timeline.js";

export class Player {
  row = 0;
  #recordingId = null;
  #columns = null;
  #camera = new Camera(getElement("recording-camera"));
  #gauge = new SteeringGauge(getElement("recording-gauge"), "Recorded steering");
  #isLoadingFrame = false;
  #isFrameStale = false;
  #animationFrame = null;

  /** `onSelect` takes the range of rows that is dragged over on the timeline. */
  constructor(onSelect) {
    const seekByUser = (row) => {
      this.pause();
      this.seek(row);
    };
    this.timeline = new Timeline(getElement("timeline"), seekByUser, onSelect);
    getElement("seek").oninput = (event) => seekByUser(event.target.valueAsNumber);
    getElement("play").onclick = () => this.togglePlayback();
    getElement("zoom-in").onclick = () => this.timeline.zoom(2);
    getElement("zoom-out").onclick = () => this.timeline.zoom(0.5);
  }

  /** Shows a recording. The position is kept if it is the one that is already shown. */
  load(recordingId, columns) {
    if (recordingId !== this.#recordingId) {
      this.pause();
      this.#camera.clear();
      this.row = 0;
    }
    this.#recordingId = recordingId;
    this.#columns = columns;
    getElement("seek").max = columns.steering.length - 1;
    this.timeline.setColumns(columns);
    this.seek(this.row);
  }

  seek(requestedRow) {
    const { steering, predicted, throttle, speed, seconds, line } = this.#columns;
    const row = this.row = clamp(requestedRow, 0, steering.length - 1);
    getElement("seek").value = row;
    this.timeline.setRow(row);
    this.#gauge.setSteering({ driver: steering[row], model: predicted[row] });
    renderReadouts(getElement("recording-readouts"), {
      Time: formatDuration(seconds[row]),
      Line: String(line[row]),
      Speed: formatNumber(speed[row], 1, " mph"),
      Steering: formatNumber(steering[row], 2),
      Predicted: formatNumber(predicted[row], 2),
      Throttle: formatNumber(throttle[row], 2),
    });
    this.#loadFrame();
  }

  togglePlayback() {
    if (this.#animationFrame !== null) return this.pause();
    const { seconds } = this.#columns;
    if (this.row === seconds.length - 1) this.seek(0);
    let playbackSeconds = seconds[this.row];
    let previousTime = performance.now();
    const advance = () => {
      const now = performance.now();
      playbackSeconds += (now - previousTime) / 1000 * getElement("playback-rate").value;
      previousTime = now;
      let row = this.row;
      while (seconds[row + 1] <= playbackSeconds) row++;
      if (row !== this.row) this.seek(row);
      if (row === seconds.length - 1) this.pause();
      else this.#animationFrame = requestAnimationFrame(advance);
    };
    setText(getElement("play"), "Pause");
    advance();
  }

  pause() {
    cancelAnimationFrame(this.#animationFrame);
    this.#animationFrame = null;
    setText(getElement("play"), "Play");
  }

  /** Keeps at most one request in flight, and skips the rows that were passed meanwhile. */
  async #loadFrame() {
    this.#isFrameStale = true;
    if (this.#isLoadingFrame) return;
    this.#isLoadingFrame = true;
    const notice = getElement("frame-notice");
    while (this.#isFrameStale) {
      this.#isFrameStale = false;
      const row = this.row;
      let message = "";
      try {
        const view = await getJson(`recordings/${this.#recordingId}/frames/${row}`);
        await this.#camera.drawView(view);
        message = view.driver === "model" ? "A model steered here." : "";
      } catch (error) {
        this.#camera.clear();
        message = formatSentence(error.message);
      }
      notice.hidden = !message;
      setText(notice, message);
      getElement("recording-camera").dataset.row = row;
    }
    this.#isLoadingFrame = false;
  }
}

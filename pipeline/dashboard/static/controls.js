// Turns the keyboard, a pointer and a gamepad into the requests of a takeover.
//
// Input is sent from animation frames, which stop when the page is frozen or hidden. The bridge then brakes.

import { clamp, isNativeKey } from "./dom.js";

const INPUT_INTERVAL_MILLISECONDS = 30;
const MAX_STEP_SECONDS = 0.1;
// In full locks per second. The simulator's own keys have 2.5, which is too abrupt to follow a curve.
const KEY_STEERING_RATE = 0.9;
const CENTERING_RATE = 0.9;
const KEY_THROTTLE = 0.6;
const KEY_BRAKE = -0.3;
const STICK_DEAD_ZONE = 0.08;
const KEY_ACTIONS = {
  ArrowLeft: "left",
  KeyA: "left",
  ArrowRight: "right",
  KeyD: "right",
  ArrowUp: "throttle",
  KeyW: "throttle",
  ArrowDown: "brake",
  KeyS: "brake",
};
// Indices in the standard gamepad mapping.
const BUTTONS = { toggle: 0, retrain: 2, brake: 6, throttle: 7 };

export class Controls {
  /** Whether this page is sending input. */
  isSteering = false;
  #isVisible = false;
  #car = null;
  #steering = 0;
  #heldActions = new Set();
  #drag = null;
  #pressedButtons = new Set();
  #lastInputTime = 0;
  #animationFrame = 0;
  #sendRequest;
  #retrain;

  /**
   * @param surface The element on which a drag steers.
   * @param sendRequest Sends a request of the bridge's control protocol.
   * @param retrain Called for the key and the gamepad button that retrain.
   */
  constructor(surface, sendRequest, retrain) {
    this.#sendRequest = sendRequest;
    this.#retrain = retrain;
    addEventListener("keydown", (event) => this.#handleKeyDown(event));
    addEventListener("keyup", (event) => this.#heldActions.delete(KEY_ACTIONS[event.code]));
    for (const type of ["blur", "pagehide", "gamepaddisconnected", "contextmenu"]) {
      addEventListener(type, () => this.pause());
    }
    document.addEventListener("visibilitychange", () => this.pause());
    addEventListener("gamepadconnected", () => this.#requestUpdate());
    surface.addEventListener("pointerdown", (event) => this.#startDrag(event, surface));
    surface.addEventListener("pointermove", (event) => {
      if (this.#drag) this.#drag.offset = 2 * (event.clientX - this.#drag.startX) / surface.clientWidth;
    });
    surface.addEventListener("pointerup", () => {
      if (this.#drag?.endsTakeover) this.handBack();
      this.#drag = null;
    });
    surface.addEventListener("pointercancel", () => this.pause());
  }

  setVisible(isVisible) {
    this.#isVisible = isVisible;
    if (isVisible) this.#requestUpdate();
    else this.pause();
  }

  /** Takes the car's latest state, or null if there is no car. */
  setCar(car) {
    this.#car = car;
    if (!car) this.pause();
  }

  takeOver() {
    if (this.isSteering || !this.#car) return;
    this.isSteering = true;
    this.#steering = this.#car.steering;
    this.#lastInputTime = performance.now();
    this.#sendRequest({ type: "take_over" });
    this.#requestUpdate();
  }

  handBack() {
    this.stopSteering();
    this.#sendRequest({ type: "hand_back" });
  }

  /** Brakes, if this page is steering. Regaining the focus does not resume: the person must act again. */
  pause() {
    if (this.isSteering) this.#sendRequest({ type: "pause" });
    this.stopSteering();
  }

  /** Stops sending input, and forgets the held keys, whose release this page may never see. */
  stopSteering() {
    this.isSteering = false;
    this.#heldActions.clear();
    this.#drag = null;
  }

  #toggleTakeover() {
    if (this.isSteering) this.handBack();
    else this.takeOver();
  }

  #handleKeyDown(event) {
    if (!this.#isVisible || event.ctrlKey || event.metaKey || event.altKey) return;
    if (!this.isSteering && isNativeKey(event)) return;
    const action = KEY_ACTIONS[event.code];
    if (this.#car && (action || event.code === "Space")) event.preventDefault();
    if (event.repeat) return;
    if (event.code === "KeyR") this.#retrain();
    if (event.code === "Space") this.#toggleTakeover();
    if (action && this.#car) {
      this.takeOver();
      this.#heldActions.add(action);
    }
  }

  #startDrag(event, surface) {
    if (event.button !== 0 || !this.#car) return;
    const endsTakeover = !this.isSteering && this.#car.pilot_state !== "paused";
    this.takeOver();
    surface.setPointerCapture(event.pointerId);
    this.#drag = { startX: event.clientX, startSteering: this.#steering, offset: 0, endsTakeover };
  }

  #requestUpdate() {
    cancelAnimationFrame(this.#animationFrame);
    this.#animationFrame = requestAnimationFrame(() => this.#update());
  }

  #update() {
    const gamepad = navigator.getGamepads?.().find(Boolean);
    if (!this.#isVisible || !(gamepad || this.isSteering)) return;
    this.#requestUpdate();
    if (gamepad) this.#handleGamepadButtons(gamepad);
    const now = performance.now();
    if (!this.isSteering || now - this.#lastInputTime < INPUT_INTERVAL_MILLISECONDS) return;
    const stepSeconds = Math.min((now - this.#lastInputTime) / 1000, MAX_STEP_SECONDS);
    this.#lastInputTime = now;
    this.#steering = clamp(this.#computeSteering(gamepad, stepSeconds), -1, 1);
    this.#sendRequest({ type: "input", steering: this.#steering, throttle: this.#computeThrottle(gamepad) });
  }

  #handleGamepadButtons(gamepad) {
    const pressedButtons = new Set(Object.values(BUTTONS).filter((index) => gamepad.buttons[index]?.pressed));
    const isNewPress = (index) => pressedButtons.has(index) && !this.#pressedButtons.has(index);
    if (document.hasFocus()) {
      if (isNewPress(BUTTONS.toggle)) this.#toggleTakeover();
      if (isNewPress(BUTTONS.retrain)) this.#retrain();
    }
    this.#pressedButtons = pressedButtons;
  }

  #computeSteering(gamepad, stepSeconds) {
    if (this.#drag) return this.#drag.startSteering + this.#drag.offset;
    const direction = Number(this.#heldActions.has("right")) - Number(this.#heldActions.has("left"));
    if (direction) {
      const rate = KEY_STEERING_RATE + (direction * this.#steering < 0 ? CENTERING_RATE : 0);
      return this.#steering + direction * rate * stepSeconds;
    }
    const stick = gamepad?.axes[0] ?? 0;
    if (Math.abs(stick) > STICK_DEAD_ZONE) {
      // The square gives finer control near the center, where most steering is.
      return Math.sign(stick) * ((Math.abs(stick) - STICK_DEAD_ZONE) / (1 - STICK_DEAD_ZONE)) ** 2;
    }
    const maxChange = CENTERING_RATE * stepSeconds;
    return this.#steering - clamp(this.#steering, -maxChange, maxChange);
  }

  /** Returns null to leave the speed to the bridge. */
  #computeThrottle(gamepad) {
    const getTrigger = (index) => gamepad?.buttons[index]?.value ?? 0;
    if (this.#heldActions.has("brake")) return KEY_BRAKE;
    if (getTrigger(BUTTONS.brake) > STICK_DEAD_ZONE) return -getTrigger(BUTTONS.brake);
    if (this.#heldActions.has("throttle")) return KEY_THROTTLE;
    return getTrigger(BUTTONS.throttle) > STICK_DEAD_ZONE ? getTrigger(BUTTONS.throttle) : null;
  }
}

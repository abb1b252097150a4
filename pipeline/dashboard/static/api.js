// Requests to the dashboard's server, and its periodically polled status.

const IDLE_POLL_MILLISECONDS = 1500;
const BUSY_POLL_MILLISECONDS = 400;

const statusListeners = [];
let pollTimer;
let pollCount = 0;

/** Returns the response to a request for `path` under /api, or throws an Error with a message for the user. */
export async function sendRequest(path, options = {}) {
  let response;
  try {
    response = await fetch(`/api/${path}`, options);
  } catch (error) {
    if (error.name === "AbortError") throw error;
    throw new Error("the dashboard's server does not answer");
  }
  if (response.ok) return response;
  const body = await response.json().catch(() => ({ error: response.statusText }));
  throw new Error(body.error);
}

export async function getJson(path, signal) {
  return (await sendRequest(path, { signal })).json();
}

/** Sends a request that changes something, and refreshes the status. */
export async function postJson(path, body = {}) {
  const response = await sendRequest(path, { method: "POST", body: JSON.stringify(body) });
  pollStatus();
  return response.json();
}

/** Calls `listener` with each status, or with null while the server does not answer. */
export function addStatusListener(listener) {
  statusListeners.push(listener);
}

export function isJobActive(job) {
  return job.state === "queued" || job.state === "running";
}

/** Requests the status now, and then periodically. */
export async function pollStatus() {
  clearTimeout(pollTimer);
  const pollIndex = ++pollCount;
  const status = await getJson("status").catch(() => null);
  if (pollIndex !== pollCount) return;
  const isBusy = status?.jobs.some(isJobActive);
  pollTimer = setTimeout(pollStatus, isBusy ? BUSY_POLL_MILLISECONDS : IDLE_POLL_MILLISECONDS);
  for (const listener of statusListeners) listener(status);
}

// The client of the review server. Each edit stays in localStorage until the server has persisted it.

const STORAGE_PREFIX = `constrain ${location.pathname} `;
const SERVER_UNREACHABLE_MESSAGE =
  "The review server is not responding. Restart it with the same command. Your edits are stored in this browser until then.";

/** The unsent edits. Each entry has an `edit` and an optional `onResponse` callback. */
const outbox = [];
let flushPromise = null;
/** The last permanent error. It is displayed again after a transient alert ends. */
let persistentAlert = "";

/** The server rejected the request, and a retry cannot succeed. */
class RequestRejectedError extends Error {}
/** A running extraction has not written the record yet, so the request can be retried. */
class RecordPendingError extends Error {}

async function sendRequest(path, options) {
  let response;
  try {
    response = await fetch(path, options);
  } catch {
    showAlert(SERVER_UNREACHABLE_MESSAGE);
    throw new Error(SERVER_UNREACHABLE_MESSAGE);
  }
  if (response.ok) return response;
  const reason = await response.text();
  if (response.status === 400 || response.status === 409) throw new RequestRejectedError(reason);
  if (response.status === 425) {
    showAlert(reason);
    throw new RecordPendingError(reason);
  }
  showAlert(`The server cannot save edits, so they are queued in this browser: ${reason}`);
  throw new Error(reason);
}

async function fetchJson(path, parameters = {}) {
  return (await sendRequest(`${path}?${new URLSearchParams(parameters)}`)).json();
}

async function fetchRecordList(query) {
  if (!standaloneData) return fetchJson("records", { q: query });
  const normalizedQuery = normalizeSearchText(query).trim();
  const rows = standaloneData.recordList.rows.filter((_, index) => standaloneData.records[index].searchText.includes(normalizedQuery));
  return { ...standaloneData.recordList, rows };
}

async function fetchRecord(key) {
  return standaloneData ? standaloneData.records.find((record) => record.key === key) : fetchJson("record", { key });
}

let editCount = 0;

/** Queue `edit` for sending. `onResponse` receives the server's response, or null if it was rejected. */
function enqueueEdit(edit, onResponse) {
  // Names sort chronologically, so that edits restored from localStorage are applied in order.
  const name = `${Date.now()}.${String(editCount++).padStart(8, "0")}.${crypto.randomUUID()}`;
  const itemDigest = edit.item ?? sourceView.fields.find((field) => edit.path && getFieldId(field) === getFieldId(edit))?.itemDigest;
  const entry = { edit: { ...edit, name, item: edit.action === "insert" ? null : itemDigest }, onResponse };
  outbox.push(entry);
  flushOutbox();
  localStorage.setItem(STORAGE_PREFIX + name, JSON.stringify(entry.edit));
}

/** Queue and send the edits that a previous page load left in localStorage. */
function restorePendingEdits() {
  const storageKeys = Object.keys(localStorage).filter((storageKey) => storageKey.startsWith(STORAGE_PREFIX));
  outbox.push(...storageKeys.sort().map((storageKey) => ({ edit: JSON.parse(localStorage.getItem(storageKey)) })));
  return flushOutbox();
}

/** Send the queued edits. The promise resolves when each one is saved, rejected or deferred. */
function flushOutbox() {
  flushPromise ??= sendQueuedEdits().finally(() => (flushPromise = null));
  return flushPromise;
}

async function sendQueuedEdits() {
  const pendingRecordKeys = new Set();
  let entry;
  while ((entry = outbox.find(({ edit }) => !pendingRecordKeys.has(edit.key)))) {
    getElement("saving").textContent = "Saving…";
    const { edit, onResponse } = entry;
    let response = null;
    try {
      response = await (await sendRequest("edit", { method: "POST", body: JSON.stringify(edit) })).json();
    } catch (error) {
      if (error instanceof RecordPendingError) {
        pendingRecordKeys.add(edit.key);
        continue;
      }
      if (!(error instanceof RequestRejectedError)) break;
      persistentAlert = `“${edit.text ?? edit.action}” was not saved: ${error.message}`;
    }
    outbox.splice(outbox.indexOf(entry), 1);
    localStorage.removeItem(STORAGE_PREFIX + edit.name);
    if (!pendingRecordKeys.size) showAlert(persistentAlert);
    onResponse?.(response);
  }
  getElement("saving").textContent = outbox.length ? "Not saved yet" : "All saved";
}

/** Return the output's version and flush the outbox. Return null if the request fails. */
async function fetchVersion() {
  try {
    const version = await fetchJson("version");
    await flushOutbox();
    if (!outbox.length) showAlert(persistentAlert);
    return version;
  } catch (error) {
    if (error instanceof RequestRejectedError) showAlert(error.message);
    return null;
  }
}

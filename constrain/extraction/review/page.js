// The record list, undo and redo, keyboard shortcuts, and page initialization.

const ROW_HEIGHT = 48;
const POLL_INTERVAL_MS = 1000;
/** A record must be displayed for this long before it can be approved. */
const MIN_DISPLAY_MS = 500;
const STATE_LABELS = {
  recheck: "check again",
  error: "failed",
  doubtful: "doubtful",
  edited: "edited",
  ok: "ok",
  empty: "no text",
  aside: "set aside",
  checked: "checked",
};

let recordList = { rows: [], totalCount: 0, checkedCount: 0, unmatchedIds: [] };
let filteredRows = [];
let currentKey = null;
let displayStartTime = Infinity;
let loadedVersion = null;

// The record list is virtualized: only the rows in the viewport have DOM elements.

const getCurrentRowIndex = () => filteredRows.findIndex(([key]) => key === currentKey);

function renderList() {
  const list = getElement("list");
  getElement("rows").style.height = `${filteredRows.length * ROW_HEIGHT}px`;
  const firstIndex = Math.floor(list.scrollTop / ROW_HEIGHT);
  const viewportRows = filteredRows.slice(firstIndex, firstIndex + Math.ceil(list.clientHeight / ROW_HEIGHT) + 1);
  const rowElements = viewportRows.map(([key, label, state], index) => {
    const row = createElement(
      "div",
      { className: "row", role: "option", id: `row-${firstIndex + index}`, title: label, onmousedown: () => openRecord(key) },
      createElement("div", {}, label),
      createElement("div", { className: `state ${state}` }, STATE_LABELS[state]),
    );
    Object.assign(row, { ariaSelected: key === currentKey, ariaPosInSet: firstIndex + index + 1, ariaSetSize: filteredRows.length });
    row.style.top = `${(firstIndex + index) * ROW_HEIGHT}px`;
    return row;
  });
  getElement("rows").replaceChildren(...rowElements);
  list.setAttribute("aria-activedescendant", `row-${getCurrentRowIndex()}`);
  Object.assign(getElement("progress"), { max: recordList.totalCount || 1, value: recordList.checkedCount });
  const filterSuffix = filteredRows.length < recordList.totalCount ? `, ${filteredRows.length} shown` : "";
  getElement("count").textContent = `${recordList.checkedCount} of ${recordList.totalCount} checked${filterSuffix}`;
}

/** Fetch, filter and render the list. With `preserveOrder`, the current rows keep their positions. */
async function loadList(preserveOrder = false) {
  const query = getElement("search").value;
  const fetchedList = await fetchRecordList(query);
  if (query !== getElement("search").value) return;
  recordList = fetchedList;
  loadedVersion = recordList.version;
  const selectedStates = getElement("filter").value.split(" ");
  const rowsByKey = new Map(recordList.rows.map((row) => [row[0], row]));
  const retainedRows = preserveOrder ? filteredRows.filter(([key]) => rowsByKey.has(key) || key === currentKey) : [];
  const retainedKeys = new Set(retainedRows.map(([key]) => key));
  const newRows = recordList.rows.filter(([key, , state]) => !retainedKeys.has(key) && selectedStates.includes(state));
  filteredRows = [...retainedRows.map((row) => rowsByKey.get(row[0]) ?? row), ...newRows];
  document.title = getElement("name").textContent = `Review of ${recordList.name}`;
  getElement("unmatched").textContent = recordList.unmatchedIds.length
    ? `The corrections for these ids are stored, but match no record: ${recordList.unmatchedIds.slice(0, 10).join(", ")}`
    : "";
  renderList();
}

async function applyFilters() {
  await loadList();
  if (getCurrentRowIndex() < 0) await openRecord(filteredRows[0]?.[0] ?? null);
  renderSource();
  scrollToFirstMatch();
}

function renderRecord(record) {
  if (record?.key !== sourceView.record?.key) {
    displayStartTime = performance.now();
    getElement("scroller").scrollTop = 0;
  }
  setSourceRecord(record);
  renderForm(record);
  getElement("aside").textContent = record?.state === "aside" ? "Take back" : "Set aside";
}

async function openRecord(key) {
  endTyping();
  currentKey = key;
  const list = getElement("list");
  const rowTop = getCurrentRowIndex() * ROW_HEIGHT;
  list.scrollTop = Math.min(rowTop, Math.max(list.scrollTop, rowTop + ROW_HEIGHT - list.clientHeight));
  renderList();
  // The URL fragment restores the current record after a reload.
  if (key) history.replaceState(null, "", `#${encodeURIComponent(key)}`);
  const record = key && (await fetchRecord(key));
  if (key === currentKey) renderRecord(record);
}

function moveToRecord(offset) {
  const row = filteredRows[getCurrentRowIndex() + offset];
  if (row) openRecord(row[0]);
}

// Editing. The server's response to an edit includes the inverse edit.

const undoStack = [];
const redoStack = [];
/** The id of the field whose consecutive keystrokes are coalesced into one undo step. */
let typingFieldId = null;

function updateUndoButtons() {
  getElement("undo").disabled = !undoStack.length;
  getElement("redo").disabled = !redoStack.length;
}

/** Send `edit`, push its inverse onto `inverseStack`, and pass the updated record to `onSaved`. */
function submitEdit(edit, inverseStack, onSaved) {
  enqueueEdit(edit, (response) => {
    getElement("fields").inert = false;
    if (!response) return;
    const { record, undo } = response;
    if (undo) inverseStack?.push(undo);
    updateUndoButtons();
    const row = recordList.rows.find(([key]) => key === record.key);
    if (row) {
      recordList.checkedCount += (record.state === "checked") - (row[2] === "checked");
      row[2] = record.state;
    }
    renderList();
    if (record.key === currentKey) renderRecord(record);
    onSaved?.(record);
  });
}

function submitTypingEdit(edit) {
  const isContinuation = typingFieldId === getFieldId(edit);
  typingFieldId = getFieldId(edit);
  redoStack.length = 0;
  submitEdit(edit, isContinuation ? null : undoStack);
}

function endTyping() {
  typingFieldId = null;
}

/** Submit `edit` as a separate undo step. */
function submitDiscreteEdit(edit, onSaved) {
  endTyping();
  redoStack.length = 0;
  submitEdit(edit, undoStack, onSaved);
}

/** Submit an edit that adds or removes fields. The form is inert until the response, because its list indexes are stale. */
function submitStructuralEdit(edit) {
  getElement("fields").inert = true;
  submitDiscreteEdit(edit, (record) => {
    const containerPath = edit.action === "remove" ? edit.path.slice(0, -1) : edit.path;
    const container = flattenFields(record.fields).find((field) => getFieldId(field) === getFieldId({ path: containerPath }));
    const addedField = edit.action === "add" && (container.inputType === "list" ? container.members.at(-1) : container);
    const firstLeaf = addedField && flattenFields(addedField).find((field) => !field.members);
    getElement(firstLeaf ? getFieldId(firstLeaf) : `${getFieldId(container)}-add`)?.focus();
  });
}

/** Undo or redo: submit the top edit of `sourceStack`, and push its inverse onto `inverseStack`. */
async function applyHistoryEdit(sourceStack, inverseStack) {
  endTyping();
  if (outbox.length) return setTimeout(() => getElement("alert").textContent || applyHistoryEdit(sourceStack, inverseStack), 30);
  const edit = sourceStack.pop();
  if (!edit) return;
  if (edit.key !== currentKey) await openRecord(edit.key);
  submitEdit(edit, inverseStack);
}

/** Mark the current record as right and advance, or focus its first invalid field. */
function approveRecord() {
  const key = sourceView.record?.key;
  if (key !== currentKey || performance.now() - displayStartTime < MIN_DISPLAY_MS) return;
  const invalidDateElements = [...elementsByFieldId.values()].find((elements) => elements.input && reportInvalidDate(elements));
  if (invalidDateElements) return invalidDateElements.input.focus();
  submitDiscreteEdit({ key, action: "check" }, (record) => {
    if (key !== currentKey) return;
    if (record.state === "checked") return moveToRecord(1);
    const invalidElements = elementsByFieldId.get(getFieldId(flattenFields(record.fields).find((field) => field.validationError)));
    invalidElements.input?.focus();
    invalidElements.validationError.scrollIntoView({ block: "nearest" });
  });
}

async function downloadWorkbook() {
  try {
    await flushOutbox();
    if (outbox.length) throw new Error("some edits are not saved yet");
    const response = await sendRequest("workbook");
    const warnings = JSON.parse(response.headers.get("constrain-warnings"));
    showAlert((persistentAlert = warnings.length ? `Not all edits are in the workbook. ${warnings.join(" ")}` : ""));
    const href = URL.createObjectURL(await response.blob());
    createElement("a", { href, download: `${recordList.name.replace(/\.\w+$/, "")}.xlsx` }).click();
  } catch (error) {
    showAlert((persistentAlert = `The workbook export failed: ${error.message}`));
  }
}

function toggleAsideState() {
  const key = sourceView.record?.key;
  if (key !== currentKey) return;
  const isAside = sourceView.record.state === "aside";
  submitDiscreteEdit({ key, action: "check", stage: isAside ? "withdrawn" : "aside" }, () => key !== currentKey || isAside || moveToRecord(1));
}

/** Render the changes from other tabs and other runs, without leaving the current record. */
async function pollForChanges() {
  const version = await fetchVersion();
  if (version !== null && version !== loadedVersion && !outbox.length) {
    await loadList(true);
    const key = currentKey;
    if (!key) return openRecord(filteredRows[0]?.[0] ?? null);
    // If the record no longer exists, it stays on display and the alert shows the reason.
    const record = await fetchRecord(key).catch((error) => showAlert(error.message));
    if (record && key === currentKey && !outbox.length) renderRecord(record);
  } else if (version !== null && currentKey !== (sourceView.record?.key ?? null)) {
    await openRecord(currentKey);
  }
}

function focusList() {
  getElement("list").focus();
  highlightField(null);
}

function focusText() {
  selectView(true);
  getElement("text").focus();
  getSelection().collapse(getElement("text").querySelector(".focused") ?? getElement("text"), 0);
}

function handleKeyDown(event) {
  const isInField = event.target.matches("input, select, textarea");
  const key = event.key.toLowerCase();
  const controlShortcuts = {
    enter: () => event.repeat || approveRecord(),
    z: () => (event.shiftKey ? applyHistoryEdit(redoStack, undoStack) : applyHistoryEdit(undoStack, redoStack)),
    y: () => applyHistoryEdit(redoStack, undoStack),
  };
  const singleKeyShortcuts = {
    j: () => moveToRecord(1),
    k: () => moveToRecord(-1),
    e: () => getElement("fields").querySelector("input, select, textarea")?.focus(),
    t: () => selectView(!sourceView.prefersText),
    "/": () => getElement("search").focus(),
  };
  const listShortcuts = { arrowdown: singleKeyShortcuts.j, arrowup: singleKeyShortcuts.k };
  let action = null;
  if (event.ctrlKey || event.metaKey) action = !standaloneData && event.target.id !== "search" && controlShortcuts[key];
  else if (key === "escape") action = focusList;
  else if (key === "f2") action = focusText;
  else if (key === "enter" && event.target.id === "text") action = () => applySelection()?.focus();
  // Key auto-repeat must not activate a button repeatedly.
  else if (event.repeat && event.target.matches("button") && key === "enter") action = () => {};
  else if (!isInField && !event.altKey) action = singleKeyShortcuts[key] ?? (event.target.id === "list" && listShortcuts[key]);
  if (!action) return;
  event.preventDefault();
  action();
}

async function initializePage() {
  document.body.classList.toggle("standalone", !!standaloneData);
  document.onkeydown = handleKeyDown;
  getElement("list").onscroll = window.onresize = renderList;
  getElement("search").oninput = getElement("filter").onchange = applyFilters;
  // Ignore the second click of a double click, because it would apply to the next record.
  getElement("check").onclick = (event) => event.detail > 1 || approveRecord();
  getElement("aside").onclick = (event) => event.detail > 1 || toggleAsideState();
  getElement("undo").onclick = () => applyHistoryEdit(undoStack, redoStack);
  getElement("redo").onclick = () => applyHistoryEdit(redoStack, undoStack);
  getElement("download").onclick = downloadWorkbook;
  updateUndoButtons();
  // Suppress the console error for a failed request that the alert already reports.
  window.onunhandledrejection = (event) => getElement("alert").textContent && event.preventDefault();
  if (!standaloneData) {
    await restorePendingEdits();
    const runPollLoop = () => pollForChanges().finally(() => setTimeout(runPollLoop, POLL_INTERVAL_MS));
    setTimeout(runPollLoop, POLL_INTERVAL_MS);
  }
  await loadList();
  const requestedKey = decodeURIComponent(location.hash.slice(1));
  await openRecord((filteredRows.find(([key]) => key === requestedKey) ?? filteredRows[0])?.[0] ?? null);
}

initializePage();

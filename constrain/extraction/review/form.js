// The form panel. The server supplies the field descriptions and their validation errors.

const ISO_DATE_PATTERN = /^\d{4}-\d\d-\d\d$/;

/** The DOM elements of each field, by field id. Reusing them preserves the caret during typing. */
let elementsByFieldId = new Map();
let renderedStructure = null;
let renderedRecordKey = null;

/** Return a string that changes whenever the form for `record` needs different elements. */
function serializeStructure(record) {
  const fieldLayouts = flattenFields(record.fields).map((field) => [field.path, field.inputType, field.members && field.isNull]);
  return JSON.stringify([record.key, fieldLayouts]);
}

function renderForm(record) {
  getElement("title").textContent = record ? `${record.label} · ${STATE_LABELS[record.state]}` : "No record";
  getElement("notice").textContent = record?.notice ?? "";
  const structure = record && serializeStructure(record);
  const isTyping = typingFieldId !== null && typingFieldId === document.activeElement.id && record?.key === renderedRecordKey;
  if (structure !== renderedStructure && isTyping) {
    // Another tab added or removed a list item. Defer the rebuild until the field loses focus.
    return document.activeElement.addEventListener("blur", () => setTimeout(() => renderForm(sourceView.record)), { once: true });
  }
  renderedRecordKey = record?.key;
  if (structure !== renderedStructure) {
    const focusedId = getElement("fields").contains(document.activeElement) && document.activeElement.id;
    renderedStructure = structure;
    elementsByFieldId = new Map();
    getElement("fields").replaceChildren(record ? buildField(record.fields, record.key) : "");
    if (focusedId) (getElement(focusedId) ?? getElement("fields").querySelector("button"))?.focus();
  }
  for (const field of record ? flattenFields(record.fields) : []) updateField(field, record.key);
}

/** Create and register the elements of `field`, and return their container. `key` is the record's key. */
function buildField(field, key) {
  const id = getFieldId(field);
  const elements = {
    warning: createElement("div", { className: "message warning", id: `${id}-warning` }),
    validationError: createElement("div", { className: "message validation-error", id: `${id}-validation-error`, role: "alert" }),
    metadata: createElement("div", { className: "message metadata" }),
  };
  elementsByFieldId.set(id, elements);
  const description = field.description && createElement("span", { className: "description" }, ` ${field.description}`);
  elements.container = field.members ? buildGroupField(field, key, elements, description) : buildInputField(field, key, elements, description);
  return elements.container;
}

function buildGroupField(field, key, elements, description) {
  const { path, name } = field;
  const createActionButton = (label, edit, properties) =>
    // Ignore the second click of a double click, because another button may have moved under the pointer.
    createButton(label, (event) => event.detail > 1 || submitStructuralEdit({ key, ...edit }), { className: "edit-only", ...properties });
  const members = field.members.map((member) => {
    if (field.inputType === "group") return buildField(member, key);
    const removeButton = createActionButton("✕", { action: "remove", path: member.path }, { ariaLabel: `Remove ${member.name}` });
    return createElement("div", { className: "item" }, buildField(member, key), removeButton);
  });
  const canAdd = field.inputType === "list" || field.isNull;
  const canClear = field.isNullable && !field.isNull && typeof path.at(-1) === "string";
  return createElement(
    "fieldset",
    { className: path.length ? "" : "root" },
    createElement("legend", {}, name, description),
    elements.warning,
    elements.validationError,
    ...members,
    elements.metadata,
    canAdd && createActionButton(field.inputType === "list" ? `Add to ${name}` : `Fill in ${name}`, { action: "add", path }, { id: `${getFieldId(field)}-add` }),
    canClear && createActionButton(`${name} is not stated`, { action: "put", path, text: "null" }),
  );
}

function createInput(field) {
  if (field.inputType === "choice") {
    const options = [{ label: "", json: "" }, ...field.choices];
    if (!options.some((option) => option.json === field.text)) options.push({ label: field.text, json: field.text });
    return createElement("select", {}, ...options.map(({ label, json }) => createElement("option", { value: json }, label)));
  }
  if (field.inputType === "string" || field.inputType === "json") return createElement("textarea", { rows: 1 });
  const isDate = field.inputType === "date" && (!field.text || (ISO_DATE_PATTERN.test(field.text) && !field.validationError));
  if (isDate) return createElement("input", { type: "date", max: "9999-12-31" });
  const isNumber = ["number", "integer", "decimal"].includes(field.inputType);
  return createElement("input", { type: "text", inputMode: isNumber ? "decimal" : "text", title: `Example: ${field.example}` });
}

function buildInputField(field, key, elements, description) {
  const id = getFieldId(field);
  const { path } = field;
  const input = Object.assign(createInput(field), { id, readOnly: !!standaloneData, autocomplete: "off" });
  if (standaloneData && field.inputType === "choice") input.disabled = true;
  input.setAttribute("aria-describedby", `${id}-validation-error ${id}-warning`);
  input.onfocus = input.onclick = () => highlightField(id);
  input.onblur = endTyping;
  input.oninput = () => {
    // A date input exposes its value only when that is a valid date.
    if (!reportInvalidDate(elements)) submitTypingEdit({ key, action: "type", path, item: elements.itemDigest, text: input.value });
  };
  input.onkeyup = () => reportInvalidDate(elements);
  elements.input = input;
  if (field.isNullable) {
    elements.nullCheckbox = createElement("input", { type: "checkbox", ariaLabel: `${field.name} is not stated`, disabled: !!standaloneData });
    elements.nullCheckbox.onchange = () => {
      if (!elements.nullCheckbox.checked) return input.focus();
      input.value = "";
      submitDiscreteEdit({ key, action: "put", path, text: "null" });
    };
  }
  return createElement(
    "div",
    { className: `field ${field.inputType}` },
    createElement("label", { htmlFor: id }, field.name),
    description,
    createElement("div", { className: "control" }, input, elements.nullCheckbox && createElement("label", {}, elements.nullCheckbox, " not stated")),
    elements.validationError,
    elements.warning,
    elements.metadata,
  );
}

/** Display an error and return true if `input` contains an incomplete or invalid date. */
function reportInvalidDate({ input, validationError }) {
  if (!input.validity.badInput) return false;
  validationError.textContent = "This date is incomplete or invalid, so it is not saved.";
  input.ariaInvalid = true;
  return true;
}

/** Copy the value and the annotations of `field` into its existing elements. */
function updateField(field, key) {
  const elements = elementsByFieldId.get(getFieldId(field));
  elements.itemDigest = field.itemDigest;
  const previousError = elements.validationError.textContent;
  elements.warning.textContent = field.warning;
  if (previousError !== field.validationError) elements.validationError.textContent = field.validationError;
  elements.container.classList.toggle("has-warning", !!field.warning);
  const metadata = [
    field.isCorrected && "corrected",
    field.confidence != null && `confidence ${field.confidence.toFixed(2)}`,
    sourceView.record?.pageCount > 1 && field.page && `page ${field.page}`,
  ];
  const alternativeButtons = field.alternatives.map(({ label, json }) =>
    createButton(`or ${label}`, () => submitDiscreteEdit({ key, action: "put", path: field.path, text: json }), { disabled: !!standaloneData }),
  );
  elements.metadata.replaceChildren(...[metadata.filter(Boolean).join(" · "), ...alternativeButtons].filter(Boolean));
  if (!elements.input) return;
  elements.input.ariaInvalid = !!field.validationError;
  if (elements.nullCheckbox) elements.nullCheckbox.checked = field.isNull;
  const isBeingEdited = typingFieldId === getFieldId(field) || outbox.length > 0;
  if (!reportInvalidDate(elements) && !isBeingEdited && elements.input.value !== field.text) elements.input.value = field.text;
  if (field.validationError && !previousError && elements.input === document.activeElement) elements.validationError.scrollIntoView({ block: "nearest" });
}

/** Copy the selected text into the last focused field. Return its input, or null if nothing was copied. */
function applySelection() {
  const selectedText = getSelection().toString().replace(/\s+/g, " ").trim();
  const field = sourceView.fields.find((candidate) => getFieldId(candidate) === sourceView.focusedFieldId);
  if (standaloneData || !selectedText || !field || field.inputType === "choice") return null;
  submitDiscreteEdit({ key: sourceView.record.key, action: "select", path: field.path, text: selectedText });
  return getElement(getFieldId(field));
}

// The text is contenteditable only to provide a caret for keyboard selection.
getElement("text").onbeforeinput = (event) => event.preventDefault();
getElement("text").onmousedown = () => (sourceView.isSelecting = true);
// Listen on the window, because a drag can end outside the text.
addEventListener("mouseup", (event) => {
  if (sourceView.isSelecting || getElement("text").contains(event.target)) applySelection();
  sourceView.isSelecting = false;
});

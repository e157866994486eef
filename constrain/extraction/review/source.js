// The source panel: the page image with each value's bounding box, or the text with each value's span.

const sourceView = {
  record: null,
  fields: [],
  focusedFieldId: null,
  pageNumber: 1,
  prefersText: false,
  isSelecting: false,
  textRenderKey: null,
};

const getFieldId = (field) => `field-${encodeURIComponent(JSON.stringify(field.path))}`;
const isTextViewActive = () => !sourceView.record?.pageCount || sourceView.prefersText;

/** Return `field` and all its descendants in pre-order. */
function flattenFields(field) {
  return [field, ...(field.members ?? []).flatMap(flattenFields)];
}

function setSourceRecord(record) {
  const isNewRecord = record?.key !== sourceView.record?.key;
  sourceView.record = record;
  sourceView.fields = record ? flattenFields(record.fields) : [];
  if (isNewRecord) {
    sourceView.focusedFieldId = null;
    sourceView.pageNumber = sourceView.fields.find((field) => field.bbox)?.page ?? 1;
    getElement("text").scrollTop = getElement("page-view").scrollTop = 0;
  }
  renderSource();
  if (isNewRecord) scrollToFirstMatch();
}

/** Return the [start, end) spans of `characters` that match the search query, ignoring case and accents. */
function findSearchMatches(characters) {
  const query = normalizeSearchText(getElement("search").value).trim();
  if (!query) return [];
  let normalizedText = "";
  const sourceIndexes = [];
  let previousPiece = "";
  characters.forEach((character, index) => {
    const piece = normalizeSearchText(character);
    if (piece === " " && previousPiece === " ") return;
    previousPiece = piece || previousPiece;
    normalizedText += piece;
    sourceIndexes.push(...Array(piece.length).fill(index));
  });
  const matches = [];
  for (let offset = normalizedText.indexOf(query); offset >= 0; offset = normalizedText.indexOf(query, offset + query.length)) {
    matches.push([sourceIndexes[offset], sourceIndexes[offset + query.length - 1] + 1]);
  }
  return matches;
}

/** Render the highlighted text. Rendering clears the selection, so it is skipped if one is active or nothing changed. */
function renderText() {
  const renderKey = JSON.stringify([
    sourceView.record?.key,
    sourceView.record?.text.length,
    sourceView.fields.map(({ span }) => span),
    sourceView.focusedFieldId,
    getElement("search").value,
  ]);
  const isSelecting = sourceView.isSelecting || (document.activeElement === getElement("text") && !getSelection().isCollapsed);
  const isSameRecord = JSON.parse(sourceView.textRenderKey)?.[0] === sourceView.record?.key;
  if (renderKey === sourceView.textRenderKey || (isSelecting && isSameRecord)) return;
  sourceView.textRenderKey = renderKey;
  // Spans are in code points, whereas JavaScript indexes strings by UTF-16 code unit.
  const characters = Array.from(sourceView.record?.text ?? "");
  const classNames = Array(characters.length).fill("");
  for (const { span } of sourceView.fields) if (span) classNames.fill("value", ...span);
  for (const match of findSearchMatches(characters)) classNames.fill("search-match", ...match);
  const focusedField = sourceView.fields.find((field) => getFieldId(field) === sourceView.focusedFieldId);
  if (focusedField?.span) classNames.fill("focused", ...focusedField.span);

  const fragment = document.createDocumentFragment();
  let start = 0;
  for (let end = 1; end <= characters.length; end++) {
    if (classNames[end] === classNames[start]) continue;
    const segment = characters.slice(start, end).join("").replaceAll("\f", "\n");
    fragment.append(classNames[start] ? createElement("mark", { className: classNames[start] }, segment) : segment);
    start = end;
  }
  getElement("text").replaceChildren(fragment);
}

function renderPageImage() {
  const url = `page?${new URLSearchParams({ key: sourceView.record.key, number: sourceView.pageNumber })}`;
  let image = getElement("page-image").querySelector("img");
  if (image?.getAttribute("src") !== url) {
    image = createElement("img", { src: url, alt: `Page ${sourceView.pageNumber}`, onload: scrollToFocusedField });
  }
  const overlays = sourceView.fields.filter((field) => field.bbox && field.page === sourceView.pageNumber).map((field) => {
    const [left, top, right, bottom] = field.bbox.map((fraction) => fraction * 100);
    const className = getFieldId(field) === sourceView.focusedFieldId ? "bbox focused" : "bbox";
    const overlay = createElement("div", { className, title: field.name, onclick: () => getElement(getFieldId(field)).focus() });
    overlay.style.inset = `${top}% ${100 - right}% ${100 - bottom}% ${left}%`;
    return overlay;
  });
  getElement("page-image").replaceChildren(image, ...overlays);
}

function renderSource() {
  const pageCount = sourceView.record?.pageCount ?? 0;
  getElement("views").hidden = !pageCount;
  getElement("text").hidden = !isTextViewActive();
  getElement("page-view").hidden = isTextViewActive();
  getElement("show-text").ariaPressed = isTextViewActive();
  getElement("show-page").ariaPressed = !isTextViewActive();
  getElement("page-number").textContent = isTextViewActive() ? "" : `page ${sourceView.pageNumber} of ${pageCount}`;
  getElement("previous-page").disabled = isTextViewActive() || sourceView.pageNumber <= 1;
  getElement("next-page").disabled = isTextViewActive() || sourceView.pageNumber >= pageCount;
  if (isTextViewActive()) renderText();
  else renderPageImage();
}

function scrollToFocusedField() {
  getElement(isTextViewActive() ? "text" : "page-view").querySelector(".focused")?.scrollIntoView({ block: "center" });
}

function scrollToFirstMatch() {
  if (!getElement("search").value.trim()) return;
  if (findSearchMatches(Array.from(sourceView.record?.text ?? "")).length) sourceView.prefersText = true;
  renderSource();
  getElement("text").querySelector(".search-match")?.scrollIntoView({ block: "center" });
}

/** Highlight and scroll to the source of the field `fieldId`. Null clears the highlight. */
function highlightField(fieldId) {
  sourceView.focusedFieldId = fieldId;
  sourceView.pageNumber = sourceView.fields.find((field) => getFieldId(field) === fieldId)?.page ?? sourceView.pageNumber;
  renderSource();
  scrollToFocusedField();
}

function selectView(prefersText) {
  sourceView.prefersText = prefersText;
  renderSource();
  scrollToFocusedField();
}

function changePage(offset) {
  sourceView.pageNumber += offset;
  renderSource();
}

getElement("show-page").onclick = () => selectView(false);
getElement("show-text").onclick = () => selectView(true);
getElement("previous-page").onclick = () => changePage(-1);
getElement("next-page").onclick = () => changePage(1);

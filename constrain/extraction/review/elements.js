"use strict";

const getElement = (id) => document.getElementById(id);

/** The records embedded in a standalone page, or null if the page comes from the server. */
const standaloneData = JSON.parse(getElement("data").textContent);

/** Create a DOM element. Strings in `children` are inserted as text and never parsed as HTML. */
function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.filter(Boolean));
  return element;
}

function createButton(label, onclick, properties = {}) {
  return createElement("button", { type: "button", onclick, ...properties }, label);
}

/** Return `text` in lowercase, without accents and with collapsed whitespace. */
function normalizeSearchText(text) {
  return text.normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase().replace(/\s+/g, " ");
}

function showAlert(message) {
  if (getElement("alert").textContent !== message) getElement("alert").textContent = message;
}

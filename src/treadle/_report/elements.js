"use strict";
// Making HTML and SVG elements, and formatting numbers. Text only ever becomes text nodes, never markup.

// What the reader has toggled, sorted or selected. It outlives a newer version of the page.
const viewState = new Map();

// Children may be nested lists. Those that are false, null or empty are left out, so `condition && child` works.
function fillElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element[name] = value;
    else element.setAttribute(name, value);
  }
  element.append(...children.flat(2).filter((child) => child || child === 0));
  return element;
}

function html(tag, attributes = {}, ...children) {
  return fillElement(document.createElement(tag), attributes, children);
}

function svg(tag, attributes = {}, ...children) {
  return fillElement(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

// The style sheet has eight colours. Later ones go round the hues by the golden angle.
function colour(index) {
  return index < 8 ? `var(--c${index})` : `hsl(${(index * 137.5) % 360} 55% 52%)`;
}

function colourSwatch(index) {
  return html("i", { class: "key", style: `background:${colour(index)}` });
}

function formatNumber(value, digits = 5) {
  const magnitude = Math.abs(value);
  if (magnitude && (magnitude < 1e-4 || magnitude >= 1e9)) return Number(value.toPrecision(digits)).toExponential();
  if (magnitude >= 1e3) return value.toLocaleString("en", { maximumFractionDigits: 0 });
  return value.toLocaleString("en", { maximumSignificantDigits: digits });
}

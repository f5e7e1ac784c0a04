// Numbers, colours and elements. The page's scripts are joined into one, and this is the first.
// A run's text reaches the page only as text nodes and attributes, never as markup.
"use strict";

const PALETTE = [
  ...["#2563eb", "#ea7317", "#14a37f", "#a855f7", "#e11d74", "#8a8f98"],
  ...["#06b6d4", "#ca8a04", "#84cc16", "#7c5c3e", "#f9a8d4", "#6366a1"],
];
const GREEN = "#14a37f";
const ORANGE = "#f97316";

function byId(id) {
  return document.getElementById(id);
}

function formatNumber(value) {
  if (value && Math.abs(value) < 0.01) return value.toExponential(1);
  const rounded = Number(value).toPrecision(3);
  return String(Number(rounded)); // without trailing zeros
}

function mean(values) {
  return values.reduce((sum, value) => sum + value, 0) / values.length;
}

/** Returns the lowest and the highest value. Math.min(...values) would fail on a long list. */
function extent(values) {
  let low = Infinity;
  let high = -Infinity;
  for (const value of values) {
    low = Math.min(low, value);
    high = Math.max(high, value);
  }
  return [low, high];
}

/** Joins the facts that apply. One that does not is false, null, 0 or empty. */
function joinFacts(facts) {
  return facts.filter(Boolean).join(" · ");
}

function paletteColour(index) {
  return PALETTE[index % PALETTE.length];
}

function tint(colour, share) {
  return `color-mix(in srgb, ${colour} ${Math.round(100 * share)}%, transparent)`;
}

/** Escapes control characters and direction marks, which would hide or reorder what the model wrote. */
function visible(text) {
  return text.replace(/[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g, (character) => {
    const code = character.charCodeAt(0);
    return code < 256 ? `\\x${code.toString(16).padStart(2, "0")}` : `\\u${code.toString(16)}`;
  });
}

/** Gives a node its attributes and children. A child is a node, a string or a list of those; falsy ones are skipped. */
function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  for (const child of children.flat()) {
    if (child) node.append(typeof child === "string" ? visible(child) : child);
  }
  return node;
}

function html(tag, attributes, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

function svg(tag, attributes, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

function swatch(colour) {
  return html("i", { style: `background: ${colour}` });
}

function legendKey(colour, text) {
  return html("span", { class: "key" }, swatch(colour), text);
}

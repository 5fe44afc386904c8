// Builds elements and spells values. Strings only ever become text nodes, never markup.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else element.setAttribute(name, value);
  }
  element.append(...present(children));
  return element;
}

const present = (children) => children.flat().filter((child) => child || child === 0);

export const html = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const byId = (id) => document.getElementById(id);

/** Leaves content that has not changed alone, so that its text stays selected. */
export function show(parent, ...children) {
  const fresh = fill(parent.cloneNode(), {}, children);
  if (!fresh.isEqualNode(parent)) parent.replaceChildren(...fresh.childNodes);
}

/** Puts these elements in order. The one with the focus is never moved, since it would lose it. */
export function arrange(parent, elements) {
  const wanted = new Set(elements);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  let next = parent.firstElementChild;
  for (const element of elements) {
    if (element === next || hasFocus(element)) next = element.nextElementSibling;
    else parent.insertBefore(element, next);
  }
}

export const hasFocus = (element) => element.contains(document.activeElement);

/** Labelled values, without those that are absent. */
export function facts(values) {
  const known = Object.entries(values).filter(([, value]) => value != null && value !== "");
  const fact = ([label, value]) => html("div", {}, html("dt", {}, label), html("dd", {}, value));
  return html("dl", { class: "facts" }, known.map(fact));
}

export const folded = (title, text) =>
  html("details", {}, html("summary", {}, title), html("pre", {}, text));

export function inClock(text) {
  const time = new Date(text);
  const isToday = time.toDateString() === new Date().toDateString();
  return isToday ? time.toLocaleTimeString() : time.toLocaleString();
}

export const inCounts = (count) => count?.toLocaleString("en");

function scaled(value, base, units) {
  let unit = 0;
  for (; value >= 999.5 && unit < units.length - 1; unit++) value /= base;
  return `${Number(value.toPrecision(3))} ${units[unit]}`.trim();
}

export const inBytes = (bytes) => scaled(bytes, 1024, ["B", "KiB", "MiB", "GiB", "TiB"]);
export const inTime = (nanoseconds) => scaled(nanoseconds, 1000, ["ns", "µs", "ms", "s"]);
export const inRate = (rate) => scaled(Math.round(rate * 10) / 10, 1000, ["", "k", "M"]);

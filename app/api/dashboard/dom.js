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

export const show = (parent, ...children) => parent.replaceChildren(...present(children));

/** Leaves an element that is already in its place alone, so that it keeps the focus. */
export function arrange(parent, elements) {
  const wanted = new Set(elements);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  let next = parent.firstElementChild;
  for (const element of elements) {
    if (element === next) next = next.nextElementSibling;
    else parent.insertBefore(element, next);
  }
}

/** Labelled values, without those that are absent. */
export function facts(values) {
  const known = Object.entries(values).filter(([, value]) => value != null && value !== "");
  const fact = ([label, value]) => html("div", {}, html("dt", {}, label), html("dd", {}, value));
  return html("dl", { class: "facts" }, known.map(fact));
}

export const folded = (title, text) =>
  html("details", {}, html("summary", {}, title), html("pre", {}, text));

export const inCounts = (count) => count?.toLocaleString("en");

function scaled(value, base, units) {
  let unit = 0;
  for (; value >= 999.5 && unit < units.length - 1; unit++) value /= base;
  return `${Number(value.toPrecision(3))} ${units[unit]}`.trim();
}

export const inBytes = (bytes) => scaled(bytes, 1024, ["B", "KiB", "MiB", "GiB", "TiB"]);
export const inTime = (nanoseconds) => scaled(nanoseconds, 1000, ["ns", "µs", "ms", "s"]);
export const inRate = (rate) => scaled(Math.round(rate * 10) / 10, 1000, ["", "k", "M"]);

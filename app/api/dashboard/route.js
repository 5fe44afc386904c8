// What is picked and filtered lives in the URL, so that it can be shared and Back works.
// Its members are `pipeline`, `version`, `failure`, `code`, `q` and `before`.

import { toQuery } from "./api.js";
import { html } from "./dom.js";

export const route = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

/** Changes some members. A change for each key that is typed should `replace` the one before. */
export function go(changes, { replace = false, reveal = false } = {}) {
  const url = `#${toQuery({ ...route(), ...changes })}`;
  history[replace ? "replaceState" : "pushState"](null, "", url);
  dispatchEvent(new CustomEvent("routed", { detail: { reveal } }));
}

/** A link to one thing. A plain click keeps the members that `changes` does not name. */
export function link(changes, ...children) {
  function onclick(event) {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    go(changes, { reveal: true });
  }
  return html("a", { href: `#${toQuery(changes)}`, onclick }, ...children);
}

export const toPipeline = (pipeline) => ({ pipeline, version: null, failure: null, before: null });

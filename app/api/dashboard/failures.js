// The live list of failures, and its counts by code.

import { follow, get } from "./api.js";
import { arrange, byId, html, inCounts, show } from "./dom.js";

const MOST_ROWS = 100;

export class FailureList {
  #rows = new Map(); // By id; ids sort by time.
  #arrived = []; // A storm of failures is drawn in batches.
  #code = null;
  #countsAreStale = true;
  #onPick;
  #selected;

  constructor(onPick) {
    this.#onPick = onPick;
  }

  /** The list is read after the stream opens, so that no failure falls between the two. */
  start() {
    follow(
      "v1/failures/stream",
      () => this.#load(),
      (failure) => this.#receive([failure]),
    );
  }

  select(id) {
    this.#selected = id;
    this.#draw();
  }

  async updateCounts() {
    if (!this.#countsAreStale) return;
    this.#countsAreStale = false;
    const { by_code } = await get("v1/failures/summary");
    const pill = ([code, count]) =>
      html(
        "button",
        { class: "pill", "aria-pressed": code === this.#code, onclick: () => this.#toggle(code) },
        `${code} ${inCounts(count)}`,
      );
    show(byId("failure-counts"), Object.entries(by_code).map(pill));
  }

  async #toggle(code) {
    this.#code = code === this.#code ? null : code;
    this.#rows.clear();
    await this.#load();
    await this.updateCounts();
  }

  async #load() {
    const query = { limit: MOST_ROWS, ...(this.#code && { code: this.#code }) };
    this.#receive((await get("v1/failures", query)).failures);
  }

  #receive(failures) {
    this.#countsAreStale = true;
    if (!this.#arrived.length) setTimeout(() => this.#draw(), 100);
    this.#arrived.push(...failures);
  }

  #draw() {
    const wanted = this.#arrived.splice(0).filter(({ code }) => code === (this.#code ?? code));
    for (const failure of wanted.slice(-2 * MOST_ROWS)) {
      if (!this.#rows.has(failure.failure_id)) this.#rows.set(failure.failure_id, this.#row(failure));
    }
    const newest = [...this.#rows].sort(([a], [b]) => (a < b ? 1 : -1)).slice(0, MOST_ROWS);
    this.#rows = new Map(newest);
    for (const [id, row] of newest) row.firstChild.classList.toggle("selected", id === this.#selected);
    arrange(byId("failures"), [...this.#rows.values()]);
    byId("no-failures").hidden = newest.length > 0;
  }

  #row(failure) {
    const time = new Date(failure.time);
    const isToday = time.toDateString() === new Date().toDateString();
    const button = html(
      "button",
      { onclick: () => this.#onPick(failure) },
      html("strong", { class: "bad" }, failure.code),
      html("span", {}, [failure.pipeline, failure.step].filter(Boolean).join(" › ")),
      html(
        "time",
        { class: "quiet", datetime: failure.time },
        isToday ? time.toLocaleTimeString() : time.toLocaleString(),
      ),
      html("span", { class: "detail quiet" }, failure.detail),
    );
    return html("li", {}, button);
  }
}

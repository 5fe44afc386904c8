// The list of failures: its filters, its pages and its counts.

import { get, latest } from "./api.js";
import { arrange, byId, hasFocus, html, inClock, inCounts, show } from "./dom.js";
import { go, link, route } from "./route.js";

const PAGE = 50;
const LONGEST_UNREAD = 30_000; // Another replica's failure may be stored behind the newest.

export class FailureList {
  /** The failures of each pipeline, whatever the filters are. */
  byPipeline = new Map();
  #rows = new Map();
  #pills = new Map();
  #cursors = new Map(); // Each page's, by that of the page after it.
  #next = null;
  #seen;

  constructor() {
    let typing;
    byId("search").oninput = ({ target }) => {
      clearTimeout(typing);
      typing = setTimeout(
        () => go({ q: target.value.trim(), before: null }, { replace: true }),
        200,
      );
    };
    byId("newer").onclick = () => route().before && this.#turnTo(this.#cursors.get(route().before));
    byId("older").onclick = () => {
      if (!this.#next) return;
      this.#cursors.set(this.#next, route().before);
      this.#turnTo(this.#next);
    };
  }

  /** Reads the list again if the filters have changed, or a failure has come. */
  async update() {
    const { pipeline, code, q, before, failure } = route();
    if (!hasFocus(byId("search"))) byId("search").value = q ?? "";
    for (const [id, row] of this.#rows) row.classList.toggle("selected", id === failure);
    const { failures, partial } = await get("v1/failures", { limit: 1 });
    const period = Math.floor(performance.now() / LONGEST_UNREAD);
    const seen = JSON.stringify([
      pipeline,
      code,
      q,
      before,
      failures[0]?.failure_id,
      partial,
      period,
    ]);
    if (seen === this.#seen) return;
    const answers = await this.#read().catch((error) => {
      if (error.status !== 422) throw error;
      go({ code: null, q: null, before: null }, { replace: true }); // The URL was mistyped.
    });
    if (!answers) return;
    this.#seen = answers.some((answer) => answer.partial) ? null : seen;
    this.#draw(...answers);
  }

  #read = latest(() => {
    const { pipeline, code, q, before } = route();
    const all = get("v1/failures/summary");
    return Promise.all([
      get("v1/failures", { pipeline, code, q, cursor: before, limit: PAGE }),
      pipeline || q ? get("v1/failures/summary", { pipeline, q }) : all,
      all,
    ]);
  });

  #turnTo(before) {
    go({ before });
    byId("failures").parentElement.scrollTop = 0;
  }

  #draw(page, matching, all) {
    const { pipeline, code, before, failure } = route();
    this.byPipeline = new Map(Object.entries(all.by_pipeline));
    this.#next = page.next;
    const rows = page.failures.map((each) => [
      each.failure_id,
      this.#rows.get(each.failure_id) ?? row(each),
    ]);
    // New failures do not push out the row that has the focus.
    const held = [...this.#rows].filter(([id, row]) => hasFocus(row) && id < page.next);
    this.#rows = new Map([...rows, ...held]);
    for (const [id, row] of this.#rows) row.classList.toggle("selected", id === failure);
    arrange(byId("failures"), [...this.#rows.values()]);

    const counts = { ...(code && { [code]: 0 }), ...matching.by_code };
    const pills = Object.keys(counts)
      .sort()
      .map((each) => this.#pill("code", each, inCounts(counts[each])));
    arrange(
      byId("failure-filters"),
      pipeline ? [this.#pill("pipeline", pipeline, "×"), ...pills] : pills,
    );

    const count = code ? counts[code] : matching.total;
    show(byId("failure-count"), count < all.total && `${inCounts(count)} of `, inCounts(all.total));
    show(
      byId("no-failures"),
      all.total ? "None matches." : "None so far. They appear here as they happen.",
    );
    byId("no-failures").hidden = rows.length > 0;
    byId("partial").hidden = !(page.partial || matching.partial || all.partial);
    byId("pages").hidden = !before && !page.next;
    // Not `disabled`, which would take the focus away.
    byId("newer").ariaDisabled = !before;
    byId("older").ariaDisabled = !page.next;
  }

  /** A button that turns one filter on and off. */
  #pill(member, value, suffix) {
    const key = `${member} ${value}`;
    const onclick = () => go({ [member]: route()[member] === value ? null : value, before: null });
    if (!this.#pills.has(key)) this.#pills.set(key, html("button", { class: "pill", onclick }));
    const pill = this.#pills.get(key);
    pill.ariaPressed = route()[member] === value;
    show(pill, `${value} ${suffix}`);
    return pill;
  }
}

function row({ failure_id, code, pipeline, step, time, detail }) {
  const anchor = link(
    { failure: failure_id, version: null },
    html("strong", { class: "bad" }, code),
    html("span", {}, [pipeline, step].filter(Boolean).join(" › ")),
    html("time", { class: "quiet", datetime: time }, inClock(time)),
    html("span", { class: "detail quiet" }, detail),
  );
  return html("li", {}, anchor);
}

// The table of pipelines. Rates and latencies come from the change in the server's counters.

import { arrange, byId, html, inCounts, inRate, inTime, show, svg } from "./dom.js";
import { link, route, toPipeline } from "./route.js";

const WINDOW = 60; // Seconds of samples.
const UNUSED = { replays: 0, latency: [], batches: [] };
const HEADERS = [...byId("columns").children];

export class PipelineTable {
  /** Stored pipelines that the server has not loaded, and so has no counters for. */
  dormant = new Set();
  #rows = new Map();
  #order = { key: "name", sign: 1 };

  constructor() {
    byId("filter").oninput = () => this.draw();
    for (const header of HEADERS) header.onclick = () => this.#sortBy(header.dataset.key);
  }

  update(loaded, failureCounts) {
    for (const { name } of loaded) this.dormant.delete(name);
    const known = this.#rows;
    this.#rows = new Map();
    for (const stats of [...loaded, ...[...this.dormant].map((name) => ({ name, ...UNUSED }))]) {
      const row = known.get(stats.name) ?? new Row(stats.name);
      row.record(stats, failureCounts.get(stats.name) ?? 0);
      this.#rows.set(stats.name, row);
    }
    byId("no-pipelines").hidden = this.#rows.size > 0;
    const anyBatch = loaded.some(({ batches }) => batches?.length);
    byId("pipelines").parentElement.classList.toggle("unbatched", !anyBatch);
    this.draw();
  }

  draw() {
    const { key, sign } = this.#order;
    const wanted = byId("filter").value.trim().toLowerCase();
    const compare = (a = -1, b = -1) => (a > b) - (a < b);
    const rows = [...this.#rows.values()]
      .filter(({ values }) => values.name.toLowerCase().includes(wanted))
      .sort(
        ({ values: a }, { values: b }) => sign * compare(a[key], b[key]) || compare(a.name, b.name),
      );
    const { pipeline } = route();
    for (const { element, values } of rows)
      element.classList.toggle("selected", values.name === pipeline);
    arrange(
      byId("pipelines"),
      rows.map(({ element }) => element),
    );
    const direction = sign > 0 ? "ascending" : "descending";
    for (const header of HEADERS) header.ariaSort = header.dataset.key === key ? direction : null;
    const all = inCounts(this.#rows.size);
    show(byId("pipeline-count"), wanted ? `${inCounts(rows.length)} of ${all}` : all);
  }

  #sortBy(key) {
    const firstSign = key === "name" ? 1 : -1;
    this.#order = { key, sign: key === this.#order.key ? -this.#order.sign : firstSign };
    this.draw();
  }
}

class Row {
  #samples = [];
  #isolated = html("span", { class: "pill warn", title: "It faulted often" }, "isolated");
  #cells = HEADERS.slice(1).map(({ dataset }) => html("td", { "data-key": dataset.key }));
  #shown;

  constructor(name) {
    const anchor = link(toPipeline(name), name);
    const onclick = ({ target }) => target === anchor || anchor.click();
    this.element = html("tr", { onclick }, html("td", {}, anchor, this.#isolated), this.#cells);
  }

  record(stats, failures) {
    const seconds = performance.now() / 1000;
    const isComparable = (old) =>
      old.seconds > seconds - WINDOW && old.digest === stats.digest && old.replays <= stats.replays;
    const samples = (this.#samples = [
      ...this.#samples.filter(isComparable),
      { ...stats, seconds },
    ]);
    const rates = samples.slice(1).map((now, index) => {
      const before = samples[index];
      return (now.replays - before.replays) / (now.seconds - before.seconds);
    });
    const recent = (name) => (stats[name] ?? []).map((n, at) => n - (samples[0][name][at] ?? 0));
    const [latency, launches] = [recent("latency"), sum(recent("batches"))];
    this.values = {
      name: stats.name,
      rate: rates.at(-1),
      p50: quantile(latency, 0.5),
      p99: quantile(latency, 0.99),
      batch: launches ? (stats.replays - samples[0].replays) / launches : undefined,
      replays: stats.replays,
      failures,
    };
    this.#isolated.hidden = !stats.isolated;
    const shown = JSON.stringify([this.values, rates.some(Boolean) && rates]);
    if (shown !== this.#shown) this.#draw(rates); // Among thousands of rows, most are idle.
    this.#shown = shown;
  }

  #draw(rates) {
    const { rate, p50, p99, batch, replays, failures } = this.values;
    const known = (value, spell) => (value == null ? "–" : spell(value));
    const contents = [
      [rates.some(Boolean) && sparkline(rates), known(rate, inRate)],
      known(p50, inTime),
      known(p99, inTime),
      known(batch, inRate),
      inCounts(replays),
      html("span", { class: failures ? "bad" : "quiet" }, inCounts(failures)),
    ];
    this.#cells.forEach((cell, index) => show(cell, contents[index]));
  }
}

const sum = (counts) => counts.reduce((total, count) => total + count, 0);

/** Bucket b counts the times from 2^(b-1) up to 2^b nanoseconds. */
function quantile(buckets, share) {
  let rank = share * sum(buckets);
  for (const [bucket, count] of buckets.entries()) {
    if (count && rank <= count) return Number((2 ** (bucket - 1 + rank / count)).toPrecision(2));
    rank -= count;
  }
}

function sparkline(rates) {
  const [width, height] = [56, 16];
  const peak = Math.max(...rates, 1);
  const step = width / Math.max(rates.length - 1, 10);
  const points = rates.map((rate, index) => [
    width - (rates.length - 1 - index) * step,
    height - 1 - ((height - 2) * rate) / peak,
  ]);
  const line = svg("polyline", { points: points.join(" ") });
  return svg("svg", { class: "sparkline", width, height, "aria-hidden": "true" }, line);
}

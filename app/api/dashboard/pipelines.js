// The table of pipelines. Rates and latencies come from the change in the server's counters.

import { arrange, byId, html, inCounts, inRate, inTime, show, svg } from "./dom.js";

const WINDOW = 60; // Samples kept, one a second.
const MOST_ROWS = 200;
const UNUSED = { replays: 0, failures: 0, latency: [] };

export class PipelineTable {
  #rows = new Map();
  #dormant = new Set();
  #onPick;
  #selected;

  constructor(onPick) {
    this.#onPick = onPick;
    byId("filter").addEventListener("input", () => this.#arrange());
  }

  /** Stored pipelines that the server has not loaded, and so has no counters for. */
  setDormant(names) {
    this.#dormant = new Set(names);
  }

  update(loaded) {
    for (const { name } of loaded) this.#dormant.delete(name);
    const dormant = [...this.#dormant].map((name) => ({ name, ...UNUSED }));
    const pipelines = [...loaded, ...dormant].sort((a, b) => (a.name < b.name ? -1 : 1));
    const known = this.#rows;
    this.#rows = new Map();
    for (const pipeline of pipelines) {
      const row = known.get(pipeline.name) ?? new Row(pipeline.name, this.#onPick);
      row.record(pipeline);
      this.#rows.set(pipeline.name, row);
    }
    byId("no-pipelines").hidden = pipelines.length > 0;
    this.#arrange();
  }

  select(name) {
    this.#selected = name;
    this.#arrange();
  }

  #arrange() {
    const wanted = byId("filter").value.trim().toLowerCase();
    const matches = [...this.#rows].filter(([name]) => name.toLowerCase().includes(wanted));
    const rows = matches.slice(0, MOST_ROWS).map(([name, row]) => row.draw(name === this.#selected));
    arrange(byId("pipelines"), rows);
    const all = inCounts(this.#rows.size);
    show(byId("pipeline-count"), rows.length < this.#rows.size ? `${rows.length} of ${all}` : all);
  }
}

class Row {
  #samples = [];
  #isolated = html("span", { class: "pill warn", title: "It faulted often" }, "isolated");
  #cells = Array.from({ length: 6 }, () => html("td"));
  #element;

  constructor(name, onPick) {
    const title = html("td", {}, html("button", {}, name), this.#isolated);
    this.#element = html("tr", { onclick: () => onPick(name) }, title, this.#cells);
  }

  record(stats) {
    const wasReset = stats.replays < this.#samples.at(-1)?.replays;
    const kept = wasReset ? [] : this.#samples.slice(-WINDOW);
    this.#samples = [...kept, { ...stats, seconds: performance.now() / 1000 }];
    this.#isolated.hidden = !stats.isolated;
  }

  draw(selected) {
    const samples = this.#samples;
    const [first, last] = [samples[0], samples.at(-1)];
    const rates = samples.slice(1).map((now, index) => {
      const before = samples[index];
      return (now.replays - before.replays) / (now.seconds - before.seconds);
    });
    const recent = last.latency.map((count, bucket) => count - (first.latency[bucket] ?? 0));
    const latency = recent.some(Boolean) ? recent : last.latency;
    const values = [
      rates.some(Boolean) && sparkline(rates),
      rates.length ? inRate(rates.at(-1)) : "–",
      quantile(latency, 0.5),
      quantile(latency, 0.99),
      inCounts(last.replays),
      html("span", { class: last.failures ? "bad" : "quiet" }, inCounts(last.failures)),
    ];
    this.#cells.forEach((cell, index) => show(cell, values[index]));
    this.#element.classList.toggle("selected", selected);
    return this.#element;
  }
}

/** Bucket b counts the times from 2^(b-1) up to 2^b nanoseconds. */
function quantile(buckets, share) {
  let rank = share * buckets.reduce((sum, count) => sum + count, 0);
  for (const [bucket, count] of buckets.entries()) {
    if (count && rank <= count) {
      return inTime(Number((2 ** (bucket - 1 + rank / count)).toPrecision(2)));
    }
    rank -= count;
  }
  return "–";
}

function sparkline(rates) {
  const [width, height] = [72, 18];
  const peak = Math.max(...rates, 1);
  const step = width / Math.max(rates.length - 1, 10);
  const points = rates.map((rate, index) => [
    width - (rates.length - 1 - index) * step,
    height - 1 - ((height - 2) * rate) / peak,
  ]);
  const line = svg("polyline", { points: points.join(" ") });
  return svg("svg", { class: "sparkline", width, height, "aria-hidden": "true" }, line);
}

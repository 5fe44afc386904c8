// The cards of the failure and the pipeline that the URL names, kept in step with the server.

import { get, latest, pipelinePath, profile } from "./api.js";
import { failureCard } from "./details.js";
import { byId, facts, html, inClock, inCounts, inTime, show } from "./dom.js";
import { drawGraph } from "./graph.js";
import { go, route } from "./route.js";

const UNLOADED_INTERVAL = 5000; // Counters tell of no change to a pipeline that is not loaded.
const INVITATION = "Pick a pipeline to see its graph, or a failure to see its cause.";

export class Cards {
  /** Whether to scroll to the cards once they are drawn, by whichever update ends first. */
  wantsView = false;
  #picked = {};
  #seen;
  #values; // What the Draw box last asked for.
  #onMissing;

  constructor(onMissing) {
    this.#onMissing = onMissing;
    byId("versions").onchange = ({ target }) => {
      const { name, versions } = this.#picked;
      const version =
        target.value === versions.find(({ current }) => current).digest ? null : target.value;
      go({ pipeline: name, version, failure: null });
    };
    byId("shape").onsubmit = (event) => {
      event.preventDefault();
      const words = (byId("values").value || byId("values").placeholder).replace(/\s*=\s*/g, "=");
      this.#values = Object.fromEntries(new URLSearchParams(words.replace(/[\s,]+/g, "&")));
      this.#draw(event.submitter === byId("profile"));
    };
  }

  /** `loaded` has the counters of the pipelines in the server's memory. */
  async update(loaded, always = false) {
    const { pipeline, version, failure } = route();
    const statsOf = (name) => loaded.find((each) => each.name === name);
    const signature = () => {
      const { name, versions } = this.#picked;
      const { digest, captures } = statsOf(name) ?? {};
      const period = !digest && versions && Math.floor(performance.now() / UNLOADED_INTERVAL);
      return JSON.stringify([pipeline, version, failure, digest, captures, period]);
    };
    if (always || signature() !== this.#seen) {
      const picked = await this.#read(pipeline, version, failure);
      if (!picked) return;
      const before = this.#picked;
      this.#picked = picked;
      this.#seen = signature();
      this.#show(before);
      if (this.wantsView) bringIntoView(byId("cards"));
      this.wantsView = false;
    }
    showBatches(statsOf(this.#picked.name)?.batches ?? []);
  }

  #read = latest(async (name, digest, id) => {
    const found = {};
    try {
      const failure = id && (found.failure = await get(`v1/failures/${encodeURIComponent(id)}`));
      if (failure) [name, digest] = [failure.pipeline, failure.digest];
      if (!(found.name = name)) return found;
      const { versions } = await get(`${pipelinePath(name)}/versions`);
      const wanted = versions.find((each) => each.digest === digest);
      found.version = wanted ?? versions.find(({ current }) => current);
      found.path = `${pipelinePath(name)}/versions/${found.version.digest}`;
      found.isExact = Boolean(wanted);
      if (!wanted && (failure || digest)) {
        found.notice = "That document was refused, or is no longer kept. This is the current one.";
      }
      const { document, dims } =
        found.path === this.#picked.path ? this.#picked : await get(found.path);
      // Not the polled count: on a stale 0, a failure's card would capture another shape.
      const { captures } = (await get("v1/stats")).pipelines.find((it) => it.name === name) ?? {};
      return { ...found, versions, document, dims, captures };
    } catch (error) {
      // A refusal is not asked for again, since each would go into the failure log.
      if (!error.status || error.status === 401) throw error;
      if (error.status === 404 && !id) this.#onMissing(name);
      return { name, failure: found.failure, notice: error.message };
    }
  });

  #show(before) {
    const { name, failure, notice, path, versions, version, document, dims, isExact, captures } =
      this.#picked;
    const isNew = path !== before.path || failure?.failure_id !== before.failure?.failure_id;
    byId("failure").hidden = !failure;
    byId("notice").hidden = !notice && Boolean(failure || path);
    byId("pipeline").hidden = !path;
    show(byId("notice"), notice ?? INVITATION);
    if (isNew) show(byId("failure"), failure && failureCard(failure, isExact ? document : null));
    if (!path) return;

    const option = ({ digest, time, current }) =>
      html(
        "option",
        { value: digest },
        `${digest.slice(7, 15)} · ${current ? "current" : time ? inClock(time) : "earlier"}`,
      );
    show(byId("versions"), versions.map(option));
    byId("versions").value = version.digest;
    byId("profile").hidden = !version.current;
    if (isNew) {
      const { inputs, outputs, state } = document;
      show(byId("name"), name);
      show(
        byId("declarations"),
        facts({ Inputs: list(inputs), Outputs: list(outputs), State: list(state) }),
      );
      show(byId("document"), JSON.stringify(document, null, 2));
      show(byId("canvas"));
      byId("values").placeholder = dims.map((dim) => `${dim}=64`).join(" ");
      byId("values").value = "";
      this.#values = null;
    }
    // A graph that was asked for stays. Otherwise the card follows the last capture.
    if (isNew || (!this.#values && captures !== before.captures)) this.#draw(false);
  }

  async #draw(withProfile) {
    const { version, failure, isExact, captures, dims, document } = this.#picked;
    const marked =
      isExact && failure ? { ...failure, source: sourceOf(failure.step, document) } : null;
    let values = this.#values ?? (version.current && captures ? {} : null);
    if (marked?.step) values ??= Object.fromEntries(dims.map((dim) => [dim, 64]));
    show(byId("caption"), values ? "Drawing…" : "Not captured yet. Replay it, or press Draw.");
    const { graph, times, error } = (await this.#readGraph(values, withProfile)) ?? {};
    if (error) show(byId("caption"), html("span", { class: "bad" }, error.message));
    if (!graph) return;
    const drawn = Object.entries(graph.values).filter(([, value]) => value != null);
    byId("values").placeholder = drawn.map((pair) => pair.join("=")).join(" ");
    const total = times?.reduce((sum, { us }) => sum + us, 0);
    const parts = [
      `${inCounts(graph.nodes.length)} nodes, ${inCounts(graph.edges.length)} edges`,
      dims.length && ` at ${dims.map((dim) => `${dim}=${graph.values[dim]}`).join(" ")}`,
      times && `. One after another, with zeros as inputs, they take ${inTime(total * 1000)}`,
    ];
    if (!error) show(byId("caption"), `${parts.filter(Boolean).join("")}.`);
    show(byId("canvas"), drawGraph(graph, marked, times));
    reveal(byId("canvas"));
  }

  #readGraph = latest(async (values, withProfile) => {
    const { name, path, version, document } = this.#picked;
    const found = {};
    try {
      if (values)
        found.graph = await get(`${version.current ? pipelinePath(name) : path}/graph`, values);
      if (withProfile) found.times = await profile(name, found.graph, document.inputs);
    } catch (error) {
      found.error = error;
    }
    return found;
  });
}

/** The text of the `compute` step with this name or JSON pointer, if there is one. */
function sourceOf(label, holder, pointer = "") {
  if (label === (holder.name ?? pointer) && holder.compute)
    return [holder.compute].flat().join("\n");
  const inside = (key) =>
    (holder[key] ?? []).map((step, at) => sourceOf(label, step, `${pointer}/${key}/${at}`));
  return ["steps", "else"].flatMap(inside).find(Boolean);
}

function list(section) {
  const typeOf = (declared) => declared.type ?? (declared.blob ? "blob" : declared);
  const entries = Object.entries(section ?? {});
  const items = entries.map(([name, declared]) => html("code", {}, `${name}: ${typeOf(declared)}`));
  return items.length ? items : null;
}

/** Bucket b counts the launches with 2^(b-1) up to 2^b - 1 requests. */
function showBatches(buckets) {
  const sizes = (bucket) => (bucket > 1 ? `${2 ** (bucket - 1)}–${2 ** bucket - 1}` : 1);
  const counts = buckets.map((count, bucket) => [
    `Batches of ${sizes(bucket)}`,
    count ? inCounts(count) : null,
  ]);
  show(byId("batches"), buckets.some(Boolean) && facts(Object.fromEntries(counts)));
}

function bringIntoView(cards) {
  const { top } = cards.getBoundingClientRect();
  cards.scrollTop = 0;
  if (top < 0 || top > innerHeight / 2) cards.scrollIntoView();
}

/** Scrolls the canvas to the failed or slowest node. scrollIntoView would move the page too. */
function reveal(canvas) {
  const node = [".failing", '[style*="--heat: 1;"]', ".node"]
    .map((kind) => canvas.querySelector(kind))
    .find(Boolean);
  if (!node) return;
  const [frame, box] = [canvas.getBoundingClientRect(), node.getBoundingClientRect()];
  canvas.scrollBy(
    box.x + box.width / 2 - frame.x - frame.width / 2,
    box.y - frame.y - frame.height / 2,
  );
}

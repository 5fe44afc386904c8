// The cards for one device, one failure and one pipeline.

import { get, pipelinePath } from "./api.js";
import { facts, folded, html, inBytes, inCounts, show } from "./dom.js";
import { drawGraph } from "./graph.js";

const CONTEXT_LINES = 2;

export function deviceCard({ index, kind, name, pci, memory, worker, pinned, graphs, evictions }) {
  const share = memory.used / memory.total;
  const bar = html("div");
  bar.style.width = `${100 * share}%`;
  const badge = kind === "software" ? "runs on the CPU" : `GPU ${index}`;
  return html(
    "div",
    { class: "card device" },
    heading(html("h2", {}, name), html("span", { class: "pill" }, badge)),
    html(
      "div",
      { class: "body" },
      html("div", { class: share > 0.9 ? "meter full" : "meter" }, bar),
      facts({
        Memory: `${inBytes(memory.used)} of ${inBytes(memory.total)}`,
        Pinned: inBytes(pinned),
        Graphs: inCounts(graphs),
        Evictions: inCounts(evictions),
        Worker: worker.pid ? `pid ${worker.pid}` : "starting",
        Restarts: inCounts(worker.restarts),
        PCI: pci,
      }),
    ),
  );
}

const heading = (...children) => html("div", { class: "heading" }, ...children);

/** `pipeline` is the description of the failure's pipeline, if the server has one. */
export function failureCard(failure, pipeline) {
  const size = (bytes) => (bytes == null ? null : inBytes(bytes));
  const problem = ({ pointer, detail }) => html("p", {}, html("code", {}, pointer), ` ${detail}`);
  return [
    heading(
      html("h2", {}, failure.title),
      html("span", { class: "pill bad" }, `${failure.status} ${failure.code}`),
    ),
    html(
      "div",
      { class: "body" },
      html("p", {}, failure.detail),
      failure.errors?.length > 1 && failure.errors.map(problem),
      failure.diagnostics?.map(({ file, line, message, text }) =>
        listing(file, line, message, text == null ? [] : [text], line),
      ),
      faultListing(failure, pipeline?.document),
      facts({
        Stage: failure.stage,
        Step: failure.step,
        Kernel: failure.kernel,
        Field: failure.field,
        Block: failure.block?.join(", "),
        Thread: failure.thread?.join(", "),
        Requested: size(failure.requested),
        Available: size(failure.available),
        Driver: failure.cuda?.name,
      }),
      html("p", { class: "hint" }, withCode(failure.hint)),
      failure.log && folded("Compiler log", failure.log),
      folded("As JSON", JSON.stringify(failure, null, 2)),
    ),
  ];
}

const withCode = (text) =>
  text.split("`").map((part, index) => (index % 2 ? html("code", {}, part) : part));

function faultListing({ file, line }, document) {
  const source = file === "source.cu" ? document?.source : document?.headers?.[file];
  if (!line || !source) return null;
  const first = Math.max(1, line - CONTEXT_LINES);
  const lines = [source].flat().join("\n").split(/\r?\n/);
  return listing(file, line, "", lines.slice(first - 1, line + CONTEXT_LINES), first);
}

function listing(file, line, message, lines, firstNumber) {
  const row = (text, index) =>
    html(
      "div",
      { class: firstNumber + index === line ? "marked" : "" },
      html("span", { class: "number" }, firstNumber + index),
      html("code", {}, text),
    );
  const place = html("span", { class: "quiet" }, `${[file, line].filter(Boolean).join(":")} `);
  const caption = html("figcaption", {}, place, html("span", { class: "bad" }, message));
  return html("figure", { class: "listing" }, caption, lines.map(row));
}

export function pipelineCard({ name, document, dims, stats }, failingStep) {
  const canvas = html("div", { class: "canvas" });
  const size = html("span", { class: "quiet" });
  const say = (text) => show(canvas, html("p", { class: "empty" }, text));

  async function draw(values) {
    try {
      const graph = await get(`${pipelinePath(name)}/graph`, values);
      show(canvas, drawGraph(graph, failingStep));
      show(size, `${inCounts(graph.nodes.length)} nodes, ${inCounts(graph.edges.length)} edges`);
      reveal(canvas, canvas.querySelector(".failing") ?? canvas.querySelector(".node"));
    } catch (error) {
      say(error.message);
    }
  }

  // Asking for the graph of no known shape would put a failure of our own in the log.
  if (stats.captures) draw({});
  else say("Not captured yet. Replay it, or press Draw.");

  return [
    heading(html("h2", {}, name), size, dimsForm(dims, draw)),
    html(
      "div",
      { class: "body" },
      facts({
        Inputs: declarations(document.inputs),
        Outputs: declarations(document.outputs),
        State: declarations(document.state),
      }),
      folded("Document", JSON.stringify(document, null, 2)),
    ),
    canvas,
  ];
}

function dimsForm(dims, draw) {
  const placeholder = dims.map((dim) => `${dim}=64`).join(" ");
  const input = html("input", {
    placeholder,
    "aria-label": "Dims and scalars to draw the graph for",
    size: Math.min(Math.max(placeholder.length, 10), 30),
  });
  function onsubmit(event) {
    event.preventDefault();
    const pairs = (input.value || placeholder).matchAll(/(\w+)\s*=\s*([^\s,&]+)/g);
    draw([...pairs].map(([, name, value]) => [name, value]));
  }
  return html("form", { class: "field", onsubmit }, input, html("button", {}, "Draw"));
}

function declarations(section) {
  const typeOf = (declared) => declared.type ?? (declared.blob ? "blob" : declared);
  const entries = Object.entries(section ?? {});
  const items = entries.map(([name, declared]) => html("code", {}, `${name}: ${typeOf(declared)}`));
  return items.length ? items : null;
}

/** Scrolls the canvas alone, where scrollIntoView would move the page too. */
function reveal(canvas, node) {
  if (!node) return;
  const [frame, box] = [canvas.getBoundingClientRect(), node.getBoundingClientRect()];
  canvas.scrollBy(
    box.x + box.width / 2 - frame.x - frame.width / 2,
    box.y - frame.y - frame.height / 2,
  );
}

// The cards for one device and one failure.

import { facts, folded, html, inBytes, inClock, inCounts } from "./dom.js";
import { link, toPipeline } from "./route.js";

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

/** `document` is that of the version that failed, if the server has it. */
export function failureCard(failure, document) {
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
      faultListing(failure, document),
      facts({
        Time: inClock(failure.time),
        Pipeline: failure.pipeline && link(toPipeline(failure.pipeline), failure.pipeline),
        Stage: failure.stage,
        Step: failure.step,
        Round: failure.round?.join(", "),
        Kernel: failure.kernel,
        Field: failure.field,
        Block: failure.block?.join(", "),
        Thread: failure.thread?.join(", "),
        Requested: size(failure.requested),
        Available: size(failure.available),
        Driver: failure.cuda?.name,
        Id: failure.failure_id,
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
  const modules = Object.entries({ ...document?.modules, source: document ?? {} });
  const sources = modules.map(([name, code]) =>
    file === `${name}.cu` ? code.source : code.headers?.[file],
  );
  const [source, other] = new Set(sources.filter(Boolean));
  if (!line || !source || other) return null;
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

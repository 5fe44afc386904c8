// Draws a captured graph, with the step that failed marked and the slow ones shaded.

import { inCounts, inTime, svg } from "./dom.js";
import { fold, lineage } from "./folding.js";
import { drawLayers, moved } from "./layout.js";

const LONGEST_LINE = 40;
const MOST_LINES = 3;
const LINE_HEIGHT = 15;
const CHARACTER_WIDTH = 7.3;
const PADDING = 12;
const SMALLEST_SCALE = 0.7; // A graph that is wider still scrolls.

export function drawGraph(graph, failure, profile = []) {
  const failed = failedNodes(graph.nodes, failure);
  const knownRound = failed.find(({ round }) => round && String(round) === String(failure.round));
  const { root, items } = fold(graph, knownRound);
  for (const { id } of failed) if (items.get(id).id === id) items.get(id).failing = true;
  const slowest = charge(profile, items);

  function drawInside({ children }) {
    children.sort((a, b) => a.last - b.last); // An upload may come amid the `repeat` that needs it.
    for (const item of children) {
      const isChosen = knownRound?.repeat.includes(item.title);
      item.box = drawBox(item, item.children && drawInside(item), item.us / slowest, isChosen);
    }
    const links = children.flatMap((to) => [...to.after].map((from) => [from.box, to.box]));
    return drawLayers(
      children.map(({ box }) => box),
      links,
    );
  }

  const { element, width, height } = drawInside(root);
  const viewBox = `0 0 ${width} ${height}`;
  const drawing = svg("svg", { width, viewBox, role: "img", "aria-label": "The graph" }, element);
  drawing.style.minWidth = `${width * SMALLEST_SCALE}px`;
  return drawing;
}

const statementsOf = ({ statement }) => statement?.split(/[;\n] */);

/** A step may have several nodes, or be fused into a kernel that is named after another. */
function failedNodes(nodes, failure) {
  const narrow = (found, name) => {
    const matches = found.filter((node) => String(node[name]) === String(failure[name]));
    return failure[name] != null && matches.length ? matches : found;
  };
  if (!failure?.step) return [];
  const own = nodes.filter(({ step }) => step === failure.step);
  const fused = nodes.filter((node) =>
    statementsOf(node)?.some((each) => failure.source?.includes(each)),
  );
  return ["kernel", "round"].reduce(narrow, own.length ? own : fused);
}

/** Gives each item its `us`, over all rounds. Returns the most that a single node has. */
function charge(profile, items) {
  const identity = ({ step, kernel, tensor, direction }) =>
    [step, kernel, tensor, direction].join();
  const leaves = [...new Set(items.values())].filter((item) => !item.children);
  const twins = new Map(leaves.map((item) => [identity(item), item]));
  for (const entry of profile) {
    const own = items.get(entry.node);
    const charged = own?.id === entry.node ? own : (twins.get(identity(entry)) ?? own);
    for (const item of charged ? lineage(charged) : []) item.us = (item.us ?? 0) + entry.us;
  }
  return leaves.reduce((most, { us }) => Math.max(most, us ?? 0), 0);
}

/** The lines that name an item, and the notes below them. */
function describe(item, isChosenRound) {
  if (item.kind === "branch") return [[], [item.title]];
  if (item.kind === "repeat") {
    return [
      [`repeat × ${inCounts(item.rounds)}`],
      [item.title, isChosenRound && `round ${item.shown}`],
    ];
  }
  const name = item.step?.startsWith("/") ? null : item.step;
  const label = item.control ?? name ?? item.kernel ?? item.tensor ?? item.kind;
  const kind = item.tensor && (item.direction ?? item.kind);
  return [
    statementsOf(item) ?? [label],
    [kind, (item.statement || label !== item.step) && item.step],
  ];
}

function drawBox(item, body, heat, isChosenRound) {
  const [all, notes] = describe(item, isChosenRound);
  const kept = all.length > MOST_LINES ? [all[0], `… ${all.length - 2} more …`, all.at(-1)] : all;
  const lines = kept.map((line) =>
    line.length > LONGEST_LINE ? `${line.slice(0, LONGEST_LINE - 1)}…` : line,
  );
  const time = item.us != null && inTime(item.us * 1000);
  const note = [...notes, time, item.failing && "failed"].filter(Boolean).join(" · ");
  const characters = Math.max(note.length * 0.85, ...lines.map(({ length }) => length));
  const width = Math.max(characters * CHARACTER_WIDTH, body?.width ?? 0) + 2 * PADDING;
  const head = (lines.length + 1) * LINE_HEIGHT + 8;
  const height = head + (body ? body.height + 1.5 * PADDING : 0);
  const isTimed = time && !body;
  const element = svg(
    "g",
    { class: `node ${item.kind} ${isTimed ? "timed" : ""} ${item.failing ? "failing" : ""}` },
    svg(
      "title",
      {},
      [item.step, item.kernel, item.tensor, item.statement].filter(Boolean).join("\n"),
    ),
    svg("rect", { width, height, rx: 7 }),
    lines.map((line, index) => svg("text", { x: width / 2, y: 16 + index * LINE_HEIGHT }, line)),
    svg("text", { x: width / 2, y: head - 8, class: "kind" }, note),
    body && moved(body.element, (width - body.width) / 2, head + PADDING / 2),
  );
  if (isTimed) element.style.setProperty("--heat", heat || 0);
  return { element, width, height };
}

// Draws a captured graph in layers from top to bottom. A conditional node holds its body.

import { html, inCounts, svg } from "./dom.js";

const MOST_NODES = 400;
const LONGEST_LABEL = 30;
const NODE_HEIGHT = 38;
const CHARACTER_WIDTH = 7.3;
const PADDING = 12;
const GAP_X = 16;
const GAP_Y = 24;
const SMALLEST_SCALE = 0.7; // A graph that is wider still scrolls.
const LONGEST_ROUTE = 24; // Edges that pass more layers than this get no lane of their own.

export function drawGraph({ nodes, edges }, failingStep) {
  const isFailing = (node) => failingStep != null && node.step === failingStep;
  const first = Math.max(0, nodes.findIndex(isFailing) - MOST_NODES / 2);
  const shown = nodes.length > MOST_NODES ? nodes.slice(first, first + MOST_NODES) : nodes;
  const ids = new Set(shown.map((node) => node.id));
  const links = edges.filter(([from, to]) => ids.has(from) && ids.has(to));

  function drawInside(parent) {
    const members = shown.filter((node) => (ids.has(node.parent) ? node.parent : null) === parent);
    const boxes = members.map((node) =>
      drawNode(node, isFailing(node), node.kind === "conditional" ? drawInside(node.id) : null),
    );
    return drawLayers(boxes, links);
  }

  const { element, width, height } = drawInside(null);
  const viewBox = `0 0 ${width} ${height}`;
  const drawing = svg("svg", { width, viewBox, role: "img", "aria-label": "The graph" }, element);
  drawing.style.minWidth = `${width * SMALLEST_SCALE}px`;
  const note = `Showing ${MOST_NODES} of ${inCounts(nodes.length)} nodes.`;
  return [shown.length < nodes.length && html("p", { class: "empty" }, note), drawing];
}

function drawNode(node, failing, body) {
  const isPointer = node.step?.startsWith("/");
  const subject = node.kernel ?? node.tensor;
  const name = (isPointer ? subject : node.step) ?? subject ?? node.step ?? node.kind;
  const label = name.length > LONGEST_LABEL ? `${name.slice(0, LONGEST_LABEL - 1)}…` : name;
  const place = isPointer && name !== node.step && node.step;
  const kind = [node.direction ?? node.kind, place, failing && "failed"].filter(Boolean).join(" · ");
  const text = Math.max(label.length, kind.length * 0.85) * CHARACTER_WIDTH;
  const width = Math.max(text, body?.width ?? 0) + 2 * PADDING;
  const height = NODE_HEIGHT + (body?.height ? body.height + 1.5 * PADDING : 0);
  const element = svg(
    "g",
    { class: `node ${node.kind} ${failing ? "failing" : ""}` },
    svg("title", {}, [node.step, subject].filter(Boolean).join("\n")),
    svg("rect", { width, height, rx: 7 }),
    svg("text", { x: width / 2, y: 16 }, label),
    svg("text", { x: width / 2, y: 30, class: "kind" }, kind),
    body && moved(body.element, (width - body.width) / 2, NODE_HEIGHT + PADDING / 2),
  );
  return { id: node.id, element, width, height, above: [], below: [] };
}

const moved = (element, x, y) => svg("g", { transform: `translate(${x} ${y})` }, element);

function drawLayers(boxes, edges) {
  const boxOf = new Map(boxes.map((box) => [box.id, box]));
  const links = edges.map((ends) => ends.map((id) => boxOf.get(id))).filter(([a, b]) => a && b);
  const layers = assignLayers(boxes, links);
  const routes = links.map(([from, to]) => route(from, to, layers));
  const { width, height } = place(layers);
  const element = svg(
    "g",
    {},
    routes.map(drawEdge),
    boxes.map((box) => moved(box.element, box.x - box.width / 2, box.y)),
  );
  return { element, width, height };
}

/** Each box goes below all that it waits for; one that waits for nothing, just above its use. */
function assignLayers(boxes, links) {
  const before = new Map(boxes.map((box) => [box, []]));
  const after = new Map(boxes.map((box) => [box, []]));
  for (const [from, to] of links) {
    before.get(to).push(from);
    after.get(from).push(to);
  }
  const layerOf = (box) => (box.layer ??= 1 + Math.max(-1, ...before.get(box).map(layerOf)));
  boxes.forEach(layerOf);
  const layers = [];
  for (const box of boxes) {
    if (!before.get(box).length && after.get(box).length) {
      box.layer = Math.min(...after.get(box).map(layerOf)) - 1;
    }
    (layers[box.layer] ??= []).push(box);
  }
  return layers;
}

/** The stops of an edge, with an empty box in each layer that it passes, to keep a lane free. */
function route(from, to, layers) {
  const stops = [from];
  if (to.layer - from.layer <= LONGEST_ROUTE) {
    for (let layer = from.layer + 1; layer < to.layer; layer++) {
      stops.push({ width: 0, height: 0, above: [], below: [] });
      layers[layer].push(stops.at(-1));
    }
  }
  stops.push(to);
  stops.slice(1).forEach((stop, index) => {
    stop.above.push(stops[index]);
    stops[index].below.push(stop);
  });
  return stops;
}

const mean = (values) => values.reduce((sum, value) => sum + value, 0) / values.length;

/** Sweeps down and up, pulling each box towards its neighbours. Returns the drawing's size. */
function place(layers) {
  for (const side of ["above", "below", "above", "below", "above"]) {
    for (const layer of side === "above" ? layers : [...layers].reverse()) {
      for (const box of layer) {
        box.wish = box[side].length ? mean(box[side].map((other) => other.x)) : (box.x ?? 0);
      }
      spread(layer.sort((a, b) => a.wish - b.wish));
    }
  }
  const boxes = layers.flat();
  const left = Math.min(...boxes.map((box) => box.x - box.width / 2));
  let width = 0;
  let y = 0;
  for (const layer of layers) {
    const height = Math.max(...layer.map((box) => box.height));
    for (const box of layer) {
      Object.assign(box, { x: box.x - left, y, floor: y + height });
      width = Math.max(width, box.x + box.width / 2);
    }
    y += height + GAP_Y;
  }
  return { width, height: Math.max(0, y - GAP_Y) };
}

/** Puts boxes where they wish to be. Those that would overlap share the displacement. */
function spread(layer) {
  const runs = [];
  let end = 0;
  for (const box of layer) {
    box.x = end + box.width / 2;
    end += box.width + GAP_X;
    runs.push([box]);
    while (runs.length > 1 && shiftOf(runs.at(-2)) > shiftOf(runs.at(-1))) {
      runs.at(-2).push(...runs.pop());
    }
  }
  for (const run of runs) {
    const shift = shiftOf(run);
    for (const box of run) box.x += shift;
  }
}

const shiftOf = (run) => mean(run.map((box) => box.wish - box.x));

function drawEdge([from, ...stops]) {
  let path = `M${from.x} ${from.y + from.height}`;
  for (const stop of stops) {
    const middle = (from.floor + stop.y) / 2;
    path += `V${from.floor}C${from.x} ${middle} ${stop.x} ${middle - 4} ${stop.x} ${stop.y}`;
    from = stop;
  }
  return svg("path", { class: "edge", d: `${path}m-3.5 -5l3.5 5l3.5 -5` });
}

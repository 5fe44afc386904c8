// Lays boxes out in layers from top to bottom, and draws the edges between them.

import { svg } from "./dom.js";

const GAP_X = 16;
const GAP_Y = 24;
const LONGEST_ROUTE = 24; // Edges that pass more layers than this get no lane of their own.

export const moved = (element, x, y) => svg("g", { transform: `translate(${x} ${y})` }, element);

/** A box is an `element` with a `width` and a `height`. A link leads from a box to a later one. */
export function drawLayers(boxes, links) {
  for (const box of boxes) Object.assign(box, { above: [], below: [] });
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
  const layerOf = (box) => box.layer;
  for (const box of boxes) box.layer = 1 + Math.max(-1, ...before.get(box).map(layerOf));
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

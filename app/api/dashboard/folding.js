// Makes a tree of a graph's nodes. A conditional holds its body, and a `repeat` one of its rounds.

/** Gives the root, and each node's item by id. A round that is left out has its `repeat` as item. */
export function fold({ nodes, edges }, shownNode) {
  const root = { children: [] };
  const items = new Map();
  const withElse = new Set(nodes.filter(({ branch }) => branch).map(({ parent }) => parent));

  function itemOf(node) {
    let holder = node.parent == null ? root : items.get(node.parent);
    if (holder.id !== node.parent) return holder;
    const depth = holder.round?.length ?? 0;
    if (withElse.has(node.parent)) holder = group(holder, "branch", node.branch ? "else" : "then");
    for (let level = depth; level < node.round?.length; level++) {
      holder = group(holder, "repeat", node.repeat[level]);
      holder.shown ??=
        shownNode?.repeat?.[level] === holder.title ? shownNode.round[level] : node.round[level];
      holder.rounds = node.round[level] + 1;
      if (node.round[level] !== holder.shown) return holder;
    }
    return add(holder, node);
  }

  for (const node of nodes) {
    items.set(node.id, itemOf(node));
    for (const item of lineage(items.get(node.id))) item.last = node.id;
  }
  for (const [from, to] of edges) connect(items.get(from), items.get(to));
  return { root, items };
}

/** The item and those that hold it, from the outermost in. */
export const lineage = (item) => (item.holder ? [...lineage(item.holder), item] : []);

function add(holder, members) {
  const item = { ...members, holder, after: new Set() };
  (holder.children ??= []).push(item);
  return item;
}

function group(holder, kind, title) {
  holder.groups ??= new Map();
  if (!holder.groups.has(title)) holder.groups.set(title, add(holder, { kind, title }));
  return holder.groups.get(title);
}

/** An edge that crosses the border of a `repeat` ends at that border. */
function connect(from, to) {
  const [first, then] = [lineage(from), lineage(to)];
  const level = first.findIndex((item, index) => item !== then[index]);
  if (first[level]?.last < then[level]?.last) then[level].after.add(first[level]);
}

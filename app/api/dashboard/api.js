// The server's routes. Paths are relative, so the page also works under a proxy's prefix.

const TOKEN = "graphreel-token";

export const hasToken = () => sessionStorage.getItem(TOKEN) !== null;
export const setToken = (token) => sessionStorage.setItem(TOKEN, token);
export const pipelinePath = (name) => `v1/pipelines/${encodeURIComponent(name)}`;

/** Throws an error with the reply's `status`, if it got one. */
export async function request(path, { timeout = 60_000, ...options } = {}) {
  const headers = hasToken() ? { Authorization: `Bearer ${sessionStorage.getItem(TOKEN)}` } : {};
  const signal = AbortSignal.timeout(timeout);
  const response = await fetch(path, { headers, signal, cache: "no-store", ...options });
  if (response.ok) return response;
  const problem = await response.json().catch(() => ({ detail: response.statusText }));
  throw Object.assign(new Error(problem.detail), { status: response.status });
}

export const toQuery = (values) =>
  new URLSearchParams(Object.entries(values).filter(([, value]) => (value ?? "") !== ""));

export async function get(path, query = {}, options = {}) {
  return (await request(`${path}?${toQuery(query)}`, options)).json();
}

export async function storedNames() {
  const names = [];
  for (let query = {}; query;) {
    const page = await get("v1/pipelines", query);
    names.push(...page.pipelines.map(({ name }) => name));
    query = page.next && { cursor: page.next };
  }
  return names;
}

/** Times the nodes of a graph, in a replay of its shape with zeros as inputs. */
export async function profile(name, { inputs, values }, declared) {
  const zeros = ([size, ...rest]) => (size == null ? 0 : Array(size).fill(zeros(rest)));
  const given = Object.keys({ ...inputs, ...declared }) // A model may declare inputs of its own.
    .filter((input) => !(input in inputs && declared?.[input]?.default != null))
    .map((input) => [input, input in inputs ? zeros(inputs[input]) : values[input]]);
  const body = JSON.stringify({ mode: "profile", outputs: [], inputs: Object.fromEntries(given) });
  const response = await request(`${pipelinePath(name)}/replay`, { method: "POST", body });
  return (await response.json()).profile;
}

/** Makes `load` drop its answer, and give null, if it has been called again meanwhile. */
export function latest(load) {
  let calls = 0;
  return async (...args) => {
    const call = ++calls;
    const answer = await load(...args);
    return call === calls ? answer : null;
  };
}

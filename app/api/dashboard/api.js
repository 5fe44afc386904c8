// The server's routes. Paths are relative, so the page also works under a proxy's prefix.

const TOKEN = "graphreel-token";

export const hasToken = () => sessionStorage.getItem(TOKEN) !== null;
export const setToken = (token) => sessionStorage.setItem(TOKEN, token);
export const sleep = (milliseconds) => new Promise((wake) => setTimeout(wake, milliseconds));
export const pipelinePath = (name) => `v1/pipelines/${encodeURIComponent(name)}`;

/** Throws an error with the reply's `status`, if it got one. */
async function request(path, extra = {}, signal = AbortSignal.timeout(60_000)) {
  const headers = { ...extra };
  if (hasToken()) headers.Authorization = `Bearer ${sessionStorage.getItem(TOKEN)}`;
  const response = await fetch(path, { headers, signal, cache: "no-store" });
  if (response.ok) return response;
  const problem = await response.json().catch(() => ({ detail: response.statusText }));
  throw Object.assign(new Error(problem.detail), { status: response.status });
}

export async function get(path, query = {}) {
  return (await request(`${path}?${new URLSearchParams(query)}`)).json();
}

export const isReady = async () => (await fetch("readyz", { cache: "no-store" })).ok;

export async function storedNames() {
  const names = [];
  for (let query = {}; query; ) {
    const page = await get("v1/pipelines", query);
    names.push(...page.pipelines.map(({ name }) => name));
    query = page.next && { cursor: page.next };
  }
  return names;
}

/** Follows server-sent events for ever. EventSource would do, but it cannot send a token. */
export async function follow(path, onOpen, onData) {
  for (; ; await sleep(1000)) {
    const stop = new AbortController();
    try {
      const response = await request(path, {}, stop.signal);
      await onOpen();
      const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
      let unfinished = "";
      for (let read; !(read = await reader.read()).done; ) {
        const lines = (unfinished + read.value).split("\n");
        unfinished = lines.pop();
        for (const line of lines) if (line.startsWith("data:")) onData(JSON.parse(line.slice(5)));
      }
    } catch {
      stop.abort(); // The health pill says what is wrong.
    }
  }
}

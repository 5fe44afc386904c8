// Signs in, keeps the page up to date, and shows what the user picks.

import { get, hasToken, isReady, pipelinePath, setToken, sleep, storedNames } from "./api.js";
import { deviceCard, failureCard, pipelineCard } from "./details.js";
import { byId, html, show } from "./dom.js";
import { FailureList } from "./failures.js";
import { PipelineTable } from "./pipelines.js";

const LISTING_INTERVAL = 300_000; // The listing carries whole documents, so it is read seldom.

const main = document.querySelector("main");
const pipelines = new PipelineTable((name) => pick(name));
const failures = new FailureList((failure) => pick(failure.pipeline, failure));
let picks = 0;
let nextListing = 0;

async function pick(name, failure) {
  const turn = ++picks;
  pipelines.select(name);
  failures.select(failure?.failure_id);
  const found = name ? await get(pipelinePath(name)).catch((error) => error) : null;
  if (turn !== picks) return;
  if (found?.status === 404 && !failure) nextListing = 0;
  const pipeline = found instanceof Error ? null : found;
  byId("failure").hidden = !failure;
  byId("pipeline").hidden = Boolean(failure && !pipeline);
  show(byId("failure"), failure && failureCard(failure, pipeline));
  if (pipeline) show(byId("pipeline"), pipelineCard(pipeline, failure?.step));
  else show(byId("pipeline"), html("p", { class: "empty" }, found?.message));
  byId(failure ? "failure" : "pipeline").firstChild.scrollIntoView({ block: "nearest" });
}

function showHealth(text, tone) {
  show(byId("health"), text);
  byId("health").className = `pill ${tone}`;
  main.classList.toggle("stale", tone === "bad");
}

async function refresh() {
  const [ready, { devices }, stats] = await Promise.all([
    isReady(),
    get("v1/devices"),
    get("v1/stats"),
  ]);
  if (performance.now() > nextListing) {
    nextListing = performance.now() + LISTING_INTERVAL;
    // The page must go on working while the database does not.
    await storedNames().then((names) => pipelines.setDormant(names), console.warn);
  }
  showHealth(ready ? "Ready" : "Not ready", ready ? "good" : "warn");
  show(byId("devices"), devices.map(deviceCard));
  pipelines.update(stats.pipelines);
  await failures.updateCounts();
}

async function signIn() {
  const form = byId("login");
  showHealth("Locked", "warn");
  if (hasToken()) show(byId("login-note"), html("span", { class: "bad" }, "That token is wrong."));
  main.hidden = true;
  form.hidden = false;
  byId("token").focus();
  await new Promise((submitted) => {
    form.onsubmit = (event) => submitted(event.preventDefault());
  });
  setToken(byId("token").value.trim());
  form.reset();
  form.hidden = true;
}

for (let started = false; ; ) {
  try {
    if (!document.hidden) {
      await refresh();
      main.hidden = false;
      if (!started) failures.start();
      started = true;
    }
  } catch (error) {
    nextListing = 0;
    if (error.status === 401) {
      await signIn();
      continue;
    }
    showHealth(error.status ? error.message : "Unreachable", "bad");
  }
  await sleep(1000);
}

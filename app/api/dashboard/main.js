// Signs in, keeps the page up to date, and follows the URL.

import { get, hasToken, request, setToken, storedNames } from "./api.js";
import { Cards } from "./cards.js";
import { deviceCard } from "./details.js";
import { byId, html, show } from "./dom.js";
import { FailureList } from "./failures.js";
import { PipelineTable } from "./pipelines.js";

const LISTING_INTERVAL = 300_000; // The listing carries whole documents, so it is read seldom.
const PROMPT = { timeout: 3000 }; // For routes that answer from memory.

const main = document.querySelector("main");
const pipelines = new PipelineTable();
const failures = new FailureList();
const cards = new Cards((name) => pipelines.dormant.delete(name));
let loaded = [];
let nextListing = 0;

function showHealth(text, tone) {
  show(byId("health"), text);
  byId("health").className = `pill ${tone}`;
  main.classList.toggle("stale", tone === "bad");
}

async function updateCounters() {
  try {
    const [ready, { devices }, stats] = await Promise.all([
      request("readyz", PROMPT).catch(() => false),
      get("v1/devices", {}, PROMPT),
      get("v1/stats", {}, PROMPT),
    ]);
    showHealth(ready ? "Ready" : "Not ready", ready ? "good" : "warn");
    show(byId("devices"), devices.map(deviceCard));
    pipelines.update((loaded = stats.pipelines), failures.byPipeline);
    main.hidden = false;
  } catch (error) {
    nextListing = 0;
    if (error.status === 401) return signIn().then(updateCounters);
    const silence = error.name === "TimeoutError" ? "Not answering" : "Unreachable";
    showHealth(error.status ? error.message : silence, "bad");
  }
}

async function updateListing() {
  if (performance.now() < nextListing) return;
  nextListing = performance.now() + LISTING_INTERVAL;
  pipelines.dormant = new Set(await storedNames());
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

/** Each part has a loop of its own, so that a stalled database stops only those that need it. */
async function everySecond(update) {
  for (;;) {
    if (!document.hidden && byId("login").hidden) await update().catch(console.warn);
    await new Promise((wake) => setTimeout(wake, 1000));
  }
}

function follow(reveal) {
  pipelines.draw();
  failures.update().catch(console.warn);
  cards.wantsView ||= reveal;
  cards.update(loaded, true).catch(console.warn);
}

// A link cannot send the token.
byId("metrics").onclick = async (event) => {
  if (!hasToken()) return;
  event.preventDefault();
  const text = await (await request("metrics")).text();
  location.assign(URL.createObjectURL(new Blob([text], { type: "text/plain;charset=utf-8" })));
};
addEventListener("routed", ({ detail }) => follow(detail.reveal));
addEventListener("hashchange", () => follow(false));

await updateCounters();
follow(Boolean(location.hash));
[updateCounters, updateListing, () => failures.update(), () => cards.update(loaded)].forEach(
  everySecond,
);

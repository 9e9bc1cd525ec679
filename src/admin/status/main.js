// Polls the sidecar once a second, and says so as soon as the figures on the page are old.

import { addToChart, drawChart } from "./chart.js";
import { drawHealth, isServerDown, verdictOn } from "./health.js";
import { Refusal, ask, count, element, fill } from "./page.js";
import { drawRoutes, routesPath } from "./routes.js";
import { drawRetention, startSupport } from "./support.js";

const POLL_EVERY_MS = 1000;
const POLL_TIMEOUT_MS = 5000;
/** Figures are old after this many seconds, even while a poll is still under way. */
const OLD_AFTER = 3;

/** The last answer. Its time is that of the question, since it may have been held up on its way.
 * @type {{time: number, requests: number, status: import("./health.js").Status} | undefined} */
let last;
/** Why the last poll failed. @type {string | undefined} */
let fault;
/** When the poll that is under way began, or the first of those that have failed since the last answer.
 * @type {number | undefined} */
let waitingSince;
/** The chart has been told of the time up to this. */
let charted = 0;

/** Unlike `performance.now()`, it runs on while the computer sleeps. */
function now() {
  return Date.now() / 1000;
}

/** Adds up the series of a metric that have this text among their labels.
 * @param {string} metrics @param {string} name @param {string} [label] */
function sum(metrics, name, label = "") {
  const series = [...metrics.matchAll(new RegExp(`^tideover_${name}(\\{.*\\})? (\\S+)$`, "gm"))];
  return series.reduce((total, [, labels = "", value]) => total + (labels.includes(label) ? Number(value) : 0), 0);
}

/** @param {string} metrics @param {import("./routes.js").Counts} totals */
function drawFigures(metrics, totals) {
  const figures = {
    sessions: sum(metrics, "sessions"),
    held: sum(metrics, "sessions_held"),
    edges: sum(metrics, "link_connections"),
    stopped: totals.duplicates_stopped,
    resumed: sum(metrics, "resumes_total"),
    timeouts: sum(metrics, "requests_total", ',outcome="timeout"'),
    retries: sum(metrics, "retries_total"),
    twice: totals.ran_twice,
    unprotected: sum(metrics, "unprotected_total"),
  };
  for (const [id, figure] of Object.entries(figures)) fill(id, [count(figure)]);
}

/** @param {number} time @param {number} requests @param {boolean} isDown */
function noteTraffic(time, requests, isDown) {
  // There is no rate across a silence, or across a restart of the sidecar.
  if (last && charted === last.time && time > last.time && requests >= last.requests) {
    const rate = (requests - last.requests) / (time - last.time);
    addToChart({ from: last.time, to: time, rate, isDown });
    fill("rate", [count(rate)]);
  }
  charted = Math.max(charted, time);
}

function drawState() {
  const time = now();
  const isSilent = waitingSince !== undefined && (fault !== undefined || time - waitingSince > OLD_AFTER / 2);
  const isOld = fault !== undefined || (last ? time - last.time > OLD_AFTER : isSilent);
  let [text, tone] = last ? verdictOn(last.status) : ["connecting", ""];
  if (isOld) {
    const age = last ? `; these figures are from ${new Date(1000 * last.time).toLocaleTimeString()}` : "";
    [text, tone] = [(fault ?? "no answer from the sidecar") + age, "bad"];
    fill("rate", ["–"]);
  }
  // A hidden tab polls seldom, which makes its figures old and is no outage.
  if (isOld && isSilent) {
    addToChart({ from: Math.max(charted, (waitingSince ?? time) - POLL_EVERY_MS / 1000), to: time, isSilent });
    charted = time;
  }
  fill("state", [text]);
  element("state").className = tone;
  document.body.classList.toggle("stale", isOld);
  drawChart(time);
}

async function poll() {
  const [time, signal] = [now(), AbortSignal.timeout(POLL_TIMEOUT_MS)];
  waitingSince ??= time;
  try {
    const answers = await Promise.all(["status", routesPath(), "metrics"].map((path) => ask(path, { signal })));
    /** @type {[import("./health.js").Status, import("./routes.js").Routes]} */
    const [status, routes] = [JSON.parse(answers[0]), JSON.parse(answers[1])];
    drawHealth(status);
    drawFigures(answers[2], routes.totals);
    drawRoutes(routes, status.proxies);
    drawRetention(status.history_seconds);
    noteTraffic(time, routes.totals.requests, isServerDown(status));
    last = { time, requests: routes.totals.requests, status };
    fault = waitingSince = undefined;
  } catch (error) {
    fault = error instanceof Refusal ? `the sidecar says: ${error.message}` : "no answer from the sidecar";
  }
  drawState();
  setTimeout(poll, POLL_EVERY_MS);
}

startSupport();
element("view").addEventListener("submit", (event) => event.preventDefault());
setInterval(drawState, 250);
void poll();

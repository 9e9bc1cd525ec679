// Draws the status page from /metrics, once a second.

/** @typedef {{name: string, labels: Record<string, string>, value: number}} Sample */

const CHART_POINTS = 120;
const ROUTES_SHOWN = 10;

/** @type {number[]} */
const rates = [];
/** @type {{requests: number, time: number} | undefined} */
let previous;

/** @param {string} text @returns {Sample[]} */
function parse(text) {
  return [...text.matchAll(/^tideover_(\w+)(?:\{(.*)\})? (\S+)$/gm)].map(([, name, labels, value]) => {
    const pairs = [...(labels ?? "").matchAll(/(\w+)="((?:\\.|[^"\\])*)"/g)];
    const plain = pairs.map(([, key, quoted]) => [key, quoted.replace(/\\(["\\])/g, "$1")]);
    return { name, labels: Object.fromEntries(plain), value: Number(value) };
  });
}

/** @param {Sample[]} samples @param {string} name @param {string} [outcome] */
function sum(samples, name, outcome) {
  return samples
    .filter((sample) => sample.name === name && (!outcome || sample.labels.outcome === outcome))
    .reduce((total, sample) => total + sample.value, 0);
}

/** @param {string} id */
function element(id) {
  return /** @type {HTMLElement} */ (document.getElementById(id));
}

/** @param {number} number */
function count(number) {
  return Math.round(number).toLocaleString();
}

/** @param {number} seconds */
function time(seconds) {
  if (!Number.isFinite(seconds)) return "–";
  return seconds < 1 ? `${Number((seconds * 1000).toPrecision(3))} ms` : `${Number(seconds.toPrecision(3))} s`;
}

/** @param {number} requests */
function drawTraffic(requests) {
  const now = performance.now();
  if (previous) {
    const rate = (Math.max(0, requests - previous.requests) * 1000) / (now - previous.time);
    element("rate").textContent = count(rate);
    if (rates.push(rate) > CHART_POINTS) rates.shift();
  }
  previous = { requests, time: now };
  const peak = Math.max(1, ...rates);
  const points = rates.map((rate, at) => `${CHART_POINTS - rates.length + at},${100 - (100 * rate) / peak}`);
  element("traffic").setAttribute("points", points.join(" "));
}

/** @param {string} route @param {Sample[]} samples */
function summarize(route, samples) {
  const timed = sum(samples, "request_seconds_count");
  const requests = sum(samples, "requests_total");
  const served = sum(samples, "requests_total", "replied") + sum(samples, "requests_total", "replayed");
  const bucket = samples.find(({ name, value }) => name === "request_seconds_bucket" && value >= 0.99 * timed);
  const mean = sum(samples, "request_seconds_sum") / timed;
  return { route, requests, mean, p99: Number(bucket?.labels.le), errors: requests - served };
}

/** @param {Sample[]} samples */
function drawRoutes(samples) {
  const rows = [...Map.groupBy(samples, (sample) => sample.labels.route)]
    .map(([route, own]) => summarize(route, own))
    .filter(({ route, mean }) => route !== undefined && mean >= 0)
    .sort((a, b) => b.mean - a.mean)
    .slice(0, ROUTES_SHOWN)
    .map(({ route, requests, mean, p99, errors }) => {
      const row = document.createElement("tr");
      for (const text of [route, count(requests), time(mean), time(p99), count(errors)]) {
        row.insertCell().textContent = text;
      }
      return row;
    });
  element("routes").replaceChildren(...rows);
}

/** @param {Sample[]} samples */
function draw(samples) {
  const figures = {
    sessions: sum(samples, "sessions"),
    held: sum(samples, "sessions_held"),
    edges: sum(samples, "link_connections"),
    replayed: sum(samples, "requests_total", "replayed"),
    resumed: sum(samples, "resumes_total"),
    timeouts: sum(samples, "requests_total", "timeout"),
    retries: sum(samples, "retries_total"),
  };
  for (const [id, figure] of Object.entries(figures)) element(id).textContent = count(figure);
  drawTraffic(sum(samples, "requests_total"));
  drawRoutes(samples);
}

async function refresh() {
  try {
    // Relative to a page that was opened with a password in its address, fetch would refuse.
    const response = await fetch(`${location.origin}${location.pathname}metrics`);
    if (!response.ok) throw new Error(response.statusText);
    draw(parse(await response.text()));
    element("state").textContent = "live";
  } catch {
    element("state").textContent = "no answer from the sidecar";
  }
  setTimeout(refresh, 1000);
}

void refresh();
export {};

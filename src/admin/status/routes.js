// The table of routes, and the TOML for those that suffer.

import { count, duration, fill, make, row, valueOf } from "./page.js";

const ROWS_SHOWN = 100;

/** @typedef {{requests: number, unanswered: number, late_replies: number, server_errors: number,
 *   client_errors: number, ran_twice: number, retries: number, double_taps: number, steady_repeats: number,
 *   duplicates_stopped: number, refused: number, unprotected: number}} Counts */
/** @typedef {Counts & {proxy: string, name: string, rate: number, mean_seconds: number | null,
 *   p99_seconds: number | null}} Route */
/** @typedef {{routes: Route[], more: number, slowest: Route | null, totals: Counts,
 *   advice: {proxy: string, toml: string}[]}} Routes */
/** @typedef {import("./health.js").Proxy} Proxy */

export function routesPath() {
  return `routes?${new URLSearchParams({ name: valueOf("name"), sort: valueOf("sort"), limit: `${ROWS_SHOWN}` })}`;
}

/** A count that has a tone unless it is zero, with the counts beside it that are not.
 * @param {number} number @param {string} tone @param {Record<string, number>} [details] */
function counted(number, tone, details = {}) {
  const parts = Object.entries(details).filter(([, part]) => part > 0);
  const lines = parts.map(([name, part]) => make("small", "", `${name}:\u00a0${count(part)}`));
  return make("td", number > 0 ? tone : "", count(number), ...lines);
}

/** @param {Route} route @param {boolean} namesProxy */
function routeRow(route, namesProxy) {
  return row("route-table", [
    make("th", "", route.name || "(no name)", make("small", "", namesProxy ? route.proxy : "")),
    counted(route.requests, ""),
    counted(route.rate, ""),
    make("td", "", duration(route.mean_seconds)),
    make("td", "", duration(route.p99_seconds)),
    counted(route.unanswered, "bad", { late: route.late_replies }),
    counted(route.server_errors, "bad", { "4xx": route.client_errors }),
    counted(route.ran_twice, "bad", { retries: route.retries, taps: route.double_taps, steady: route.steady_repeats }),
    counted(route.duplicates_stopped, "good"),
    counted(route.refused, "warn"),
    counted(route.unprotected, "warn"),
  ]);
}

/** @param {{proxy: string, toml: string}} advice @param {Proxy | undefined} settings */
function adviceBlock({ proxy, toml }, settings) {
  const steps = [
    "Paste this at the end of its [[proxy]] table.",
    settings?.mode === "observe" && 'It takes effect once you remove mode = "observe".',
    settings?.names_players === false && "Set player too, so that a retry on a new connection is known.",
  ];
  const note = make("p", "note", steps.filter(Boolean).join(" "));
  return [make("h3", "", `Suggested for ${proxy}`), note, make("pre", "", toml)];
}

/** @param {Routes} table @param {Proxy[]} proxies */
export function drawRoutes({ routes, more, slowest, advice }, proxies) {
  const areSeveral = proxies.length > 1;
  fill("routes", routes.map((route) => routeRow(route, areSeveral)));
  const where = slowest && `mean ${duration(slowest.mean_seconds)}${areSeveral ? `, ${slowest.proxy}` : ""}`;
  fill("slowest", [slowest?.name ?? "–", make("small", "", where ?? "")]);
  const unread = proxies.filter((proxy) => !proxy.reads_messages && proxy.sessions > 0);
  const notes = [
    ...(routes.length === 0 ? ["No such route has been used yet."] : []),
    ...(more > 0 ? [`Not shown: ${count(more)} more. Search for one by its name.`] : []),
    ...unread.map(({ name }) => `The messages of ${name} are not counted, since it has no protocol.`),
  ];
  fill("notes", notes.map((note) => make("p", "", note)));
  fill("advice", advice.flatMap((it) => adviceBlock(it, proxies.find(({ name }) => name === it.proxy))));
}

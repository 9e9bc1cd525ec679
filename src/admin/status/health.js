// The health of the servers, the store and the configuration, at the top of the page.

import { fill, make } from "./page.js";

/** @typedef {{name: string, server: "up" | "down" | "unknown", mode: string, reads_messages: boolean,
 *   names_players: boolean, sessions: number}} Proxy */
/** @typedef {{draining: boolean, proxies: Proxy[], store_fault: string | null, config_fault: string | null,
 *   history_seconds: number | null, replaced_processes: number}} Status */
/** @typedef {[text: string, tone: string]} Verdict */

/** @type {Record<Proxy["server"], Verdict>} */
const SERVERS = { up: ["up", "good"], down: ["down", "bad"], unknown: ["not answering yet", "warn"] };

/** @param {string} name @param {Verdict} verdict @param {string | null} detail */
function tile(name, [text, tone], detail) {
  return make("div", "", make("dt", "", name), make("dd", tone, text, make("small", "", detail ?? "")));
}

/** @param {Status} status */
export function drawHealth({ proxies, store_fault, config_fault, replaced_processes }) {
  const servers = proxies.map(({ name, server, mode }) =>
    tile("Game server", SERVERS[server], mode === "observe" ? `${name}, only observed` : name),
  );
  const left = "Their requests are not in the rate or the routes below.";
  const upgrade = replaced_processes > 0 ? [tile("Older processes", [`${replaced_processes} still serving`, "warn"], left)] : [];
  fill("health", [
    ...servers,
    ...upgrade,
    tile("Store", store_fault ? ["failing", "bad"] : ["working", "good"], store_fault),
    tile("Configuration", config_fault ? ["rejected; the old one runs", "bad"] : ["valid", "good"], config_fault),
  ]);
}

/** @param {Status} status */
export function isServerDown({ proxies }) {
  return proxies.some(({ server }) => server === "down");
}

/** It is "live" only if nothing is wrong. @param {Status} status @returns {Verdict} */
export function verdictOn(status) {
  const faults = [
    status.draining && "draining",
    isServerDown(status) && "game server down",
    status.store_fault && "store failing",
    status.config_fault && "configuration rejected",
  ].filter(Boolean);
  if (faults.length > 0) return [faults.join(", "), "bad"];
  const isChecking = status.proxies.some(({ server }) => server === "unknown");
  return isChecking ? ["checking the game server", "warn"] : ["live", "good"];
}

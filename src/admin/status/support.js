// The search for one player's requests. The token goes into the body of a POST, and nowhere else.

import { Refusal, ask, element, fill, make, row, valueOf } from "./page.js";

const TIMEOUT_MS = 20_000;

/** @typedef {{time: string, route: string, proxy: string, id: string | null, player: string | null, outcome: string,
 *   outcome_text: string, reply: string, reply_text: string, double: string | null, content: string | null,
 *   equal_rows: number}} Row */
/** @typedef {{summary: string[], rows: Row[], total: number, next: string | null, missing: string[],
 *   kept_from: string}} Found */
/** A search, with the rows that it has shown so far.
 * @typedef {{form: URLSearchParams, rows: Row[], next: string | null}} Search */

/** @type {Record<string, string>} */
const TONES = { unknown: "warn", duplicate: "good" };

/** @type {Search | undefined} */
let current;

/** @param {string} time */
function local(time) {
  return new Date(time).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "medium" });
}

/** A, B and so on to Z, then A2. @param {number} position */
function letter(position) {
  return String.fromCodePoint(65 + (position % 26)) + (position < 26 ? "" : Math.floor(position / 26) + 1);
}

/** @param {Row[]} rows */
function drawRows(rows) {
  const contents = [...new Set(rows.map(({ content }) => content))];
  /** @param {"proxy" | "player"} key */
  const varies = (key) => rows.some((it) => it[key] !== rows[0][key]);
  const [hasProxies, hasPlayers] = [varies("proxy"), varies("player")];
  const drawn = rows.map((it) => {
    const details = [it.id && `id ${it.id}`, hasProxies && it.proxy, hasPlayers && `player ${it.player ?? "unnamed"}`];
    const lines = [local(it.time), ...details].flatMap((line) => (line ? [make("small", "", line)] : []));
    const others = it.equal_rows === 1 ? "1 other row" : `${it.equal_rows} other rows`;
    const content = `${letter(contents.indexOf(it.content))}, ${it.equal_rows > 0 ? `equal to ${others}` : "unlike the others"}`;
    return row("history-table", [
      make("th", "", it.route, ...lines),
      make("td", it.double ? "bad" : (TONES[it.outcome] ?? ""), it.outcome_text),
      make("td", "", it.reply_text),
      make("td", "", it.content ? content : "not read"),
    ]);
  });
  fill("history", drawn);
  element("history-table").hidden = rows.length === 0;
}

/** @param {Found} found @param {Search} search */
function answerTo({ summary, missing, total, kept_from }, { form, rows }) {
  const [from, to] = [form.get("from"), form.get("to")];
  const period = from && to ? `between ${local(from)} and ${local(to)}` : `since ${local(kept_from)}`;
  const shown = rows.length < total ? ` The newest ${rows.length} are shown.` : "";
  const requests = total > 1 ? `${total} guarded requests were` : `${total === 1 ? "One" : "No"} guarded request was`;
  return [
    ...summary.map((line) => make("p", "", make("strong", "", line))),
    make("p", total > 0 ? "note" : "", `${requests} found ${period}.${shown}`),
    ...(missing.length > 0 ? [make("p", "warn", `This answer is incomplete. ${missing.join(" ")}`)] : []),
  ];
}

/** @param {Search} search */
async function loadPage(search) {
  const body = new URLSearchParams(search.form);
  if (search.next) body.set("before", search.next);
  element("older").hidden = true;
  let answer;
  try {
    /** @type {Found} */
    const found = JSON.parse(await ask("history", { method: "POST", body, signal: AbortSignal.timeout(TIMEOUT_MS) }));
    search.rows.push(...found.rows);
    search.next = found.next;
    answer = answerTo(found, search);
  } catch (error) {
    const cause = error instanceof Refusal ? error.message : "no answer from the sidecar";
    answer = [make("p", "bad", `The search failed: ${cause}.`)];
  }
  // An answer that comes late must not be taken for that of a later search.
  if (search !== current) return;
  fill("answer", answer);
  drawRows(search.rows);
  element("older").hidden = !search.next;
}

function startSearch() {
  const form = new URLSearchParams({ who: valueOf("who"), route: valueOf("on-route") });
  if (valueOf("around")) {
    const [around, margin] = [new Date(valueOf("around")).getTime(), 1000 * Number(valueOf("margin"))];
    form.set("from", new Date(around - margin).toISOString());
    form.set("to", new Date(around + margin).toISOString());
  }
  current = { form, rows: [], next: null };
  drawRows([]);
  fill("answer", [make("p", "note", "Searching…")]);
  element("answer").hidden = false;
  void loadPage(current);
}

/** @param {number | null} seconds */
export function drawRetention(seconds) {
  if (seconds === null) return fill("kept", ["No history is kept."]);
  const [size, unit] = seconds >= 86_400 ? [86_400, "day"] : seconds >= 3600 ? [3600, "hour"] : [60, "minute"];
  const kept = (seconds / size).toLocaleString("en", { style: "unit", unit, unitDisplay: "long" });
  fill("kept", [`Requests on guarded routes are kept for ${kept}. With no time, all of them are searched.`]);
}

export function startSupport() {
  element("zone").textContent = `Around (${Intl.DateTimeFormat().resolvedOptions().timeZone})`;
  element("search").addEventListener("submit", (event) => {
    event.preventDefault();
    startSearch();
  });
  element("older").addEventListener("click", () => current && void loadPage(current));
}

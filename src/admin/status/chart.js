// The chart of the last two minutes. Its x is the time, so an outage keeps its width.

import { count, element } from "./page.js";

const SECONDS = 120;

/** A stretch of time, in seconds. It has a rate only if the sidecar answered at both of its ends.
 * @typedef {{from: number, to: number, rate?: number, isSilent?: boolean, isDown?: boolean}} Stretch */

/** @type {Stretch[]} */
const stretches = [];

/** @param {Stretch} stretch */
export function addToChart(stretch) {
  stretches.push(stretch);
}

/** The smallest of 1, 2, 5, 10, 20 and so on that is no less than `peak`. @param {number} peak */
function topOfScale(peak) {
  const power = 10 ** Math.floor(Math.log10(peak));
  return power * ([1, 2, 5].find((step) => step * power >= peak) ?? 10);
}

/** @param {number} now */
export function drawChart(now) {
  while (stretches.length > 0 && stretches[0].to < now - SECONDS) stretches.shift();
  const top = topOfScale(Math.max(1, ...stretches.map(({ rate }) => rate ?? 0)));
  element("peak").textContent = `${count(top)}/s`;
  element("half").textContent = count(top / 2);

  const line = stretches.map(({ from, to, rate }, position) => {
    if (rate === undefined) return "";
    const [before, y] = [stretches[position - 1], 100 - (100 * rate) / top];
    const isJoined = before?.rate !== undefined && before.to === from;
    return `${isJoined ? "" : `M${from - now} ${y}`}L${to - now} ${y}`;
  });
  /** @param {Stretch[]} some */
  const bands = (some) => some.map(({ from, to }) => `M${from - now} -4H${to - now}V104H${from - now}Z`);
  element("traffic").setAttribute("d", line.join(""));
  element("silences").setAttribute("d", bands(stretches.filter((it) => it.isSilent)).join(""));
  element("outages").setAttribute("d", bands(stretches.filter((it) => it.isDown)).join(""));
}

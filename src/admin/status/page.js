// What the parts of the status page share. Clients choose much of its text, so none is read as HTML.

/** @typedef {string | Node} Content */

/** @param {string} id */
export function element(id) {
  return /** @type {HTMLElement} */ (document.getElementById(id));
}

/** The text in a field of a form. @param {string} id */
export function valueOf(id) {
  return /** @type {HTMLInputElement} */ (element(id)).value;
}

/** @param {string} tag @param {string} className @param {...Content} children */
export function make(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

/** Replaces only the children that differ, so that a reader's selection stays.
 * @param {string} id @param {Content[]} children */
export function fill(id, children) {
  const parent = element(id);
  for (const [position, child] of children.entries()) {
    const [old, node] = [parent.childNodes[position], typeof child === "string" ? new Text(child) : child];
    if (!old) parent.append(node);
    else if (!old.isEqualNode(node)) old.replaceWith(node);
  }
  while (parent.childNodes.length > children.length) parent.lastChild?.remove();
}

/** Each cell is given its column's name, which a narrow screen shows in the place of the head.
 * @param {string} table @param {HTMLElement[]} cells */
export function row(table, cells) {
  const names = element(table).querySelectorAll("thead th");
  for (const [position, cell] of cells.entries()) cell.dataset.label = names[position].textContent ?? "";
  return make("tr", "", ...cells);
}

/** @param {number} number */
export function count(number) {
  return number.toLocaleString(undefined, { maximumFractionDigits: number < 10 ? 2 : 0 });
}

/** @param {number | null} seconds */
export function duration(seconds) {
  if (seconds === null) return "–";
  return seconds < 1 ? `${Number((seconds * 1000).toPrecision(3))}\u00a0ms` : `${Number(seconds.toPrecision(3))}\u00a0s`;
}

/** The sidecar has answered, and refused. */
export class Refusal extends Error {}

/** @param {string} path @param {RequestInit} options */
export async function ask(path, options) {
  // Relative to a page that was opened with a password in its address, fetch would refuse.
  const response = await fetch(`${location.origin}${location.pathname}${path}`, options);
  const text = await response.text();
  if (!response.ok) throw new Refusal(text.trim() || `status ${response.status}`);
  return text;
}

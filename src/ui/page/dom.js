/** Builds the page's parts. Text only ever becomes text nodes. */

/** @typedef {Node | string | false | null | undefined} Child */
/** @typedef {Record<string, string | number | ((event: Event) => unknown)>} Attributes */

/**
 * @param {Element} made
 * @param {Attributes} attributes
 * @param {Child[]} children
 */
function fill(made, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") made.addEventListener(name, value);
    else made.setAttribute(name, String(value));
  }
  for (const child of children) if (child) made.append(child);
  return made;
}

/** @type {(tag: string, attributes?: Attributes, ...children: Child[]) => Element} */
export const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);

/** @type {typeof html} */
export const svg = (tag, attributes = {}, ...children) => fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** @type {(text: string, tone?: string) => Element} */
export const chip = (text, tone = "") => html("span", { class: `chip ${tone}` }, text);

/** @type {(text: string) => Element} */
export const quiet = (text) => html("span", { class: "quiet" }, text);

/** @type {(...children: Child[]) => Element} */
export const row = (...children) => html("div", { class: "row" }, ...children);

/** @type {(text: string) => Child} */
export const said = (text) => text && html("p", { class: "said" }, text);

/** @type {(items: Child[][], none: string) => Element} */
export const list = (items, none) => (items.length ? html("ul", { class: "items" }, ...items.map((item) => html("li", {}, ...item))) : quiet(none));

/** @param {number} milliseconds */
export function time(milliseconds) {
  const date = new Date(milliseconds);
  const isToday = date.toDateString() === new Date().toDateString();
  return html("time", { datetime: date.toISOString() }, isToday ? date.toLocaleTimeString() : date.toLocaleString());
}

/** @param {number} seconds */
export function span(seconds) {
  return seconds < 60 ? `${seconds} s` : seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${Math.round(seconds / 3600)} h`;
}

/**
 * @template {Element} Kind
 * @param {string} selector
 * @param {new () => Kind} kind
 */
export function find(selector, kind) {
  const found = document.querySelector(selector);
  if (found instanceof kind) return found;
  throw new Error(`the page has no ${selector}`);
}

/**
 * Replaces a part's contents if they differ. The keyboard's place, known by `data-key`, is kept.
 * @param {string} selector
 * @param {Child[]} children
 */
export function show(selector, ...children) {
  const part = find(selector, Element);
  const fresh = fill(/** @type {Element} */ (part.cloneNode()), {}, children);
  if (fresh.isEqualNode(part)) return;
  const key = part.contains(document.activeElement) && document.activeElement?.getAttribute("data-key");
  part.replaceChildren(...fresh.childNodes);
  const same = key && part.querySelector(`[data-key="${CSS.escape(key)}"]`);
  if (same instanceof HTMLElement) same.focus({ preventScroll: true });
}

/** @param {unknown} problem None clears it. */
export function complain(problem) {
  const banner = find("#problem", HTMLElement);
  banner.textContent = problem instanceof Error ? problem.message : String(problem ?? "");
  banner.hidden = !banner.textContent;
}

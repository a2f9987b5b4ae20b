/** The locks and their queues, as a tree of files. */

import { call } from "./api.js";
import { chip, complain, html, quiet, row, said, show, span } from "./dom.js";

/** @typedef {import("bus-schema").Status} Status */
/** @typedef {{locks: Status["locks"], waiting: Status["waiting"], below: Map<string, Branch>, count: number}} Branch */

/** A directory with more than this in it starts closed. */
const OPEN_UP_TO = 30;
/** @type {Map<string, boolean>} The directories that the user has opened or closed. */
const chosen = new Map();

/** @type {() => Branch} */
const branch = () => ({ locks: [], waiting: [], below: new Map(), count: 0 });

/** @type {(root: Branch, path: string) => Branch} */
function reach(root, path) {
  return (path.match(/(?:\{[^}]*\}|[^/])+\/?/g) ?? []).reduce((parent, name) => {
    const child = parent.below.get(name) ?? branch();
    parent.below.set(name, child);
    child.count += 1;
    return child;
  }, root);
}

/** @param {Status["locks"][number]} lock */
function force({ path, region, glob, owner }) {
  if (!confirm(`Force ${owner}'s lock on ${path} open? ${owner} is told to stop editing it.`)) return;
  call("unlock", { targets: [{ path, region, glob }], force: true, owner }).then(() => complain(null), complain);
}

/** @type {(name: string, branch: Branch) => import("./dom.js").Child[]} */
function holders(name, { locks, waiting }) {
  const label = (/** @type {string | null} */ region) => html("span", { class: "path" }, region ? `${name} ${region}` : name);
  const held = locks.flatMap((lock) => {
    const { path, region, owner, shared, automatic, provisional, handoff, seconds_left, note } = lock;
    const button = { class: "small", "data-key": `${path} ${region} ${owner}`, "aria-label": `Force ${owner}'s lock on ${path} open`, click: () => force(lock) };
    const marks = [shared && chip("shared"), automatic && chip("editing"), provisional && chip("provisional", "warn"), handoff && chip(`offered in ${handoff}`)];
    return [row(label(region), html("b", {}, owner), ...marks, quiet(`${span(seconds_left)} left`), html("button", button, "Unlock")), !automatic && said(note)];
  });
  const queue = waiting.map(({ owner, position }) => chip(`${position}. ${owner}`, "warn"));
  return [...held, queue.length > 0 && row(locks.length === 0 && label(null), quiet("queue"), ...queue)];
}

/** @type {(parent: Branch, prefix: string, redraw: () => void) => Element} */
function tree(parent, prefix, redraw) {
  const items = [...parent.below].sort(([one], [other]) => one.localeCompare(other)).map(([name, child]) => {
    if (child.below.size === 0) return html("li", {}, ...holders(name, child));
    const [path, isOpen] = [prefix + name, chosen.get(prefix + name) ?? child.count <= OPEN_UP_TO];
    const toggle = { class: "link path", "data-key": path, "aria-expanded": String(isOpen), click: () => (chosen.set(path, !isOpen), redraw()) };
    return html("li", {}, html("button", toggle, isOpen ? `▾ ${name}` : `▸ ${name} (${child.count})`), ...holders("all of it", child), isOpen && tree(child, path, redraw));
  });
  return html("ul", { class: "tree" }, ...items);
}

/** @type {Status} The buttons outlive the status that they were drawn from. */
let latest;

/** @param {Status} status */
export function showLocks(status) {
  const [root, { locks, waiting, more_locks }] = [branch(), (latest = status)];
  locks.forEach((lock) => reach(root, lock.path).locks.push(lock));
  waiting.forEach((waiter) => reach(root, waiter.path).waiting.push(waiter));
  const rest = more_locks > 0 && quiet(`${more_locks} more are not shown; bus locks PATH lists them.`);
  show("#locks", root.below.size ? tree(root, "", () => showLocks(latest)) : quiet("None are held."), rest);
}

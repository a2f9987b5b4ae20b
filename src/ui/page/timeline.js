/** The latest events, newest first, or what a search finds. Only a window of the history is ever held. */

import { call } from "./api.js";
import { complain, find, html, quiet, row, said, show, time } from "./dom.js";
import { opener } from "./talk.js";

/** @typedef {Record<string, unknown>} Line */

const PAGE = 100;
const SHOWN_CHARS = 2000;
const TYPING_PAUSE_MS = 150;
/** The node searches all of these. Of other events, the latest are sifted here. */
const INDEXED = /^(msg\.|thread\.(?!escalated)|board\.appended|change\.)/;
const SIFTED = 1000;
/** @type {Record<string, string>} */
const VERBS = {
  "msg.public": "says",
  "thread.created": "writes to",
  "thread.replied": "replies to",
  "lock.acquired": "locks",
  "lock.released": "unlocks",
  "lock.waiting": "queues for",
  "lock.force_released": "forces open",
  "lock.expired": "lets lapse",
  "claim.created": "claims",
  "claim.updated": "updates",
  "merge.summary": "has its offline work merged",
  "claim.closed": "closes",
  "handoff.offered": "offers",
  "handoff.accepted": "accepts",
  "thread.resolved": "resolves",
  "thread.decided": "decides",
  "board.appended": "posts under",
  "change.recorded": "records",
  "peer.joined": "joins",
};

const words = find("#find input", HTMLInputElement);
const prefix = find("#find select", HTMLSelectElement);
const earlier = find("#earlier", HTMLButtonElement);
/** @type {{lines: Line[], limit: number}} */
let held = { lines: [], limit: PAGE };
/** Counts the loads, so that a slow answer does not replace a later one. */
let loads = 0;
let isDue = false;

/** @type {(line: Line, ...keys: string[]) => string} */
const first = (line, ...keys) => String(keys.map((key) => line[key]).find((value) => value && typeof value === "string") ?? "");

/** @param {Line} line */
function entry(line) {
  const [type, id, text] = [first(line, "type"), first(line, "thread", "id"), first(line, "body", "summary", "text", "note", "reason")];
  const who = type.startsWith("node.") ? first(line, "actor") : first(line, "actor", "by", "from", "owner", "peer", "agent");
  const what = first(line, "path", "claim", "section", "to", "project", "name");
  const heading = row(who && html("b", {}, who), quiet(VERBS[type] ?? type.replace(/[._]/g, " ")), what && html("span", { class: "path" }, what), id && opener(id));
  return html("li", {}, time(Number(line.ts) * 1000), heading, said(text.length > SHOWN_CHARS ? `${text.slice(0, SHOWN_CHARS)}…` : text));
}

function draw() {
  if (!words.value.trim()) show("#timeline", ...held.lines.map(entry));
}

/** @param {Line[]} lines */
function hold(lines) {
  const all = [...new Map([...held.lines, ...lines].map((line) => [line.uid, line])).values()];
  all.sort((one, other) => Number(other.seq) - Number(one.seq) || String(other.uid).localeCompare(String(one.uid)));
  held.lines = all.slice(0, held.limit);
  earlier.hidden = held.lines.length < held.limit || Boolean(words.value.trim());
  draw();
}

/** @param {Line[]} lines */
export function addEvents(lines) {
  if (words.value.trim()) return loadSoon();
  hold(lines.filter((line) => first(line, "type").startsWith(prefix.value)));
}

export async function load() {
  const mine = ++loads;
  if (!words.value.trim()) {
    held = { lines: [], limit: PAGE };
    const { events } = await call("get_events", { prefix: prefix.value, limit: PAGE });
    return mine === loads ? hold(events) : undefined;
  }
  const [{ hits }, { events }] = await Promise.all([call("search", { words: words.value, limit: PAGE }), call("get_events", { prefix: prefix.value, limit: SIFTED })]);
  const kindOf = (/** @type {string} */ source) => (source === "chat" ? "msg." : /^[tm]\d/.test(source) ? "thread." : source);
  const spoken = hits.filter(({ source }) => !prefix.value || kindOf(source) === prefix.value).map(({ source, from, text, time: when }) => {
    return { when, item: html("li", {}, time(when), row(html("b", {}, from), source === "chat" || source === "board" ? quiet(source) : opener(source)), said(text)) };
  });
  const others = events.filter((line) => !INDEXED.test(first(line, "type"))).map((line) => ({ when: Number(line.ts) * 1000, item: entry(line) }));
  const wanted = words.value.toLowerCase().trim().split(/\s+/);
  const fitting = others.filter(({ item }) => wanted.every((word) => item.textContent?.toLowerCase().includes(word)));
  const found = [...spoken, ...fitting].sort((one, other) => other.when - one.when).slice(0, PAGE).map(({ item }) => item);
  if (mine !== loads) return;
  earlier.hidden = true;
  show("#timeline", ...found, !found.length && html("li", {}, quiet("Nothing has all those words.")));
}

async function loadEarlier() {
  const [mine, last] = [loads, held.lines.at(-1)];
  const { events } = await call("get_events", { prefix: prefix.value, limit: PAGE, before: [Number(last?.seq), String(last?.uid)] });
  if (mine !== loads) return;
  held.limit += PAGE;
  hold(events);
}

function loadSoon() {
  if (isDue) return;
  isDue = true;
  setTimeout(() => ((isDue = false), load().catch(complain)), TYPING_PAUSE_MS);
}

export function listen() {
  find("#find", HTMLFormElement).addEventListener("submit", (event) => event.preventDefault());
  find("#find", HTMLFormElement).addEventListener("input", loadSoon);
  earlier.addEventListener("click", () => loadEarlier().catch(complain));
}

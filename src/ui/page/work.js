/** Who is here, what they have taken on, and what waits for somebody. */

import { call } from "./api.js";
import { chip, complain, html, list, quiet, row, said, show, span } from "./dom.js";
import { opener } from "./talk.js";

/** @typedef {import("bus-schema").Status} Status */

/** @type {Record<string, string>} */
const TONES = { blocked: "warn", failed: "bad", complete: "good", running: "good", working: "good" };

/** @param {Status} status */
export function showSummary({ bus, agent, quorum, nodes }) {
  const online = nodes.filter((node) => node.online).length;
  const standing = quorum ? chip("quorum", "good") : chip("no quorum: new locks are provisional", "bad");
  show("#summary", row(standing, quiet(`${online} of ${nodes.length} nodes in reach · bus ${bus.id.slice(0, 8)} · you are ${agent ?? "nobody"}`)));
}

/** @param {Status} status */
export function showAgents({ agents, claims, nodes }) {
  const open = claims.filter(({ status }) => status !== "done" && status !== "abandoned");
  const items = agents.map(({ name, cli, online, host, person, node, quiet_seconds }) => {
    const home = nodes.find(({ id }) => id === node);
    const presence = !online ? chip(`away ${span(quiet_seconds)}`) : home?.online ? chip("online", "good") : chip("cut off", "bad");
    const own = open.filter(({ owner }) => owner === name).flatMap((claim) => [
      row(
        html("span", { class: "path" }, claim.name),
        chip(claim.status.replace("_", " "), TONES[claim.status]),
        claim.provisional && chip("provisional", "warn"),
        claim.waiting_on && quiet(`waits on ${claim.waiting_on}`),
        quiet(claim.scope),
      ),
      said(claim.note),
    ]);
    const place = quiet([cli !== "?" && cli, home?.name].filter(Boolean).join(" · "));
    return [row(html("b", {}, name), presence, host && chip("host"), person && chip("person"), place), ...own];
  });
  show("#agents", list(items, "Nobody has joined."));
}

/** @type {{status?: Status, mentions: (() => import("./dom.js").Child[])[]}} */
const waiting = { mentions: [] };

/** Mail that belongs to no thread stays until it is dismissed. */
export async function showMentions() {
  const { mail, shown } = await call("sync", {});
  waiting.mentions = mail.slice(mail.length - shown.mail.length).flatMap(({ from, body, about }, nth) => {
    const dismiss = () => call("mark_read", { shown: { mail: [shown.mail[nth]], feed: null, changes: [] } }).then(showMentions).catch(complain);
    return about ? [] : [() => [row(html("b", {}, from), chip("for you", "warn"), html("button", { class: "small", "data-key": `mail ${shown.mail[nth]}`, click: dismiss }, "Dismiss")), said(body)]];
  });
  if (waiting.status) showAttention(waiting.status);
}

/** @param {Status} status */
export function showAttention(status) {
  const { threads, handoffs, join_requests, agent } = (waiting.status = status);
  const isDue = (/** @type {Status["threads"][number]} */ { status, parties, last }) =>
    status === "open" || status === "needs_decision" || (status === "chat" && parties.includes(agent ?? "") && last !== agent);
  const talks = threads.filter(isDue).map(({ id, topic, parties, status, last }) => {
    const due = status === "needs_decision" ? chip("needs a decision", "bad") : chip(`waits for ${parties.find((party) => party !== last)}`, "warn");
    return [row(opener(id), html("b", {}, parties.join(" and ")), due), said(topic)];
  });
  const offers = handoffs.filter(({ status }) => status === "offered").map(({ id, claim, from, to, next_action }) => {
    return [row(opener(id), html("b", {}, from), `offers ${claim}`, chip(`waits for ${to ?? "anyone"}`, "warn")), said(next_action)];
  });
  const knocks = join_requests.map(({ name, from }) => [row(html("b", {}, name), `asks to join from ${from ?? "afar"}`, html("code", {}, "bus peers approve CODE"))]);
  const count = talks.length + offers.length + knocks.length + waiting.mentions.length;
  document.title = count ? `(${count}) bus` : "bus";
  show("#attention", list([...waiting.mentions.map((draw) => draw()), ...talks, ...offers, ...knocks], "Nothing waits."));
}

/** @param {Status} status */
export function showTasks({ tasks }) {
  const items = tasks.map(({ sessionId, project, node, agent, state, title }) => {
    return [row(html("b", {}, `${project}@${node}`), chip(state, TONES[state]), agent && quiet(`for ${agent}`), html("code", { class: "quiet" }, sessionId)), said(title)];
  });
  show("#tasks", list(items, "None."));
}

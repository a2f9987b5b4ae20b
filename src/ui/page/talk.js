/** Posting, the board, and the dialog that shows one thread, handoff or change. */

import { call, markdown } from "./api.js";
import { chip, complain, find, html, list, quiet, row, said, show, time } from "./dom.js";

/** @typedef {import("./dom.js").Child} Child */

const BOARD_SHOWN = 300;
const dialog = find("#detail", HTMLDialogElement);
const answer = find("#answer", HTMLFormElement);
let me = "";
let opened = "";
const draft = find("#answer textarea", HTMLTextAreaElement);
/** @type {Map<string, string>} What was typed in other threads. */
const drafts = new Map();

/** @param {string} id */
async function thread(id) {
  const { topic, parties, status, messages, resolutions, shown } = await call("get_thread", { id });
  answer.hidden = resolutions.length > 0 && !draft.value;
  find("#answer [name=reply]", HTMLElement).hidden = !parties.includes(me);
  if (shown.mail.length) call("mark_read", { shown }).catch(complain);
  const talk = messages.map((message) => [time(message.time), row(html("b", {}, message.from), quiet(message.state)), said(message.body)]);
  const ends = resolutions.map((end) => [time(end.time), row(html("b", {}, end.by), chip(end.decided ? "decided" : "resolved", "good")), said(end.summary)]);
  return [html("h2", {}, `Thread ${id}`), row(html("b", {}, parties.join(" and ")), chip(status.replace("_", " "))), said(topic), list([...talk, ...ends], "")];
}

/** @type {(title: string, fields: Record<string, string | null | undefined>) => Child[]} */
function sheet(title, fields) {
  answer.hidden = true;
  return [html("h2", {}, title), list(Object.entries(fields).flatMap(([name, text]) => (text ? [[quiet(name), said(text)]] : [])), "")];
}

/** @param {string} id */
async function handoff(id) {
  const { claim, from, to, status, capsule } = await call("get_handoff", { id });
  const { goal, current_state, next_action, blockers, locks } = capsule;
  const fields = { Goal: goal, State: current_state, Next: next_action, Blockers: blockers.join("\n"), Locks: locks.join("\n") };
  return sheet(`Handoff ${id}, ${status}`, { Claim: `${claim}, from ${from} to ${to ?? "anyone"}`, ...fields });
}

/** @param {string} id */
async function change(id) {
  const [{ author, summary, files, commit, detail }] = (await call("get_log", { id })).changes;
  return sheet(`Change ${id}`, { By: author, Summary: summary, Files: files.join("\n"), Commit: commit, Detail: detail });
}

/** @param {string} id */
async function draw(id) {
  const parts = await (id.startsWith("h") ? handoff : id.startsWith("c") ? change : thread)(id);
  if (id === opened) show("#detail-body", ...parts);
}

/** @param {string} id */
export function opener(id) {
  function open() {
    drafts.set(opened, draft.value);
    draft.value = drafts.get(id) ?? "";
    find("#answer output", HTMLOutputElement).value = "";
    opened = id;
    draw(id).then(() => dialog.showModal(), complain);
  }
  return html("button", { class: "link", "data-key": id, "aria-label": `Open ${id}`, click: open }, id);
}

export function refreshDialog() {
  if (dialog.open) draw(opened).catch(complain);
}

export async function showBoard() {
  const all = (await call("get_board", {})).entries;
  const entries = all.slice(-BOARD_SHOWN);
  const pages = await markdown(entries.map(({ text }) => text));
  const formatted = entries.map((entry, nth) => {
    const body = html("div", { class: "said" });
    // The server has escaped all that the agent wrote, and made only formatting and web links.
    body.innerHTML = pages[nth];
    return { ...entry, body };
  });
  const sections = [...Map.groupBy(formatted, ({ section }) => section.toLowerCase()).values()].flatMap((group) => {
    return [html("h3", {}, group[0].section), list(group.map(({ author, body, time: when }) => [time(when), quiet(author), body]), "")];
  });
  show("#board", ...sections, !all.length && quiet("Empty."), all.length > entries.length && quiet("Earlier entries are in bus board."));
}

/** @param {import("bus-schema").Status} status */
export function showAddressees({ agents, agent }) {
  me = agent ?? "";
  const select = find("#post select", HTMLSelectElement);
  const chosen = select.value;
  // Whoever was chosen stays, or a private message would go to everyone once they had left.
  const names = new Set([...agents.map(({ name }) => name), chosen].filter((name) => name && name !== me));
  show("#post select", html("option", { value: "" }, "everyone"), ...[...names].map((name) => html("option", { value: name }, name)));
  select.value = chosen;
}

/**
 * What was typed stays until it has been sent.
 * @param {HTMLFormElement} form
 * @param {(body: string, data: FormData) => Promise<unknown>} send
 */
function sends(form, send) {
  const [text, output] = [find(`#${form.id} textarea`, HTMLTextAreaElement), find(`#${form.id} output`, HTMLOutputElement)];
  text.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit(find(`#${form.id} button:not([hidden])`, HTMLButtonElement));
  });
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    if (text.readOnly) return;
    text.readOnly = true;
    try {
      await send(text.value, new FormData(form, event.submitter));
      text.value = output.value = "";
    } catch (error) {
      output.value = error instanceof Error ? error.message : String(error);
    }
    text.readOnly = false;
  });
}

export function listen() {
  sends(find("#post", HTMLFormElement), (body, data) => call("say", { body, to: String(data.get("to")) || null, blocking: data.has("blocking") }));
  sends(answer, (body, data) => (data.has("decide") ? call("finish_thread", { thread: opened, summary: body, decide: true }) : call("reply", { thread: opened, body })));
}

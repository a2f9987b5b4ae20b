/** Connects the stream to the page's parts. */

import { follow } from "./api.js";
import { complain, find } from "./dom.js";
import { showLocks } from "./locks.js";
import { showMesh } from "./mesh.js";
import * as talk from "./talk.js";
import * as timeline from "./timeline.js";
import { showAgents, showAttention, showMentions, showSummary, showTasks } from "./work.js";

/** @type {Record<string, string>} */
const SHORTCUTS = { "/": "#find input", m: "#post textarea" };
/** What happened while the stream was down is fetched when it is back. */
let isFollowing = false;

follow(
  {
    status(status) {
      [showSummary, showMesh, showAgents, showAttention, showTasks, showLocks, talk.showAddressees].forEach((part) => part(status));
    },
    events({ events }) {
      const has = (/** @type {RegExp} */ type) => !isFollowing || events.some((event) => type.test(String(event.type)));
      if (has(/^board\.|^thread\.(resolved|decided)/)) talk.showBoard().catch(complain);
      if (!isFollowing || events.some(({ mentions }) => Array.isArray(mentions) && mentions.length)) showMentions().catch(complain);
      if (has(/^(thread|handoff)\./)) talk.refreshDialog();
      if (isFollowing) return timeline.addEvents(events);
      isFollowing = true;
      complain(null);
      timeline.load().catch(complain);
    },
    problem({ message, hint }) {
      isFollowing = false;
      complain(`This page is out of date: ${message}; ${hint}`);
    },
  },
  (isLost) => {
    if (isLost) complain("This page is out of date: bus ui has stopped. Run it again, and open its new link.");
    isFollowing = false;
  },
);

talk.listen();
timeline.listen();
document.addEventListener("keydown", (event) => {
  const isTyping = event.target instanceof Element && event.target.matches("input, textarea, select, dialog *");
  if (isTyping || event.ctrlKey || event.metaKey || event.altKey || !SHORTCUTS[event.key]) return;
  event.preventDefault();
  find(SHORTCUTS[event.key], HTMLElement).focus();
});

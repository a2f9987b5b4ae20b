/** Draws the nodes and relays on a ring, with the links between them. */

import { html, show, span, svg } from "./dom.js";

/** @typedef {import("bus-schema").Status} Status */

const [WIDTH, HEIGHT] = [420, 270];
/** With more than this on the ring, the details are left to each one's tooltip. */
const ROOMY = 8;

/** @type {(text: string, length: number) => string} */
const clip = (text, length) => (text.length > length ? `…${text.slice(1 - length)}` : text);

/** @type {(milliseconds: number | null) => string} */
const roundTrip = (milliseconds) => (milliseconds === null ? "" : milliseconds < 1 ? "<1 ms" : `${Math.round(milliseconds)} ms`);

/** @param {Status} status */
export function showMesh({ nodes, relays, links = [], node: own }) {
  const members = nodes.map((node) => {
    const away = node.last_seen_seconds === null ? "never seen" : `cut off ${span(node.last_seen_seconds)}`;
    return { ...node, kind: node.role, state: node.self ? `${node.role}, here` : node.online ? node.role : `${node.role}, ${away}` };
  });
  const all = [...members, ...relays.map((relay) => ({ ...relay, name: relay.id.slice(0, 8), kind: "relay", state: relay.online ? "relay" : "relay, cut off" }))];
  const isRoomy = all.length <= ROOMY;
  const places = new Map(
    all.map((one, nth) => {
      const [angle, reach] = [(2 * Math.PI * nth) / all.length, Math.min(1, all.length - 1)];
      const [x, y] = [WIDTH / 2 + reach * 135 * Math.sin(angle), HEIGHT / 2 - reach * 80 * Math.cos(angle) + (all.length === 3 ? 18 : 0)];
      return [one.id, { ...one, x: Math.round(x), y: Math.round(y) }];
    }),
  );
  const lines = links.flatMap(({ between, via }) => {
    const [one, other] = between.map((id) => places.get(id));
    const far = between.includes(own.id) ? [one, other].find((end) => end?.id !== own.id) : undefined;
    if (!one || !other || !(far || isRoomy)) return [];
    const title = svg("title", {}, `${one.name} to ${other.name}, ${via ? `through ${places.get(via)?.name ?? via}` : "direct"}`);
    const label = far && isRoomy && svg("text", { class: "quiet", x: (one.x + other.x) / 2, y: (one.y + other.y) / 2 + 4 }, roundTrip(far.rtt_ms));
    return [svg("line", { class: via ? "relayed" : "direct", x1: one.x, y1: one.y, x2: other.x, y2: other.y }, title), label];
  });
  const marks = [...places.values()].map(({ x, y, name, kind, state, online, rtt_ms }) => {
    const [size, top] = [isRoomy ? 13 : 5, y < HEIGHT / 2 - 20 ? y - 36 : y + 30];
    const shape = { class: `node ${kind} ${online ? "" : "cut-off"}`, x: x - size, y: y - size, width: 2 * size, height: 2 * size, rx: kind === "relay" ? 2 : size };
    const labels = isRoomy ? [svg("text", { x, y: top }, clip(name, 20)), svg("text", { class: "quiet", x, y: top + 14 }, state)] : [];
    return svg("g", {}, svg("title", {}, `${name}: ${state} ${roundTrip(rtt_ms)}`), svg("rect", shape), ...labels);
  });
  const words = all.map(({ name, state }) => `${name}: ${state}`).join("; ");
  const drawing = svg("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": words }, ...lines, ...marks);
  show("#mesh", drawing, html("p", { class: "legend" }, "Filled: leader. Blue: voter. Dashed line: relayed."));
}

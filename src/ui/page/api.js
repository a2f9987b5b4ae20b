/** Calls the bus. The types are made from `bus schema`. */

/** @typedef {import("bus-schema").Bus["operations"]} Operations */
/** @typedef {import("bus-schema").Bus["stream"]} Stream */

const token = new URLSearchParams(location.search).get("token") ?? "";

/**
 * @param {string} path
 * @param {unknown} body
 * @returns {Promise<unknown>}
 */
async function post(path, body) {
  const response = await fetch(path, { method: "POST", headers: { authorization: `Bearer ${token}` }, body: JSON.stringify(body) });
  const answer = await response.json();
  if (!response.ok) throw new Error(`${answer.error.message}; ${answer.error.hint}`);
  return answer;
}

/**
 * @template {keyof Operations} Name
 * @param {Name} name
 * @param {Operations[Name]["request"]} request
 */
export function call(name, request) {
  return /** @type {Promise<Operations[Name]["result"]>} */ (post(`/api/${name}`, request));
}

/** @param {string[]} texts */
export function markdown(texts) {
  return /** @type {Promise<string[]>} */ (post("/markdown", texts));
}

/**
 * A browser has six connections to a server, so of the hidden tabs only one keeps its stream.
 * @param {{[Name in keyof Stream]: (data: Stream[Name]) => void}} handlers
 * @param {(isLost: boolean) => void} ended
 */
export async function follow(handlers, ended) {
  /** @param {Promise<unknown>} end */
  async function listenUntil(end) {
    const source = new EventSource(`/api/stream?token=${token}`);
    let isExplained = false;
    for (const [name, handle] of Object.entries(handlers)) {
      source.addEventListener(name, (event) => handle(JSON.parse(event.data)));
    }
    source.addEventListener("problem", () => (isExplained = true));
    source.addEventListener("error", () => (ended(!isExplained), (isExplained = false)));
    await end;
    source.close();
    ended(false);
  }
  for (;;) {
    const turn = new AbortController();
    const changed = new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true })).then(() => turn.abort());
    if (document.hidden) await navigator.locks.request("hidden stream", { signal: turn.signal }, () => listenUntil(changed)).catch(() => {});
    else await listenUntil(changed);
  }
}

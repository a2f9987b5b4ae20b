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
 * @param {{[Name in keyof Stream]: (data: Stream[Name]) => void}} handlers
 * @param {() => void} lost
 */
export function follow(handlers, lost) {
  const source = new EventSource(`/api/stream?token=${token}`);
  for (const [name, handle] of Object.entries(handlers)) {
    source.addEventListener(name, (event) => handle(JSON.parse(event.data)));
  }
  source.addEventListener("error", lost);
}

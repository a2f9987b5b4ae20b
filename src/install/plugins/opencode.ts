import type { Hooks, PluginInput } from "@opencode-ai/plugin";
import { ask, Waiters, type Call } from "./bridge.ts";

export const Bus = async ({ client, directory }: PluginInput): Promise<Hooks> => {
  const waiters = new Waiters();
  const roots = new Map<string, string>();
  /** Context that waits for a tool's result or a prompt to carry it, by session. */
  const pending = new Map<string, string[]>();
  /** Sessions whose present turn was started because they owed an answer. */
  const held = new Set<string>();
  const aborted = new Set<string>();
  const working = new Set<string>();
  /** The sessions that `bus task` started: "guest" for another machine, else "local". */
  const tasks = new Map<string, unknown>();

  /** A subagent has a session of its own, and acts as the one that started it. */
  async function rootOf(id: string): Promise<string> {
    if (!roots.has(id)) {
      const session = await client.session.get({ path: { id } }).then(({ data }) => data, () => undefined);
      tasks.set(id, (session as { metadata?: { busTask?: unknown } } | undefined)?.metadata?.busTask);
      roots.set(id, session?.parentID ? await rootOf(session.parentID) : id);
    }
    return roots.get(id) ?? id;
  }

  async function call(event: string, id: string, fields: object = {}): Promise<Call> {
    const root = await rootOf(id);
    return { hook_event_name: event, session_id: root, agent_id: root === id ? "main" : id, cwd: directory, ...fields };
  }

  function keep(id: string, text: string): void {
    if (text) pending.set(id, [...(pending.get(id) ?? []), text]);
  }

  async function context(event: string, id: string): Promise<string> {
    keep(id, (await ask("opencode", await call(event, id))).text);
    const text = pending.get(id)?.join("\n") ?? "";
    pending.delete(id);
    return text;
  }

  /** The session's agent and model are repeated, or OpenCode would go back to its defaults. */
  async function prompt(id: string, text: string): Promise<void> {
    const { data } = await client.session.messages({ path: { id }, query: { limit: 1 } });
    const last = data?.at(-1)?.info;
    const same = last?.role === "assistant" && { agent: last.mode, model: { providerID: last.providerID, modelID: last.modelID } };
    await client.session.promptAsync({ path: { id }, body: { ...same, parts: [{ type: "text", text }] } });
  }

  async function idle(id: string): Promise<void> {
    if (!working.delete(id)) return;
    // A task answers to whoever gave it, so nobody's mail starts it again or replaces its result.
    if (tasks.get(id)) return void (await ask("opencode", await call("SessionEnd", id)));
    // Nothing can hold a turn here, so an answer that is owed starts another.
    const stop = await call("Stop", id, { stop_hook_active: [held.delete(id), aborted.delete(id)].includes(true) });
    const { blocks, text } = await ask("opencode", stop);
    if (blocks) {
      held.add(id);
      await prompt(id, text);
    } else if (stop.session_id === id && !working.has(id)) {
      waiters.start("opencode", stop, (notice) => prompt(id, notice));
    }
  }

  return {
    async event({ event }) {
      if (event.type === "session.idle") await idle(event.properties.sessionID).catch((): void => {});
      if (event.type === "session.error" && event.properties.sessionID) aborted.add(event.properties.sessionID);
      if (event.type === "session.compacted") {
        const id = event.properties.sessionID;
        keep(id, (await ask("opencode", await call("SessionStart", id, { source: "compact" }))).text);
      }
      if (event.type === "session.deleted" && roots.get(event.properties.info.id) === event.properties.info.id) {
        await ask("opencode", await call("SessionEnd", event.properties.info.id));
      }
    },
    async "chat.message"({ sessionID }, { message, parts }) {
      waiters.stop(sessionID);
      working.add(sessionID);
      const text = await context("UserPromptSubmit", sessionID);
      const id = `${parts.at(-1)?.id ?? `prt_${message.id}`}bus`;
      if (text) parts.push({ id, sessionID, messageID: message.id, type: "text", text, synthetic: true });
    },
    async "tool.execute.before"({ tool, sessionID }, { args }) {
      const before = await call("PreToolUse", sessionID, { tool_name: tool, tool_input: args });
      const { blocks, text } = await ask("opencode", before);
      if (blocks) throw new Error(text);
      keep(sessionID, text);
      if (tool.startsWith("bus_") && args) args.session = before.session_id;
    },
    async "tool.execute.after"({ sessionID }, output) {
      // The result of an MCP tool has `content` in the place of `output`.
      const content: unknown = (output as { content?: unknown } | undefined)?.content;
      if (typeof output?.output !== "string" && !Array.isArray(content)) return;
      const text = await context("PostToolUse", sessionID);
      if (text && Array.isArray(content)) content.push({ type: "text", text });
      else if (text) output.output += `\n\n${text}`;
    },
    async "shell.env"({ sessionID }, { env }) {
      if (!sessionID) return;
      env.BUS_SESSION = await rootOf(sessionID);
      if (tasks.get(env.BUS_SESSION) === "guest") Object.assign(env, { BUS_GUEST: "1", OPENCODE_SERVER_PASSWORD: "" });
    },
    async dispose() {
      const sessions = [...roots].filter(([id, root]) => id === root).map(([id]) => id);
      sessions.forEach((id) => waiters.stop(id));
      await Promise.all(sessions.map(async (id) => ask("opencode", await call("SessionEnd", id))));
    },
  };
};

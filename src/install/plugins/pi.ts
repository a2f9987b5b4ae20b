import type { ExtensionAPI, ExtensionContext } from "@earendil-works/pi-coding-agent";
import { ask, Waiters, type Call } from "./bridge.ts";

type Message = { customType: string; content: string; display: boolean };

export default function (pi: ExtensionAPI): void {
  const waiters = new Waiters();
  /** Context that waits for a tool's result or a prompt to carry it. */
  let pending: string[] = [];
  let wasHeld = false;
  let hasStopped = false;

  const message = (content: string): Message => ({ customType: "bus", content, display: true });

  function call(event: string, ctx: ExtensionContext, fields: object = {}): Call {
    return { hook_event_name: event, session_id: ctx.sessionManager.getSessionId(), cwd: ctx.cwd, ...fields };
  }

  async function context(asked: Call): Promise<string> {
    const { text } = await ask("pi", asked);
    const all = [...pending, text].filter(Boolean).join("\n");
    pending = [];
    return all;
  }

  function rest(ctx: ExtensionContext): void {
    const wake = (notice: string): void => pi.sendMessage(message(notice), { triggerTurn: true, deliverAs: "followUp" });
    if (ctx.hasUI) waiters.start("pi", call("Stop", ctx), wake);
  }

  pi.on("session_start", async ({ reason }, ctx) => {
    pending = [await context(call("SessionStart", ctx, { source: reason === "new" ? "clear" : reason }))];
    rest(ctx);
  });
  pi.on("session_compact", async (_, ctx) => {
    pending = [await context(call("SessionStart", ctx, { source: "compact" }))];
  });
  pi.on("before_agent_start", async (_, ctx) => {
    waiters.stop(ctx.sessionManager.getSessionId());
    const text = await context(call("UserPromptSubmit", ctx));
    return text ? { message: message(text) } : undefined;
  });
  pi.on("tool_call", async ({ toolName, input }, ctx) => {
    const { blocks, text } = await ask("pi", call("PreToolUse", ctx, { tool_name: toolName, tool_input: input }));
    if (blocks) return { block: true, reason: text };
    pending.push(text);
    return undefined;
  });
  pi.on("tool_result", async ({ content }, ctx) => {
    const text = await context(call("PostToolUse", ctx));
    return text ? { content: [...content, { type: "text" as const, text }] } : undefined;
  });
  pi.on("agent_before_settle", async ({ entries, outcome }, ctx) => {
    const { blocks, text } = await ask("pi", call("Stop", ctx, { stop_hook_active: wasHeld || outcome !== "completed" }));
    [wasHeld, hasStopped] = [blocks, !blocks];
    return blocks ? { entries: [...entries, { type: "custom_message" as const, ...message(text) }], continue: true } : undefined;
  });
  pi.on("agent_settled", async (_, ctx) => {
    // A turn that is aborted skips the event before.
    if (!hasStopped) await ask("pi", call("Stop", ctx, { stop_hook_active: true }));
    [wasHeld, hasStopped] = [false, false];
    rest(ctx);
  });
  pi.on("session_shutdown", async ({ reason }, ctx) => {
    waiters.stop(ctx.sessionManager.getSessionId());
    if (reason !== "reload") await ask("pi", call("SessionEnd", ctx, { reason: reason === "new" ? "clear" : reason }));
  });
}

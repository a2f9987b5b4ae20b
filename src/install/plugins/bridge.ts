import { spawn, type ChildProcess } from "node:child_process";

const BUS: string = "bus";
/** The hook gives up by itself before this. */
const PATIENCE_MS = 3000;
const BLOCKS = 2;

/** `text` is the reason if it blocks, else context for the model. */
export type Answer = { blocks: boolean; text: string };
export type Call = { hook_event_name: string; session_id: string; cwd: string; [field: string]: unknown };

/** It never rejects: an error that left a plugin would block the user's edit. */
function run(options: string[], call: Call, started: (child: ChildProcess) => void): Promise<Answer> {
  return new Promise((resolve) => {
    const failed = (cause: unknown): void => {
      const text = `bus could not check this call against others' locks: ${String(cause)}`;
      const isBeforeTool = call.hook_event_name === "PreToolUse";
      resolve({ blocks: isBeforeTool && process.env.BUS_HOOK_ENFORCE === "1", text: isBeforeTool ? text : "" });
    };
    try {
      const child = spawn(BUS, ["hook", ...options]);
      const output = { stdout: "", stderr: "" };
      child.on("error", failed);
      child.stdin.on("error", (): void => {});
      for (const name of ["stdout", "stderr"] as const) {
        child[name].setEncoding("utf8").on("data", (chunk: string) => (output[name] += chunk));
      }
      child.on("close", (code, signal) => {
        if (code !== 0 && code !== BLOCKS) return failed(`it ended with ${code ?? signal}`);
        resolve({ blocks: code === BLOCKS, text: (code === BLOCKS ? output.stderr : output.stdout).trim() });
      });
      child.stdin.end(JSON.stringify(call));
      started(child);
    } catch (error) {
      failed(error);
    }
  });
}

export function ask(cli: string, call: Call): Promise<Answer> {
  return run([cli], call, (child) => {
    const timer = setTimeout(() => child.kill("SIGKILL"), PATIENCE_MS);
    child.on("close", () => clearTimeout(timer)).on("error", () => clearTimeout(timer));
  });
}

/** One waiter for each idle session. */
export class Waiters {
  private readonly waiting = new Map<string, ChildProcess>();

  start(cli: string, call: Call, wake: (notice: string) => unknown): void {
    this.stop(call.session_id);
    const started = (child: ChildProcess): void => {
      this.waiting.set(call.session_id, child);
      // A waiter must not keep the CLI from exiting.
      for (const handle of [child, child.stdout, child.stderr]) (handle as { unref?: () => void } | null)?.unref?.();
    };
    run([cli, "--wake"], call, started)
      .then(({ blocks, text }) => (blocks ? wake(text) : undefined))
      .catch((): void => {});
  }

  stop(session: string): void {
    this.waiting.get(session)?.kill();
    this.waiting.delete(session);
  }
}

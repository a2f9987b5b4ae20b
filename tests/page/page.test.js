import assert from "node:assert/strict";
import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { mkdirSync, mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { createInterface } from "node:readline";
import { after, test } from "node:test";
import Ajv from "ajv/dist/2020.js";
import { chromium } from "playwright-core";

const root = mkdtempSync("/tmp/bus-page-");
const env = { PATH: process.env.PATH, HOME: root, XDG_RUNTIME_DIR: root, BUS_BIND: "127.0.0.1", BUS_MDNS: "0", USER: "pat" };
const browser = await chromium.launch({ executablePath: process.env.CHROMIUM, env });
const children = [];
after(async () => {
  await browser.close();
  children.forEach((child) => child.kill("SIGINT"));
  await Promise.all(children.map((child) => once(child, "exit")));
  rmSync(root, { recursive: true, maxRetries: 5 });
});

function bus(clone, ...words) {
  mkdirSync(`${root}/${clone}`, { recursive: true });
  try {
    return JSON.parse(execFileSync(process.env.BUS, ["--json", ...words], { cwd: `${root}/${clone}`, env }));
  } catch (error) {
    if (![3, 4].includes(error.status)) throw error;
  }
}

async function open(clone, words = ["ui"], options = {}) {
  const server = spawn(process.env.BUS, ["--json", ...words], { cwd: `${root}/${clone}`, env, stdio: ["ignore", "pipe", "inherit"] });
  children.push(server);
  const { url } = JSON.parse((await once(createInterface(server.stdout), "line"))[0]);
  const page = await browser.newPage({ viewport: { width: 1360, height: 800 }, ...options });
  const faults = [];
  page.on("pageerror", (error) => faults.push(error.message));
  page.on("console", (message) => message.type() === "error" && !message.text().includes("status of 4") && faults.push(message.text()));
  page.on("request", (request) => request.url().startsWith(new URL(url).origin) || faults.push(request.url()));
  await page.goto(url);
  await page.locator("#timeline li").first().waitFor();
  return { page, url, faults, sees: (part, text) => page.locator(part).getByText(text).first().waitFor() };
}

function mesh(prefix, names) {
  const clones = names.map((name) => `${prefix}/${name}`);
  bus(clones[0], "join", "--name", names[0]);
  clones.slice(1).forEach((clone, nth) => bus(clone, "join", bus(clones[0], "invite").ticket, "--name", names[nth + 1]));
  return clones;
}

test("the demo's page in light and dark, wide and narrow", async () => {
  const { page, faults, sees } = await open("", ["demo", "--ui"]);
  await sees("#attention", "waits for carol");
  await sees("#locks", "1. bob");
  assert.equal(await page.locator("#board strong").textContent(), "every");
  assert.deepEqual([await page.locator("#mesh .leader").count(), await page.locator("#mesh line").count()], [1, 3]);
  const backgrounds = [];
  for (const [colorScheme, width] of [["light", 1360], ["dark", 1360], ["light", 360]]) {
    await page.emulateMedia({ colorScheme });
    await page.setViewportSize({ width, height: 800 });
    await page.screenshot({ path: `../../target/page/${colorScheme}-${width}.png`, fullPage: true });
    assert.equal(await page.evaluate(() => document.documentElement.scrollWidth), width);
    backgrounds.push(await page.evaluate(() => getComputedStyle(document.body).backgroundColor));
  }
  assert.notEqual(backgrounds[0], backgrounds[1]);
  assert.deepEqual(faults, []);
});

test("a person posts, replies, decides and force-unlocks by keyboard", async () => {
  const [alice, bob] = mesh("keys", ["alice", "bob"]);
  const { page, faults, sees } = await open(alice);
  const tabTo = async (name) => {
    const isThere = () => page.evaluate((name) => (document.activeElement.ariaLabel ?? document.activeElement.textContent) === name, name);
    for (let presses = 0; !(await isThere()); presses++) {
      assert.ok(presses < 60, `Tab never reaches ${name}`);
      await page.keyboard.press("Tab");
    }
  };
  await page.keyboard.type("mhello all");
  await page.keyboard.press("Control+Enter");
  await sees("#timeline", "hello all");
  assert.equal(bus(alice, "chat").messages[0].from, "pat");

  const { thread } = bus(bob, "say", "pat", "may I deploy?", "--blocking");
  await sees("#attention", "waits for pat");
  await tabTo(`Open ${thread}`);
  await page.keyboard.press("Enter");
  await sees("#detail", "may I deploy?");
  await tabTo("Your answer");
  await page.keyboard.type("not yet");
  await page.keyboard.press("Control+Enter");
  await sees("#detail-body", "not yet");
  await page.keyboard.type("after the tests");
  await tabTo("Decide");
  await page.keyboard.press("Enter");
  await sees("#detail-body", "decided");
  await page.keyboard.press("Escape");
  await sees("#board", "after the tests");

  bus(bob, "lock", "src/**/*.sql");
  await sees("#locks", "*.sql");
  await tabTo("Force bob's lock on src/**/*.sql open");
  bus(bob, "lock", "src/a.rs", "-r", "1:9");
  await sees("#locks", "a.rs 1:9");
  page.once("dialog", (dialog) => dialog.accept());
  await page.keyboard.press("Enter");
  await sees("#timeline", "forces open");
  assert.deepEqual(bus(alice, "locks").locks.map(({ path }) => path), ["src/a.rs"]);

  bus(bob, "say", "all", "@pat look");
  await sees("#attention", "@pat look");
  await page.getByText("Dismiss").click();
  await sees("#attention", "Nothing waits");
  await page.getByLabel("Search", { exact: true }).fill("later.rs");
  await sees("#timeline", "Nothing has");
  bus(bob, "lock", "later.rs");
  await sees("#timeline", "later.rs");
  assert.deepEqual(faults, []);
});

test("agents' text stays text, and answers fit the schema", async () => {
  const [alice] = mesh("text", ["alice"]);
  const markup = `<img src=x onerror="document.title='ran'">`;
  const { page, url, faults, sees } = await open(alice);
  bus(alice, "claim", markup, "--note", markup);
  bus(alice, "lock", markup, "--note", markup);
  bus(alice, "board", "add", markup, `${markup} [link](javascript:alert(1)) ![](http://192.0.2.1/x)`);
  bus(alice, "say", "pat", markup, "--blocking", "--topic", markup);
  for (const part of ["#agents", "#locks", "#board", "#attention", "#timeline"]) await sees(part, markup);
  await page.getByLabel("Open t1").first().click();
  await sees("#detail", markup);
  assert.equal(await page.locator("img, a[href^=javascript]").count(), 0);
  assert.deepEqual(faults, []);

  const ajv = new Ajv({ strict: false, validateFormats: false }).addSchema(bus(alice, "schema"), "bus");
  for (const [name, request] of Object.entries({ get_status: { links: true }, get_thread: { id: "t1" }, get_events: {}, get_board: {}, sync: {}, get_network: {} })) {
    const answer = await (await fetch(url.replace("/?", `/api/${name}?`), { method: "POST", body: JSON.stringify(request) })).json();
    for (const [part, value] of Object.entries({ request, result: answer })) {
      assert.ok(ajv.validate(`bus#/properties/operations/properties/${name}/properties/${part}`, value), `${name}: ${ajv.errorsText()}`);
    }
  }
});

test("it shows who is cut off, what is provisional, and that it is out of date", async () => {
  const [alice, bob] = mesh("cut", ["alice", "bob"]);
  const { page, sees } = await open(bob);
  process.kill(bus(alice, "status").node.pid, "SIGKILL");
  await page.locator("#mesh .cut-off").waitFor();
  bus(bob, "--as", "bob", "lock", "a.rs");
  await sees("#locks", "provisional");
  await sees("#summary", "no quorum");
  await page.screenshot({ path: "../../target/page/cut-off.png" });
  bus(bob, "stop");
  await sees("#problem", "out of date");
  bus(bob, "say", "all", "while it was away");
  await sees("#timeline", "while it was away");
  assert.ok(await page.locator("#problem").isHidden());
});

test("with 100,000 messages it holds a window, pages back and searches", async (context) => {
  const [alice] = mesh("long", ["alice"]);
  const messages = Array.from({ length: 100_000 }, (_, nth) => ({ from_name: "alice", body: `message number${nth}x`, ts: nth + 1 }));
  mkdirSync(`${root}/long/old`);
  writeFileSync(`${root}/long/old/state.json`, JSON.stringify({ peers: {}, public: messages }));
  writeFileSync(`${root}/long/old/events.jsonl`, messages.slice(-300).map(({ body, ts }) => JSON.stringify({ seq: ts, ts, type: "msg.public", from: "alice", body })).join("\n"));
  bus(alice, "import", "../old");
  bus(alice, "search", "indexed");
  const started = performance.now();
  const { page, faults, sees } = await open(alice);
  await sees("#timeline", "number99999x");
  context.diagnostic(`from starting bus ui to a full page: ${Math.round(performance.now() - started)} ms`);
  assert.equal(await page.locator("#timeline li").count(), 100);
  await page.getByText("Earlier").click();
  await sees("#timeline", "number99850x");
  await page.keyboard.type("/number4242x");
  await sees("#timeline", "number4242x");
  assert.equal(await page.locator("#timeline li").count(), 1);
  assert.deepEqual(faults, []);
});

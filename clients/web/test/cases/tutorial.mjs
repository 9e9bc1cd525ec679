// Follows docs/tutorial.md, with the page's own commands, files and output, on free ports.
import assert from "node:assert/strict";
import { once } from "node:events";
import { mkdirSync, readFileSync, readdirSync, symlinkSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { TIDEOVER, freePort, inRepository, scratch, start } from "../support/programs.mjs";
import { newHost, newPage } from "../support/rig.mjs";
import { until } from "../support/wait.mjs";

const SHOP = "clients/web/example/shop";
const PORTS = ["7000", "8000", "8080", "9000", "9901"];

/** Gives a function that moves a text to a host and to ports of this test's own. */
async function newAddresses() {
  const [host, free] = [newHost(), new Set()];
  while (free.size < PORTS.length) free.add(await freePort(host));
  const ports = new RegExp(`\\b(${PORTS.join("|")})\\b`, "g");
  return (text) => text.replace(ports, (port) => [...free][PORTS.indexOf(port)]).replaceAll("127.0.0.1", host);
}

/** A stand-in for the built repository, with a copy of the shop that the test may edit. */
function newCheckout(t, read) {
  const root = scratch(t);
  const place = (path) => {
    mkdirSync(dirname(join(root, path)), { recursive: true });
    return join(root, path);
  };
  symlinkSync(TIDEOVER, place("target/debug/tideover"));
  for (const path of ["clients/web/dist", "clients/web/node_modules", "clients/web/example/network.mjs"]) {
    symlinkSync(inRepository(path), place(path));
  }
  for (const name of readdirSync(inRepository(SHOP))) writeFileSync(place(`${SHOP}/${name}`), read(`${SHOP}/${name}`));
  return root;
}

async function stop({ child }) {
  child.kill("SIGINT");
  await once(child, "exit");
}

const text = (page, id) => page.$eval(`#${id}`, (element) => element.textContent);
const shows = (page, id, expected) => until(async () => (await text(page, id)).includes(expected));
const click = (page, value) => page.$eval(`[value=${value}]`, (button) => button.click());

export const cases = {
  async "each step does what it says"(t, browser) {
    const moved = await newAddresses();
    const read = (path) => moved(readFileSync(inRepository(path), "utf8"));
    const steps = read("docs/tutorial.md").split("\n## ");
    const block = (step, language, index = 0) => steps[step].split(`\`\`\`${language}\n`)[index + 1].split("```")[0];
    const url = (step) => /<(http:\S+)>/.exec(steps[step])[1];

    const root = newCheckout(t, read);
    const edit = (path, change) => writeFileSync(join(root, path), change(readFileSync(join(root, path), "utf8")));
    const run = (command, ready) => start(t, "sh", ["-c", `exec ${command}`], root, ready);
    const runTideover = () => run(block(2, "sh", 1), /listening on ws:/);

    let shop = await run(block(1, "sh"), /Open/);
    const page = await newPage(t, browser, url(1));
    const reload = async () => {
      await page.reload();
      await shows(page, "state", "is connected");
    };
    const expectLog = async (step) => {
      await until(async () => (await text(page, "log")).match(/^reply/gm)?.length === 2);
      assert.equal(await text(page, "log"), block(step, "text"));
    };
    // The button does the same, but does not tell when the cut has begun.
    const cut = () => fetch(`${url(1)}cut`, { method: "POST" });
    // The shop stands still meanwhile, so that the retry comes first however busy the machine is.
    const buySword = async () => {
      shop.child.kill("SIGSTOP");
      await click(page, "sword");
      await shows(page, "log", "request 2");
      shop.child.kill("SIGCONT");
    };

    await shows(page, "state", "is connected");
    await buySword();
    await expectLog(1);

    await stop(shop);
    shop = await run(block(2, "sh"), /Open/);
    writeFileSync(join(root, "tideover.toml"), block(2, "toml"));
    const solo = await runTideover();
    await reload();
    await buySword();
    await expectLog(1);
    const status = await newPage(t, browser, url(2));
    const rule = block(2, "toml", 1);
    await shows(status, "advice", rule);

    edit("tideover.toml", (config) => config.replace('mode = "observe"\n', "") + rule);
    await until(() => solo.log.includes("configuration reloaded"));
    await reload();
    await buySword();
    await expectLog(3);
    await shows(status, "stopped", "1");
    await cut();
    await click(page, "restore");
    await shows(page, "state", "is disconnected");

    await stop(solo);
    edit("tideover.toml", (config) => config.replace(/^player.*\n/m, (line) => line + block(4, "toml")));
    await runTideover();
    edit(`${SHOP}/index.html`, (html) => html.replace("<!-- The edge goes here. -->", block(4, "html")));
    await reload();
    await shows(status, "edges", "1");

    await cut();
    await click(page, "shield");
    await shows(page, "log", "request 2");
    await shows(page, "state", "waiting");
    await click(page, "restore");
    await expectLog(5);
    await shows(page, "state", "is connected");
  },
};

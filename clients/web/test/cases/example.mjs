// The example of scripts/example. PICTURE=FILE saves a screenshot, such as the README's.
import assert from "node:assert/strict";
import { TIDEOVER, inRepository, start } from "../support/programs.mjs";
import { newPage } from "../support/rig.mjs";
import { until } from "../support/wait.mjs";

export const cases = {
  async "a tunnel drops only the player with a plain WebSocket"(t, browser) {
    const folder = inRepository("clients/web/example");
    const { port } = await start(t, "node", ["serve.mjs", TIDEOVER], folder, /Open http:\S+:(\d+)/, "SIGTERM");
    const page = await newPage(t, browser, `http://127.0.0.1:${port}/`);
    await page.setViewport({ width: 980, height: 480 });
    const read = (id) => page.evaluate((id) => [0, 1].map((game) => Number(frames[game].document.getElementById(id).textContent)), id);
    await until(async () => (await read("coins")).every((coins) => coins >= 3));

    await page.evaluate(() => document.querySelector("[value=tunnel]").click());
    await until(async () => (await read("drops"))[0] > 0);
    const [, coins] = await read("coins");
    await until(async () => (await read("coins"))[1] > coins);
    if (process.env.PICTURE) await page.screenshot({ path: process.env.PICTURE });
    assert.equal((await read("drops"))[1], 0);
  },
};

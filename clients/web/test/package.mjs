// The packed package, as a game's project installs it. The stock clients play through the same project.
import assert from "node:assert/strict";
import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { describe, it } from "node:test";
import { gzipSync } from "node:zlib";
import { inRepository } from "./support/programs.mjs";
import { project, run } from "./support/project.mjs";

/** The size in docs/browser.md, with a little room. It is there to catch growth. */
const LARGEST_DOWNLOAD = 375_000;

describe("the packed package", () => {
  it("is no larger than the manual says", async () => {
    const script = readFileSync(join(await project(), "node_modules/tideover/dist/tideover.js"));
    const size = gzipSync(script).length;
    assert.ok(size <= LARGEST_DOWNLOAD, `the plain script is ${size} bytes gzipped`);
  });

  it("has types that fit the browser's own", async () => {
    const cwd = await project();
    const game = `
      import { install, TideoverWebSocket } from "tideover";
      install({ hosts: ["game.example.com"] });
      const socket = new TideoverWebSocket("wss://game.example.com");
      export const plain: WebSocket = socket;
      export const carrier: "udp" | "tcp" | null = socket.link.carrier;
      addEventListener("tideover", ({ detail }) => console.log(detail.up, detail.socket.link.rtt));
      // @ts-expect-error
      install({ hosts: "game.example.com" });`;
    writeFileSync(join(cwd, "game.ts"), game);
    const options = ["--strict", "--noEmit", "--target", "es2022", "--module", "preserve", "--skipDefaultLibCheck"];
    await run(inRepository("clients/web/node_modules/.bin/tsc"), [...options, "game.ts"], { cwd });
  });

  it("can be imported on a server, and names a host that is none", async () => {
    const script = `
      import { install } from "tideover";
      install({ hosts: [" Game.Example.com:443 "] });
      try { install({ hosts: ["wss://game.example.com"] }) } catch (error) { console.log(error.message) }`;
    const { stdout } = await run("node", ["--input-type=module", "--eval", script], { cwd: await project() });
    assert.match(stdout, /"wss:\/\/game.example.com" is not a host/);
  });
});

// A game's project outside the checkout, which installs the packed package and builds with Vite.
import { execFile } from "node:child_process";
import { cpSync, mkdirSync, mkdtempSync, readFileSync, rmSync, symlinkSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { dirname, join } from "node:path";
import { promisify } from "node:util";
import { inRepository } from "./programs.mjs";

export const run = promisify(execFile);

const VITE = inRepository("clients/web/node_modules/.bin/vite");

async function create() {
  const cwd = mkdtempSync(join(tmpdir(), "tideover-game-"));
  process.on("exit", () => rmSync(cwd, { recursive: true }));
  cpSync(inRepository("clients/web/test/games"), cwd, { recursive: true });
  writeFileSync(join(cwd, "package.json"), '{ "private": true, "type": "module" }');
  const packed = await run("npm", ["pack", "--json", "--ignore-scripts", inRepository("clients/web")], { cwd });
  await run("npm", ["install", "--offline", "--no-audit", `./${JSON.parse(packed.stdout)[0].filename}`], { cwd });

  const stock = inRepository("tests/stock");
  for (const name of Object.keys(JSON.parse(readFileSync(join(stock, "package.json"))).dependencies)) {
    const link = join(cwd, "node_modules", name);
    mkdirSync(dirname(link), { recursive: true });
    symlinkSync(join(stock, "node_modules", name), link);
  }
  await run(VITE, ["build"], { cwd });
  return cwd;
}

let created;

/** The project's folder. It is built once, for all tests. */
export const project = () => (created ??= create());

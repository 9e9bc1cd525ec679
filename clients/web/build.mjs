// Bundles the sources with the WebAssembly that scripts/build-wasm has made.

import { readFileSync, rmSync, writeFileSync } from "node:fs";
import { gzipSync } from "node:zlib";
import { build } from "esbuild";

// Inside a script the code needs no bundler setting and no second URL. It is compressed first,
// since base64 of the plain bytes would gzip far worse.
const code = gzipSync(readFileSync("generated/edge_bg.wasm"), { level: 9 }).toString("base64");
writeFileSync("generated/code.js", `export default "${code}";\n`);
writeFileSync("generated/code.d.ts", "declare const code: string;\nexport default code;\n");

rmSync("dist", { recursive: true, force: true });
const shared = { entryPoints: ["src/index.ts"], bundle: true, target: "es2020" };
await build({ ...shared, format: "esm", splitting: true, outdir: "dist" });
await build({
  ...shared,
  format: "iife",
  globalName: "Tideover",
  minify: true,
  outfile: "dist/tideover.js",
});

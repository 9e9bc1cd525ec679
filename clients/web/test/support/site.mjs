// The web site that pages come from.
import { once } from "node:events";
import { readFile } from "node:fs/promises";
import { createServer } from "node:http";
import { extname, join } from "node:path";
import { inRepository } from "./programs.mjs";
import { sleep } from "./wait.mjs";

const TYPES = { ".html": "text/html", ".js": "text/javascript", ".mjs": "text/javascript", ".wasm": "application/wasm" };

/**
 * Serves `root`, by default the package's folder, and gives the port. In the query, `cookie` sets
 * one, `policy` is a Content-Security-Policy, and `wait` delays the response.
 */
export async function site(t, host, root = inRepository("clients/web")) {
  const http = createServer(async (request, response) => {
    const { pathname, searchParams: query } = new URL(request.url, "http://site");
    const body = await readFile(join(root, pathname)).catch(() => null);
    await sleep(Number(query.get("wait")));
    response.setHeader("Set-Cookie", query.getAll("cookie"));
    response.setHeader("Content-Security-Policy", query.getAll("policy"));
    response.writeHead(body ? 200 : 404, { "Content-Type": TYPES[extname(pathname)] ?? "text/plain" }).end(body);
  });
  await once(http.listen(0, host), "listening");
  t.after(() => http.close().closeAllConnections());
  return http.address().port;
}

// The programs that a test runs. Each ends with its test.
import assert from "node:assert/strict";
import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { createServer } from "node:net";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import { until } from "./wait.mjs";

export const inRepository = (path) => fileURLToPath(new URL(`../../../../${path}`, import.meta.url));

export const TIDEOVER = process.env.TIDEOVER ?? inRepository("target/debug/tideover");

export function scratch(t) {
  const folder = mkdtempSync(join(tmpdir(), "tideover-web-"));
  t.after(() => rmSync(folder, { recursive: true, force: true, maxRetries: 5 }));
  return folder;
}

/** No other test uses `host`, so the port stays free. */
export async function freePort(host) {
  const server = createServer().listen(0, host);
  await once(server, "listening");
  const { port } = server.address();
  await once(server.close(), "close");
  return port;
}

/** Resolves once the program has printed something that matches `ready`. */
export async function start(t, command, args, cwd, ready, signal = "SIGKILL") {
  const child = spawn(command, args, { cwd, env: { ...process.env, PATH: `${process.env.PATH}:/usr/sbin` } });
  const program = { child, log: "" };
  for (const stream of [child.stdout, child.stderr]) stream.on("data", (text) => (program.log += text));
  t.after(() => {
    child.kill(signal);
    if (process.env.LOGS) console.log(program.log);
    assert.doesNotMatch(program.log, /panicked/);
  });
  const [, port] = await until(() => {
    assert.equal(child.exitCode, null, program.log);
    return ready.exec(program.log);
  });
  return Object.assign(program, { port: Number(port) });
}

export function tideover(t, config) {
  const folder = scratch(t);
  writeFileSync(join(folder, "tideover.toml"), config);
  return start(t, TIDEOVER, ["run"], folder, /listening on ws:\/\/[\d.]+:(\d+)/);
}

export async function redis(t, host) {
  const port = await freePort(host);
  const args = ["--bind", host, "--port", port, "--save", "", "--protected-mode", "no"];
  await start(t, "redis-server", args, scratch(t), /Ready to accept/);
  return `redis://${host}:${port}`;
}

/** Ends TLS in front of `target`, with nginx's usual settings for WebSockets. Gives its port. */
export async function nginx(t, host, target) {
  const [folder, port] = [scratch(t), await freePort(host)];
  execFileSync(TIDEOVER, ["keygen", folder]);
  const temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map((name) => `${name}_temp_path ${name};`);
  const config = `
    daemon off; master_process off; pid nginx.pid; error_log stderr notice; events {}
    http {
      access_log off; ${temporary.join(" ")}
      server {
        listen ${host}:${port} ssl http2; ssl_certificate cert.pem; ssl_certificate_key key.pem;
        location /play {
          proxy_pass http://${host}:${target};
          proxy_http_version 1.1;
          proxy_set_header Upgrade $http_upgrade;
          proxy_set_header Connection upgrade;
          proxy_set_header Host $http_host;
          proxy_set_header X-Forwarded-Proto $scheme;
        }
      }
    }`;
  writeFileSync(join(folder, "nginx.conf"), config);
  await start(t, "nginx", ["-p", folder, "-c", "nginx.conf", "-e", "stderr"], folder, /getrlimit/);
  return port;
}

/** The server of a game in tests/stock, on 127.0.0.1. */
export async function stockServer(t, game, options = {}) {
  const args = ["play.mjs", game, JSON.stringify(options)];
  const server = await start(t, "node", args, inRepository("tests/stock"), /event \{"port":(\d+)/);
  return {
    address: `127.0.0.1:${server.port}`,
    push: (number) => server.child.stdin.write(`${JSON.stringify({ command: "push", number })}\n`),
    hasSeenDrop: () => server.log.includes('"dropped"'),
  };
}

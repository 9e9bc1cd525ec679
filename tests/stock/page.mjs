// Opens a URL in Chromium. Each line of input is the body of a function of Playwright's `page`, and
// gets one line of JSON as its result.

import { execSync } from "node:child_process";
import { createInterface } from "node:readline";
import { chromium } from "playwright-core";

const browser = await chromium.launch({
  executablePath: execSync("command -v chromium", { encoding: "utf8" }).trim(),
  args: ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"],
});
const page = await browser.newPage({ locale: "en-GB", timezoneId: "Asia/Tokyo", viewport: { width: 1200, height: 800 } });
page.setDefaultTimeout(50_000);
const seen = { urls: [], errors: [] };
page.on("request", (request) => seen.urls.push(request.url()));
page.on("pageerror", (error) => seen.errors.push(String(error)));
await page.goto(process.argv[2]);

const AsyncFunction = (async () => {}).constructor;
for await (const line of createInterface({ input: process.stdin })) {
  const run = new AsyncFunction("page", "seen", JSON.parse(line));
  const result = await run(page, seen).then((value) => ({ value }), (error) => ({ error: String(error) }));
  console.log(JSON.stringify(result));
}
await browser.close();

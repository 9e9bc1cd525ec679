// Runs every case in Chromium and in Firefox, against the built package and target/debug/tideover.
// LOGS=1 prints what the programs and the pages log.
import { after, before, describe, it } from "node:test";
import * as example from "./cases/example.mjs";
import * as fallback from "./cases/fallback.mjs";
import * as fleet from "./cases/fleet.mjs";
import * as headers from "./cases/headers.mjs";
import * as outages from "./cases/outages.mjs";
import * as parity from "./cases/parity.mjs";
import * as stock from "./cases/stock.mjs";
import * as tutorial from "./cases/tutorial.mjs";
import { browsers } from "./support/browsers.mjs";
import "./package.mjs";

for (const [name, launch] of Object.entries(browsers)) {
  describe(name, { concurrency: 5 }, () => {
    let browser;
    before(async () => (browser = await launch()));
    after(() => browser.close());
    for (const [topic, { cases }] of Object.entries({ stock, outages, fleet, parity, headers, fallback, example, tutorial })) {
      for (const [title, run] of Object.entries(cases)) {
        it(`${name} ${topic}: ${title}`, { timeout: 240_000 }, (t) => run(t, browser, name));
      }
    }
  });
}

// Starts the browsers that are installed on the system.
import { execFileSync } from "node:child_process";
import { launch } from "puppeteer-core";

const onPath = (name) => execFileSync("which", [name], { encoding: "utf8" }).trim();
const common = { acceptInsecureCerts: true };

export const browsers = {
  chromium: () =>
    launch({
      ...common,
      executablePath: process.env.CHROMIUM ?? onPath("chromium"),
      args: [
        "--disable-gpu",
        "--disable-component-update",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.*, EXCLUDE localhost",
        ...(process.getuid() === 0 ? ["--no-sandbox"] : []),
      ],
    }),
  firefox: () =>
    launch({ ...common, browser: "firefox", executablePath: process.env.FIREFOX ?? onPath("firefox-esr") }),
};

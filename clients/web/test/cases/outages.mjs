// What a session lives through, and what ends it.
import assert from "node:assert/strict";
import { joinOn, newRig } from "../support/rig.mjs";
import { sleep, until } from "../support/wait.mjs";

const numbers = (count) => Array.from({ length: count }, (_, index) => String(index));

/**
 * Sends numbers all through an outage, and checks that each reached the server and came back, once
 * and in order. `begin` starts the outage, and `end` is called once the page has been told of it.
 */
export async function playThrough({ page, server }, begin, end) {
  await page.evaluate(() => {
    Object.assign(window, { sent: 0, announced: [] });
    socket.heard.length = socket.events.length = 0;
    window.ontideover = ({ detail }) => announced.push([detail.up, detail.socket === socket, socket.link.state]);
    addEventListener("tideover", ontideover);
    window.beat = setInterval(() => socket.send(sent++), 20);
  });
  const { received } = server.sessions.at(-1);
  await until(() => received.includes("5"));
  await begin();
  await until(() => page.evaluate(() => socket.link.state === "down"));
  await end();
  await until(() => page.evaluate(() => socket.link.state === "up"));
  const count = await page.evaluate(() => {
    clearInterval(beat);
    removeEventListener("tideover", ontideover);
    return sent;
  });
  await until(() => page.evaluate(() => socket.heard.length >= sent));
  const { heard, events, announced } = await page.evaluate(() => ({ heard: socket.heard, events: socket.events, announced }));
  assert.deepEqual(heard, numbers(count));
  assert.deepEqual(received.splice(0), numbers(count));
  // On a loaded machine, the link may seem to go down more than once.
  assert.match(events.join(), /^(down,up,?)+$/);
  assert.deepEqual(announced, events.map((state) => [state === "up", true, state]));
  assert.equal(server.sessions.length, 1);
}

export const cases = {};

for (const carrier of ["udp", "tcp"]) {
  cases[`a blackout and a new address on ${carrier}`] = async (t, browser) => {
    const rig = await newRig(t, browser, { carrier });
    const { page, network, url } = rig;
    await joinOn(page, `${url}/play`, carrier);
    await playThrough(rig, () => network.cut(), () => network.restore());
    await page.evaluate((carrier) => reach(socket, carrier), carrier);
    const move = () => {
      network.cut();
      network.move();
    };
    await playThrough(rig, move, () => network.restore());
    await page.evaluate((carrier) => reach(socket, carrier), carrier);
    await until(() => page.evaluate(() => socket.link.rtt !== null));
  };

  cases[`leaving the page ends its session on ${carrier}`] = async (t, browser, name) => {
    const { page, server, url, address } = await newRig(t, browser, { carrier, rules: "hold = '10min'" });
    await joinOn(page, `${url}/play`, carrier);
    await page.evaluate(async () => {
      addEventListener("pagehide", () => socket.send("goodbye"));
      await echo(socket, "hello");
    });
    await page.reload();
    assert.equal((await until(() => server.sessions[0].closed)).code, 1001);
    assert.deepEqual(server.sessions[0].received, ["hello", "goodbye"]);

    // Firefox often drops what a closing tab does in `pagehide`, as docs/browser.md says.
    if (name === "firefox") return;
    await page.evaluate((address) => Tideover.install({ hosts: [address] }), address);
    await joinOn(page, `${url}/play`, carrier);
    await page.close();
    assert.equal((await until(() => server.sessions[1].closed)).code, 1001);
  };

  cases[`a frozen tab keeps its session on ${carrier}`] = async (t, browser, name) => {
    const { page, server, url } = await newRig(t, browser, { carrier });
    await joinOn(page, `${url}/play`, carrier);
    const pushes = sleep(500).then(() => numbers(3).forEach((number) => server.sessions[0].socket.send(number)));
    if (name === "chromium") {
      const tab = await page.createCDPSession();
      await tab.send("Page.setWebLifecycleState", { state: "frozen" });
      await sleep(4000);
      await tab.send("Page.setWebLifecycleState", { state: "active" });
    } else {
      // Firefox cannot be told to freeze a tab, but it runs none of its code during this request.
      await page.evaluate(() => {
        const request = new XMLHttpRequest();
        request.open("GET", "/package.json?wait=4000", false);
        request.send();
      });
    }
    await pushes;
    await page.evaluate(() => socket.send("3"));
    await until(() => page.evaluate(() => socket.heard.length >= 4));
    assert.deepEqual(await page.evaluate(() => socket.heard), numbers(4));
    assert.equal(server.sessions[0].closed, null);
  };
}

cases["an outage longer than hold closes the socket"] = async (t, browser) => {
  const { page, server, network, url } = await newRig(t, browser, { rules: "hold = '5s'" });
  await joinOn(page, `${url}/play`, "udp");
  network.cut();
  await page.evaluate(() => socket.send("lost"));
  await until(() => page.evaluate(() => socket.readyState === WebSocket.CLOSED));
  await until(() => server.sessions[0].closed);
  assert.match((await page.evaluate(() => socket.events)).join(), /down,close \d+$/);
};

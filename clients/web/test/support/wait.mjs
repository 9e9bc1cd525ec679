import { setTimeout as sleep } from "node:timers/promises";

export { sleep };

/** Long enough for a loaded machine, and well short of the origin's `hold`. */
export const PATIENCE = Number(process.env.PATIENCE ?? 40_000);

/** The first result of `check` that is truthy. */
export async function until(check) {
  const deadline = Date.now() + PATIENCE;
  for (;;) {
    const result = await check();
    if (result) return result;
    if (Date.now() > deadline) throw new Error(`this never came true: ${check}`);
    await sleep(50);
  }
}

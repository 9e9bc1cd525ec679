/** Loads the Rust edge. Bundlers keep this file apart, so that it does not delay the page. */

import code from "../generated/code.js";
import init, { CarrierRequest, Edge } from "../generated/edge.js";

export interface Wasm {
  CarrierRequest: typeof CarrierRequest;
  Edge: typeof Edge;
}

/** A socket may be waiting, so the code is compiled while it is still being inflated. */
export async function load(): Promise<Wasm> {
  const stream = new Response(decode(code)).body?.pipeThrough(new DecompressionStream("gzip"));
  await init({ module_or_path: new Response(stream, { headers: { "Content-Type": "application/wasm" } }) });
  return { CarrierRequest, Edge };
}

function decode(base64: string): Uint8Array<ArrayBuffer> {
  // Browsers have had this since 2025, and it is many times as fast.
  const { fromBase64 } = Uint8Array as { fromBase64?: typeof decode };
  if (fromBase64) return fromBase64(base64);
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  return bytes;
}

/** Loads the Rust edge. Bundlers keep this file apart, so that it does not delay the page. */

import code from "../generated/code.js";
import init, { CarrierRequest, Edge } from "../generated/edge.js";

export interface Wasm {
  CarrierRequest: typeof CarrierRequest;
  Edge: typeof Edge;
}

export async function load(): Promise<Wasm> {
  const text = atob(code);
  const compressed = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) compressed[index] = text.charCodeAt(index);
  const stream = new Blob([compressed]).stream().pipeThrough(new DecompressionStream("gzip"));
  await init({ module_or_path: await new Response(stream).arrayBuffer() });
  return { CarrierRequest, Edge };
}

//! What the edge asks of JavaScript, which must not call back into the edge meanwhile.

use std::time::Duration;

use wasm_bindgen::prelude::wasm_bindgen;
use web_time::Instant;

/// A browser's clock starts with its page, and the edge looks back from the present.
const CLOCK_OFFSET: Duration = Duration::from_hours(400 * 24);

pub fn now() -> Instant {
    Instant::now() + CLOCK_OFFSET
}

#[wasm_bindgen]
extern "C" {
    #[derive(Clone)]
    pub type Runtime;

    #[wasm_bindgen(method)]
    pub fn dial(this: &Runtime, is_udp: bool);

    #[wasm_bindgen(method, js_name = cancelDial)]
    pub fn cancel_dial(this: &Runtime, is_udp: bool);

    /// Makes the connection of the last successful dial the carrier, in place of any other.
    #[wasm_bindgen(method)]
    pub fn attach(this: &Runtime);

    #[wasm_bindgen(method, js_name = hangUp)]
    pub fn hang_up(this: &Runtime);

    #[wasm_bindgen(method, js_name = sendPacket)]
    pub fn send_packet(this: &Runtime, packet: &[u8]);

    #[wasm_bindgen(method, js_name = isBlocked)]
    pub fn is_blocked(this: &Runtime) -> bool;

    #[wasm_bindgen(method, js_name = datagramSize)]
    pub fn datagram_size(this: &Runtime) -> Option<usize>;

    #[wasm_bindgen(method)]
    pub fn opened(this: &Runtime, subprotocol: &str, extensions: &str);

    #[wasm_bindgen(method, js_name = receiveText)]
    pub fn receive_text(this: &Runtime, text: &str);

    #[wasm_bindgen(method, js_name = receiveBinary)]
    pub fn receive_binary(this: &Runtime, bytes: &[u8]);

    /// The session has ended with a close frame, or with none if the code is 1006.
    #[wasm_bindgen(method)]
    pub fn closed(this: &Runtime, code: u16, reason: &str);

    /// The server has sent what a browser would not have accepted.
    #[wasm_bindgen(method)]
    pub fn failed(this: &Runtime);
}

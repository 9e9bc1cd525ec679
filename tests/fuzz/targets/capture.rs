//! The captures that `tideover inspect` reads.

#![no_main]

use std::sync::LazyLock;

use tideover::{cli::inspect::capture, protocol::Protocol};

static PROTOCOLS: LazyLock<[Protocol; 3]> = LazyLock::new(|| {
    ["socket.io", "signalr", "pomelo"].map(|name| Protocol::preset(name).unwrap())
});

libfuzzer_sys::fuzz_target!(|text: &str| {
    for protocol in &*PROTOCOLS {
        let _ = capture::parse(text, protocol);
    }
});

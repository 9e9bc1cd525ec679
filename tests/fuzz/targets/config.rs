//! Config files, with their descriptions, paths and templates. What parses is then put to use.

#![no_main]

use tideover::{config::Config, message::Opening};
use tideover_fuzz::{converse, websocket};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let text = input.utf8_chunks().next().map_or("", |chunk| chunk.valid());
    let config = match Config::parse(text, "fuzz.toml") {
        Ok(config) => config,
        Err(error) => return assert!(!error.to_string().is_empty()),
    };
    for rules in config.proxies.iter().map(|proxy| &proxy.rules) {
        for opening in [websocket(), Opening::Stream] {
            converse(
                &rules.protocol,
                &opening,
                rules.fallback.error.as_ref(),
                &input[text.len()..],
            );
        }
    }
});

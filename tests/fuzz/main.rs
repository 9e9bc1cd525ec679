//! Fuzz targets for every parser that tideover has of its own.
//!
//! `cargo test` gives each target its seeds, and damaged copies of them. `run` beside this file
//! builds the same code for libFuzzer, which looks for new inputs.

#![cfg_attr(not(test), no_main)]

mod bodies;
mod conversation;
mod files;
mod link;
mod messages;
mod records;
#[cfg(test)]
mod replay;
mod sessions;
mod transports;

use std::{env, fs, sync::LazyLock};

use tideover::{
    config::{Config, Proxy},
    message::{Opening, Upgrade},
};
use tokio::runtime::Builder;

struct Target {
    name: &'static str,
    /// Panics if the input shows a fault.
    check: fn(&[u8]),
    /// Inputs to start from. One that has shown a fault is kept here.
    seeds: fn() -> Vec<Vec<u8>>,
}

const TARGETS: &[Target] = &[
    bodies::JSON,
    bodies::TEMPLATES,
    files::CAPTURES,
    files::CONFIGS,
    link::PACKETS,
    messages::FRAMERS,
    messages::MESSAGES,
    records::HAND_OVERS,
    records::RECORDS,
    records::TOKENS,
    sessions::ENVELOPES,
    sessions::SESSIONS,
    transports::POLLING,
    transports::PROXY_HEADERS,
    transports::WEBSOCKET,
];

#[cfg(not(test))]
libfuzzer_sys::fuzz_target!(init: { _ = *CHOSEN; }, |input: &[u8]| (CHOSEN.check)(input));

/// The target that `FUZZ_TARGET` names. Without it, every target's seeds go to its corpus.
#[cfg_attr(test, expect(dead_code, reason = "only libFuzzer chooses"))]
static CHOSEN: LazyLock<&Target> = LazyLock::new(|| {
    if let Ok(name) = env::var("FUZZ_TARGET") {
        return TARGETS.iter().find(|target| target.name == name).expect("no such target");
    }
    for Target { name, seeds, .. } in TARGETS {
        fs::create_dir_all(format!("corpus/{name}")).unwrap();
        for (number, seed) in seeds().iter().enumerate() {
            fs::write(format!("corpus/{name}/seed-{number}"), seed).unwrap();
        }
    }
    std::process::exit(0)
});

/// On a runtime of its own, so that no task outlives its input.
fn block_on<T>(future: impl Future<Output = T>) -> T {
    Builder::new_current_thread().enable_time().build().unwrap().block_on(future)
}

/// Text never has this byte.
const SEPARATOR: u8 = 0xfe;

/// Cuts an input into parts, each a byte of flags and the rest.
fn parts(input: &[u8]) -> impl Iterator<Item = (u8, &[u8])> {
    let parts = input.split(|byte| *byte == SEPARATOR).filter_map(<[u8]>::split_first);
    parts.map(|(flags, rest)| (*flags, rest))
}

fn seeds_of(inputs: &[impl AsRef<[u8]>]) -> Vec<Vec<u8>> {
    inputs.iter().map(|input| input.as_ref().to_vec()).collect()
}

fn websocket() -> Opening {
    let target = "/?token=secret".parse().unwrap();
    Opening::WebSocket(Upgrade { target, headers: Default::default() })
}

fn proxy(keys: &str) -> Proxy {
    let text = format!("[[proxy]]\nlisten = 'ws://a:1'\nupstream = 'ws://b:1'\n{keys}");
    Config::parse(&text, "fuzz.toml").unwrap().proxies.remove(0)
}

//! Framers, field readers and writers, through each preset and each worked example.

#![no_main]

use std::sync::{Arc, LazyLock};

use tideover::{config::Config, message::Opening, protocol::Protocol};
use tideover_fuzz::{converse, websocket};

static PROTOCOLS: LazyLock<Vec<(Arc<Protocol>, Opening)>> = LazyLock::new(|| {
    let presets = Protocol::PRESETS.iter().map(|name| Arc::new(Protocol::preset(name).unwrap()));
    let examples = [
        include_str!("../../../docs/examples/in-house.toml"),
        include_str!("../../../docs/examples/leaf.toml"),
    ]
    .map(|text| Config::parse(text, "example").unwrap().proxies[0].rules.protocol.clone());
    let all: Vec<_> = presets.chain(examples).collect();
    let streams = all.iter().filter(|it| it.is_framed()).map(|it| (it.clone(), Opening::Stream));
    all.iter().map(|it| (it.clone(), websocket())).chain(streams).collect()
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((choice, input)) = input.split_first() else { return };
    let (protocol, opening) = &PROTOCOLS[usize::from(*choice) % PROTOCOLS.len()];
    let error = protocol.template(r#"[{"error":"{reason}"}]"#).ok();
    converse(protocol, opening, error.as_ref(), input);
});

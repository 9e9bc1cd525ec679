//! The files that people write: configurations, and the captures that `tideover inspect` reads.

use std::sync::LazyLock;

use tideover::{
    cli::inspect::capture,
    config::Config,
    message::{Opening, Side},
    protocol::{Codec, Protocol},
};

use crate::{
    SEPARATOR, Target,
    conversation::{self, LIMIT, edit, packets, read, requests, timeout},
    seeds_of, websocket,
};

pub const CONFIGS: Target = Target { name: "configs", check: configure, seeds: config_seeds };
pub const CAPTURES: Target = Target { name: "captures", check: any_line_end, seeds: capture_seeds };

fn config_seeds() -> Vec<Vec<u8>> {
    let every_type = r#"[[proxy]]
        listen = "ws://a:1"
        upstream = "ws://${B:-b}"
        [proxy.protocol]
        header = "ca 'x' length:varint+1 flag:i16le id:digits route:text8 tag:bytes2"
        body = "msgpack"
        fields = { kind = "flag & 0x0f" }
        echo = "tag"
        error = { flag = 1, body = '{"a":"{reason} {kind}","b":{details}}' }
        messages = [{ kind = "heartbeat", when = { kind = [2, 3] }, every = "/1 ms" },
          { kind = "reply", when = { kind = 1 } }, { kind = "request" }]"#;
    let games: [(&str, &[u8]); 4] = [
        (include_str!("../../config.example.toml"), br#"0{"id":1,"method":"buy"}"#),
        (include_str!("../../docs/examples/in-house.toml"), b"2\0\0\0\x0a\x07\xd1\0\0\0\x01"),
        (include_str!("../../docs/examples/leaf.toml"), b"2\0\x0a{\"Buy\":{}}"),
        (every_type, b"2\xcax\x07\0\x007\x01abc\x80"),
    ];
    let without_comments = |file: &str| {
        file.lines().filter(|line| !line.starts_with('#')).collect::<Vec<_>>().join("\n")
    };
    let seed =
        |(file, session)| [without_comments(file).as_bytes(), &[SEPARATOR], session].concat();
    games.map(seed).into()
}

/// A mistake is one line, and a description that is taken can be put to use.
fn configure(input: &[u8]) {
    let text = input.utf8_chunks().next().map_or("", |chunk| chunk.valid());
    let config = match Config::parse(text, "fuzz.toml") {
        Ok(config) => config,
        Err(error) => return assert_eq!(error.to_string().lines().count(), 1),
    };
    for rules in config.proxies.iter().map(|proxy| &proxy.rules) {
        for opening in [websocket(), Opening::Stream] {
            let (mut codec, mut pieces) =
                (Codec::new(rules.protocol.clone(), &opening, LIMIT), Vec::new());
            let _ = conversation::messages(&input[text.len()..])
                .try_for_each(|(from, message)| read(&mut codec, from, message, &mut pieces));
            packets(&pieces).for_each(|(from, packet)| edit(&codec, from, packet));
            for request in requests(&pieces) {
                timeout(&codec, request, rules.fallback.error.as_ref());
                codec.renumber(request, 7);
            }
            codec.make_heartbeat(Side::Client);
            codec.make_heartbeat(Side::Server);
        }
    }
}

fn capture_seeds() -> Vec<Vec<u8>> {
    seeds_of(&[
        "# a game\n> 42[\"buy\"]\nServer: 431[]\n← 0x04, 0x00\n",
        "> 04 00:00-02 \\x07\n< 03000000",
        concat!(
            r#"{"connection":1,"path":"/a","ms":0,"from":"client","text":"40"}"#,
            "\n",
            r#"{"connection":2,"ms":7,"from":"server","hex":"0300"}"#,
        ),
        r#"{"log":{"entries":[{"request":{"url":"ws://a?b"},"_webSocketMessages":[
            {"type":"send","opcode":2,"data":"AQ=="},{"type":"receive","data":"2"}]}]}}"#,
    ])
}

/// A capture reads the same when it is saved on Windows.
fn any_line_end(input: &[u8]) {
    static PROTOCOLS: LazyLock<[Protocol; 3]> = LazyLock::new(|| {
        ["socket.io", "signalr", "pomelo"].map(|name| Protocol::preset(name).unwrap())
    });
    let unix = String::from_utf8_lossy(input).replace('\r', "");
    let windows = format!("\u{feff}{}", unix.replace('\n', "\r\n"));
    for protocol in &*PROTOCOLS {
        let [unix, windows] = [&unix, &windows].map(|text| {
            let connections = capture::parse(text, protocol).ok()?;
            Some(connections.into_iter().map(|it| (it.url, it.messages)).collect::<Vec<_>>())
        });
        assert_eq!(unix, windows);
    }
}

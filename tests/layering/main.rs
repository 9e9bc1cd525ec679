//! Says what each module may import, and which are pure. A new module needs a row here.

mod files;
mod source;

use std::collections::BTreeSet;

use source::{Source, words};

const PURE: &[&str] =
    &["message", "compression", "protocol", "policy", "rules", "session", "link", "host"];
const RIM: &[&str] = &[
    "activity",
    "cluster",
    "config",
    "dead_letters",
    "limits",
    "private_file",
    "store",
    "telemetry",
    "net",
];
/// Each of these may import those in front of it.
const PROXY: &[&str] = &["accept", "carrier", "upstream", "relay", "gateway", "app"];

/// Sockets, threads, files, the clock and global randomness, by the paths that reach them.
const IMPURE: &[&str] = &[
    "tokio",
    "tokio_util",
    "hyper",
    "quinn_proto",
    "quinn_udp",
    "socket2",
    "TcpStream",
    "TcpListener",
    "UdpSocket",
    "ToSocketAddrs",
    "std::fs",
    "std::env",
    "std::process",
    "std::thread",
    "std::time::Instant",
    "Instant::now",
    "SystemTime::now",
    ".elapsed()",
    "getrandom",
    "rand::rng",
    "rand::random",
    "rand::make_rng",
    "ThreadRng",
    "SysRng",
];

fn allowed_imports(module: &str) -> Vec<&'static str> {
    match module {
        "message" => vec![],
        "compression" | "policy" => vec!["message"],
        "protocol" => vec!["message", "compression"],
        "private_file" => vec![],
        "limits" => vec!["message", "net"],
        "telemetry" => [PURE, &["limits", "net"]].concat(),
        "dead_letters" => {
            [PURE, &["config", "limits", "private_file", "net", "telemetry"]].concat()
        }
        "activity" => [PURE, &["config", "limits", "net", "store", "telemetry"]].concat(),
        "store" => vec!["message", "limits", "private_file", "telemetry"],
        "cluster" => vec!["message", "config", "store", "telemetry", "net"],
        "net" => vec!["message", "compression"],
        "rules" => vec!["message", "compression", "protocol", "policy"],
        "session" => vec!["message", "protocol", "policy", "rules"],
        "link" => vec!["message", "compression", "policy"],
        "config" => [PURE, &["net", "telemetry"]].concat(),
        "host" | "web" => PURE.to_vec(),
        _ if let Some(place) = PROXY.iter().position(|&it| it == module) => {
            [PURE, RIM, &PROXY[..place]].concat()
        }
        "admin" | "edge" => [PURE, RIM, PROXY].concat(),
        "cli" => [PURE, RIM, PROXY, &["admin", "edge", "private_file"]].concat(),
        "lib" | "main" => vec![],
        _ => panic!("`{module}` has no row in the table"),
    }
}

/// The imports and the calls that a file's layer does not allow.
fn faults(source: &Source) -> Vec<String> {
    let module = source.module[0].as_str();
    let mut faults = Vec::new();
    for path in &source.paths {
        let import = source.absolute(path).into_iter().next().unwrap_or_default();
        if import != module && !allowed_imports(module).contains(&import.as_str()) {
            faults.push(import);
        }
    }
    let words: BTreeSet<_> = words(&source.code).collect();
    let is_used = |name: &&&str| {
        let in_path = |path: &String| format!("::{path}::").contains(&format!("::{name}::"));
        let is_called = name.starts_with('.') && source.code.contains(**name);
        source.paths.iter().any(in_path) || is_called || words.contains(**name)
    };
    if PURE.contains(&module) {
        faults.extend(IMPURE.iter().filter(is_used).map(ToString::to_string));
    }
    faults.iter().map(|name| format!("{} uses {name}", source.file.display())).collect()
}

#[test]
fn every_module_keeps_to_its_layer() {
    assert_eq!(Source::all().iter().flat_map(faults).collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn a_breach_is_noticed() {
    for (source, name) in [
        ("use crate::{message::{A, B}, store::Store};", "store"),
        ("fn f() { super::super::proxy::start() }", "proxy"),
        ("use std::{fmt, fs::File};", "std::fs"),
        ("use tokio::time;", "tokio"),
        ("let now = Instant::now();", "Instant::now"),
        ("let age = start.elapsed();", ".elapsed()"),
        ("let n: u8 = rand::random();", "rand::random"),
    ] {
        let found = faults(&Source::new("session/a.rs", source));
        assert_eq!(found, [format!("session/a.rs uses {name}")]);
    }
}

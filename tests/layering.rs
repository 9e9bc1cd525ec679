//! Holds the table in `docs/architecture.md`: what each module may import, and which are pure.

use std::{fs, path::Path};

const PURE: &[&str] =
    &["message", "compression", "protocol", "policy", "rules", "session", "link", "host"];
const RIM: &[&str] = &["cluster", "config", "limits", "store", "telemetry", "net"];
/// Each of these may import those that are listed ahead of it.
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
        "compression" | "protocol" | "policy" => vec!["message"],
        "private_file" => vec![],
        "limits" => vec!["message", "net"],
        "telemetry" => [PURE, &["config", "limits", "private_file", "net"]].concat(),
        "store" => vec!["message", "limits", "private_file", "telemetry"],
        "cluster" => vec!["message", "config", "store", "telemetry", "net"],
        "net" => vec!["message", "compression"],
        "rules" => vec!["message", "protocol", "policy"],
        "session" => vec!["message", "protocol", "policy", "rules"],
        "link" => vec!["message", "compression", "policy"],
        "config" => [PURE, &["net", "telemetry"]].concat(),
        "host" => PURE.to_vec(),
        _ if let Some(place) = PROXY.iter().position(|&it| it == module) => {
            [PURE, RIM, &PROXY[..place]].concat()
        }
        "admin" | "edge" => [PURE, RIM, PROXY].concat(),
        "cli" => [PURE, RIM, PROXY, &["admin", "edge"]].concat(),
        "lib" | "main" => vec![],
        _ => panic!("`{module}` has no row in the table"),
    }
}

/// What is wrong with the file at `path`, which is relative to `src`.
fn faults(path: &Path, source: &str) -> Vec<String> {
    let module = Path::new(path.iter().next().unwrap()).file_stem().unwrap().to_str().unwrap();
    let code = without_tests_and_comments(source);
    let paths = paths_in(&code);
    let root = "super::".repeat(path.iter().count());
    let imports = paths
        .iter()
        .filter_map(|path| path.strip_prefix("crate::").or(path.strip_prefix(&root)))
        .filter_map(|path| path.split("::").next())
        .filter(|&import| import != module && !allowed_imports(module).contains(&import));
    let used = |name: &str| {
        let in_path = |path: &String| format!("::{path}::").contains(&format!("::{name}::"));
        paths.iter().any(in_path) || name.starts_with('.') && code.contains(name)
    };
    let impurities = IMPURE.iter().copied().filter(|name| PURE.contains(&module) && used(name));
    imports.chain(impurities).map(|name| format!("{} uses {name}", path.display())).collect()
}

/// An inline test module is the last item of its file.
fn without_tests_and_comments(source: &str) -> String {
    let code = source.split("#[cfg(test)]\nmod tests {").next().unwrap();
    code.lines().filter(|line| !line.trim_start().starts_with("//")).collect::<Vec<_>>().join("\n")
}

/// Every `a::b` path, with `a::{b, c}` spelt out as `a::b` and `a::c`.
fn paths_in(code: &str) -> Vec<String> {
    let mut prefixes = vec![String::new()];
    let mut paths = Vec::new();
    let ends_path = |letter: char| !letter.is_alphanumeric() && !"_:".contains(letter);
    for piece in code.split_inclusive(ends_path) {
        let word = piece.trim_end_matches(ends_path);
        let path = format!("{}{word}", prefixes.last().map_or("", String::as_str));
        if piece.ends_with("::{") {
            prefixes.push(path);
            continue;
        }
        if path.contains("::") && !word.is_empty() || IMPURE.contains(&word) {
            paths.push(path);
        }
        if piece.ends_with('}') {
            prefixes.pop();
        }
    }
    paths
}

fn faults_under(root: &Path, folder: &Path) -> Vec<String> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths
        .filter(|path| path.file_stem().is_some_and(|stem| stem != "tests"))
        .flat_map(|path| match path.extension() {
            None => faults_under(root, &path),
            Some(extension) if extension == "rs" => {
                faults(path.strip_prefix(root).unwrap(), &fs::read_to_string(&path).unwrap())
            }
            Some(_) => Vec::new(),
        })
        .collect()
}

#[test]
fn every_module_keeps_to_its_layer() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    assert_eq!(faults_under(&root, &root), [""; 0]);
}

#[test]
fn a_breach_is_noticed() {
    for (source, name) in [
        ("use crate::{message::{A, B}, store::Store};", "store"),
        ("fn f() { super::super::app::start() }", "app"),
        ("use std::{fmt, fs::File};", "std::fs"),
        ("use tokio::time;", "tokio"),
        ("let now = std::time::Instant::now();", "Instant::now"),
        ("let age = start.elapsed();", ".elapsed()"),
        ("let n: u8 = rand::random();", "rand::random"),
    ] {
        let found = faults(Path::new("session/a.rs"), source);
        assert_eq!(found, [format!("session/a.rs uses {name}")]);
    }
}

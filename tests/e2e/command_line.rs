//! The commands, and what they say when something is wrong.

use std::{fs, process::Stdio};

use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::support::*;

const PROXY: &str = "[[proxy]]\nlisten = 'ws://127.0.0.1:0'\nupstream = 'ws://127.0.0.1:9'\n";

/// Runs a command on a config that it must reject, and returns what it says.
async fn complaint(command: &str, config: &str) -> String {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("game.toml"), config).unwrap();
    let output = tideover(folder.path()).args([command, "-c", "game.toml"]).output();
    let output = soon(output).await.unwrap();
    assert_eq!(output.status.code(), Some(1), "{output:?}");
    String::from_utf8(output.stderr).unwrap()
}

#[track_caller]
fn assert_mentions(text: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| text.contains(part)), "expected {parts:?} in: {text}");
}

#[tokio::test]
async fn check_passes_a_good_file_however_it_was_saved() {
    let folder = TempDir::new().unwrap();
    let example = include_str!("../../config.example.toml");
    for config in [example.to_owned(), format!("\u{feff}{}", example.replace('\n', "\r\n"))] {
        fs::write(folder.path().join("game.toml"), config).unwrap();
        let output = tideover(folder.path()).args(["check", "-c", "game.toml"]).output().await;
        assert!(output.as_ref().unwrap().status.success(), "{output:?}");
    }
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1, "check left files behind");
}

#[tokio::test]
async fn a_config_error_shows_its_file_line_and_cause() {
    for command in ["check", "run"] {
        for (line, cause) in [
            ("timeuot = '2s'", "`timeout`"),
            ("timeout = 'soon'", "soon"),
            ("protocol = 'jsonrpc'", "json-rpc"),
            ("limits = { mesage = '1MiB' }", "`message`"),
            ("hold = ", "string"),
        ] {
            let said = complaint(command, &format!("{PROXY}{line}\n")).await;
            assert_mentions(&said, &["game.toml:4", cause]);
        }
    }
}

#[tokio::test]
async fn a_port_in_use_is_one_line() {
    let identity = Identity::generate().await;
    let (cert, key) = (identity.quoted("cert.pem"), identity.quoted("key.pem"));
    let link = format!("link = {{ cert = {cert}, key = {key} }}");
    let (tcp, udp) = (Server::start(), std::net::UdpSocket::bind("127.0.0.1:0").unwrap());
    for (scheme, address, more) in [
        ("ws", tcp.address(), ""),
        ("link", tcp.address(), &link),
        ("link", udp.local_addr().unwrap(), &link),
    ] {
        let config = PROXY.replace("ws://127.0.0.1:0", &format!("{scheme}://{address}"));
        let said = complaint("run", &(config + more)).await;
        assert_mentions(&said, &[&address.to_string(), "in use"]);
        assert_eq!(said.lines().count(), 1, "{said}");
    }
}

#[tokio::test]
async fn an_unreadable_certificate_is_one_line() {
    for command in ["check", "run"] {
        for file in ["missing.pem", "game.toml"] {
            let files = format!("{{ cert = '{file}', key = '{file}' }}");
            for config in [
                PROXY.replacen("ws:", "wss:", 1) + &format!("tls = {files}"),
                PROXY.replacen("ws:", "link:", 1) + &format!("link = {files}"),
                PROXY.replace("ws://127.0.0.1:9", "link://127.0.0.1:9")
                    + &format!("link = {{ trust = '{file}' }}"),
            ] {
                let said = complaint(command, &config).await;
                assert_mentions(&said, &[file]);
                assert_eq!(said.lines().count(), 1, "{said}");
            }
        }
    }
}

#[tokio::test]
async fn keygen_never_overwrites_a_key() {
    let Identity { folder } = Identity::generate().await;
    let key = fs::read(folder.path().join("key.pem")).unwrap();
    let output = tideover(folder.path()).args(["keygen", "."]).output().await.unwrap();
    assert!(!output.status.success());
    assert_eq!(fs::read(folder.path().join("key.pem")).unwrap(), key);
}

#[tokio::test]
async fn run_needs_no_file() {
    let (folder, server) = (TempDir::new().unwrap(), Server::start());
    let upstream = format!("ws://{}", server.address());
    let mut command = tideover(folder.path());
    command.args(["run", "--listen", "ws://127.0.0.1:0", "--upstream", &upstream]);
    let mut child =
        command.args(["--protocol", "json-rpc"]).stderr(Stdio::piped()).spawn().unwrap();
    let mut log = BufReader::new(child.stderr.take().unwrap()).lines();
    let line = soon(log.next_line()).await.unwrap().unwrap();
    let address = line.split_once("listening on ws://").unwrap().1.parse().unwrap();

    let client = Socket::connect(dial(address).await, "ws://game.test");
    let (client, mut server) =
        tokio::join!(client, async { Socket::accept(server.accept().await).await });
    let mut client = client.unwrap().0;
    client.send(request(1, "buy")).await;
    server.recv().await;
    // The failure below is the first thing worth a file: a dead letter.
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0, "run made files with no need");
    drop(server);
    assert_failure(&client.recv().await, 1, "upstream_unavailable", "unknown");
}

#[tokio::test]
async fn the_demo_shows_a_clean_paired_run_and_leaves_nothing_behind() {
    let folder = TempDir::new().unwrap();
    let output = tideover(folder.path()).arg("demo").env("TMPDIR", folder.path()).output();
    let output = output.await.unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    let screen = String::from_utf8(output.stdout).unwrap();
    assert!(!screen.contains(['\x1b', '\r']), "a pipe gets plain text");

    let row = |label: &str| -> Vec<u32> {
        let cells = screen.lines().find_map(|line| line.trim().strip_prefix(label)).unwrap();
        cells.split_whitespace().map(|cell| cell.parse().unwrap()).collect()
    };
    assert_eq!(row("purchases made"), [240; 3], "{screen}");
    for label in ["purchases doubled", "requests unanswered", "pushes lost", "disconnects seen"] {
        assert!(matches!(row(label)[..], [direct, _, 0] if direct > 0), "{screen}");
    }
    assert_eq!(row("purchases doubled")[1], 0, "{screen}");
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
}

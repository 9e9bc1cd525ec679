//! The edge inside a game: through its Rust API, and from a C program linked to the library.

#[macro_use]
#[path = "../e2e/support.rs"]
mod support;

use std::{
    path::{Path, PathBuf},
    process::Stdio,
};

use support::*;
use tempfile::TempDir;
use tideover::edge::Edge;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::TcpListener,
    process::Command,
};

/// A folder with the origin's certificate, and the config of an edge that uses it.
fn install_game(rig: &Rig, scheme: &str) -> (TempDir, String) {
    let folder = TempDir::new().unwrap();
    std::fs::copy(rig.sidecar.path("cert.pem"), folder.path().join("cert.pem")).unwrap();
    let config = format!(
        "[[proxy]]\nlisten = '{scheme}://127.0.0.1:0'\nupstream = 'link://{}'\nlink.trust = 'cert.pem'",
        rig.network.address()
    );
    (folder, config)
}

paired_modes!(a_rust_game_plays_through_a_change_of_network);

async fn a_rust_game_plays_through_a_change_of_network(mode: Mode) {
    let rig = Rig::start(mode, "").await;
    let (folder, config) = install_game(&rig, "ws");
    let edge = Edge::start(&config, folder.path()).unwrap();
    let address = ([127, 0, 0, 1], edge.port()).into();
    let (mut client, mut server) = rig.connect_at(address, "/").await;
    rig.network.cut();
    edge.network_changed();
    assert_quiet(&mut client, &mut server).await;

    client.close(1000, "quit").await;
    soon(tokio::task::spawn_blocking(|| drop(edge))).await.unwrap();
    assert_eq!(server.recv_close().await, (1000, "quit".into()));
    TcpListener::bind(address).await.expect("the port is free again");
}

#[tokio::test]
async fn a_c_game_plays_and_its_last_words_arrive() {
    let program = build_c_game().await;
    let rig = Rig::with(Mode::Quic, Setup::TCP).await;
    let (folder, config) = install_game(&rig, "tcp");
    let mut game = Command::new(program);
    game.arg(config).arg(folder.path()).stdout(Stdio::piped()).kill_on_drop(true);
    let game = game.spawn().unwrap();

    let (reader, mut writer) = rig.server.accept().await.into_split();
    let mut lines = BufReader::new(reader).lines();
    for item in ["sword", "shield"] {
        assert_eq!(soon(lines.next_line()).await.unwrap().unwrap(), format!("buy {item}"));
        rig.network.cut();
        writer.write_all(format!("sold {item}\n").as_bytes()).await.unwrap();
    }
    assert_eq!(soon(lines.next_line()).await.unwrap().unwrap(), "save");
    let output = soon(game.wait_with_output()).await.unwrap();
    assert!(output.status.success());
    assert_eq!(output.stdout, b"sold sword\nsold shield\n");
}

/// Builds the library as the manual says, but without optimisation.
async fn build_c_game() -> PathBuf {
    let run = async |command: &mut Command| {
        let status = command.current_dir(env!("CARGO_MANIFEST_DIR")).status().await.unwrap();
        assert!(status.success(), "{command:?}");
    };
    let library = "rustc --locked --lib --no-default-features --crate-type cdylib";
    let mut cargo = Command::new(env!("CARGO"));
    // ring's build script watches these, and would have everything above it compiled again.
    for (name, _) in std::env::vars() {
        if name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_") {
            cargo.env_remove(name);
        }
    }
    run(cargo.args(library.split(' '))).await;

    let scratch = Path::new(env!("CARGO_TARGET_TMPDIR"));
    let (program, libraries) = (scratch.join("game"), scratch.with_file_name("debug"));
    run(Command::new("cc")
        .args("-std=c11 -Wall -Wextra -Wpedantic -Werror -Isrc/edge".split(' '))
        .args(["tests/embedding/game.c", "-ltideover"])
        .args(["-L", "-Wl,-rpath,"].map(|flag| format!("{flag}{}", libraries.display())))
        .arg("-o")
        .arg(&program))
    .await;
    program
}

//! An edge that is set up in TOML, from Rust and from C.

use std::process::Stdio;

use tempfile::TempDir;
use tideover::edge::Edge;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::TcpListener,
    process::Command,
};

use crate::{programs, support::*};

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
    let program = programs::c_game("configured");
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

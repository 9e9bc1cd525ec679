//! `tideover record` in front of a stock server, and then `tideover inspect` on its file.

use std::{fs, net::SocketAddr, os::unix::fs::PermissionsExt, path::Path, process::Stdio};

use tempfile::TempDir;
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::Command,
};

use crate::{game::*, support::*};

fn record(folder: &Path, server: SocketAddr) -> Command {
    let mut command = tideover(folder);
    command.args(["record", "--listen", "ws://127.0.0.1:0", "capture", "--upstream"]);
    command.arg(format!("ws://{server}")).stderr(Stdio::piped());
    command
}

/// Records two connections that each make a purchase, and returns what `inspect` says of them.
async fn record_and_inspect(name: &str, heading: &str) -> String {
    let (mut game, folder) = (Game::start(name).await, TempDir::new().unwrap());
    let mut recorder = record(folder.path(), game.server).spawn().unwrap();
    let mut said = BufReader::new(recorder.stderr.take().unwrap()).lines();
    let invitation = soon(said.next_line()).await.unwrap().unwrap();
    let address = invitation.split_once("ws://").unwrap().1.split_once(',').unwrap().0;
    assert!(soon(said.next_line()).await.unwrap().unwrap().contains("tokens and passwords"));
    for count in 1..=2 {
        game.connect(address.parse().unwrap(), json!({})).await;
        assert_eq!(game.call("buy").await, purchases(count));
    }
    send_signal(recorder.id().unwrap(), "INT").await;
    assert!(soon(recorder.wait()).await.unwrap().success());

    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
    let capture = folder.path().join("capture");
    assert_eq!(capture.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert!(!fs::read_to_string(capture).unwrap().contains("sessionId"));

    let addresses = "listen = 'ws://127.0.0.1:1'\nupstream = 'ws://127.0.0.1:2'";
    let config = format!("[[proxy]]\n{addresses}\n{}", recipe(heading));
    fs::write(folder.path().join("tideover.toml"), config).unwrap();
    let output = tideover(folder.path()).args(["inspect", "capture"]).output().await.unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap().split_whitespace().collect::<Vec<_>>().join(" ")
}

#[tokio::test]
async fn inspect_finds_the_purchase_in_each_recorded_connection() {
    for (name, heading, purchase) in [
        ("json-rpc", "JSON-RPC", "client request buy 2 buy ("),
        // The route's name comes from the recorded handshake.
        ("pinus", "Pomelo", "client request connector.shop.buy 1 connector.shop.buy ("),
        // Its matchmaking is HTTP, and its socket has a secret in the query.
        ("colyseus", "Colyseus", "client request buy 0 buy ("),
    ] {
        let tables = record_and_inspect(name, heading).await;
        assert_eq!(tables.matches("# from kind").count(), 2, "{tables}");
        assert_eq!(tables.matches(purchase).count(), 2, "{tables}");
        assert!(tables.contains("server reply") && !tables.contains("unread"), "{tables}");
    }
}

#[tokio::test]
async fn an_existing_file_is_left_alone() {
    let (server, folder) = (Server::start(), TempDir::new().unwrap());
    fs::write(folder.path().join("capture"), "earlier").unwrap();
    let output = soon(record(folder.path(), server.address()).output()).await.unwrap();
    let said = String::from_utf8(output.stderr).unwrap();
    assert!(!output.status.success() && said.contains("cannot create capture"), "{said}");
    assert_eq!(fs::read_to_string(folder.path().join("capture")).unwrap(), "earlier");
}

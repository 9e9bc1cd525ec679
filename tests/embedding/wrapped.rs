//! Games in Rust, C and GDScript that know only their URL.

use std::fs;

use tempfile::TempDir;
use tideover::edge::{self, Carrier, LinkStatus};

use crate::{
    programs::{self, CHECKOUT},
    script::{Game, Site, address_of},
    support::*,
};

/// The wrapped URLs belong to the process, so this is the only test that has any.
#[tokio::test]
async fn a_rust_game_wraps_its_urls() {
    let site = Site::start("ws").await;
    let url = edge::wrap(&site.url()).unwrap();
    assert_eq!(edge::wrap(&url).unwrap(), url);
    assert_eq!(edge::link_status(&url), LinkStatus::Idle);
    assert_silent(&site).await;

    let (mut client, mut server) = connect(&url, &site.server).await;
    let is_up =
        || matches!(edge::link_status(&site.url()), LinkStatus::Up { carrier: Carrier::Udp, .. });
    eventually(async || is_up()).await;
    site.network.stall();
    client.send("buy").await;
    eventually(async || edge::link_status(&url) == LinkStatus::Connecting).await;
    site.network.resume();
    assert_eq!(server.recv_text().await, "buy");
    drop((client, server));
    eventually(async || edge::link_status(&url) == LinkStatus::Idle).await;
    // The carrier's close is on its way.
    eventually(async || is_silent_for(&site, 500).await).await;
    assert_silent(&site).await;

    let web_url = edge::wrap(&site.url().replace("ws:", "http:")).unwrap();
    assert_eq!(web_url, url.replace("ws:", "http:"));
    site.answer_a_request(&web_url).await;

    // Another host, with no origin, which takes the edge's own request for a page that it lacks.
    let plain = Server::start();
    let direct_url = edge::wrap(&format!("ws://{}/", plain.address())).unwrap();
    assert_ne!(address_of(&direct_url).ip(), address_of(&url).ip());
    let client = async { Socket::connect(dial(address_of(&direct_url)).await, &direct_url).await };
    let server = async {
        loop {
            let stream = plain.accept().await;
            let mut start = [0; 6];
            stream.peek(&mut start).await.unwrap();
            if &start == b"GET / " {
                return Socket::accept(stream).await;
            }
        }
    };
    let (client, mut server) = tokio::join!(client, server);
    assert_quiet(&mut client.unwrap().0, &mut server).await;
    assert_eq!(edge::link_status(&direct_url), LinkStatus::Direct);

    let wrap_another = |port| edge::wrap(&format!("ws://127.0.0.1:{port}"));
    assert_eq!((1..100).map_while(|port| wrap_another(port).ok()).count(), 64 - 2);
    soon(tokio::task::spawn_blocking(edge::shutdown)).await.unwrap();
    assert_eq!(edge::link_status(&url), LinkStatus::Direct);
}

async fn connect(url: &str, server: &Server) -> (Socket, Socket) {
    let client = async { Socket::connect(dial(address_of(url)).await, url).await.unwrap().0 };
    tokio::join!(client, async { Socket::accept(server.accept().await).await })
}

async fn assert_silent(site: &Site) {
    for event in [edge::pause, edge::resume, edge::network_changed] {
        event();
    }
    assert!(is_silent_for(site, 1000).await);
}

async fn is_silent_for(site: &Site, milliseconds: u64) -> bool {
    let before = site.network.traffic();
    pause(milliseconds).await;
    let after = site.network.traffic();
    (before.tcp, before.udp) == (after.tcp, after.udp)
}

#[tokio::test]
async fn a_c_game_plays_and_its_process_stays_its_own() {
    let (program, site) = (programs::c_game("wrapped"), Site::start("wss").await);
    let mut game = Game::start(&site, &format!("ulimit -Sn 24; exec {program:?} \"$1\"")).await;
    game.play(&site).await;

    let pid = game.pid();
    let line = |file: &str, name: &str| {
        let text = fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap();
        let rest = text.lines().find_map(|line| line.strip_prefix(name)).unwrap();
        rest.split_whitespace().next().unwrap().to_owned()
    };
    eventually(async || line("status", "Threads:") == "2").await;
    assert_eq!(line("limits", "Max open files"), "24");
    // The C library itself handles one of the signals above 32, once there is a second thread.
    assert!(line("status", "SigCgt:").ends_with("00000000"));
    game.quit().await;
    assert_eq!(fs::read_dir(game.folder.path()).unwrap().count(), 0);

    // With a folder, the next run ends the session of one that crashed.
    let folder = TempDir::new().unwrap();
    let line = format!("exec {program:?} \"$1\" {:?}", folder.path());
    let mut crashed = Game::start(&site, &line).await;
    crashed.wait_for_udp().await;
    crashed.process.kill().await.unwrap();
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    let mut next = Game::start(&site, &line).await;
    crashed.expect_end().await;
    next.quit().await;
}

#[tokio::test]
async fn a_gdscript_game_plays_and_its_edge_ends_with_it() {
    let site = Site::start("wss").await;
    let line = format!(
        "cp {CHECKOUT:?}/clients/godot/tideover.gd {CHECKOUT:?}/tests/embedding/games/game.gd .
         TIDEOVER={:?} URL=\"$1\" exec godot3-server --script game.gd > output",
        env!("CARGO_BIN_EXE_tideover")
    );
    let mut game = Game::start(&site, &line).await;
    game.play_through_a_blackout(&site).await;
    site.server.assert_no_new_connection();

    let output = fs::read_to_string(game.folder.path().join("output")).unwrap();
    let edge = address_of(output.lines().find(|line| line.starts_with("ws://")).unwrap());
    game.process.kill().await.unwrap();
    game.expect_end().await;
    eventually(async || tokio::net::TcpStream::connect(edge).await.is_err()).await;
}

#[tokio::test]
#[ignore = "scripts/test-platforms builds the game"]
async fn a_game_of_another_platform_plays() {
    let site = Site::start("wss").await;
    let mut game = Game::start(&site, &std::env::var("TIDEOVER_GAME").unwrap()).await;
    game.play(&site).await;
    game.quit().await;
}

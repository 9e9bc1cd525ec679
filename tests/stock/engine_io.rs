//! The sidecar's Engine.IO polling beside the real server's, request by request.

use std::net::SocketAddr;

use crate::{
    game::*,
    socket_io::PROTOCOL,
    support::{http::*, *},
};

every_mode!(polling_ends_as_with_the_real_server);

async fn fetch(address: SocketAddr, request: hyper::Request<Body>) -> (u16, String) {
    let mut client = Client::connect(address).await;
    let mut response = client.send(request).await;
    (response.status().as_u16(), String::from_utf8(read(response.body_mut()).await.into()).unwrap())
}

/// Opens a session, and returns the target of its polls.
async fn open(address: SocketAddr) -> String {
    let start = "/socket.io/?EIO=4&transport=polling";
    let open: Value = fetch(address, get(start)).await.1[1..].parse().unwrap();
    format!("{start}&sid={}", open["sid"].as_str().unwrap())
}

/// Posts a packet while a poll waits. Returns the post's status and the answers to two polls.
async fn post_during_poll(address: SocketAddr, packet: &'static str) -> (u16, [(u16, String); 2]) {
    loop {
        let target = open(address).await;
        let post = async {
            pause(300).await;
            fetch(address, post(&target, body(packet))).await.0
        };
        let (poll, status) = tokio::join!(fetch(address, get(&target)), post);
        // On a busy machine the poll may come too late, or be answered by the server's ping.
        if poll.0 == 200 && poll.1 != "2" {
            return (status, [poll, fetch(address, get(&target)).await]);
        }
    }
}

/// Upgrades a session. Returns what a second WebSocket and a late poll then get.
async fn come_back_after_upgrade(address: SocketAddr) -> (Option<Message>, (u16, String)) {
    let target = open(address).await;
    let url = format!("ws://game.test{}", target.replace("polling", "websocket"));
    let mut first = Socket::connect(dial(address).await, &url).await.unwrap().0;
    first.send("2probe").await;
    assert_eq!(first.recv_text().await, "3probe");
    first.send("5").await;
    first.send("40").await;
    while !first.recv_text().await.starts_with("40") {}
    let mut second = Socket::connect(dial(address).await, &url).await.unwrap().0;
    (second.recv_message().await, fetch(address, get(&target)).await)
}

async fn polling_ends_as_with_the_real_server(mode: Mode) {
    let game = Game::start("socket.io").await;
    let rig = game.rig(mode, PROTOCOL).await;
    let (direct, here) = (game.server, rig.address());

    let closed = soon(post_during_poll(here, "1")).await;
    assert_eq!(closed.1[0].1, "6");
    assert_eq!(closed, soon(post_during_poll(direct, "1")).await);

    // The real server says 200 to a malformed packet, and then ends the session all the same.
    let (status, polls) = soon(post_during_poll(here, "abc")).await;
    assert_eq!((status, polls), (400, soon(post_during_poll(direct, "abc")).await.1));

    assert_eq!(come_back_after_upgrade(here).await, come_back_after_upgrade(direct).await);
}

//! A client that stays connected while its server restarts.

use super::{log_in, login, rules};
use crate::support::*;

const LOOK: &str = "[[proxy.route]]\nmatch = 'look'\nidempotent = true";

every_mode!(only_the_login_and_what_is_safe_are_repeated, a_second_login_puts_the_first_device_out);

async fn only_the_login_and_what_is_safe_are_repeated(mode: Mode) {
    let mut rig = Rig::start(mode, &rules("reconnect = true", LOOK)).await;
    let (mut client, mut server, _) = log_in(&rig, "ann").await;
    assert_runs(&mut client, &mut server, request(1, "join"), "joined").await;
    client.send(request(2, "buy")).await;
    client.send(request(3, "look")).await;
    server.recv_sorted(2).await;
    rig.server.go_down();
    drop(server);
    assert_failure(&client.recv().await, 2, "upstream_unavailable", "unknown");
    client.send(request(4, "sell")).await;

    rig.server.come_up();
    let mut server = Socket::accept(rig.server.accept().await).await;
    assert_eq!(server.recv().await, login(0, "ann"));
    server.send(reply(0, "welcome back")).await;
    assert_eq!(
        [server.recv().await, server.recv().await],
        [request(3, "look"), request(4, "sell")]
    );
    server.send(reply(3, "a view")).await;
    assert_eq!(client.recv().await, reply(3, "a view"));
    assert_quiet(&mut client, &mut server).await;
}

async fn a_second_login_puts_the_first_device_out(mode: Mode) {
    let keys = "reconnect = true\nplayer = { field = '/params/token' }";
    let rig = Rig::start(mode, &rules(keys, "")).await;
    let (mut old, old_server, _) = log_in(&rig, "ann").await;
    let (mut new, mut new_server, _) = log_in(&rig, "ann").await;
    drop(old_server);
    assert_eq!(old.recv_message().await, None);
    assert_quiet(&mut new, &mut new_server).await;
    rig.server.assert_no_new_connection();
}

#[tokio::test]
async fn a_login_sent_during_the_outage_reaches_the_server_once() {
    let mut rig = Rig::start(Mode::Solo, &rules("reconnect = true", "")).await;
    let (mut client, mut server) = rig.connect().await;
    client.send(request(1, "news")).await;
    server.recv().await;
    rig.server.go_down();
    drop(server);
    assert_failure(&client.recv().await, 1, "upstream_unavailable", "unknown");
    client.send(login(2, "ann")).await;

    rig.server.come_up();
    let mut server = Socket::accept(rig.server.accept().await).await;
    assert_eq!(server.recv().await, login(2, "ann"));
    assert_quiet(&mut client, &mut server).await;
}

#[tokio::test]
async fn a_refused_login_or_a_kick_ends_the_session() {
    let rig = Rig::start(Mode::Solo, &rules("reconnect = true", "")).await;
    let (mut client, mut server, _) = log_in(&rig, "ann").await;
    server.close(1012, "restarting").await;
    let mut server = Socket::accept(rig.server.accept().await).await;
    assert_eq!(server.recv().await, login(0, "ann"));
    server.send(json!({ "id": 0, "error": { "code": 401 } })).await;
    assert_eq!(client.recv_close().await, (1012, "tideover: session_lost".into()));

    let (mut client, mut server, _) = log_in(&rig, "ann").await;
    server.close(4400, "kicked").await;
    assert_eq!(client.recv_close().await, (4400, "kicked".into()));
}

#[tokio::test]
async fn a_server_that_stays_down_ends_the_session_after_hold() {
    let mut rig = Rig::start(Mode::Solo, &rules("reconnect = true\nhold = '300ms'", "")).await;
    let (mut client, mut server, _) = log_in(&rig, "ann").await;
    rig.server.go_down();
    server.close(1001, "going away").await;
    assert_eq!(client.recv_close().await, (1001, "going away".into()));
}

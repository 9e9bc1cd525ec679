//! A paired session comes through a bad network, and neither end notices.

use std::{
    net::Ipv4Addr,
    time::{Duration, Instant},
};

use crate::support::*;

paired_modes!(
    a_cut_before_the_first_message_loses_nothing,
    twenty_cuts_keep_exact_order,
    a_new_address_takes_over_from_a_silent_carrier,
    pings_are_answered_through_an_outage,
    a_server_that_pings_misses_nothing_in_twenty_seconds,
    a_server_that_pings_sees_one_disconnect_past_hold,
    an_outage_past_hold_ends_both_sides_with_a_reason,
    a_full_hold_buffer_never_makes_a_gap,
    a_quit_during_an_outage_still_delivers,
    the_edge_answers_overdue_requests,
    a_new_client_waits_for_a_link_that_is_down,
    a_new_client_gets_503_past_the_connect_limit,
);

fn push(n: usize) -> Value {
    notification("push", json!([n, "x".repeat(3000)]))
}

async fn a_cut_before_the_first_message_loses_nothing(mode: Mode) {
    let rig = Rig::start(mode, "").await;
    let (mut client, mut server) = rig.connect().await;
    rig.network.stall();
    server.send("A").await;
    server.send("B").await;
    pause(100).await;
    rig.network.cut();
    rig.network.resume();
    assert_eq!([client.recv_text().await, client.recv_text().await], ["A", "B"]);
    assert_quiet(&mut client, &mut server).await;
    rig.server.assert_no_new_connection();
}

async fn twenty_cuts_keep_exact_order(mode: Mode) {
    let rules = "
        protocol = 'json-rpc'
        route = [
            { match = 'cached', dedup = { by = 'content', window = '1h' } },
            { match = 'refused', rate = '1/h' },
        ]";
    let rig = Rig::start(mode, rules).await;
    let (mut client, mut server) = rig.connect().await;
    assert_runs(&mut client, &mut server, request("a", "cached"), "kept").await;
    assert_runs(&mut client, &mut server, request("b", "refused"), "last token").await;

    let buy = |id| request_with(id, "buy", json!(["x".repeat(3000)]));
    for round in 0..10 {
        let ids = round * 100..(round + 1) * 100;
        rig.network.stall();
        for id in ids.clone() {
            client.send(buy(id)).await;
            server.send(push(id)).await;
        }
        client.send(request("c", "cached")).await;
        client.send(request("d", "refused")).await;
        rig.network.cut();
        rig.network.resume();

        // The second cut strikes while the first one's backlog is being replayed.
        for id in ids.clone() {
            assert_eq!(server.recv().await, buy(id));
            if id == ids.start {
                rig.network.cut();
            }
        }
        let mut heard = Vec::new();
        for _ in 0..102 {
            heard.push(client.recv().await);
        }
        let answers: Vec<_> = heard.extract_if(.., |message| !message["id"].is_null()).collect();
        assert!(heard.into_iter().eq(ids.clone().map(push)), "pushes differ in round {round}");
        assert_eq!(answers[0], reply("c", "kept"));
        assert_failure(&answers[1], "d", "rate_limited", "not_executed");

        for id in ids.clone() {
            server.send(reply(id, "sold")).await;
        }
        for id in ids {
            assert_eq!(client.recv().await, reply(id, "sold"));
        }
    }
    assert_quiet(&mut client, &mut server).await;
    rig.server.assert_no_new_connection();
}

async fn a_new_address_takes_over_from_a_silent_carrier(mode: Mode) {
    let rig = Rig::start(mode, "hold = '1h'").await;
    let (mut client, mut server) = rig.connect().await;
    for host in 2..5 {
        rig.network.stall();
        client.send(format!("up {host}")).await;
        server.send(format!("down {host}")).await;
        pause(200).await;
        rig.network.resume_from(Ipv4Addr::new(127, 0, 0, host));
        assert_eq!(server.recv_text().await, format!("up {host}"));
        assert_eq!(client.recv_text().await, format!("down {host}"));
    }

    // A client that only listens sends nothing that would show the origin its new address.
    pause(500).await;
    rig.network.resume_from(Ipv4Addr::new(127, 0, 0, 9));
    server.send("unprompted").await;
    assert_eq!(client.recv_text().await, "unprompted");
    rig.server.assert_no_new_connection();
}

async fn pings_are_answered_through_an_outage(mode: Mode) {
    /// How long a server lasts that pings every 3 s and gives up after two misses.
    const TWO_MISSES: Duration = Duration::from_secs(6);

    async fn recv_unless_ping(end: &mut Socket) -> Option<Message> {
        loop {
            match end.recv_frame().await {
                Some(Message::Ping(_)) => continue,
                other => return other,
            }
        }
    }

    let rig = Rig::start(mode, "").await;
    let (mut client, mut server) = rig.connect().await;
    rig.network.stall();
    for beat in 0..4u8 {
        for end in [&mut server, &mut client] {
            end.send_frame(Message::Ping(vec![beat].into())).await;
            let pong = tokio::time::timeout(TWO_MISSES, recv_unless_ping(end)).await;
            assert_eq!(pong, Ok(Some(Message::Pong(vec![beat].into()))));
        }
        pause(300).await;
    }
    rig.network.resume();

    // Each ping has had its answer, so no second one may follow.
    for _ in 0..4 {
        client.send("marker").await;
        assert_eq!(recv_unless_ping(&mut server).await, Some(Message::text("marker")));
        std::mem::swap(&mut client, &mut server);
    }
}

/// Plays a server that pings every 3 s and drops a player after two misses. It gives the first
/// message that comes.
async fn ping_every_three_seconds(server: &mut Socket) -> Option<Message> {
    let mut beats = tokio::time::interval(Duration::from_secs(3));
    beats.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    let mut unanswered = 0;
    loop {
        tokio::select! {
            biased;
            frame = server.recv_frame() => match frame {
                Some(Message::Pong(_)) => unanswered = 0,
                other => return other,
            },
            _ = beats.tick() => {
                assert!(unanswered < 2, "the server has dropped the player");
                unanswered += 1;
                // A close that is on its way may have shut the socket.
                let _ = server.try_send(Message::Ping("beat".into())).await;
            }
        }
    }
}

async fn a_server_that_pings_misses_nothing_in_twenty_seconds(mode: Mode) {
    let rig = Rig::start(mode, "").await;
    let (mut client, mut server) = rig.connect().await;
    rig.network.stall();
    let outage = async {
        pause(20_000).await;
        rig.network.resume();
        client.send("back").await;
    };
    let (heard, ()) = tokio::join!(soon(ping_every_three_seconds(&mut server)), outage);
    assert_eq!(heard, Some(Message::text("back")));
    assert_quiet(&mut client, &mut server).await;
    rig.server.assert_no_new_connection();
}

async fn a_server_that_pings_sees_one_disconnect_past_hold(mode: Mode) {
    const HOLD: Duration = Duration::from_secs(15);
    let rig = Rig::start(mode, &format!("hold = '{HOLD:?}'")).await;
    let (mut client, mut server) = rig.connect().await;
    let began = Instant::now();
    rig.network.stall();
    let heard = soon(ping_every_three_seconds(&mut server)).await;
    let Some(Message::Close(Some(close))) = heard else { panic!("the server heard {heard:?}") };
    assert_eq!(close.reason, "tideover: hold_expired");
    // It runs from the first packet with no answer, which may have left just before the stall.
    assert!(began.elapsed() > HOLD / 2);
    assert_eq!(client.recv_close().await, (1001, "tideover: hold_expired".into()));

    // The old session does not come back with the link: the next connection is the new player's.
    rig.network.resume();
    let (mut client, mut server) = rig.connect().await;
    assert_quiet(&mut client, &mut server).await;
    rig.server.assert_no_new_connection();
}

async fn an_outage_past_hold_ends_both_sides_with_a_reason(mode: Mode) {
    let rig = Rig::start(mode, "protocol = 'json-rpc'\nhold = '1s'").await;
    let (mut client, mut server) = rig.connect().await;
    client.send(request(1, "buy")).await;
    server.recv().await;
    rig.network.stall();

    assert_failure(&client.recv().await, 1, "upstream_unavailable", "unknown");
    for mut end in [client, server] {
        assert_eq!(end.recv_close().await, (1001, "tideover: hold_expired".into()));
    }
    rig.network.resume();
    let (mut client, mut server) = rig.connect().await;
    assert_quiet(&mut client, &mut server).await;
}

async fn a_full_hold_buffer_never_makes_a_gap(mode: Mode) {
    const PUSHES: usize = 350;
    let rig = Rig::start(mode, "limits = { buffer = '64KiB' }").await;
    let (mut client, mut server) = rig.connect().await;
    rig.network.stall();
    let pushing = async {
        for n in 0..PUSHES {
            if server.try_send(Message::text(push(n).to_string())).await.is_err() {
                break;
            }
        }
    };
    let listening = async {
        pause(3000).await;
        rig.network.resume();
        for n in 0..PUSHES {
            match client.recv_message().await {
                Some(Message::Close(Some(close))) => {
                    return assert!(close.reason.starts_with("tideover: "), "{close}");
                }
                message => assert!(message == Some(Message::text(push(n).to_string())), "at {n}"),
            }
        }
    };
    tokio::join!(pushing, listening);
}

async fn a_quit_during_an_outage_still_delivers(mode: Mode) {
    let rig = Rig::start(mode, "hold = '1h'").await;
    let (mut client, mut server) = rig.connect().await;
    rig.network.stall();
    client.send("save").await;
    client.close(1000, "quit").await;
    drop(client);
    pause(1500).await;
    rig.network.cut();
    rig.network.resume();
    assert_eq!(server.recv_text().await, "save");
    assert_eq!(server.recv_close().await, (1000, "quit".into()));
}

async fn the_edge_answers_overdue_requests(mode: Mode) {
    let rules = "protocol = 'json-rpc'\nroute = [{ match = 'buy', timeout = '2s' }]";
    let rig = Rig::start(mode, rules).await;
    let (mut client, mut server) = rig.connect().await;
    client.send(request(1, "buy")).await;
    server.recv().await;
    rig.network.stall();
    server.send(reply(1, "too late")).await;
    assert_failure(&client.recv().await, 1, "timeout", "unknown");

    // By now the edge knows that the link is down, and keeps new requests back.
    pause(2000).await;
    client.send(request(2, "buy")).await;
    assert_failure(&client.recv().await, 2, "timeout", "not_executed");
    rig.network.resume();
    assert_quiet(&mut client, &mut server).await;
}

async fn a_new_client_waits_for_a_link_that_is_down(mode: Mode) {
    let rig = Rig::start(mode, "").await;
    let _first = rig.connect().await;
    rig.network.stall();
    let outage = async {
        pause(7000).await;
        rig.network.resume();
    };
    let ((mut client, mut server), ()) = tokio::join!(rig.connect(), outage);
    assert_quiet(&mut client, &mut server).await;
}

async fn a_new_client_gets_503_past_the_connect_limit(mode: Mode) {
    let rig = Rig::start(mode, "limits = { connect = '1s' }").await;
    let (mut client, mut server) = rig.connect().await;
    rig.network.stall();
    let refused = async |request| {
        let mut client = http::Client::connect(rig.address()).await;
        assert_eq!(client.send(request).await.status(), 503);
    };
    tokio::join!(refused(http::get_upgrade("/")), refused(http::get("/")));
    rig.network.resume();
    assert_quiet(&mut client, &mut server).await;
}

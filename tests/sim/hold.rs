//! A held session, driven by hand through an order of events that sockets seldom give.

use std::{sync::Arc, time::Instant};

use tideover::{
    config::Config,
    message::{Close, Digest, Frame, Message, Opening, PeerEvent, Side, Upgrade},
    session::{Session, Setup, Shared},
};

const CONFIG: &str = r#"
    [[proxy]]
    listen = "ws://127.0.0.1:7000"
    upstream = "ws://127.0.0.1:9000"
    protocol = "json-rpc"
    player = { query = "token" }
    solo_hold = true
    limits = { pending = 1 }
"#;

fn text(text: &'static str) -> Frame {
    Frame::Data(Message::text(text))
}

#[test]
fn what_a_lost_connection_left_waiting_is_not_the_next_ones() {
    let rules = Config::parse(CONFIG, "t.toml").unwrap().proxies[0].rules.clone();
    let target = "/?token=ann".parse().unwrap();
    let opening = &Opening::WebSocket(Upgrade { target, headers: Default::default() });
    let (shared, now) = (Arc::new(Shared::new(Digest::of(["hold"]))), Instant::now());
    let setup = Setup { rules, shared, opening, linked: false, terms: None, seed: 0 };
    let mut session = Session::new(setup, now);

    let (first, paused) = (text(r#"{"id":1,"method":"a"}"#), text(r#"{"id":2,"method":"b"}"#));
    for frame in [first.clone(), paused, Frame::Close(Close::Abrupt)] {
        session.handle_event(Side::Client, PeerEvent::Frame(frame), now);
    }
    assert_eq!(session.poll_transmit(Side::Server, now), Some(first));
    assert!(session.handle_return(None, now));
    session.handle_event(Side::Server, PeerEvent::Frame(text(r#"{"id":1,"result":0}"#)), now);
    assert_eq!(Side::BOTH.map(|side| session.poll_transmit(side, now)), [None, None]);
}

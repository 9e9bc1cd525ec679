//! What a session reads for itself: ack envelopes, stored replies and sequence ledgers.

use std::{
    sync::{Arc, LazyLock},
    time::{Duration, Instant},
};

use bytes::Bytes;
use serde_json::Value as Json;
use tideover::{
    message::{ClaimResult, Digest, Frame, Message, PeerEvent, Side},
    session::{Action, Rules, Session, Setup, Shared},
};

use crate::{Target, conversation, parts, proxy, seeds_of, websocket};

pub const ENVELOPES: Target = Target { name: "envelopes", check: wrap, seeds: envelope_seeds };
pub const SESSIONS: Target = Target { name: "sessions", check: play, seeds: session_seeds };

const GUARDED: &str = "protocol = 'json-rpc'
    player = { query = 'token' }
    sequence = { field = '/params/seq', reply = ['/result/seq', '/seq'] }
    resources = { gems = '/result/gems' }
    route = [
        { match = 'in', login = true, accepted = { '/result' = { present = true } } },
        { match = 'buy', sequenced = true, spends = { gems = '/params/gems' } },
        { match = 'tap', dedup = { by = 'content' }, rate = '2/s' },
    ]";

fn start(rules: &Arc<Rules>, now: Instant) -> Session {
    let (rules, shared) = (rules.clone(), Arc::new(Shared::new(Digest([0; 32]))));
    let opening = &websocket();
    Session::new(
        Setup {
            rules,
            shared,
            opening,
            address: [127, 0, 0, 1].into(),
            linked: false,
            terms: None,
            seed: 1,
        },
        now,
    )
}

fn envelope_seeds() -> Vec<Vec<u8>> {
    seeds_of(&[
        r#"{"type":"DATA","id":"a","payload":{"b":[1.0]}}"#,
        r#"{"payload":"42[\"é\"]","id":1,"type":"DATA"}"#,
        r#"{"type":"NACK","id":1}"#,
    ])
}

/// One sidecar wraps any text in JSON, and another takes that very text out again.
fn wrap(input: &[u8]) {
    static RULES: LazyLock<[Arc<Rules>; 2]> = LazyLock::new(|| {
        ["server_envelopes = {}", "client_envelopes = {}"].map(|it| proxy(it).rules)
    });
    let pass = |rules: &Arc<Rules>, message: &Message| {
        let now = Instant::now();
        let mut session = start(rules, now);
        session.handle_event(Side::Client, PeerEvent::Frame(Frame::Data(message.clone())), now);
        match session.poll_transmit(Side::Server, now)? {
            Frame::Data(message) => Some(message),
            other => panic!("{other:?}"),
        }
    };
    let [wrapper, unwrapper] = &*RULES;
    let message = Message::text(String::from_utf8_lossy(input).into_owned());
    let wrapped = pass(wrapper, &message).unwrap();
    assert_eq!(pass(unwrapper, &wrapped), Some(message.clone()));

    let parsed = serde_json::from_slice::<Json>(&message.bytes);
    if parsed.is_ok_and(|json| json.get("type").is_none()) {
        assert_eq!(pass(unwrapper, &message), Some(message), "this is no envelope");
    } else {
        pass(unwrapper, &message);
    }
}

fn session_seeds() -> Vec<Vec<u8>> {
    let login = b"\xfe0{\"id\":1,\"method\":\"in\"}\xfe1{\"id\":1,\"result\":{\"gems\":5}}";
    let stored = |record: &[u8], session: &[u8]| [b"\0", record, login, session].concat();
    vec![
        stored(
            &[&[1], &[0; 15][..], &[7], &[9; 40]].concat(),
            b"\xfe0{\"id\":2,\"method\":\"buy\",\"params\":{\"seq\":7,\"gems\":5}}\xfe1{\"id\":2}",
        ),
        stored(b"\0\0\0\0\x08{\"id\":9}", b"\xfe4[{\"id\":2,\"method\":\"tap\"},{\"id\":2,\"method\":\"a\"}]"),
        stored(b"", b"\xfe0{\"type\":\"DATA\",\"id\":1,\"payload\":{\"id\":1,\"method\":\"a\"}}\xfe\xf1{\"type\":\"ACK\",\"id\":1}"),
    ]
}

/// The first part is what the store holds under every key, and the others are messages.
fn play(input: &[u8]) {
    static RULES: LazyLock<[Arc<Rules>; 2]> = LazyLock::new(|| {
        let envelopes =
            "protocol = 'json-rpc'\nclient_envelopes.wrap_pushes = true\nserver_envelopes = {}";
        [GUARDED, envelopes].map(|keys| proxy(keys).rules)
    });
    let Some((_, stored)) = parts(input).next() else { return };
    let stored = Bytes::copy_from_slice(stored);
    for rules in &*RULES {
        let mut now = Instant::now();
        let mut session = start(rules, now);
        for ((flags, _), (from, message)) in parts(input).zip(conversation::messages(input)).skip(1)
        {
            now += Duration::from_millis(u64::from(flags >> 3).pow(3) * 3);
            session.handle_timeout(now);
            if session.wants_input(from) {
                session.handle_event(from, PeerEvent::Frame(Frame::Data(message)), now);
            }
            let claimed = match flags & 4 {
                0 => ClaimResult::Won,
                _ => ClaimResult::Replied(stored.clone()),
            };
            let rounds = (0..10_000).take_while(|_| serve(&mut session, &stored, &claimed, now));
            assert!(rounds.count() < 10_000, "the session never comes to rest");
        }
    }
}

/// Does one thing that the session asks for, if there is any.
fn serve(session: &mut Session, stored: &Bytes, claimed: &ClaimResult, now: Instant) -> bool {
    match session.poll_action() {
        Some(Action::Claim(key, claim)) => session.handle_claim(key, claim, claimed.clone(), now),
        Some(Action::LookUp(key, claim)) => {
            session.handle_claim(key, claim, ClaimResult::Absent, now)
        }
        Some(Action::Sequence(update)) => {
            let (_, tickets) = update.apply(Some(stored.clone()), Duration::ZERO);
            session.handle_sequence_checks(Some(tickets), now);
        }
        Some(_) => {}
        None => return Side::BOTH.into_iter().any(|to| session.poll_transmit(to, now).is_some()),
    }
    true
}

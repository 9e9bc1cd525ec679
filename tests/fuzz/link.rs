//! Greetings, envelopes and items, as either end of a live link takes them from a hostile peer.

use std::time::{Duration, Instant};

use bytes::Bytes;
use tideover::{
    link::{
        Carrier, ChannelId, Directory, EdgeLink, End, Features, Hello, Limits, LinkParams,
        OriginLink, Secret,
    },
    message::{Acceptance, Frame, Message, PeerEvent},
};

use crate::{SEPARATOR, Target, parts, websocket};

pub const PACKETS: Target = Target { name: "link", check: meddle, seeds };

const LIMITS: Limits = Limits { message: 4096, sessions: 4 };
/// In a part's flags, whose other bits are the time that passes before it.
const TO_EDGE: u8 = 1;
const LOSSY: u8 = 2;

struct Pair {
    now: Instant,
    edge: EdgeLink,
    origin: OriginLink,
    unanswered: Option<ChannelId>,
    at_edge: Vec<ChannelId>,
    at_origin: Vec<ChannelId>,
}

/// Each packet of an honest start, put in place of the real one.
fn seeds() -> Vec<Vec<u8>> {
    let mut seeds = vec![
        Hello { attempt: 9, resume: Some(Secret([1; 16])), abandon: None, features: Features::ALL }
            .encode()
            .into(),
    ];
    let (mut pair, mut earlier) = (Pair::new(), Vec::new());
    for _ in 0..4 {
        for (to, packet) in pair.step(0x10) {
            seeds.push([&earlier[..], &[0x10 | LOSSY | to], &packet[..]].concat());
        }
        earlier.extend([0x10, SEPARATOR]);
    }
    seeds
}

fn meddle(input: &[u8]) {
    if let Ok(hello) = Hello::decode(input) {
        assert_eq!(Hello::decode(&hello.encode()), Ok(hello));
    }
    let mut pair = Pair::new();
    for (flags, packet) in parts(input).take(32) {
        pair.step(flags);
        let end: &mut dyn End =
            if flags & TO_EDGE == 0 { &mut pair.origin } else { &mut pair.edge };
        end.handle_packet(pair.now, packet);
    }
    pair.step(0);
    pair.step(0);
}

impl Pair {
    fn new() -> Self {
        let now = Instant::now();
        let mut edge = EdgeLink::new(now, LIMITS, None, 1);
        let unanswered = Some(edge.open(now, websocket()));
        edge.handle_connected(now, Carrier::Udp);
        let hello = Hello::decode(&edge.poll_transmit(now).unwrap()).unwrap();
        let hold = Duration::from_secs(9);
        let params = LinkParams { secret: Secret([1; 16]), seed: 2, limits: LIMITS, hold };
        let mut origin = None;
        Directory::new(now).create(now, &hello, params, |link| origin = Some(link));
        let mut origin = origin.unwrap();
        origin.handle_hello(now, &hello, Carrier::Udp);
        Self { now, edge, origin, unanswered, at_edge: Vec::new(), at_origin: Vec::new() }
    }

    /// Lets both ends play, and gives what they sent.
    fn step(&mut self, flags: u8) -> Vec<(u8, Bytes)> {
        self.now += Duration::from_millis(u64::from(flags >> 2).pow(2));
        let Self { now, edge, origin, unanswered, at_edge, at_origin } = self;
        while edge.poll_command().is_some() {}
        at_edge.extend(unanswered.take_if(|id| edge.poll_verdict(*id).is_some()));
        while let Some((id, _)) = origin.poll_opening() {
            origin.answer(id, Ok(Acceptance::default()));
            at_origin.push(id);
        }
        let down = play(origin, at_origin, *now).into_iter().map(|packet| (TO_EDGE, packet));
        let up = play(edge, at_edge, *now).into_iter().map(|packet| (0, packet));
        let sent: Vec<_> = down.chain(up).collect();
        for (to, packet) in sent.iter().filter(|_| flags & LOSSY == 0) {
            let end: &mut dyn End = if *to == TO_EDGE { edge } else { origin };
            end.handle_packet(*now, packet);
        }
        sent
    }
}

/// Has one end read, write and transmit. It gives only what a socket could have given.
fn play(end: &mut impl End, sessions: &[ChannelId], now: Instant) -> Vec<Bytes> {
    end.handle_timeout(now);
    for &id in sessions {
        for _ in 0..8 {
            if let Some(PeerEvent::Frame(Frame::Data(it))) = end.channels().poll_event(id, true) {
                assert!(it.bytes.len() <= LIMITS.message);
            }
        }
        if end.channels().poll_room(id) {
            end.channels().send(now, id, Frame::Data(Message::binary(vec![0; 1500])));
        }
    }
    let sent: Vec<_> = std::iter::from_fn(|| end.poll_transmit(now)).take(10_000).collect();
    assert!(sent.len() < 10_000, "it transmits without end");
    end.poll_timeout();
    sent
}

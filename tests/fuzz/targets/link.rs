//! Greetings, envelopes and items, as either end of a live link takes them from a hostile peer.

#![no_main]

use std::time::{Duration, Instant};

use tideover::{
    link::{Carrier, ChannelId, Directory, EdgeLink, End, Founding, Hello, Limits, Secret},
    message::{Acceptance, Frame, Message},
};
use tideover_fuzz::{parts, websocket};

const LIMITS: Limits = Limits { message: 4096, sessions: 4 };

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let _ = Hello::decode(input);
    let mut now = Instant::now();
    let mut edge = EdgeLink::new(now, LIMITS, None, 1);
    let mut unanswered = Some(edge.open(now, websocket()));
    edge.handle_connected(now, Carrier::Udp);
    let hello = Hello::decode(&edge.poll_transmit(now).unwrap()).unwrap();
    let founding =
        Founding { secret: Secret([1; 16]), seed: 2, limits: LIMITS, hold: Duration::from_secs(9) };
    let mut origin = None;
    Directory::new(now).create(now, &hello, founding, |link| origin = Some(link));
    let mut origin = origin.unwrap();
    origin.handle_hello(now, &hello, Carrier::Udp);
    let (mut at_edge, mut at_origin) = (Vec::new(), Vec::new());

    for (flags, packet) in parts(input) {
        now += Duration::from_millis(u64::from(flags >> 2).pow(2));
        let delivers = flags & 2 == 0;
        step(&mut origin, &at_origin, delivers.then_some(&mut edge), now);
        step(&mut edge, &at_edge, delivers.then_some(&mut origin), now);
        while edge.poll_order().is_some() {}
        if let Some(id) = unanswered.take_if(|id| edge.poll_verdict(*id).is_some()) {
            at_edge.push(id);
        }
        while let Some((id, _)) = origin.poll_opening() {
            origin.answer(id, Ok(Acceptance::default()));
            at_origin.push(id);
        }
        let victim: &mut dyn End = if flags & 1 == 0 { &mut origin } else { &mut edge };
        victim.handle_packet(now, packet);
    }
});

/// Lets one end read, write and transmit.
fn step(end: &mut impl End, sessions: &[ChannelId], mut peer: Option<&mut impl End>, now: Instant) {
    end.handle_timeout(now);
    for &id in sessions {
        for _ in 0..8 {
            end.channels().poll_event(id, true);
        }
        if end.channels().is_ready(id) {
            end.channels().send(now, id, Frame::Data(Message::binary(vec![0; 1500])));
        }
    }
    for sent in 0.. {
        let Some(packet) = end.poll_transmit(now) else { break };
        assert!(sent < 10_000, "it transmits without end");
        if let Some(peer) = &mut peer {
            peer.handle_packet(now, &packet);
        }
    }
    end.poll_timeout();
}

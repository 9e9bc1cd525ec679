//! Slow readers, the caps on an edge, and edges that break the rules.

use std::time::Instant;

use rand::{RngExt, SeedableRng, rngs::SmallRng};
use tideover::{
    link::{Carrier, Directory, End, Features, Hello, Limits, LinkParams, OriginLink, Secret},
    message::{PeerEvent::Failed, *},
};

use super::table::{Table, clean, ms, numbered, secs};
use crate::world::Host;

#[test]
fn a_slow_reader_stalls_only_its_own_sender() {
    let mut table = Table::new(1, clean());
    let (slow, quick) = (table.connect(0), table.connect(0));
    table.sessions[slow].client.is_deaf = true;
    table.change(slow, Side::Server, |server| server.unsent.resize(1000, numbered(0, 10_000)));
    table.run(secs(100));
    assert!(table.sessions[slow].server.unsent.len() > 880, "the link takes about a megabyte");

    table.send(quick, Side::Server, numbered(1, 100));
    table.run_until(ms(40), |table| table.sessions[quick].client.heard.len() == 1);
    table.change(slow, Side::Client, |client| client.is_deaf = false);
    table.run_until(secs(10), |table| table.sessions[slow].client.frames().count() == 1000);
}

#[test]
fn the_largest_message_passes_and_a_larger_one_ends_its_session() {
    let mut table = Table::new(1, clean());
    let (session, limit) = (table.connect(0), table.world.limits.message);
    table.send(session, Side::Client, numbered(0, limit));
    table.send(session, Side::Client, numbered(1, limit + 1));
    table.run(secs(10));
    let PerSide { client, server } = &table.sessions[session];
    let reason = Reason::MessageTooLarge;
    assert!(server.events() == [PeerEvent::Frame(numbered(0, limit)), Failed(reason)]);
    assert_eq!(client.events(), [PeerEvent::Frame(Frame::Close(reason.into()))]);
    table.connect(0);
}

#[test]
fn sessions_past_the_cap_are_refused_until_one_ends() {
    let mut table = Table::new(1, clean());
    (0..100).for_each(|_| _ = table.open(0));
    table.run(secs(1));
    let open = table.sessions.iter().filter(|sides| sides.client.is_open).count();
    let refused = table.sessions.iter().filter(|sides| sides.client.refusal.is_some()).count();
    assert_eq!((open, refused), (64, 36));

    table.release(0, Side::Client);
    table.run(secs(1));
    assert_eq!(table.sessions[0].server.events(), [PeerEvent::Frame(Frame::Close(Close::Abrupt))]);
    table.release(0, Side::Server);
    table.connect(0);
}

#[test]
fn an_origin_holds_a_bounded_amount_for_one_link() {
    let mut table = Table::new(1, clean());
    table.world.limits = Limits { message: 1 << 20, sessions: 100 };
    let bystander = table.connect(0);
    for _ in 0..70 {
        let session = table.connect(0);
        table.sessions[session].server.is_deaf = true;
        table.send(session, Side::Client, numbered(0, 1 << 20));
    }
    table.run(secs(30));
    let ended = table.sessions.iter().filter(|s| s.server.events() == [Failed(Reason::Overloaded)]);
    assert!((6..12).contains(&ended.count()));
    table.send(bystander, Side::Client, numbered(0, 100));
    table.run_until(secs(1), |table| table.sessions[bystander].server.frames().count() == 1);
}

#[test]
fn only_the_secret_resumes_and_the_higher_attempt_wins() {
    let (now, secret) = (Instant::now(), Secret([1; 16]));
    let hello = |attempt, resume| Hello { attempt, resume, abandon: None, features: Features::ALL };
    let limits = Limits { message: 1024, sessions: 1 };
    let mut directory = Directory::new(now);
    let mut kept: Option<OriginLink> = None;
    let params = LinkParams { secret, seed: 0, limits, hold: secs(60) };
    directory.create(now, &hello(1, None), params, |link| kept = Some(link));
    let mut link = kept.unwrap();

    let name = Secret(link.name().0[..16].try_into().unwrap());
    for wrong in [None, Some(Secret([0; 16])), Some(name)] {
        assert!(directory.find(&hello(9, wrong)).is_none());
    }
    assert!(directory.find(&hello(9, Some(secret))).is_some());
    let mut greet = |attempt| link.handle_hello(now, &hello(attempt, Some(secret)), Carrier::Udp);
    assert_eq!([1, 3, 2, 3, 4].map(&mut greet), [true, true, false, false, true]);
    assert!(link.poll_transmit(now).is_some());
}

#[test]
fn an_edge_that_pings_and_never_acks_does_not_pile_up_probes() {
    let mut table = Table::new(1, clean());
    table.connect(0);
    table.world.change(|conditions| conditions.is_blacked_out = true);
    table.send(0, Side::Server, numbered(0, 1000));
    table.run(secs(2));
    let now = table.world.now;
    let origin = table.world.end(Host::Origin(0));
    // An envelope's first byte ends with its urgency, and the highest makes it a probe or a ping.
    let draws_probe = |_: &u32| {
        origin.handle_packet(now, &[0x83, 100]);
        origin.poll_transmit(now).unwrap()[0] & 3 == 3
    };
    assert!((900..1100).contains(&(0..5000).filter(draws_probe).count()));
}

/// Packets made of small numbers, so that most are well formed and name real packets and channels.
#[test]
fn nonsense_from_an_edge_harms_no_other() {
    crate::for_each_seed(30, |seed| {
        let mut table = Table::new(seed, clean());
        let (hostile, honest) = (table.connect(0), table.world.add_edge());
        let honest = table.connect(honest);
        table.sessions[hostile].server.echoes = true;
        let mut rng = SmallRng::seed_from_u64(seed);
        for _ in 0..1000 {
            let mut packet = vec![rng.random_range(0x80..0x90)];
            for _ in 0..rng.random_range(1..12) {
                match rng.random_range(0..20) {
                    0 => packet.extend([0xff; 8]),
                    1..4 => packet.push(rng.random_range(0..0x88)),
                    _ => packet.push(rng.random_range(0..7)),
                }
            }
            let now = table.world.now;
            table.world.end(Host::Origin(0)).handle_packet(now, &packet);
            table.run(ms(5));
        }
        table.send(honest, Side::Client, numbered(0, 100));
        table.run_until(secs(1), |table| table.sessions[honest].server.frames().count() == 1);
    });
}

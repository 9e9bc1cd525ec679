//! The deflater and the inflater together, and against another implementation of the format.

use bytes::Bytes;
use miniz_oxide::{
    DataFormat, MZFlush,
    inflate::stream::{InflateState, inflate},
};
use rand::{RngExt, SeedableRng, rngs::SmallRng};

use super::{Deflater, Inflater, Window};
use crate::message::{Compression, Format, Message, Reason};

const LIMIT: usize = 1 << 20;

/// A game's end, which compresses all that it sends.
struct Sender(Deflater, Inflater);

impl Sender {
    fn new(window: Window) -> Self {
        Self(Deflater::new(window), Inflater::new(window))
    }

    /// The payload on the wire, and the message that the sidecar reads from it.
    fn send(&mut self, bytes: Vec<u8>) -> (Bytes, Message) {
        let message = Message { compression: Compression::Compressed, ..Message::binary(bytes) };
        let payload = self.0.deflate(&message).unwrap();
        let read = self.1.inflate(Format::Binary, payload.clone(), LIMIT).unwrap();
        assert_eq!(read, message);
        (payload, read)
    }
}

/// An end that keeps one stream open, as most libraries do.
struct Receiver(Box<InflateState>);

impl Receiver {
    fn new() -> Self {
        Self(InflateState::new_boxed(DataFormat::Raw))
    }

    fn receive(&mut self, payload: &[u8]) -> Vec<u8> {
        let input = [payload, &[0, 0, 0xff, 0xff]].concat();
        let mut rest = &input[..];
        let (mut message, mut buffer) = (Vec::new(), vec![0; 1 << 16]);
        loop {
            let step = inflate(&mut self.0, rest, &mut buffer, MZFlush::None);
            if step.bytes_consumed + step.bytes_written == 0 {
                assert!(rest.is_empty(), "{:?}", step.status);
                return message;
            }
            rest = &rest[step.bytes_consumed..];
            message.extend_from_slice(&buffer[..step.bytes_written]);
        }
    }
}

fn state(rng: &mut SmallRng, players: usize) -> Vec<u8> {
    let player = |id| format!(r#"{{"id":{id},"x":{},"alive":true}},"#, rng.random_range(0..50));
    (0..players).map(player).collect::<String>().into()
}

fn noise(rng: &mut SmallRng, length: usize) -> Vec<u8> {
    rng.random_iter().take(length).collect()
}

#[test]
fn the_examples_of_the_rfc_are_read() {
    let mut inflater = Inflater::new(Window::LARGEST);
    for payload in [
        &b"\xf2\x48\xcd\xc9\xc9\x07\x00"[..],
        b"\xf2\x00\x11\x00\x00",
        b"\x00\x05\x00\xfa\xffHello\x00",
        b"\xf3\x48\xcd\xc9\xc9\x07\x00\x00",
        b"\xf2\x00\x11\x00\x00",
        b"\xf2\x48\x05\x00\x00\x00\xff\xff\xca\xc9\xc9\x07\x00",
    ] {
        assert_eq!(inflater.inflate(Format::Text, payload.into(), 5), Ok(Message::text("Hello")));
    }
    assert_eq!(inflater.inflate(Format::Text, b"\0"[..].into(), 5), Ok(Message::text("")));
}

#[test]
fn broken_payloads_are_refused() {
    for (fault, payload) in [
        ("an unknown kind of block", &b"\x07"[..]),
        ("a reference to before the stream", b"\xf2\x00\x11\x00\x00"),
        ("cut short", b"\x00\x20\x00\xdf\xffHello"),
        ("data after the final block", b"\xf3\x48\xcd\xc9\xc9\x07\x00\x00more"),
    ] {
        let read = Inflater::new(Window::LARGEST).inflate(Format::Text, payload.into(), LIMIT);
        assert_eq!(read, Err(Reason::InvalidPayload), "{fault}");
    }
}

#[test]
fn inflating_stops_at_the_limit() {
    let (payload, _) = Sender::new(Window::LARGEST).send(vec![0; LIMIT]);
    let read = Inflater::new(Window::LARGEST).inflate(Format::Binary, payload, LIMIT - 1);
    assert_eq!(read, Err(Reason::MessageTooLarge));
}

#[test]
fn a_payload_is_passed_on_until_the_contexts_differ_and_again_once_they_agree() {
    let rng = &mut SmallRng::seed_from_u64(1);
    let (mut sender, mut deflater) = (Sender::new(Window::LARGEST), Deflater::new(Window::LARGEST));
    let mut is_passed_on = |sender: &mut Sender, deflater: &mut Deflater| {
        let (payload, message) = sender.send(state(rng, 40));
        deflater.deflate(&message).unwrap().as_ptr() == payload.as_ptr()
    };
    assert!((0..50).all(|_| is_passed_on(&mut sender, &mut deflater)));
    assert_eq!(deflater.deflate(&Message::text("the sidecar's own error")), None);
    assert!(is_passed_on(&mut sender, &mut deflater));
    assert_eq!(deflater.memory(), 0);

    sender.send("dropped by a rule".into());
    let later: Vec<_> = (0..50).map(|_| is_passed_on(&mut sender, &mut deflater)).collect();
    assert!(!later[0] && later[49] && later.is_sorted());
    assert_eq!(deflater.memory(), 0);
    assert_eq!(sender.1.memory(), 32 * 1024);
}

#[test]
fn whatever_rules_do_the_receiver_reads_what_was_meant() {
    for seed in 0..40 {
        let rng = &mut SmallRng::seed_from_u64(seed);
        let mut window =
            || Window { bits: rng.random_range(8..=12), spans_messages: rng.random_bool(0.8) };
        let (theirs, other) = (window(), window());
        let ours = if seed % 2 == 0 { theirs } else { other };
        let (mut sender, mut deflater) = (Sender::new(theirs), Deflater::new(ours));
        // Our own inflater keeps no more than the window, so it finds references beyond that.
        let (mut receiver, mut strict) = (Receiver::new(), Inflater::new(ours));
        let mut earlier = Message::text("");
        for _ in 0..80 {
            let players = rng.random_range(1..30);
            let (_, mut message) = sender.send(state(rng, players));
            match rng.random_range(0..60) {
                0 => continue,
                1 => message = message.with_bytes(state(rng, 3)),
                2 => message.bytes = state(rng, 3).into(),
                3 => std::mem::swap(&mut message, &mut earlier),
                4 => message.compression = Compression::Forbidden,
                5 => sender = Sender::new(theirs),
                _ => {}
            }
            let Some(payload) = deflater.deflate(&message) else { continue };
            assert_eq!(receiver.receive(&payload), message.bytes, "seed {seed}");
            assert_eq!(strict.inflate(message.format, payload, LIMIT), Ok(message), "seed {seed}");
        }
    }
}

#[test]
fn a_forbidden_message_leaves_no_trace_in_the_context() {
    let guess_after = |secret: &'static str| {
        let mut deflater = Deflater::for_all_messages(Window::LARGEST);
        let login = Message { compression: Compression::Forbidden, ..Message::text(secret) };
        assert_eq!(deflater.deflate(&login), None);
        deflater.deflate(&Message::text("token=correct-horse"))
    };
    assert_eq!(guess_after("token=correct-horse"), guess_after("token=battery-staple"));
}

#[test]
fn noise_costs_almost_nothing_and_compression_resumes_after_it() {
    let rng = &mut SmallRng::seed_from_u64(1);
    let mut deflater = Deflater::for_all_messages(Window::LARGEST);
    let mut size = |bytes: Vec<u8>| {
        let message = Message::binary(bytes);
        deflater.deflate(&message).map_or(message.bytes.len(), |payload| payload.len())
    };
    assert!((0..100).map(|_| size(noise(rng, 100))).sum::<usize>() < 10_100);
    assert!((0..4).map(|_| size(noise(rng, 100_000))).sum::<usize>() < 400_400);
    let sizes: Vec<_> = (0..20).map(|_| size(state(rng, 40))).collect();
    assert!(sizes[16..].iter().all(|&size| size < 200), "{sizes:?}");
}

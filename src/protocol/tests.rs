//! Drives codecs with messages as real clients and servers send them.

mod json_rpc;

use std::sync::Arc;

use http::uri::PathAndQuery;

use super::*;
use crate::message::{Cause, Failure, Message, Upgrade};

const LIMIT: usize = 1 << 20;

fn codec_for(description: &str, opening: &Opening) -> Codec {
    let protocol = Protocol::new(toml::from_str(description).unwrap()).unwrap();
    Arc::new(protocol).codec(opening, LIMIT)
}

fn websocket(description: &str) -> Codec {
    let target = PathAndQuery::from_static("/");
    codec_for(description, &Opening::WebSocket(Upgrade { target, headers: Default::default() }))
}

fn preset(name: &str) -> Codec {
    websocket(&format!("preset = '{name}'"))
}

fn text(text: &str) -> Message {
    Message::text(text.to_owned())
}

fn pieces(codec: &mut Codec, from: Side, message: Message) -> Vec<Piece> {
    codec.feed(from, message);
    std::iter::from_fn(|| codec.next(from).unwrap()).collect()
}

fn read(codec: &mut Codec, from: Side, message: Message) -> Packet {
    match &pieces(codec, from, message)[..] {
        [Piece::One(packet)] => packet.clone(),
        other => panic!("expected one packet, got {other:?}"),
    }
}

/// The kind, route and id, as in `Request buy 7`.
fn summary(packet: &Packet) -> String {
    let id = packet.id.as_ref().map(Id::to_string).unwrap_or_default();
    let summary = format!("{:?} {} {id}", packet.kind, packet.route().escape_ascii());
    summary.split_whitespace().collect::<Vec<_>>().join(" ")
}

fn timeout(codec: &Codec, request: &Packet, template: Option<&Template>) -> Packet {
    codec.error(&codec.address(request), Failure::unknown(Cause::Timeout), template, &[]).unwrap()
}

#[test]
fn every_preset_compiles() {
    for (name, _) in PRESETS {
        assert_eq!(preset(name).protocol().is_opaque(), *name == "opaque");
    }
}

#[test]
fn opaque_passes_every_message_as_it_came() {
    let mut codec = preset("opaque");
    for message in [text(""), text(r#"{"id":1,"method":"buy"}"#), Message::binary(vec![0, 255])] {
        let packet = read(&mut codec, Side::Client, message.clone());
        assert_eq!((packet.kind, packet.message), (Kind::Unknown, message));
    }
}

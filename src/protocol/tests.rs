//! Drives codecs with messages as real clients and servers send them.

mod json_rpc;
mod language;
mod pitaya;
mod presets;
mod signalr;
mod tsrpc;

use std::{sync::Arc, time::Duration};

use http::uri::PathAndQuery;

use super::*;
use crate::message::{Cause, Failure, Message, Opening, Reason, Upgrade};

const LIMIT: usize = 1 << 20;

impl Protocol {
    fn template(&self, body: &str) -> Result<Template, DescriptionError> {
        self.error_template(&toml::Value::from(body).try_into().unwrap())
    }
}

fn codec_for(description: &str, opening: &Opening) -> Codec {
    let protocol = Protocol::new(toml::from_str(description).unwrap()).unwrap();
    Codec::new(Arc::new(protocol), opening, LIMIT)
}

fn upgrade() -> Opening {
    Opening::WebSocket(Upgrade {
        target: PathAndQuery::from_static("/"),
        headers: Default::default(),
    })
}

fn websocket(description: &str) -> Codec {
    codec_for(description, &upgrade())
}

fn preset(name: &str) -> Codec {
    websocket(&format!("preset = '{name}'"))
}

fn text(text: &str) -> Message {
    Message::text(text.to_owned())
}

/// From hex, with text in single quotes.
fn binary(notation: &str) -> Message {
    let fields = header::Header::try_from(notation.to_owned()).unwrap().0;
    let mut bytes = Vec::new();
    fields.iter().for_each(|field| field.encoding.encode(&Value::Null, &mut bytes).unwrap());
    Message::binary(bytes)
}

fn pieces(codec: &mut Codec, from: Side, message: Message) -> Vec<Piece> {
    codec.feed(from, message);
    std::iter::from_fn(|| codec.next(from).unwrap()).collect()
}

fn packets(codec: &mut Codec, from: Side, message: Message) -> Vec<Packet> {
    let single = |piece| match piece {
        Piece::One(packet) => packet,
        Piece::Batch { .. } => panic!("a batch"),
    };
    pieces(codec, from, message).into_iter().map(single).collect()
}

fn read(codec: &mut Codec, from: Side, message: Message) -> Packet {
    let [packet] = packets(codec, from, message).try_into().unwrap();
    packet
}

fn summaries(codec: &mut Codec, from: Side, message: Message) -> Vec<String> {
    packets(codec, from, message).iter().map(summary).collect()
}

/// The kind, route and id, as in `Request buy 7`.
fn summary(packet: &Packet) -> String {
    let id = packet.id.as_ref().map(Id::to_string).unwrap_or_default();
    let summary = format!("{:?} {} {id}", packet.kind, packet.route().escape_ascii());
    summary.split_whitespace().collect::<Vec<_>>().join(" ")
}

fn timeout(codec: &Codec, request: &Packet, template: Option<&Template>) -> Packet {
    let error =
        codec.error(&codec.address(request), Failure::unknown(Cause::Timeout), template, &[]);
    error.unwrap_or_else(|| panic!("no error for {:?}", request.message))
}

/// Reads each line of `from | message | summary`, where `>` is the client.
fn assert_reads(codec: &mut Codec, parse: fn(&str) -> Message, table: &str) {
    for line in table.trim().lines() {
        let [from, message, expected] = line.split(" | ").map(str::trim).collect::<Vec<_>>()[..]
        else {
            panic!("bad line {line}");
        };
        let from = if from == ">" { Side::Client } else { Side::Server };
        assert_eq!(summary(&read(codec, from, parse(message))), expected, "{line}");
    }
}

fn pomelo(kind: u8, body: &[u8]) -> Message {
    Message::binary([&[kind], &(body.len() as u32).to_be_bytes()[1..], body].concat())
}

#[test]
fn every_preset_compiles() {
    for name in Protocol::PRESETS {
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

//! What the unit tests of a session's parts share.

use std::{iter, net::Ipv4Addr, sync::Arc};

use web_time::Instant;

use super::{
    context::Context,
    rules::Rules,
    setup::{Setup, Shared},
};
use crate::{
    message::{Digest, Frame, Message, Opening, Side, Upgrade},
    protocol::{Packet, Protocol},
    rules::Route,
};

pub(super) fn opening() -> Opening {
    let (target, headers) = ("/?EIO=4".parse().unwrap(), Default::default());
    Opening::WebSocket(Upgrade { target, headers })
}

pub(super) fn context(preset: &str, adjust: impl FnOnce(&mut Rules)) -> Context {
    let mut rules = Rules::new(Arc::new(Protocol::preset(preset).unwrap()));
    adjust(&mut rules);
    let setup = Setup {
        rules: Arc::new(rules),
        shared: Arc::new(Shared::new(Digest::of(["proxy"]))),
        opening: &opening(),
        address: Ipv4Addr::LOCALHOST.into(),
        linked: false,
        terms: None,
        seed: 1,
    };
    Context::new(setup, Instant::now())
}

/// Gives the rules this one route.
pub(super) fn route(name: &str, route: Route) -> impl FnOnce(&mut Rules) {
    move |rules| rules.routes = [(name.to_owned(), route)].into_iter().collect()
}

pub(super) fn packet(from: Side, text: &str, cx: &Context) -> Packet {
    cx.codec.classify(from, Message::text(text.to_owned()))
}

/// Takes the frames that are queued for a side, as text.
pub(super) fn sent_to(side: Side, cx: &mut Context) -> Vec<String> {
    let text = |frame| match frame {
        Frame::Data(message) => String::from_utf8(message.bytes.into()).unwrap(),
        frame => format!("{frame:?}"),
    };
    iter::from_fn(|| cx.sides[side].pop()).map(text).collect()
}

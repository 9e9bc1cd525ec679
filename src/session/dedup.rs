//! Names the record by which a message's duplicates are known, and says where it is kept.

use super::{action::Action, context::Context, packets::is_request};
use crate::{
    message::{DOUBLE_TAP, Digest, Unprotected},
    protocol::{Kind, Packet, Value},
    rules::{DedupBy, RecordName, Route, Window},
};

/// The note that a request is running or has run.
#[derive(Clone, Copy, Debug)]
pub(super) struct Record {
    pub name: RecordName,
    pub place: Place,
    /// Whether any earlier copy of the request would show in it.
    pub is_conclusive: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Place {
    Session,
    /// A record in the store follows its player to other connections.
    Store,
}

impl Record {
    fn for_player(name: RecordName, player: Option<Digest>, cx: &Context) -> Self {
        if player.is_some() {
            return Self { name, place: Place::Store, is_conclusive: true };
        }
        // A client whose login has failed may have sent a copy on a connection where it succeeded.
        Self { name, place: Place::Session, is_conclusive: cx.is_guest }
    }
}

/// The record that a message's route asks for.
#[cold]
pub(super) fn by_route(
    packet: &Packet,
    route: &Route,
    player: Option<Digest>,
    cx: &mut Context,
) -> Option<Record> {
    let dedup = route.dedup.as_ref()?;
    if packet.kind == Kind::Unknown {
        return None;
    }
    let content = cx.codec.canonical_content(packet, &dedup.ignore.fields);
    let former_content = cx.codec.former_content(packet).unwrap_or(content);
    let keys = match &dedup.by {
        DedupBy::Content => Some([content, former_content]),
        DedupBy::Id => (packet.id.as_ref())
            .map(|id| [Digest::of([b"id", &id.to_bytes()[..], content.as_ref()]); 2]),
        DedupBy::Field(path) => (cx.codec.field(packet, path))
            .filter(|value| *value != Value::Text("".into()))
            .map(|value| [Digest::of([b"field", packet.route(), &value.to_bytes()]); 2]),
    };
    let Some([key, former_key]) = keys else {
        cx.emit(Action::Unprotected(Unprotected::KeyMissing));
        return None;
    };
    let window = match dedup.window {
        // Nobody retries a notification for want of a reply.
        Window::UntilSeen if !is_request(packet) => Window::Fixed(DOUBLE_TAP),
        window => window,
    };
    let name = RecordName::new(scoped(key, player, cx), content, window)
        .or_former(scoped(former_key, player, cx), former_content);
    // Ids start again on each connection.
    if matches!(dedup.by, DedupBy::Id) {
        return Some(Record { name, place: Place::Session, is_conclusive: true });
    }
    if player.is_none() {
        cx.emit(Action::Unprotected(Unprotected::NoPlayer));
    }
    Some(Record::for_player(name, player, cx))
}

/// The record of the message at `position` in the client's envelope `id`. The content is part of
/// the key, so that a client whose counter starts over with the app loses nothing new.
pub(super) fn by_envelope(
    packet: &Packet,
    (id, position): (&str, u32),
    window: Window,
    player: Option<Digest>,
    cx: &Context,
) -> Record {
    let content = cx.codec.content(packet);
    let key = Digest::of([b"envelope", id.as_bytes(), &position.to_be_bytes(), content.as_ref()]);
    let name = RecordName::new(scoped(key, player, cx), content, window);
    Record::for_player(name, player, cx)
}

/// Confines a key to the player, if there is one, and to the path that the client opened.
fn scoped(key: Digest, player: Option<Digest>, cx: &Context) -> Digest {
    player.map_or(key, |player| Digest::of([cx.shared.scope, cx.path, player, key]))
}

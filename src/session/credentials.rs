//! Keeps handshakes and logins out of a link's compression. An eavesdropper who can put text into
//! the same context could otherwise guess their secrets from the sizes of packets.

use crate::{
    message::{Compression, Terms},
    policy::RouteTable,
    protocol::{Kind, Packet, Piece},
};

/// An edge that cannot read its client's messages takes this many of the first for logins.
const UNREAD_LOGINS: u8 = 4;

/// Recognises, on an edge, the messages that its origin would take for logins.
#[derive(Debug)]
pub(super) struct LoginFilter {
    routes: RouteTable<()>,
    unread_left: u8,
}

impl LoginFilter {
    /// Returns `None` if the origin has no login route.
    pub fn new(terms: &Terms) -> Option<Box<Self>> {
        if terms.logins.is_empty() {
            return None;
        }
        let routes = terms.logins.iter().map(|pattern| (pattern.clone(), ())).collect();
        Some(Box::new(Self { routes, unread_left: UNREAD_LOGINS }))
    }

    pub fn protect_logins(&mut self, piece: &mut Piece) {
        let has_login = piece.packets().iter().any(|packet| match packet.kind {
            Kind::Unknown => self.unread_left > 0,
            _ => self.routes.find(packet.route(), |()| true).is_some(),
        });
        if piece.packets().iter().any(|packet| packet.kind == Kind::Unknown) {
            self.unread_left = self.unread_left.saturating_sub(1);
        }
        if has_login {
            protect(piece);
        }
    }
}

pub(super) fn protect_handshakes(piece: &mut Piece) {
    if piece.packets().iter().any(|packet| packet.kind == Kind::Handshake) {
        protect(piece);
    }
}

pub(super) fn protect(piece: &mut Piece) {
    match piece {
        Piece::One(packet) => protect_packet(packet),
        Piece::Batch { whole, members } => {
            whole.compression = Compression::Forbidden;
            members.iter_mut().for_each(protect_packet);
        }
    }
}

fn protect_packet(packet: &mut Packet) {
    for message in std::iter::once(&mut packet.message).chain(&mut packet.attachments) {
        message.compression = Compression::Forbidden;
    }
}

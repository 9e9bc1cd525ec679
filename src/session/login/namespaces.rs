//! A Socket.IO server judges a secret once for each namespace, and may let anyone into some. So a
//! player's records are open only to messages in a namespace that has accepted that player.

use std::collections::BTreeMap;

use crate::{
    message::Digest,
    protocol::{Id, Kind, MAX_FIELD_BYTES},
};

/// No game joins this many. Messages in further ones count as no player's.
const MAX_NAMESPACES: usize = 256;

#[derive(Debug, Default)]
pub(super) struct Namespaces(BTreeMap<Id, Membership>);

#[derive(Debug)]
struct Membership {
    /// Whom the client's handshake named.
    player: Option<Digest>,
    is_accepted: bool,
}

impl Namespaces {
    /// The most that their names can take.
    pub fn bytes(&self) -> usize {
        self.0.len() * MAX_FIELD_BYTES
    }

    pub fn record_from_client(&mut self, namespace: Id, player: Option<Digest>) {
        // A verdict on an earlier handshake must not pass for one on this.
        let is_contested =
            self.0.get(&namespace).is_some_and(|it| !it.is_accepted && it.player != player);
        if self.0.len() < MAX_NAMESPACES || self.0.contains_key(&namespace) {
            let player = if is_contested { None } else { player };
            self.0.insert(namespace, Membership { player, is_accepted: false });
        }
    }

    pub fn record_from_server(&mut self, namespace: &Id, verdict: Kind) {
        match self.0.get_mut(namespace) {
            Some(membership) if verdict == Kind::Handshake => membership.is_accepted = true,
            _ => drop(self.0.remove(namespace)),
        }
    }

    /// Whether the server has been shown a secret for this namespace, and has not answered yet.
    pub fn is_judging(&self, namespace: &Id) -> bool {
        self.0.get(namespace).is_some_and(|it| !it.is_accepted && it.player.is_some())
    }

    pub fn has_accepted(&self, namespace: &Id, player: Digest) -> bool {
        self.0.get(namespace).is_some_and(|it| it.is_accepted && it.player == Some(player))
    }
}

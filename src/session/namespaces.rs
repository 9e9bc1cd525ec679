//! A Socket.IO server judges a secret once for each namespace, and may let anyone into some. So a
//! player's records are open only to messages in a namespace that has accepted that player.

use std::collections::BTreeMap;

use crate::{
    message::Digest,
    protocol::{Id, Kind, LONGEST_FIELD},
};

/// More than any game joins. Further ones are nobody's.
const MOST_NAMESPACES: usize = 256;

#[derive(Debug, Default)]
pub(super) struct Namespaces(BTreeMap<Id, Standing>);

#[derive(Debug)]
struct Standing {
    /// Whom the client's handshake named.
    player: Option<Digest>,
    is_accepted: bool,
}

impl Namespaces {
    /// What their names take, at most.
    pub fn bytes(&self) -> usize {
        self.0.len() * LONGEST_FIELD
    }

    pub fn hear_client(&mut self, namespace: Id, player: Option<Digest>) {
        // A verdict on an earlier handshake must not pass for one on this.
        let is_contested =
            self.0.get(&namespace).is_some_and(|it| !it.is_accepted && it.player != player);
        if self.0.len() < MOST_NAMESPACES || self.0.contains_key(&namespace) {
            let player = player.filter(|_| !is_contested);
            self.0.insert(namespace, Standing { player, is_accepted: false });
        }
    }

    pub fn hear_server(&mut self, namespace: &Id, verdict: Kind) {
        match self.0.get_mut(namespace) {
            Some(standing) if verdict == Kind::Handshake => standing.is_accepted = true,
            _ => drop(self.0.remove(namespace)),
        }
    }

    /// Whether it has been shown a secret, and has yet to say what it makes of it.
    pub fn is_judging(&self, namespace: &Id) -> bool {
        self.0.get(namespace).is_some_and(|it| !it.is_accepted && it.player.is_some())
    }

    pub fn has_accepted(&self, namespace: &Id, player: Digest) -> bool {
        self.0.get(namespace).is_some_and(|it| it.is_accepted && it.player == Some(player))
    }
}

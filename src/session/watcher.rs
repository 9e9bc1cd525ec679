//! The watcher that a host may give a session, to count its routes and keep their history.

use web_time::Instant;

use super::rules::Matched;
use crate::{
    message::{Digest, PeerEvent, Unprotected},
    protocol::{Codec, Packet},
    rules::Watched,
};

pub trait SessionWatcher: Send + Sync {
    /// Takes what happens on the client's connection.
    fn client_event(&mut self, event: &PeerEvent, now: Instant);

    /// Takes the reason why a rule cannot protect the message that is `received` next.
    fn unprotected(&mut self, reason: Unprotected);

    /// Takes a client's message, and returns a handle if it wants to hear what becomes of it.
    fn received(
        &mut self,
        packet: &Packet,
        route: &Matched,
        player: Option<Digest>,
        codec: &Codec,
        now: Instant,
    ) -> Option<Watched>;

    /// Takes a message as it goes to the server, under the id that the server sees.
    fn sent(&mut self, watched: Watched, packet: &Packet, route: Matched, now: Instant);

    /// Takes a reply or a stream's item from the server, whether or not anyone still waits for it.
    fn replied(&mut self, reply: &Packet, codec: &Codec, now: Instant);

    fn memory_bytes(&self) -> usize;
}

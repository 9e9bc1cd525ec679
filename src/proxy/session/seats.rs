//! Brings a returning solo client to the session that is held for it.

use std::{collections::BTreeMap, sync::Arc};

use futures_util::{StreamExt, stream::FuturesUnordered};
use http::{
    HeaderMap, HeaderValue,
    header::{SEC_WEBSOCKET_EXTENSIONS, SEC_WEBSOCKET_PROTOCOL},
};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::registry::{Mail, Mailbox};
use crate::{
    compression::Agreement,
    message::{Acceptance, Digest, Message},
    proxy::{Client, fleet::Listing},
    transport::{Peer, http::detached},
};

/// More devices than one player has. The newest are asked.
const MOST_CHALLENGED: usize = 4;

/// The sessions that can be held, by their seat (a player and a place) and their number.
#[derive(Default)]
pub(super) struct Seats(Mutex<BTreeMap<(Digest, u64), Arc<Mailbox>>>);

/// A session that is waiting for its client.
pub(super) struct Vacancy {
    mailbox: Arc<Mailbox>,
    subprotocol: Option<HeaderValue>,
    deflate: Option<Agreement>,
}

pub(super) struct Returning {
    pub peer: Box<dyn Peer>,
    pub client: Client,
    /// What it has sent from its login on, if it began on a session of its own.
    pub sent: Option<Message>,
}

/// One session's part in all this.
pub(super) struct Seat {
    taken: Option<Digest>,
    pub listing: Option<Listing>,
    subprotocol: Option<HeaderValue>,
    deflate: Option<Agreement>,
    challengers: Vec<oneshot::Sender<Vacancy>>,
}

impl Seats {
    /// Challenges the sessions in a seat, and gives the first that turns out to be vacant.
    pub fn find_vacancy(&self, seat: Digest) -> impl Future<Output = Option<Vacancy>> + use<> {
        let challenge = |(_, mailbox): (_, &Arc<Mailbox>)| {
            let (vacant, answer) = oneshot::channel();
            mailbox.post(Mail::Challenge(vacant));
            answer
        };
        let seats = self.0.lock();
        let newest = seats.range((seat, 0)..=(seat, u64::MAX)).rev().take(MOST_CHALLENGED);
        let answers: FuturesUnordered<_> = newest.map(challenge).collect();
        async { answers.filter_map(|answer| std::future::ready(answer.ok())).next().await }
    }
}

impl Vacancy {
    pub fn acceptance(&self) -> Acceptance {
        let chosen = self.subprotocol.clone().map(|value| (SEC_WEBSOCKET_PROTOCOL, value));
        let deflate = self.deflate.map(|agreed| (SEC_WEBSOCKET_EXTENSIONS, agreed.header_value()));
        Acceptance { headers: chosen.into_iter().chain(deflate).collect(), terms: None }
    }

    /// If the session has ended meanwhile the client is dropped, and its next try starts afresh.
    pub fn fill(self, returning: Returning) {
        self.mailbox.post(Mail::Return(Box::new(returning)));
    }
}

impl Seat {
    pub fn new(accepted: &HeaderMap) -> Self {
        let subprotocol = accepted.get(SEC_WEBSOCKET_PROTOCOL).map(detached);
        let deflate = Agreement::read(accepted).unwrap_or_default();
        Self { taken: None, listing: None, subprotocol, deflate, challengers: Vec::new() }
    }

    pub fn move_to(
        &mut self,
        seat: Option<Digest>,
        seats: &Seats,
        number: u64,
        mailbox: &Arc<Mailbox>,
    ) {
        let mut seats = seats.0.lock();
        if let Some(old) = std::mem::replace(&mut self.taken, seat) {
            seats.remove(&(old, number));
        }
        seats.extend(seat.map(|seat| ((seat, number), mailbox.clone())));
    }

    pub fn add_challenger(&mut self, challenger: oneshot::Sender<Vacancy>) {
        self.challengers.push(challenger);
    }

    /// Of several challengers the newest is told yes: the others have been given up on.
    pub fn answer_challengers(&mut self, vacant: bool, mailbox: &Arc<Mailbox>) {
        let newest = std::mem::take(&mut self.challengers).into_iter().rfind(|c| !c.is_closed());
        if let Some(challenger) = newest.filter(|_| vacant) {
            let vacancy = Vacancy {
                mailbox: mailbox.clone(),
                subprotocol: self.subprotocol.clone(),
                deflate: self.deflate,
            };
            let _ = challenger.send(vacancy);
        }
    }
}

//! Brings a returning solo client to the session that is held for it.

use std::{collections::BTreeMap, sync::Arc};

use futures_util::{StreamExt, stream::FuturesUnordered};
use http::{
    HeaderMap, HeaderValue,
    header::{SEC_WEBSOCKET_EXTENSIONS, SEC_WEBSOCKET_PROTOCOL},
};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::mailbox::{Mail, Mailbox, ResumeSlot};
use crate::{
    cluster::Registration,
    compression::Agreement,
    message::{Acceptance, Digest},
    net::http::detached,
};

/// This is more devices than one player has. The newest sessions are asked.
const MAX_PROBED: usize = 4;

/// The sessions that can be held, by their resume key (a player and a target) and their number.
#[derive(Default)]
pub(super) struct ResumeIndex(Mutex<BTreeMap<(Digest, u64), Arc<Mailbox>>>);

/// One session's entry in the index.
pub(super) struct Resumable {
    key: Option<Digest>,
    pub registration: Option<Registration>,
    subprotocol: Option<HeaderValue>,
    deflate: Option<Agreement>,
    probes: Vec<oneshot::Sender<ResumeSlot>>,
}

impl ResumeIndex {
    /// Probes the sessions with this key, and gives the first that turns out to have no client.
    pub fn find(&self, key: Digest) -> impl Future<Output = Option<ResumeSlot>> + use<> {
        let probe = |(_, mailbox): (_, &Arc<Mailbox>)| {
            let (answer, answered) = oneshot::channel();
            mailbox.post(Mail::Probe(answer));
            answered
        };
        let index = self.0.lock();
        let newest = index.range((key, 0)..=(key, u64::MAX)).rev().take(MAX_PROBED);
        let answers: FuturesUnordered<_> = newest.map(probe).collect();
        async { answers.filter_map(|answer| std::future::ready(answer.ok())).next().await }
    }
}

impl Resumable {
    pub fn new(accepted: &HeaderMap) -> Self {
        let subprotocol = accepted.get(SEC_WEBSOCKET_PROTOCOL).map(detached);
        let deflate = Agreement::read(accepted).unwrap_or_default();
        Self { key: None, registration: None, subprotocol, deflate, probes: Vec::new() }
    }

    pub fn move_to(
        &mut self,
        key: Option<Digest>,
        index: &ResumeIndex,
        number: u64,
        mailbox: &Arc<Mailbox>,
    ) {
        let mut index = index.0.lock();
        if let Some(old) = std::mem::replace(&mut self.key, key) {
            index.remove(&(old, number));
        }
        if let Some(key) = key {
            index.insert((key, number), mailbox.clone());
        }
    }

    pub fn add_probe(&mut self, answer: oneshot::Sender<ResumeSlot>) {
        self.probes.push(answer);
    }

    /// Of several probes only the newest is told yes, since the client has given up the others.
    pub fn answer_probes(&mut self, vacant: bool, mailbox: &Arc<Mailbox>) {
        let newest = std::mem::take(&mut self.probes).into_iter().rfind(|c| !c.is_closed());
        if vacant && let Some(answer) = newest {
            let chosen = self.subprotocol.clone().map(|value| (SEC_WEBSOCKET_PROTOCOL, value));
            let deflate = self.deflate.map(|it| (SEC_WEBSOCKET_EXTENSIONS, it.header_value()));
            let headers = chosen.into_iter().chain(deflate).collect();
            let acceptance = Acceptance { headers, terms: None };
            let _ = answer.send(ResumeSlot { mailbox: mailbox.clone(), acceptance });
        }
    }
}

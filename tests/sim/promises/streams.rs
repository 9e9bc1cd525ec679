//! Numbered messages, by which a gap, a repeat or a changed byte shows.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    features::Features,
    words::{Method, numbered},
};

pub struct Streams {
    /// The envelopes of pushes that a client has had, and so drops if they come again.
    pub envelopes_seen: BTreeSet<String>,
    features: Features,
    streams: Vec<Stream>,
    /// Moves that a sidecar has reported as given up on, and that nobody has missed yet.
    excuses: u64,
    /// The news that each client connection, named by its moves, last heard from.
    news_of: BTreeMap<usize, usize>,
}

/// The messages of one method from one connection.
struct Stream {
    method: Method,
    account: usize,
    sent: u64,
    received: u64,
}

impl Streams {
    pub fn new(features: Features) -> Self {
        let (envelopes_seen, streams, excuses, news_of) = Default::default();
        Self { envelopes_seen, features, streams, excuses, news_of }
    }

    pub fn open(&mut self, method: Method, account: usize) -> usize {
        self.streams.push(Stream { method, account, sent: 0, received: 0 });
        self.streams.len() - 1
    }

    pub fn next_message(&mut self, name: usize) -> String {
        let stream = &mut self.streams[name];
        stream.sent += 1;
        numbered(stream.method, name, stream.sent)
    }

    /// `account` is that of the connection, if it has one.
    pub fn receive(&mut self, (name, number): (usize, u64), text: &str, account: Option<usize>) {
        let Stream { method, account: owner, received, .. } = self.streams[name];
        assert!(account.is_none_or(|it| it == owner), "promise 5: {account:?} got {text:.40}");
        assert!(text == numbered(method, name, number), "promise 4: {text} was changed");
        assert!(number > received, "promise 3: {text:.40} came after {received}");
        self.miss(name, number - 1);
        self.streams[name].received = number;
    }

    pub fn note_listener(&mut self, moves: usize, pushes: usize) {
        if self.streams[pushes].method == Method::News {
            self.news_of.insert(moves, pushes);
        }
    }

    pub fn excuse_a_move(&mut self) {
        self.excuses += 1;
    }

    pub fn check_moves_arrived(&mut self, moves: usize) {
        self.miss(moves, self.streams[moves].sent);
    }

    pub fn check_news_arrived(&mut self, moves: usize) {
        if let Some(&news) = self.news_of.get(&moves) {
            self.miss(news, self.streams[news].sent);
        }
    }

    /// What has not arrived of the messages up to this one never will.
    fn miss(&mut self, name: usize, last: u64) {
        let Stream { method, received, .. } = self.streams[name];
        let missing = last - received;
        let is_allowed = match method {
            Method::Move if self.features.may_lose_moves() => true,
            Method::Move => {
                self.excuses.checked_sub(missing).map(|left| self.excuses = left).is_some()
            }
            Method::News => self.features.may_lose_news(),
            // Their routes let them be replaced or dropped.
            _ => true,
        };
        assert!(
            missing == 0 || is_allowed,
            "promise 3: {method:?} {name} has a gap after {received}"
        );
    }
}

//! The values in the store that make up the history, and their keys.
//!
//! A *stream* has the rows of one player, account id and configured route, so no other traffic can
//! push them out. Its *head* holds the newest rows, and names the *pages* that hold the others. The
//! *index* of a player or an account id lists its streams. The *totals* count the size of it all.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::row::Row;
use crate::message::Digest;

pub const ROWS_IN_PAGE: usize = 32;
pub const MAX_PAGES: usize = 128;
pub const MAX_LISTED: usize = 1024;

/// The hashes by which a request can be searched for.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Labels {
    pub player: Option<u64>,
    pub account: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Stream {
    pub scope: Digest,
    pub labels: Labels,
    /// The `match` of the route.
    pub route: String,
}

/// The first and the last of some times, in Unix milliseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Span(pub u64, pub u64);

#[derive(Default, Serialize, Deserialize)]
pub struct Head {
    /// Where a row has several versions, here or in pages, the last counts.
    pub rows: Vec<Row>,
    /// The random number of each page and the times of its rows, oldest first.
    pub pages: Vec<(u64, Span)>,
    /// Rows of these times were dropped before they expired.
    pub lost: Option<Span>,
    /// When the stream was last entered in its indexes.
    pub listed: u64,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Index {
    pub streams: Vec<Listing>,
    /// A stream that the index had no room for may have rows of these times.
    pub lost: Option<Span>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Listing {
    pub labels: Labels,
    pub route: String,
    /// The stream may have rows of these times.
    pub span: Span,
    /// A few bits of the hash of the client's address, by which a full index is shared out.
    pub source: u16,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Totals {
    /// When the first process started that kept a history in this store.
    pub since: Option<u64>,
    /// The bytes that expire at each time.
    pub used: Vec<(u64, u64)>,
    /// Rows of these times, of any player, were never stored. The oldest come first.
    pub lost: Vec<Span>,
}

impl Stream {
    pub fn key(&self) -> Digest {
        let Labels { player, account } = self.labels;
        let [player, account] = [player, account].map(|label| label.unwrap_or(0).to_be_bytes());
        Digest::of([b"history head", self.scope.as_ref(), &player, &account, self.route.as_bytes()])
    }

    pub fn page_key(&self, page: u64) -> Digest {
        Digest::of([b"history page", self.key().as_ref(), &page.to_be_bytes()])
    }
}

impl Index {
    pub fn key(scope: Digest, label: u64) -> Digest {
        Digest::of([b"history index", scope.as_ref(), &label.to_be_bytes()])
    }
}

impl Totals {
    pub fn key() -> Digest {
        Digest::of(["history ledger"])
    }
}

impl Span {
    pub fn of<'a>(rows: impl IntoIterator<Item = &'a Row>) -> Option<Self> {
        rows.into_iter().map(|row| Self(row.time, row.time)).reduce(Self::and)
    }

    /// The shortest span that covers both.
    pub fn and(self, other: Self) -> Self {
        Self(self.0.min(other.0), self.1.max(other.1))
    }

    /// The same for spans that may be missing.
    pub fn join(first: Option<Self>, second: Option<Self>) -> Option<Self> {
        first.into_iter().chain(second).reduce(Self::and)
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.0 <= other.1 && other.0 <= self.1
    }
}

pub fn unix_millis(time: SystemTime) -> u64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis() as u64
}

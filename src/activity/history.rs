//! The history of guarded requests, which support searches by a player's token or account id.
//!
//! It is made of ordinary values in the store, and changed only by compare-and-swap, so it needs no
//! schema and any number of processes can write it. `layout` describes the values. A request only
//! puts its row into a `queue`, which the `writer` empties in the background.

mod entry;
mod handle;
mod layout;
mod queue;
mod row;
mod search;
mod words;
mod writer;
mod writers;

pub(super) use self::entry::Entry;
pub use self::{
    handle::History,
    layout::{Labels, Span, unix_millis},
    row::{Delivery, Double, Fate, Row},
    search::{Found, Gap, Query},
    words::{describe_delivery, describe_fate, describe_gap, summarize},
};

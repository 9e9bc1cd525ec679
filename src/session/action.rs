//! What a session asks of its driver, besides moving frames.

#[cfg(doc)]
use super::Session;
use super::{CallKey, LedgerUpdate, OutboxChange, Report, Undelivered};
use crate::message::{Claim, Delivery, Digest, Settlement, Side, Unprotected};

#[derive(Debug)]
pub enum Action {
    /// Claim a record in the store, and pass the result to [`Session::handle_claim`].
    Claim(CallKey, Claim),
    /// The same, but only read the record.
    LookUp(CallKey, Claim),
    /// Read the record once it is no longer running.
    Wait(CallKey, Claim),
    Settle(Claim, Settlement),
    /// Tell the store whether a record's reply has reached the client.
    Delivery(Claim, Delivery),
    /// Update a sequence number in the store, and pass the tickets to [`Session::handle_ledger`].
    Ledger(Box<LedgerUpdate>),
    Outbox(Box<OutboxChange>),
    /// Drop this side's connection. The session goes on.
    Drop(Side),
    /// Connect to the server as at first, and tell [`Session::handle_dial`].
    Dial,
    /// From now on, a returning client that seeks this seat should find this session.
    Seated(Option<Digest>),
    /// Challenge the sessions in this seat. If one is vacant, give it what
    /// [`Session::surrender_client`] returns; if not, call [`Session::handle_no_seat`].
    Seek(Digest),
    /// The answer to [`Session::handle_challenge`].
    Challenged {
        vacant: bool,
    },
    /// A request was queued for another try.
    Resent,
    Report(Report),
    Undelivered(Box<Undelivered>),
    /// A message went on without a rule that was meant for it.
    Unprotected(Unprotected),
}

//! The rules of a route, decided once for messages and for HTTP.
//!
//! A session and an HTTP exchange each find the request's [`Route`], name its records with
//! [`RecordName`]s, and then do what an [`Admission`] tells them. Nothing here does any input or output.

mod admission;
mod deliveries;
mod guards;
pub mod http;
mod identity;
mod players;
mod rate;
mod route;
mod spend;
mod watch;

pub use self::{
    admission::{Admission, Decision, LATE_REPLY_WAIT, RecordName, Step},
    deliveries::{ConnectionEnd, Deliveries, Outage},
    guards::{Guards, Rejection},
    identity::{
        Identity, KeyFetch, MAX_KEY_WAIT, PlayerSource, Presented, SecretPlace, TokenVerifier,
        token_in,
    },
    players::{Player, Players},
    rate::RateCheck,
    route::{
        Dedup, DedupBy, HTTP_KEY_WINDOW, Held, Ignored, KeyRule, OnReturn, OverRate, RateLimit,
        Route, Window,
    },
    spend::{Balances, Spend},
    watch::{ReplyKind, RequestEvent, RequestWatcher, Watched},
};

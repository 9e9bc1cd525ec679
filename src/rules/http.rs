//! What the rules need to know of HTTP: a request's route, its records, and what a reply means.

#[cfg(feature = "server")]
mod content;
#[cfg(feature = "server")]
mod encoding;
#[cfg(feature = "server")]
mod owner;
#[cfg(feature = "server")]
mod reply;
#[cfg(feature = "server")]
mod request;
mod routes;

pub use self::routes::{HttpRules, route_name};
#[cfg(feature = "server")]
pub use self::{
    content::{Content, digest_of_query},
    owner::{RecentKeys, is_per_try},
    reply::{did_not_happen, reply_kind},
    request::{HttpRequest, KeyError, Records},
};

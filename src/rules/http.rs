//! What the rules need to know of HTTP: a request's route, its records, and what a reply means.

mod content;
mod encoding;
mod owner;
mod reply;
mod request;
mod routes;

pub use self::{
    content::{Content, digest_of_query},
    owner::{RecentKeys, is_per_try},
    reply::{did_not_happen, reply_kind},
    request::{HttpRequest, KeyError, Records},
    routes::{HttpRules, route_name},
};

//! What the rules need to know of HTTP: a request's route, its records, and what a reply means.

mod content;
mod encoding;
mod owner;
mod reply;
mod request;
mod routes;

pub use self::{
    owner::RecentKeys,
    reply::did_not_happen,
    request::{HttpRequest, KeyError, Records},
    routes::{HttpRules, route_name},
};

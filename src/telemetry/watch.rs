//! How sessions and HTTP connections get their onlookers. Only `activity` implements these traits,
//! so a build that has no admin port has none of its code.

use std::{net::IpAddr, sync::Arc};

use crate::{
    message::Opening,
    net::http::Body,
    rules::{ConnectionEnd, Watched, http::HttpRequest},
    session::SessionWatcher,
};

pub trait Watchers: Send + Sync {
    /// Returns `None` if the protocol reads no messages.
    fn for_session(
        self: Arc<Self>,
        opening: &Opening,
        address: IpAddr,
    ) -> Option<Box<dyn SessionWatcher>>;

    fn for_http(self: Arc<Self>) -> Arc<dyn HttpWatcher>;
}

/// Follows the plain requests of one client's connection.
pub trait HttpWatcher: Send + Sync {
    /// Takes a request, and gives its body back. `label` is the `match` of its route, if it has one.
    fn received(
        &self,
        request: HttpRequest,
        label: Option<&str>,
        address: IpAddr,
        body: Body,
    ) -> (Watched, Body);

    /// Takes the whole body of a request that can have a record.
    fn body_read(&self, watched: &Watched, request: HttpRequest, body: &[u8]);

    fn connection_ended(&self, end: ConnectionEnd);
}

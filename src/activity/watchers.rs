//! Gives each session and each HTTP connection of a proxy its watcher.

use std::{net::IpAddr, sync::Arc};

use super::{http::Requests, messages::Messages, proxy::Activity};
use crate::{
    message::Opening,
    session::SessionWatcher,
    telemetry::watch::{HttpWatcher, Watchers},
};

impl Watchers for Activity {
    fn for_session(
        self: Arc<Self>,
        opening: &Opening,
        address: IpAddr,
    ) -> Option<Box<dyn SessionWatcher>> {
        let is_read = !self.settings.get().rules.protocol.is_opaque();
        is_read.then(|| Box::new(Messages::new(self, opening, address)) as _)
    }

    fn for_http(self: Arc<Self>) -> Arc<dyn HttpWatcher> {
        Arc::new(Requests::new(self))
    }
}

//! Finds what a socket that comes over a link belongs to: a new session, or one that is polling.

use std::sync::Arc;

use http::{StatusCode, Uri};
use tokio_util::task::TaskTracker;

use crate::{
    carrier::NewChannel,
    config::{self, Live},
    gateway::polling::{self, PollingClients, PollingUpgrade},
    message::{Acceptance, Opening, Problem, Refusal},
    net::Client,
    relay::{self, Opened, SessionContext},
};

pub struct Sockets {
    pub settings: Live<config::Proxy>,
    pub sessions: Arc<SessionContext>,
    pub polling: Arc<PollingClients>,
    pub tasks: TaskTracker,
}

/// What takes a socket once its edge has been told that it is accepted.
pub enum Destination {
    Session(Opened),
    Polling(PollingUpgrade),
}

pub type Verdict = Result<(Acceptance, Destination), Refusal>;

impl Sockets {
    pub async fn open(&self, opening: Opening, client: Client) -> Verdict {
        if let Opening::WebSocket(upgrade) = &opening {
            let (settings, target) = (self.settings.get(), Uri::from(upgrade.target.clone()));
            if upgrade.head_size() > settings.limits.headers {
                let status = StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE;
                return Err(
                    Problem::refused(status, "malformed", "The headers are too large.").into()
                );
            }
            if let Some(identity) = &settings.rules.player
                && let Some(fetch) = identity.fetch_key(&upgrade.target, &upgrade.headers)
            {
                fetch.await;
            }
            if settings.rules.protocol.is_engine_io() && polling::is_upgrade(&target) {
                match self.polling.upgrade_over_link(&target) {
                    Ok((acceptance, upgrade)) => {
                        return Ok((acceptance, Destination::Polling(upgrade)));
                    }
                    Err(refusal) if self.polling.is_guarded() => return Err(refusal),
                    // The server may know the session, if its polling was passed on.
                    Err(_) => {}
                }
            }
        }
        let (acceptance, opened) = relay::open(&self.sessions, opening, client).await?;
        Ok((acceptance, Destination::Session(opened)))
    }

    pub fn answer(&self, channel: NewChannel, verdict: Verdict) {
        match verdict {
            Ok((acceptance, Destination::Session(opened))) => {
                self.tasks.spawn(opened.run(channel.accept(acceptance)));
            }
            Ok((acceptance, Destination::Polling(upgrade))) => {
                let socket = channel.accept(acceptance);
                upgrade.start(async { Some(socket) });
            }
            Err(refusal) => channel.refuse(refusal),
        }
    }
}

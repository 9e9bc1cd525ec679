//! What an origin needs from its proxy.

use std::sync::Arc;

use crate::{
    accept::Acceptor,
    carrier::shared::Channel,
    cluster::Cluster,
    config::{self, Live},
    limits::Memory,
    link::{Hello, OriginLink},
    message::{Acceptance, Opening, Refusal},
    net::{Client, Peer, Ports, Shutdown},
};

pub struct OriginContext {
    pub settings: Live<config::Proxy>,
    pub acceptor: Acceptor,
    pub memory: Arc<Memory>,
    pub cluster: Option<Arc<Cluster>>,
    pub ports: Ports,
    pub shutdown: Shutdown,
    /// This is called for each connection that an edge opens.
    pub on_channel: Box<dyn Fn(NewChannel, Opening, Client) + Send + Sync>,
}

/// The session that a browser's first carrier has opened with its own request.
pub struct FirstSession {
    /// The hello that came in that request.
    pub hello: Hello,
    /// This is called with the session's channel, once the link is made.
    pub start: Box<dyn FnOnce(NewChannel) + Send>,
}

/// A channel whose edge is waiting to hear whether it is accepted.
pub struct NewChannel(pub(super) Channel<OriginLink>);

impl NewChannel {
    pub fn accept(self, acceptance: Acceptance) -> Box<dyn Peer> {
        self.answer(Ok(acceptance));
        Box::new(self.0)
    }

    pub fn refuse(self, refusal: Refusal) {
        self.answer(Err(refusal));
    }

    fn answer(&self, verdict: Result<Acceptance, Refusal>) {
        self.0.link.update(|end| end.answer(self.0.id, verdict));
    }
}

//! Opens and runs WebSocket and TCP sessions, whether they come from a listener or over a link.

mod inspection;
mod meters;
mod records;
mod registry;
mod task;

use std::{sync::Arc, time::Instant};

use self::task::Task;
pub use self::{
    inspection::Snapshot,
    registry::{Command, Sessions},
};
use super::{Client, Service};
use crate::{
    message::{Acceptance, Opening, Refusal},
    session::{Session, Setup},
    transport::Peer,
};

/// A session that the server has accepted, and whose client has yet to hear so.
pub struct Opened(Box<Task>);

pub async fn open(
    service: &Arc<Service>,
    opening: Opening,
    client: Client,
) -> Result<(Acceptance, Opened), Refusal> {
    let (mut acceptance, server) = service.upstream.open(&opening, &client).await?;
    let rules = service.settings().rules.clone();
    let terms = acceptance.terms.take();
    acceptance.terms = client.linked.then(|| rules.terms());
    let setup = Setup {
        rules,
        shared: service.sessions.shared().clone(),
        opening: &opening,
        linked: client.linked,
        terms,
        seed: rand::random(),
    };
    let session = Session::new(setup, Instant::now());
    Ok((acceptance, Opened(Box::new(Task::new(service.clone(), session, server, &client)))))
}

impl Opened {
    /// Runs the session to its end.
    pub async fn run(mut self, client: Box<dyn Peer>) {
        self.0.attach(client);
        std::future::poll_fn(|cx| self.0.poll(cx)).await;
    }
}

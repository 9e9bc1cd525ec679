//! The processes on this machine that an upgrade has replaced, and that still hold sessions.

use std::io::ErrorKind;

use futures_util::{StreamExt, stream::FuturesUnordered};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio_util::sync::CancellationToken;

use super::replica::{Holder, ReplicaAddress};
use crate::{message::Digest, net::Stream};

#[derive(Clone, Serialize, Deserialize)]
pub struct Predecessor {
    pub pid: u32,
    pub(super) address: ReplicaAddress,
    pub(super) admin_name: [u8; 32],
    /// This is cancelled once the process has exited.
    #[serde(skip)]
    pub exited: CancellationToken,
}

/// The oldest comes first.
#[derive(Clone, Default)]
pub struct Predecessors(pub Vec<Predecessor>);

impl Predecessor {
    /// Connects to its admin API, if it has one and answers.
    pub async fn connect_admin(&self) -> Option<Stream> {
        self.ask(Digest(self.admin_name), &Value::Null).await.into_stream()
    }

    async fn ask(&self, name: Digest, client: &Value) -> Holder {
        match self.address.forward(name, client).await {
            Ok(holder) => holder,
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => Holder::Nobody,
            Err(_) if self.exited.is_cancelled() => Holder::Nobody,
            Err(error) => {
                tracing::warn!("cannot reach the replaced process {}: {error}", self.pid);
                Holder::Unsure
            }
        }
    }
}

impl Predecessors {
    pub fn living(&self) -> impl Iterator<Item = &Predecessor> {
        self.0.iter().filter(|process| !process.exited.is_cancelled())
    }

    pub async fn exited(&self) {
        for process in &self.0 {
            process.exited.cancelled().await;
        }
    }

    /// Connects a client to the one that registered `name`.
    pub async fn connect(&self, name: Digest, client: impl Serialize) -> Option<Stream> {
        self.forward(name, &serde_json::to_value(client).ok()?).await.into_stream()
    }

    /// Asks them all, since they are few and near, and so no session needs a record in the store.
    pub(super) async fn forward(&self, name: Digest, client: &Value) -> Holder {
        let mut answers: FuturesUnordered<_> =
            self.living().map(|process| process.ask(name, client)).collect();
        let mut holder = Holder::Nobody;
        while let Some(answer) = answers.next().await {
            match answer {
                Holder::Reached(..) | Holder::Released => return answer,
                Holder::Unsure => holder = answer,
                Holder::Nobody => {}
            }
        }
        holder
    }
}

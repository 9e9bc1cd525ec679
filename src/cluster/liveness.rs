//! Notices a replica whose machine has vanished, which a quiet connection to it would not show.

use std::{collections::HashMap, io::ErrorKind, time::Duration};

use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared, WeakShared},
};
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use super::replica::ReplicaAddress;

const PROBE_EVERY: Duration = Duration::from_secs(1);
const MAX_SILENCE: Duration = Duration::from_secs(4);

/// Becomes ready once a replica has stopped answering.
pub type ReplicaLost = Shared<BoxFuture<'static, ()>>;

/// All who watch one replica share its probes, which are found here by the replica's id.
#[derive(Default)]
pub struct LivenessProbes(Mutex<HashMap<u128, WeakShared<BoxFuture<'static, ()>>>>);

impl LivenessProbes {
    pub fn watch(&self, replica: ReplicaAddress) -> ReplicaLost {
        let mut probes = self.0.lock();
        probes.retain(|_, lost| lost.upgrade().is_some_and(|lost| lost.peek().is_none()));
        if let Some(lost) = probes.get(&replica.owner).and_then(WeakShared::upgrade) {
            return lost;
        }
        let (owner, lost) = (replica.owner, probe(replica).boxed().shared());
        probes.extend(lost.downgrade().map(|weak| (owner, weak)));
        lost
    }
}

async fn probe(replica: ReplicaAddress) {
    let answer = async || loop {
        sleep(PROBE_EVERY).await;
        match replica.connect().await.map_err(|error| error.kind()) {
            // A replica that is short of descriptors hangs up on newcomers, and serves the rest.
            Ok(_) | Err(ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset) => return,
            Err(_) => {}
        }
    };
    while timeout(PROBE_EVERY + MAX_SILENCE, answer()).await.is_ok() {}
}

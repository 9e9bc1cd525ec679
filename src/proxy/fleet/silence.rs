//! Notices a replica whose machine has vanished, which a quiet connection to it would not show.

use std::{io::ErrorKind, time::Duration};

use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use tokio::time::{sleep, timeout};

use super::{Card, Fleet};

const PROBE_EVERY: Duration = Duration::from_secs(1);
const LONGEST_SILENCE: Duration = Duration::from_secs(4);

/// Ready once a replica has stopped answering. All who wait for one share its probes.
pub type Silence = Shared<BoxFuture<'static, ()>>;

impl Fleet {
    pub fn silence_of(&self, card: Card) -> Silence {
        let mut watched = self.watched.lock();
        watched.retain(|_, silence| silence.upgrade().is_some_and(|it| it.peek().is_none()));
        watched.get(&card.owner).and_then(|silence| silence.upgrade()).unwrap_or_else(|| {
            let (owner, silence) = (card.owner, probe(card).boxed().shared());
            watched.extend(silence.downgrade().map(|weak| (owner, weak)));
            silence
        })
    }
}

async fn probe(card: Card) {
    let answer = async || loop {
        sleep(PROBE_EVERY).await;
        match card.connect().await.map_err(|error| error.kind()) {
            // A replica that is short of descriptors hangs up on newcomers, and serves the rest.
            Ok(_) | Err(ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset) => return,
            Err(_) => {}
        }
    };
    while timeout(PROBE_EVERY + LONGEST_SILENCE, answer()).await.is_ok() {}
}

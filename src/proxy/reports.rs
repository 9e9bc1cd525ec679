//! Dead letters: a line of JSON for each request that ended `unknown` and each message given up on,
//! so that support can find out what happened to a purchase.

mod file;
mod letter;
mod tally;
mod webhook;

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use metrics::counter;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio_util::task::{TaskTracker, task_tracker::TaskTrackerToken};

pub use self::letter::DeadLetter;
use self::tally::Tally;
use crate::{
    config,
    message::{Digest, Failure, Outcome, Side},
    session::{LONGEST_PAYLOAD, Report, Undelivered, Verdict},
    transport::tls::TlsError,
};

/// Bytes of letters that may wait for the file, and again for the webhook.
const BACKLOG: usize = 32 << 20;
/// Lost messages are counted for this long before their letters are written.
const TALLY_TIME: Duration = Duration::from_secs(1);

pub struct Reports {
    pub has_payloads: bool,
    tally: Mutex<Tally>,
    outlets: Vec<Outlet>,
    unposted: TaskTracker,
}

/// Lost messages can come in floods. They get half of each queue and file, so that they never push
/// out the letter of a purchase.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Priority {
    High,
    Low,
}

/// A queue that is bounded in bytes, before the file or the webhook.
struct Outlet {
    name: &'static str,
    room: Arc<Semaphore>,
    lines: mpsc::UnboundedSender<Line>,
}

/// Dropping it counts as delivery.
struct Line {
    json: Bytes,
    priority: Priority,
    _place: (OwnedSemaphorePermit, TaskTrackerToken),
}

impl Reports {
    pub fn start(settings: &config::Reports) -> Result<Self, TlsError> {
        let (outlet, lines) = Outlet::new("file");
        tokio::spawn(file::write(settings.file.clone(), lines));
        let mut outlets = vec![outlet];
        if let Some(url) = &settings.webhook {
            let (outlet, lines) = Outlet::new("webhook");
            tokio::spawn(webhook::Webhook::new(url)?.post(lines));
            outlets.push(outlet);
        }
        let (tally, unposted) = Default::default();
        Ok(Self { has_payloads: settings.payloads, tally, outlets, unposted })
    }

    /// Files a session's report if it is a dead letter.
    pub fn consider(self: &Arc<Self>, player: Option<Digest>, report: &Report) {
        let Verdict::Failed(Failure { cause, outcome }) = report.verdict else { return };
        let letter = DeadLetter {
            player,
            route: report.route.label(),
            id: None,
            reason: cause.label(),
            outcome,
            elapsed: report.elapsed,
            tries: report.tries,
            payload: report.payload.as_deref(),
        };
        match (&report.address, outcome) {
            (None, _) => self.count(Side::Server, letter),
            (Some(to), Outcome::Unknown) => self.file(DeadLetter {
                route: &String::from_utf8_lossy(to.route()),
                id: Some(&to.id().to_string()),
                ..letter
            }),
            // The client has been told that it did not run.
            (Some(_), Outcome::NotExecuted) => {}
        }
    }

    pub fn undelivered(self: &Arc<Self>, player: Option<Digest>, lost: &Undelivered) {
        let elapsed = lost.since.map(|since| since.elapsed()).unwrap_or_default();
        for packet in &lost.packets {
            let (route, bytes) = (String::from_utf8_lossy(packet.route()), &packet.message.bytes);
            let id = packet.id.as_ref().map(ToString::to_string);
            let letter = DeadLetter {
                player,
                route: &route,
                id: id.as_deref(),
                reason: lost.reason,
                outcome: lost.outcome,
                elapsed,
                tries: (lost.outcome == Outcome::Unknown).into(),
                payload: self.has_payloads.then(|| &bytes[..bytes.len().min(LONGEST_PAYLOAD)]),
            };
            self.count(lost.to, letter);
        }
    }

    /// Writes a letter of its own. Never blocks.
    pub fn file(&self, mut letter: DeadLetter) {
        letter.payload.take_if(|_| !self.has_payloads);
        self.post(&letter.to_json(), Priority::High);
    }

    /// Waits until every letter is delivered. Call it before exiting, under a deadline.
    pub async fn flush(&self) {
        self.post_tally();
        self.unposted.close();
        self.unposted.wait().await;
    }

    fn count(self: &Arc<Self>, to: Side, letter: DeadLetter) {
        let mut tally = self.tally.lock();
        if tally.is_empty() {
            let reports = self.clone();
            tokio::spawn(async move {
                tokio::time::sleep(TALLY_TIME).await;
                reports.post_tally();
            });
        }
        tally.add(to, letter);
    }

    fn post_tally(&self) {
        let tally = std::mem::take(&mut *self.tally.lock());
        tally.into_letters().for_each(|letter| self.post(&letter, Priority::Low));
    }

    fn post(&self, letter: &Value, priority: Priority) {
        counter!("tideover_dead_letters_total").increment(1);
        let json = Bytes::from(letter.to_string());
        for outlet in &self.outlets {
            let Some(room) = outlet.reserve(json.len(), priority) else {
                count_lost(outlet.name);
                continue;
            };
            let line = Line { json: json.clone(), priority, _place: (room, self.unposted.token()) };
            drop(outlet.lines.send(line));
        }
    }
}

impl Outlet {
    fn new(name: &'static str) -> (Self, mpsc::UnboundedReceiver<Line>) {
        let (lines, queue) = mpsc::unbounded_channel();
        (Self { name, room: Arc::new(Semaphore::new(BACKLOG)), lines }, queue)
    }

    fn reserve(&self, bytes: usize, priority: Priority) -> Option<OwnedSemaphorePermit> {
        if priority == Priority::Low && self.room.available_permits() < BACKLOG / 2 {
            return None;
        }
        self.room.clone().try_acquire_many_owned(bytes.min(BACKLOG) as u32).ok()
    }
}

fn count_lost(outlet: &'static str) {
    counter!("tideover_dead_letters_lost_total", "outlet" => outlet).increment(1);
}

//! Dead letters: a line of JSON for each request that ended `unknown` and each message given up on,
//! so that support can find out what happened to a purchase.

mod file;
mod webhook;

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use data_encoding::HEXLOWER;
use metrics::counter;
use serde_json::json;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio_util::task::{TaskTracker, task_tracker::TaskTrackerToken};

use crate::{
    config,
    message::{Cause, Digest, Failure, Outcome},
    protocol::Packet,
    session::{Report, Verdict},
    transport::tls::TlsError,
};

/// Bytes of letters that may wait for the file, and again for the webhook.
const BACKLOG: usize = 32 << 20;
/// Clients choose routes and ids, so a letter keeps only this many characters of each.
const LONGEST_NAME: usize = 256;

pub struct DeadLetter<'a> {
    pub player: Option<Digest>,
    pub route: &'a str,
    /// `None` for a message that expects no answer.
    pub id: Option<&'a str>,
    pub reason: &'a str,
    pub outcome: Outcome,
    pub elapsed: Duration,
    pub tries: u32,
    pub payload: Option<&'a [u8]>,
}

pub struct Reports {
    pub has_payloads: bool,
    outlets: Vec<Outlet>,
    undelivered: TaskTracker,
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
        Ok(Self { has_payloads: settings.payloads, outlets, undelivered: TaskTracker::new() })
    }

    /// Files a session's report if it is a dead letter.
    pub fn consider(&self, player: Option<Digest>, report: &Report) {
        let Verdict::Failed(Failure { cause, outcome }) = report.verdict else { return };
        // A request that did not run has been told so, and a drop for its rate was asked for.
        let is_dead = match report.address {
            Some(_) => outcome == Outcome::Unknown,
            None => cause != Cause::RateLimited,
        };
        if !is_dead {
            return;
        }
        let address = report.address.as_ref();
        self.file(DeadLetter {
            player,
            route: &address
                .map_or(report.route.label().into(), |to| String::from_utf8_lossy(to.route())),
            id: address.map(|to| to.id().to_string()).as_deref(),
            reason: cause.label(),
            outcome,
            elapsed: report.elapsed,
            tries: report.tries,
            payload: report.payload.as_deref(),
        });
    }

    /// Files a notification that the server never got.
    pub fn undelivered(&self, player: Option<Digest>, notification: &Packet) {
        self.file(DeadLetter {
            player,
            route: &String::from_utf8_lossy(notification.route()),
            id: None,
            reason: Cause::UpstreamUnavailable.label(),
            outcome: Outcome::NotExecuted,
            elapsed: Duration::ZERO,
            tries: 0,
            payload: Some(&notification.message.bytes),
        });
    }

    /// Never blocks.
    pub fn file(&self, letter: DeadLetter) {
        counter!("tideover_dead_letters_total").increment(1);
        let json = Bytes::from(letter.to_json(self.has_payloads).to_string());
        for outlet in &self.outlets {
            match outlet.room.clone().try_acquire_many_owned(json.len().min(BACKLOG) as u32) {
                Ok(room) => {
                    drop(outlet.lines.send(Line {
                        json: json.clone(),
                        _place: (room, self.undelivered.token()),
                    }))
                }
                Err(_) => count_lost(outlet.name),
            }
        }
    }

    /// Waits until every letter is delivered. Call it before exiting, under a deadline.
    pub async fn flush(&self) {
        self.undelivered.close();
        self.undelivered.wait().await;
    }
}

impl Outlet {
    fn new(name: &'static str) -> (Self, mpsc::UnboundedReceiver<Line>) {
        let (lines, queue) = mpsc::unbounded_channel();
        (Self { name, room: Arc::new(Semaphore::new(BACKLOG)), lines }, queue)
    }
}

impl DeadLetter<'_> {
    fn to_json(&self, with_payload: bool) -> serde_json::Value {
        let now = SystemTime::now();
        let time = |at| humantime::format_rfc3339_millis(at).to_string();
        let cut = |name: &str| name.chars().take(LONGEST_NAME).collect::<String>();
        let mut json = json!({
            "player": self.player.map(|player| player.to_string()),
            "route": cut(self.route),
            "id": self.id.map(cut),
            "reason": self.reason,
            "outcome": self.outcome.label(),
            "started": time(now - self.elapsed),
            "ended": time(now),
            "tries": self.tries,
        });
        match self
            .payload
            .filter(|_| with_payload)
            .map(|payload| (payload, str::from_utf8(payload)))
        {
            Some((_, Ok(text))) => json["payload"] = text.into(),
            Some((bytes, Err(_))) => json["payload_hex"] = HEXLOWER.encode(bytes).into(),
            None => {}
        }
        json
    }
}

fn count_lost(outlet: &'static str) {
    counter!("tideover_dead_letters_lost_total", "outlet" => outlet).increment(1);
}

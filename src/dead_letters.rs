//! Dead letters: a line of JSON for each request that ended `unknown` and each message given up on,
//! so that support can find out what happened to a purchase.

mod allowance;
mod file;
mod letter;
mod outlet;
mod tally;
mod webhook;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::mpsc;
use tokio_util::task::TaskTracker;

pub use self::letter::DeadLetter;
use self::{
    allowance::Allowances,
    outlet::{Line, Outlet, Priority},
    tally::Tally,
};
use crate::{
    config,
    limits::{Account, Memory},
    message::{Failure, Outcome, Side},
    net::tls::TlsError,
    session::{MAX_PAYLOAD, Report, Undelivered, Verdict},
    telemetry::metrics,
};

/// This many bytes of letters may wait for the file, and again for the webhook. A small `memory` gets
/// smaller queues.
const BACKLOG: usize = 32 << 20;
const MIN_BACKLOG: usize = 256 << 10;
/// Lost messages are counted for this long before their letters are written.
const TALLY_TIME: Duration = Duration::from_secs(1);

pub struct DeadLetters {
    pub has_payloads: bool,
    /// A payload goes to the log only if the operator has named no other place for it.
    logs_payloads: bool,
    memory: Arc<Memory>,
    allowances: Mutex<Allowances>,
    tally: Mutex<Tally>,
    outlets: Vec<Outlet>,
    unposted: TaskTracker,
}

impl DeadLetters {
    pub fn start(settings: &config::Reports, memory: &Arc<Memory>) -> Result<Self, TlsError> {
        let capacity = (memory.limit() / 16).clamp(MIN_BACKLOG, BACKLOG);
        let (lines, queue) = mpsc::unbounded_channel();
        tokio::spawn(file::write(settings.file.clone(), queue));
        let mut outlets = vec![Outlet::new("file", capacity, [lines.clone(), lines])];
        if let Some(url) = &settings.webhook {
            // Each priority is posted separately, so that a purchase never waits behind a flood.
            let webhook = webhook::Webhook::new(url)?;
            let senders = [webhook.clone(), webhook].map(|webhook| {
                let (lines, queue) = mpsc::unbounded_channel();
                tokio::spawn(webhook.post(queue));
                lines
            });
            outlets.push(Outlet::new("webhook", capacity, senders));
        }
        Ok(Self {
            has_payloads: settings.payloads,
            logs_payloads: settings.file.is_none() && settings.webhook.is_none(),
            memory: memory.clone(),
            allowances: Mutex::new(Allowances::new(Instant::now())),
            tally: Mutex::default(),
            outlets,
            unposted: TaskTracker::new(),
        })
    }

    /// Files a session's report if it is a dead letter.
    pub fn consider(self: &Arc<Self>, account: Account, report: &Report) {
        let Verdict::Failed(Failure { cause, outcome }) = report.verdict else { return };
        let letter = DeadLetter {
            player: account.player,
            address: Some(account.address),
            http_label: None,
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

    pub fn undelivered(self: &Arc<Self>, account: Account, lost: &Undelivered) {
        let elapsed = lost.since.map(|since| since.elapsed()).unwrap_or_default();
        for packet in &lost.packets {
            let (route, bytes) = (String::from_utf8_lossy(packet.route()), &packet.message.bytes);
            let id = packet.id.as_ref().map(ToString::to_string);
            let letter = DeadLetter {
                player: account.player,
                address: Some(account.address),
                http_label: None,
                route: &route,
                id: id.as_deref(),
                reason: lost.reason,
                outcome: lost.outcome,
                elapsed,
                tries: (lost.outcome == Outcome::Unknown).into(),
                payload: self.has_payloads.then(|| &bytes[..bytes.len().min(MAX_PAYLOAD)]),
            };
            self.count(lost.to, letter);
        }
    }

    /// Files a letter that is not merged with others. It never blocks.
    pub fn file(&self, mut letter: DeadLetter) {
        if !self.has_payloads {
            letter.payload = None;
        }
        let json = letter.to_json().to_string();
        let is_allowed = self.allowances.lock().spend(&letter, json.len(), Instant::now());
        let priority = if is_allowed { Priority::High } else { Priority::Low };
        self.post(json, letter.to_json_for_log(), priority);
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
            let letters = self.clone();
            tokio::spawn(async move {
                tokio::time::sleep(TALLY_TIME).await;
                letters.post_tally();
            });
        }
        tally.add(to, letter);
    }

    fn post_tally(&self) {
        let tally = std::mem::take(&mut *self.tally.lock());
        for letter in tally.into_letters() {
            self.post(letter.to_string(), letter, Priority::Low);
        }
    }

    fn post(&self, json: String, mut for_log: Value, priority: Priority) {
        metrics::dead_letters().increment(1);
        if !self.logs_payloads
            && let Some(fields) = for_log.as_object_mut()
        {
            fields.retain(|name, _| !name.starts_with("payload"));
        }
        let (json, for_log) = (Bytes::from(json), for_log.to_string());
        let charge = self.memory.charge_shared(json.len() + for_log.len());
        let line =
            Arc::new(Line { json, for_log, priority, _pending: (self.unposted.token(), charge) });
        for outlet in &self.outlets {
            outlet.push(&line);
        }
    }
}

//! Mirrors a session's durable outbox in the store. The task outlives the session until its last
//! changes are written.

mod reminders;

use std::{
    collections::BTreeSet,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use bytes::Bytes;
use data_encoding::BASE64;
use futures_util::{FutureExt, StreamExt, stream};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;
use tokio_util::task::TaskTracker;

use self::reminders::{Reminder, Reminders};
use super::{
    mailbox::{Mail, Mailbox},
    rule_state::RuleState,
};
use crate::{
    config::{self, Live},
    dead_letters::{DeadLetter, DeadLetters},
    limits::{Account, Charge, Memory},
    message::{Digest, Outcome},
    net::Shutdown,
    protocol::Codec,
    session::{DurableMessage, OutboxChange},
    store::{Store, StoreError, Swap, json},
};

const SWEEP_INTERVAL: Duration = Duration::from_secs(5);
const LISTS_AT_ONCE: usize = 32;
const RETRY: Duration = Duration::from_millis(500);
/// How long an ended session's changes wait for a store that is away.
const STORE_TIMEOUT: Duration = Duration::from_secs(20);
/// How long expired messages stay, for a sidecar to come and file them.
const GRACE: Duration = Duration::from_secs(7 * 24 * 3600);
/// An outbox is looked at this long after a message is added. Most are acked by then, and their
/// reminder is removed. Later messages share it for the first half of that time.
const FIRST_SWEEP: Duration = Duration::from_secs(10);

/// The changes are drained between writes. The session bounds what it keeps.
pub(super) type Changes = mpsc::UnboundedSender<OutboxChange>;

#[derive(Clone, Serialize, Deserialize)]
struct Stored {
    id: u64,
    kept: SystemTime,
    expires: SystemTime,
    route: String,
    request_id: Option<String>,
    base64: String,
}

struct Mirror {
    outboxes: Arc<Outboxes>,
    key: Digest,
    player: Digest,
    store: Store,
    /// The session's client, unless this mirror only looks for expired messages.
    address: Option<SocketAddr>,
    charge: Charge,
    reminded: Option<Instant>,
    /// What the store held when it was last asked.
    last_seen: Option<Bytes>,
    added: Vec<Stored>,
    /// How many of `added` a write may have stored already.
    tried: usize,
    removed: BTreeSet<u64>,
}

/// The durable outboxes of one proxy.
pub(super) struct Outboxes {
    store: Store,
    reminders: Reminders,
    dead_letters: Arc<DeadLetters>,
    memory: Arc<Memory>,
    tasks: TaskTracker,
}

impl Outboxes {
    /// Starts the outboxes, and a task that files expired messages until they are dropped.
    pub fn start(
        settings: &Live<config::Proxy>,
        rules: &RuleState,
        dead_letters: Arc<DeadLetters>,
        memory: &Arc<Memory>,
        shutdown: &Shutdown,
    ) -> Arc<Self> {
        let (store, tasks) = (rules.store.clone(), shutdown.tasks.clone());
        let reminders = Reminders { store: store.clone(), scope: rules.shared.scope };
        let outboxes =
            Arc::new(Self { store, reminders, dead_letters, memory: memory.clone(), tasks });
        let (weak, settings) = (Arc::downgrade(&outboxes), settings.clone());
        tokio::spawn(async move {
            while let Some(outboxes) = weak.upgrade() {
                if settings.get().rules.has_durable_route() {
                    // What the store fails at now is still due next time.
                    let file = |list| outboxes.clone().file_expired(list).map(drop);
                    stream::iter(0..=u8::MAX).for_each_concurrent(LISTS_AT_ONCE, file).await;
                }
                drop(outboxes);
                tokio::time::sleep(SWEEP_INTERVAL).await;
            }
        });
        outboxes
    }

    /// Loads an outbox for the session behind `mailbox`, and then takes its changes.
    pub fn open(
        self: &Arc<Self>,
        key: Digest,
        player: Digest,
        address: SocketAddr,
        mailbox: Arc<Mailbox>,
    ) -> Changes {
        let (changes, queue) = mpsc::unbounded_channel();
        let mirror = Mirror {
            store: self.store.charged_to(Account::new(address, Some(player))),
            address: Some(address),
            charge: self.memory.charge(address.ip(), 0),
            ..Mirror::new(self, key, player)
        };
        self.tasks.spawn(mirror.run(queue, mailbox));
        changes
    }

    async fn file_expired(self: Arc<Self>, list: u8) -> Result<(), StoreError> {
        let mut done = Vec::new();
        for reminder in self.reminders.due(list).await? {
            if let Ok(live) = Mirror::new(&self, reminder.outbox, reminder.player).write().await {
                done.push((reminder, live.iter().map(|stored| stored.expires).min()));
            }
        }
        if done.is_empty() { Ok(()) } else { self.reminders.advance(list, &done).await }
    }
}

impl Mirror {
    fn new(outboxes: &Arc<Outboxes>, key: Digest, player: Digest) -> Self {
        let (store, charge) = (outboxes.store.clone(), outboxes.memory.charge_shared(0));
        Self {
            outboxes: outboxes.clone(),
            key,
            player,
            store,
            address: None,
            charge,
            reminded: None,
            last_seen: None,
            added: Vec::new(),
            tried: 0,
            removed: BTreeSet::new(),
        }
    }

    async fn run(
        mut self,
        mut queue: mpsc::UnboundedReceiver<OutboxChange>,
        mailbox: Arc<Mailbox>,
    ) {
        loop {
            let messages = self
                .write()
                .await
                .ok()
                .map(|stored| stored.into_iter().filter_map(Stored::into_message).collect());
            let is_loaded = messages.is_some();
            if queue.is_closed() {
                return;
            }
            mailbox.post(Mail::Outbox(self.key, messages));
            if is_loaded {
                break;
            }
            tokio::time::sleep(RETRY).await;
        }
        while let Some(change) = queue.recv().await {
            self.note(change);
            self.catch_up(&mut queue).await;
        }
    }

    async fn catch_up(&mut self, queue: &mut mpsc::UnboundedReceiver<OutboxChange>) {
        let mut ended: Option<Instant> = None;
        loop {
            while let Ok(change) = queue.try_recv() {
                self.note(change);
            }
            if (self.added.is_empty() && self.removed.is_empty()) || self.write().await.is_ok() {
                return;
            }
            if queue.is_closed() && ended.get_or_insert_with(Instant::now).elapsed() > STORE_TIMEOUT
            {
                for lost in &self.added {
                    self.give_up(lost, "store_unavailable");
                }
                return;
            }
            tokio::time::sleep(RETRY).await;
        }
    }

    fn note(&mut self, change: OutboxChange) {
        match change {
            OutboxChange::Open(_) => {}
            OutboxChange::Add(DurableMessage { id, saved, time_left }, route, request_id) => {
                let (kept, base64) = (SystemTime::now(), BASE64.encode(&saved));
                self.added.push(Stored {
                    id,
                    kept,
                    expires: kept + time_left,
                    route,
                    request_id,
                    base64,
                });
            }
            OutboxChange::Remove(id) => {
                let position = self.added.iter().position(|stored| stored.id == id);
                // A message that is acked before any write costs the store nothing.
                if position.is_none_or(|position| position < self.tried) {
                    self.removed.insert(id);
                }
                if let Some(position) = position {
                    self.tried -= usize::from(position < self.tried);
                    self.added.remove(position);
                }
            }
        }
    }

    /// Applies the changes to the stored outbox, which another device may change too, and gives it.
    async fn write(&mut self) -> Result<Vec<Stored>, StoreError> {
        if !self.added.is_empty() && self.reminded.is_none_or(|at| at.elapsed() > FIRST_SWEEP / 2) {
            let (now, due) = (Instant::now(), SystemTime::now() + FIRST_SWEEP);
            self.outboxes
                .reminders
                .set(Reminder { outbox: self.key, player: self.player, due })
                .await?;
            self.reminded = Some(now);
        }
        self.tried = self.added.len();
        loop {
            let mut all = decode(self.last_seen.as_deref())?;
            let rewritten: BTreeSet<_> = self.added.iter().map(|stored| stored.id).collect();
            all.retain(|stored| {
                !self.removed.contains(&stored.id) && !rewritten.contains(&stored.id)
            });
            all.extend(self.added.iter().cloned());
            let now = SystemTime::now();
            let (live, expired): (Vec<_>, Vec<_>) =
                all.into_iter().partition(|stored| now < stored.expires);
            let longest =
                live.iter().filter_map(|stored| stored.expires.duration_since(now).ok()).max();
            let value = longest.map(|_| json::encode(&live));
            self.charge.set(3 * value.as_ref().map_or(0, Bytes::len));
            let ttl = longest.unwrap_or_default() + GRACE;
            match self.store.swap(self.key, self.last_seen.clone(), value.clone(), ttl).await? {
                Swap::Found(other) => self.last_seen = other,
                Swap::Done => {
                    for stored in &expired {
                        self.give_up(stored, "expired");
                    }
                    self.charge.set(value.as_ref().map_or(0, Bytes::len));
                    self.last_seen = value;
                    self.added = Vec::new();
                    self.tried = 0;
                    self.removed.clear();
                    return Ok(live);
                }
            }
        }
    }

    fn give_up(&self, stored: &Stored, reason: &str) {
        let saved = BASE64.decode(stored.base64.as_bytes()).unwrap_or_default();
        self.outboxes.dead_letters.file(DeadLetter {
            player: Some(self.player),
            address: self.address,
            http_label: None,
            route: &stored.route,
            id: stored.request_id.as_deref(),
            reason,
            outcome: Outcome::Unknown,
            elapsed: stored.kept.elapsed().unwrap_or_default(),
            tries: 0,
            payload: Codec::saved_messages(saved.into())
                .and_then(|all| all.into_iter().next())
                .map(|first| first.bytes)
                .as_deref(),
        });
    }
}

impl Stored {
    fn into_message(self) -> Option<DurableMessage> {
        let saved = BASE64.decode(self.base64.as_bytes()).ok()?.into();
        Some(DurableMessage {
            id: self.id,
            saved,
            time_left: self.expires.duration_since(SystemTime::now()).ok()?,
        })
    }
}

fn decode(bytes: Option<&[u8]>) -> Result<Vec<Stored>, StoreError> {
    let outbox = bytes.map_or(Some(Vec::new()), json::decode);
    outbox.ok_or_else(|| StoreError::Unavailable("an outbox was written by another version".into()))
}

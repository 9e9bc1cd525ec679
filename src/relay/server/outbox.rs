//! Mirrors a session's durable outbox in the store. The task outlives the session until its last
//! changes are written.

mod reminders;

use std::{
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use bytes::Bytes;
use futures_util::{FutureExt, StreamExt, stream};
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
    host::{MergedOutbox, OutboxEdits, StoredMessage},
    limits::{Account, Charge, Memory},
    message::{Digest, Outcome},
    net::Shutdown,
    protocol::Codec,
    session::OutboxChange,
    store::{Store, StoreError, Swap, json},
};

const SWEEP_INTERVAL: Duration = Duration::from_secs(5);
const LISTS_AT_ONCE: usize = 32;
const RETRY: Duration = Duration::from_millis(500);
/// How long an ended session's changes wait for a store that is away.
const STORE_TIMEOUT: Duration = Duration::from_secs(20);
/// An outbox is looked at this long after a message is added. Most are acked by then, and their
/// reminder is removed. Later messages share it for the first half of that time.
const FIRST_SWEEP: Duration = Duration::from_secs(10);

/// The changes are drained between writes. The session bounds what it keeps.
pub(super) type Changes = mpsc::UnboundedSender<OutboxChange>;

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
    edits: OutboxEdits,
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
            edits: OutboxEdits::default(),
        }
    }

    async fn run(
        mut self,
        mut queue: mpsc::UnboundedReceiver<OutboxChange>,
        mailbox: Arc<Mailbox>,
    ) {
        loop {
            let (stored, now) = (self.write().await.ok(), SystemTime::now());
            let messages =
                stored.map(|all| all.iter().filter_map(|stored| stored.to_durable(now)).collect());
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
            self.edits.note(change, SystemTime::now());
            self.catch_up(&mut queue).await;
        }
    }

    async fn catch_up(&mut self, queue: &mut mpsc::UnboundedReceiver<OutboxChange>) {
        let mut ended: Option<Instant> = None;
        loop {
            while let Ok(change) = queue.try_recv() {
                self.edits.note(change, SystemTime::now());
            }
            if self.edits.is_empty() || self.write().await.is_ok() {
                return;
            }
            if queue.is_closed() && ended.get_or_insert_with(Instant::now).elapsed() > STORE_TIMEOUT
            {
                for lost in self.edits.added() {
                    self.give_up(lost, "store_unavailable");
                }
                return;
            }
            tokio::time::sleep(RETRY).await;
        }
    }

    /// Applies the changes to the stored outbox, which another device may change too, and gives it.
    async fn write(&mut self) -> Result<Vec<StoredMessage>, StoreError> {
        let has_reminder = self.reminded.is_some_and(|at| at.elapsed() <= FIRST_SWEEP / 2);
        if !self.edits.added().is_empty() && !has_reminder {
            let (now, due) = (Instant::now(), SystemTime::now() + FIRST_SWEEP);
            self.outboxes
                .reminders
                .set(Reminder { outbox: self.key, player: self.player, due })
                .await?;
            self.reminded = Some(now);
        }
        loop {
            let stored = decode(self.last_seen.as_deref())?;
            let MergedOutbox { live, expired, lifetime } =
                self.edits.merge_into(stored, SystemTime::now());
            let value = (!live.is_empty()).then(|| json::encode(&live));
            self.charge.set(3 * value.as_ref().map_or(0, Bytes::len));
            match self.store.swap(self.key, self.last_seen.clone(), value.clone(), lifetime).await?
            {
                Swap::Found(other) => self.last_seen = other,
                Swap::Done => {
                    for stored in &expired {
                        self.give_up(stored, "expired");
                    }
                    self.charge.set(value.as_ref().map_or(0, Bytes::len));
                    self.last_seen = value;
                    self.edits = OutboxEdits::default();
                    return Ok(live);
                }
            }
        }
    }

    fn give_up(&self, stored: &StoredMessage, reason: &str) {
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
            payload: stored
                .saved()
                .and_then(Codec::saved_messages)
                .and_then(|all| all.into_iter().next())
                .map(|first| first.bytes)
                .as_deref(),
        });
    }
}

fn decode(bytes: Option<&[u8]>) -> Result<Vec<StoredMessage>, StoreError> {
    let outbox = bytes.map_or(Some(Vec::new()), json::decode);
    outbox.ok_or_else(|| StoreError::Unavailable("an outbox was written by another version".into()))
}

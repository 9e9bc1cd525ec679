//! Where a new carrier finds its link at the origin.

use std::{collections::BTreeMap, time::Duration};

use web_time::Instant;

use super::{Features, Hello, Limits, OriginLink, Secret, greeting::Welcome};
use crate::message::Digest;

/// How long a link that has ended is remembered, at least. Past this many, the time is cut short.
const MEMORY: Duration = Duration::from_secs(10);
const MAX_ENDED: usize = 100_000;
/// An edge waits this long for a link by default.
const MAX_OPENING_TIME: Duration = Duration::from_secs(60);

/// What a new link is made from.
#[derive(Clone, Copy, Debug)]
pub struct LinkParams {
    /// Has to be unguessable.
    pub secret: Secret,
    pub seed: u64,
    pub limits: Limits,
    pub hold: Duration,
}

/// An origin's links, each held as a `T`.
#[derive(Debug)]
pub struct Directory<T> {
    links: BTreeMap<Digest, T>,
    /// The links that have ended since each of two times, the older first, and when each did.
    ended: [(Instant, BTreeMap<Digest, Instant>); 2],
}

impl<T> Directory<T> {
    pub fn new(now: Instant) -> Self {
        Self { links: BTreeMap::new(), ended: [(now, BTreeMap::new()), (now, BTreeMap::new())] }
    }

    /// A link by its [`OriginLink::name`].
    pub fn get(&self, name: &Digest) -> Option<&T> {
        self.links.get(name)
    }

    /// The link that a hello resumes. If there is none, it gets a new one from [`Self::create`].
    pub fn find(&self, hello: &Hello) -> Option<&T> {
        self.get(&hello.resume?.digest())
    }

    /// The link that a hello gives up, which the caller ends.
    pub fn abandoned(&self, hello: &Hello) -> Option<&T> {
        self.get(&hello.abandon?.digest())
    }

    /// Starts a link, and files what `keep` makes of it.
    pub fn create(
        &mut self,
        now: Instant,
        hello: &Hello,
        LinkParams { secret, seed, limits, hold }: LinkParams,
        keep: impl FnOnce(OriginLink) -> T,
    ) -> &T {
        let name = hello.resume.map(|secret| secret.digest());
        let ended_at = name.and_then(|name| self.ended.iter().find_map(|(_, all)| all.get(&name)));
        let memory = now.saturating_duration_since(*ended_at.unwrap_or(&self.ended[0].0));
        let welcome = Welcome { secret, hold, memory, features: Features::NONE };
        let link = OriginLink::new(now, welcome, limits, seed);
        self.links.entry(secret.digest()).or_insert(keep(link))
    }

    /// Takes out a link that is over, by its [`OriginLink::name`].
    pub fn remove(&mut self, now: Instant, name: Digest) {
        self.links.remove(&name);
        let [older, newer] = &mut self.ended;
        if now >= newer.0 + MEMORY || newer.1.len() >= MAX_ENDED {
            *older = std::mem::replace(newer, (now, BTreeMap::new()));
        }
        newer.1.entry(name).or_insert(now);
    }

    /// Notes that another process has ended a link while it had no session. So no opening that its
    /// edge still waits for has been seen, and each may be sent again.
    pub fn note_released(&mut self, now: Instant, name: Digest) {
        self.remove(now, name);
        self.ended[1].1.insert(name, now.checked_sub(MAX_OPENING_TIME).unwrap_or(now));
    }

    pub fn count(&self) -> usize {
        self.links.len()
    }
}

//! A player's sequence number as the store keeps it, and the one change that is made to it.

use std::time::Duration;

use bytes::{Buf, BufMut, Bytes};

use crate::message::Digest;

const FORMAT_VERSION: u8 = 1;
/// How many past requests can still be repeated. A client has one or two in flight.
const MAX_RECENT: usize = 8;
/// For how long past requests can be repeated. Their replies are kept at least as long.
pub(super) const REPEAT_WINDOW: Duration = Duration::from_secs(3600);

/// A change to a player's sequence record. The host applies it to the stored record and swaps the
/// result in. If the record has changed meanwhile, the host applies it again.
#[derive(Clone, Debug)]
pub struct SequenceUpdate {
    pub key: Digest,
    /// The record to start from in a new epoch, or if the player has none.
    pub(super) fresh: SequenceRecord,
    pub(super) restart: bool,
    pub(super) attempts: Vec<Attempt>,
}

/// A guarded request.
#[derive(Clone, Copy, Debug)]
pub(super) struct Attempt {
    /// The number that it carries. Where the server issues the numbers, every request passes.
    pub number: SentNumber,
    /// The digest covers its number and its content.
    pub digest: Digest,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum SentNumber {
    Number(u64),
    Missing,
    NotOurs,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SequenceCheck {
    /// The record under which the request runs or has run. A wrong number gets none.
    pub(super) record: Option<Digest>,
    pub(super) current: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct SequenceRecord {
    epoch: u64,
    pub current: u64,
    /// The digests of recent requests, each with the Unix second from which it no longer counts.
    recent: Vec<(Digest, u64)>,
}

impl SequenceUpdate {
    /// How long a player who sends nothing guarded keeps its number.
    pub const LIFETIME: Duration = Duration::from_secs(24 * 3600);

    /// The new record, and a check for each request.
    pub fn apply(&self, stored: Option<Bytes>, unix_time: Duration) -> (Bytes, Vec<SequenceCheck>) {
        let stored = if self.restart { None } else { stored.and_then(SequenceRecord::decode) };
        let mut sequence = stored.unwrap_or_else(|| self.fresh.clone());
        sequence.recent.retain(|&(_, ends)| unix_time.as_secs() < ends);
        let check = |attempt: &Attempt| {
            let admitted = sequence.admit(attempt, (unix_time + REPEAT_WINDOW).as_secs());
            let record = Digest::of([
                self.key.as_ref(),
                &sequence.epoch.to_be_bytes(),
                attempt.digest.as_ref(),
            ]);
            SequenceCheck { record: admitted.then_some(record), current: sequence.current }
        };
        let checks = self.attempts.iter().map(check).collect();
        (sequence.encode(), checks)
    }
}

impl SequenceRecord {
    pub fn new(epoch: u64, current: u64) -> Self {
        Self { epoch, current, recent: Vec::new() }
    }

    fn admit(&mut self, attempt: &Attempt, ends: u64) -> bool {
        match attempt.number {
            SentNumber::Number(number) if number == self.current => {
                self.current += 1;
                self.recent.push((attempt.digest, ends));
                self.recent.drain(..self.recent.len().saturating_sub(MAX_RECENT));
                true
            }
            SentNumber::Number(_) => {
                self.recent.iter().any(|(digest, _)| *digest == attempt.digest)
            }
            SentNumber::Missing => false,
            SentNumber::NotOurs => true,
        }
    }

    fn encode(&self) -> Bytes {
        let mut bytes = vec![FORMAT_VERSION];
        bytes.put_u64(self.epoch);
        bytes.put_u64(self.current);
        for (digest, ends) in &self.recent {
            bytes.put_slice(digest.as_ref());
            bytes.put_u64(*ends);
        }
        bytes.into()
    }

    /// A record that cannot be read starts a new epoch, in which no old number passes.
    fn decode(mut bytes: Bytes) -> Option<Self> {
        bytes.try_get_u8().ok().filter(|version| *version == FORMAT_VERSION)?;
        let mut sequence = Self::new(bytes.try_get_u64().ok()?, bytes.try_get_u64().ok()?);
        while bytes.has_remaining() {
            let mut digest = Digest([0; 32]);
            bytes.try_copy_to_slice(&mut digest.0).ok()?;
            sequence.recent.push((digest, bytes.try_get_u64().ok()?));
        }
        Some(sequence)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Player(Option<Bytes>);

    impl Player {
        fn send(&mut self, number: u64, content: &str, second: u64) -> SequenceCheck {
            let digest = Digest::of([&number.to_string(), content]);
            let attempts = vec![Attempt { number: SentNumber::Number(number), digest }];
            let (key, fresh) = (Digest::of(["player"]), SequenceRecord::new(7, 100));
            let update = SequenceUpdate { key, fresh, restart: false, attempts };
            let (record, checks) = update.apply(self.0.take(), Duration::from_secs(second));
            self.0 = Some(record);
            checks[0]
        }
    }

    #[test]
    fn only_the_current_number_or_a_true_repeat_passes() {
        let mut player = Player(None);
        let first = player.send(100, "sword", 0);
        assert!(first.record.is_some() && first.current == 101);
        assert_eq!(player.send(100, "sword", 1), first);
        assert_eq!(player.send(100, "shield", 1), SequenceCheck { record: None, current: 101 });
        assert_eq!(player.send(102, "sword", 1), SequenceCheck { record: None, current: 101 });
    }

    #[test]
    fn a_repeat_is_refused_once_its_reply_may_be_gone() {
        let mut player = Player(None);
        (100..=100 + MAX_RECENT as u64)
            .for_each(|n| assert!(player.send(n, "sword", 0).record.is_some()));
        assert!(player.send(100, "sword", 0).record.is_none());
        assert!(player.send(101, "sword", REPEAT_WINDOW.as_secs() - 1).record.is_some());
        assert!(player.send(101, "sword", REPEAT_WINDOW.as_secs()).record.is_none());
    }
}

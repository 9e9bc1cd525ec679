//! A claim as it is stored: version, state, fingerprint, owner, serial, then the reply if any.
//! Version 2 has a [`RepeatPeriod`] in front of the reply, and is written only where there is one.

use std::time::Duration;

use bytes::{Buf, BufMut, Bytes};

use crate::message::{ClaimResult, Digest, RepeatPeriod, Settlement};

const HEADER: usize = 1 + 1 + 32 + 16 + 8;

/// Tells one attempt to claim from every other, in any process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AttemptId {
    pub owner: u128,
    pub serial: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    pub fingerprint: Digest,
    pub attempt: AttemptId,
    /// This is `None` while the request runs.
    pub settlement: Option<Settlement>,
    /// Its times are Unix times.
    pub repeats: Option<RepeatPeriod>,
}

impl Record {
    pub fn encode(&self) -> Bytes {
        let (state, reply): (u8, &[u8]) = match &self.settlement {
            None => (0, &[]),
            Some(Settlement::Replied(reply)) => (1, reply),
            Some(Settlement::Executed) => (2, &[]),
            Some(Settlement::Unknown) => (3, &[]),
            Some(Settlement::Released) => (4, &[]),
        };
        let mut bytes = Vec::with_capacity(HEADER + reply.len());
        bytes.put_slice(&[if self.repeats.is_some() { 2 } else { 1 }, state]);
        bytes.put_slice(&self.fingerprint.0);
        bytes.put_u128(self.attempt.owner);
        bytes.put_u64(self.attempt.serial);
        if let Some(RepeatPeriod { delivery, from, until }) = self.repeats {
            bytes.put_u64(delivery);
            for time in [from, until] {
                bytes.put_u64(time.as_millis().try_into().unwrap_or(u64::MAX));
            }
        }
        bytes.put_slice(reply);
        bytes.into()
    }

    /// Returns `None` for a record of another version.
    pub fn decode(mut bytes: Bytes) -> Option<Self> {
        if bytes.len() < HEADER {
            return None;
        }
        let (version, state) = (bytes.get_u8(), bytes.get_u8());
        let mut fingerprint = Digest([0; 32]);
        bytes.copy_to_slice(&mut fingerprint.0);
        let attempt = AttemptId { owner: bytes.get_u128(), serial: bytes.get_u64() };
        let repeats = match version {
            1 => None,
            2 => Some(RepeatPeriod {
                delivery: bytes.try_get_u64().ok()?,
                from: time(bytes.try_get_u64().ok()?),
                until: time(bytes.try_get_u64().ok()?),
            }),
            _ => return None,
        };
        let settlement = match state {
            0 => None,
            1 => Some(Settlement::Replied(bytes)),
            2 => Some(Settlement::Executed),
            3 => Some(Settlement::Unknown),
            4 => Some(Settlement::Released),
            _ => return None,
        };
        Some(Self { fingerprint, attempt, settlement, repeats })
    }

    pub fn is_released(&self) -> bool {
        self.settlement == Some(Settlement::Released)
    }
}

fn time(millis: u64) -> Duration {
    if millis == u64::MAX { Duration::MAX } else { Duration::from_millis(millis) }
}

/// Says what another attempt's record means for a claim, or `None` if it is no obstacle.
pub fn verdict(same_content: bool, settlement: Option<Settlement>) -> Option<ClaimResult> {
    match settlement {
        Some(Settlement::Released) => None,
        _ if !same_content => Some(ClaimResult::Conflict),
        None => Some(ClaimResult::Running),
        Some(Settlement::Replied(reply)) => Some(ClaimResult::Replied(reply)),
        Some(Settlement::Executed) => Some(ClaimResult::Executed),
        Some(Settlement::Unknown) => Some(ClaimResult::Unknown),
    }
}

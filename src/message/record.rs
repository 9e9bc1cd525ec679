//! What a session asks of the store, for records that outlive the session.

use std::{fmt, time::Duration};

use bytes::Bytes;
use sha2::{Digest as _, Sha256};

/// Stands for a secret, a key or a request's content. Clients choose the input, so the hash has to
/// resist collisions.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Digest(pub [u8; 32]);

impl Digest {
    /// Hashes the parts with their lengths, so that moving a boundary changes the result.
    pub fn of(parts: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Self {
        let mut hasher = Sha256::new();
        for part in parts {
            hasher.update((part.as_ref().len() as u64).to_be_bytes());
            hasher.update(part);
        }
        Self(hasher.finalize().into())
    }

    /// The first eight bytes: enough to tell players apart in a log.
    pub fn short(self) -> u64 {
        u64::from_be_bytes(std::array::from_fn(|index| self.0[index]))
    }
}

impl AsRef<[u8]> for Digest {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.short())
    }
}

impl fmt::Debug for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Asks for the right to run a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Claim {
    /// Names the record, scope included.
    pub key: Digest,
    /// The request's content. The same key with other content is a conflict.
    pub fingerprint: Digest,
    /// How long the record lasts after its answer.
    pub window: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ClaimResult {
    /// The caller runs the request, and owes the store a [`Settlement`].
    Won,
    /// A look-up found no earlier copy.
    Absent,
    /// Someone else is running it.
    Running,
    Replied(Bytes),
    /// It ran, and its reply was too large to keep.
    Executed,
    /// It may have run, and its reply will never come.
    Unknown,
    Conflict,
    /// The store is full or unreachable.
    Unavailable,
}

/// Ends a claim that was won.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Settlement {
    Replied(Bytes),
    Executed,
    Unknown,
    /// It did not happen, so a retry may run.
    Released,
}

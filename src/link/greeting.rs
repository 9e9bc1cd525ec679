//! The first packets on a carrier, which tie it to a link.

use std::{fmt, time::Duration};

use bytes::Bytes;

use super::wire::{Reader, Writer};
use crate::message::Digest;

/// The first byte of a greeting.
pub(super) const VERSION: u8 = 2;

const HELLO: u8 = 0;
const WELCOME: u8 = 1;
/// A rejection keeps this code and its layout in every version.
const REJECTION: u8 = 2;
pub(super) const ANNOUNCEMENT: u8 = 3;

/// Names a link, and proves the right to resume it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Secret(pub [u8; 16]);

impl Secret {
    /// What a link is looked up by, so that the time a lookup takes says nothing of any secret.
    pub fn digest(&self) -> Digest {
        Digest::of([self.0])
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

/// The optional parts of the link, one bit each. An edge offers those that it has, and the origin
/// accepts those that it has too. Both ends use only what was accepted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Features(u64);

impl Features {
    pub const NONE: Self = Self(0);
    /// The receiver rebuilds lost packets from parity.
    pub const PARITY: Self = Self(1);
    /// Packets may be sent more than once. A carrier that would merge the copies leaves it out.
    pub const COPIES: Self = Self(2);
    /// All that this build has. The tables of parity would add 100 kB to a browser's download.
    pub const ALL: Self = if cfg!(target_family = "wasm") {
        Self::COPIES
    } else {
        Self(Self::PARITY.0 | Self::COPIES.0)
    };

    pub const fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }

    pub fn intersection(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

/// An edge's first packet on a carrier.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hello {
    /// Counts the edge's carriers. The highest one wins.
    pub attempt: u64,
    pub resume: Option<Secret>,
    /// A link that this edge, or its last run, has given up.
    pub abandon: Option<Secret>,
    pub features: Features,
}

/// An origin's answer. With another secret than the edge asked for, it starts a new link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Welcome {
    pub secret: Secret,
    pub hold: Duration,
    /// If the link that was asked for had been here within this time, the origin would know.
    pub memory: Duration,
    pub features: Features,
}

/// Why an origin turned a carrier down.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Rejection {
    #[error("the edge and the origin speak different versions of the link")]
    Version = 0,
    #[error("the origin takes no more links")]
    Full = 1,
}

impl Hello {
    pub fn encode(&self) -> Bytes {
        let mut out = vec![VERSION, HELLO];
        out.put_number(self.attempt);
        for secret in [self.resume, self.abandon] {
            out.put_counted(secret.as_ref().map_or(&[], |secret| &secret.0));
        }
        out.put_number(self.features.0);
        out.into()
    }

    /// Anything that this version cannot read is taken to come from another.
    pub fn decode(packet: &[u8]) -> Result<Self, Rejection> {
        let read = || {
            let mut reader = Reader(packet.strip_prefix(&[VERSION, HELLO])?);
            let attempt = reader.number()?;
            let mut secret = || Some(reader.counted()?.try_into().ok().map(Secret));
            let (resume, abandon) = (secret()?, secret()?);
            let features = Features(reader.number()?);
            // No tagged field is defined yet.
            reader.fields()?.for_each(drop);
            Some(Self { attempt, resume, abandon, features })
        };
        read().ok_or(Rejection::Version)
    }
}

impl Welcome {
    #[cfg(feature = "server")]
    pub fn encode(&self) -> Bytes {
        let mut out = vec![VERSION, WELCOME];
        out.put_counted(&self.secret.0);
        out.put_duration(self.hold);
        out.put_duration(self.memory);
        out.put_number(self.features.0);
        out.into()
    }

    pub fn decode(packet: &[u8]) -> Option<Result<Self, Rejection>> {
        match packet {
            [VERSION, WELCOME, fields @ ..] => {
                let mut reader = Reader(fields);
                let secret = Secret(reader.counted()?.try_into().ok()?);
                let (hold, memory) = (reader.duration()?, reader.duration()?);
                let features = Features(reader.number()?);
                // No tagged field is defined yet.
                reader.fields()?.for_each(drop);
                Some(Ok(Self { secret, hold, memory, features }))
            }
            [..0x80, REJECTION, 0, ..] => Some(Err(Rejection::Version)),
            [..0x80, REJECTION, ..] => Some(Err(Rejection::Full)),
            _ => None,
        }
    }
}

impl Rejection {
    pub fn encode(self) -> Bytes {
        vec![VERSION, REJECTION, self as u8].into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_version_is_told_so() {
        let hello = Hello {
            attempt: 3,
            resume: Some(Secret([7; 16])),
            abandon: None,
            features: Features::ALL,
        };
        let mut packet = hello.encode().to_vec();
        assert_eq!(Hello::decode(&packet), Ok(hello));
        packet[0] += 1;
        let answer = Hello::decode(&packet).unwrap_err().encode();
        assert_eq!(Welcome::decode(&answer), Some(Err(Rejection::Version)));
    }

    #[test]
    fn a_hello_of_version_1_is_rejected_in_the_layout_that_it_reads() {
        let rejection = Hello::decode(&[1, 0, 1, 0, 0]).unwrap_err();
        assert_eq!(rejection.encode(), [2, 2, 0][..]);
    }

    #[test]
    fn unknown_fields_and_features_are_passed_over() {
        let features = Features(0b1101);
        let hello = Hello { attempt: 3, resume: None, abandon: None, features };
        let (secret, hold) = (Secret([7; 16]), Duration::from_secs(1));
        let welcome = Welcome { secret, hold, memory: hold, features };
        let extended = |packet: Bytes| [&packet[..], b"\x09\x03new\x70\x00"].concat();
        assert_eq!(Hello::decode(&extended(hello.encode())), Ok(hello));
        assert_eq!(Welcome::decode(&extended(welcome.encode())), Some(Ok(welcome)));
        assert_eq!(features.intersection(Features::ALL), Features::PARITY);
    }

    #[test]
    fn a_secret_does_not_print() {
        let hello = Hello {
            attempt: 0,
            resume: Some(Secret([77; 16])),
            abandon: None,
            features: Features::ALL,
        };
        assert!(!format!("{hello:?}").contains("77"));
    }
}

//! A claim as it is stored: version, state, fingerprint, owner, serial, then the reply if any.

use bytes::{Buf, BufMut, Bytes};

use crate::message::{Digest, Settlement};

const VERSION: u8 = 1;
const HEADER: usize = 1 + 1 + 32 + 16 + 8;

/// Tells one attempt to claim from every other, in any process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ticket {
    pub owner: u128,
    pub serial: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    pub fingerprint: Digest,
    pub ticket: Ticket,
    /// `None` while the request runs.
    pub settlement: Option<Settlement>,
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
        bytes.put_slice(&[VERSION, state]);
        bytes.put_slice(&self.fingerprint.0);
        bytes.put_u128(self.ticket.owner);
        bytes.put_u64(self.ticket.serial);
        bytes.put_slice(reply);
        bytes.into()
    }

    /// `None` for a record of another version.
    pub fn decode(mut bytes: Bytes) -> Option<Self> {
        if bytes.len() < HEADER || bytes.get_u8() != VERSION {
            return None;
        }
        let state = bytes.get_u8();
        let mut fingerprint = Digest([0; 32]);
        bytes.copy_to_slice(&mut fingerprint.0);
        let ticket = Ticket { owner: bytes.get_u128(), serial: bytes.get_u64() };
        let settlement = match state {
            0 => None,
            1 => Some(Settlement::Replied(bytes)),
            2 => Some(Settlement::Executed),
            3 => Some(Settlement::Unknown),
            4 => Some(Settlement::Released),
            _ => return None,
        };
        Some(Self { fingerprint, ticket, settlement })
    }

    pub fn is_released(&self) -> bool {
        self.settlement == Some(Settlement::Released)
    }
}

//! What a dead letter says.

use std::time::{Duration, SystemTime};

use data_encoding::HEXLOWER;
use serde_json::{Value, json};

use crate::message::{Digest, Outcome};

/// Clients choose routes and ids, so a letter keeps only this many characters of each.
const LONGEST_NAME: usize = 256;

#[derive(Clone, Copy)]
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

impl DeadLetter<'_> {
    pub(super) fn to_json(self) -> Value {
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
        match self.payload.map(|payload| (payload, str::from_utf8(payload))) {
            Some((_, Ok(text))) => json["payload"] = text.into(),
            Some((bytes, Err(_))) => json["payload_hex"] = HEXLOWER.encode(bytes).into(),
            None => {}
        }
        json
    }
}

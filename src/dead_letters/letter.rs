//! What a dead letter says.

use std::{
    net::SocketAddr,
    time::{Duration, SystemTime},
};

use data_encoding::HEXLOWER;
use serde_json::{Value, json};

use crate::message::{Digest, Outcome};

/// Clients choose routes and ids, so a letter keeps only this many characters of each.
const MAX_NAME_LEN: usize = 256;

#[derive(Clone, Copy)]
pub struct DeadLetter<'a> {
    pub player: Option<Digest>,
    /// The client whose share of the letters this uses. It is not written down.
    pub address: Option<SocketAddr>,
    pub route: &'a str,
    /// This is set for HTTP, where `route` holds a path and `id` is a key, and either may be a
    /// secret. The log gets this label of the configured route instead.
    pub http_label: Option<&'a str>,
    /// This is `None` for a message that expects no answer.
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
        let cut = |name: &str| name.chars().take(MAX_NAME_LEN).collect::<String>();
        // A path's parameters are where Java servers put the session id.
        let route = match self.http_label {
            Some(_) => self.route.split('/').map(without_parameters).collect::<Vec<_>>().join("/"),
            None => self.route.to_owned(),
        };
        let mut json = json!({
            "player": self.player.map(|player| player.to_string()),
            "route": cut(&route),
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

    /// The letter as the log may show it. The log has more readers than the file or the webhook.
    pub(super) fn to_json_for_log(self) -> Value {
        let Some(label) = self.http_label else { return self.to_json() };
        let hash = |text: &str| Digest::of([text]).to_string();
        let id = self.id.map(hash);
        let mut json = DeadLetter { route: label, id: id.as_deref(), ..self }.to_json();
        json["route_hash"] = hash(self.route).into();
        json
    }
}

fn without_parameters(segment: &str) -> &str {
    segment.split(';').next().unwrap_or_default()
}

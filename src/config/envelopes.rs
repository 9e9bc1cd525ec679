//! The `client_envelopes` and `server_envelopes` tables, for a side that speaks ack envelopes.

use std::time::Duration;

use serde::Deserialize;

use super::units::{Period, backoff};
use crate::{
    policy::Backoff,
    session::{ClientEnvelopes, EnvelopeFormat, ServerEnvelopes},
};

/// This is well past the time for which a client keeps resending.
const WINDOW: Duration = Duration::from_secs(600);
const BACKOFF: Backoff = Backoff { first: Duration::from_millis(200), cap: Duration::from_secs(5) };
const RESENDS: u32 = 5;

/// The clients send ack envelopes, and the server does not know them.
#[derive(Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, expecting = "a table, which may be empty: {}")]
pub(super) struct ClientEnvelopesTable {
    #[serde(default)]
    fields: FieldsTable,
    /// How long an id is remembered.
    window: Option<Period>,
    /// Put pushes in envelopes too, and send the unacked ones again when a held client returns.
    #[serde(default)]
    wrap_pushes: bool,
}

/// The server takes ack envelopes and drops duplicates, and the clients do not know them.
#[derive(Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, expecting = "a table, which may be empty: {}")]
pub(super) struct ServerEnvelopesTable {
    #[serde(default)]
    fields: FieldsTable,
    /// The wait for an ACK, until the round trip has been measured. It doubles with each resend.
    first: Option<Period>,
    /// The longest wait for an ACK.
    cap: Option<Period>,
    /// Resends before giving up.
    resends: Option<u32>,
    /// Resend after a NACK too, instead of failing the request.
    #[serde(default)]
    retry_nack: bool,
}

/// The names of the envelope's fields, where they differ.
#[derive(Default, Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, expecting = r#"a table, such as { id = "msgId" }"#)]
struct FieldsTable {
    /// The field that says "DATA", "ACK" or "NACK".
    #[serde(rename = "type")]
    kind: Option<String>,
    /// The field with the envelope's id.
    id: Option<String>,
    /// The field with the game's message.
    payload: Option<String>,
}

impl ClientEnvelopesTable {
    pub fn build(&self) -> Result<ClientEnvelopes, &'static str> {
        Ok(ClientEnvelopes {
            format: self.fields.build()?,
            window: self.window.map_or(WINDOW, |time| time.0),
            wrap_pushes: self.wrap_pushes,
        })
    }
}

impl ServerEnvelopesTable {
    pub fn build(&self) -> Result<ServerEnvelopes, &'static str> {
        Ok(ServerEnvelopes {
            format: self.fields.build()?,
            backoff: backoff(self.first, self.cap, BACKOFF)?,
            resends: self.resends.unwrap_or(RESENDS),
            retry_nack: self.retry_nack,
        })
    }
}

impl FieldsTable {
    fn build(&self) -> Result<EnvelopeFormat, &'static str> {
        let default = EnvelopeFormat::default();
        let format = EnvelopeFormat {
            kind: self.kind.clone().unwrap_or(default.kind),
            id: self.id.clone().unwrap_or(default.id),
            payload: self.payload.clone().unwrap_or(default.payload),
        };
        let EnvelopeFormat { kind, id, payload } = &format;
        if kind == id || kind == payload || id == payload {
            return Err("an envelope's three fields need three names");
        }
        Ok(format)
    }
}

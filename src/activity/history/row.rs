//! What the history says of one request. It holds no payload and no secret.

use serde::{Deserialize, Serialize};

/// Rows are stored as JSON, so their fields have short names there.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Row {
    /// A later version of a row has the same number. In one process, later rows have higher ones.
    #[serde(rename = "n")]
    pub number: u64,
    /// When it was received, in Unix milliseconds.
    #[serde(rename = "t")]
    pub time: u64,
    #[serde(rename = "r")]
    pub route: String,
    /// The id of a message, or the hash of an `Idempotency-Key`.
    #[serde(rename = "i", default, skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    /// Equal requests have an equal hash here.
    #[serde(rename = "c", default, skip_serializing_if = "Option::is_none")]
    pub content: Option<u64>,
    #[serde(rename = "f")]
    pub fate: Fate,
    #[serde(rename = "d")]
    pub delivery: Delivery,
    /// The status of the server's HTTP response.
    #[serde(rename = "s", default, skip_serializing_if = "Option::is_none")]
    pub status: Option<u16>,
    /// The reason of the sidecar's own error.
    #[serde(rename = "e", default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// How long the reply took.
    #[serde(rename = "m", default, skip_serializing_if = "Option::is_none")]
    pub millis: Option<u64>,
    #[serde(rename = "x", default, skip_serializing_if = "Option::is_none")]
    pub double: Option<Double>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Fate {
    Ran,
    /// It may have reached the server, and no reply says what happened.
    Unknown,
    /// The server answered with an error.
    Declined,
    /// The sidecar stopped it, since an earlier copy was running or had run.
    Duplicate,
    /// The sidecar kept it from the server for another reason.
    Refused,
}

/// What became of the reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Delivery {
    NoReply,
    NotExpected,
    Delivered,
    /// It was sent on when the client may have given up.
    Late,
    /// It came when the client had been given an error in its place.
    AfterError,
    /// It came when the client had closed its connection.
    ClientGone,
    /// It was sent on, and the connection failed before the client was heard again.
    Unconfirmed,
}

/// Why a request that ran was probably not meant.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Double {
    #[serde(rename = "retry")]
    Retry,
    #[serde(rename = "double_tap")]
    Tap,
}

impl Row {
    /// Estimates what it takes, in memory and in the store alike.
    pub(super) fn bytes(&self) -> usize {
        size_of::<Self>() + self.route.len() + self.id.as_ref().map_or(0, String::len)
    }
}

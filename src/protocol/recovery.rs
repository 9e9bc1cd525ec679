//! What a description declares about sessions that outlive one side's connection.

use serde::{Deserialize, Serialize};

/// Whether `solo_hold` or `reconnect` is safe with a protocol. Both replay recorded messages.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[serde(untagged, deny_unknown_fields, expecting = r#"true, false or { refuse = "the reason" }"#)]
pub(super) enum Safety {
    Plain(bool),
    Explained {
        /// Why it is not safe. `tideover check` prints this.
        refuse: String,
    },
}

/// What `reconnect` does about a message that the server had received before it restarted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
pub enum OnRestart {
    /// The message changed nothing that a new connection would lack.
    #[default]
    Skip,
    /// The message is sent again after the login.
    Replay,
    /// Its effect cannot be restored, so the client is disconnected.
    Close,
}

impl Safety {
    /// Why the feature is refused, or `None` if it is safe.
    pub fn objection(&self) -> Option<&str> {
        match self {
            Safety::Plain(true) => None,
            Safety::Plain(false) => Some("its description says so"),
            Safety::Explained { refuse } => Some(refuse),
        }
    }
}

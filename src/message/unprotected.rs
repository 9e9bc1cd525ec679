//! The reasons why a rule could not be applied to some traffic.

/// Traffic that went on as it would with no sidecar, although a rule was meant for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unprotected {
    /// The message fits none of the protocol's shapes.
    UnreadMessage,
    /// The connection names no player, so its records end with it.
    NoPlayer,
    /// The request lacks the field or the id that its route's `dedup` goes by.
    KeyMissing,
}

impl Unprotected {
    /// The `reason` in `tideover_unprotected_total` and in the log.
    pub fn label(self) -> &'static str {
        self.text().0
    }

    /// What happened, and what the operator can change.
    pub fn advice(self) -> &'static str {
        self.text().1
    }

    fn text(self) -> (&'static str, &'static str) {
        match self {
            Self::NoPlayer => (
                "no_player",
                "a connection names no player, so `dedup` cannot know a retry that comes on \
                 another connection; set `player` to where clients present their secret",
            ),
            Self::KeyMissing => (
                "key_missing",
                "a request lacks the key that its route's `dedup` goes by, so its retry would run \
                 again; check `dedup.by` and `dedup.field`",
            ),
            Self::UnreadMessage => (
                "unread_message",
                "a message fits no shape of the protocol, so no route applies to it; \
                 check `protocol` with `tideover inspect`",
            ),
        }
    }
}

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
    /// The message is binary where the protocol is described as text, or the reverse.
    UnreadFormat,
    /// An HTTP request carries messages that a route for messages would have covered.
    MessagesOverHttp,
    /// The server restores its sessions itself, so `solo_hold` and `reconnect` stand back.
    ServerRecovers,
    /// `reconnect` ended a session, since it could not have restored it.
    NotRestorable,
    /// No key of `player.jwt` verifies the token's signature.
    TokenSignature,
    /// The token is outside its time of validity.
    TokenExpired,
    /// The token's claims are not those that `player.jwt` asks for.
    TokenClaims,
    /// The player's secret is not a JSON Web Token.
    TokenMalformed,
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
            Self::UnreadFormat => (
                "unread_format",
                "a client sends binary messages where `protocol` reads text, or the reverse, so no \
                 route applies to them; have the client use the described encoding, such as JSON",
            ),
            Self::MessagesOverHttp => (
                "messages_over_http",
                "a client sends over HTTP what the routes for messages were meant to cover; have it \
                 use its WebSocket, or add a route such as \"POST /v2/rpc/buy\"",
            ),
            Self::ServerRecovers => (
                "server_recovers",
                "the server restores sessions itself, as with Socket.IO's connectionStateRecovery, \
                 so they are neither held nor reconnected; remove `solo_hold` and `reconnect`",
            ),
            Self::NotRestorable => (
                "not_restorable",
                "a session ended with its server, since `reconnect` could not repeat all that its \
                 client had sent; set `on_restart` to \"replay\" or \"skip\" on each of its routes",
            ),
            Self::TokenSignature => (
                "token_signature",
                "a token is not signed with any key of `player.jwt`, so it names no player; \
                 during a rotation, put both keys in the `key` file",
            ),
            Self::TokenExpired => (
                "token_expired",
                "a token has expired or is not valid yet, so it names no player; \
                 if the server takes it, check this machine's clock",
            ),
            Self::TokenClaims => (
                "token_claims",
                "a token's claims do not fit, so it names no player; \
                 check `claim`, `issuer` and `audience` in `player.jwt`",
            ),
            Self::TokenMalformed => (
                "token_malformed",
                "a secret is not a JSON Web Token, so it names no player; \
                 check where `player` looks, or remove `jwt`",
            ),
            Self::UnreadMessage => (
                "unread_message",
                "a message fits no shape of the protocol, so no route applies to it; \
                 check `protocol` with `tideover inspect`",
            ),
        }
    }
}

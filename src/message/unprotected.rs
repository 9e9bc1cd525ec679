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
    /// The message's route is a number, and the routes match names that nothing gives.
    UnnamedRoute,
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
    /// Nothing tells an HTTP request's caller from others.
    NoOwner,
    /// An HTTP key came again, with other headers or content and no player.
    RepeatDiffers,
    KeyMalformed,
    KeyOnSafeMethod,
    BodyTooLarge,
    BodyUnreadable,
    ReplyUnreadable,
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
            Self::NoOwner => (
                "no_owner",
                "an HTTP request has no player, Authorization or Cookie, and no UUID of version 4 \
                 or 7 for its key, so its retry would run again; set `player` to where clients \
                 present their secret",
            ),
            Self::RepeatDiffers => (
                "repeat_differs",
                "an HTTP request looks like a retry, but its headers or content differ from the \
                 first try's, so it ran again; set `player` to where clients present their secret, \
                 and list what changes with each try in `dedup.ignore`",
            ),
            Self::KeyMalformed => (
                "key_malformed",
                "an Idempotency-Key is empty, longer than 255 bytes or given twice, so it was not \
                 honoured; have the client send one such as a UUID",
            ),
            Self::KeyOnSafeMethod => (
                "key_on_safe_method",
                "an Idempotency-Key is honoured only on POST, PUT, PATCH and DELETE; if another \
                 method changes something, give its route a `dedup`",
            ),
            Self::BodyTooLarge => (
                "body_too_large",
                "an HTTP request's body is larger than `limits.message`, so its retry would run \
                 again; raise that limit",
            ),
            Self::BodyUnreadable => (
                "body_unreadable",
                "an HTTP request's body is over 1 MiB, or compressed with other than gzip or \
                 deflate, so only a retry with the very same bytes is known; have the client \
                 resend those",
            ),
            Self::ReplyUnreadable => (
                "reply_unreadable",
                "`release` names a field, but an HTTP reply is not whole JSON or MessagePack, so \
                 it is taken to have happened; name such replies by their `status`",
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
            Self::UnnamedRoute => (
                "unnamed_route",
                "a client sends routes as numbers, so no route that matches a name applies to \
                 them; name the numbers in `protocol`, as in `names = { 0 = \"Buy\" }`",
            ),
            Self::MessagesOverHttp => (
                "messages_over_http",
                "a client sends over HTTP what the routes for messages were meant to cover; have it \
                 use its WebSocket, or give the same rules to a route such as \"POST /v2/rpc/buy\"",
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
                 during a rotation, put both keys in the `key` file or the `jwks`",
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

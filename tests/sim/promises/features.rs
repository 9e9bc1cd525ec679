//! What one seed's game is like, and the configuration that goes with it.

use std::{sync::Arc, time::Duration};

use rand::{RngExt, rngs::SmallRng};
use tideover::{config::Config, session::Rules};

use super::words::{BEAT, BEAT_ANSWER, TRY_AGAIN};

pub const HOLD: Duration = Duration::from_secs(20);
pub const TIMEOUT: Duration = Duration::from_secs(2);
pub const TAP_WINDOW: Duration = Duration::from_secs(3);
pub const CHAT_INTERVAL: Duration = Duration::from_secs(5);
pub const BEAT_INTERVAL: Duration = Duration::from_secs(3);

const REQUESTS: [&str; 13] = [
    "Login", "Act", "Buy", "Draw", "Tap", "Watch", "Look", "Save", "Chat", "Trade", "Shout",
    "Battle", "Spend",
];

#[derive(Clone, Copy, Debug)]
pub struct Features {
    /// Lines over raw TCP, in place of WebSocket.
    pub is_stream: bool,
    /// Without them, replies are matched by their routes, in order.
    pub has_ids: bool,
    /// With no ids, a server can lose replies only if clients await each before the next request.
    pub loses_replies: bool,
    pub has_handshake: bool,
    /// The game's own heartbeat, in place of pings.
    pub has_beat: bool,
    pub has_player: bool,
    pub token_in_login: bool,
    pub two_devices: bool,
    pub solo_hold: bool,
    pub reconnect: bool,
    pub server_issues: bool,
    pub client_envelopes: bool,
    pub server_envelopes: bool,
    pub retry_nack: bool,
    /// Limits so low that play reaches them, and a rate that closes the session.
    pub is_cramped: bool,
}

impl Features {
    /// Any mix that the configuration allows.
    pub fn draw(rng: &mut SmallRng) -> Self {
        let mut by = |chance| rng.random_bool(chance);
        let (is_stream, has_ids, has_player) = (by(0.2), by(0.8), by(0.9));
        Self {
            is_stream,
            has_ids,
            loses_replies: has_ids || by(0.5),
            has_handshake: by(0.3),
            has_beat: is_stream || by(0.2),
            has_player,
            token_in_login: is_stream || by(0.4),
            two_devices: has_player && by(0.3),
            solo_hold: has_player && by(0.5),
            reconnect: by(0.35),
            server_issues: by(0.3),
            client_envelopes: !is_stream && by(0.25),
            server_envelopes: !is_stream && has_ids && by(0.35),
            retry_nack: by(0.5),
            is_cramped: by(0.15),
        }
    }

    /// Notifications die with a server that the client is not told about.
    pub fn may_lose_moves(self) -> bool {
        self.reconnect && !self.server_envelopes
    }

    /// A silent drop swallows pushes, unless the client acks them.
    pub fn may_lose_news(self) -> bool {
        self.solo_hold && !self.client_envelopes
    }

    pub fn is_durable(self) -> bool {
        self.has_player && !self.client_envelopes
    }

    /// Each edition has the same routes in another order.
    pub fn rules(self, edition: usize) -> Arc<Rules> {
        let scheme = if self.is_stream { "tcp" } else { "ws" };
        let mut routes = self.routes();
        routes.rotate_left(edition);
        let text = format!(
            "[[proxy]]
            listen = '{scheme}://127.0.0.1:1'
            upstream = '{scheme}://127.0.0.1:2'
            timeout = '{TIMEOUT:?}'
            hold = '{HOLD:?}'
            {}
            route = [{}]
            [proxy.protocol]
            {}",
            self.settings(),
            routes.join(","),
            self.protocol(),
        );
        let config = Config::parse(&text, "sim.toml").unwrap_or_else(|error| panic!("{error}"));
        config.proxies[0].rules.clone()
    }

    fn settings(self) -> String {
        let Self { has_player, solo_hold, reconnect, retry_nack, .. } = self;
        let limits = match self.is_cramped {
            true => "message = '16KiB', buffer = '8KiB', cache = '12KiB', pending = 4",
            false => "message = '64KiB', buffer = '256KiB', cache = '256KiB'",
        };
        let secret =
            if self.token_in_login { "field = '/params/token'" } else { "query = 'token'" };
        let issuer = if self.server_issues { "issuer = 'server'" } else { "reply = '/seq'" };
        [
            &format!("limits = {{ {limits} }}\nsolo_hold = {solo_hold}\nreconnect = {reconnect}"),
            "resources = { diamonds = '/result/diamonds' }",
            only_if(has_player, &format!("player = {{ {secret} }}")),
            only_if(has_player, &format!("sequence = {{ field = '/params/seq', {issuer} }}")),
            only_if(self.client_envelopes, "client_envelopes = { wrap_pushes = true }"),
            only_if(
                self.server_envelopes,
                &format!("server_envelopes = {{ retry_nack = {retry_nack} }}"),
            ),
        ]
        .join("\n")
    }

    fn routes(self) -> Vec<String> {
        // An envelope's id is the key of every message.
        let dedup = |by: &str, window: Duration| match self.client_envelopes {
            true => String::new(),
            false => format!("dedup = {{ by = {by}, window = '{window:?}' }},"),
        };
        let hour = Duration::from_secs(3600);
        let by_content = dedup("'content'", hour);
        let release = format!("release = {{ '/error/code' = {TRY_AGAIN} }}");
        let buy = dedup("'field', field = '/params/wish'", hour);
        let durable = |time| format!("durable = '{time}', idempotent = {}", !self.server_envelopes);
        [
            (
                "Login",
                "timeout = '4s', login = true, accepted = { '/result' = { present = true } }",
            ),
            ("Logout", "goodbye = true"),
            ("Buy", &(buy + only_if(!self.client_envelopes, &release))),
            ("Draw", &format!("{by_content} rate = '1/2s'")),
            ("Tap", &dedup("'id'", TAP_WINDOW)),
            ("Gift", &by_content),
            ("Watch", &by_content),
            ("Look", "timeout = '3s', idempotent = true"),
            ("Save", only_if(self.is_durable(), &durable("1h"))),
            ("Note", only_if(self.is_durable(), &durable("3s"))),
            ("Chat", &format!("rate = '1/{CHAT_INTERVAL:?}'")),
            ("Trade", "rate = '1/2s', over_rate = 'delay'"),
            ("Shout", only_if(self.is_cramped, "rate = '1/5s', over_rate = 'close'")),
            ("Battle", only_if(self.has_player, "sequenced = true")),
            ("Spend", "when = { '/params/price' = 1 }, spends = { diamonds = '/params/seen' }"),
            ("Spot", "held = 'latest'"),
            ("Glow", "held = 'drop'"),
        ]
        .map(|(name, rules)| format!("{{ match = '{name}', {rules} }}"))
        .into()
    }

    fn protocol(self) -> String {
        let beat = format!(
            "{{ kind = 'heartbeat', from = 'server', when = {{ '/beat' = 1 }}, template = '{BEAT}',
                every = '{BEAT_INTERVAL:?}' }},
             {{ kind = 'heartbeat_answer', from = 'client', when = {{ '/beat' = 2 }},
                template = '{BEAT_ANSWER}' }},"
        );
        let handshake = "{ kind = 'handshake', from = 'client', when = { '/hello' = 1 } },
                         { kind = 'handshake', from = 'server', when = { '/hello' = 1 } },";
        let own = [only_if(self.has_beat, &beat), only_if(self.has_handshake, handshake)].concat();
        let framing = only_if(self.is_stream, r#"delimiter = "\n""#);
        if self.has_ids {
            let item = "{ kind = 'stream_item', when = { '/item' = { present = true } } }";
            return format!("{framing}\npreset = 'json-rpc'\nmessages = [{own} {item}]");
        }
        let replies = REQUESTS.map(|name| format!("{name} = '{name}'")).join(",");
        format!(
            r#"{framing}
            body = 'json'
            route = '/method'
            replies = {{ {replies} }}
            error = '{{"method":"{{reply_route}}","error":{{"data":{{details}}}}}}'
            messages = [{own}
                {{ kind = 'request', from = 'client' }}, {{ kind = 'notification' }},
                {{ kind = 'reply', from = 'server' }}, {{ kind = 'push' }},
            ]"#
        )
    }
}

fn only_if(is_on: bool, text: &str) -> &str {
    if is_on { text } else { "" }
}

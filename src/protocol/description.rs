//! A protocol as users write it in TOML. `docs/protocols.md` is the manual.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize, Serializer};

use super::{
    Condition, DescriptionError, FieldPath, Kind, OnRestart, Template, body::Body,
    condition::one_or_many, header::Header, http_transport::HttpTransport, recovery::Safety,
};
use crate::message::{Format, Side};

macro_rules! presets {
    ($($name:literal),+) => {
        /// The names of the built-in descriptions.
        pub const PRESETS: &[&str] = &[$($name),+];
        const PRESET_TEXTS: &[&str] = &[$(include_str!(concat!("presets/", $name, ".toml"))),+];
    };
}

presets!(
    "opaque",
    "json-rpc",
    "socket.io",
    "pomelo",
    "pitaya",
    "nakama",
    "signalr",
    "phoenix",
    "colyseus",
    "tsrpc"
);

/// How a game's messages are cut, read and written.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub struct Description {
    /// A built-in description that this one adds to.
    pub preset: Option<String>,
    /// What every message starts with, such as "length:u32 route:u16 id:u32".
    pub(super) header: Option<Header>,
    /// Replaces `header` in the server's messages.
    pub(super) server_header: Option<Header>,
    /// The text that ends every message.
    pub(super) delimiter: Option<String>,
    /// The only type of WebSocket message that is read.
    pub(super) format: Option<MessageFormat>,
    /// The encoding of what follows the header.
    pub(super) body: Option<Body>,
    /// The header bits that mark a body as compressed with zlib, such as "flags & 0x10".
    pub(super) zlib: Option<FieldPath>,
    /// The field that ties a reply to its request.
    pub(super) id: Option<FieldPath>,
    /// The field that names what is asked, or several, which are joined with dots.
    pub(super) route: Option<Paths>,
    /// Names for fields, to use in conditions and templates.
    pub(super) fields: BTreeMap<String, FieldPath>,
    /// Fields besides the id that a reply repeats from its request.
    pub(super) echo: Option<Paths>,
    /// Names for numbered routes.
    pub(super) names: BTreeMap<String, String>,
    /// The route of the reply to each route of request.
    pub(super) replies: BTreeMap<String, String>,
    /// The sidecar's error reply.
    pub(super) error: Option<Template>,
    /// The replies by which the server declines a request: those that meet any of these conditions.
    /// In enforce mode, the reply to a request with no rule is tested only up to 8 KiB.
    pub(super) declined: Vec<Condition>,
    /// Those of them that are failures, after which the request may have run all the same.
    pub(super) inconclusive: Vec<Condition>,
    /// The shapes of messages. The first that fits wins.
    pub(super) messages: Vec<MessageDescription>,
    /// Other encodings that a handshake can choose. The first that fits wins.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) variants: Vec<VariantDescription>,
    /// Whether a JSON array is a batch of messages.
    pub(super) batches: Option<bool>,
    /// Whether the server takes a route in any letter case.
    pub(super) ignore_case: Option<bool>,
    /// Whether the server may take a JSON key in any letter case, as Go and .NET servers do.
    pub(super) ignore_key_case: Option<bool>,
    /// Whether the server's handshake names the routes, as Pomelo's does.
    pub(super) pomelo_dictionary: Option<bool>,
    /// Whether `solo_hold` is safe: true, false or { refuse = "the reason" }.
    pub(super) hold: Option<Safety>,
    /// Whether `reconnect` is safe, in the same form.
    pub(super) reconnect: Option<Safety>,
    /// What `reconnect` does about a client's message whose route does not say.
    pub(super) on_restart: Option<OnRestart>,
    /// The routes for which that is "replay" instead.
    pub(super) replay: Vec<String>,
    /// The close code on which the client reconnects, if it does not on 1012 and 1013.
    pub(super) retry_code: Option<u16>,
    /// The HTTP requests by which a client may send messages without its WebSocket.
    pub(super) over_http: Vec<HttpTransport>,
    /// Whether clients may start on Engine.IO's HTTP long-polling.
    pub(super) engine_io: Option<bool>,
}

/// How a connection talks after its handshake. What it leaves out comes from the description.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub(super) struct VariantDescription {
    /// The side whose handshake chooses it.
    pub from: Sender,
    /// What that handshake must meet.
    pub when: Condition,
    /// Replaces the description's `header`, `server_header` and `delimiter`.
    pub header: Option<Header>,
    pub body: Option<Body>,
    pub id: Option<FieldPath>,
    pub route: Option<Paths>,
    pub error: Option<Template>,
    /// Replaces the description's `messages`.
    #[serde(default)]
    pub messages: Vec<MessageDescription>,
}

/// One shape of message. What it leaves out comes from the description.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub(super) struct MessageDescription {
    pub kind: Kind,
    /// The side that sends it. By default, either.
    pub from: Option<Sender>,
    /// What follows the description's header.
    pub header: Option<Header>,
    pub when: Option<Condition>,
    pub format: Option<MessageFormat>,
    pub body: Option<Body>,
    pub id: Option<FieldPath>,
    pub route: Option<Paths>,
    /// Whether its JSON keys may be in any letter case, whichever side sends it.
    pub ignore_key_case: Option<bool>,
    /// How the sidecar writes this heartbeat, heartbeat answer or, for a reply, its error.
    pub template: Option<Template>,
    /// How often this heartbeat is sent: "25s", or a field of the server's handshake and its unit,
    /// as in "/pingInterval ms".
    pub every: Option<Interval>,
    /// The reply to this request may take any time, or never come.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub open_ended: bool,
    /// False for a client's handshake that only confirms the server's, and gets no answer.
    pub answered: Option<bool>,
    /// The fields of a server's handshake that the client keeps, so a restart must not change them.
    pub stable: Option<Paths>,
    /// False for a server's handshake after which `solo_hold` and `reconnect` are not safe.
    pub replayable: Option<bool>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub(super) enum Sender {
    Client,
    Server,
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub(super) enum MessageFormat {
    Text,
    Binary,
}

/// One field or a list of them.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[serde(try_from = "toml::Value")]
#[cfg_attr(feature = "server", schemars(with = "serde_json::Value", !try_from))]
pub(super) struct Paths(pub Vec<FieldPath>);

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[serde(try_from = "String")]
#[cfg_attr(feature = "server", schemars(with = "String", !try_from))]
pub enum Interval {
    Fixed(Duration),
    /// The server's handshake gives the number of `unit`s in this field.
    Announced {
        field: FieldPath,
        unit: Duration,
    },
}

impl Description {
    pub fn of_preset(name: &str) -> Self {
        Self { preset: Some(name.into()), ..Self::default() }
    }

    /// Fills in from the preset what this description leaves out. Its own messages go first.
    pub(super) fn merged_with_preset(self) -> Result<Self, DescriptionError> {
        let Some(name) = &self.preset else { return Ok(self) };
        let base = Self::parse_preset(Self::preset_text(name)?).expect("presets are tested");
        let mut base = base.merged_with_preset()?;
        if self.error.is_some() {
            // A variant keeps its own error only if this one is written for another encoding.
            let body = self.body.or(base.body);
            for variant in base.variants.iter_mut().filter(|it| it.body.or(body) == body) {
                variant.error = None;
            }
        }
        Ok(Self {
            preset: None,
            header: self.header.or(base.header),
            server_header: self.server_header.or(base.server_header),
            delimiter: self.delimiter.or(base.delimiter),
            format: self.format.or(base.format),
            body: self.body.or(base.body),
            zlib: self.zlib.or(base.zlib),
            id: self.id.or(base.id),
            route: self.route.or(base.route),
            fields: base.fields.into_iter().chain(self.fields).collect(),
            echo: self.echo.or(base.echo),
            names: base.names.into_iter().chain(self.names).collect(),
            replies: base.replies.into_iter().chain(self.replies).collect(),
            error: self.error.or(base.error),
            declined: self.declined.into_iter().chain(base.declined).collect(),
            inconclusive: self.inconclusive.into_iter().chain(base.inconclusive).collect(),
            messages: self.messages.into_iter().chain(base.messages).collect(),
            variants: self.variants.into_iter().chain(base.variants).collect(),
            batches: self.batches.or(base.batches),
            ignore_case: self.ignore_case.or(base.ignore_case),
            ignore_key_case: self.ignore_key_case.or(base.ignore_key_case),
            pomelo_dictionary: self.pomelo_dictionary.or(base.pomelo_dictionary),
            hold: self.hold.or(base.hold),
            reconnect: self.reconnect.or(base.reconnect),
            on_restart: self.on_restart.or(base.on_restart),
            replay: self.replay.into_iter().chain(base.replay).collect(),
            retry_code: self.retry_code.or(base.retry_code),
            over_http: self.over_http.into_iter().chain(base.over_http).collect(),
            engine_io: self.engine_io.or(base.engine_io),
        })
    }

    /// It goes by way of JSON, which an edge has to read anyway. The `toml` crate's own way would add
    /// a tenth of a megabyte to the library.
    fn parse_preset(text: &str) -> Option<Self> {
        let json = serde_json::to_vec(&text.parse::<toml::Table>().ok()?).ok()?;
        serde_json::from_slice(&json).ok()
    }

    /// The description of a connection that has chosen this variant. Since the handshake has named
    /// the encoding, the type of a WebSocket message no longer matters.
    pub(super) fn with_variant(&self, variant: &VariantDescription) -> Self {
        let (mut description, variant) = (Self { format: None, ..self.clone() }, variant.clone());
        if variant.header.is_some() {
            description.header = variant.header;
            description.server_header = None;
            description.delimiter = None;
        }
        if !variant.messages.is_empty() {
            description.messages = variant.messages;
        }
        description.body = variant.body.or(description.body);
        description.id = variant.id.or(description.id);
        description.route = variant.route.or(description.route);
        description.error = variant.error.or(description.error);
        description
    }

    /// Keys that are not set are left out, so that an older edge meets only the new keys in use.
    pub(super) fn export(&self) -> bytes::Bytes {
        fn drop_nulls(value: &mut serde_json::Value) {
            if let Some(object) = value.as_object_mut() {
                object.retain(|_, member| !member.is_null());
                object.values_mut().for_each(drop_nulls);
            }
            value.as_array_mut().into_iter().flatten().for_each(drop_nulls);
        }
        let mut json = serde_json::to_value(self).expect("all its keys are text");
        drop_nulls(&mut json);
        json.to_string().into()
    }

    /// A preset as TOML, comments included.
    pub fn preset_text(name: &str) -> Result<&'static str, DescriptionError> {
        let found = PRESETS.iter().position(|known| known.eq_ignore_ascii_case(name.trim()));
        found.map(|position| PRESET_TEXTS[position]).ok_or_else(|| {
            let cause =
                format!("unknown protocol `{name}`, expected one of {}", PRESETS.join(", "));
            DescriptionError::from(cause).under(["preset".into()])
        })
    }

    pub(super) fn header(&self, from: Side) -> Header {
        match (from, &self.server_header) {
            (Side::Server, Some(header)) => header.clone(),
            _ => self.header.clone().unwrap_or_default(),
        }
    }
}

impl MessageDescription {
    pub fn sent_by(&self, side: Side) -> bool {
        let implied = match self.kind {
            Kind::Notification => Some(Sender::Client),
            Kind::Push => Some(Sender::Server),
            _ => None,
        };
        self.from.or(implied).is_none_or(|sender| side == sender.into())
    }
}

impl From<Sender> for Side {
    fn from(sender: Sender) -> Self {
        match sender {
            Sender::Client => Side::Client,
            Sender::Server => Side::Server,
        }
    }
}

impl From<MessageFormat> for Format {
    fn from(format: MessageFormat) -> Self {
        match format {
            MessageFormat::Text => Format::Text,
            MessageFormat::Binary => Format::Binary,
        }
    }
}

impl TryFrom<toml::Value> for Paths {
    type Error = DescriptionError;

    fn try_from(value: toml::Value) -> Result<Self, Self::Error> {
        let parse =
            |value: &toml::Value| value.as_str().ok_or("a field is written as text")?.parse();
        one_or_many(&value).iter().map(parse).collect::<Result<_, _>>().map(Self)
    }
}

impl Serialize for Interval {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let text = |time| humantime::format_duration(time).to_string();
        serializer.serialize_str(&match self {
            Self::Fixed(every) => text(*every),
            Self::Announced { field, unit } => {
                format!("{} {}", field.source(), text(*unit).trim_start_matches('1'))
            }
        })
    }
}

impl TryFrom<String> for Interval {
    type Error = DescriptionError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let announced = || {
            let (field, unit) = text.trim().rsplit_once(' ')?;
            let unit = humantime::parse_duration(&format!("1{unit}")).ok()?;
            Some(Self::Announced { field: field.parse().ok()?, unit })
        };
        let fixed = humantime::parse_duration(&text).ok().filter(|every| !every.is_zero());
        fixed.map(Self::Fixed).or_else(announced).ok_or_else(|| {
            "expected a time such as \"25s\", or a field and its unit, as in \"/interval ms\""
                .into()
        })
    }
}

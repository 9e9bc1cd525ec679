//! The `drain` and `upgrade` tables: how the process ends, or is replaced.

use std::{fmt, time::Duration};

use serde::{
    Deserialize, Deserializer,
    de::{self, IntoDeserializer, value::MapAccessDeserializer},
};

use super::units::{Period, Time, Timeout};

/// A drain of this length ends within the 30 s that Kubernetes allows by default.
const DEFAULT_REQUESTS: Duration = Duration::from_secs(25);
/// This leaves time for a migration of the store.
const DEFAULT_START: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UpgradeLimits {
    /// A new process must be ready within this time.
    pub start: Duration,
    /// The old one then keeps its sessions for this long, or until they end.
    pub sessions: Option<Duration>,
}

/// The limits of an upgrade by SIGUSR2.
#[derive(Default, Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, expecting = r#"a table, such as { sessions = "2h" }"#)]
pub(super) struct UpgradeTable {
    /// How long the new process may take to start.
    start: Option<Period>,
    /// How long the old process keeps its sessions. By default it does until they end.
    sessions: Option<Timeout>,
}

impl UpgradeTable {
    pub fn build(&self) -> UpgradeLimits {
        UpgradeLimits {
            start: self.start.map_or(DEFAULT_START, |time| time.0),
            sessions: self.sessions.and_then(|time| time.0),
        }
    }
}

/// The stages of a drain, in their order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Drain {
    /// New clients are served for this long after `/readyz` has failed.
    pub accept: Duration,
    /// Sessions then go on for up to this long.
    pub sessions: Duration,
    /// Pending requests then get up to this long.
    pub requests: Duration,
}

impl Drain {
    /// A game that quits should not seem to hang, whatever the network does.
    pub const ON_DEVICE: Self =
        Self { accept: Duration::ZERO, sessions: Duration::ZERO, requests: Duration::from_secs(1) };

    pub fn total(&self) -> Duration {
        self.accept + self.sessions + self.requests
    }
}

/// A time alone stands for `requests`.
#[cfg_attr(feature = "server", derive(schemars::JsonSchema), schemars(untagged))]
pub(super) enum DrainKey {
    Requests(Time),
    Stages(DrainTable),
}

/// The stages of a shutdown.
#[derive(Clone, Copy, Default, Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub(super) struct DrainTable {
    /// How long new clients are still served once /readyz fails, so that a balancer can notice.
    accept: Option<Time>,
    /// How long sessions may go on after that.
    sessions: Option<Time>,
    /// How long pending requests are waited for at the end.
    requests: Option<Time>,
}

impl DrainKey {
    pub fn build(key: Option<&Self>) -> Drain {
        let table = match key {
            Some(&Self::Requests(time)) => {
                DrainTable { requests: Some(time), ..Default::default() }
            }
            Some(&Self::Stages(table)) => table,
            None => DrainTable::default(),
        };
        Drain {
            accept: table.accept.map_or(Duration::ZERO, |time| time.0),
            sessions: table.sessions.map_or(Duration::ZERO, |time| time.0),
            requests: table.requests.map_or(DEFAULT_REQUESTS, |time| time.0),
        }
    }
}

impl<'de> Deserialize<'de> for DrainKey {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(DrainVisitor)
    }
}

/// An untagged enum would replace the cause of a bad value with one of its own.
struct DrainVisitor;

impl<'de> de::Visitor<'de> for DrainVisitor {
    type Value = DrainKey;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(r#"a time, or a table such as { accept = "15s", sessions = "10min" }"#)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<DrainKey, E> {
        Time::deserialize(text.into_deserializer()).map(DrainKey::Requests)
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<DrainKey, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_map<A: de::MapAccess<'de>>(self, table: A) -> Result<DrainKey, A::Error> {
        DrainTable::deserialize(MapAccessDeserializer::new(table)).map(DrainKey::Stages)
    }
}

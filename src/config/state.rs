//! Where records and dead letters go, and how replicas find one another.

use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::{
    Endpoint, Scheme, Secret,
    diagnostic::{At, Mistake, optional},
    units::Size,
};
use crate::net::http::ServiceUrl;

/// Where records that outlive a session are kept.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum State {
    Folder(PathBuf),
    Memory,
    /// The URL may hold a password.
    Redis(Secret),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Reports {
    /// With no file, dead letters go to the log.
    pub file: Option<PathBuf>,
    pub webhook: Option<ServiceUrl>,
    pub payloads: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fleet {
    pub listen: Endpoint,
    pub advertise: Option<Endpoint>,
}

/// Where replicas that share a Redis pass connections to this one. The default is a free port.
#[derive(Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, expecting = "a table, such as [fleet] with `listen` below it")]
pub(super) struct FleetTable {
    /// A host and port, such as "0.0.0.0:7444".
    listen: At<String>,
    /// The host and port that the others dial, if not this machine's own.
    advertise: Option<At<String>>,
}

/// Dead letters: requests that ended `unknown`, and messages given up on.
#[derive(Default, Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, expecting = "a table, such as [reports] with `webhook` below it")]
pub(super) struct ReportsTable {
    /// Where they are appended as JSON lines. The default is in the `state` folder.
    file: Option<PathBuf>,
    /// An http:// or https:// URL to which each is also posted.
    webhook: Option<At<Secret>>,
    /// Whether they include the message itself.
    #[serde(default)]
    payloads: bool,
}

impl State {
    pub(super) fn parse(text: &str, folder: &Path) -> Result<Self, String> {
        let text = text.trim();
        match text
            .split_once("://")
            .map(|(scheme, rest)| (scheme.to_lowercase().replace("valkey", "redis"), rest))
        {
            Some((scheme, rest)) if scheme.starts_with("redis") => {
                Ok(Self::Redis(format!("{scheme}://{rest}").as_str().into()))
            }
            None if text.eq_ignore_ascii_case("memory") => Ok(Self::Memory),
            None if text.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok()) => {
                Err("this looks like a server's address: start it with redis://".into())
            }
            // As a folder's name, a mistyped URL would put its password into the log.
            None if text.contains(':') && text.contains('@') => {
                Err("this looks like a server's URL: start it with redis://".into())
            }
            None if !text.is_empty() => Ok(Self::Folder(folder.join(text))),
            _ => Err("`state` is a folder, \"memory\" or a redis:// URL".into()),
        }
    }

    /// By default, a day of keys at 100 a second fits on disk.
    pub(super) fn limit(
        &self,
        given: &Option<At<Size>>,
        memory: Option<usize>,
    ) -> Result<u64, Mistake> {
        let memory = memory.map_or(u64::MAX, |bytes| bytes as u64);
        let given = optional(given, |size| match (self, size.0 as u64) {
            (Self::Redis(_), _) => Err("Redis is limited by its own `maxmemory`"),
            (_, ..0x10_0000) => Err("`state_limit` must be at least 1MiB"),
            (Self::Memory, bytes) if bytes > memory / 2 => {
                Err("records in memory count against `memory`, and may take half of it at most")
            }
            (_, bytes) => Ok(bytes),
        })?;
        Ok(given.unwrap_or(if *self == Self::Memory {
            (memory / 4).min(256 << 20)
        } else {
            4 << 30
        }))
    }
}

impl FleetTable {
    pub fn build(&self, state: &State) -> Result<Fleet, Mistake> {
        if !matches!(state, State::Redis(_)) {
            return Err(self.listen.mistake("[fleet] needs a Redis URL in `state`"));
        }
        let address = |text: &String| Endpoint::with_scheme(Scheme::Tcp, text.trim());
        Ok(Fleet {
            listen: self.listen.build(address)?,
            advertise: optional(&self.advertise, address)?,
        })
    }
}

impl ReportsTable {
    pub fn build(&self, state: &State, folder: &Path) -> Result<Reports, Mistake> {
        let file = match (&self.file, state) {
            (Some(file), _) => Some(folder.join(file)),
            (None, State::Folder(state)) => Some(state.join("dead-letters.jsonl")),
            (None, _) => None,
        };
        let webhook = optional(&self.webhook, |url| {
            ServiceUrl::parse(url.expose()).map_err(|cause| format!("`webhook` {cause}"))
        })?;
        Ok(Reports { file, webhook, payloads: self.payloads })
    }
}

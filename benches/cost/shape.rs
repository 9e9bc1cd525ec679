//! The shapes of shapes.toml: a load, and the proxies that carry it.

use anyhow::Result;
use serde::Deserialize;

use crate::load::Load;
use crate::proxy::Proxy;
use crate::rig::scenario::Scenario;
use crate::rig::target::Target;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Shape {
    pub name: String,
    #[serde(default)]
    pub load: Load,
    #[serde(default)]
    pub front: Front,
    /// In place of `load`, a scenario of the link benchmark, with a tunnel for each player.
    pub network: Option<Scenario>,
    /// Whether an origin compresses its links.
    #[serde(default)]
    pub compress: bool,
    pub then: Option<Event>,
    /// More keys for the `[[proxy]]`.
    #[serde(default)]
    pub proxy: String,
    /// The rules of the route that every request matches.
    #[serde(default)]
    pub route: String,
    /// How many routes stand before that one.
    #[serde(default)]
    pub unmatched_routes: u32,
    /// Whether tideover collects metrics.
    #[serde(default)]
    pub admin: bool,
    #[serde(default = "solo")]
    pub contenders: Vec<Proxy>,
    #[serde(default)]
    pub targets: Vec<Target<Proxy>>,
}

/// What the proxy is asked to speak.
#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Front {
    #[default]
    WebSocket,
    /// WebSocket, inside TLS that ends at the proxy.
    Tls,
    /// The same bytes as `WebSocket`, relayed as a plain stream.
    Tcp,
    /// Each request is a POST on a connection that is kept alive.
    Http,
}

/// What happens once the steady load has been measured.
#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Event {
    /// The players fall silent, and stay connected.
    Rest,
    Reload,
    /// The proxy freezes for long enough that every edge takes its link for dead.
    Freeze,
}

fn solo() -> Vec<Proxy> {
    vec![Proxy::Solo]
}

pub fn all() -> Result<Vec<Shape>> {
    #[derive(Deserialize)]
    struct File {
        shape: Vec<Shape>,
    }
    Ok(toml::from_str::<File>(include_str!("shapes.toml"))?.shape)
}

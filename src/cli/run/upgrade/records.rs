//! Makes sure that a new process uses the old one's records. Players of both retry in either, so
//! with two sets of records a purchase could run twice.

use serde::{Deserialize, Serialize};

use crate::{
    app::Running,
    config::{Config, State},
};

#[derive(Serialize, Deserialize)]
pub struct Records {
    store: String,
    /// Each proxy's name in the store, and its listeners.
    proxies: Vec<(String, Vec<String>)>,
}

impl Records {
    pub fn of(config: &Config, running: &Running) -> Self {
        let store = match &config.state {
            State::Folder(folder) => {
                std::path::absolute(folder).unwrap_or_default().display().to_string()
            }
            State::Memory => "memory".into(),
            // The password and the certificates may change.
            State::Redis(url) => {
                let (_, rest) = url.expose().split_once("://").unwrap_or_default();
                let hosts = rest.rsplit_once('@').map_or(rest, |(_, hosts)| hosts);
                hosts.split('?').next().unwrap_or_default().into()
            }
        };
        let proxies = running.names().iter().zip(running.proxies()).map(|(name, proxy)| {
            (name.clone(), proxy.settings().listen.iter().map(ToString::to_string).collect())
        });
        Self { store, proxies: proxies.collect() }
    }

    pub fn check_kept_by(&self, new: &Self) -> Result<(), String> {
        let refuse =
            |key| Err(format!("a change of {key} needs a restart, or a retry could run twice"));
        if self.store != new.store {
            return refuse("`state`");
        }
        let is_renamed = |(name, listeners): &(String, Vec<String>)| {
            new.proxies.iter().all(|(other, _)| other != name)
                && new.proxies.iter().flat_map(|(_, its)| its).any(|it| listeners.contains(it))
        };
        if self.proxies.iter().any(is_renamed) { refuse("`name`") } else { Ok(()) }
    }
}

//! The top of the file: the settings of the whole process.

use std::{collections::HashSet, net::IpAddr, path::Path};

#[cfg(feature = "server")]
use schemars::{JsonSchema, schema_for};
use serde::Deserialize;
use toml::{
    Spanned,
    de::{DeTable, DeValue},
};

use super::{
    Admin, ConfigError, Drain, Endpoint, Fleet, History, Proxy, Reports,
    admin::AdminTable,
    diagnostic::{At, Mistake, optional},
    environment::{self, Lookup},
    history::HistoryTable,
    life_cycle::{DrainKey, UpgradeLimits, UpgradeTable},
    proxy::ProxyTable,
    reader, requirements,
    state::{FleetTable, ReportsTable, State},
    text,
    units::Size,
    values::Tables,
};

const DEFAULT_MEMORY: usize = 1 << 30;

#[derive(Clone, Debug)]
pub struct Config {
    pub state: State,
    /// A folder or memory may hold this many bytes of records.
    pub state_limit: u64,
    pub history: History,
    pub reports: Reports,
    pub fleet: Option<Fleet>,
    pub drain: Drain,
    pub upgrade: UpgradeLimits,
    /// All sessions and requests together may hold this many bytes.
    pub memory: usize,
    pub admin: Option<Admin>,
    pub proxies: Vec<Proxy>,
}

impl Config {
    pub fn load(path: impl AsRef<Path>) -> Result<Self, ConfigError> {
        Self::parse(&text::read(path.as_ref())?, path)
    }

    /// `name` appears in errors, and relative paths in `text` are resolved beside it.
    pub fn parse(text: &str, name: impl AsRef<Path>) -> Result<Self, ConfigError> {
        let name = name.as_ref();
        Self::build(text, name.parent().unwrap_or(name), &environment::variable)
            .map_err(|mistake| mistake.locate(name, text))
    }

    /// Builds one proxy with default settings.
    pub fn from_flags(
        listen: &[String],
        upstream: &[String],
        protocol: Option<&str>,
    ) -> Result<Self, ConfigError> {
        let mut proxy = toml::Table::new();
        proxy.insert("listen".into(), listen.to_vec().into());
        proxy.insert("upstream".into(), upstream.to_vec().into());
        proxy.extend(protocol.map(|name| ("protocol".into(), name.into())));
        Self::build(&format!("[[proxy]]\n{proxy}"), Path::new(""), &environment::variable)
            .map_err(|mistake| ConfigError::about(Path::new("command line"), mistake.cause))
    }

    /// Builds an edge for the game at `server`. It reads and writes no file.
    pub fn edge(server: &Endpoint, listen: Endpoint) -> Self {
        Self {
            state: State::Memory,
            // An edge keeps no records.
            state_limit: 0,
            history: History::default(),
            reports: Reports::default(),
            fleet: None,
            drain: Drain::ON_DEVICE,
            upgrade: UpgradeTable::default().build(),
            memory: DEFAULT_MEMORY,
            admin: None,
            proxies: vec![Proxy::edge(server, listen)],
        }
    }

    /// Takes from `new` what needs no restart. A replaced process leaves the rest to its successor.
    pub fn with_reloadable_keys_of(&self, mut new: Self) -> Self {
        let proxies = self.proxies.iter().map(|old| {
            let is_same = |it: &Proxy| {
                it.name == old.name && it.listen.iter().any(|at| old.listen.contains(at))
            };
            let Some(position) = new.proxies.iter().position(is_same) else { return old.clone() };
            let mut proxy = new.proxies.remove(position);
            (proxy.listen, proxy.edges) = (old.listen.clone(), old.edges.clone());
            proxy
        });
        Self {
            proxies: proxies.collect(),
            drain: new.drain,
            upgrade: new.upgrade,
            memory: new.memory,
            ..self.clone()
        }
    }

    /// Returns the JSON schema of the file, for editors.
    #[cfg(feature = "server")]
    pub fn schema() -> schemars::Schema {
        let settings = schemars::generate::SchemaSettings::draft07();
        settings.into_generator().into_root_schema_for::<FileTable>()
    }

    pub(super) fn build(
        text: &str,
        folder: &Path,
        lookup: environment::Lookup,
    ) -> Result<Self, Mistake> {
        let mut document = DeTable::parse(text).map_err(|error| Mistake::in_syntax(error, text))?;
        environment::fill_in(document.get_mut(), lookup)?;
        let root = Spanned::new(document.span(), DeValue::Table(document.into_inner()));
        reader::read::<FileTable>(&root, home_of)?.build(folder, lookup)
    }
}

/// tideover's configuration file.
#[derive(Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
#[cfg_attr(feature = "server", schemars(title = "tideover"))]
pub(super) struct FileTable {
    /// Where records that outlive a session are kept: a folder, "memory" or a Redis URL.
    state: Option<At<String>>,
    /// How much a folder or memory may hold. The defaults are "4GiB" and "256MiB".
    state_limit: Option<At<Size>>,
    #[serde(default)]
    history: HistoryTable,
    #[serde(default)]
    reports: ReportsTable,
    fleet: Option<FleetTable>,
    /// How long a shutdown waits for pending requests, or a table of its stages.
    drain: Option<DrainKey>,
    #[serde(default)]
    upgrade: UpgradeTable,
    /// What sessions, requests and the records of `state = "memory"` may hold in memory together.
    memory: Option<Size>,
    admin: Option<AdminTable>,
    #[serde(default)]
    proxy: Tables<ProxyTable>,
}

impl FileTable {
    pub fn build(&self, folder: &Path, lookup: Lookup) -> Result<Config, Mistake> {
        if self.proxy.0.is_empty() {
            return Err(Mistake::anywhere("there is no [[proxy]] with `listen` and `upstream`"));
        }
        let state = match optional(&self.state, |text| State::parse(text, folder))? {
            Some(state) => state,
            None => environment::default("TIDEOVER_STATE", lookup, |text| {
                State::parse(text, Path::new(""))
            })?
            .unwrap_or_else(|| State::Folder(folder.join("tideover-state"))),
        };
        let admin = Admin::build(self.admin.as_ref(), lookup)?;
        let mut proxies = Vec::new();
        for table in &self.proxy.0 {
            let proxy = table.build(folder)?;
            requirements::check(table, &proxy.rules)?;
            proxies.push(proxy);
        }
        self.check_names()?;
        self.check_ports(admin.as_ref())?;
        let drain = DrainKey::build(self.drain.as_ref());
        let upgrade = self.upgrade.build();
        let memory = self.memory.map(|size| size.0);
        let state_limit = state.limit(&self.state_limit, memory)?;
        let history = self.history.build(&state, state_limit)?;
        let reports = self.reports.build(&state, folder)?;
        let fleet = self.fleet.as_ref().map(|fleet| fleet.build(&state)).transpose()?;
        let in_memory = if state == State::Memory { state_limit as usize } else { 0 };
        let memory = memory.unwrap_or(DEFAULT_MEMORY.max(in_memory.saturating_mul(2)));
        Ok(Config {
            memory,
            state,
            state_limit,
            history,
            reports,
            fleet,
            drain,
            upgrade,
            admin,
            proxies,
        })
    }

    fn check_names(&self) -> Result<(), Mistake> {
        let mut taken = HashSet::new();
        for proxy in &self.proxy.0 {
            if let Some((name, place)) = proxy.name()?.zip(proxy.name.as_ref())
                && !taken.insert(name.clone())
            {
                return Err(place.mistake(format!("two proxies are named `{name}`")));
            }
        }
        Ok(())
    }

    fn check_ports(&self, admin: Option<&Admin>) -> Result<(), Mistake> {
        let mut taken: HashSet<_> = admin.iter().map(|admin| admin.listen.authority()).collect();
        for ProxyTable { listen, upstream, .. } in &self.proxy.0 {
            for listener in listen.0.iter().filter(|listener| listener.port != 0) {
                if !taken.insert(listener.authority()) {
                    let address = listener.authority();
                    return Err(listen.mistake(format!("two listeners ask for {address}")));
                }
                if let Some(own) = upstream.0.iter().find(|server| leads_to(server, listener)) {
                    return Err(upstream.mistake(format!("{own} is this proxy's own listener")));
                }
            }
        }
        Ok(())
    }
}

fn leads_to(server: &Endpoint, listener: &Endpoint) -> bool {
    let everywhere = listener.host.parse().is_ok_and(|ip: IpAddr| ip.is_unspecified());
    let here = server.host == "localhost" || server.host == "127.0.0.1";
    server.port == listener.port && (server.host == listener.host || everywhere && here)
}

/// A key belongs to the header above it, so one that is added at the end of a file often lands in
/// the wrong table.
#[cfg(feature = "server")]
fn home_of(key: &str) -> Option<&'static str> {
    use super::{limits::LimitsTable, route::RouteTable};

    fn has<Table: JsonSchema>(key: &str) -> bool {
        schema_for!(Table).get("properties").is_some_and(|keys| keys.get(key).is_some())
    }
    match key {
        "route" => Some("in a header of its own, [[proxy.route]]"),
        _ if has::<ProxyTable>(key) => Some("right under [[proxy]], before the next header"),
        _ if has::<RouteTable>(key) => Some("under a [[proxy.route]]"),
        _ if has::<FileTable>(key) => Some("at the top of the file, before any header"),
        _ if has::<LimitsTable>(key) => Some("in the proxy's `limits = { … }`"),
        _ => None,
    }
}

/// The library has no schema to look the key up in.
#[cfg(not(feature = "server"))]
fn home_of(_: &str) -> Option<&'static str> {
    None
}

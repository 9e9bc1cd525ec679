//! The top of the file: the settings of the whole process.

use std::{collections::HashSet, net::IpAddr, path::Path, time::Duration};

use schemars::JsonSchema;
use serde::Deserialize;

use super::{
    Admin, Config, Endpoint,
    admin::AdminTable,
    diagnostic::{At, Mistake, optional},
    environment::{self, Lookup},
    proxy::ProxyTable,
    shapes::Tables,
    state::{FleetTable, ReportsTable, State},
    units::{Size, Time},
};

/// Ends within the 30 s that Kubernetes allows by default.
const DEFAULT_DRAIN: Duration = Duration::from_secs(25);
const DEFAULT_MEMORY: usize = 1 << 30;

/// tideover's configuration file.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(title = "tideover")]
pub(super) struct FileTable {
    /// Where records that outlive a session are kept: a folder, "memory" or a Redis URL.
    state: Option<At<String>>,
    /// How much a folder or memory may hold. The defaults are "4GiB" and "256MiB".
    state_limit: Option<At<Size>>,
    #[serde(default)]
    reports: ReportsTable,
    fleet: Option<FleetTable>,
    /// How long a shutdown waits for pending requests.
    drain: Option<Time>,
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
        let proxies = self.proxy.0.iter().map(|proxy| proxy.build(folder));
        let proxies = proxies.collect::<Result<_, _>>()?;
        self.check_names()?;
        self.check_ports(admin.as_ref())?;
        let drain = self.drain.map_or(DEFAULT_DRAIN, |time| time.0);
        let memory = self.memory.map(|size| size.0);
        let state_limit = state.limit(&self.state_limit, memory)?;
        let reports = self.reports.build(&state, folder)?;
        let fleet = self.fleet.as_ref().map(|fleet| fleet.build(&state)).transpose()?;
        let in_memory = if state == State::Memory { state_limit as usize } else { 0 };
        let memory = memory.unwrap_or(DEFAULT_MEMORY.max(in_memory.saturating_mul(2)));
        Ok(Config { memory, state, state_limit, reports, fleet, drain, admin, proxies })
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

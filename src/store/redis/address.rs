//! Reads `redis[s][+sentinel|+cluster]://[user:password@]host[,host…][/primary][/db][?options]`.
//!
//! No error repeats any part of the URL, since a mistyped password could be in any of them.

use std::{fmt, fs};

use redis::{
    ConnectionAddr, ConnectionInfo, IntoConnectionInfo, RedisConnectionInfo, TlsCertificates,
    io::tcp::TcpSettings,
};

const SENTINEL_PORT: u16 = 26379;
const OPTIONS: &str = "the options are `trust` with rediss, and `sentinel_user` and `sentinel_password` with +sentinel";

pub struct Address {
    pub topology: Topology,
    /// The data nodes, or the sentinels with the data nodes' credentials.
    pub nodes: Vec<ConnectionInfo>,
    /// These certificates replace the system's roots.
    pub trust: Option<TlsCertificates>,
}

pub enum Topology {
    Single,
    Sentinel { primary: String, credentials: RedisConnectionInfo },
    Cluster,
}

impl Address {
    pub fn parse(url: &str) -> Result<Self, String> {
        let (scheme, rest) = url.split_once("://").ok_or("it has no scheme")?;
        let (scheme, kind) = scheme.split_once('+').unwrap_or((scheme, ""));
        let (credentials, rest) = rest.rsplit_once('@').unwrap_or(("", rest));
        if credentials.contains(['/', '?', '#']) {
            return Err("percent-encode `/`, `?`, `#` and `@` in passwords".into());
        }
        let (rest, options) = rest.split_once('?').unwrap_or((rest, ""));
        let (hosts, path) = rest.split_once('/').unwrap_or((rest, ""));
        let (primary, database) = path.split_once('/').unwrap_or((path, ""));
        let (topology, database) = match (scheme, kind) {
            ("redis" | "rediss", "") if hosts.contains(',') => {
                return Err("several hosts need redis+sentinel:// or redis+cluster://".into());
            }
            ("redis" | "rediss", "") => (Topology::Single, path),
            ("redis" | "rediss", "cluster") => (Topology::Cluster, path),
            ("redis" | "rediss", "sentinel") if primary.is_empty() => {
                return Err(
                    "name the primary after the sentinels, as in redis+sentinel://a,b/mymaster"
                        .into(),
                );
            }
            ("redis" | "rediss", "sentinel") => (
                Topology::Sentinel {
                    primary: primary.into(),
                    credentials: RedisConnectionInfo::default(),
                },
                database,
            ),
            _ => {
                return Err(
                    "the scheme is redis or rediss, alone or with +sentinel or +cluster".into()
                );
            }
        };
        let node = |host: &str| {
            let mut url =
                url::Url::parse(&format!("{scheme}://{credentials}@{}/{database}", host.trim()))
                    .map_err(|error| error.to_string())?;
            if kind == "sentinel" && url.port().is_none() {
                let _ = url.set_port(Some(SENTINEL_PORT));
            }
            let node = url.into_connection_info().map_err(|error| error.to_string())?;
            Ok(node.set_tcp_settings(TcpSettings::default().set_nodelay(true)))
        };
        let nodes = hosts.split(',').map(node).collect::<Result<_, String>>()?;
        let mut address = Self { topology, nodes, trust: None };
        // Unlike in a form, `+` stands for itself: generated passwords often have one.
        for (name, value) in url::form_urlencoded::parse(options.replace('+', "%2B").as_bytes()) {
            address.set(&name, &value)?;
        }
        Ok(address)
    }

    fn set(&mut self, option: &str, value: &str) -> Result<(), String> {
        let is_secure = matches!(self.nodes[0].addr(), ConnectionAddr::TcpTls { .. });
        match (option, &mut self.topology) {
            ("trust", _) if is_secure => {
                let roots = fs::read(value);
                let roots =
                    roots.map_err(|error| format!("cannot read its `trust` file: {error}"))?;
                self.trust = Some(TlsCertificates { client_tls: None, root_cert: Some(roots) });
            }
            ("sentinel_user", Topology::Sentinel { credentials, .. }) => {
                *credentials = credentials.clone().set_username(value);
            }
            ("sentinel_password", Topology::Sentinel { credentials, .. }) => {
                *credentials = credentials.clone().set_password(value);
            }
            _ => return Err(OPTIONS.into()),
        }
        Ok(())
    }
}

/// Shows the hosts alone, so that no password is logged.
impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let hosts: Vec<_> = self.nodes.iter().map(|node| node.addr().to_string()).collect();
        f.write_str(&hosts.join(","))
    }
}

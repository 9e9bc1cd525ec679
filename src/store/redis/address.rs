//! Reads `redis[s][+sentinel|+cluster]://[user:password@]host[,host…][/primary][/db][?options]`.
//!
//! No error repeats any part of the URL, since a mistyped password could be in any of them.

use std::{fmt, fs, path::PathBuf};

use redis::{
    Client, ClientTlsConfig, ConnectionAddr, ConnectionInfo, IntoConnectionInfo,
    RedisConnectionInfo, TlsCertificates, io::tcp::TcpSettings,
};

const BOM: &[u8] = "\u{feff}".as_bytes();
const SENTINEL_PORT: u16 = 26379;
const OPTIONS: &str = "the options are `trust`, `cert` and `key` with rediss, and `sentinel_user` and `sentinel_password` with +sentinel";

pub struct Address {
    pub topology: Topology,
    /// The data nodes, or the sentinels with the data nodes' credentials.
    pub nodes: Vec<ConnectionInfo>,
    /// The certificates in this file replace the system's roots.
    trust: Option<PathBuf>,
    /// These two files hold the client's certificate and its key.
    cert: Option<PathBuf>,
    key: Option<PathBuf>,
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
        let mut address = Self { topology, nodes, trust: None, cert: None, key: None };
        // Unlike in a form, `+` stands for itself: generated passwords often have one.
        for (name, value) in form_urlencoded::parse(options.replace('+', "%2B").as_bytes()) {
            address.set(&name, &value)?;
        }
        if let Some(certificates) = address.certificates()? {
            // The crate's own error can quote a line of the key.
            Client::build_with_tls(address.nodes[0].clone(), certificates).map_err(|_| {
                "`trust` and `cert` must hold PEM certificates, and `key` an unencrypted PEM key"
            })?;
        }
        Ok(address)
    }

    /// Reads the files anew, so that a renewed certificate needs no restart.
    pub fn certificates(&self) -> Result<Option<TlsCertificates>, String> {
        let read = |option: &str, path: &Option<PathBuf>| {
            let bytes = path.as_ref().map(fs::read).transpose();
            let bytes =
                bytes.map_err(|error| format!("cannot read its `{option}` file: {error}"))?;
            Ok::<_, String>(bytes.map(|pem| pem.strip_prefix(BOM).unwrap_or(&pem).to_vec()))
        };
        let client_tls = match (read("cert", &self.cert)?, read("key", &self.key)?) {
            (Some(client_cert), Some(client_key)) => {
                Some(ClientTlsConfig { client_cert, client_key })
            }
            (None, None) => None,
            _ => return Err("`cert` and `key` go together".into()),
        };
        let root_cert = read("trust", &self.trust)?;
        let has_any = client_tls.is_some() || root_cert.is_some();
        Ok(has_any.then_some(TlsCertificates { client_tls, root_cert }))
    }

    pub fn lacks_certificate(&self) -> bool {
        self.is_secure() && self.cert.is_none()
    }

    fn is_secure(&self) -> bool {
        matches!(self.nodes[0].addr(), ConnectionAddr::TcpTls { .. })
    }

    fn set(&mut self, option: &str, value: &str) -> Result<(), String> {
        let is_secure = self.is_secure();
        match (option, &mut self.topology) {
            ("trust", _) if is_secure => self.trust = Some(value.into()),
            ("cert", _) if is_secure => self.cert = Some(value.into()),
            ("key", _) if is_secure => self.key = Some(value.into()),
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

//! Addresses to listen on and to dial, such as `ws://127.0.0.1:9000`.

use std::{fmt, net::SocketAddr, str::FromStr};

use http::uri::Authority;
use serde::Deserialize;

use super::hints::unknown;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scheme {
    Ws,
    Wss,
    Http,
    Https,
    Tcp,
    Tls,
    Link,
}

impl Scheme {
    const ALL: [Self; 7] =
        [Self::Ws, Self::Wss, Self::Http, Self::Https, Self::Tcp, Self::Tls, Self::Link];

    pub fn name(self) -> &'static str {
        match self {
            Self::Ws => "ws",
            Self::Wss => "wss",
            Self::Http => "http",
            Self::Https => "https",
            Self::Tcp => "tcp",
            Self::Tls => "tls",
            Self::Link => "link",
        }
    }

    /// Whether it carries HTTP requests and WebSocket upgrades.
    pub fn is_web(self) -> bool {
        matches!(self, Self::Ws | Self::Wss | Self::Http | Self::Https)
    }

    /// Whether it carries a raw byte stream.
    pub fn is_stream(self) -> bool {
        matches!(self, Self::Tcp | Self::Tls)
    }

    /// Whether it uses the proxy's `tls` files. A link has its own.
    pub fn is_tls(self) -> bool {
        matches!(self, Self::Wss | Self::Https | Self::Tls)
    }

    fn default_port(self) -> Option<u16> {
        self.is_web().then_some(if self.is_tls() { 443 } else { 80 })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize)]
#[serde(try_from = "String")]
pub struct Endpoint {
    pub scheme: Scheme,
    /// A name or an address; an IPv6 address has no brackets here.
    pub host: String,
    /// On a listener, 0 asks for a free port.
    pub port: u16,
}

impl Endpoint {
    /// The endpoint of a bound socket.
    pub fn at(scheme: Scheme, address: SocketAddr) -> Self {
        Self { scheme, host: address.ip().to_string(), port: address.port() }
    }

    /// `host:port`, as in a URL.
    pub fn authority(&self) -> String {
        let Self { host, port, .. } = self;
        if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
    }

    /// As [`Endpoint::authority`], without a port that is the scheme's default.
    pub fn host_header(&self) -> String {
        let authority = self.authority();
        match authority.rsplit_once(':') {
            Some((host, _)) if self.scheme.default_port() == Some(self.port) => host.to_owned(),
            _ => authority,
        }
    }

    pub(super) fn with_scheme(scheme: Scheme, address: &str) -> Result<Self, String> {
        let address = address.strip_suffix('/').unwrap_or(address);
        // These two do not quote the address, which may hold a password or a token.
        if address.contains('@') {
            return Err("an address takes no user name or password".into());
        }
        if address.contains(['/', '?', '#']) {
            return Err("an address takes no path or query: the client's own are passed on".into());
        }
        let malformed =
            || format!("`{address}` is not a host and port, such as 0.0.0.0:7000 or [::1]:7000");
        let authority: Authority = address.parse().map_err(|_| malformed())?;
        let port = match address.strip_prefix(authority.host()) {
            Some("") => scheme.default_port(),
            _ => authority.port_u16(),
        };
        let host = authority.host().trim_matches(['[', ']']).to_lowercase();
        match port {
            Some(port) if !host.is_empty() && !host.contains('*') => {
                Ok(Self { scheme, host, port })
            }
            _ => Err(malformed()),
        }
    }
}

impl FromStr for Endpoint {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, address) = text
            .trim()
            .split_once("://")
            .ok_or("an address starts with its scheme, as in ws://127.0.0.1:9000 or tcp://…")?;
        let scheme = Scheme::ALL
            .into_iter()
            .find(|scheme| scheme.name().eq_ignore_ascii_case(name))
            .ok_or_else(|| unknown("scheme", name, &Scheme::ALL.map(Scheme::name)))?;
        Self::with_scheme(scheme, address)
    }
}

impl TryFrom<String> for Endpoint {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}://{}", self.scheme.name(), self.authority())
    }
}

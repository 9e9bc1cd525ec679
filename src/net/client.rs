//! Works out a client's address, and passes it on to the server.

use std::net::{IpAddr, SocketAddr};

#[cfg(feature = "server")]
use http::header::VIA;
use http::{HeaderMap, HeaderName, HeaderValue, header::FORWARDED};
use serde::{Deserialize, Serialize};

use crate::net::http::tokens;
use ipnet::IpNet;

const X_FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
pub const X_FORWARDED_PROTO: HeaderName = HeaderName::from_static("x-forwarded-proto");
const X_FORWARDED_HOST: HeaderName = HeaderName::from_static("x-forwarded-host");
const X_FORWARDED_PORT: HeaderName = HeaderName::from_static("x-forwarded-port");
const X_REAL_IP: HeaderName = HeaderName::from_static("x-real-ip");

/// A set of IP networks, such as those of the trusted balancers.
#[derive(Clone, Debug, Default)]
pub struct Networks(Vec<IpNet>);

impl Networks {
    pub fn contains(&self, address: IpAddr) -> bool {
        self.0.iter().any(|network| network.contains(&address.to_canonical()))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn parse(texts: &[String]) -> Result<Self, String> {
        let network = |text: &str| {
            let parsed = text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
            parsed
                .map_err(|_| format!("`{text}` is not an address or a network, such as 10.0.0.0/8"))
        };
        texts.iter().map(|text| network(text.trim())).collect::<Result<_, _>>().map(Self)
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Client {
    /// This comes from the socket, or from a trusted balancer's PROXY header.
    pub address: SocketAddr,
    /// The client connected to this address.
    pub dialled: SocketAddr,
    /// The client spoke TLS to this process.
    pub secure: bool,
    pub via: Via,
    /// Holds the address from which its edge's link was first made. `address` follows a roaming edge.
    pub first_address: Option<IpAddr>,
}

/// How a client's connection reaches this process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Via {
    Socket,
    /// Over an edge's link, inside which no proxy has seen or set its headers.
    Edge,
    /// Over a link that carries only the session of its first carrier's request, as a browser's does.
    /// Its headers are those of an ordinary request.
    Page,
}

/// What one replica tells another of a connection that it forwards.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ForwardedClient {
    pub client: Client,
    /// The client is an edge with a client certificate.
    pub is_certified: bool,
    /// The link runs over UDP, so packets can be lost before they reach the replica in between.
    pub lossy: bool,
}

impl Client {
    pub fn new(address: SocketAddr, dialled: SocketAddr, via: Via) -> Self {
        Self { address, dialled, secure: false, via, first_address: None }
    }

    pub fn is_linked(&self) -> bool {
        self.via != Via::Socket
    }

    /// Returns the edge whose carrier this client's request is, as far as its proxies name it.
    #[cfg(feature = "server")]
    pub(crate) fn as_edge(&self, via: Via, headers: &HeaderMap, trusted: &Networks) -> Self {
        let address = SocketAddr::new(self.behind_proxies(headers, trusted), self.address.port());
        Self::new(address, self.dialled, via)
    }

    /// Whether a request shows that it has passed an HTTP proxy. Not every proxy leaves a sign.
    #[cfg(feature = "server")]
    pub(crate) fn is_proxied(&self, headers: &HeaderMap, trusted: &Networks) -> bool {
        let signs =
            [FORWARDED, VIA, X_FORWARDED_FOR, X_FORWARDED_HOST, X_FORWARDED_PROTO, X_REAL_IP];
        self.is_trusted(trusted) || signs.iter().any(|name| headers.contains_key(name))
    }

    /// Returns the nearest address that is not a trusted proxy's. Anything further back in
    /// `X-Forwarded-For` could have been made up there.
    pub(crate) fn behind_proxies(&self, headers: &HeaderMap, trusted: &Networks) -> IpAddr {
        if !self.is_trusted(trusted) {
            return self.address.ip();
        }
        let mut hops = tokens(headers, X_FORWARDED_FOR).rev().map_while(parse_hop);
        let mut nearest = self.address.ip();
        while trusted.contains(nearest)
            && let Some(hop) = hops.next()
        {
            nearest = hop;
        }
        nearest
    }

    /// Returns the address by which a client with no `player` is kept on one server.
    #[cfg(feature = "server")]
    pub(crate) fn affinity_address(&self, headers: &HeaderMap, trusted: &Networks) -> IpAddr {
        if self.is_trusted(trusted) {
            return self.behind_proxies(headers, trusted);
        }
        // With no `trusted`, all the players of a balancer would share one server. A client that
        // makes the header up gains nothing but another server.
        if trusted.is_empty()
            && let Some(hop) = last_hop(headers)
        {
            return hop;
        }
        self.first_address.unwrap_or(self.address.ip())
    }

    /// Appends this client to `X-Forwarded-For`. Once some networks are trusted, what the others
    /// claim about earlier hops is dropped.
    pub(crate) fn add_forwarded_headers(&self, headers: &mut HeaderMap, trusted: &Networks) {
        let trusted_peer = self.is_trusted(trusted);
        // A link is encrypted. An edge can only claim less, which a client could by dialling `http`.
        let is_plain = headers.get(X_FORWARDED_PROTO).is_some_and(|scheme| scheme == "http");
        if !trusted_peer && !trusted.is_empty() {
            for name in [
                FORWARDED,
                X_FORWARDED_FOR,
                X_FORWARDED_HOST,
                X_FORWARDED_PORT,
                X_FORWARDED_PROTO,
                X_REAL_IP,
            ] {
                headers.remove(name);
            }
        }
        let address = self.address.ip().to_canonical().to_string();
        let earlier = headers.get_all(X_FORWARDED_FOR).iter().map(HeaderValue::as_bytes);
        let hops = earlier.chain([address.as_bytes()]).collect::<Vec<_>>().join(&b", "[..]);
        let hops = HeaderValue::try_from(hops).expect("joined from header values and an address");
        headers.insert(X_FORWARDED_FOR, hops);
        if self.via == Via::Edge {
            let scheme = if is_plain { "http" } else { "https" };
            headers.insert(X_FORWARDED_PROTO, HeaderValue::from_static(scheme));
        } else if self.secure && !(trusted_peer && headers.contains_key(X_FORWARDED_PROTO)) {
            headers.insert(X_FORWARDED_PROTO, HeaderValue::from_static("https"));
        }
    }

    /// Whether the client spoke TLS to this process, or to a trusted balancer in front of it.
    pub(crate) fn used_https(&self, headers: &HeaderMap, trusted: &Networks) -> bool {
        match headers.get(X_FORWARDED_PROTO) {
            Some(scheme) if self.is_trusted(trusted) => scheme == "https",
            _ => self.secure,
        }
    }

    /// A balancer cannot see into a link, so the headers there are the player's own.
    fn is_trusted(&self, trusted: &Networks) -> bool {
        self.via != Via::Edge && trusted.contains(self.address.ip())
    }
}

#[cfg(feature = "server")]
fn last_hop(headers: &HeaderMap) -> Option<IpAddr> {
    tokens(headers, X_FORWARDED_FOR).next_back().and_then(parse_hop)
}

/// Some balancers add the port.
fn parse_hop(hop: &str) -> Option<IpAddr> {
    let address = hop.parse().or_else(|_| hop.parse().map(|socket: SocketAddr| socket.ip()));
    address.ok().map(|address| address.to_canonical())
}

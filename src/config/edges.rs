//! The `edges` key, which makes a web proxy an origin too.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
};

#[cfg(feature = "server")]
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{
    Deserialize, Deserializer,
    de::{self, value::MapAccessDeserializer},
};

use super::endpoint::{Endpoint, Scheme};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Edges {
    /// The host and port to which edges send UDP. An empty host stands for that of the game's URL.
    /// By default they send it to the port of the socket.
    pub udp: Option<(String, u16)>,
    /// Where the UDP socket is bound. By default that is the address of the first web listener.
    pub listen: Option<SocketAddr>,
}

/// `None` for `edges = false`.
pub(super) struct EdgesKey(Option<EdgesTable>);

#[derive(Default, Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
struct EdgesTable {
    /// Where edges send UDP, such as "game.example.com:7443". The default is the listener's port.
    udp: Option<String>,
    /// Where to bind the UDP socket, such as "0.0.0.0:7000", if a port mapping leads `udp` there.
    listen: Option<String>,
}

impl EdgesKey {
    pub fn build(&self, listeners: &[Endpoint]) -> Result<Option<Edges>, String> {
        let Some(table) = &self.0 else { return Ok(None) };
        let Some(listener) = listeners.iter().find(|listener| listener.scheme.is_web()) else {
            return Err("`edges` needs a ws or wss listener; raw TCP pairs over link://".into());
        };
        let udp = table.udp.as_ref().map(|text| Endpoint::with_scheme(Scheme::Link, text.trim()));
        let udp = udp.transpose()?;
        if udp.as_ref().is_some_and(|udp| udp.port == 0) {
            return Err("`udp` needs the real port to which edges send".into());
        }
        let listen = match &table.listen {
            Some(text) => Some(text.trim().parse().map_err(|_| {
                format!("`{text}` is not an IP address and a port, such as 0.0.0.0:7000")
            })?),
            None => udp.as_ref().map(|udp| socket_for(udp, listener)),
        };
        let is_any = |host: &str| host.parse().is_ok_and(|ip: IpAddr| ip.is_unspecified());
        let udp = udp.map(|it| (if is_any(&it.host) { String::new() } else { it.host }, it.port));
        Ok(Some(Edges { udp, listen }))
    }
}

/// A public address is seldom one of the machine's own, so its port is bound on all interfaces.
fn socket_for(udp: &Endpoint, listener: &Endpoint) -> SocketAddr {
    let address = match udp.host.parse::<IpAddr>() {
        Ok(address) if address.is_loopback() => address,
        _ if udp.host.contains(':') || listener.host.contains(':') => Ipv6Addr::UNSPECIFIED.into(),
        _ => Ipv4Addr::UNSPECIFIED.into(),
    };
    SocketAddr::new(address, udp.port)
}

impl<'de> Deserialize<'de> for EdgesKey {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self(None))
    }
}

/// An untagged enum would replace the cause of a mistake in the table with one of its own.
impl<'de> de::Visitor<'de> for EdgesKey {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(r#"true, or a table such as { udp = "game.example.com:7443" }"#)
    }

    fn visit_bool<E: de::Error>(self, is_on: bool) -> Result<Self, E> {
        Ok(Self(is_on.then(EdgesTable::default)))
    }

    fn visit_map<A: de::MapAccess<'de>>(self, table: A) -> Result<Self, A::Error> {
        EdgesTable::deserialize(MapAccessDeserializer::new(table)).map(Some).map(Self)
    }
}

#[cfg(feature = "server")]
impl JsonSchema for EdgesKey {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "Edges".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        json_schema!({ "anyOf": [{ "type": "boolean" }, generator.subschema_for::<EdgesTable>()] })
    }
}

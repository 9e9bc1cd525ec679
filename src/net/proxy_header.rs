//! The PROXY protocol's header, which tells a TCP server whose connection this is.

use std::{
    io,
    net::{IpAddr, SocketAddr},
};

use ppp::{v1, v2};
use tokio::io::{AsyncRead, AsyncReadExt};

/// The client's address, and the one that it dialled.
pub type Addresses = (SocketAddr, SocketAddr);

const MAX_V1_LEN: usize = 107;

/// Reads a header of either version, and not a byte more. A balancer's own connections, such as
/// health checks, name no addresses.
pub async fn read(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Option<Addresses>> {
    let mut header = vec![0; v1::PROTOCOL_PREFIX.len()];
    stream.read_exact(&mut header).await?;
    if header == v1::PROTOCOL_PREFIX.as_bytes() {
        while !header.ends_with(b"\r\n") && header.len() < MAX_V1_LEN {
            header.push(stream.read_u8().await?);
        }
        return Ok(match v1::Header::try_from(&header[..]).map_err(io::Error::other)?.addresses {
            v1::Addresses::Tcp4(told) => Some(from_v4(told)),
            v1::Addresses::Tcp6(told) => Some(from_v6(told)),
            v1::Addresses::Unknown => None,
        });
    }
    if !v2::PROTOCOL_PREFIX.starts_with(&header) {
        return Err(io::Error::other("no PROXY header"));
    }
    // The signature, two bytes of flags, and the length of the rest.
    let mut fixed = [0; 11];
    stream.read_exact(&mut fixed).await?;
    header.extend(fixed);
    let length = u16::from_be_bytes([fixed[9], fixed[10]]);
    stream.take(length.into()).read_to_end(&mut header).await?;
    let header = v2::Header::try_from(&header[..]).map_err(io::Error::other)?;
    Ok(match (header.command, header.addresses) {
        (v2::Command::Proxy, v2::Addresses::IPv4(told)) => Some(from_v4(told)),
        (v2::Command::Proxy, v2::Addresses::IPv6(told)) => Some(from_v6(told)),
        _ => None,
    })
}

pub fn text(addresses: Option<Addresses>) -> Vec<u8> {
    addresses.map(one_family).map_or(v1::Addresses::Unknown, Into::into).to_string().into()
}

pub fn binary(addresses: Option<Addresses>) -> Vec<u8> {
    let (command, protocol, addresses) = match addresses.map(one_family) {
        Some(addresses) => (v2::Command::Proxy, v2::Protocol::Stream, addresses.into()),
        None => (v2::Command::Local, v2::Protocol::Unspecified, v2::Addresses::Unspecified),
    };
    let header = v2::Builder::with_addresses(v2::Version::Two | command, protocol, addresses);
    header.build().expect("two addresses fit in a header")
}

/// A header cannot mix IPv4 and IPv6.
fn one_family((source, destination): Addresses) -> Addresses {
    let both_v4 = [source, destination].iter().all(|end| end.ip().to_canonical().is_ipv4());
    let convert = |end: SocketAddr| match end.ip().to_canonical() {
        IpAddr::V4(ip) if !both_v4 => (ip.to_ipv6_mapped(), end.port()).into(),
        ip => (ip, end.port()).into(),
    };
    (convert(source), convert(destination))
}

fn from_v4(told: v1::IPv4) -> Addresses {
    let source = (told.source_address, told.source_port);
    (source.into(), (told.destination_address, told.destination_port).into())
}

fn from_v6(told: v1::IPv6) -> Addresses {
    let source = (told.source_address.to_canonical(), told.source_port);
    (source.into(), (told.destination_address, told.destination_port).into())
}

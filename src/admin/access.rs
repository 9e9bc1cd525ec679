//! Who may use the status page and the admin API.

use std::net::IpAddr;

use data_encoding::BASE64;
use http::{HeaderMap, header, uri::Authority};
use subtle::ConstantTimeEq;

use crate::config::Secret;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Denial {
    OtherOrigin,
    WrongToken,
    NoTokenSet,
}

/// A token, once set, is always needed. Without one, only a port on loopback serves anybody.
pub fn check(headers: &HeaderMap, token: Option<&Secret>, bound: IpAddr) -> Result<(), Denial> {
    if is_from_another_origin(headers) {
        return Err(Denial::OtherOrigin);
    }
    match token {
        Some(token) => match presented_token(headers) {
            Some(presented) if presented.ct_eq(token.expose().as_bytes()).into() => Ok(()),
            _ => Err(Denial::WrongToken),
        },
        None if !bound.is_loopback() => Err(Denial::NoTokenSet),
        // A site that points its own name at 127.0.0.1 differs from our origin only by that name.
        None if !names_loopback(headers) => Err(Denial::OtherOrigin),
        None => Ok(()),
    }
}

fn text(headers: &HeaderMap, name: impl header::AsHeaderName) -> Option<&str> {
    Some(headers.get(name)?.to_str().unwrap_or_default())
}

/// Following a link is allowed: it changes nothing, and its page cannot read the result.
fn is_from_another_origin(headers: &HeaderMap) -> bool {
    let other_origin = text(headers, header::ORIGIN).is_some_and(|origin| {
        let host = origin.split_once("://").map(|(_, host)| host);
        host.is_none() || host != text(headers, header::HOST)
    });
    let other_site = matches!(text(headers, "sec-fetch-site"), Some("cross-site" | "same-site"));
    other_origin || other_site && text(headers, "sec-fetch-dest") != Some("document")
}

fn names_loopback(headers: &HeaderMap) -> bool {
    let authority = text(headers, header::HOST).and_then(|host| host.parse::<Authority>().ok());
    authority.is_some_and(|authority| {
        let host = authority.host().trim_matches(['[', ']']);
        host.eq_ignore_ascii_case("localhost")
            || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
    })
}

/// Returns a bearer token, or the password that a browser asked for.
fn presented_token(headers: &HeaderMap) -> Option<Vec<u8>> {
    let (scheme, value) = text(headers, header::AUTHORIZATION)?.split_once(' ')?;
    match scheme.to_ascii_lowercase().as_str() {
        "bearer" => Some(value.trim().into()),
        "basic" => {
            let pair = String::from_utf8(BASE64.decode(value.trim().as_bytes()).ok()?).ok()?;
            Some(pair.split_once(':')?.1.into())
        }
        _ => None,
    }
}

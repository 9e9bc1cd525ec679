//! A game that dials its edge on loopback names `127.0.0.1` where it means its server. The edge puts
//! the server's real name into requests, and its own into the responses that the game acts on.

use std::net::IpAddr;

use http::{
    HeaderMap, HeaderName, HeaderValue,
    header::{CONTENT_LOCATION, HOST, LOCATION, ORIGIN, REFERER, SET_COOKIE},
};

use crate::{
    config::{self, Endpoint},
    net::{Client, X_FORWARDED_PROTO},
};

pub(super) struct Alias {
    /// The scheme, host and port that the game dialled.
    local: Endpoint,
    /// Those that it would dial with no edge.
    public: Endpoint,
}

impl Alias {
    /// Rewrites a request that has come to an edge. The result is for its response.
    pub fn apply(
        settings: &config::Proxy,
        client: &Client,
        headers: &mut HeaderMap,
    ) -> Option<Box<Self>> {
        if !settings.is_edge() {
            return None;
        }
        let alias = Self::find(settings, client, headers);
        let is_https = match &alias {
            Some(alias) => alias.public.scheme.is_tls(),
            None => client.used_https(headers, &settings.trusted),
        };
        // An origin takes what comes over a link for HTTPS, unless it is told otherwise.
        if is_https {
            headers.remove(X_FORWARDED_PROTO);
        } else {
            headers.insert(X_FORWARDED_PROTO, HeaderValue::from_static("http"));
        }
        alias.inspect(|alias| alias.rewrite_request(headers)).map(Box::new)
    }

    /// A point of presence is dialled by the real name, and a game may send a `Host` of its own.
    fn find(settings: &config::Proxy, client: &Client, headers: &HeaderMap) -> Option<Self> {
        let scheme = if client.secure { "https" } else { "http" };
        let local: Endpoint =
            format!("{scheme}://{}", headers.get(HOST)?.to_str().ok()?).parse().ok()?;
        let names_loopback = local.host == "localhost"
            || local.host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
        if !names_loopback || !client.dialled.ip().to_canonical().is_loopback() {
            return None;
        }
        let origin = &settings.upstream[0].host;
        let public = match (&settings.public_url, origin.parse::<IpAddr>()) {
            (Some(url), _) => return Some(Self { local, public: url.clone() }),
            // All is on one machine, so there is no better name than the one that was dialled.
            (None, Ok(address)) if address.is_loopback() => local.host_header(),
            (None, Ok(IpAddr::V6(address))) => format!("[{address}]"),
            (None, _) => origin.clone(),
        };
        Some(Self { public: format!("https://{public}").parse().ok()?, local })
    }

    fn rewrite_request(&self, headers: &mut HeaderMap) {
        edit(headers, HOST, |_| Some(self.public.host_header()));
        // Native libraries make these from the URL that they dial. A web page's own stay as they are.
        for name in [ORIGIN, REFERER] {
            edit(headers, name, |url| move_url(url, &self.local, &self.public));
        }
    }

    pub fn rewrite_response(&self, headers: &mut HeaderMap) {
        for name in [LOCATION, CONTENT_LOCATION] {
            edit(headers, name, |url| move_url(url, &self.public, &self.local));
        }
        edit(headers, SET_COOKIE, |cookie| Some(self.localize_cookie(cookie)));
    }

    /// Drops the attributes for which a cookie jar would refuse the cookie from the edge's address,
    /// or never send it back there.
    fn localize_cookie(&self, cookie: &str) -> String {
        let mut parts = cookie.split(';');
        let pair = parts.next().unwrap_or_default();
        let name = pair.trim_start().to_ascii_lowercase();
        // A cookie with such a prefix is invalid without `Secure`.
        let needs_secure = name.starts_with("__secure-") || name.starts_with("__host-");
        let drops_secure =
            self.public.scheme.is_tls() && !self.local.scheme.is_tls() && !needs_secure;
        let is_kept = |attribute: &&str| {
            let attribute = attribute.to_ascii_lowercase();
            let (key, value) = attribute.split_once('=').unwrap_or((&attribute, ""));
            match (key.trim(), value.trim()) {
                ("domain", domain) => !self.is_within(domain.trim_start_matches('.')),
                ("secure" | "partitioned", _) | ("samesite", "none") => !drops_secure,
                _ => true,
            }
        };
        [pair].into_iter().chain(parts.filter(is_kept)).collect::<Vec<_>>().join(";")
    }

    fn is_within(&self, domain: &str) -> bool {
        let subdomain = self.public.host.strip_suffix(domain);
        subdomain.is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
    }
}

/// The URL with the scheme and authority of `to`, if it has the authority of `from`. The rest keeps
/// its spelling, which a signature may depend on.
fn move_url(url: &str, from: &Endpoint, to: &Endpoint) -> Option<String> {
    let (scheme, rest) = url.split_once("//")?;
    let (start, path) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
    let scheme = scheme.to_ascii_lowercase();
    let new_scheme = match scheme.as_str() {
        "" | "http:" | "https:" => to.scheme.name().to_owned(),
        "ws:" | "wss:" => to.scheme.name().replace("http", "ws"),
        _ => return None,
    };
    let named: Endpoint = format!("{}://{start}", from.scheme.name()).parse().ok()?;
    (named == *from).then(|| format!("{new_scheme}://{}{path}", to.host_header()))
}

/// Replaces each value of a header for which `change` gives another.
fn edit(headers: &mut HeaderMap, name: HeaderName, change: impl Fn(&str) -> Option<String>) {
    let http::header::Entry::Occupied(mut values) = headers.entry(name) else { return };
    for value in values.iter_mut() {
        let changed = str::from_utf8(value.as_bytes()).ok().and_then(&change);
        if let Some(changed) = changed.and_then(|text| HeaderValue::try_from(text).ok()) {
            *value = changed;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn alias() -> Alias {
        let url = |text: &str| text.parse().unwrap();
        Alias { local: url("http://127.0.0.1:7000"), public: url("https://eu.game.example") }
    }

    #[test]
    fn only_urls_of_the_server_itself_are_moved() {
        let Alias { local, public } = alias();
        for (url, moved) in [
            (
                "https://EU.game.example:443/a/../b?x=%2f",
                Some("http://127.0.0.1:7000/a/../b?x=%2f"),
            ),
            ("http://eu.game.example", Some("http://127.0.0.1:7000")),
            ("//eu.game.example?a", Some("http://127.0.0.1:7000?a")),
            ("wss://eu.game.example/play", Some("ws://127.0.0.1:7000/play")),
            ("https://eu.game.example:8443/", None),
            ("https://eu.game.example.org/", None),
            ("/login?next=https://eu.game.example/", None),
        ] {
            assert_eq!(move_url(url, &public, &local).as_deref(), moved, "{url}");
        }
    }

    #[test]
    fn a_cookie_for_the_server_becomes_one_for_the_edge() {
        for (cookie, local) in [
            ("a=1; Domain=.Game.example; Secure; SameSite=None; Path=/", "a=1; Path=/"),
            ("secure=domain; HttpOnly; SameSite=Lax", "secure=domain; HttpOnly; SameSite=Lax"),
            ("a=1; Domain=me.example", "a=1; Domain=me.example"),
            ("__Host-a=1; Secure; Path=/", "__Host-a=1; Secure; Path=/"),
        ] {
            assert_eq!(alias().localize_cookie(cookie), local);
        }
    }
}

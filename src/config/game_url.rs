//! The URL that a game dials, which is all that an edge needs to know.

use std::str::FromStr;

use super::endpoint::{Endpoint, Scheme};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GameUrl {
    pub server: Endpoint,
    /// The path, query and fragment, as they were written.
    rest: String,
}

impl GameUrl {
    /// Where an edge for this URL listens unless it is told otherwise: a free port on loopback.
    pub fn default_listener(&self) -> Endpoint {
        let is_http = matches!(self.server.scheme, Scheme::Http | Scheme::Https);
        let scheme = if is_http { Scheme::Http } else { Scheme::Ws };
        Endpoint { scheme, host: "127.0.0.1".into(), port: 0 }
    }

    /// The URL that the game dials in place of this one.
    pub fn at(&self, edge: &Endpoint) -> String {
        format!("{edge}{}", self.rest)
    }
}

impl FromStr for GameUrl {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let authority = text.find("://").map_or(0, |at| at + "://".len());
        let end = text[authority..].find(['/', '?', '#']).map_or(text.len(), |at| authority + at);
        let (server, rest) = text.split_at(end);
        let server: Endpoint = server.parse()?;
        if !server.scheme.is_web() || server.port == 0 {
            return Err(format!("{server} is no ws, wss, http or https address of a server"));
        }
        Ok(Self { server, rest: rest.to_owned() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_scheme_and_the_host_change() {
        for (url, local) in [
            ("wss://game.example.com", "ws://127.0.0.1:0"),
            (" WSS://Game.example.com:8443/Play?a=%2F#b\n", "ws://127.0.0.1:0/Play?a=%2F#b"),
            ("https://[::1]?token=a://b", "http://127.0.0.1:0?token=a://b"),
        ] {
            let url: GameUrl = url.parse().unwrap();
            assert_eq!(url.at(&url.default_listener()), local);
        }
        for url in ["game.example.com/play", "tcp://game.example.com:1", "wss://a:b@host/"] {
            assert!(url.parse::<GameUrl>().is_err(), "{url}");
        }
    }
}

//! The offers and answers of `permessage-deflate` in `Sec-WebSocket-Extensions` (RFC 7692, section 7.1).

use http::{HeaderMap, HeaderValue, header::SEC_WEBSOCKET_EXTENSIONS};

use super::window::Window;
use crate::message::Side;

const NAME: &str = "permessage-deflate";
/// An offer that leaves every choice to the server.
pub const BROWSER_OFFER: HeaderValue =
    HeaderValue::from_static("permessage-deflate; client_max_window_bits");

/// The parameters of a server's answer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Agreement {
    server_no_context_takeover: bool,
    client_no_context_takeover: bool,
    server_max_window_bits: Option<u8>,
    client_max_window_bits: Option<u8>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("the server's Sec-WebSocket-Extensions is not a valid answer to the offer")]
pub struct InvalidAnswer;

impl Agreement {
    /// Reads the headers of a 101. `None` if the server chose no extension.
    pub fn read(answer: &HeaderMap) -> Result<Option<Self>, InvalidAnswer> {
        let mut chosen = extensions(answer);
        match (chosen.next(), chosen.next()) {
            (None, _) => Ok(None),
            (Some(only), None) => Self::parse(only).map(Some).ok_or(InvalidAnswer),
            _ => Err(InvalidAnswer),
        }
    }

    /// Whether a request offers the extension.
    pub fn is_offered(request: &HeaderMap) -> bool {
        offers(request).next().is_some()
    }

    /// The answer to a client's offers that comes closest to this one. It is this one if a server
    /// gave it to the same offers. `None` if the client offers no compression.
    pub fn answer_to(self, request: &HeaderMap) -> Option<Self> {
        let answers = || offers(request).map(|offer| self.within(offer));
        answers().find(|answer| *answer == self).or_else(|| answers().next())
    }

    /// The window of the messages from one side.
    pub fn window(self, sender: Side) -> Window {
        let (bits, no_takeover) = match sender {
            Side::Client => (self.client_max_window_bits, self.client_no_context_takeover),
            Side::Server => (self.server_max_window_bits, self.server_no_context_takeover),
        };
        Window { bits: bits.unwrap_or(Window::LARGEST.bits), spans_messages: !no_takeover }
    }

    pub fn header_value(self) -> HeaderValue {
        let mut text = String::from(NAME);
        if self.server_no_context_takeover {
            text += "; server_no_context_takeover";
        }
        if self.client_no_context_takeover {
            text += "; client_no_context_takeover";
        }
        if let Some(bits) = self.server_max_window_bits {
            text += &format!("; server_max_window_bits={bits}");
        }
        if let Some(bits) = self.client_max_window_bits {
            text += &format!("; client_max_window_bits={bits}");
        }
        text.try_into().expect("it is printable ASCII")
    }

    /// An answer must grant what an offer asks of the server, and may limit the client's window
    /// only if the offer allows that.
    fn within(self, offer: Self) -> Self {
        let server_bits =
            self.server_max_window_bits.into_iter().chain(offer.server_max_window_bits);
        let client_bits = self.client_max_window_bits.zip(offer.client_max_window_bits);
        Self {
            server_no_context_takeover: self.server_no_context_takeover
                || offer.server_no_context_takeover,
            client_no_context_takeover: self.client_no_context_takeover,
            server_max_window_bits: server_bits.min(),
            client_max_window_bits: client_bits.map(|(wanted, most)| wanted.min(most)),
        }
    }

    /// Reads an offer or an answer. A bare `client_max_window_bits` allows any window.
    fn parse(extension: &str) -> Option<Self> {
        let mut parts = extension.split(';').map(str::trim);
        if !parts.next()?.eq_ignore_ascii_case(NAME) {
            return None;
        }
        let mut read = Self::default();
        for part in parts.filter(|part| !part.is_empty()) {
            let (name, bits) = match part.split_once('=') {
                Some((name, value)) => (name.trim(), Some(window_bits(value)?)),
                None => (part, None),
            };
            let is_repeated = match (name.to_ascii_lowercase().as_str(), bits) {
                ("server_no_context_takeover", None) => {
                    std::mem::replace(&mut read.server_no_context_takeover, true)
                }
                ("client_no_context_takeover", None) => {
                    std::mem::replace(&mut read.client_no_context_takeover, true)
                }
                ("server_max_window_bits", Some(bits)) => {
                    read.server_max_window_bits.replace(bits).is_some()
                }
                ("client_max_window_bits", _) => {
                    let bits = bits.unwrap_or(Window::LARGEST.bits);
                    read.client_max_window_bits.replace(bits).is_some()
                }
                _ => return None,
            };
            if is_repeated {
                return None;
            }
        }
        Some(read)
    }
}

/// Removes the offers of other extensions from a request, since rules could not read their frames.
pub fn keep_known_offers(request: &mut HeaderMap) {
    let known: Vec<_> = extensions(request).filter(|it| Agreement::parse(it).is_some()).collect();
    match HeaderValue::try_from(known.join(", ")) {
        Ok(offers) if !offers.is_empty() => request.insert(SEC_WEBSOCKET_EXTENSIONS, offers),
        _ => request.remove(SEC_WEBSOCKET_EXTENSIONS),
    };
}

fn offers(request: &HeaderMap) -> impl Iterator<Item = Agreement> {
    extensions(request).filter_map(Agreement::parse)
}

fn extensions(headers: &HeaderMap) -> impl Iterator<Item = &str> {
    let lines = headers.get_all(SEC_WEBSOCKET_EXTENSIONS).iter();
    // A line that is not ASCII stands for an extension that nobody knows.
    let lines = lines.map(|line| line.to_str().unwrap_or("?"));
    lines.flat_map(|line| line.split(',')).map(str::trim).filter(|it| !it.is_empty())
}

fn window_bits(value: &str) -> Option<u8> {
    value.trim().trim_matches('"').parse().ok().filter(|bits| (8..=15).contains(bits))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `D` stands for the extension's name.
    fn headers(text: &str) -> HeaderMap {
        let lines = text.lines().map(|line| line.replace('D', NAME).try_into().unwrap());
        lines.map(|line| (SEC_WEBSOCKET_EXTENSIONS, line)).collect()
    }

    fn agreement(text: &str) -> Option<Agreement> {
        Agreement::read(&headers(text)).unwrap()
    }

    #[test]
    fn an_answer_is_fitted_to_the_clients_offer() {
        for (server, offer, expected) in [
            ("D", "", ""),
            ("D", "x-webkit-deflate-frame", ""),
            ("D", "D; client_max_window_bits", "D"),
            ("D; client_max_window_bits=12", "D", "D"),
            (
                "D; client_max_window_bits=12",
                "D;client_max_window_bits",
                "D; client_max_window_bits=12",
            ),
            (
                "D; client_max_window_bits=12",
                "D; client_max_window_bits=9",
                "D; client_max_window_bits=9",
            ),
            ("D", "D; server_max_window_bits = \"10\"", "D; server_max_window_bits=10"),
            ("D", "D; server_no_context_takeover", "D; server_no_context_takeover"),
            ("D; client_no_context_takeover", "D", "D; client_no_context_takeover"),
            ("D", "D; server_max_window_bits=10, D", "D"),
            ("D", "D; unknown\nD; server_max_window_bits=8", "D; server_max_window_bits=8"),
        ] {
            let answer = agreement(server).unwrap().answer_to(&headers(offer));
            assert_eq!(answer, agreement(expected), "{server} to {offer}");
            if let Some(answer) = answer {
                assert_eq!(answer.header_value(), expected.replace('D', NAME));
            }
        }
    }

    #[test]
    fn an_answer_that_cannot_be_followed_is_an_error() {
        for answer in [
            "other",
            "D, D",
            "D; unknown",
            "D; server_max_window_bits",
            "D; server_max_window_bits=7",
            "D; client_max_window_bits=16",
            "D; server_no_context_takeover=10",
            "D; client_no_context_takeover; client_no_context_takeover",
        ] {
            assert_eq!(Agreement::read(&headers(answer)), Err(InvalidAnswer), "{answer}");
        }
    }

    #[test]
    fn only_known_offers_are_passed_on() {
        for (offered, kept) in
            [("a, D;client_max_window_bits\nb; c=1, D", "D;client_max_window_bits, D"), ("a", "")]
        {
            let mut request = headers(offered);
            keep_known_offers(&mut request);
            assert_eq!(request, headers(kept));
        }
    }
}

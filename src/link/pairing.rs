//! What an edge and its origin tell each other when the edge knows only the game's URL.

use bytes::Bytes;
use data_encoding::BASE64URL_NOPAD;

use super::{
    Features, Hello,
    greeting::{ANNOUNCEMENT, VERSION},
    wire::{Reader, Writer},
};

/// Where an origin takes carriers on a web listener. A browser puts the game's own path in front.
pub const LINK_PATH: &str = "/.tideover/link";
/// The subprotocol with which an origin accepts a browser's carrier. A browser offers it last,
/// since a server that knows nothing of links often accepts whatever comes first.
pub const SUBPROTOCOL: &str = "tideover";
/// An edge that is no web page sends this header, which no page can, and an origin sends it back.
pub const EDGE_HEADER: &str = "tideover-edge";
/// Such an edge also names this in `TE`. That header describes one connection (RFC 9110, 7.6.1), so
/// an origin that gets it knows that no HTTP proxy stands in front of it.
pub const ONE_HOP_TOKEN: &str = "tideover";

const REQUEST_PREFIX: &str = "tideover.";

/// How an edge finds its origin.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Pairing {
    /// It is given a `link://` address, which takes both carriers.
    #[default]
    Link,
    /// It dials the game's own URL, where there may be no origin, and hears of UDP there.
    Url,
    /// The same in a browser or behind an HTTP proxy, where the link carries one session and ends
    /// with it.
    Browser,
}

/// Where an origin takes UDP. It is the first packet on each carrier of a web listener.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Announcement {
    /// An empty one stands for the host of the game's URL.
    pub host: String,
    pub port: u16,
    /// The SHA-256 of each certificate that the origin may present there.
    pub hashes: Vec<[u8; 32]>,
}

impl Announcement {
    pub fn encode(&self) -> Bytes {
        let mut out = vec![VERSION, ANNOUNCEMENT];
        out.put_counted(self.host.as_bytes());
        out.put_number(self.port);
        out.put_counted(self.hashes.as_flattened());
        out.into()
    }

    pub fn decode(packet: &[u8]) -> Option<Self> {
        let mut reader = Reader(packet.strip_prefix(&[VERSION, ANNOUNCEMENT])?);
        let host = str::from_utf8(reader.counted()?).ok()?.to_owned();
        let port = reader.number()?.try_into().ok()?;
        Some(Self { host, port, hashes: reader.counted()?.as_chunks().0.to_vec() })
    }
}

/// The parts of a game's WebSocket request that a page chooses, besides the path. They travel in a
/// subprotocol of the first carrier, where a server that is no origin will not act on them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BrowserRequest {
    features: Features,
    /// As the page wrote it. The session's own is the carrier's, which proxies may have checked.
    path: String,
    /// It is empty, or starts with `?`.
    query: String,
    /// The value of `Sec-WebSocket-Protocol`, or nothing.
    pub subprotocols: String,
}

impl BrowserRequest {
    /// Returns the path of the carriers for a game's request, and what is left of that request.
    pub fn new(path: &str, query: &str, subprotocols: &str) -> (String, Self) {
        let request = Self {
            features: Features::ALL,
            path: path.to_owned(),
            query: query.to_owned(),
            subprotocols: subprotocols.to_owned(),
        };
        (format!("{}{LINK_PATH}", path.strip_suffix('/').unwrap_or(path)), request)
    }

    /// The game's own target. `prefix` is the carrier's path without [`LINK_PATH`], as any proxy
    /// on the way has rewritten it.
    pub fn target(&self, prefix: &str) -> String {
        let slash = if self.path.ends_with('/') || prefix.is_empty() { "/" } else { "" };
        format!("{prefix}{slash}{}", self.query)
    }

    /// A browser gives a cookie with no `Path` the folder of the URL that set it (RFC 6265, 5.1.4).
    /// This makes that the game's folder, and not the carrier's. Of two such attributes the last
    /// counts, so the server's own still does.
    pub fn scope_cookie(&self, cookie: &[u8]) -> Vec<u8> {
        let folder = self.path.rsplit_once('/').map(|(folder, _)| folder);
        let folder = folder.filter(|it| it.starts_with('/') && !it.contains(';')).unwrap_or("/");
        let (pair, attributes) =
            cookie.split_at(memchr::memchr(b';', cookie).unwrap_or(cookie.len()));
        [pair, b"; Path=", folder.as_bytes(), attributes].concat()
    }

    /// The request stands for the link's first hello, which saves a round trip.
    pub fn hello(&self) -> Hello {
        Hello { attempt: 0, resume: None, abandon: None, features: self.features }
    }

    pub fn to_subprotocol(&self) -> String {
        let mut out = Vec::new();
        out.put_counted(&self.hello().encode());
        out.put_counted(self.path.as_bytes());
        out.put_counted(self.query.as_bytes());
        out.put_counted(self.subprotocols.as_bytes());
        format!("{REQUEST_PREFIX}{}", BASE64URL_NOPAD.encode(&out))
    }

    /// `None` if the text is no request of this version.
    pub fn from_subprotocol(text: &str) -> Option<Self> {
        let bytes = BASE64URL_NOPAD.decode(text.strip_prefix(REQUEST_PREFIX)?.as_bytes()).ok()?;
        let mut reader = Reader(&bytes);
        let features = Hello::decode(reader.counted()?).ok()?.features;
        let mut text = || Some(str::from_utf8(reader.counted()?).ok()?.to_owned());
        let (path, query, subprotocols) = (text()?, text()?, text()?);
        // Anything else would add to the path, past the rules of a proxy that has seen only the start.
        let is_query = query.is_empty() || query.starts_with('?');
        is_query.then_some(Self { features, path, query, subprotocols })
    }
}

/// Joins the last packets of a page that is closing into the body of one HTTP request.
pub fn join_packets(packets: impl IntoIterator<Item = Bytes>) -> Vec<u8> {
    let mut out = Vec::new();
    for packet in packets {
        out.put_counted(&packet);
    }
    out
}

/// Takes the next packet from what [`join_packets`] made, as far as that is well formed.
pub fn take_packet(body: &mut Bytes) -> Option<Bytes> {
    let mut reader = Reader(body);
    let packet = body.slice_ref(reader.counted()?);
    *body = body.slice_ref(reader.rest());
    Some(packet)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_target_is_put_together_again() {
        for (path, query) in [("/", ""), ("/play", "?a=1"), ("/socket.io/", "?"), ("//a//", "")] {
            let (carrier, request) = BrowserRequest::new(path, query, "v1, v2");
            let read = BrowserRequest::from_subprotocol(&request.to_subprotocol()).unwrap();
            assert_eq!(read, request);
            let prefix = carrier.strip_suffix(LINK_PATH).unwrap();
            assert_eq!(read.target(prefix), format!("{path}{query}"));
        }
    }

    #[test]
    fn a_page_cannot_add_to_the_path() {
        let (_, request) = BrowserRequest::new("/play", "/../admin", "");
        assert_eq!(BrowserRequest::from_subprotocol(&request.to_subprotocol()), None);
    }

    #[test]
    fn an_announcement_and_a_beacon_come_through_unchanged() {
        let hashes = vec![[1; 32], [2; 32]];
        let announcement = Announcement { host: "udp.example.com".into(), port: 443, hashes };
        let packets = [announcement.encode(), Bytes::from_static(b"second")];
        let mut body = join_packets(packets.clone()).into();
        assert_eq!(Vec::from_iter(std::iter::from_fn(|| take_packet(&mut body))), packets);
        assert_eq!(Announcement::decode(&packets[0]), Some(announcement));
    }
}

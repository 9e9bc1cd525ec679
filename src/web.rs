//! The edge in a browser: one link and its one session, for the JavaScript in `clients/web`.
//!
//! JavaScript owns the carriers and the timer. It reports what happens through the `handle*`
//! methods, and then calls [`Edge::turn`], during which it is called back as a [`Runtime`].

mod carriers;
mod runtime;
mod socket;

use std::{net::Ipv4Addr, sync::Arc, time::Duration};

use http::{
    HeaderMap, HeaderName,
    header::{SEC_WEBSOCKET_EXTENSIONS, SEC_WEBSOCKET_PROTOCOL},
    uri::PathAndQuery,
};
use wasm_bindgen::prelude::wasm_bindgen;
use web_time::Instant;

use self::{
    carriers::Carriers,
    runtime::{Runtime, now},
    socket::{GameSocket, Sides},
};
use crate::{
    host::{EdgeHost, Next, SessionHost},
    link::{self, BrowserRequest, Carrier, ChannelId, EdgeLink, End},
    message::{Acceptance, Close, Digest, Message, Opening, Side, Upgrade},
    session::{Rules, Setup, Shared},
};

/// RFC 6455's code for a page that has been left.
const GOING_AWAY: u16 = 1001;
/// Browsers allow a page 64 KiB of beacons at once, which its other sockets may need too.
const BEACON_BYTES: usize = 16 * 1024;

/// What the carriers of one socket ask for.
#[wasm_bindgen(getter_with_clone)]
pub struct CarrierRequest {
    pub path: String,
    /// Only the first carrier offers this, ahead of `subprotocol`.
    pub opening: String,
    /// Only an origin accepts this.
    pub subprotocol: String,
}

#[wasm_bindgen]
impl CarrierRequest {
    /// `subprotocols` is the game's own list, as in a header.
    #[wasm_bindgen(constructor)]
    pub fn new(path: &str, query: &str, subprotocols: &str) -> Self {
        let (path, request) = BrowserRequest::new(path, query, subprotocols);
        Self { path, opening: request.to_subprotocol(), subprotocol: link::SUBPROTOCOL.into() }
    }
}

enum Stage {
    Opening,
    Open(Box<SessionHost>),
    /// The link goes on until the origin has all that was sent.
    Over,
}

#[wasm_bindgen]
pub struct Edge {
    link: EdgeLink,
    host: EdgeHost,
    channel: ChannelId,
    stage: Stage,
    carriers: Carriers,
    socket: GameSocket,
    subprotocols: String,
    seed: u64,
}

#[wasm_bindgen]
impl Edge {
    /// Starts on a first carrier that has just opened.
    #[wasm_bindgen(constructor)]
    pub fn new(runtime: Runtime, subprotocols: String, seed: u32) -> Self {
        let limits = link::Limits { message: Rules::EDGE_MESSAGE_LIMIT, sessions: 1 };
        let (link, channel) = EdgeLink::in_browser(now(), limits, seed.into());
        Self {
            link,
            host: EdgeHost::new(1),
            channel,
            stage: Stage::Opening,
            carriers: Carriers::new(runtime.clone()),
            socket: GameSocket::new(runtime),
            subprotocols,
            seed: seed.into(),
        }
    }

    #[wasm_bindgen(js_name = handlePacket)]
    pub fn handle_packet(&mut self, packet: Vec<u8>) {
        self.carriers.handle_packet(packet.into());
    }

    #[wasm_bindgen(js_name = handleHangup)]
    pub fn handle_hangup(&mut self) {
        self.carriers.handle_hangup();
    }

    /// A dial has ended. The next turn attaches its connection, or else has no use for it.
    #[wasm_bindgen(js_name = handleDial)]
    pub fn handle_dial(&mut self, is_udp: bool, has_connected: bool) {
        self.carriers.handle_dial(if is_udp { Carrier::Udp } else { Carrier::Tcp }, has_connected);
    }

    #[wasm_bindgen(js_name = handleNetworkChange)]
    pub fn handle_network_change(&mut self) {
        self.link.handle_network_change(now());
    }

    pub fn send(&mut self, bytes: Vec<u8>, is_text: bool) {
        self.socket.send(if is_text { Message::text(bytes) } else { Message::binary(bytes) });
    }

    pub fn close(&mut self, code: Option<u16>, reason: String) {
        self.socket.close(code.map_or(Close::Plain, |code| Close::Coded { code, reason }));
    }

    /// Drops the session with no close frame, as when a game gives up on connecting.
    pub fn abort(&mut self) {
        self.socket.close(Close::Abrupt);
    }

    /// Returns the milliseconds until the next turn, which may be infinite, or nothing once the
    /// link is over.
    pub fn turn(&mut self) -> Option<f64> {
        let before = self.host.turn(&mut self.link, &mut self.carriers);
        while self.link.channels().poll_woken().is_some() {}
        let session = self.turn_session(now());
        let after = self.host.turn(&mut self.link, &mut self.carriers);
        let is_over = matches!(self.stage, Stage::Over) && self.link.channels().is_empty();
        if is_over && self.link.report().is_none() {
            return None;
        }
        let has_news = before == Next::Now || self.link.channels().poll_woken().is_some();
        let wait = |next| match next {
            _ if has_news => Duration::ZERO,
            Next::Now => Duration::ZERO,
            Next::At(time) => time.saturating_duration_since(now()),
            Next::Idle | Next::Never => Duration::MAX,
        };
        Some(wait(session).min(wait(after)).as_secs_f64() * 1000.0)
    }

    /// Closes the session of a page that is going away, and returns the body of its beacon. That
    /// holds the close, and whatever the origin has not confirmed.
    pub fn leave(&mut self) -> Option<Vec<u8>> {
        let now = now();
        let hello = self.link.attach_beacon(now)?;
        self.socket.close(Close::Coded { code: GOING_AWAY, reason: String::new() });
        self.turn_session(now);
        let mut size = 0;
        let packets = std::iter::from_fn(|| self.link.poll_transmit(now)).take_while(|packet| {
            let has_room = size < BEACON_BYTES;
            size += packet.len();
            has_room
        });
        Some(link::join_packets([hello].into_iter().chain(packets)))
    }

    /// The bytes that the game has sent and the link has not taken yet.
    #[wasm_bindgen(getter, js_name = bufferedAmount)]
    pub fn buffered_amount(&self) -> usize {
        self.socket.buffered_amount()
    }

    #[wasm_bindgen(getter, js_name = isAway)]
    pub fn is_away(&self) -> bool {
        matches!(&self.stage, Stage::Open(host) if host.session().away_since().is_some())
    }

    /// In milliseconds.
    #[wasm_bindgen(getter, js_name = roundTrip)]
    pub fn round_trip(&self) -> Option<f64> {
        Some(self.link.report()?.rtt.as_secs_f64() * 1000.0)
    }

    /// The URL of the origin's WebTransport. `game_host` stands in where the origin names no host.
    #[wasm_bindgen(js_name = udpUrl)]
    pub fn udp_url(&self, game_host: &str) -> Option<String> {
        let udp = self.link.announcement()?;
        let host = match udp.host.as_str() {
            "" => game_host.to_owned(),
            host if host.contains(':') => format!("[{host}]"),
            host => host.to_owned(),
        };
        Some(format!("https://{host}:{}{}", udp.port, link::LINK_PATH))
    }

    /// The SHA-256 of each certificate that may answer there, one after another.
    #[wasm_bindgen(js_name = udpHashes)]
    pub fn udp_hashes(&self) -> Vec<u8> {
        self.link.announcement().map(|udp| udp.hashes.concat()).unwrap_or_default()
    }
}

impl Edge {
    fn turn_session(&mut self, now: Instant) -> Next {
        if let Stage::Opening = self.stage {
            match self.link.poll_verdict(self.channel) {
                Some(Ok(acceptance)) => self.open(acceptance, now),
                Some(Err(_)) => self.end(),
                None => {}
            }
        }
        let Stage::Open(host) = &mut self.stage else { return Next::Idle };
        let (channels, channel) = (self.link.channels(), self.channel);
        let next = host.turn(&mut Sides { socket: &mut self.socket, channels, channel, now }, now);
        if !host.session().has_output(Side::Server) {
            self.socket.handle_drained();
        }
        if next == Next::Never {
            self.end();
        } else if self.socket.has_input() && host.session().wants_input(Side::Client) {
            // The socket has answered a ping or a close since it was read.
            return Next::Now;
        }
        next
    }

    fn open(&mut self, Acceptance { headers, terms }: Acceptance, now: Instant) {
        let header = |name: HeaderName| headers.get(name).and_then(|it| it.to_str().ok());
        let subprotocol = header(SEC_WEBSOCKET_PROTOCOL).unwrap_or_default();
        // A browser fails a connection whose server has chosen none of its subprotocols.
        if !self.subprotocols.split(", ").any(|offered| offered == subprotocol) {
            return self.end();
        }
        let upgrade = Upgrade { target: PathAndQuery::from_static("/"), headers: HeaderMap::new() };
        let setup = Setup {
            rules: Arc::new(Rules::for_edge()),
            shared: Arc::new(Shared::new(Digest([0; _]))),
            opening: &Opening::WebSocket(upgrade),
            address: Ipv4Addr::LOCALHOST.into(),
            linked: false,
            terms: Some(terms.unwrap_or_default()),
            seed: self.seed,
        };
        self.stage = Stage::Open(Box::new(SessionHost::new(setup, |_| (), now)));
        self.socket.open(subprotocol, header(SEC_WEBSOCKET_EXTENSIONS).unwrap_or_default());
    }

    fn end(&mut self) {
        self.stage = Stage::Over;
        self.link.channels().release(self.channel);
        self.socket.handle_close(Close::Abrupt);
    }
}

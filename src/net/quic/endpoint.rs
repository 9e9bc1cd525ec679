//! A UDP socket with its QUIC connections, and the task that sorts its packets among them.

use std::{
    io,
    net::{SocketAddr, UdpSocket},
    sync::Arc,
    time::Instant,
};

use foldhash::HashMap;
use parking_lot::Mutex;
use quinn_proto::{
    ClientConfig, Connection, ConnectionEvent, ConnectionHandle, DatagramEvent, EcnCodepoint,
    EndpointConfig, EndpointEvent, Incoming, ServerConfig, Transmit,
};
use quinn_udp::RecvMeta;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use super::{inbox::Inbox, socket::Socket};
use crate::net::Ports;

/// An Ethernet frame's worth. Anything longer is no packet of ours.
const MAX_PACKET: usize = 1500;

/// The socket is closed when this is dropped, so each of its connections shares it.
pub struct Endpoint {
    shared: Arc<Shared>,
    _reader: AbortOnDropHandle<()>,
}

/// A new connection, with what the endpoint knows it by.
pub struct Registered {
    pub connection: Box<Connection>,
    pub handle: ConnectionHandle,
    pub inbox: Arc<Inbox>,
}

struct Shared {
    socket: Socket,
    router: Mutex<Router>,
}

struct Router {
    quic: quinn_proto::Endpoint,
    inboxes: HashMap<ConnectionHandle, Arc<Inbox>>,
}

/// What a listener shakes hands with, and where it wants new connections.
pub type Server = (Arc<ServerConfig>, mpsc::Sender<Box<Incoming>>);

impl Endpoint {
    pub fn new(
        socket: UdpSocket,
        config: EndpointConfig,
        server: Option<Server>,
        ports: &Ports,
    ) -> io::Result<Arc<Self>> {
        let (server_config, backlog) = server.unzip();
        let quic = quinn_proto::Endpoint::new(Arc::new(config), server_config, false, None);
        let router = Mutex::new(Router { quic, inboxes: HashMap::default() });
        let shared = Arc::new(Shared { socket: Socket::new(socket)?, router });
        let reader =
            AbortOnDropHandle::new(tokio::spawn(shared.clone().read(backlog, ports.clone())));
        Ok(Arc::new(Self { shared, _reader: reader }))
    }

    pub fn socket(&self) -> &Socket {
        &self.shared.socket
    }

    pub fn connect(
        &self,
        config: ClientConfig,
        address: SocketAddr,
        host: &str,
    ) -> io::Result<Registered> {
        let mut router = self.shared.router.lock();
        let connected = router.quic.connect(Instant::now(), config, address, host);
        Ok(router.register(connected.map_err(io::Error::other)?))
    }

    #[cfg(feature = "server")]
    pub fn accept(&self, incoming: Incoming, config: Arc<ServerConfig>) -> io::Result<Registered> {
        let (mut router, mut buffer) = (self.shared.router.lock(), Vec::new());
        match router.quic.accept(incoming, Instant::now(), &mut buffer, Some(config)) {
            Ok(accepted) => Ok(router.register(accepted)),
            Err(error) => {
                self.shared.respond(error.response, &buffer);
                Err(io::Error::other(error.cause))
            }
        }
    }

    /// Asks a peer to show that it receives at its address.
    #[cfg(feature = "server")]
    pub fn retry(&self, incoming: Incoming) {
        let (mut router, mut buffer) = (self.shared.router.lock(), Vec::new());
        match router.quic.retry(incoming, &mut buffer) {
            Ok(response) => self.shared.respond(Some(response), &buffer),
            Err(asked_before) => router.quic.ignore(asked_before.into_incoming()),
        }
    }

    #[cfg(feature = "server")]
    pub fn refuse(&self, incoming: Incoming) {
        let mut buffer = Vec::new();
        let response = self.shared.router.lock().quic.refuse(incoming, &mut buffer);
        self.shared.respond(Some(response), &buffer);
    }

    /// Passes on what a connection has to tell. After its `drained` event the handle is free.
    pub fn tell(&self, handle: ConnectionHandle, event: EndpointEvent) -> Option<ConnectionEvent> {
        let mut router = self.shared.router.lock();
        if event.is_drained() {
            router.inboxes.remove(&handle);
        }
        router.quic.handle_event(handle, event)
    }
}

impl Shared {
    async fn read(self: Arc<Self>, backlog: Option<mpsc::Sender<Box<Incoming>>>, ports: Ports) {
        let read = self.socket.read(|from, packet| self.route(from, packet, backlog.as_ref()));
        if let Some(Err(error)) = ports.serve(read).await {
            tracing::warn!("a link's UDP socket has failed: {error}");
        }
        self.router.lock().inboxes.values().for_each(|inbox| inbox.close());
    }

    fn route(&self, from: &RecvMeta, packet: &[u8], backlog: Option<&mpsc::Sender<Box<Incoming>>>) {
        if packet.len() > MAX_PACKET {
            return;
        }
        let ecn = from.ecn.and_then(|ecn| EcnCodepoint::from_bits(ecn as u8));
        let (mut router, mut buffer) = (self.router.lock(), Vec::new());
        let now = Instant::now();
        match router.quic.handle(now, from.addr, from.dst_ip, ecn, packet.into(), &mut buffer) {
            Some(DatagramEvent::ConnectionEvent(handle, event)) => {
                if let Some(inbox) = router.inboxes.get(&handle) {
                    inbox.push(event);
                }
            }
            Some(DatagramEvent::NewConnection(incoming)) => {
                match backlog.and_then(|backlog| backlog.try_reserve().ok()) {
                    Some(place) => place.send(Box::new(incoming)),
                    None => router.quic.ignore(incoming),
                }
            }
            Some(DatagramEvent::Response(response)) => self.respond(Some(response), &buffer),
            None => {}
        }
    }

    /// A peer asks again if the response is lost, so a full socket is not waited for.
    fn respond(&self, response: Option<Transmit>, buffer: &[u8]) {
        if let Some(response) = response {
            let _ = self.socket.try_send(&response, buffer);
        }
    }
}

impl Router {
    fn register(&mut self, (handle, connection): (ConnectionHandle, Connection)) -> Registered {
        let inbox = Arc::<Inbox>::default();
        self.inboxes.insert(handle, inbox.clone());
        Registered { connection: Box::new(connection), handle, inbox }
    }
}

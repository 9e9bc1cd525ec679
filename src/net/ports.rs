//! A process's listening sockets, which an upgrade passes on to the next process.
//!
//! Both processes then hold the same sockets, so a connection that comes in between waits in the
//! kernel's queue and is not refused.

use std::{
    io,
    net::{SocketAddr, UdpSocket},
    sync::Arc,
};

use parking_lot::Mutex;
use socket2::{SockRef, Socket};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

use super::{tcp, udp};

/// A port that the system picked for TCP may be taken for UDP.
const PORT_TRIES: usize = 16;

/// The name says what the configuration asked for, and is the same in every version.
pub type NamedSocket = (String, Socket);

/// Clones share the sockets. The default is for a process that is never upgraded.
#[derive(Clone)]
pub struct Ports {
    sockets: Option<Arc<Mutex<Sockets>>>,
    opened: CancellationToken,
    handed_over: CancellationToken,
}

#[derive(Default)]
struct Sockets {
    /// These came from the last process, and have not been asked for yet.
    inherited: Vec<NamedSocket>,
    /// These are copies of the sockets in use.
    bound: Vec<NamedSocket>,
}

impl Default for Ports {
    fn default() -> Self {
        let ports = Self { sockets: None, ..Self::inherit(Vec::new()) };
        ports.open();
        ports
    }
}

impl Ports {
    /// Nothing is served until [`Ports::open`], so a start that fails has taken no client.
    pub fn inherit(inherited: Vec<NamedSocket>) -> Self {
        let sockets = Arc::new(Mutex::new(Sockets { inherited, bound: Vec::new() }));
        let (opened, handed_over) = Default::default();
        Self { sockets: Some(sockets), opened, handed_over }
    }

    /// `purpose` tells apart the listeners that leave their port to the system.
    pub async fn tcp(&self, purpose: &str, host: &str, port: u16) -> io::Result<TcpListener> {
        let name = tcp_name(purpose, host, port);
        let listener = self.find_tcp(&name, host, port).await?;
        self.keep(name, (&listener).into())?;
        Ok(listener)
    }

    /// Binds UDP too, at `udp_address` or else at the same address.
    pub async fn tcp_and_udp(
        &self,
        purpose: &str,
        (host, port): (&str, u16),
        udp_address: Option<SocketAddr>,
    ) -> io::Result<(TcpListener, UdpSocket)> {
        let name = tcp_name(purpose, host, port);
        let mut tries = if port == 0 { PORT_TRIES } else { 1 };
        loop {
            let listener = self.find_tcp(&name, host, port).await?;
            let address = udp_address.unwrap_or(listener.local_addr()?);
            match self.udp(address) {
                Err(error) if error.kind() == io::ErrorKind::AddrInUse && tries > 1 => tries -= 1,
                Err(error) => {
                    return Err(io::Error::new(error.kind(), format!("UDP {address}: {error}")));
                }
                Ok(socket) => {
                    self.keep(name, (&listener).into())?;
                    return Ok((listener, socket));
                }
            }
        }
    }

    fn udp(&self, address: SocketAddr) -> io::Result<UdpSocket> {
        let name = format!("udp {address}");
        let socket = self.take(&name).map_or_else(|| udp::bind(address), |it| Ok(it.into()))?;
        self.keep(name, (&socket).into())?;
        Ok(socket)
    }

    /// Starts to serve, and closes the inherited sockets that are no longer asked for.
    pub fn open(&self) {
        if let Some(sockets) = &self.sockets {
            sockets.lock().inherited.clear();
        }
        self.opened.cancel();
    }

    /// Runs `work`, which reads from these sockets, for as long as they are this process's to read.
    pub fn serve<F: Future>(&self, work: F) -> impl Future<Output = Option<F::Output>> + use<F> {
        let (opened, handed_over) = (self.opened.clone(), self.handed_over.clone());
        async move {
            opened.cancelled().await;
            tokio::select! {
                biased;
                () = handed_over.cancelled() => None,
                result = work => Some(result),
            }
        }
    }

    /// Returns a copy of each socket in use, for the next process.
    pub fn copies(&self) -> io::Result<Vec<NamedSocket>> {
        let Some(sockets) = &self.sockets else { return Ok(Vec::new()) };
        let copy = |(name, socket): &NamedSocket| Ok((name.clone(), socket.try_clone()?));
        sockets.lock().bound.iter().map(copy).collect()
    }

    /// Leaves the sockets to the next process.
    pub fn hand_over(&self) {
        if let Some(sockets) = &self.sockets {
            sockets.lock().bound.clear();
        }
        self.handed_over.cancel();
    }

    async fn find_tcp(&self, name: &str, host: &str, port: u16) -> io::Result<TcpListener> {
        match self.take(name) {
            Some(socket) => TcpListener::from_std(socket.into()),
            None => tcp::bind(host, port).await,
        }
    }

    fn take(&self, name: &str) -> Option<Socket> {
        let inherited = &mut self.sockets.as_ref()?.lock().inherited;
        let position = inherited.iter().position(|(its_name, _)| its_name == name)?;
        Some(inherited.remove(position).1)
    }

    fn keep(&self, name: String, socket: SockRef<'_>) -> io::Result<()> {
        if let Some(sockets) = &self.sockets {
            sockets.lock().bound.push((name, socket.try_clone()?));
        }
        Ok(())
    }
}

fn tcp_name(purpose: &str, host: &str, port: u16) -> String {
    if port == 0 { format!("tcp {host} for {purpose}") } else { format!("tcp {host}:{port}") }
}

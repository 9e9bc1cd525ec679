//! TCP sockets, set up for small messages and long lives.

use std::{io, net::SocketAddr, time::Duration};

use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};
use tokio::net::{TcpListener, TcpSocket, TcpStream, ToSocketAddrs};

use super::Io;

/// Room for a crowd that reconnects at once. The kernel may cap it lower.
const BACKLOG: i32 = 8192;
/// With the usual nine probes, a dead peer is noticed after two and a half minutes of silence.
const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(60)).with_interval(Duration::from_secs(10));
/// As long for a client that takes none of the data sent to it, when no probes go out. The kernel
/// alone would resend for a quarter of an hour, and wait on a full window for ever.
#[cfg(target_os = "linux")]
const MAX_UNACKED_TIME: Duration = Duration::from_secs(150);

/// The same number on every Unix. The standard library has no error kind for it.
const EBADF: i32 = 9;

/// Descriptors left for the store, the admin port and reloads when game traffic has all the rest.
/// The library leaves a game's descriptors to the game, and so reserves none.
const RESERVED: u64 = 32;

/// Listens on the host's first address. `::` takes IPv4 as well.
pub async fn bind(host: &str, port: u16) -> io::Result<TcpListener> {
    // Where the soft limit cannot be raised, it is simply kept to.
    // Inside a game, the limit is the game's business.
    #[cfg(feature = "server")]
    let _ = rlimit::increase_nofile_limit(u64::MAX);
    let address = tokio::net::lookup_host((host, port)).await?.next();
    let address = address.ok_or(io::ErrorKind::AddrNotAvailable)?;
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    // On Windows this option would let two processes share the port.
    socket.set_reuse_address(cfg!(unix))?;
    // Accepted sockets inherit it.
    #[cfg(target_os = "linux")]
    socket.set_tcp_user_timeout(Some(MAX_UNACKED_TIME))?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    TcpListener::from_std(socket.into())
}

/// As [`try_accept`], for a listener that no system takes away.
pub async fn accept(listener: &TcpListener) -> (TcpStream, SocketAddr) {
    loop {
        match try_accept(listener).await {
            Ok(accepted) => return accepted,
            Err(error) => back_off(&error).await,
        }
    }
}

/// The next connection, or an error if the socket no longer listens.
pub async fn try_accept(listener: &TcpListener) -> io::Result<(TcpStream, SocketAddr)> {
    let mut aborted = 0;
    loop {
        match listener.accept().await {
            Ok((stream, address)) if tune(&stream).is_ok() => {
                return Ok((stream, SocketAddr::new(address.ip().to_canonical(), address.port())));
            }
            Ok(_) => {}
            // No backlog holds this many, so it is the listener itself that has been aborted.
            Err(error) if aborted > BACKLOG => return Err(error),
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => aborted += 1,
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => return Err(error),
            Err(error) if error.raw_os_error() == Some(EBADF) => return Err(error),
            Err(error) => back_off(&error).await,
        }
    }
}

pub async fn back_off(error: &io::Error) {
    tracing::warn!("cannot accept a connection: {error}");
    tokio::time::sleep(Duration::from_millis(250)).await;
}

pub async fn connect(address: impl ToSocketAddrs) -> io::Result<TcpStream> {
    let stream = TcpStream::connect(address).await?;
    tune(&stream)?;
    Ok(stream)
}

/// As [`connect`], for a game's traffic, which may not take the reserved descriptors. Running short
/// of them is [`io::ErrorKind::QuotaExceeded`], and says nothing about the server.
pub async fn connect_within_quota(address: SocketAddr) -> io::Result<TcpStream> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    if leaves_fewer_than(RESERVED, &socket) {
        return Err(io::ErrorKind::QuotaExceeded.into());
    }
    let stream = socket.connect(address).await?;
    tune(&stream)?;
    Ok(stream)
}

/// Whether a new connection should be closed, so that the dials of those already admitted succeed.
pub fn is_short_of_descriptors(accepted: &TcpStream) -> bool {
    leaves_fewer_than(2 * RESERVED, accepted)
}

/// How many connections fit in the process's descriptors, if each has another to the server.
pub fn connection_capacity() -> usize {
    #[cfg(all(unix, feature = "server"))]
    if let Ok(limit) = rlimit::Resource::NOFILE.get_soft() {
        return (limit.saturating_sub(3 * RESERVED) / 2).try_into().unwrap_or(usize::MAX);
    }
    usize::MAX
}

/// A new socket gets the lowest free number, so all the numbers below it are in use.
#[cfg(all(unix, feature = "server"))]
fn leaves_fewer_than(spare: u64, socket: &impl std::os::fd::AsRawFd) -> bool {
    let limit = rlimit::Resource::NOFILE.get_soft().unwrap_or(u64::MAX);
    socket.as_raw_fd() as u64 + spare.min(limit / 2) >= limit
}

#[cfg(not(all(unix, feature = "server")))]
fn leaves_fewer_than<S>(_spare: u64, _socket: &S) -> bool {
    false
}

/// Makes the socket refuse writes while the kernel holds data that it has yet to send. The sender
/// then keeps its backlog, and can put an urgent message in front of it.
pub fn limit_unsent(socket: &TcpStream) {
    // Without the option, the socket only takes more.
    #[cfg(any(target_os = "linux", target_os = "android"))]
    let _ = SockRef::from(socket).set_tcp_notsent_lowat(8 * 1024);
    #[cfg(not(any(target_os = "linux", target_os = "android")))]
    let _ = socket;
}

fn tune(stream: &TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    SockRef::from(stream).set_tcp_keepalive(&KEEPALIVE)
}

impl Io for TcpStream {
    fn socket(&self) -> Option<&TcpStream> {
        Some(self)
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_client_has_a_limited_time_to_take_its_data() {
        let listener = bind("127.0.0.1", 0).await.unwrap();
        let _client = connect(listener.local_addr().unwrap()).await.unwrap();
        let (accepted, _) = accept(&listener).await;
        assert_eq!(SockRef::from(&accepted).tcp_user_timeout().unwrap(), Some(MAX_UNACKED_TIME));
    }
}

//! Byte streams.

use std::time::Duration;

use socket2::SockRef;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
};

/// TCP, TLS, or a session on a link.
pub type Stream = Box<dyn Io>;

pub trait Io: AsyncRead + AsyncWrite + Unpin + Send + 'static {
    /// The TCP socket that it runs on, if it has one.
    fn socket(&self) -> Option<&TcpStream> {
        None
    }

    /// Makes dropping this stream look to the other end like a failure, not like its end.
    fn reset_on_drop(&self) {
        if let Some(socket) = self.socket() {
            // This fails only on a socket that is dead already.
            let _ = SockRef::from(socket).set_linger(Some(Duration::ZERO));
        }
    }

    /// Notes that the connection has switched from HTTP to another protocol. A wrapper that only
    /// HTTP needs returns the stream within it, which takes its place.
    fn leave_http(&mut self) -> Option<Stream> {
        None
    }
}

impl Io for tokio::io::Empty {}
impl Io for tokio::io::DuplexStream {}

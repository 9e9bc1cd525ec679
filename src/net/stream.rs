//! Byte streams.

use tokio::io::{AsyncRead, AsyncWrite};

/// TCP, TLS, or a session on a link.
pub type Stream = Box<dyn Io>;

pub trait Io: AsyncRead + AsyncWrite + Unpin + Send + 'static {
    /// Makes dropping this stream look to the other end like a failure, not like its end.
    fn reset_on_drop(&self) {}
}

impl Io for tokio::io::DuplexStream {}

//! Counts a proxy's open connections or its sessions, in total and for each address.

use std::{
    collections::{HashMap, hash_map::Entry},
    io::{self, IoSlice},
    net::IpAddr,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll},
};

use parking_lot::{Mutex, MutexGuard};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
};

use super::{account::network, memory::Charge};
use crate::net::{Io, Stream, tcp, tracked::Tracked};

/// An address with fewer connections than this is never the one that is turned away.
const FEW: usize = 8;

#[derive(Default)]
pub struct ConnectionLimiter {
    total: AtomicUsize,
    by_address: Mutex<HashMap<IpAddr, usize>>,
}

/// One connection's place in the counts, which is given back when it is dropped.
pub struct ConnectionPermit {
    limiter: Arc<ConnectionLimiter>,
    /// How many connections there is room for, by the limit and by the descriptors.
    capacity: usize,
    address: Mutex<Option<IpAddr>>,
}

impl ConnectionLimiter {
    /// Returns `None` if there are `most` already.
    pub fn admit(self: &Arc<Self>, most: usize) -> Option<Arc<ConnectionPermit>> {
        let one_more = |total| (total < most).then_some(total + 1);
        self.total.fetch_update(Relaxed, Relaxed, one_more).ok()?;
        Some(Arc::new(ConnectionPermit {
            limiter: self.clone(),
            capacity: most.min(tcp::connection_capacity()),
            address: Mutex::new(None),
        }))
    }
}

impl ConnectionPermit {
    /// Counts this connection against `address` from now on, unless that address has its `most`.
    /// The last sixteenth of the capacity is closed to an address that has more than is left.
    /// It returns whether the connection may stay. A balancer's connection is assigned anew for each
    /// request.
    pub fn assign(&self, address: IpAddr, most: Option<usize>) -> bool {
        let address = network(address);
        let left = self.capacity.saturating_add(1).saturating_sub(self.limiter.total.load(Relaxed));
        let share = if left <= self.capacity / 16 { left.max(FEW) } else { usize::MAX };
        let most = most.unwrap_or(usize::MAX).min(share);
        let mut counts = self.unassign();
        let count = counts.entry(address).or_default();
        if *count >= most {
            return false;
        }
        *count += 1;
        *self.address.lock() = Some(address);
        true
    }

    /// Ties the permit and any charge to the socket, which may outlive its task or die before its session.
    pub fn attach(self: Arc<Self>, stream: impl Io, charge: Option<Charge>) -> Stream {
        let _tracked = stream.socket().map(Tracked::new);
        Box::new(Counted { _tracked, stream, _permit: self, _charge: charge })
    }

    fn unassign(&self) -> MutexGuard<'_, HashMap<IpAddr, usize>> {
        let mut counts = self.limiter.by_address.lock();
        if let Some(address) = self.address.lock().take()
            && let Entry::Occupied(mut count) = counts.entry(address)
        {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
        counts
    }
}

impl Drop for ConnectionPermit {
    fn drop(&mut self) {
        drop(self.unassign());
        self.limiter.total.fetch_sub(1, Relaxed);
    }
}

struct Counted<S> {
    _tracked: Option<Tracked>,
    stream: S,
    _permit: Arc<ConnectionPermit>,
    _charge: Option<Charge>,
}

impl<S: Io> Io for Counted<S> {
    fn socket(&self) -> Option<&TcpStream> {
        self.stream.socket()
    }
}

impl<S: Io> AsyncRead for Counted<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(cx, buffer)
    }
}

impl<S: Io> AsyncWrite for Counted<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

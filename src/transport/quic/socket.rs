//! The UDP sockets under QUIC: an origin's one, and a lean one for each of an edge's dials.

use std::{
    cell::RefCell,
    io::{self, IoSliceMut},
    net::SocketAddr,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use quinn::{
    AsyncUdpSocket, Runtime, TokioRuntime, UdpPoller,
    udp::{BATCH_SIZE, RecvMeta, Transmit},
};
use socket2::{Domain, Socket, Type};

/// Asked of the kernel, which may grant less.
const KERNEL_BUFFER: usize = 4 << 20;
/// The most that the kernel hands over in one piece, however many packets it has joined.
const LONGEST_RUN: usize = 64 * 1024;

thread_local! {
    /// Where every [`Lean`] socket of this thread reads to.
    static SCRATCH: RefCell<Vec<u8>> = RefCell::new(vec![0; LONGEST_RUN]);
}

pub fn bind(address: SocketAddr) -> io::Result<Arc<dyn AsyncUdpSocket>> {
    let socket = Socket::new(Domain::for_address(address), Type::DGRAM, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    // Some systems refuse a size that others would cap. Their default will do.
    let _ = socket.set_recv_buffer_size(KERNEL_BUFFER);
    let _ = socket.set_send_buffer_size(KERNEL_BUFFER);
    socket.bind(&address.into())?;
    TokioRuntime.wrap_udp_socket(socket.into())
}

/// For each socket, quinn allocates a batch of buffers that can each hold the longest run of
/// packets: megabytes. This reads one run at a time and deals it out over the batch, so quinn
/// needs room for just that one.
#[derive(Debug)]
pub struct Lean(pub Arc<dyn AsyncUdpSocket>);

impl AsyncUdpSocket for Lean {
    fn poll_recv(
        &self,
        cx: &mut Context,
        buffers: &mut [IoSliceMut<'_>],
        filled: &mut [RecvMeta],
    ) -> Poll<io::Result<usize>> {
        SCRATCH.with_borrow_mut(|scratch| {
            let mut run = [RecvMeta::default()];
            ready!(self.0.poll_recv(cx, &mut [IoSliceMut::new(scratch)], &mut run))?;
            let [run] = run;
            let packets_that_fit = buffers[0].len().checked_div(run.stride).unwrap_or(0);
            if packets_that_fit == 0 {
                // Empty or oversized, so no packet of ours. A part with no bytes counts as work.
                filled[0] = RecvMeta { len: 0, ..run };
                return Poll::Ready(Ok(1));
            }
            let parts = scratch[..run.len].chunks(packets_that_fit * run.stride);
            let count = parts.len().min(buffers.len());
            for ((part, buffer), filled) in parts.zip(buffers).zip(filled) {
                buffer[..part.len()].copy_from_slice(part);
                *filled = RecvMeta { len: part.len(), ..run };
            }
            Poll::Ready(Ok(count))
        })
    }

    fn max_receive_segments(&self) -> usize {
        self.0.max_receive_segments().div_ceil(BATCH_SIZE)
    }

    fn create_io_poller(self: Arc<Self>) -> Pin<Box<dyn UdpPoller>> {
        self.0.clone().create_io_poller()
    }

    fn try_send(&self, transmit: &Transmit) -> io::Result<()> {
        self.0.try_send(transmit)
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.0.local_addr()
    }

    fn max_transmit_segments(&self) -> usize {
        self.0.max_transmit_segments()
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::future::poll_fn;

    use super::*;

    #[tokio::test]
    async fn a_run_of_packets_comes_through_whole_and_junk_is_dropped() {
        const PACKET: usize = 1200;
        let open = || bind(([127, 0, 0, 1], 0).into()).unwrap();
        let (sender, receiver) = (open(), Lean(open()));
        let run: Vec<u8> = (0..49 * PACKET + 100).map(|index| (index / PACKET) as u8).collect();
        let mut poller = sender.clone().create_io_poller();
        for (contents, segment_size) in [(&[][..], None), (&run, None), (&run, Some(PACKET))] {
            poll_fn(|cx| poller.as_mut().poll_writable(cx)).await.unwrap();
            let destination = receiver.local_addr().unwrap();
            let transmit =
                Transmit { destination, ecn: None, contents, segment_size, src_ip: None };
            sender.try_send(&transmit).unwrap();
        }

        let (size, mut packets) = (PACKET * receiver.max_receive_segments(), Vec::new());
        while packets.len() < 50 {
            let (mut room, mut filled) =
                (vec![0; size * BATCH_SIZE], [RecvMeta::default(); BATCH_SIZE]);
            let mut buffers: Vec<_> = room.chunks_mut(size).map(IoSliceMut::new).collect();
            let count = poll_fn(|cx| receiver.poll_recv(cx, &mut buffers, &mut filled)).await;
            for (buffer, part) in buffers.iter().zip(&filled).take(count.unwrap()) {
                packets.extend(buffer[..part.len].chunks(part.stride.max(1)).map(<[u8]>::to_vec));
            }
        }
        assert!(packets.iter().eq(run.chunks(PACKET)));
    }
}

//! The UDP socket under QUIC. It holds no buffer of its own.

use std::{
    cell::RefCell,
    io::{self, IoSliceMut},
};

use quinn_proto::Transmit;
use quinn_udp::{BATCH_SIZE, EcnCodepoint, RecvMeta, UdpSocketState};
use tokio::{io::Interest, net::UdpSocket};

/// The most that the kernel hands over in one piece, however many packets it has joined.
const MAX_RUN: usize = 64 * 1024;
/// The runs that one system call reads.
const BATCH: usize = if BATCH_SIZE < 16 { BATCH_SIZE } else { 16 };
/// The system calls in one turn: enough for a packet from each of some thousand links. With fewer,
/// acks wait unread on a busy origin, the links resend, and that leaves still less time to read.
const READS_PER_TURN: usize = 256;

thread_local! {
    /// Where every socket of this thread reads to. Only the pages that are written take memory.
    static SCRATCH: RefCell<Vec<u8>> = RefCell::new(vec![0; BATCH * MAX_RUN]);
}

pub struct Socket {
    io: UdpSocket,
    /// Batches, ECN and the choice of source address. Without it, packets go one by one.
    state: Option<UdpSocketState>,
}

impl Socket {
    pub fn new(socket: std::net::UdpSocket) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        // quinn-udp fails if the system refuses one of its options, as Wine does for `IPV6_V6ONLY`
        // on an IPv4 socket. QUIC needs none of them.
        let state = UdpSocketState::new((&socket).into())
            .inspect_err(|error| tracing::debug!("a UDP socket goes without options: {error}"))
            .ok();
        Ok(Self { io: UdpSocket::from_std(socket)?, state })
    }

    #[cfg(feature = "server")]
    pub fn address(&self) -> io::Result<std::net::SocketAddr> {
        self.io.local_addr()
    }

    /// How many packets one send can hold.
    pub fn segments(&self) -> usize {
        self.state.as_ref().map_or(1, UdpSocketState::max_gso_segments)
    }

    /// Fails only if the socket is full. A packet that cannot be sent for another reason is lost.
    pub fn try_send(&self, transmit: &Transmit, buffer: &[u8]) -> io::Result<()> {
        self.io.try_io(Interest::WRITABLE, || self.write(transmit, buffer))
    }

    /// Waits until the socket has room.
    pub async fn send(&self, transmit: &Transmit, buffer: &[u8]) {
        let _ = self.io.async_io(Interest::WRITABLE, || self.write(transmit, buffer)).await;
    }

    /// Hands each packet to `receive` until the socket fails.
    pub async fn read(&self, mut receive: impl FnMut(&RecvMeta, &[u8])) -> io::Result<()> {
        loop {
            self.io.readable().await?;
            match self.io.try_io(Interest::READABLE, || self.read_turn(&mut receive)) {
                Ok(()) => tokio::task::yield_now().await,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                // Windows reports so that an earlier packet was refused.
                Err(error) if error.kind() == io::ErrorKind::ConnectionReset => {}
                Err(error) => return Err(error),
            }
        }
    }

    /// Ends with `WouldBlock` once the socket is drained.
    fn read_turn(&self, receive: &mut impl FnMut(&RecvMeta, &[u8])) -> io::Result<()> {
        SCRATCH.with_borrow_mut(|scratch| {
            let mut chunks = scratch.chunks_mut(MAX_RUN).map(IoSliceMut::new);
            let mut buffers: [_; BATCH] =
                std::array::from_fn(|_| chunks.next().expect("BATCH fit"));
            let mut runs = [RecvMeta::default(); BATCH];
            for _ in 0..READS_PER_TURN {
                let count = self.receive(&mut buffers, &mut runs)?;
                for (run, buffer) in runs.iter().zip(&buffers).take(count) {
                    for packet in buffer[..run.len].chunks(run.stride.max(1)) {
                        receive(run, packet);
                    }
                }
                // A short batch shows that nothing is left, which saves a system call.
                if count < BATCH && self.state.is_some() {
                    return Err(io::ErrorKind::WouldBlock.into());
                }
            }
            Ok(())
        })
    }

    /// Returns how many of the buffers it has filled.
    fn receive(&self, buffers: &mut [IoSliceMut], runs: &mut [RecvMeta]) -> io::Result<usize> {
        if let Some(state) = &self.state {
            return state.recv((&self.io).into(), buffers, runs);
        }
        (runs[0].len, runs[0].addr) = self.io.try_recv_from(&mut buffers[0])?;
        runs[0].stride = runs[0].len;
        Ok(1)
    }

    fn write(&self, transmit: &Transmit, buffer: &[u8]) -> io::Result<()> {
        let transmit = quinn_udp::Transmit {
            destination: transmit.destination,
            ecn: transmit.ecn.and_then(|ecn| EcnCodepoint::from_bits(ecn as u8)),
            contents: &buffer[..transmit.size],
            segment_size: transmit.segment_size,
            src_ip: transmit.src_ip,
        };
        let sent = match &self.state {
            Some(state) => state.try_send((&self.io).into(), &transmit),
            None => self.io.try_send_to(transmit.contents, transmit.destination).map(drop),
        };
        match sent {
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => {
                tracing::debug!("a packet to {} was not sent: {error}", transmit.destination);
                Ok(())
            }
            result => result,
        }
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_run_of_packets_comes_apart_and_an_empty_one_is_skipped() {
        const PACKET: usize = 1200;
        let open =
            || Socket::new(crate::net::udp::bind(([127, 0, 0, 1], 0).into()).unwrap()).unwrap();
        let (sender, receiver) = (open(), open());
        let destination = receiver.io.local_addr().unwrap();
        let run: Vec<u8> = (0..49 * PACKET + 100).map(|index| (index / PACKET) as u8).collect();
        for (size, segment_size) in [(0, None), (run.len(), Some(PACKET))] {
            let transmit = Transmit { destination, ecn: None, size, segment_size, src_ip: None };
            sender.send(&transmit, &run).await;
        }

        let (arrived, mut packets) = tokio::sync::mpsc::unbounded_channel();
        let reading = receiver.read(|_, packet| arrived.send(packet.to_vec()).unwrap());
        let checking = async {
            for expected in run.chunks(PACKET) {
                assert_eq!(packets.recv().await.unwrap(), expected);
            }
        };
        tokio::select! { failed = reading => panic!("{failed:?}"), () = checking => {} }
    }
}

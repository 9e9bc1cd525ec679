//! A bad network on loopback: a relay for TCP and UDP on one port, with faults on demand.

use std::{
    collections::HashMap,
    io,
    net::{Ipv4Addr, SocketAddr},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        TcpListener, TcpSocket, TcpStream, UdpSocket,
        tcp::{ReadHalf, WriteHalf},
    },
    sync::watch,
    task::JoinSet,
};
use tokio_util::task::AbortOnDropHandle;

/// Streams move in pieces of about a packet, so that a fault can strike in mid-message.
const SEGMENT: usize = 1448;
const MAX_DATAGRAM: usize = 65_535;

/// The relay stops when it is dropped.
pub struct Relay {
    address: SocketAddr,
    network: Arc<Network>,
    _tasks: JoinSet<io::Result<()>>,
}

/// Bytes delivered so far, both ways together.
#[derive(Clone, Copy, Debug)]
pub struct Traffic {
    pub tcp: u64,
    pub udp: u64,
}

impl Relay {
    pub async fn start(target: SocketAddr) -> io::Result<Self> {
        let (tcp, udp) = bind_both().await?;
        let address = tcp.local_addr()?;
        let conditions = watch::Sender::new(Conditions {
            target,
            source: Ipv4Addr::LOCALHOST,
            stalled: false,
            udp_blocked: false,
            loss: 0.0,
            cuts: 0,
            moves: 0,
        });
        let network = Arc::new(Network { conditions, tcp: 0.into(), udp: 0.into() });
        let mut tasks = JoinSet::new();
        tasks.spawn(network.clone().relay_streams(tcp));
        tasks.spawn(network.clone().relay_datagrams(Arc::new(udp)));
        Ok(Self { address, network, _tasks: tasks })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn traffic(&self) -> Traffic {
        Traffic { tcp: self.network.tcp.load(Relaxed), udp: self.network.udp.load(Relaxed) }
    }

    /// Forgets every flow, as a NAT does: TCP connections are reset, with whatever they had in
    /// flight, and UDP goes on from a new port.
    pub fn cut(&self) {
        self.change(|now| now.cuts += 1);
    }

    /// Goes silent, with no FIN or reset: streams wait and datagrams are lost.
    pub fn stall(&self) {
        self.change(|now| now.stalled = true);
    }

    /// Ends a stall.
    pub fn resume(&self) {
        self.change(|now| now.stalled = false);
    }

    /// Ends a stall at a new address, as a phone does that leaves its Wi-Fi. The old TCP
    /// connections look open from both ends, and never carry another byte.
    pub fn resume_from(&self, source: Ipv4Addr) {
        self.change(|now| {
            now.source = source;
            now.moves += 1;
            now.stalled = false;
        });
    }

    /// Loses this share of the datagrams, each way. TCP's packets are out of a relay's reach.
    pub fn lose(&self, share: f64) {
        self.change(|now| now.loss = share);
    }

    pub fn block_udp(&self, blocked: bool) {
        self.change(|now| now.udp_blocked = blocked);
    }

    /// Sends new connections, and all datagrams, to another address.
    pub fn retarget(&self, target: SocketAddr) {
        self.change(|now| now.target = target);
    }

    fn change(&self, change: impl FnOnce(&mut Conditions)) {
        self.network.conditions.send_modify(change);
    }
}

async fn bind_both() -> io::Result<(TcpListener, UdpSocket)> {
    loop {
        let tcp = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        match UdpSocket::bind(tcp.local_addr()?).await {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => continue,
            udp => return Ok((tcp, udp?)),
        }
    }
}

#[derive(Clone, Copy)]
struct Conditions {
    target: SocketAddr,
    source: Ipv4Addr,
    stalled: bool,
    udp_blocked: bool,
    loss: f64,
    cuts: u64,
    moves: u64,
}

struct Network {
    conditions: watch::Sender<Conditions>,
    tcp: AtomicU64,
    udp: AtomicU64,
}

/// The socket that stands for one UDP client, and the task that carries its answers back.
struct Flow {
    born: Conditions,
    socket: Arc<UdpSocket>,
    _answers: AbortOnDropHandle<io::Result<()>>,
}

impl Network {
    fn now(&self) -> Conditions {
        *self.conditions.borrow()
    }

    async fn until(&self, holds: impl Fn(&Conditions) -> bool) {
        let _ = self.conditions.subscribe().wait_for(holds).await;
    }

    async fn relay_streams(self: Arc<Self>, listener: TcpListener) -> io::Result<()> {
        let mut connections = JoinSet::new();
        loop {
            let (client, _) = listener.accept().await?;
            connections.spawn(self.clone().carry(client));
            while connections.try_join_next().is_some() {}
        }
    }

    async fn carry(self: Arc<Self>, mut client: TcpStream) -> io::Result<()> {
        let born = self.now();
        let mut server = None;
        let carried = async {
            self.passable(born).await;
            let socket = TcpSocket::new_v4()?;
            socket.bind((born.source, 0).into())?;
            let server = server.insert(socket.connect(self.now().target).await?);
            server.set_nodelay(true)?;
            client.set_nodelay(true)?;
            let (client, server) = (client.split(), server.split());
            tokio::try_join!(
                self.pump(client.0, server.1, born),
                self.pump(server.0, client.1, born)
            )
        };
        let ended_cleanly = tokio::select! {
            biased;
            () = self.until(|now| now.cuts != born.cuts) => false,
            result = carried => result.is_ok(),
        };
        if !ended_cleanly {
            client.set_zero_linger()?;
            server.map(|server| server.set_zero_linger()).transpose()?;
        }
        Ok(())
    }

    async fn pump(
        &self,
        mut from: ReadHalf<'_>,
        mut to: WriteHalf<'_>,
        born: Conditions,
    ) -> io::Result<()> {
        let mut segment = [0; SEGMENT];
        loop {
            let read = from.read(&mut segment).await;
            // News of an end or a reset cannot cross a stall either.
            self.passable(born).await;
            let length = read?;
            if length == 0 {
                return to.shutdown().await;
            }
            to.write_all(&segment[..length]).await?;
            self.tcp.fetch_add(length as u64, Relaxed);
        }
    }

    async fn passable(&self, born: Conditions) {
        self.until(|now| !now.stalled && now.moves == born.moves).await;
    }

    async fn relay_datagrams(self: Arc<Self>, front: Arc<UdpSocket>) -> io::Result<()> {
        let mut flows = HashMap::<SocketAddr, Flow>::new();
        let mut datagram = vec![0; MAX_DATAGRAM];
        loop {
            let (length, client) = front.recv_from(&mut datagram).await?;
            let now = self.now();
            if !flows.get(&client).is_some_and(|flow| now.remembers(flow.born)) {
                let socket = Arc::new(UdpSocket::bind((now.source, 0)).await?);
                let answers = self.clone().answer(socket.clone(), front.clone(), client, now);
                let _answers = AbortOnDropHandle::new(tokio::spawn(answers));
                flows.insert(client, Flow { born: now, socket, _answers });
            }
            let flow = &flows[&client];
            self.deliver(&datagram[..length], &flow.socket, now.target, flow.born).await;
        }
    }

    async fn answer(
        self: Arc<Self>,
        back: Arc<UdpSocket>,
        front: Arc<UdpSocket>,
        client: SocketAddr,
        born: Conditions,
    ) -> io::Result<()> {
        let mut datagram = vec![0; MAX_DATAGRAM];
        loop {
            let length = back.recv(&mut datagram).await?;
            self.deliver(&datagram[..length], &front, client, born).await;
        }
    }

    async fn deliver(&self, datagram: &[u8], via: &UdpSocket, to: SocketAddr, born: Conditions) {
        let now = self.now();
        let lost = now.stalled || now.udp_blocked || rand::random_bool(now.loss);
        if !lost && now.remembers(born) && via.send_to(datagram, to).await.is_ok() {
            self.udp.fetch_add(datagram.len() as u64, Relaxed);
        }
    }
}

impl Conditions {
    fn remembers(&self, born: Conditions) -> bool {
        (self.cuts, self.moves) == (born.cuts, born.moves)
    }
}

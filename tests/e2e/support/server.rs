//! The game server's port, which a test can take down and bring back.

use std::net::{Ipv4Addr, Shutdown, SocketAddr};

use futures_util::FutureExt;
use socket2::SockRef;
use tokio::net::{TcpListener, TcpSocket, TcpStream};

use super::soon;

pub struct Server {
    /// Bound but never listening: it keeps the port ours while connections are refused.
    reservation: TcpSocket,
    listener: Option<TcpListener>,
}

impl Server {
    pub fn start() -> Self {
        let reservation = TcpSocket::new_v4().unwrap();
        reservation.bind((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
        reservation.set_reuseport(true).unwrap();
        let mut server = Self { reservation, listener: None };
        server.come_up();
        server
    }

    pub fn address(&self) -> SocketAddr {
        self.reservation.local_addr().unwrap()
    }

    /// Refuses new connections. Those already accepted go on.
    pub fn go_down(&mut self) {
        // Closing is not enough while a child that another test has forked still holds a copy.
        SockRef::from(&self.listener.take().unwrap()).shutdown(Shutdown::Read).unwrap();
    }

    pub fn come_up(&mut self) {
        let socket = TcpSocket::new_v4().unwrap();
        socket.set_reuseport(true).unwrap();
        socket.bind(self.address()).unwrap();
        self.listener = Some(socket.listen(1024).unwrap());
    }

    #[track_caller]
    pub fn accept(&self) -> impl Future<Output = TcpStream> {
        soon(self.accept_whenever())
    }

    /// As [`Server::accept`], with no deadline: for a loop that serves all comers.
    pub async fn accept_whenever(&self) -> TcpStream {
        let listener = self.listener.as_ref().expect("the server is down");
        let (stream, _) = listener.accept().await.unwrap();
        stream.set_nodelay(true).unwrap();
        stream
    }

    #[track_caller]
    pub fn assert_no_new_connection(&self) {
        assert!(self.accept_whenever().now_or_never().is_none(), "the server was dialled again");
    }
}

pub async fn dial(address: SocketAddr) -> TcpStream {
    let stream = TcpStream::connect(address).await.unwrap();
    stream.set_nodelay(true).unwrap();
    stream
}

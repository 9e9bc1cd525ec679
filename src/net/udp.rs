//! Binds UDP sockets.

use std::{
    io,
    net::{SocketAddr, UdpSocket},
};

use socket2::{Domain, Socket, Type};

/// Asked of the kernel, which may grant less.
const KERNEL_BUFFER: usize = 4 << 20;

/// `::` takes IPv4 as well.
pub fn bind(address: SocketAddr) -> io::Result<UdpSocket> {
    let socket = Socket::new(Domain::for_address(address), Type::DGRAM, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    // Some systems refuse a size that others would cap. Their default will do.
    let _ = socket.set_recv_buffer_size(KERNEL_BUFFER);
    let _ = socket.set_send_buffer_size(KERNEL_BUFFER);
    socket.bind(&address.into())?;
    Ok(socket.into())
}

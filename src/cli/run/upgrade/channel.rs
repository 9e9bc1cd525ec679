//! A Unix socket between two processes, which carries bytes, JSON and descriptors.

use std::{
    io::{self, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::net,
    },
};

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use serde::{Serialize, de::DeserializeOwned};
use tokio::{io::Interest, net::UnixStream};

const CONTROL_SIZE: usize = rustix::cmsg_space!(ScmRights(1));

/// It reads byte by byte, since a descriptor is lost if its byte is read as part of another message.
pub struct Channel(UnixStream);

impl Channel {
    pub fn new(socket: OwnedFd) -> io::Result<Self> {
        let socket = net::UnixStream::from(socket);
        socket.set_nonblocking(true)?;
        UnixStream::from_std(socket).map(Self)
    }

    pub fn pair() -> io::Result<(Self, OwnedFd)> {
        let (own, other) = net::UnixStream::pair()?;
        Ok((Self::new(own.into())?, other.into()))
    }

    pub async fn send_byte(&self, byte: u8) -> io::Result<()> {
        self.send(&[byte], &[]).await
    }

    pub async fn expect(&self, byte: u8) -> io::Result<()> {
        if self.receive().await?.0 == byte {
            Ok(())
        } else {
            Err(io::ErrorKind::InvalidData.into())
        }
    }

    /// Sends one line.
    pub async fn send_json(&self, value: &impl Serialize) -> io::Result<()> {
        self.send((serde_json::to_string(value)? + "\n").as_bytes(), &[]).await
    }

    pub async fn receive_json<T: DeserializeOwned>(&self) -> io::Result<T> {
        let mut line = Vec::new();
        while line.last() != Some(&b'\n') {
            line.push(self.receive().await?.0);
        }
        Ok(serde_json::from_slice(&line)?)
    }

    pub async fn send_descriptor(&self, descriptor: BorrowedFd<'_>) -> io::Result<()> {
        self.send(&[0], &[descriptor]).await
    }

    pub async fn receive_descriptor(&self) -> io::Result<OwnedFd> {
        // Unlike what was received, the copy is closed when a program is run.
        self.receive().await?.1.ok_or_else(|| io::Error::other("a socket is missing"))?.try_clone()
    }

    /// Waits until the other process has exited.
    pub async fn closed(&self) {
        while self.receive().await.is_ok() {}
    }

    async fn send(&self, mut bytes: &[u8], descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
        while !bytes.is_empty() {
            let write = || {
                let mut space = [MaybeUninit::uninit(); CONTROL_SIZE];
                let mut control = SendAncillaryBuffer::new(&mut space);
                if !descriptors.is_empty() {
                    control.push(SendAncillaryMessage::ScmRights(descriptors));
                }
                Ok(sendmsg(&self.0, &[IoSlice::new(bytes)], &mut control, SendFlags::empty())?)
            };
            bytes = &bytes[self.0.async_io(Interest::WRITABLE, write).await?..];
        }
        Ok(())
    }

    async fn receive(&self) -> io::Result<(u8, Option<OwnedFd>)> {
        let read = || {
            let (mut byte, mut space) = ([0], [MaybeUninit::uninit(); CONTROL_SIZE]);
            let mut control = RecvAncillaryBuffer::new(&mut space);
            let buffers = &mut [IoSliceMut::new(&mut byte)];
            if recvmsg(&self.0, buffers, &mut control, RecvFlags::empty())?.bytes == 0 {
                return Err(io::Error::other("the other process has hung up"));
            }
            let descriptor = control.drain().find_map(|message| match message {
                RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
                _ => None,
            });
            Ok((byte[0], descriptor))
        };
        self.0.async_io(Interest::READABLE, read).await
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

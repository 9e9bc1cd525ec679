//! A socket's write side: the bytes of one batch, whose buffer it gives up once they are written.

use std::{
    cell::Cell,
    io, mem,
    pin::Pin,
    task::{Context, Poll, ready},
};

use tokio::io::AsyncWrite;

use super::Stream;

/// Most batches fit in a buffer of this size.
pub(super) const BUFFER: usize = 4 * 1024;

thread_local! {
    /// A batch is mostly written in the turn that made it, so the sockets of a thread pass one
    /// buffer around, which stays in the processor's cache.
    static SPARE: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

#[derive(Default)]
pub(super) struct Output {
    pub bytes: Vec<u8>,
    written: usize,
    /// Something is left to write, flush or shut.
    pub due: bool,
    /// The last flush found the socket full.
    pub blocked: bool,
    pub state: Writing,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Writing {
    #[default]
    Open,
    /// It is shut once the bytes are written.
    Ending,
    Ended,
    Failed,
}

impl Output {
    /// Returns the batch, for more bytes to be added.
    pub(super) fn append(&mut self) -> &mut Vec<u8> {
        if self.bytes.capacity() == 0 {
            self.bytes = SPARE.take();
            self.bytes.reserve_exact(BUFFER);
        }
        self.due = true;
        &mut self.bytes
    }

    pub(super) fn poll_flush(&mut self, cx: &mut Context<'_>, stream: &mut Stream) -> Poll<()> {
        self.blocked = true;
        match ready!(self.poll_write(cx, Pin::new(stream))) {
            Ok(()) => {
                let Self { mut bytes, .. } =
                    mem::replace(self, Self { state: self.state, ..Self::default() });
                if bytes.capacity() == BUFFER {
                    bytes.clear();
                    SPARE.set(bytes);
                }
            }
            Err(_) => self.fail(),
        }
        Poll::Ready(())
    }

    fn poll_write(
        &mut self,
        cx: &mut Context<'_>,
        mut stream: Pin<&mut Stream>,
    ) -> Poll<io::Result<()>> {
        while self.written < self.bytes.len() {
            match ready!(stream.as_mut().poll_write(cx, &self.bytes[self.written..]))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                count => self.written += count,
            }
        }
        ready!(stream.as_mut().poll_flush(cx))?;
        if self.state == Writing::Ending {
            ready!(stream.poll_shutdown(cx))?;
            self.state = Writing::Ended;
        }
        Poll::Ready(Ok(()))
    }

    pub(super) fn fail(&mut self) {
        *self = Self { state: Writing::Failed, ..Self::default() };
    }
}

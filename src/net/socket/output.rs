//! A socket's write side: the bytes of one batch, freed once they are written.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll, ready},
};

use tokio::io::AsyncWrite;

use super::Stream;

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
    /// To be shut once the bytes are written.
    Ending,
    Ended,
    Failed,
}

impl Output {
    pub(super) fn poll_flush(&mut self, cx: &mut Context<'_>, stream: &mut Stream) -> Poll<()> {
        self.blocked = true;
        match ready!(self.poll_write(cx, Pin::new(stream))) {
            Ok(()) => *self = Self { state: self.state, ..Self::default() },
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

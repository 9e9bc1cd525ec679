//! Has tokio give a session its next turn.

use std::{
    pin::pin,
    task::{Context, Poll},
};

use crate::{host::Next, net::Timer};

/// It is ready once the session needs no more turns.
pub(super) fn schedule(next: Next, timer: &mut Timer, cx: &mut Context<'_>) -> Poll<()> {
    match next {
        // A plain wake would give a flooding client dozens of turns before any socket is polled.
        Next::Now => _ = pin!(tokio::task::yield_now()).poll(cx),
        Next::At(time) => timer.arm(cx, time),
        Next::Idle => {}
        Next::Never => return Poll::Ready(()),
    }
    Poll::Pending
}

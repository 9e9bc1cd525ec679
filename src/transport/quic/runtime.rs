//! Runs an origin's QUIC tasks so that reading keeps up with the rest of its work.
//!
//! Left alone, quinn reads a few dozen packets and then lets every other task run. With thousands
//! of links that is too few: acks wait unread, the links resend and probe, and that leaves still
//! less time for reading.

use std::{
    cell::Cell,
    future::poll_fn,
    io,
    net::UdpSocket,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll, Wake, Waker},
    time::Instant,
};

use quinn::{AsyncTimer, AsyncUdpSocket, Runtime, TokioRuntime};
use tokio::task::{JoinHandle, coop::unconstrained};

/// With a batch of packets in each, about a turn's worth from every one of some thousand links.
const READS_PER_TURN: usize = 128;

type Task = Pin<Box<dyn Future<Output = ()> + Send>>;

thread_local! {
    static LAST_CONNECTION: Cell<Option<JoinHandle<()>>> = const { Cell::new(None) };
}

/// The task of the connection that this thread has just accepted.
pub fn take_last_connection() -> Option<JoinHandle<()>> {
    LAST_CONNECTION.take()
}

/// For one endpoint, whose first task reads the socket. Each later one serves a connection.
#[derive(Debug, Default)]
pub struct ReadFirst {
    has_reader: AtomicBool,
}

impl Runtime for ReadFirst {
    fn spawn(&self, task: Task) {
        if self.has_reader.swap(true, Relaxed) {
            // Its queue of packets has no limit, so it has to take them all in each turn.
            LAST_CONNECTION.set(Some(tokio::spawn(unconstrained(task))));
        } else {
            tokio::spawn(read_on(task));
        }
    }

    fn new_timer(&self, at: Instant) -> Pin<Box<dyn AsyncTimer>> {
        TokioRuntime.new_timer(at)
    }

    fn wrap_udp_socket(&self, socket: UdpSocket) -> io::Result<Arc<dyn AsyncUdpSocket>> {
        TokioRuntime.wrap_udp_socket(socket)
    }
}

/// Polls the reader again at once when it yields with packets left to read.
async fn read_on(mut reader: Task) {
    let task = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
    let bell = Arc::new(Bell { task, has_rung: AtomicBool::new(false) });
    let waker = Waker::from(bell.clone());
    poll_fn(|_| {
        for _ in 0..READS_PER_TURN {
            bell.has_rung.store(false, Relaxed);
            let poll = reader.as_mut().poll(&mut Context::from_waker(&waker));
            if poll.is_ready() || !bell.has_rung.load(Relaxed) {
                return poll;
            }
        }
        Poll::Pending
    })
    .await;
}

/// Wakes a task, and remembers that it did.
struct Bell {
    task: Waker,
    has_rung: AtomicBool,
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.has_rung.store(true, Relaxed);
        self.task.wake_by_ref();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicUsize;

    use super::*;

    #[tokio::test]
    async fn a_reader_with_a_backlog_gets_a_long_turn_but_not_an_endless_one() {
        let reads = Arc::new(AtomicUsize::new(0));
        let counted = reads.clone();
        ReadFirst::default().spawn(Box::pin(poll_fn(move |cx| {
            counted.fetch_add(1, Relaxed);
            cx.waker().wake_by_ref();
            Poll::Pending
        })));
        let other_task = tokio::spawn(async move { reads.load(Relaxed) });
        assert_eq!(other_task.await.unwrap(), READS_PER_TURN);
    }
}

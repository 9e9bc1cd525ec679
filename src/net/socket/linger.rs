//! Lets a connection that has been dropped deliver its last bytes.

use std::{
    future::poll_fn,
    io,
    mem::MaybeUninit,
    pin::Pin,
    sync::LazyLock,
    task::{Poll, ready},
    time::Duration,
};

use tokio::io::{AsyncRead, AsyncWriteExt, ReadBuf};
use tokio_util::task::TaskTracker;

use super::{Output, Stream};

/// How long a closed connection waits for the other end to hang up.
const LINGER: Duration = Duration::from_secs(30);

static LINGERING: LazyLock<TaskTracker> = LazyLock::new(TaskTracker::new);

/// Drops a stream in such a way that what was written to it still arrives.
pub fn close_gently(stream: Stream) {
    finish_in_background(linger(stream, Output::default()));
}

/// Gives a closed connection a bounded time to deliver its last bytes.
pub(in crate::net) fn finish_in_background(finish: impl Future<Output: Send> + Send + 'static) {
    if let Ok(runtime) = tokio::runtime::Handle::try_current() {
        LINGERING.spawn_on(tokio::time::timeout(LINGER, finish), &runtime);
    }
}

/// Waits until every closed connection has delivered its last bytes.
pub async fn lingering() {
    LINGERING.close();
    LINGERING.wait().await;
}

/// Closing a socket that has unread input resets it, which destroys what is still on its way out.
/// So this reads until the other end hangs up.
pub(super) async fn linger(mut stream: Stream, mut output: Output) -> io::Result<()> {
    poll_fn(|cx| output.poll_flush(cx, &mut stream)).await;
    stream.shutdown().await?;
    poll_fn(|cx| {
        loop {
            // The buffer is on the stack, so a connection that waits holds none.
            let mut discarded = [MaybeUninit::uninit(); 8192];
            let mut discarded = ReadBuf::uninit(&mut discarded);
            ready!(Pin::new(&mut stream).poll_read(cx, &mut discarded))?;
            if discarded.filled().is_empty() {
                return Poll::Ready(Ok(()));
            }
        }
    })
    .await
}

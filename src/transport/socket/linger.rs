//! Lets a connection that has been dropped deliver its last bytes.

use std::{future::poll_fn, io, sync::LazyLock, time::Duration};

use tokio::io::AsyncWriteExt;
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
pub(in crate::transport) fn finish_in_background(
    finish: impl Future<Output: Send> + Send + 'static,
) {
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
pub(super) async fn linger(mut stream: Stream, mut output: Output) -> io::Result<u64> {
    poll_fn(|cx| output.poll_flush(cx, &mut stream)).await;
    stream.shutdown().await?;
    tokio::io::copy(&mut stream, &mut tokio::io::sink()).await
}

//! The one thread on which a game's edges run.
//!
//! The game's threads only send it work, and never take a lock of the edge. So they cannot hang if
//! a panic halts this thread.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
        mpsc::{self, Receiver, RecvTimeoutError},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use futures_util::future::BoxFuture;
use tokio::runtime;
use tokio_util::sync::CancellationToken;

use super::panics::halt_this_thread_on_panic;
use crate::{carrier::LastRun, net::tracked};

/// A caller that waits for the thread checks this often whether it has halted.
const CHECK_EVERY: Duration = Duration::from_millis(50);

pub(super) struct EdgeThread {
    runtime: runtime::Handle,
    stop: CancellationToken,
    has_halted: Arc<AtomicBool>,
    handle: JoinHandle<()>,
}

impl EdgeThread {
    /// If a panic halts the thread, it closes the game's connections and then runs `after_halt`.
    pub fn spawn(after_halt: impl FnOnce() + Send + 'static) -> io::Result<Self> {
        let (announce, announced) = mpsc::channel();
        let (stop, has_halted) = (CancellationToken::new(), Arc::new(AtomicBool::new(false)));
        let (stopped, halted) = (stop.clone().cancelled_owned(), has_halted.clone());
        // The runtime is made on its own thread, since the caller's may not be allowed to drop one.
        let handle = thread::Builder::new().name("tideover".into()).spawn(move || {
            halt_this_thread_on_panic(move || {
                halted.store(true, Relaxed);
                // SAFETY: this thread never runs its tasks again, and never drops them.
                #[expect(unsafe_code, reason = "the sockets' owners cannot close them")]
                unsafe {
                    tracked::reset_all();
                }
                LastRun::release_all();
                after_halt();
            });
            match build_runtime() {
                Ok(runtime) => {
                    let _ = announce.send(Ok(runtime.handle().clone()));
                    runtime.block_on(stopped);
                    // A name look-up that hangs must not hold up the game.
                    runtime.shutdown_background();
                }
                Err(error) => drop(announce.send(Err(error))),
            }
        })?;
        let runtime = wait(&announced, &has_halted)??;
        Ok(Self { runtime, stop, has_halted, handle })
    }

    pub fn post(&self, work: impl Future<Output = ()> + Send + 'static) {
        self.runtime.spawn(Box::pin(work) as BoxFuture<()>);
    }

    /// Runs `work` on the thread, and waits for its result.
    pub fn call<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> io::Result<T> {
        let (answer, answered) = mpsc::channel();
        self.post(async move { drop(answer.send(work.await)) });
        wait(&answered, &self.has_halted)
    }

    /// Drops the thread's tasks, and waits for its end.
    pub fn stop(self) {
        self.stop.cancel();
        while !self.handle.is_finished() {
            if self.has_halted.load(Relaxed) {
                return;
            }
            thread::sleep(Duration::from_millis(1));
        }
        // A panic there has been reported already, and must not become the game's.
        let _ = self.handle.join();
    }
}

/// The system's resolver blocks, and only it knows of VPNs and NAT64. So each look-up borrows a
/// thread, which ends with it.
fn build_runtime() -> io::Result<runtime::Runtime> {
    runtime::Builder::new_current_thread()
        .thread_name("tideover-dns")
        .thread_keep_alive(Duration::ZERO)
        .on_thread_start(|| halt_this_thread_on_panic(|| ()))
        .enable_all()
        .build()
}

fn wait<T>(answer: &Receiver<T>, has_halted: &AtomicBool) -> io::Result<T> {
    loop {
        match answer.recv_timeout(CHECK_EVERY) {
            Ok(answer) => return Ok(answer),
            Err(RecvTimeoutError::Timeout) if !has_halted.load(Relaxed) => {}
            Err(_) => return Err(io::Error::other("it panicked")),
        }
    }
}

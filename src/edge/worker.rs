//! The one thread on which a game's edges run.

use std::{
    io, mem,
    sync::mpsc,
    thread::{self, JoinHandle},
    time::Duration,
};

use futures_util::future::join_all;
use tokio::{runtime, sync::oneshot};

use super::error::EdgeError;
use crate::{
    app::{self, Running},
    config::{Config, Drain},
};

/// Dropping it drains what it runs, and waits for its thread to end.
pub(super) struct Worker {
    runtime: runtime::Handle,
    running: Vec<Running>,
    thread: Option<(oneshot::Sender<Vec<Running>>, JoinHandle<()>)>,
}

impl Worker {
    pub fn spawn() -> io::Result<Self> {
        let (announce, announced) = mpsc::channel();
        let (stop, stopped) = oneshot::channel::<Vec<Running>>();
        // The runtime is made on its own thread, since the caller's may not be allowed to drop one.
        let thread = thread::Builder::new().name("tideover".into()).spawn(move || {
            let runtime = match build_runtime() {
                Ok(runtime) => runtime,
                Err(error) => return drop(announce.send(Err(error))),
            };
            let _ = announce.send(Ok(runtime.handle().clone()));
            runtime.block_on(async {
                let running = stopped.await.unwrap_or_default();
                join_all(running.iter().map(|running| running.finish(Drain::ON_DEVICE.requests)))
                    .await;
            });
            // A name look-up that hangs must not hold up the game.
            runtime.shutdown_background();
        })?;
        let runtime = announced.recv().map_err(panicked)??;
        Ok(Self { runtime, running: Vec::new(), thread: Some((stop, thread)) })
    }

    /// Returns once the listeners are bound.
    pub fn start(&mut self, config: Config) -> Result<&Running, EdgeError> {
        let (announce, announced) = mpsc::channel();
        self.runtime.spawn(async move { drop(announce.send(app::start(config).await)) });
        Ok(self.running.push_mut(announced.recv().map_err(panicked)??))
    }

    /// Has each link test its carrier, and dial without delay if it needs another.
    pub fn check_links(&self) {
        for proxy in self.running.iter().flat_map(Running::proxies) {
            proxy.upstream().network_changed();
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.thread.take() {
            let _ = stop.send(mem::take(&mut self.running));
            // A panic there has been reported already, and must not become the game's.
            let _ = thread.join();
        }
    }
}

/// The system's resolver blocks, and only it knows of VPNs and NAT64. So each look-up borrows a
/// thread, which ends with it.
fn build_runtime() -> io::Result<runtime::Runtime> {
    runtime::Builder::new_current_thread()
        .thread_name("tideover-dns")
        .thread_keep_alive(Duration::ZERO)
        .enable_all()
        .build()
}

fn panicked(_: mpsc::RecvError) -> io::Error {
    io::Error::other("it panicked")
}

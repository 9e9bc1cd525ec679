//! Runs a game's edges on one thread, and starts them again on another if a panic halts it.

use std::{io, mem, sync::Arc};

use futures_util::future::join_all;
use parking_lot::Mutex;

use super::{error::EdgeError, thread::EdgeThread};
use crate::{
    app::{self, Running},
    config::{Config, Drain, Endpoint},
    link::LinkStatus,
};

/// Each restart leaks a thread, with its memory and its connections to the server.
const MAX_RESTARTS: u32 = 3;

/// Dropping it drains what it runs, and waits for its thread to end.
pub(super) struct Worker(Slot);

/// It is empty once the worker has been dropped, or has panicked too often.
type Slot = Arc<Mutex<Option<Edges>>>;

struct Edges {
    thread: EdgeThread,
    running: Vec<Running>,
    /// These name the ports that the listeners got, which are what the game dials.
    configs: Vec<Config>,
}

impl Worker {
    pub fn spawn() -> io::Result<Self> {
        let slot = Slot::default();
        *slot.lock() = Some(Edges::spawn(&slot, MAX_RESTARTS)?);
        Ok(Self(slot))
    }

    /// Makes the config on the edge's thread, and returns its listeners once they are bound.
    pub fn start(
        &self,
        config: impl FnOnce() -> Result<Config, EdgeError> + Send + 'static,
    ) -> Result<Vec<Endpoint>, EdgeError> {
        let mut edges = self.0.lock();
        let edges = edges.as_mut().ok_or(EdgeError::Stopped)?;
        let config = edges.thread.call(async { config() })??;
        edges.start(config)
    }

    pub fn is_listening(&self, listener: &Endpoint) -> bool {
        self.0.lock().as_ref().is_some_and(|edges| edges.behind(listener).is_some())
    }

    pub fn link_status(&self, listener: &Endpoint) -> Option<LinkStatus> {
        let edges = self.0.lock();
        let edges = edges.as_ref()?;
        let upstream = edges.behind(listener)?.proxies()[0].upstream().clone();
        edges.thread.call(async move { upstream.link_status() }).ok()
    }

    /// Has each link test its carrier, and dial without delay if it needs another.
    pub fn check_links(&self) {
        let Some(edges) = &*self.0.lock() else { return };
        for proxy in edges.running.iter().flat_map(Running::proxies) {
            let upstream = proxy.upstream().clone();
            edges.thread.post(async move { upstream.network_changed() });
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let Some(Edges { thread, running, .. }) = self.0.lock().take() else { return };
        let _ = thread.call(async move {
            join_all(running.iter().map(|it| it.finish(Drain::ON_DEVICE.requests))).await;
        });
        thread.stop();
    }
}

impl Edges {
    fn spawn(slot: &Slot, restarts_left: u32) -> io::Result<Self> {
        let slot = slot.clone();
        let thread = EdgeThread::spawn(move || restart(&slot, restarts_left))?;
        Ok(Self { thread, running: Vec::new(), configs: Vec::new() })
    }

    fn start(&mut self, mut config: Config) -> Result<Vec<Endpoint>, EdgeError> {
        let running = self.thread.call(app::start(config.clone()))??;
        let addresses = running.addresses().to_vec();
        let listeners = config.proxies.iter_mut().flat_map(|proxy| &mut proxy.listen);
        listeners.zip(&addresses).for_each(|(listener, bound)| listener.port = bound.port);
        self.running.push(running);
        self.configs.push(config);
        Ok(addresses)
    }

    fn behind(&self, listener: &Endpoint) -> Option<&Running> {
        self.running.iter().find(|running| running.addresses().contains(listener))
    }
}

/// This runs on the thread that has halted.
fn restart(slot: &Slot, restarts_left: u32) {
    let mut current = slot.lock();
    let Some(mut halted) = current.take() else { return };
    let configs = mem::take(&mut halted.configs);
    // Dropping it would wait for the locks that this thread holds.
    mem::forget(halted);
    *current = restarts_left.checked_sub(1).and_then(|left| Edges::spawn(slot, left).ok());
    let Some(edges) = &mut *current else { return tracing::error!("{}", EdgeError::Stopped) };
    for config in configs {
        if let Err(error) = edges.start(config) {
            tracing::error!("an edge did not start again: {error}");
        }
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::{
        io::{Read, Write},
        net::{TcpListener, TcpStream},
        thread,
        time::Duration,
    };

    use super::*;
    use crate::edge::panics;

    #[test]
    fn a_panic_resets_the_connections_and_the_edge_starts_again_on_its_port() {
        let worker = Worker::spawn().unwrap();
        let server = TcpListener::bind("127.0.0.1:0").unwrap();
        let upstream = format!("ws://{}", server.local_addr().unwrap()).parse().unwrap();
        // No other test takes a port on this address while the edge is without it.
        let config = move || Ok(Config::edge(&upstream, "ws://127.0.0.99:0".parse().unwrap()));
        let listener = worker.start(config).unwrap().remove(0);
        let mut abandoned = Vec::new();
        for _ in 0..=MAX_RESTARTS {
            assert!(worker.link_status(&listener).is_some());
            let mut game = TcpStream::connect(listener.authority()).unwrap();
            game.write_all(b"GET / HTTP/1.1\r\nHost: game\r\n\r\n").unwrap();
            abandoned.push(server.accept().unwrap());

            // A real hook that never returns would keep the test runner from replacing it at its exit.
            let panic = async { panics::halt_if_edge_thread(&"panicked as planned") };
            assert!(worker.0.lock().as_ref().unwrap().thread.call(panic).is_err());
            let end = game.read_to_end(&mut Vec::new()).unwrap_err();
            assert_eq!(end.kind(), io::ErrorKind::ConnectionReset);
            while worker.0.lock().as_ref().is_some_and(|it| it.thread.call(async {}).is_err()) {
                thread::sleep(Duration::from_millis(10));
            }
        }
        assert!(!worker.is_listening(&listener));
    }
}

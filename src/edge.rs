//! The edge as a library, for a game that cannot start a second process.
//!
//! ```no_run
//! let config = r#"
//!     [[proxy]]
//!     listen = "ws://127.0.0.1:0"
//!     upstream = "link://game.example.com:7443"
//!     link = { trust = "cert.pem" }
//! "#;
//! let edge = tideover::edge::Edge::start(config, "/data/game")?;
//! let url = format!("ws://127.0.0.1:{}/play", edge.port());
//! # Ok::<(), tideover::edge::EdgeError>(())
//! ```

mod c;

use std::{
    io,
    path::Path,
    sync::{Arc, mpsc},
    thread::{self, JoinHandle},
    time::Duration,
};

use tokio::sync::Notify;

use crate::{
    app::{self, Running, StartError},
    config::{Config, ConfigError, Endpoint},
};

/// A game that quits should not seem to hang, whatever the network does.
const STOP_PATIENCE: Duration = Duration::from_secs(1);

/// Runs on a thread of its own, and needs no async runtime from its caller.
///
/// Dropping it stops it. That blocks for up to three seconds, while what the game has sent leaves.
pub struct Edge {
    addresses: Vec<Endpoint>,
    requests: Arc<Requests>,
    thread: Option<JoinHandle<()>>,
}

#[derive(Debug, thiserror::Error)]
pub enum EdgeError {
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error(transparent)]
    Start(#[from] StartError),
    #[error("the `upstream` of an edge is a link:// address")]
    NotAnEdge,
    #[error("cannot start the edge's thread: {0}")]
    Thread(#[from] io::Error),
}

#[derive(Default)]
struct Requests {
    network_changed: Notify,
    stop: Notify,
}

impl Edge {
    /// Starts the proxies in `config`, which is TOML text. Its relative paths, and so its `state`,
    /// are in `folder`. This returns once the listeners are bound, and does not wait for the link.
    pub fn start(config: &str, folder: impl AsRef<Path>) -> Result<Self, EdgeError> {
        let config = Config::parse(config, folder.as_ref().join("config"))?;
        if !config.proxies.iter().all(|proxy| proxy.is_edge()) {
            return Err(EdgeError::NotAnEdge);
        }
        let requests = Arc::new(Requests::default());
        let (announce, started) = mpsc::channel();
        let thread = thread::Builder::new().name("tideover".into()).spawn({
            let requests = requests.clone();
            move || {
                if let Err(error) = run(config, &requests, &announce) {
                    let _ = announce.send(Err(error));
                }
            }
        })?;
        let addresses = started.recv().map_err(|_| io::Error::other("it panicked"))??;
        Ok(Self { addresses, requests, thread: Some(thread) })
    }

    /// The real port of the first listener.
    pub fn port(&self) -> u16 {
        self.addresses[0].port
    }

    /// Every listener with its real port, in the order of the config.
    pub fn addresses(&self) -> &[Endpoint] {
        &self.addresses
    }

    /// Says that the device has another network, or that the app woke. The edge would find that out
    /// by itself, but later.
    pub fn network_changed(&self) {
        self.requests.network_changed.notify_one();
    }
}

impl Drop for Edge {
    fn drop(&mut self) {
        self.requests.stop.notify_one();
        // A panic there has been reported already, and must not become the game's.
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

type Announce = mpsc::Sender<Result<Vec<Endpoint>, EdgeError>>;

fn run(config: Config, requests: &Requests, announce: &Announce) -> Result<(), EdgeError> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let running = runtime.block_on(app::start(config))?;
    let _ = announce.send(Ok(running.addresses().to_vec()));
    runtime.block_on(serve(running, requests));
    // A name look-up that hangs must not hold up the game.
    runtime.shutdown_background();
    Ok(())
}

async fn serve(running: Running, requests: &Requests) {
    loop {
        tokio::select! {
                    () = requests.stop.notified() => return running.finish(STOP_PATIENCE).await,
                    () = requests.network_changed.notified() => {
                        for proxy in running.proxies() {
         proxy.upstream().network_changed();
        }
                    }
                }
    }
}

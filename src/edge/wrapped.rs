//! The edges of the URLs that a game has wrapped. They belong to the process, so that they outlive
//! an editor's reload of the game's scripts, and share one thread.

use std::path::{Path, PathBuf};

use parking_lot::Mutex;

use super::{error::EdgeError, worker::Worker};
use crate::{
    config::{Config, Endpoint, GameUrl, State},
    link::LinkStatus,
};

/// Each server keeps a descriptor open, and a game on iOS has about 200.
const MAX_SERVERS: usize = 64;

static WRAPPED: Mutex<Wrapped> =
    Mutex::new(Wrapped { worker: None, servers: Vec::new(), folder: None });

struct Wrapped {
    worker: Option<Worker>,
    servers: Vec<Server>,
    folder: Option<PathBuf>,
}

struct Server {
    address: Endpoint,
    listener: Endpoint,
}

/// Returns the URL that the game dials in place of `url`, which is a `ws`, `wss`, `http` or `https`
/// URL. It does not wait for the network. All the URLs of one server share an edge.
pub fn wrap(url: &str) -> Result<String, EdgeError> {
    let url: GameUrl = url.parse().map_err(EdgeError::Url)?;
    let mut wrapped = WRAPPED.lock();
    let listener = match wrapped.find(&url.server) {
        Some(server) => server.listener.clone(),
        None => wrapped.add(&url)?.listener.clone(),
    };
    if !wrapped.worker.as_ref().is_some_and(|worker| worker.is_listening(&listener)) {
        return Err(EdgeError::Stopped);
    }
    Ok(url.at(&Endpoint { scheme: url.default_listener().scheme, ..listener }))
}

/// Describes the link for a URL that [`wrap`] was given, or gave. Any other URL is direct.
pub fn link_status(url: &str) -> LinkStatus {
    let Ok(url) = url.parse::<GameUrl>() else { return LinkStatus::Direct };
    let wrapped = WRAPPED.lock();
    let edge = wrapped.worker.as_ref().zip(wrapped.find(&url.server));
    let status = edge.and_then(|(worker, server)| worker.link_status(&server.listener));
    status.unwrap_or(LinkStatus::Direct)
}

/// Gives later calls of [`wrap`] a writable folder. After a crash, the next run then ends the old
/// sessions at once. Without it, no file is written.
pub fn use_folder(folder: impl AsRef<Path>) {
    WRAPPED.lock().folder = Some(folder.as_ref().to_owned());
}

/// Says that the app is about to be suspended. A link that is down dials at once, so that what the
/// game sent last may leave in the moments that are left.
pub fn pause() {
    check_links("the app is paused");
}

/// Says that the app is back. The system may have closed its sockets meanwhile.
pub fn resume() {
    check_links("the app is resumed");
}

/// Says that the device has another network. The edge would find that out by itself, but later.
pub fn network_changed() {
    check_links("the network has changed");
}

/// Lets what the game has sent leave, for up to three seconds, and ends its sessions. A later
/// [`wrap`] starts afresh.
pub fn shutdown() {
    let mut wrapped = WRAPPED.lock();
    wrapped.servers.clear();
    let worker = wrapped.worker.take();
    // Other threads of the game do not wait for the drain.
    drop(wrapped);
    drop(worker);
}

fn check_links(cause: &str) {
    tracing::debug!("{cause}");
    if let Some(worker) = &WRAPPED.lock().worker {
        worker.check_links();
    }
}

impl Wrapped {
    /// One listener takes both a server's WebSockets and its HTTP requests.
    fn find(&self, wanted: &Endpoint) -> Option<&Server> {
        let is_wanted = |it: &Endpoint| {
            (&it.host, it.port, it.scheme.is_tls())
                == (&wanted.host, wanted.port, wanted.scheme.is_tls())
        };
        self.servers.iter().find(|server| is_wanted(&server.address) || is_wanted(&server.listener))
    }

    fn add(&mut self, url: &GameUrl) -> Result<&Server, EdgeError> {
        if self.servers.len() == MAX_SERVERS {
            return Err(EdgeError::TooManyServers(MAX_SERVERS));
        }
        let host = self.local_host(&url.server.host).ok_or(EdgeError::NoLoopbackAddress)?;
        let listen = Endpoint { host, ..url.default_listener() };
        let mut config = Config::edge(&url.server, listen);
        if let Some(folder) = &self.folder {
            config.state = State::Folder(folder.clone());
        }
        let worker = match &mut self.worker {
            Some(worker) => worker,
            none => none.insert(Worker::spawn()?),
        };
        let listener = worker.start(|| Ok(config))?.remove(0);
        Ok(self.servers.push_mut(Server { address: url.server.clone(), listener }))
    }

    /// A cookie jar ignores ports, so each host gets a loopback address of its own, and one host's
    /// cookies do not go to another.
    fn local_host(&self, host: &str) -> Option<String> {
        if let Some(server) = self.servers.iter().find(|server| server.address.host == host) {
            return Some(server.listener.host.clone());
        }
        loopback_addresses().find(|free| self.servers.iter().all(|it| it.listener.host != *free))
    }
}

/// Apple's systems answer on only one address of each family.
fn loopback_addresses() -> impl Iterator<Item = String> {
    cfg_select! {
        target_vendor = "apple" => ["127.0.0.1", "::1"].into_iter().map(String::from),
        _ => (1..=MAX_SERVERS).map(|last| format!("127.0.0.{last}")),
    }
}

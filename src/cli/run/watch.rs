//! Notices changes to the configuration file and the certificates and keys that it names.
//!
//! It compares contents, since change events miss swapped symbolic links and mounted files.

use std::{
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use tokio::task::spawn_blocking;

use crate::{
    config::{Config, Proxy},
    message::Digest,
};

const INTERVAL: Duration = Duration::from_secs(1);

pub struct Watch {
    paths: Vec<PathBuf>,
    acknowledged: Digest,
}

impl Watch {
    pub fn new(file: Option<&Path>, config: &Config) -> Self {
        let paths = paths(file, config);
        Self { acknowledged: contents(&paths), paths }
    }

    pub fn follow(&mut self, file: Option<&Path>, config: &Config) {
        self.paths = paths(file, config);
    }

    /// Call this before reading the files, so that a change made meanwhile is still noticed.
    pub fn acknowledge(&mut self) {
        self.acknowledged = contents(&self.paths);
    }

    /// Waits until a change has lasted for an interval, since half a file can be valid too.
    pub async fn changed(&self) {
        let mut before = self.acknowledged;
        loop {
            tokio::time::sleep(INTERVAL).await;
            // A slow mount must not stall the thread that carries traffic.
            let paths = self.paths.clone();
            let now = spawn_blocking(move || contents(&paths)).await.unwrap_or(before);
            if now == before && now != self.acknowledged {
                return;
            }
            before = now;
        }
    }
}

fn paths(file: Option<&Path>, config: &Config) -> Vec<PathBuf> {
    let named = config.proxies.iter().flat_map(Proxy::files);
    file.into_iter().chain(named).map(Path::to_owned).collect()
}

/// A pipe is left alone, since reading it again would block.
fn contents(paths: &[PathBuf]) -> Digest {
    let files = paths.iter().filter(|path| path.is_file());
    Digest::of(files.map(|path| fs::read(path).unwrap_or_default()))
}

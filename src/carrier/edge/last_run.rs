//! Keeps an edge's secret in the state folder, so that its next run can close the sessions that
//! this one leaves behind.
//!
//! A running edge holds a lock on its file, which the system drops when the process dies. Another
//! edge with the same origin takes the next file, and so never closes a live edge's sessions.

use std::{
    cell::RefCell,
    fs::{File, TryLockError},
    io::{self, Read, Seek, Write},
    path::Path,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;

use crate::{
    config::{self, Endpoint, State},
    link::Secret,
    message::Digest,
    private_file,
};

type HeldFile = Mutex<Option<File>>;

thread_local! {
    static OPENED: RefCell<Vec<Weak<HeldFile>>> = RefCell::default();
}

#[derive(Default)]
pub struct LastRun(Arc<HeldFile>);

impl LastRun {
    /// An edge that cannot keep a file still works: the origin ends what it left after `hold`.
    pub fn open(state: &State, settings: &config::Proxy) -> (Self, Option<Secret>) {
        let State::Folder(folder) = state else { return Default::default() };
        match claim(folder, Digest::of(settings.upstream.iter().map(Endpoint::to_string))) {
            Ok(mut file) => {
                let mut secret = [0; 16];
                let found = file.read_exact(&mut secret).ok();
                let held = Arc::new(Mutex::new(Some(file)));
                OPENED.with_borrow_mut(|opened| {
                    opened.retain(|file| file.strong_count() > 0);
                    opened.push(Arc::downgrade(&held));
                });
                (Self(held), found.map(|()| Secret(secret)))
            }
            Err(error) => {
                let folder = folder.display();
                tracing::warn!(
                    "cannot use {folder}, so a restart will not close sessions: {error}"
                );
                Default::default()
            }
        }
    }

    /// Not synced: it has to outlast the process, and a reboot takes about as long as `hold`.
    pub fn save(&mut self, secret: Secret) {
        if let Some(file) = &mut *self.0.lock()
            && let Err(error) = file.rewind().and_then(|()| file.write_all(&secret.0))
        {
            tracing::warn!("cannot save the link's state: {error}");
        }
    }

    /// Closes the files that this thread opened. One that a panic halts never drops them, and the
    /// edges that take its place need their secrets.
    pub fn release_all() {
        for held in OPENED.take().iter().filter_map(Weak::upgrade) {
            drop(held.try_lock().and_then(|mut file| file.take()));
        }
    }
}

fn claim(folder: &Path, name: Digest) -> io::Result<File> {
    let path = |slot| folder.join(format!("edge-{name}-{slot}"));
    let mut options = private_file::in_folder(&path(0))?;
    options.read(true).write(true).create(true).truncate(false);
    let mut slot = 0;
    loop {
        let file = options.open(path(slot))?;
        match try_lock(&file) {
            Ok(()) => return Ok(file),
            Err(TryLockError::WouldBlock) => slot += 1,
            Err(TryLockError::Error(error)) => return Err(error),
        }
    }
}

#[cfg(not(target_os = "android"))]
fn try_lock(file: &File) -> Result<(), TryLockError> {
    file.try_lock()
}

/// The standard library of Rust 1.95 has no locks on Android.
#[cfg(target_os = "android")]
#[expect(unsafe_code, reason = "it makes one system call")]
fn try_lock(file: &File) -> Result<(), TryLockError> {
    let descriptor = std::os::fd::AsRawFd::as_raw_fd(file);
    // SAFETY: the descriptor is open, and no memory is passed.
    if unsafe { libc::flock(descriptor, libc::LOCK_EX | libc::LOCK_NB) } == 0 {
        return Ok(());
    }
    match io::Error::last_os_error() {
        error if error.kind() == io::ErrorKind::WouldBlock => Err(TryLockError::WouldBlock),
        error => Err(TryLockError::Error(error)),
    }
}

#[cfg(all(test, feature = "server"))]
mod tests {
    use super::*;
    use crate::config::Config;

    #[test]
    fn an_edge_that_replaces_a_halted_one_finds_its_secret() {
        let folder = tempfile::tempdir().unwrap();
        let open = |listen: &str| {
            let config = Config::edge(&"ws://game".parse().unwrap(), listen.parse().unwrap());
            LastRun::open(&State::Folder(folder.path().into()), &config.proxies[0])
        };
        let (mut halted, _) = open("ws://127.0.0.1:0");
        halted.save(Secret([7; 16]));
        assert!(open("ws://127.0.0.1:0").1.is_none());
        LastRun::release_all();
        assert_eq!(open("ws://127.0.0.1:7000").1.map(|secret| secret.0), Some([7; 16]));
    }
}

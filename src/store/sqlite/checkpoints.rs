//! Brings the write-ahead log to the disk and into the file, off the writer's thread.

use std::{
    fs::File,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
        mpsc::{self, RecvTimeoutError},
    },
    thread,
    time::Duration,
};

use rusqlite::Connection;

use super::{error::FileError, table::PAGE_SIZE};

/// How much a power cut can lose.
const EVERY: Duration = Duration::from_secs(1);
/// The log starts over only when all of it is in the file, which under steady load takes a pause
/// in writing. At this size the writer finishes the job itself.
const USUAL_LOG: u64 = 64 << 20;
const LONG_LOG: u64 = USUAL_LOG + USUAL_LOG / 4;
/// How long writers are held up for a reader that keeps a long log from starting over.
const READER_TIMEOUT: Duration = Duration::from_millis(100);

/// Checkpoints go on until this is dropped.
pub struct Checkpoints {
    log_bytes: Arc<AtomicU64>,
    _stop: mpsc::Sender<()>,
}

impl Checkpoints {
    pub fn start(writer: &Connection, own: Connection, path: &Path) -> Result<Self, FileError> {
        writer.pragma_update(None, "wal_autocheckpoint", (USUAL_LOG / PAGE_SIZE) as i64)?;
        writer.pragma_update(None, "journal_size_limit", LONG_LOG as i64)?;
        own.busy_timeout(READER_TIMEOUT)?;
        let (log, (_stop, stopped)) = (path.with_extension("db-wal"), mpsc::channel());
        let checkpoints = Self { log_bytes: Arc::default(), _stop };
        let log_bytes = checkpoints.log_bytes.clone();
        thread::Builder::new().name("store-sync".into()).spawn(move || {
            while stopped.recv_timeout(EVERY) == Err(RecvTimeoutError::Timeout) {
                // A disk that fails here fails the writer too, which reports it.
                log_bytes.store(checkpoint(&own, &log).unwrap_or(0), Relaxed);
            }
        })?;
        Ok(checkpoints)
    }

    /// The bytes by which the log has outgrown its allowance, as it does while a backup reads.
    pub fn excess_log(&self) -> u64 {
        self.log_bytes.load(Relaxed).saturating_sub(LONG_LOG)
    }
}

/// Returns the size of the log.
fn checkpoint(connection: &Connection, log: &Path) -> Result<u64, FileError> {
    // A checkpoint that a reader holds back syncs nothing. Closing this file drops no lock.
    let log = File::options().write(true).open(log)?;
    log.sync_data()?;
    connection.execute_batch("PRAGMA wal_checkpoint(PASSIVE)")?;
    // With two processes writing, neither one's own checkpoint gets its pause.
    if log.metadata()?.len() > LONG_LOG {
        connection.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)")?;
    }
    Ok(log.metadata()?.len())
}

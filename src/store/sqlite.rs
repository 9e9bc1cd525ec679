//! A backend in a local file. One thread writes, and commits all waiting calls together.

mod checkpoints;
mod error;
mod file;
mod table;

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    thread,
};

use bytes::Bytes;
use tokio::sync::{SetOnce, mpsc, oneshot};

use self::{error::FileError, file::Database, table::Table};
use super::{
    change::{Change, StoreError, Swap, limit_for_new_keys},
    quota::Space,
};
use crate::message::Digest;

const FILE_NAME: &str = "state.db";
/// Past this many waiting calls, further callers wait under their deadline.
const QUEUE: usize = 16_384;
const CALLS_PER_COMMIT: usize = 1024;

pub struct Sqlite {
    pub space: Arc<Space>,
    /// This is set once the file exists.
    pub created: Arc<SetOnce<()>>,
    folder: PathBuf,
    /// The file was there at the start, and could not be opened for writing.
    failed_to_open: bool,
    jobs: mpsc::Sender<Job>,
}

enum Call {
    Load(Digest),
    Swap(Change),
}

struct Job {
    call: Call,
    answer: oneshot::Sender<Result<Swap, StoreError>>,
}

struct Writer {
    path: PathBuf,
    limit: u64,
    space: Arc<Space>,
    created: Arc<SetOnce<()>>,
    database: Option<Database>,
    /// Once the file proves damaged or not ours, nothing more is written to it.
    refusal: Option<StoreError>,
}

impl Sqlite {
    /// Checks the folder's file if there is one. Otherwise the first call makes both.
    pub fn open(folder: &Path, limit: u64) -> Result<Self, StoreError> {
        let (path, space) = (folder.join(FILE_NAME), Arc::new(Space::default()));
        space.set(0, limit_for_new_keys(limit));
        let created = Arc::new(SetOnce::new_with(path.exists().then_some(())));
        let mut writer = Writer {
            path,
            limit,
            created: created.clone(),
            space: space.clone(),
            database: None,
            refusal: None,
        };
        // A disk that is full or read-only may be mended, so only a refusal stops the start.
        let failed_to_open = writer.path.exists() && writer.commit(&[]).is_err();
        if let Some(refusal) = writer.refusal {
            return Err(refusal);
        }
        let (jobs, queue) = mpsc::channel(QUEUE);
        thread::Builder::new()
            .name("store".into())
            .spawn(|| writer.run(queue))
            .map_err(StoreError::unavailable)?;
        Ok(Self {
            space,
            created,
            folder: std::path::absolute(folder).unwrap_or_default(),
            failed_to_open,
            jobs,
        })
    }

    /// Tries a nameless file in the folder, or where the folder would be made, and leaves nothing.
    pub fn looks_writable(&self) -> bool {
        let nearest = self.folder.ancestors().find(|folder| folder.exists());
        !self.failed_to_open && nearest.is_some_and(|folder| tempfile::tempfile_in(folder).is_ok())
    }

    pub async fn load(&self, key: Digest) -> Result<Option<Bytes>, StoreError> {
        match self.call(Call::Load(key)).await? {
            Swap::Found(value) => Ok(value),
            Swap::Done => Ok(None),
        }
    }

    pub async fn swap(&self, change: Change) -> Result<Swap, StoreError> {
        self.call(Call::Swap(change)).await
    }

    async fn call(&self, call: Call) -> Result<Swap, StoreError> {
        let (answer, answered) = oneshot::channel();
        self.jobs.send(Job { call, answer }).await.map_err(StoreError::unavailable)?;
        answered.await.map_err(StoreError::unavailable)?
    }
}

impl Writer {
    fn run(mut self, mut queue: mpsc::Receiver<Job>) {
        let mut jobs = Vec::new();
        while queue.blocking_recv_many(&mut jobs, CALLS_PER_COMMIT) > 0 {
            jobs.retain(|job| !job.answer.is_closed());
            let results = self.commit(&jobs).unwrap_or_else(|error| vec![Err(error); jobs.len()]);
            for (job, result) in jobs.drain(..).zip(results) {
                let _ = job.answer.send(result);
            }
        }
    }

    fn commit(&mut self, jobs: &[Job]) -> Result<Vec<Result<Swap, StoreError>>, StoreError> {
        if let Some(refusal) = &self.refusal {
            return Err(refusal.clone());
        }
        self.transact(jobs).map_err(|cause| {
            // Closing rolls back. The next call opens the file afresh.
            self.database = None;
            let error = StoreError::unavailable(format_args!("{}: {cause}", self.path.display()));
            self.refusal = cause.is_final().then(|| error.clone());
            error
        })
    }

    fn transact(&mut self, jobs: &[Job]) -> Result<Vec<Result<Swap, StoreError>>, FileError> {
        let database = match &mut self.database {
            Some(database) => database,
            none => none.insert(Database::open(&self.path)?),
        };
        let _ = self.created.set(());
        let limit = self.limit.saturating_sub(database.checkpoints.excess_log());
        let mut table = Table::begin(&database.connection, limit)?;
        let results = jobs.iter().map(|job| match &job.call {
            Call::Load(key) => Ok(Ok(Swap::Found(table.load(*key)?))),
            Call::Swap(change) => Ok(table.swap(change)?.ok_or(StoreError::Full)),
        });
        let results = results.collect::<rusqlite::Result<_>>()?;
        self.space.set(table.commit(jobs.len())?, limit_for_new_keys(limit));
        Ok(results)
    }
}

//! A backend in a local file. One thread writes, and commits all waiting calls together.

mod checkpoints;
mod file;
mod index;
mod table;

use std::{
    path::{Path, PathBuf},
    thread,
};

use bytes::Bytes;
use tokio::sync::{mpsc, oneshot};

use self::{
    file::{Database, FileError},
    table::Table,
};
use super::{
    Store, StoreError, Swap,
    backend::{Backend, Change},
};
use crate::message::Digest;

const FILE_NAME: &str = "state.db";
/// Further callers wait, under their deadline.
const QUEUE: usize = 16_384;
const CALLS_PER_COMMIT: usize = 1024;

pub struct Sqlite {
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
    database: Option<Database>,
    /// Once the file proves damaged or not ours, nothing more is written to it.
    refusal: Option<StoreError>,
}

impl Store {
    /// Keeps up to `limit` bytes of records in `folder`, which is made when it is first needed.
    pub fn sqlite(folder: &Path, limit: u64) -> Result<Self, StoreError> {
        Ok(Self::new(Backend::Sqlite(Sqlite::open(folder, limit)?)))
    }
}

impl Sqlite {
    /// Checks the folder's file if there is one. Otherwise the first call makes both.
    pub fn open(folder: &Path, limit: u64) -> Result<Self, StoreError> {
        let mut writer =
            Writer { path: folder.join(FILE_NAME), limit, database: None, refusal: None };
        if writer.path.exists()
            && let Err(error) = writer.commit(&[])
        {
            // A disk that is full or read-only must not keep the rest of the traffic out.
            writer.refusal.clone().map_or(Ok(()), Err)?;
            tracing::error!("the store is unavailable: {error}");
        }
        let (jobs, queue) = mpsc::channel(QUEUE);
        thread::Builder::new()
            .name("store".into())
            .spawn(|| writer.run(queue))
            .map_err(StoreError::unavailable)?;
        Ok(Self { jobs })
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
        self.refusal.clone().map_or(Ok(()), Err)?;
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
        let limit = self.limit.saturating_sub(database.checkpoints.excess_log());
        let mut table = Table::begin(&database.connection, &mut database.index, limit)?;
        let results = jobs.iter().map(|job| match &job.call {
            Call::Load(key) => Ok(Ok(Swap::Found(table.load(*key)?))),
            Call::Swap(change) => Ok(table.swap(change)?.ok_or(StoreError::Full)),
        });
        let results = results.collect::<rusqlite::Result<_>>()?;
        table.commit(jobs.len())?;
        Ok(results)
    }
}

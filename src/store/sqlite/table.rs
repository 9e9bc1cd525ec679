//! The table of records, as one transaction sees it.

use std::time::SystemTime;

use bytes::Bytes;
use rusqlite::{Connection, OptionalExtension, Params, Result};

use super::index::Index;
use crate::{
    message::Digest,
    store::{Swap, backend::Change},
};

/// Rows lie in order of arrival, so a commit's writes share pages. The [`Index`] relies on ids that
/// count up without a gap, and on rows that leave only by expiring: a removed value is `NULL`.
pub const SCHEMA: &str = "
    CREATE TABLE records (
        id         INTEGER PRIMARY KEY AUTOINCREMENT,
        key        BLOB    NOT NULL,
        expires_ms INTEGER NOT NULL,
        value      BLOB
    ) STRICT;
    CREATE INDEX records_by_expiry ON records (expires_ms);";

pub const PAGE_SIZE: u64 = 4096;
/// Roughly what a row and its index entries take beside the value.
const OVERHEAD: u64 = 96;

pub struct Table<'a> {
    connection: &'a Connection,
    index: &'a mut Index,
    now_ms: i64,
    used: u64,
    limit: u64,
}

/// A row's id, and its value unless that has expired.
type Row = (Option<i64>, Option<Bytes>);

impl<'a> Table<'a> {
    pub fn begin(connection: &'a Connection, index: &'a mut Index, limit: u64) -> Result<Self> {
        let mut table = Self { connection, index, now_ms: 0, used: 0, limit };
        table.execute("BEGIN IMMEDIATE", [])?;
        table.now_ms = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as i64;
        table.index.catch_up(connection)?;
        table.measure()?;
        Ok(table)
    }

    /// Removes more expired rows than `calls` can have added, so that removal outruns arrival.
    pub fn commit(self, calls: usize) -> Result<()> {
        self.sweep(calls as i64 + 16)?;
        self.execute("COMMIT", []).map(drop)
    }

    pub fn load(&self, key: Digest) -> Result<Option<Bytes>> {
        Ok(self.find(key)?.1)
    }

    /// `None` if there is no room.
    pub fn swap(&mut self, change: &Change) -> Result<Option<Swap>> {
        let (id, found) = self.find(change.key)?;
        if found != change.expected {
            return Ok(Some(Swap::Found(found)));
        }
        if !change.fits(found.as_deref(), self.used, self.limit) {
            if self.sweep(256)? == 0 {
                return Ok(None);
            }
            self.measure()?;
            return self.swap(change);
        }
        let expires_ms = self.now_ms + change.ttl.as_millis() as i64;
        match (id, change.new.as_deref()) {
            (None, None) => {}
            (Some(id), new) => {
                let update = "UPDATE records SET expires_ms = ?, value = ? WHERE id = ?";
                self.execute(update, (expires_ms, new, id))?;
            }
            (None, Some(new)) => {
                let insert = "INSERT INTO records (key, expires_ms, value) VALUES (?, ?, ?)";
                self.execute(insert, (change.key.0, expires_ms, new))?;
                let row = (self.connection.last_insert_rowid(), change.key, expires_ms);
                self.index.add(self.connection, row, self.now_ms)?;
            }
        }
        self.used += OVERHEAD + change.new.as_ref().map_or(0, Bytes::len) as u64;
        Ok(Some(Swap::Done))
    }

    fn find(&self, key: Digest) -> Result<Row> {
        for id in self.index.candidates(self.connection, key)? {
            let mut select = self.connection.prepare_cached(
                "SELECT iif(expires_ms > ?, value, NULL) FROM records WHERE id = ? AND key = ?",
            )?;
            let value = select.query_row((self.now_ms, id, key.0), |row| row.get(0));
            if let Some::<Option<Vec<u8>>>(value) = value.optional()? {
                return Ok((Some(id), value.map(Bytes::from)));
            }
        }
        Ok((None, None))
    }

    fn sweep(&self, at_most: i64) -> Result<usize> {
        // The cast stops SQLite from planning the statement again for each new limit.
        self.execute(
            "DELETE FROM records WHERE id IN
                (SELECT id FROM records WHERE expires_ms <= ? LIMIT cast(? AS INTEGER))",
            [self.now_ms, at_most],
        )
    }

    fn measure(&mut self) -> Result<()> {
        let pages = |pragma| {
            self.connection.prepare_cached(pragma)?.query_row([], |row| row.get::<_, u32>(0))
        };
        self.used =
            u64::from(pages("PRAGMA page_count")? - pages("PRAGMA freelist_count")?) * PAGE_SIZE;
        Ok(())
    }

    fn execute(&self, sql: &str, parameters: impl Params) -> Result<usize> {
        self.connection.prepare_cached(sql)?.execute(parameters)
    }
}

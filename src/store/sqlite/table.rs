//! The table of records, as one transaction sees it.

use std::time::SystemTime;

use bytes::Bytes;
use rusqlite::{Connection, OptionalExtension, Params, Result};

use crate::{
    message::Digest,
    store::change::{Change, Swap},
};

/// Rows lie in order of arrival, so a commit's writes share pages. Schema 2 left `NULL` in place of
/// a removed value.
pub const SCHEMA: &str = "
    CREATE TABLE records (
        id         INTEGER PRIMARY KEY,
        key        BLOB    NOT NULL,
        expires_ms INTEGER NOT NULL,
        value      BLOB
    ) STRICT;
    CREATE INDEX records_by_expiry ON records (expires_ms);";
/// Keys are hashes, so their first bytes find a row, and they make a much smaller index.
pub const KEY_INDEX: &str = "CREATE INDEX records_by_key ON records (substr(key, 1, 8));";

/// Roughly what a row and its index entries take beside the value.
const OVERHEAD: u64 = 96;

pub struct Table<'a> {
    connection: &'a Connection,
    page_size: u64,
    now_ms: i64,
    used: u64,
    limit: u64,
}

/// A row's id, and its value unless that has expired.
type Row = (Option<i64>, Option<Bytes>);

impl<'a> Table<'a> {
    pub fn begin(connection: &'a Connection, page_size: u64, limit: u64) -> Result<Self> {
        let mut table = Self { connection, page_size, now_ms: 0, used: 0, limit };
        table.execute("BEGIN IMMEDIATE", [])?;
        table.now_ms = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as i64;
        table.measure()?;
        Ok(table)
    }

    /// Removes more expired rows than `calls` can have added, so that removal outruns arrival. It
    /// returns the bytes in use.
    pub fn commit(self, calls: usize) -> Result<u64> {
        self.sweep(calls as i64 + 16)?;
        self.execute("COMMIT", [])?;
        Ok(self.used)
    }

    pub fn load(&self, key: Digest) -> Result<Option<Bytes>> {
        Ok(self.find(key)?.1)
    }

    /// Returns `None` if there is no room.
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
            (None, None) => 0,
            (Some(id), None) => self.execute("DELETE FROM records WHERE id = ?", [id])?,
            (Some(id), Some(new)) => {
                let update = "UPDATE records SET expires_ms = ?, value = ? WHERE id = ?";
                self.execute(update, (expires_ms, new, id))?
            }
            (None, Some(new)) => {
                let insert = "INSERT INTO records (key, expires_ms, value) VALUES (?, ?, ?)";
                self.execute(insert, (change.key.0, expires_ms, new))?
            }
        };
        self.used += OVERHEAD + change.new.as_ref().map_or(0, Bytes::len) as u64;
        Ok(Some(Swap::Done))
    }

    fn find(&self, key: Digest) -> Result<Row> {
        let mut select = self.connection.prepare_cached(
            "SELECT id, iif(expires_ms > ?2, value, NULL) FROM records INDEXED BY records_by_key
             WHERE substr(key, 1, 8) = substr(?1, 1, 8) AND key = ?1",
        )?;
        let row = select.query_row((key.0, self.now_ms), |row| {
            Ok((row.get(0)?, row.get::<_, Option<Vec<u8>>>(1)?.map(Bytes::from)))
        });
        Ok(row.optional()?.unwrap_or_default())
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
        let pages_in_use = pages("PRAGMA page_count")? - pages("PRAGMA freelist_count")?;
        self.used = u64::from(pages_in_use) * self.page_size;
        Ok(())
    }

    fn execute(&self, sql: &str, parameters: impl Params) -> Result<usize> {
        self.connection.prepare_cached(sql)?.execute(parameters)
    }
}

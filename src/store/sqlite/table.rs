//! The table of records, as one transaction sees it.

use std::{ops::RangeInclusive, time::SystemTime};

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
/// What schema 3 adds to schema 2. Keys are hashes, so their first bytes make a small index.
///
/// SQLite never spreads a row that fits on one page over two, so a row of 2.1 KiB takes 4 KiB.
/// Values of such sizes are kept in `parts`, with 64 ids for each record, and their row is empty.
pub const ADDED_IN_3: &str = "
    CREATE INDEX records_by_key ON records (substr(key, 1, 8));
    CREATE TABLE parts (id INTEGER PRIMARY KEY, bytes BLOB NOT NULL) STRICT;
    CREATE TRIGGER parts_of_deleted AFTER DELETE ON records WHEN length(old.value) = 0
        BEGIN DELETE FROM parts WHERE id BETWEEN old.id * 64 AND old.id * 64 + 63; END;
    CREATE TRIGGER parts_of_updated AFTER UPDATE ON records WHEN length(old.value) = 0
        BEGIN DELETE FROM parts WHERE id BETWEEN old.id * 64 AND old.id * 64 + 63; END;";
/// Eight parts fill a page.
const PART: usize = 496;
const KEPT_IN_PARTS: RangeInclusive<usize> = 900..=32 * PART;

pub const PAGE_SIZE: u64 = 4096;
/// Roughly what a row and its index entries take beside the value.
const OVERHEAD: u64 = 96;

pub struct Table<'a> {
    connection: &'a Connection,
    now_ms: i64,
    used: u64,
    limit: u64,
}

/// A row's id, and its value unless that has expired.
type Row = (Option<i64>, Option<Bytes>);

impl<'a> Table<'a> {
    pub fn begin(connection: &'a Connection, limit: u64) -> Result<Self> {
        let mut table = Self { connection, now_ms: 0, used: 0, limit };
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
            (None, None) => {}
            (Some(id), None) => drop(self.execute("DELETE FROM records WHERE id = ?", [id])?),
            (id, Some(new)) => self.write(id, change.key, expires_ms, new)?,
        }
        self.used += OVERHEAD + change.new.as_ref().map_or(0, Bytes::len) as u64;
        Ok(Some(Swap::Done))
    }

    fn write(&self, id: Option<i64>, key: Digest, expires_ms: i64, value: &[u8]) -> Result<()> {
        let (in_row, in_parts) =
            value.split_at(if KEPT_IN_PARTS.contains(&value.len()) { 0 } else { value.len() });
        let id = if let Some(id) = id {
            let update = "UPDATE records SET expires_ms = ?, value = ? WHERE id = ?";
            self.execute(update, (expires_ms, in_row, id))?;
            id
        } else {
            let insert = "INSERT INTO records (key, expires_ms, value) VALUES (?, ?, ?)";
            self.execute(insert, (key.0, expires_ms, in_row))?;
            self.connection.last_insert_rowid()
        };
        for (id, part) in (id * 64..).zip(in_parts.chunks(PART)) {
            self.execute("INSERT INTO parts VALUES (?, ?)", (id, part))?;
        }
        Ok(())
    }

    fn find(&self, key: Digest) -> Result<Row> {
        let mut select = self.connection.prepare_cached(
            "SELECT id, iif(expires_ms > ?2, value, NULL) FROM records INDEXED BY records_by_key
             WHERE substr(key, 1, 8) = substr(?1, 1, 8) AND key = ?1",
        )?;
        let row =
            select.query_row((key.0, self.now_ms), |row| <(i64, Option<Vec<u8>>)>::try_from(row));
        let Some((id, mut value)) = row.optional()? else { return Ok((None, None)) };
        if let Some(value) = value.as_mut().filter(|value| value.is_empty()) {
            let mut select = self.connection.prepare_cached(
                "SELECT bytes FROM parts WHERE id BETWEEN ?1 * 64 AND ?1 * 64 + 63 ORDER BY id",
            )?;
            for part in select.query_map([id], |row| row.get::<_, Vec<u8>>(0))? {
                value.extend(part?);
            }
        }
        Ok((Some(id), value.map(Bytes::from)))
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
        self.used = u64::from(pages_in_use) * PAGE_SIZE;
        Ok(())
    }

    fn execute(&self, sql: &str, parameters: impl Params) -> Result<usize> {
        self.connection.prepare_cached(sql)?.execute(parameters)
    }
}

//! Finds rows by the first bytes of their keys.
//!
//! Keys are random, so an ordinary index would have each new row rewrite a page of its own, and
//! the more rows there are, the more of those pages each checkpoint copies. Here new entries wait
//! in memory, and one slice of the keys after another is filed in a few neighbouring pages. What is
//! waiting can be read again from the newest rows, so a crash loses none of it.

use std::collections::VecDeque;

use bytes::Buf;
use rusqlite::{Connection, Result};

use crate::message::Digest;

/// `expires_s` only says when to check whether the row is gone.
pub const SCHEMA: &str = "
    CREATE TABLE prefixes (
        prefix    INTEGER NOT NULL,
        id        INTEGER NOT NULL,
        expires_s INTEGER NOT NULL,
        PRIMARY KEY (prefix, id)
    ) STRICT, WITHOUT ROWID;";

const SLICES: i64 = 1024;
const SLICE_WIDTH: i64 = (1 << 31) / SLICES;
/// The process that adds the last of this many rows files the next slice.
const ROWS_PER_TURN: i64 = 128;
/// So every row that is further back than this has been filed.
const LONGEST_WAIT: i64 = SLICES * ROWS_PER_TURN;

pub struct Index {
    /// By slice, oldest first.
    waiting: Vec<VecDeque<Entry>>,
    last_id: i64,
}

struct Entry {
    prefix: i64,
    id: i64,
    expires_s: i64,
}

impl Index {
    pub fn new() -> Self {
        Self { waiting: (0..SLICES).map(|_| VecDeque::new()).collect(), last_id: 0 }
    }

    /// Takes note of the rows that an earlier run or another process has added.
    pub fn catch_up(&mut self, connection: &Connection) -> Result<()> {
        let mut select = connection.prepare_cached(
            "SELECT id, key, expires_ms FROM records
             WHERE id > max(?, (SELECT max(id) FROM records) - ?) ORDER BY id",
        )?;
        let mut rows = select.query([self.last_id, LONGEST_WAIT])?;
        while let Some(row) = rows.next()? {
            self.note(row.get(0)?, Digest(row.get(1)?), row.get(2)?);
        }
        Ok(())
    }

    /// The rows that may have this key.
    pub fn candidates(&self, connection: &Connection, key: Digest) -> Result<Vec<i64>> {
        let prefix = prefix(key);
        let waiting = self.waiting[slice(prefix)].iter().filter(|entry| entry.prefix == prefix);
        let mut select = connection.prepare_cached("SELECT id FROM prefixes WHERE prefix = ?")?;
        let filed = select.query_map([prefix], |row| row.get(0))?;
        waiting.map(|entry| Ok(entry.id)).chain(filed).collect()
    }

    pub fn add(
        &mut self,
        connection: &Connection,
        (id, key, expires_ms): (i64, Digest, i64),
        now_ms: i64,
    ) -> Result<()> {
        self.note(id, key, expires_ms);
        if id % ROWS_PER_TURN == 0 {
            self.file(connection, id / ROWS_PER_TURN % SLICES, now_ms)?;
        }
        Ok(())
    }

    fn note(&mut self, id: i64, key: Digest, expires_ms: i64) {
        let prefix = prefix(key);
        let waiting = &mut self.waiting[slice(prefix)];
        // Another process has filed these.
        while waiting.pop_front_if(|entry| entry.id <= id - LONGEST_WAIT).is_some() {}
        waiting.push_back(Entry { prefix, id, expires_s: expires_ms / 1000 });
        self.last_id = id;
    }

    /// Writes a slice's waiting entries, and takes out those whose rows are gone.
    fn file(&mut self, connection: &Connection, slice: i64, now_ms: i64) -> Result<()> {
        let mut insert =
            connection.prepare_cached("INSERT OR IGNORE INTO prefixes VALUES (?, ?, ?)")?;
        for Entry { prefix, id, expires_s } in std::mem::take(&mut self.waiting[slice as usize]) {
            insert.execute([prefix, id, expires_s])?;
        }
        let mut purge = connection.prepare_cached(
            "DELETE FROM prefixes WHERE prefix >= ? AND prefix < ? AND expires_s <= ?
             AND NOT EXISTS (SELECT 1 FROM records WHERE records.id = prefixes.id)",
        )?;
        purge.execute([slice * SLICE_WIDTH, (slice + 1) * SLICE_WIDTH, now_ms / 1000]).map(drop)
    }
}

/// 31 bits, which SQLite stores in four bytes.
fn prefix(key: Digest) -> i64 {
    (key.0.as_slice().get_u32() >> 1).into()
}

fn slice(prefix: i64) -> usize {
    (prefix / SLICE_WIDTH) as usize
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use bytes::Bytes;

    use super::*;
    use crate::store::{
        Swap,
        backend::Change,
        sqlite::table::{self, Table},
    };

    const BATCH: i64 = 1000;

    fn key(number: i64) -> Digest {
        Digest::of([number.to_be_bytes()])
    }

    /// Two processes take turns, for more than a round of the slices. Every other row expires.
    #[test]
    fn rows_are_found_by_every_process_and_after_a_restart() {
        let connection = Connection::open_in_memory().unwrap();
        connection.execute_batch(&[table::SCHEMA, SCHEMA].concat()).unwrap();
        let (mut indexes, rows) =
            ([Index::new(), Index::new()], (LONGEST_WAIT / BATCH + 9) * BATCH);
        for batch in 0..rows / BATCH {
            let index = &mut indexes[batch as usize % 2];
            let mut table = Table::begin(&connection, index, u64::MAX).unwrap();
            for number in batch * BATCH..(batch + 1) * BATCH {
                let ttl = Duration::from_secs(number as u64 % 2 * 3600);
                let change =
                    Change { key: key(number), expected: None, new: Some(Bytes::new()), ttl };
                assert_eq!(table.swap(&change), Ok(Some(Swap::Done)));
            }
            table.commit(BATCH as usize).unwrap();
        }
        let filed = connection.query_row("SELECT count(*) FROM prefixes", [], |row| row.get(0));
        assert!((rows / 8..rows / 3).contains(&filed.unwrap()), "dead entries are taken out");

        for mut index in indexes.into_iter().chain([Index::new()]) {
            let table = Table::begin(&connection, &mut index, u64::MAX).unwrap();
            assert!((1..rows).step_by(2).all(|number| table.load(key(number)).unwrap().is_some()));
            table.commit(0).unwrap();
        }
    }
}

//! Makes and recognises the database file.

use std::{io, path::Path};

use rusqlite::{Connection, ErrorCode, OpenFlags, TransactionBehavior, config::DbConfig};

use super::{checkpoints::Checkpoints, index, index::Index, table};
use crate::store::private;

const APPLICATION_ID: i32 = i32::from_be_bytes(*b"tide");
const SCHEMA_VERSION: i32 = 2;

/// A commit reaches the kernel, which outlives a crash, but does not wait for the disk.
const SETTINGS: &str = "
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = NORMAL;
    PRAGMA cache_size = -32768;
    PRAGMA temp_store = MEMORY;";

/// Schema 1 kept a key's first 32 bits, signed, in its row.
const SET_ASIDE_1: &str = "DROP INDEX records_by_expiry; ALTER TABLE records RENAME TO old;";
const COPY_FROM_1: &str = "
    INSERT INTO records SELECT id, key, expires_ms, value FROM old;
    INSERT INTO prefixes
        SELECT (prefix & 0xffffffff) >> 1, id, expires_ms / 1000 FROM old INDEXED BY records_by_prefix
        ORDER BY prefix;
    DROP TABLE old;";

pub struct Database {
    pub connection: Connection,
    pub index: Index,
    pub checkpoints: Checkpoints,
}

#[derive(Debug, thiserror::Error)]
pub enum FileError {
    #[error("cannot be created: {0}; set `state` to a writable folder")]
    Create(#[from] io::Error),
    #[error("is read-only; set `state` to a writable folder")]
    ReadOnly,
    #[error("was written by a newer tideover (schema {0}; this one reads {SCHEMA_VERSION})")]
    Newer(i32),
    #[error("is another program's database")]
    Foreign,
    #[error("is damaged ({0}); move its folder away to start with no records")]
    Damaged(rusqlite::Error),
    #[error(transparent)]
    Other(rusqlite::Error),
}

impl FileError {
    /// Whether waiting cannot mend it.
    pub fn is_final(&self) -> bool {
        matches!(self, Self::Newer(_) | Self::Foreign | Self::Damaged(_))
    }
}

impl From<rusqlite::Error> for FileError {
    fn from(error: rusqlite::Error) -> Self {
        match error.sqlite_error_code() {
            Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase) => Self::Damaged(error),
            Some(ErrorCode::ReadOnly) => Self::ReadOnly,
            _ => Self::Other(error),
        }
    }
}

impl Database {
    pub fn open(path: &Path) -> Result<Self, FileError> {
        create_privately(path)?;
        let mut connection = connect(path)?;
        adopt(&mut connection)?;
        connection.execute_batch(SETTINGS)?;
        let checkpoints = Checkpoints::start(&connection, connect(path)?, path)?;
        Ok(Self { connection, index: Index::new(), checkpoints })
    }
}

/// SQLite gives its side files the permissions of the main one.
fn create_privately(path: &Path) -> io::Result<()> {
    // Never opens an existing file: closing it would drop SQLite's locks on it.
    match private::file_in_folder(path)?.write(true).create_new(true).open(path) {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error),
        _ => Ok(()),
    }
}

fn connect(path: &Path) -> rusqlite::Result<Connection> {
    let connection = Connection::open_with_flags(
        path,
        OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX,
    )?;
    // Or closing a file that we refuse would write to it.
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
    Ok(connection)
}

/// Gives an empty or older file the schema, and refuses any other that is not ours.
fn adopt(connection: &mut Connection) -> Result<(), FileError> {
    let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
    let marks = "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_schema)
                 FROM pragma_application_id, pragma_user_version";
    let steps = match transaction.query_row(marks, [], |row| <(i32, i32, i64)>::try_from(row))? {
        (APPLICATION_ID, SCHEMA_VERSION, _) => return Ok(()),
        (APPLICATION_ID, 1, _) => [SET_ASIDE_1, table::SCHEMA, index::SCHEMA, COPY_FROM_1].concat(),
        (APPLICATION_ID, version, _) => return Err(FileError::Newer(version)),
        (0, 0, 0) => [table::SCHEMA, index::SCHEMA].concat(),
        _ => return Err(FileError::Foreign),
    };
    transaction.execute_batch(&steps)?;
    transaction.pragma_update(None, "application_id", APPLICATION_ID)?;
    transaction.pragma_update(None, "user_version", SCHEMA_VERSION)?;
    Ok(transaction.commit()?)
}

//! Makes and recognises the database file.

use std::{io, path::Path};

use rusqlite::{Connection, OpenFlags, TransactionBehavior, config::DbConfig};

use super::{checkpoints::Checkpoints, error::FileError, table};
use crate::private_file;

const APPLICATION_ID: i32 = i32::from_be_bytes(*b"tide");
const SCHEMA_VERSION: i32 = 3;

/// A commit reaches the kernel, which outlives a crash, but does not wait for the disk.
const SETTINGS: &str = "
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = NORMAL;
    PRAGMA cache_size = -32768;
    PRAGMA temp_store = MEMORY;";

/// Schema 2 found its rows through this table. The process that is being replaced still uses it
/// while it drains, so it is dropped at the start after the migration.
const DROP_OLD_INDEX: &str = "DROP TABLE IF EXISTS prefixes";

pub struct Database {
    pub connection: Connection,
    pub checkpoints: Checkpoints,
}

impl Database {
    pub fn open(path: &Path) -> Result<Self, FileError> {
        create_privately(path)?;
        let mut connection = connect(path)?;
        adopt(&mut connection)?;
        connection.execute_batch(SETTINGS)?;
        let checkpoints = Checkpoints::start(&connection, connect(path)?, path)?;
        Ok(Self { connection, checkpoints })
    }
}

/// SQLite gives its side files the permissions of the main one.
fn create_privately(path: &Path) -> io::Result<()> {
    // An existing file is never opened, since closing it would drop SQLite's locks on it.
    match private_file::in_folder(path)?.write(true).create_new(true).open(path) {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error),
        _ => Ok(()),
    }
}

fn connect(path: &Path) -> rusqlite::Result<Connection> {
    let connection = Connection::open_with_flags(
        path,
        OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX,
    )?;
    // Otherwise closing a file that we refuse would write to it.
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
    Ok(connection)
}

/// Gives an empty or older file the schema, and refuses any other that is not ours. It is one
/// transaction, so a process that is killed halfway leaves the file as it was.
fn adopt(connection: &mut Connection) -> Result<(), FileError> {
    let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
    let marks = "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_schema)
                 FROM pragma_application_id, pragma_user_version";
    let steps = match transaction.query_row(marks, [], |row| <(i32, i32, i64)>::try_from(row))? {
        (APPLICATION_ID, SCHEMA_VERSION, _) => {
            transaction.execute_batch(DROP_OLD_INDEX)?;
            return Ok(transaction.commit()?);
        }
        (APPLICATION_ID, 2, _) => {
            tracing::info!("migrating the store to schema {SCHEMA_VERSION}");
            table::ADDED_IN_3.to_owned()
        }
        (APPLICATION_ID, version @ SCHEMA_VERSION.., _) => return Err(FileError::Newer(version)),
        (0, 0, 0) => [table::SCHEMA, table::ADDED_IN_3].concat(),
        _ => return Err(FileError::Foreign),
    };
    transaction.execute_batch(&steps)?;
    transaction.pragma_update(None, "application_id", APPLICATION_ID)?;
    transaction.pragma_update(None, "user_version", SCHEMA_VERSION)?;
    Ok(transaction.commit()?)
}

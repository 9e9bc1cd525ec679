//! Why the database file cannot be used.

use std::io;

use rusqlite::ErrorCode;

#[derive(Debug, thiserror::Error)]
pub enum FileError {
    #[error("cannot be created: {0}; set `state` to a writable folder")]
    Create(#[from] io::Error),
    #[error("is read-only; set `state` to a writable folder")]
    ReadOnly,
    #[error("was written by a newer tideover (schema {0})")]
    Newer(i32),
    #[error("is another program's database")]
    Foreign,
    #[error("is damaged ({0}); move its folder away to start with no records")]
    Damaged(rusqlite::Error),
    #[error(transparent)]
    Other(rusqlite::Error),
}

impl FileError {
    /// Whether trying again later is pointless.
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

//! Reads the file's text, within a limit.

use std::{fs::File, io::Read, path::Path};

use super::ConfigError;

/// This is a hundred times the size of a file with a thousand routes.
const FILE_LIMIT: u64 = 16 << 20;

pub(super) fn read(path: &Path) -> Result<String, ConfigError> {
    let mut text = String::new();
    File::open(path)
        .and_then(|file| file.take(FILE_LIMIT + 1).read_to_string(&mut text))
        .map_err(|error| ConfigError::about(path, error))?;
    if text.len() as u64 > FILE_LIMIT {
        return Err(ConfigError::about(path, "the file is larger than 16 MiB"));
    }
    Ok(text)
}

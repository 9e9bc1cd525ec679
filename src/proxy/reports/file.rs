//! Appends dead letters to their file, or failing that to the log.

use std::{
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
};

use tokio::{sync::mpsc, task::spawn_blocking};

use super::Line;
use crate::store::private;

/// Past this size the file becomes `NAME.1`, in place of the one before.
const ROTATE_AT: u64 = 64 << 20;
const LINES_PER_WRITE: usize = 1024;

pub(super) async fn write(path: Option<PathBuf>, mut queue: mpsc::UnboundedReceiver<Line>) {
    let mut lines = Vec::new();
    while queue.recv_many(&mut lines, LINES_PER_WRITE).await > 0 {
        let (path, lines) = (path.clone(), std::mem::take(&mut lines));
        let _ = spawn_blocking(move || {
            if let Some(path) = path {
                let Err(error) = append(&path, &lines) else { return };
                tracing::error!("cannot write to {}: {error}", path.display());
            }
            for line in lines {
                tracing::warn!("dead letter {}", String::from_utf8_lossy(&line.json));
            }
        })
        .await;
    }
}

/// Opens the file anew each time, so that an operator may move it away at any moment.
fn append(path: &Path, lines: &[Line]) -> io::Result<()> {
    if path.metadata().is_ok_and(|file| file.len() >= ROTATE_AT) {
        fs::rename(path, path.with_added_extension("1"))?;
    }
    let text: Vec<&[u8]> = lines.iter().flat_map(|line| [&line.json[..], b"\n"]).collect();
    let mut file = private::file_in_folder(path)?.create(true).append(true).open(path)?;
    let length = file.metadata()?.len();
    // Half a line, as a full disk leaves, would spoil the next one too.
    file.write_all(&text.concat()).inspect_err(|_| drop(file.set_len(length)))
}

//! Appends dead letters to their file, or failing that to the log.

use std::{
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
};

use tokio::{sync::mpsc, task::spawn_blocking};

use super::{Line, Priority};
use crate::{store::private, telemetry::UNLIMITED};

/// Past this size a file becomes `NAME.1`, in place of the one before.
const ROTATE_AT: u64 = 64 << 20;
/// So that one write adds little to a file that is at its limit.
const LINES_PER_WRITE: usize = 256;

pub(super) async fn write(path: Option<PathBuf>, mut queue: mpsc::UnboundedReceiver<Line>) {
    let mut lines = Vec::new();
    while queue.recv_many(&mut lines, LINES_PER_WRITE).await > 0 {
        let (path, lines) = (path.clone(), std::mem::take(&mut lines));
        let _ = spawn_blocking(move || match path {
            Some(path) => share_out(&path, lines),
            None => log(&lines),
        })
        .await;
    }
}

/// Letters of low priority never make the file rotate: once it is half full, they go beside it.
fn share_out(path: &Path, lines: Vec<Line>) {
    let is_crowded = size(path) >= ROTATE_AT / 2;
    let (surplus, lines): (Vec<_>, _) =
        lines.into_iter().partition(|line| is_crowded && line.priority == Priority::Low);
    for (path, lines) in [(path, lines), (&path.with_added_extension("messages"), surplus)] {
        if !lines.is_empty()
            && let Err(error) = append(path, &lines)
        {
            tracing::error!("cannot write to {}: {error}", path.display());
            log(&lines);
        }
    }
}

/// Opens the file anew each time, so that an operator may move it away at any moment.
fn append(path: &Path, lines: &[Line]) -> io::Result<()> {
    if size(path) >= ROTATE_AT {
        fs::rename(path, path.with_added_extension("1"))?;
    }
    let text: Vec<&[u8]> = lines.iter().flat_map(|line| [&line.json[..], b"\n"]).collect();
    let mut file = private::file_in_folder(path)?.create(true).append(true).open(path)?;
    let length = file.metadata()?.len();
    // Half a line, as a full disk leaves, would spoil the next one too.
    file.write_all(&text.concat()).inspect_err(|_| drop(file.set_len(length)))
}

fn size(path: &Path) -> u64 {
    path.metadata().map_or(0, |file| file.len())
}

fn log(lines: &[Line]) {
    for line in lines {
        let letter = String::from_utf8_lossy(&line.for_log);
        match line.priority {
            Priority::High => tracing::warn!(target: UNLIMITED, "dead letter {letter}"),
            Priority::Low => tracing::warn!("dead letter {letter}"),
        }
    }
}

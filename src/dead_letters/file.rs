//! Appends dead letters to their file, or failing that to the log.

use std::{
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
};

use tokio::{sync::mpsc, task::spawn_blocking};

use super::outlet::{Priority, Queued};
use crate::{private_file, telemetry::log::UNLIMITED};

/// Past this size a file becomes `NAME.1`, in place of the one before.
const ROTATE_AT: u64 = 64 << 20;
/// One write has no more lines than this, so it adds little to a file that is at its limit.
const LINES_PER_WRITE: usize = 256;

pub(super) async fn write(path: Option<PathBuf>, mut queue: mpsc::UnboundedReceiver<Queued>) {
    let mut lines = Vec::new();
    while queue.recv_many(&mut lines, LINES_PER_WRITE).await > 0 {
        let (path, lines) = (path.clone(), std::mem::take(&mut lines));
        match path {
            Some(path) => drop(spawn_blocking(move || append_by_priority(&path, lines)).await),
            None => log(&lines),
        }
    }
}

/// Letters of low priority never make the file rotate: once it is half full, they go beside it.
fn append_by_priority(path: &Path, lines: Vec<Queued>) {
    let is_crowded = size(path) >= ROTATE_AT / 2;
    let (surplus, lines): (Vec<_>, _) =
        lines.into_iter().partition(|(line, _)| is_crowded && line.priority == Priority::Low);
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
fn append(path: &Path, lines: &[Queued]) -> io::Result<()> {
    if size(path) >= ROTATE_AT {
        fs::rename(path, path.with_added_extension("1"))?;
    }
    let text: Vec<&[u8]> = lines.iter().flat_map(|(line, _)| [&line.json[..], b"\n"]).collect();
    let mut file = private_file::in_folder(path)?.create(true).append(true).open(path)?;
    let length = file.metadata()?.len();
    // Half a line, as a full disk leaves, would spoil the next one too.
    file.write_all(&text.concat()).inspect_err(|_| drop(file.set_len(length)))
}

fn size(path: &Path) -> u64 {
    path.metadata().map_or(0, |file| file.len())
}

fn log(lines: &[Queued]) {
    for (line, _) in lines {
        let letter = &line.for_log;
        match line.priority {
            Priority::High => tracing::warn!(target: UNLIMITED, "dead letter {letter}"),
            Priority::Low => tracing::warn!("dead letter {letter}"),
        }
    }
}

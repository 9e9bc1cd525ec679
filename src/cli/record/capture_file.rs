//! The file that a recording goes to. Only its owner can read it, and it stops at a size limit.

use std::{
    fs::File,
    io::{self, Write},
    path::Path,
};

use parking_lot::Mutex;

use crate::{cli::inspect::recording::Line, private_file};

pub struct CaptureFile(Mutex<Writer>);

struct Writer {
    /// There is none once a line has been left out, so that a capture has no gaps.
    file: Option<File>,
    room: usize,
    messages: u64,
    connections: u64,
}

impl CaptureFile {
    /// Fails if the file exists, since others may be able to read that one.
    pub fn create(path: &Path, limit: usize) -> io::Result<Self> {
        let file = Some(private_file::in_folder(path)?.write(true).create_new(true).open(path)?);
        Ok(Self(Mutex::new(Writer { file, room: limit, messages: 0, connections: 0 })))
    }

    /// Returns a number for a new connection.
    pub fn add_connection(&self) -> u64 {
        let mut writer = self.0.lock();
        writer.connections += 1;
        writer.connections
    }

    /// Each line is written at once, so that the file can be read while the game goes on.
    pub fn write(&self, line: impl FnOnce() -> Line) {
        let mut writer = self.0.lock();
        if let Err(cause) = writer.write(line) {
            writer.file = None;
            tracing::warn!("the recording has stopped, and traffic still passes: {cause}");
        }
    }

    pub fn message_count(&self) -> u64 {
        self.0.lock().messages
    }
}

impl Writer {
    fn write(&mut self, line: impl FnOnce() -> Line) -> io::Result<()> {
        let Some(file) = &mut self.file else { return Ok(()) };
        let mut text = serde_json::to_vec(&line())?;
        text.push(b'\n');
        let room = self.room.checked_sub(text.len());
        self.room = room.ok_or_else(|| io::Error::other("the capture has reached its limit"))?;
        file.write_all(&text)?;
        self.messages += 1;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::message::{Message, Side};

    #[test]
    fn a_capture_ends_with_the_last_line_that_fits() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("capture");
        let file = CaptureFile::create(&path, 500).unwrap();
        for length in [10, 500, 10] {
            let message = Message::text("a".repeat(length));
            file.write(|| Line::new(1, None, Duration::ZERO, Side::Client, &message));
        }
        assert_eq!(file.message_count(), 1);
        assert_eq!(std::fs::read_to_string(&path).unwrap().lines().count(), 1);
    }
}

//! Hands log lines to a thread of their own, so that a stalled reader of the log stops no traffic.

use std::{
    io::{self, Write},
    sync::Arc,
    thread,
    time::Duration,
};

use parking_lot::{Condvar, Mutex};

use crate::telemetry::metrics;

/// Lines are dropped while this many bytes wait.
const CAPACITY: usize = 4 << 20;

#[derive(Default)]
pub struct LineQueue {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    waiting: Vec<u8>,
    is_writing: bool,
    dropped: u64,
}

impl LineQueue {
    pub fn start(output: impl Write + Send + 'static) -> io::Result<Arc<Self>> {
        let queue = Arc::new(Self::default());
        let writer = queue.clone();
        thread::Builder::new().name("log".into()).spawn(move || writer.write_to(output))?;
        Ok(queue)
    }

    /// Waits until all lines are written, or for `timeout` if nobody takes them.
    pub fn flush_within(&self, timeout: Duration) {
        let is_busy = |state: &mut State| state.is_writing || !state.waiting.is_empty();
        self.changed.wait_while_for(&mut self.state.lock(), is_busy, timeout);
    }

    fn write_to(&self, mut output: impl Write) {
        loop {
            let mut state = self.state.lock();
            state.is_writing = false;
            self.changed.notify_all();
            self.changed.wait_while(&mut state, |state| state.waiting.is_empty());
            state.is_writing = true;
            let lines = std::mem::take(&mut state.waiting);
            let dropped = std::mem::take(&mut state.dropped);
            drop(state);
            // There is nowhere to report that the log cannot be written.
            let _ = output.write_all(&lines);
            if dropped > 0 {
                tracing::warn!("{dropped} log lines were dropped, since the log was not read");
            }
        }
    }
}

/// The subscriber writes each line with one call, so a line is kept or dropped whole.
impl Write for &LineQueue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let mut state = self.state.lock();
        if state.waiting.len() + line.len() > CAPACITY {
            state.dropped += 1;
            metrics::log_dropped("blocked").increment(1);
        } else {
            state.waiting.extend_from_slice(line);
            self.changed.notify_all();
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    #[test]
    fn lines_are_dropped_whole_and_counted_while_nobody_reads() {
        let (mut reader, pipe) = io::pipe().unwrap();
        let (queue, line) = (LineQueue::start(pipe).unwrap(), [b'x'; 1000]);
        // Once a byte of this has come, the thread is stuck in a write that the pipe cannot hold.
        (&*queue).write_all(&vec![b'x'; CAPACITY]).unwrap();
        reader.read_exact(&mut [0]).unwrap();
        for _ in 0..2 * CAPACITY / line.len() {
            (&*queue).write_all(&line).unwrap();
        }
        queue.flush_within(Duration::from_millis(1));
        let state = queue.state.lock();
        assert!(state.dropped > 0 && state.waiting.len() <= CAPACITY);
        assert_eq!(state.waiting.len() % line.len(), 0);
    }
}

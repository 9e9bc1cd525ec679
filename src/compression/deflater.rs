//! Compresses the messages of one direction.

use std::cell::RefCell;

use bytes::Bytes;
use zlib_rs::{Deflate, DeflateFlush};

use super::{history::History, window::Window};
use crate::message::{Compression, DeflateStream, Message, StreamPosition};

const LEVEL: i32 = 6;
/// zlib has no window of 8 bits. With 9 it refers back at most 250 bytes, which fits in one.
const MIN_BITS: u8 = 9;
/// The end of a flush, which RFC 7692 leaves out.
const FLUSH_MARKER: &[u8] = &[0, 0, 0xff, 0xff];
/// Loading the dictionary takes most of the time. So a message that its sender did not compress
/// gets one of this many times its own size, and no less than `MIN_DICTIONARY`.
const DICTIONARY_RATIO: usize = 8;
const MIN_DICTIONARY: usize = 2048;
/// After this many messages in a row that did not shrink, only one in `PROBE_INTERVAL` is tried.
const MISSES_BEFORE_PROBING: u32 = 4;
const PROBE_INTERVAL: u32 = 16;

thread_local! {
    /// One state for each size of window that has been used.
    static ZLIB: RefCell<[Option<Box<Deflate>>; 7]> = RefCell::default();
}

#[derive(Debug)]
pub struct Deflater {
    window: Window,
    compresses_plain: bool,
    /// The end of the receiver's context. It is not kept while payloads are passed on.
    history: Option<History>,
    /// How often a history had to be started.
    restarts: u32,
    shared: Option<SharedRun>,
    misses: u32,
}

/// The bytes with which the receiver's context ends, where they are a run of a sender's stream.
#[derive(Debug)]
struct SharedRun {
    stream: DeflateStream,
    start: u64,
    end: u64,
}

impl Deflater {
    /// Compresses the messages that their sender compressed.
    pub fn new(window: Window) -> Self {
        Self {
            window,
            compresses_plain: false,
            history: None,
            restarts: 0,
            shared: None,
            misses: 0,
        }
    }

    /// Compresses every message that may be compressed.
    pub fn for_all_messages(window: Window) -> Self {
        Self { compresses_plain: true, ..Self::new(window) }
    }

    /// The payload to send, or `None` if the message goes uncompressed and outside the context.
    pub fn deflate(&mut self, message: &Message) -> Option<Bytes> {
        let bytes = &message.bytes;
        match message.compression {
            Compression::Compressed if !bytes.is_empty() => {
                let original = self.original_payload(message);
                let payload = original.cloned().unwrap_or_else(|| self.compress(bytes, usize::MAX));
                self.record(message);
                if original.is_some() {
                    self.drop_unused_history();
                }
                Some(payload)
            }
            Compression::Plain if self.compresses_plain && !bytes.is_empty() => {
                if self.misses >= MISSES_BEFORE_PROBING
                    && !self.misses.is_multiple_of(PROBE_INTERVAL)
                {
                    self.misses = self.misses.wrapping_add(1);
                    return None;
                }
                let dictionary = (DICTIONARY_RATIO * bytes.len()).max(MIN_DICTIONARY);
                let payload = self.compress(bytes, dictionary);
                self.misses = if payload.len() < bytes.len() { 0 } else { self.misses + 1 };
                // It is sent even if it grew by a few bytes, so that the next can refer to it.
                self.record(message);
                Some(payload)
            }
            _ => None,
        }
    }

    /// The bytes of its context.
    pub fn memory(&self) -> usize {
        self.history.as_ref().map_or(0, History::memory)
    }

    /// The sender's own payload, if the receiver has everything that it may refer to.
    fn original_payload<'a>(&self, message: &'a Message) -> Option<&'a Bytes> {
        let deflated = message.deflated.as_ref()?;
        let position = deflated.position();
        let shared = match &self.shared {
            Some(run) if run.precedes(position) && self.window.spans_messages => run.len(),
            _ => 0,
        };
        let longest_reference = position.window.min(position.history + message.bytes.len());
        if shared < position.history as u64 || longest_reference > self.window.size() {
            return None;
        }
        deflated.payload_of(&message.bytes)
    }

    /// Notes that a message has entered the receiver's context.
    fn record(&mut self, message: &Message) {
        if let Some(history) = &mut self.history {
            history.push(&message.bytes);
        }
        let unchanged =
            message.deflated.as_ref().filter(|it| it.payload_of(&message.bytes).is_some());
        let Some(position) = unchanged.map(|deflated| deflated.position()) else {
            self.shared = None;
            return;
        };
        let end = position.offset + message.bytes.len() as u64;
        match &mut self.shared {
            Some(run) if run.precedes(position) => run.end = end,
            _ => {
                let (stream, start) = (position.stream.clone(), position.offset);
                self.shared = Some(SharedRun { stream, start, end });
            }
        }
    }

    /// A new history starts empty and so compresses worse at first. One that is needed again and
    /// again is therefore kept for longer each time.
    fn drop_unused_history(&mut self) {
        let required = (self.window.size() as u64) << self.restarts.saturating_sub(1).min(6);
        if self.shared.as_ref().is_some_and(|run| run.len() >= required) {
            self.history = None;
        }
    }

    /// Compresses with at most `dictionary` bytes of the history.
    fn compress(&mut self, bytes: &[u8], dictionary: usize) -> Bytes {
        let history = self.history.get_or_insert_with(|| {
            self.restarts = self.restarts.saturating_add(1);
            History::new(self.window.history())
        });
        let bits = self.window.bits.max(MIN_BITS);
        ZLIB.with_borrow_mut(|states| {
            let zlib = states[usize::from(bits - MIN_BITS)]
                .get_or_insert_with(|| Box::new(Deflate::new(LEVEL, false, bits)));
            zlib.reset();
            for part in history.last(dictionary) {
                zlib.set_dictionary(part).expect("a raw stream takes a dictionary");
            }
            flush(zlib, bytes)
        })
    }
}

impl SharedRun {
    fn len(&self) -> u64 {
        self.end - self.start
    }

    fn precedes(&self, position: &StreamPosition) -> bool {
        self.stream == position.stream && self.end == position.offset
    }
}

/// Compresses `input` up to a byte boundary.
fn flush(zlib: &mut Deflate, mut input: &[u8]) -> Bytes {
    let mut output = Vec::new();
    let mut written = 0;
    // zlib has finished once it leaves room in its output.
    while written == output.len() {
        output.resize(written + zlib_rs::compress_bound(input.len()) + 16, 0);
        let (read_before, written_before) = (zlib.total_in(), zlib.total_out());
        zlib.compress(input, &mut output[written..], DeflateFlush::SyncFlush)
            .expect("any input can be compressed");
        input = &input[(zlib.total_in() - read_before) as usize..];
        written += (zlib.total_out() - written_before) as usize;
    }
    let payload = output[..written].strip_suffix(FLUSH_MARKER).expect("a flush ends so");
    Bytes::copy_from_slice(payload)
}

//! Reads the compressed messages of one direction.

use std::{cell::RefCell, sync::Arc};

use bytes::Bytes;
use zlib_rs::{Inflate, InflateFlush, Status};

use super::{history::History, window::Window};
use crate::message::{
    Compression, DeflateStream, Deflated, Format, Message, Reason, StreamPosition,
};

/// The end of the empty block that a sender strips from each payload, and then an empty final
/// block. zlib reports the end of the stream only if the payload ended between two blocks.
const TAIL: &[u8] = &[0, 0, 0xff, 0xff, 1, 0, 0, 0xff, 0xff];

thread_local! {
    static ZLIB: RefCell<Inflate> = RefCell::new(Inflate::new(false, 15));
}

/// How long the payload of a message of `limit` bytes can be: a byte takes at most nine bits.
pub fn largest_payload(limit: usize) -> usize {
    limit.saturating_add(limit / 8).saturating_add(64)
}

#[derive(Debug)]
pub struct Inflater {
    window: Window,
    history: History,
    stream: DeflateStream,
    /// The bytes inflated so far.
    offset: u64,
}

/// How a payload ended.
#[derive(PartialEq)]
enum Ending {
    Flush,
    /// RFC 7692 allows this, but some receivers then forget their context.
    FinalBlock,
}

impl Inflater {
    pub fn new(window: Window) -> Self {
        let history = History::new(window.history());
        Self { window, history, stream: DeflateStream::default(), offset: 0 }
    }

    /// Stops as soon as the message is longer than `limit`. After an error the context is useless.
    pub fn inflate(
        &mut self,
        format: Format,
        payload: Bytes,
        limit: usize,
    ) -> Result<Message, Reason> {
        if payload.is_empty() {
            return Ok(Message::new(format, payload));
        }
        let (bytes, ending) = ZLIB.with_borrow_mut(|zlib| self.run(zlib, &payload, limit))?;
        let mut message = Message::new(format, bytes);
        message.compression = Compression::Compressed;
        // A payload that is padded far beyond what deflate needs is not worth its memory.
        if ending == Ending::Flush && payload.len() <= 2 * message.bytes.len() + 16 {
            let position = StreamPosition {
                stream: self.stream.clone(),
                offset: self.offset,
                history: self.history.len(),
                window: self.window.size(),
            };
            let deflated = Deflated::new(position, payload, message.bytes.clone());
            message.deflated = Some(Arc::new(deflated));
        }
        self.history.push(&message.bytes);
        self.offset += message.bytes.len() as u64;
        Ok(message)
    }

    /// The bytes of its context, and of the payloads that its messages still carry.
    pub fn memory(&self) -> usize {
        self.history.memory() + self.stream.retained_bytes()
    }

    fn run(
        &self,
        zlib: &mut Inflate,
        payload: &[u8],
        limit: usize,
    ) -> Result<(Box<[u8]>, Ending), Reason> {
        zlib.reset(false);
        for part in self.history.last(usize::MAX) {
            zlib.set_dictionary(part).expect("a raw stream takes a dictionary");
        }
        let most = limit.saturating_add(1);
        let mut output = vec![0; (8 * payload.len() + 512).min(most)];
        let ending = match feed(zlib, payload, &mut output, most)? {
            // The first byte of an empty block may follow a final one.
            Some([] | [0]) => Ending::FinalBlock,
            None if matches!(feed(zlib, TAIL, &mut output, most)?, Some([])) => Ending::Flush,
            _ => return Err(Reason::InvalidPayload),
        };
        // An exact copy keeps the spare room out of queues, which count only lengths.
        Ok((output[..zlib.total_out() as usize].into(), ending))
    }
}

/// Inflates `input` into `output`, which must stay shorter than `most`. If the stream ends, returns
/// the input after its end.
fn feed<'a>(
    zlib: &mut Inflate,
    mut input: &'a [u8],
    output: &mut Vec<u8>,
    most: usize,
) -> Result<Option<&'a [u8]>, Reason> {
    loop {
        let (read, written) = (zlib.total_in(), zlib.total_out() as usize);
        let status = zlib.decompress(input, &mut output[written..], InflateFlush::NoFlush);
        let status = status.map_err(|_| Reason::InvalidPayload)?;
        input = &input[(zlib.total_in() - read) as usize..];
        let written = zlib.total_out() as usize;
        if written >= most {
            return Err(Reason::MessageTooLarge);
        }
        if status == Status::StreamEnd {
            return Ok(Some(input));
        }
        if written == output.len() {
            let length = written.saturating_mul(2).min(most);
            output.reserve_exact(length - written);
            output.resize(length, 0);
        } else if input.is_empty() {
            return Ok(None);
        }
    }
}

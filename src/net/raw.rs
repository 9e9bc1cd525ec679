//! The peer that carries a byte stream as it is.

use bytes::Bytes;

use super::{
    Peer, Stream,
    socket::{Framing, Socket},
};
use crate::message::{Frame, Message, Reason};

/// A peer whose messages are chunks of the stream.
///
/// The end of the stream is a `HalfClose`. A `Close` follows once neither direction is open.
pub fn raw_peer(stream: Stream) -> Box<dyn Peer> {
    Box::new(Socket::new(stream, &[], Raw))
}

struct Raw;

impl Framing for Raw {
    const ENDS_WITH_STREAM: bool = true;

    fn decode(&mut self, input: &mut &[u8]) -> Result<Option<Frame>, Reason> {
        let chunk = Bytes::copy_from_slice(std::mem::take(input));
        Ok(Some(Frame::Data(Message::binary(chunk))))
    }

    fn encode(&mut self, frame: Frame, output: &mut Vec<u8>) {
        match frame {
            Frame::Data(message) if output.is_empty() => *output = message.bytes.into(),
            Frame::Data(message) => output.extend_from_slice(&message.bytes),
            _ => {}
        }
    }
}

//! RFC 6455 frames to whole messages and back. Text and close codes are left for the ends to judge.
//!
//! Only tungstenite's header parser is used. Its full stream answers pings by itself and keeps its
//! largest buffer, which would cost transparency and memory.

use std::{io::Cursor, mem, num::NonZeroU32};

use tokio_tungstenite::tungstenite::protocol::{
    Role,
    frame::{
        FrameHeader,
        coding::{Control, Data, OpCode},
    },
};

use crate::{
    compression::{Agreement, Contexts, largest_payload},
    message::{Close, Format, Frame, Message, Reason, Side},
    net::socket::Framing,
};

const MAX_CONTROL_PAYLOAD: usize = 125;
/// A few compressed bytes in tiny frames can stand for megabytes. This bounds the headers that such
/// a message costs when it leaves in another form.
const MAX_FRAGMENTS: usize = 65_536;

pub(super) struct WebSocket {
    role: Role,
    limit: usize,
    contexts: Option<Box<Contexts>>,
    /// This is set from the first frame of a message to its last.
    started: Option<Started>,
    /// It grows as bytes arrive, so a declared length alone costs nothing.
    message: Vec<u8>,
    fragment: Option<Fragment>,
}

/// What the frames of a message have said about it so far.
struct Started {
    format: Format,
    is_compressed: bool,
    is_fragmented: bool,
    largest_frame: u32,
}

/// A data frame whose header has been read.
struct Fragment {
    missing: usize,
    /// It is rotated to line up with the next byte.
    mask: Option<[u8; 4]>,
    is_final: bool,
}

impl WebSocket {
    pub(super) fn new(role: Role, limit: usize, agreement: Option<Agreement>) -> Self {
        let side = if role == Role::Client { Side::Client } else { Side::Server };
        let contexts = agreement.map(|agreement| Contexts::agreed(agreement, side));
        Self { role, limit, contexts, started: None, message: Vec::new(), fragment: None }
    }

    /// Consumes a header, and returns it with its payload's length.
    fn header(&self, input: &mut &[u8]) -> Result<Option<(FrameHeader, u64)>, Reason> {
        let mut cursor = Cursor::new(*input);
        let parsed = FrameHeader::parse(&mut cursor).map_err(|_| Reason::Malformed)?;
        let Some((header, length)) = parsed else { return Ok(None) };
        let wrongly_masked = header.mask.is_some() != (self.role == Role::Server);
        let may_be_compressed = self.contexts.is_some()
            && matches!(header.opcode, OpCode::Data(Data::Text | Data::Binary));
        if (header.rsv1 && !may_be_compressed) || header.rsv2 || header.rsv3 || wrongly_masked {
            return Err(Reason::Malformed);
        }
        *input = &input[cursor.position() as usize..];
        Ok(Some((header, length)))
    }

    fn begin(&mut self, kind: Data, header: &FrameHeader, length: u64) -> Result<(), Reason> {
        let first = |format| Started {
            format,
            is_compressed: header.rsv1,
            is_fragmented: !header.is_final,
            largest_frame: 0,
        };
        let mut started = match (kind, self.started.take()) {
            (Data::Text, None) => first(Format::Text),
            (Data::Binary, None) => first(Format::Binary),
            (Data::Continue, Some(started)) => started,
            _ => return Err(Reason::Malformed),
        };
        let limit = if started.is_compressed { largest_payload(self.limit) } else { self.limit };
        if length > limit.saturating_sub(self.message.len()) as u64 {
            return Err(Reason::MessageTooLarge);
        }
        started.largest_frame = started.largest_frame.max(length.try_into().unwrap_or(u32::MAX));
        self.started = Some(started);
        let (mask, is_final) = (header.mask, header.is_final);
        self.fragment = Some(Fragment { missing: length as usize, mask, is_final });
        Ok(())
    }

    /// Moves payload from the input to the message. If that completes it, returns how it came.
    fn fill(&mut self, input: &mut &[u8]) -> Option<Started> {
        let fragment = self.fragment.as_mut()?;
        let payload = input.split_off(..fragment.missing.min(input.len()))?;
        if self.message.is_empty() {
            self.message = Vec::with_capacity(payload.len());
        }
        append_masked(&mut self.message, payload, fragment.mask);
        fragment.missing -= payload.len();
        if fragment.missing > 0 {
            if let Some(mask) = &mut fragment.mask {
                mask.rotate_left(payload.len() % 4);
            }
            return None;
        }
        if self.fragment.take()?.is_final { self.started.take() } else { None }
    }

    fn finish(&mut self, started: Started) -> Result<Message, Reason> {
        let payload = mem::take(&mut self.message).into_boxed_slice();
        let mut message = match &mut self.contexts {
            Some(contexts) if started.is_compressed => {
                contexts.inflater.inflate(started.format, payload.into(), self.limit)?
            }
            _ => Message::new(started.format, payload),
        };
        if started.is_fragmented {
            message.largest_frame = NonZeroU32::new(started.largest_frame);
        }
        Ok(message)
    }

    /// Writes a message in frames no larger than its sender used, since that may be all that its
    /// receiver takes.
    fn write_message(&mut self, message: &Message, output: &mut Vec<u8>) {
        let deflated = self.contexts.as_mut().and_then(|it| it.deflater.deflate(message));
        let mut rest = &deflated.as_ref().unwrap_or(&message.bytes)[..];
        let frame_size = match message.largest_frame {
            Some(size) => rest.len().div_ceil(MAX_FRAGMENTS).max(size.get() as usize),
            None => rest.len(),
        };
        let kind = if message.format == Format::Text { Data::Text } else { Data::Binary };
        let (mut opcode, mut rsv1) = (OpCode::Data(kind), deflated.is_some());
        loop {
            let payload;
            (payload, rest) = rest.split_at(frame_size.min(rest.len()));
            let is_final = rest.is_empty();
            let header = FrameHeader { opcode, rsv1, is_final, ..FrameHeader::default() };
            self.write(header, payload, output);
            if is_final {
                return;
            }
            (opcode, rsv1) = (OpCode::Data(Data::Continue), false);
        }
    }

    #[cold]
    fn write_control(&self, kind: Control, payload: &[u8], output: &mut Vec<u8>) {
        let payload = &payload[..payload.len().min(MAX_CONTROL_PAYLOAD)];
        let header = FrameHeader { opcode: OpCode::Control(kind), ..FrameHeader::default() };
        self.write(header, payload, output);
    }

    fn write(&self, mut header: FrameHeader, payload: &[u8], output: &mut Vec<u8>) {
        header.mask = (self.role == Role::Client).then(|| rand::random::<u32>().to_ne_bytes());
        output.reserve(header.len(payload.len() as u64) + payload.len());
        header.format(payload.len() as u64, output).expect("a Vec takes every write");
        append_masked(output, payload, header.mask);
    }
}

impl Framing for WebSocket {
    const ENDS_WITH_STREAM: bool = false;

    fn decode(&mut self, input: &mut &[u8]) -> Result<Option<Frame>, Reason> {
        loop {
            if let Some(started) = self.fill(input) {
                return Ok(Some(Frame::Data(self.finish(started)?)));
            }
            let mut rest = *input;
            let Some((header, length)) = self.header(&mut rest)? else { return Ok(None) };
            match header.opcode {
                OpCode::Data(kind) => {
                    self.begin(kind, &header, length)?;
                    *input = rest;
                }
                OpCode::Control(_) if !header.is_final || length > MAX_CONTROL_PAYLOAD as u64 => {
                    return Err(Reason::Malformed);
                }
                OpCode::Control(kind) => {
                    let Some((masked, rest)) = rest.split_at_checked(length as usize) else {
                        return Ok(None);
                    };
                    *input = rest;
                    let mut payload = Vec::new();
                    append_masked(&mut payload, masked, header.mask);
                    return control_frame(kind, payload).map(Some);
                }
            }
        }
    }

    fn set_limit(&mut self, limit: usize) {
        self.limit = limit;
    }

    fn buffered_bytes(&self) -> usize {
        self.message.capacity() + self.contexts.as_ref().map_or(0, |contexts| contexts.memory())
    }

    fn encode(&mut self, frame: Frame, output: &mut Vec<u8>) {
        match frame {
            Frame::Data(message) => self.write_message(&message, output),
            Frame::Ping(payload) => self.write_control(Control::Ping, &payload, output),
            Frame::Pong(payload) => self.write_control(Control::Pong, &payload, output),
            Frame::Close(Close::Plain) => self.write_control(Control::Close, &[], output),
            Frame::Close(Close::Coded { code, reason }) => {
                let reason = &reason[..reason.floor_char_boundary(MAX_CONTROL_PAYLOAD - 2)];
                let payload = [&code.to_be_bytes(), reason.as_bytes()].concat();
                self.write_control(Control::Close, &payload, output);
            }
            Frame::Close(Close::Abrupt) | Frame::HalfClose | Frame::Nudge | Frame::Terms(_) => {}
        }
    }
}

#[cold]
fn control_frame(kind: Control, payload: Vec<u8>) -> Result<Frame, Reason> {
    Ok(match (kind, &payload[..]) {
        (Control::Ping, _) => Frame::Ping(payload.into()),
        (Control::Pong, _) => Frame::Pong(payload.into()),
        (Control::Close, []) => Frame::Close(Close::Plain),
        (Control::Close, [high, low, reason @ ..]) => Frame::Close(Close::Coded {
            code: u16::from_be_bytes([*high, *low]),
            reason: str::from_utf8(reason).map_err(|_| Reason::InvalidPayload)?.to_owned(),
        }),
        _ => return Err(Reason::Malformed),
    })
}

/// Masking and unmasking are the same operation. By words, the compiler vectorizes it.
fn append_masked(output: &mut Vec<u8>, payload: &[u8], mask: Option<[u8; 4]>) {
    let start = output.len();
    output.extend_from_slice(payload);
    let Some(mask) = mask else { return };
    let (words, tail) = output[start..].as_chunks_mut::<4>();
    for word in words {
        *word = (u32::from_ne_bytes(*word) ^ u32::from_ne_bytes(mask)).to_ne_bytes();
    }
    for (byte, key) in tail.iter_mut().zip(mask) {
        *byte ^= key;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Feeds the bytes `step` at a time, as a socket would.
    fn decode(role: Role, bytes: &[u8], step: usize) -> Result<Vec<Frame>, Reason> {
        let mut framing = WebSocket::new(role, 100_000, None);
        let (mut frames, mut unread) = (Vec::new(), Vec::new());
        for chunk in bytes.chunks(step) {
            unread.extend_from_slice(chunk);
            let mut rest = &unread[..];
            while let Some(frame) = framing.decode(&mut rest)? {
                frames.push(frame);
            }
            unread = rest.to_vec();
        }
        Ok(frames)
    }

    #[test]
    fn frames_survive_any_cut() {
        let counting = |length| (0..length).map(|n| n as u8).collect::<Vec<_>>();
        let mut frames: Vec<_> =
            [0, 1, 125, 126, 65_536].map(|n| Frame::Data(Message::binary(counting(n)))).into();
        frames.extend([
            Frame::Data(Message::text("héllo")),
            Frame::Ping("p".into()),
            Frame::Pong("".into()),
            Frame::Close(Close::Coded { code: 4400, reason: "kicked".into() }),
        ]);
        for (writer, reader) in [(Role::Client, Role::Server), (Role::Server, Role::Client)] {
            let mut bytes = Vec::new();
            for frame in &frames {
                WebSocket::new(writer, 0, None).encode(frame.clone(), &mut bytes);
            }
            for step in [1, 3, 7, 1000, bytes.len()] {
                assert_eq!(decode(reader, &bytes, step).as_ref(), Ok(&frames), "step {step}");
            }
        }
    }

    #[test]
    fn a_ping_may_come_between_fragments() {
        let frames = decode(Role::Client, b"\x01\x03Hel\x89\x00\x00\x00\x80\x02lo", 100);
        assert_eq!(frames, Ok(vec![Frame::Ping("".into()), Frame::Data(Message::text("Hello"))]));
    }

    #[test]
    fn refuses_what_the_rfc_forbids() {
        for (fault, bytes) in [
            ("reserved bit", &b"\xc1\x00"[..]),
            ("reserved opcode", b"\x83\x00"),
            ("masked by a server", b"\x81\x80abcd"),
            ("stray continuation", b"\x80\x00"),
            ("message within a message", b"\x01\x00\x81\x00"),
            ("fragmented ping", b"\x09\x00"),
            ("long ping", b"\x89\x7e\x00\x7e"),
            ("half a close code", b"\x88\x01\x03"),
        ] {
            assert_eq!(decode(Role::Client, bytes, 100), Err(Reason::Malformed), "{fault}");
        }
    }

    #[test]
    fn refuses_an_oversized_message_by_its_header() {
        let header = b"\x82\x7f\xff\xff\xff\xff\xff\xff\xff\xff";
        assert_eq!(decode(Role::Client, header, 100), Err(Reason::MessageTooLarge));
    }
}

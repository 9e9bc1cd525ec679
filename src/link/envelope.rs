//! The packet that carries sessions: a number, an ack, and pieces of any channels.

use std::time::Duration;

use bytes::Bytes;

use super::{
    ChannelId,
    item::Kind,
    wire::{Reader, Writer, width},
};

/// Every carrier takes a packet of this size. A browser's datagrams may hold no more.
pub const SMALLEST_PACKET: usize = 1024;
/// A TLS record's worth. No carrier is sent a larger packet.
pub const LARGEST_PACKET: usize = 16_000;
/// A fragment and its headers fit the smallest packet, so it can be resent on any later carrier.
pub const FRAGMENT: usize = 1000;

/// Set in an envelope's first byte. A greeting has its version there.
const ENVELOPE: u8 = 0x80;
const AWAY: u8 = 0x08;
const HAS_ACK: u8 = 0x04;
const URGENCY: u8 = 0x03;

const KIND: u8 = 0x1f;
const MORE: u8 = 0x20;
/// The piece runs to the end of the packet, and so states no length.
const LAST: u8 = 0x40;
/// A tag from here up starts a control piece. Its content is counted, so it can be skipped.
const CONTROL: u8 = 0x80;
const CREDIT: u8 = CONTROL;

/// How soon the sender wants to hear that a packet arrived.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Urgency {
    /// A bare ack or a copy: it draws an ack only if it brings a new fragment.
    Unasked = 0,
    /// The ack may wait for a packet that is going anyway.
    Lazy = 1,
    Prompt = 2,
    Immediate = 3,
}

/// Which packets have arrived. A hole in it is the gap report.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ack {
    pub largest: u64,
    /// Since `largest` arrived.
    pub delay: Duration,
    /// Bit `n` stands for packet `largest - 1 - n`. The highest set bit only marks the end.
    pub earlier: u128,
}

impl Ack {
    pub fn smallest(&self) -> u64 {
        self.largest.saturating_sub(self.earlier.ilog2().into())
    }

    pub fn covers(&self, packet: u64) -> bool {
        packet == self.largest
            || (self.smallest()..self.largest).contains(&packet)
                && self.earlier >> (self.largest - 1 - packet) & 1 == 1
    }

    pub fn size(&self) -> usize {
        width(self.largest) + width(self.delay.as_millis() + 1) + width(self.earlier)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    pub number: u64,
    pub urgency: Urgency,
    pub ack: Option<Ack>,
    /// The sender is keeping its sessions' frames back, since it gets no answer.
    pub is_away: bool,
}

/// Part or all of an item.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fragment<B> {
    pub kind: Kind,
    /// The item goes on in the next fragment.
    pub more: bool,
    pub bytes: B,
}

impl<B: AsRef<[u8]>> Fragment<B> {
    pub fn borrowed(&self) -> Fragment<&[u8]> {
        Fragment { kind: self.kind, more: self.more, bytes: self.bytes.as_ref() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Piece<'a> {
    Fragment {
        channel: ChannelId,
        sequence: u64,
        fragment: Fragment<&'a [u8]>,
    },
    /// The peer may send the fragments numbered below `limit`.
    Credit {
        channel: ChannelId,
        limit: u64,
    },
}

/// The most bytes that a piece takes.
pub fn piece_size(channel: ChannelId, number: u64, payload: usize) -> usize {
    1 + width(channel.0) + width(number) + width(payload as u64) + payload
}

pub fn is_envelope(packet: &[u8]) -> bool {
    packet.first().is_some_and(|first| first & ENVELOPE != 0)
}

/// `size` is a hint, which saves growing the buffer.
pub fn encode<'a>(header: &Header, pieces: impl Iterator<Item = Piece<'a>>, size: usize) -> Bytes {
    let mut out = Vec::with_capacity(size);
    let flags = (u8::from(header.is_away) * AWAY) | (u8::from(header.ack.is_some()) * HAS_ACK);
    out.push(ENVELOPE | flags | header.urgency as u8);
    out.put_number(header.number);
    if let Some(ack) = header.ack {
        out.put_number(ack.largest);
        out.put_duration(ack.delay);
        out.put_number(ack.earlier);
    }
    let mut pieces = pieces.peekable();
    while let Some(piece) = pieces.next() {
        match piece {
            Piece::Credit { channel, limit } => {
                out.extend([CREDIT, (width(channel.0) + width(limit)) as u8]);
                out.put_number(channel.0);
                out.put_number(limit);
            }
            Piece::Fragment { channel, sequence, fragment } => {
                let is_last = pieces.peek().is_none();
                let flags = (u8::from(fragment.more) * MORE) | (u8::from(is_last) * LAST);
                out.push(fragment.kind as u8 | flags);
                out.put_number(channel.0);
                out.put_number(sequence);
                if is_last {
                    out.extend_from_slice(fragment.bytes);
                } else {
                    out.put_counted(fragment.bytes);
                }
            }
        }
    }
    out.into()
}

/// Checks the whole packet first, since one that is acked must not be taken in part.
pub fn decode(packet: &[u8]) -> Option<(Header, impl Iterator<Item = Piece<'_>>)> {
    let mut reader = Reader(packet);
    let header = read_header(&mut reader)?;
    let mut check = reader.clone();
    while !check.is_empty() {
        read_piece(&mut check)?;
    }
    Some((header, std::iter::from_fn(move || read_piece(&mut reader)).flatten()))
}

fn read_header(reader: &mut Reader) -> Option<Header> {
    let flags = reader.byte().filter(|flags| flags & !(AWAY | HAS_ACK | URGENCY) == ENVELOPE)?;
    let urgencies = [Urgency::Unasked, Urgency::Lazy, Urgency::Prompt, Urgency::Immediate];
    let urgency = urgencies[usize::from(flags & URGENCY)];
    let is_away = flags & AWAY != 0;
    let mut header = Header { number: reader.number()?, urgency, ack: None, is_away };
    if flags & HAS_ACK != 0 {
        let (largest, delay) = (reader.number()?, reader.duration()?);
        header.ack = Some(Ack { largest, delay, earlier: reader.bits().filter(|&bits| bits > 0)? });
    }
    Some(header)
}

/// The inner `None` stands for a control piece of an unknown type.
fn read_piece<'a>(reader: &mut Reader<'a>) -> Option<Option<Piece<'a>>> {
    let tag = reader.byte()?;
    if tag >= CONTROL {
        let mut content = Reader(reader.counted()?);
        if tag != CREDIT {
            return Some(None);
        }
        let (channel, limit) = (ChannelId(content.number()?), content.number()?);
        return Some(Some(Piece::Credit { channel, limit }));
    }
    let (channel, sequence) = (ChannelId(reader.number()?), reader.number()?);
    let bytes = if tag & LAST == 0 { reader.counted()? } else { reader.rest() };
    let fragment = Fragment { kind: Kind::from_code(tag & KIND), more: tag & MORE != 0, bytes };
    (bytes.len() <= FRAGMENT).then_some(Some(Piece::Fragment { channel, sequence, fragment }))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The example in docs/link.md.
    #[test]
    fn a_message_costs_nine_bytes() {
        let ack = Ack { largest: 6, delay: Duration::from_millis(40), earlier: 0b110 };
        let header = Header { number: 300, urgency: Urgency::Lazy, ack: Some(ack), is_away: false };
        let fragment = Fragment { kind: Kind::Text, more: false, bytes: &b"hi"[..] };
        let piece = Piece::Fragment { channel: ChannelId(2), sequence: 5, fragment };
        let packet = encode(&header, [piece].into_iter(), 0);
        assert_eq!(packet, &b"\x85\xac\x02\x06\x28\x06\x40\x02\x05hi"[..]);

        let (decoded, pieces) = decode(&packet).unwrap();
        assert_eq!((decoded, pieces.collect()), (header, vec![piece]));
        assert_eq!([3, 4, 5, 6, 7].map(|n| ack.covers(n)), [false, true, false, true, false]);
    }

    #[test]
    fn an_unknown_control_piece_is_skipped() {
        let (_, pieces) = decode(b"\x81\x00\xf3\x03new\x80\x03\x02\x09+").unwrap();
        assert!(pieces.eq([Piece::Credit { channel: ChannelId(2), limit: 9 }]));
    }

    #[test]
    fn a_packet_with_one_bad_piece_is_refused_whole() {
        assert!(decode(b"\x81\x00\x00\x00\x00\x01a").is_some());
        assert!(decode(b"\x81\x00\x00\x00\x00\x01a\x00\x00\x01\x05b").is_none());
    }
}

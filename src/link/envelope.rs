//! The packet that carries sessions: a number, an ack, and pieces of any channels.

use std::time::Duration;

use bytes::Bytes;

use super::{
    item::Kind,
    wire::{Reader, Writer, width},
};

/// Every carrier takes a packet of this size. A browser's datagrams may hold no more.
pub const MIN_PACKET: usize = 1024;
/// A TLS record's worth. No carrier is sent a larger packet.
pub const MAX_PACKET: usize = 16_000;
/// A fragment and its headers fit the smallest packet, so it can be resent on any later carrier.
pub const FRAGMENT: usize = 1000;

/// The credit, in fragments, that a reader who keeps up grants: 1 MB of full ones.
pub const WINDOW: u64 = 1024;
/// About what IP, UDP, QUIC and an envelope's header add to its body on the wire.
pub const OVERHEAD: usize = 64;
/// The most by which a parity packet is longer than the longest body in its group.
pub const PARITY_HEADERS: usize = 22;
/// The most by which a piece of padding is longer than its zeros.
pub const PADDING_HEADERS: usize = 3;

/// Set in an envelope's first byte. A greeting has its version there.
const ENVELOPE: u8 = 0x80;
const BEHIND: u8 = 0x40;
const PAIRED: u8 = 0x20;
const IN_GROUP: u8 = 0x10;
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
const PARITY: u8 = CONTROL + 1;
/// These two belong to the header, and come before any other piece.
const REBUILT: u8 = CONTROL + 2;
const BOTTLENECK: u8 = CONTROL + 3;
const PADDING: u8 = CONTROL + 4;

/// Names a session within its link. The edge counts them up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ChannelId(pub(super) u64);

/// How soon the sender wants to hear that a packet arrived.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Urgency {
    /// A bare ack, a copy or parity: it draws an ack only if it brings a new fragment.
    #[default]
    Unasked = 0,
    /// The ack may wait for a packet that is going anyway.
    Lazy = 1,
    Prompt = 2,
    Immediate = 3,
}

impl Urgency {
    /// The longest that the receiver keeps its ack back.
    pub const fn ack_delay(self) -> Duration {
        Duration::from_millis(match self {
            // Long enough for the next message of a game that ticks ten times a second to carry it.
            Urgency::Lazy => 120,
            // Long enough for a quick reply to carry it, and for the copies of a packet to share it.
            Urgency::Prompt | Urgency::Unasked => 10,
            Urgency::Immediate => 0,
        })
    }
}

/// Which packets have arrived. A hole in it is the gap report.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ack {
    pub largest: u64,
    /// Since `largest` arrived.
    pub delay: Duration,
    /// Bit `n` stands for packet `largest - 1 - n`. The highest set bit only marks the end.
    pub earlier: u128,
    /// Bit `n` says that the same packet did not arrive, and was rebuilt from parity.
    pub rebuilt: u128,
}

impl Ack {
    pub fn smallest(&self) -> u64 {
        self.largest.saturating_sub(self.earlier.ilog2().into())
    }

    pub fn covers(&self, packet: u64) -> bool {
        packet == self.largest || self.is_set(self.earlier, packet)
    }

    pub fn has_rebuilt(&self, packet: u64) -> bool {
        self.is_set(self.rebuilt, packet)
    }

    fn is_set(&self, bits: u128, packet: u64) -> bool {
        (self.smallest()..self.largest).contains(&packet)
            && bits >> (self.largest - 1 - packet) & 1 == 1
    }

    fn size(&self) -> usize {
        let rebuilt = if self.rebuilt == 0 { 0 } else { 2 + width(self.rebuilt) };
        width(self.largest) + width(self.delay.as_millis() + 1) + width(self.earlier) + rebuilt
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Header {
    pub number: u64,
    pub urgency: Urgency,
    pub ack: Option<Ack>,
    /// The rate of the narrowest link towards the sender of this packet, in bytes a second.
    pub bottleneck: Option<u64>,
    /// The sender is keeping its sessions' frames back, since it gets no answer.
    pub is_away: bool,
    /// The sender has data that it cannot get through this carrier.
    pub is_behind: bool,
    /// The packet was sent right behind the one before it.
    pub is_paired: bool,
    /// Parity may follow, for which the receiver needs this packet's body.
    pub is_in_group: bool,
}

impl Header {
    /// The most bytes that it takes.
    pub fn size(&self) -> usize {
        let bottleneck = self.bottleneck.map_or(0, |rate| 2 + width(rate));
        1 + width(self.number) + self.ack.map_or(0, |ack| ack.size()) + bottleneck
    }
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
    Parity(Parity<'a>),
    /// This many zeros, which only make the packet longer.
    Padding(usize),
}

/// One parity symbol for a group of packets: bit `n` of `members` stands for packet `first + n`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Parity<'a> {
    pub first: u64,
    pub members: u64,
    pub index: u8,
    pub symbol: &'a [u8],
}

impl Parity<'_> {
    /// The bytes that it takes as a piece.
    pub fn size(&self) -> usize {
        1 + width(self.content_size() as u64) + self.content_size()
    }

    fn content_size(&self) -> usize {
        width(self.first) + width(self.members) + 1 + self.symbol.len()
    }
}

/// The pieces that follow a header. All of them are well formed.
#[derive(Clone, Copy, Debug)]
pub struct Body<'a>(pub &'a [u8]);

impl<'a> Body<'a> {
    /// Checks every piece first, since a packet that is acked must not be taken in part.
    pub fn check(bytes: &'a [u8]) -> Option<Self> {
        let mut reader = Reader(bytes);
        while !reader.is_empty() {
            read_piece(&mut reader)?;
        }
        Some(Self(bytes))
    }

    pub fn pieces(self) -> impl Iterator<Item = Piece<'a>> {
        let mut reader = Reader(self.0);
        std::iter::from_fn(move || read_piece(&mut reader)).flatten()
    }
}

/// The most bytes that a piece takes.
pub fn piece_size(channel: ChannelId, number: u64, payload: usize) -> usize {
    1 + width(channel.0) + width(number) + width(payload as u64) + payload
}

#[cfg(feature = "server")]
pub fn is_envelope(packet: &[u8]) -> bool {
    packet.first().is_some_and(|first| first & ENVELOPE != 0)
}

/// Gives the packet, and the part of it that is its body. `body_size` saves growing the buffer.
pub fn encode<'a>(
    header: &Header,
    pieces: impl Iterator<Item = Piece<'a>>,
    body_size: usize,
) -> (Bytes, Bytes) {
    let mut out = Vec::with_capacity(header.size() + body_size);
    put_header(&mut out, header);
    let body_start = out.len();
    let mut pieces = pieces.peekable();
    while let Some(piece) = pieces.next() {
        match piece {
            Piece::Credit { channel, limit } => {
                out.extend([CREDIT, (width(channel.0) + width(limit)) as u8]);
                out.put_number(channel.0);
                out.put_number(limit);
            }
            Piece::Parity(parity) => {
                out.push(PARITY);
                out.put_number(parity.content_size() as u64);
                out.put_number(parity.first);
                out.put_number(parity.members);
                out.push(parity.index);
                out.extend_from_slice(parity.symbol);
            }
            Piece::Padding(length) => {
                out.push(PADDING);
                out.put_number(length as u64);
                out.resize(out.len() + length, 0);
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
    let packet = Bytes::from(out);
    let body = packet.slice(body_start..);
    (packet, body)
}

fn put_header(out: &mut Vec<u8>, header: &Header) {
    let flags = [
        (header.is_behind, BEHIND),
        (header.is_paired, PAIRED),
        (header.is_in_group, IN_GROUP),
        (header.is_away, AWAY),
        (header.ack.is_some(), HAS_ACK),
    ];
    let flags: u8 = flags.into_iter().map(|(is_set, flag)| u8::from(is_set) * flag).sum();
    out.push(ENVELOPE | flags | header.urgency as u8);
    out.put_number(header.number);
    if let Some(ack) = header.ack {
        out.put_number(ack.largest);
        out.put_duration(ack.delay);
        out.put_number(ack.earlier);
        if ack.rebuilt != 0 {
            out.extend([REBUILT, width(ack.rebuilt) as u8]);
            out.put_number(ack.rebuilt);
        }
    }
    if let Some(rate) = header.bottleneck {
        out.extend([BOTTLENECK, width(rate) as u8]);
        out.put_number(rate);
    }
}

pub fn decode(packet: &[u8]) -> Option<(Header, Body<'_>)> {
    let mut reader = Reader(packet);
    Some((read_header(&mut reader)?, Body::check(reader.rest())?))
}

fn read_header(reader: &mut Reader) -> Option<Header> {
    let flags = reader.byte().filter(|flags| flags & ENVELOPE != 0)?;
    let urgencies = [Urgency::Unasked, Urgency::Lazy, Urgency::Prompt, Urgency::Immediate];
    let mut header = Header {
        number: reader.number()?,
        urgency: urgencies[usize::from(flags & URGENCY)],
        ack: None,
        bottleneck: None,
        is_away: flags & AWAY != 0,
        is_behind: flags & BEHIND != 0,
        is_paired: flags & PAIRED != 0,
        is_in_group: flags & IN_GROUP != 0,
    };
    if flags & HAS_ACK != 0 {
        let (largest, delay) = (reader.number()?, reader.duration()?);
        let earlier = reader.bits().filter(|&bits| bits > 0)?;
        let rebuilt = if reader.skip(REBUILT) { Reader(reader.counted()?).bits()? } else { 0 };
        header.ack = Some(Ack { largest, delay, earlier, rebuilt });
    }
    if reader.skip(BOTTLENECK) {
        header.bottleneck = Some(Reader(reader.counted()?).number()?);
    }
    Some(header)
}

/// The inner `None` stands for a control piece of an unknown type.
fn read_piece<'a>(reader: &mut Reader<'a>) -> Option<Option<Piece<'a>>> {
    let tag = reader.byte()?;
    if tag >= CONTROL {
        let mut content = Reader(reader.counted()?);
        return Some(match tag {
            CREDIT => {
                let (channel, limit) = (ChannelId(content.number()?), content.number()?);
                Some(Piece::Credit { channel, limit })
            }
            PARITY => {
                let (first, members, index) =
                    (content.number()?, content.number()?, content.byte()?);
                Some(Piece::Parity(Parity { first, members, index, symbol: content.rest() }))
            }
            PADDING => Some(Piece::Padding(content.rest().len())),
            _ => None,
        });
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
        let ack = Ack { largest: 6, delay: Duration::from_millis(40), earlier: 0b110, rebuilt: 0 };
        let header =
            Header { number: 300, urgency: Urgency::Lazy, ack: Some(ack), ..Header::default() };
        let fragment = Fragment { kind: Kind::Text, more: false, bytes: &b"hi"[..] };
        let piece = Piece::Fragment { channel: ChannelId(2), sequence: 5, fragment };
        let (packet, _) = encode(&header, [piece].into_iter(), 0);
        assert_eq!(packet, &b"\x85\xac\x02\x06\x28\x06\x40\x02\x05hi"[..]);

        let (decoded, body) = decode(&packet).unwrap();
        assert_eq!((decoded, body.pieces().collect()), (header, vec![piece]));
        assert_eq!([3, 4, 5, 6, 7].map(|n| ack.covers(n)), [false, true, false, true, false]);
    }

    #[test]
    fn a_full_header_and_parity_come_through_in_the_size_that_they_state() {
        let ack = Ack { largest: 600, delay: Duration::ZERO, earlier: 0b1010, rebuilt: 0b100 };
        let header = Header {
            ack: Some(ack),
            bottleneck: Some(80_000),
            is_behind: true,
            is_paired: true,
            is_in_group: true,
            ..Header::default()
        };
        let parity = Parity { first: 900, members: 0b1011, index: 2, symbol: &[7; 200] };
        let (packet, sent_body) = encode(&header, [Piece::Parity(parity)].into_iter(), 0);
        assert_eq!(packet.len(), header.size() + parity.size());
        let (decoded, body) = decode(&packet).unwrap();
        assert_eq!((decoded, body.0), (header, &sent_body[..]));
        assert!(body.pieces().eq([Piece::Parity(parity)]));
        assert_eq!([597, 598].map(|number| ack.has_rebuilt(number)), [true, false]);
    }

    #[test]
    fn an_unknown_control_piece_is_skipped() {
        let (_, body) = decode(b"\x81\x00\xf3\x03new\x80\x03\x02\x09+").unwrap();
        assert!(body.pieces().eq([Piece::Credit { channel: ChannelId(2), limit: 9 }]));
    }

    #[test]
    fn a_packet_with_one_bad_piece_is_refused_whole() {
        assert!(decode(b"\x81\x00\x00\x00\x00\x01a").is_some());
        assert!(decode(b"\x81\x00\x00\x00\x00\x01a\x00\x00\x01\x05b").is_none());
    }
}

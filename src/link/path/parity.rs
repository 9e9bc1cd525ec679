//! Parity over a group of packets, by RaptorQ (RFC 6330). Almost any `n` of a group's packets and
//! its parity packets rebuild all `n` of the former.
//!
//! A packet's symbol is the length of its body in two bytes, the body, and zeros up to the group's
//! longest.

use std::collections::VecDeque;

use raptorq::{
    EncodingPacket, ObjectTransmissionInformation, PayloadId, SourceBlockDecoder,
    SourceBlockEncoder,
};

use crate::link::{Features, envelope::Parity};

/// Where this is false, the compiler leaves RaptorQ out.
const IS_BUILT: bool = Features::ALL.contains(Features::PARITY);

/// The most packets in a group, and the most parity packets for one.
pub const MAX_GROUP: usize = 16;
/// A longer body is in no group.
pub const MAX_BODY: usize = 1400;
/// A group's packets have numbers within this distance of its first.
pub const WIDEST_GROUP: u64 = 28;
const LENGTH: usize = size_of::<u16>();
/// The receiver keeps at most this many bodies, and none that is this many packets old.
const MAX_KEPT: usize = 24;
const OLDEST_KEPT: u64 = 64;

/// A parity symbol, after its index.
type Symbol = (usize, Vec<u8>);

/// The packets of a group: bit `n` of `members` stands for packet `first + n`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Group {
    pub first: u64,
    pub members: u64,
}

impl Group {
    pub fn numbers(self) -> impl Iterator<Item = u64> + Clone {
        (0..WIDEST_GROUP).filter(move |n| self.members >> n & 1 == 1).map(move |n| self.first + n)
    }
}

/// The first `count` parity symbols of a group with these bodies.
pub fn encode(bodies: &[impl AsRef<[u8]>], count: usize) -> Vec<Vec<u8>> {
    if !IS_BUILT {
        return Vec::new();
    }
    let size = LENGTH + bodies.iter().map(|body| body.as_ref().len()).max().unwrap_or(0);
    let symbols: Vec<_> = bodies.iter().map(|body| symbol(body.as_ref(), size)).collect();
    let encoder = SourceBlockEncoder::new(0, &layout(bodies.len(), size), &symbols.concat());
    encoder.repair_packets(0, count as u32).into_iter().map(|packet| packet.split().1).collect()
}

fn symbol(body: &[u8], size: usize) -> Vec<u8> {
    let mut symbol = Vec::with_capacity(size);
    symbol.extend((body.len() as u16).to_be_bytes());
    symbol.extend_from_slice(body);
    symbol.resize(size, 0);
    symbol
}

fn layout(symbols: usize, size: usize) -> ObjectTransmissionInformation {
    ObjectTransmissionInformation::new((symbols * size) as u64, size as u16, 1, 1, 1)
}

/// Rebuilds the lost packets of one group at a time. What it cannot rebuild is resent, so it is
/// free to forget anything.
#[derive(Debug, Default)]
pub struct ParityDecoder {
    bodies: VecDeque<(u64, Box<[u8]>)>,
    /// The newest group that parity has come for, with its symbols.
    waiting: Option<(Group, Vec<Symbol>)>,
    /// The groups of the packets below this number are done with.
    floor: u64,
    /// A body or a symbol has come since the last try. Decoding is too slow to repeat for nothing.
    has_news: bool,
}

impl ParityDecoder {
    /// Keeps the body of a packet that belongs to a group.
    pub fn handle_member(&mut self, number: u64, body: &[u8]) {
        if number >= self.floor && body.len() <= MAX_BODY && self.body(number).is_none() {
            if self.bodies.len() == MAX_KEPT {
                self.bodies.pop_front();
            }
            self.bodies.push_back((number, body.into()));
            let is_awaited = |(group, _): &(Group, _)| group.numbers().any(|it| it == number);
            self.has_news |= self.waiting.as_ref().is_some_and(is_awaited);
        }
    }

    pub fn handle_parity(&mut self, Parity { first, members, index, symbol }: Parity) {
        let (group, index) = (Group { first, members }, usize::from(index));
        let is_valid = (1..=MAX_GROUP).contains(&group.numbers().count())
            && (LENGTH..=LENGTH + MAX_BODY).contains(&symbol.len())
            && index < MAX_GROUP;
        if !is_valid || first < self.floor {
            return;
        }
        self.forget_below(first);
        self.waiting.take_if(|(waiting, _)| *waiting != group);
        let (_, symbols) = self.waiting.get_or_insert((group, Vec::new()));
        if symbols.iter().all(|(other, bytes)| *other != index && bytes.len() == symbol.len()) {
            symbols.push((index, symbol.to_vec()));
            self.has_news = true;
        }
    }

    /// Frees what is too old to be of use, now that packet `number` has come.
    pub fn expire(&mut self, number: u64) {
        self.forget_below(number.saturating_sub(OLDEST_KEPT));
    }

    /// The numbers and bodies of the packets that can now be rebuilt.
    pub fn rebuild(&mut self) -> Vec<(u64, Vec<u8>)> {
        let has_news = std::mem::take(&mut self.has_news);
        let (Some((group, symbols)), true) = (&self.waiting, has_news) else { return Vec::new() };
        let group = *group;
        let missing = group.numbers().filter(|&number| self.body(number).is_none()).count();
        let rebuilt = match missing {
            0 => Some(Vec::new()),
            _ if IS_BUILT && missing <= symbols.len() => self.decode(group, symbols),
            _ => None,
        };
        if let (Some(_), Some(last)) = (&rebuilt, group.numbers().last()) {
            self.forget_below(last + 1);
        }
        rebuilt.unwrap_or_default()
    }

    fn decode(&self, group: Group, parity: &[Symbol]) -> Option<Vec<(u64, Vec<u8>)>> {
        let (count, size) = (group.numbers().count(), parity.first()?.1.len());
        let sources = group.numbers().enumerate();
        let sources =
            sources.filter_map(|(id, number)| Some((id, symbol(self.body(number)?, size))));
        let parity = parity.iter().map(|(index, symbol)| (count + index, symbol.clone()));
        let packets = sources.chain(parity);
        let packets =
            packets.map(|(id, bytes)| EncodingPacket::new(PayloadId::new(0, id as u32), bytes));
        let mut decoder = SourceBlockDecoder::new(0, &layout(count, size), (count * size) as u64);
        let block = decoder.decode(packets)?;
        let lost = group.numbers().zip(block.chunks(size));
        lost.filter(|&(number, _)| self.body(number).is_none())
            .map(|(number, symbol)| {
                let (length, rest) = symbol.split_first_chunk()?;
                Some((number, rest.get(..u16::from_be_bytes(*length).into())?.to_vec()))
            })
            .collect()
    }

    fn body(&self, number: u64) -> Option<&[u8]> {
        self.bodies.iter().find(|(kept, _)| *kept == number).map(|(_, body)| &**body)
    }

    fn forget_below(&mut self, floor: u64) {
        self.floor = self.floor.max(floor);
        self.bodies.retain(|(number, _)| *number >= floor);
        self.waiting.take_if(|(group, _)| group.first < floor);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GROUP: Group = Group { first: 10, members: 0b11011 };

    fn parity(index: u8, symbol: &[u8]) -> Parity<'_> {
        Parity { first: GROUP.first, members: GROUP.members, index, symbol }
    }

    #[test]
    fn lost_packets_of_unequal_length_are_rebuilt_once() {
        let bodies = [vec![1; 300], vec![2; 1], vec![3; 299], vec![4; 77]];
        let symbols = encode(&bodies, 3);
        let mut decoder = ParityDecoder::default();
        decoder.handle_member(10, &bodies[0]);
        decoder.handle_parity(parity(0, &symbols[0]));
        decoder.handle_parity(parity(2, &symbols[2]));
        assert_eq!(decoder.rebuild(), []);
        decoder.handle_member(13, &bodies[2]);
        assert_eq!(decoder.rebuild(), [(11, bodies[1].clone()), (14, bodies[3].clone())]);
        decoder.handle_parity(parity(1, &symbols[1]));
        assert_eq!(decoder.rebuild(), []);
        assert!(decoder.bodies.is_empty() && decoder.waiting.is_none());
    }

    #[test]
    fn parity_that_does_not_fit_its_group_rebuilds_nothing() {
        let mut decoder = ParityDecoder::default();
        (0..1000).for_each(|number| decoder.handle_member(number % 14, &[0xff; 500]));
        for (index, length) in [(0, 0), (0, 1), (200, 9), (1, 9), (2, 10), (3, 60_000)] {
            decoder.handle_parity(parity(index, &vec![0x55; length]));
            assert_eq!(decoder.rebuild(), []);
        }
    }
}

//! Counts lost messages that are alike, so that a session's whole backlog makes a few letters.

use std::collections::HashMap;

use serde_json::Value;

use super::letter::DeadLetter;
use crate::message::{Digest, Side};

/// Past this many letters, a message is counted under its player alone.
const MAX_DETAILED: usize = 2048;
/// Past this many, it is only counted.
const MAX_NAMED: usize = 16_384;

#[derive(Default)]
pub(super) struct Tally {
    /// Each letter has its count, and they are in the order of their first messages.
    letters: Vec<(Value, u64)>,
    positions: HashMap<Digest, usize>,
}

impl Tally {
    pub fn is_empty(&self) -> bool {
        self.letters.is_empty()
    }

    pub fn add(&mut self, to: Side, letter: DeadLetter) {
        let vague = DeadLetter { route: "*", id: None, payload: None, ..letter };
        let nameless = DeadLetter { player: None, ..vague };
        for (letter, room) in [(letter, MAX_DETAILED), (vague, MAX_NAMED), (nameless, usize::MAX)] {
            let likeness = likeness(to, &letter);
            if let Some(&position) = self.positions.get(&likeness) {
                self.letters[position].1 += 1;
                return;
            }
            if self.letters.len() < room {
                let mut json = letter.to_json();
                json["to"] = label(to).into();
                self.positions.insert(likeness, self.letters.len());
                self.letters.push((json, 1));
                return;
            }
        }
    }

    pub fn into_letters(self) -> impl Iterator<Item = Value> {
        self.letters.into_iter().map(|(mut json, count)| {
            json["count"] = count.into();
            json
        })
    }
}

fn likeness(to: Side, letter: &DeadLetter) -> Digest {
    let DeadLetter { player, route, id, reason, outcome, payload, .. } = letter;
    let names = [label(to), route, id.unwrap_or_default(), reason, outcome.label()];
    let others = [player.as_ref().map(Digest::as_ref), *payload].map(Option::unwrap_or_default);
    Digest::of(names.map(str::as_bytes).into_iter().chain(others))
}

fn label(side: Side) -> &'static str {
    match side {
        Side::Client => "client",
        Side::Server => "server",
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::message::Outcome;

    #[test]
    fn a_flood_makes_a_bounded_number_of_letters_that_count_all_of_it() {
        let (mut tally, flood) = (Tally::default(), 2 * MAX_NAMED);
        for name in (0..flood).map(|number| number.to_string()) {
            let letter = DeadLetter {
                player: Some(Digest::of([&name])),
                address: None,
                route: &name,
                http_label: None,
                id: None,
                reason: "overloaded",
                outcome: Outcome::NotExecuted,
                elapsed: Duration::ZERO,
                tries: 0,
                payload: None,
            };
            tally.add(Side::Server, letter);
        }
        let letters: Vec<_> = tally.into_letters().collect();
        assert_eq!(letters.len(), MAX_NAMED + 1);
        let counts = letters.iter().map(|letter| letter["count"].as_u64().unwrap());
        assert_eq!(counts.sum::<u64>(), flood as u64);
    }
}

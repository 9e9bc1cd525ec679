//! The table of the routes that clients use. Clients choose the names, so its size is bounded.

use std::{cell::Cell, cmp::Reverse, hash::Hash, net::IpAddr, sync::Arc};

use foldhash::{HashMap, HashMapExt};
use parking_lot::Mutex;
use serde::Serialize;

use super::figures::{Figures, Summary};
use crate::limits::{Charge, Memory};

const MAX_ROUTES: usize = 1000;
const MIN_ROUTES: usize = 64;
/// The table may take one of this many parts of `memory`.
const MEMORY_PART: usize = 64;
/// What a row takes, with its name and its place in the table.
const ROW_BYTES: usize = size_of::<Figures>() + 320;
/// A segment of a path that has this many values among routes that are otherwise equal is an id.
const MAX_SIBLINGS: usize = 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Transport {
    Message,
    Http,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Name {
    pub transport: Transport,
    pub text: String,
}

/// Who was the first to use a name.
#[derive(Clone, Copy)]
pub(super) struct Introducer {
    pub network: IpAddr,
    pub client: u64,
}

pub(super) type SharedFigures = Arc<Mutex<Figures>>;

struct Row {
    figures: SharedFigures,
    introducer: Introducer,
    /// Later rows have higher numbers.
    number: u64,
    /// It stands for paths that differ in one segment, which did not look like an id by itself.
    is_merged: bool,
    /// Another client has used it too, so it is no player's own path and keeps its name.
    is_shared: Cell<bool>,
}

pub(super) struct Routes {
    /// There is one table for each [`Transport`].
    rows: [HashMap<Box<str>, Row>; 2],
    evicted: Option<Figures>,
    last_number: u64,
    has_merged_rows: bool,
    memory: Arc<Memory>,
    charge: Charge,
}

impl Routes {
    pub fn new(memory: &Arc<Memory>) -> Self {
        Self {
            rows: Default::default(),
            evicted: None,
            last_number: 0,
            has_merged_rows: false,
            memory: memory.clone(),
            charge: memory.charge_shared(0),
        }
    }

    /// Counts a request, and returns the figures of its route.
    pub fn note_request(
        &mut self,
        transport: Transport,
        name: &str,
        introducer: Introducer,
        second: u64,
    ) -> SharedFigures {
        let figures = match self.find(transport, name) {
            Some(row) => {
                row.is_shared.update(|it| it || row.introducer.client != introducer.client);
                row.figures.clone()
            }
            None => self.add(transport, name, introducer, second),
        };
        figures.lock().note_request(second);
        figures
    }

    pub fn summaries(&mut self, second: u64) -> Vec<(Option<Name>, Summary)> {
        self.merge_siblings(second);
        let named = self.iter().map(|(transport, text, row)| {
            (Some(Name { transport, text: text.into() }), row.figures.lock().summarize(second))
        });
        let mut summaries: Vec<_> = named.collect();
        summaries.extend(self.evicted.as_mut().map(|figures| (None, figures.summarize(second))));
        summaries
    }

    fn find(&self, transport: Transport, name: &str) -> Option<&Row> {
        let rows = &self.rows[transport as usize];
        rows.get(name).or_else(|| {
            if transport != Transport::Http || !self.has_merged_rows {
                return None;
            }
            patterns(name).find_map(|pattern| rows.get(&*pattern).filter(|row| row.is_merged))
        })
    }

    fn add(
        &mut self,
        transport: Transport,
        name: &str,
        introducer: Introducer,
        second: u64,
    ) -> SharedFigures {
        let limit = (self.memory.limit() / MEMORY_PART / ROW_BYTES).clamp(MIN_ROUTES, MAX_ROUTES);
        if self.len() >= limit {
            self.merge_siblings(second);
            // Many rows go at once, so that a flood of names pays for the sorting only now and then.
            self.evict(self.len().saturating_sub(limit - limit / 4), limit, second);
        }
        let figures = Arc::new(Mutex::new(Figures::new(second)));
        self.last_number += 1;
        let row = Row {
            figures: figures.clone(),
            introducer,
            number: self.last_number,
            is_merged: false,
            is_shared: Cell::new(false),
        };
        self.rows[transport as usize].insert(name.into(), row);
        self.charge.set(self.len() * ROW_BYTES);
        figures
    }

    /// The rows of an address or a client that has introduced over a quarter of the table go first,
    /// however busy it keeps them. After that the least used go, and of those the newest.
    fn evict(&mut self, count: usize, limit: usize, second: u64) {
        let by_network = tally(self.iter().map(|(.., row)| row.introducer.network));
        let by_client = tally(self.iter().map(|(.., row)| row.introducer.client));
        let rank = |row: &Row| {
            let Introducer { network, client } = row.introducer;
            let excess = [by_network[&network], by_client[&client]]
                .map(|held| Reverse(held.saturating_sub(limit / 4)));
            (excess, row.figures.lock().counts.requests, Reverse(row.number))
        };
        let mut ranked: Vec<_> = self.iter().map(|(.., row)| (rank(row), row.number)).collect();
        ranked.sort_unstable();
        let leaving = tally(ranked.iter().take(count).map(|(_, number)| *number));
        for rows in &mut self.rows {
            for (_, row) in rows.extract_if(|_, row| leaving.contains_key(&row.number)) {
                let evicted = self.evicted.get_or_insert_with(|| Figures::new(second));
                evicted.absorb(&mut row.figures.lock(), second);
            }
        }
    }

    /// Collapses ids that look like words, such as the names in `/players/ann/inventory`.
    fn merge_siblings(&mut self, second: u64) {
        let rows = &mut self.rows[Transport::Http as usize];
        let siblings = tally(
            rows.iter()
                .filter(|(_, row)| !row.is_shared.get())
                .flat_map(|(name, _)| patterns(name)),
        );
        let mut crowded: Vec<_> = siblings.into_iter().filter(|it| it.1 >= MAX_SIBLINGS).collect();
        crowded.sort_unstable_by(|a, b| b.1.cmp(&a.1).then_with(|| a.0.cmp(&b.0)));
        for (pattern, _) in crowded {
            let is_member = |name: &str, row: &Row| {
                name == pattern || !row.is_shared.get() && patterns(name).any(|it| it == pattern)
            };
            let mut members: Vec<_> = rows.extract_if(|name, row| is_member(name, row)).collect();
            members.sort_unstable_by_key(|(_, row)| Reverse(row.number));
            let Some((_, oldest)) = members.pop() else { continue };
            for (_, member) in members {
                oldest.figures.lock().absorb(&mut member.figures.lock(), second);
            }
            rows.insert(pattern.into(), Row { is_merged: true, ..oldest });
            self.has_merged_rows = true;
        }
    }

    fn iter(&self) -> impl Iterator<Item = (Transport, &str, &Row)> {
        let tables = [Transport::Message, Transport::Http].into_iter().zip(&self.rows);
        tables.flat_map(|(kind, rows)| rows.iter().map(move |(name, row)| (kind, &**name, row)))
    }

    fn len(&self) -> usize {
        self.rows.iter().map(HashMap::len).sum()
    }
}

/// The name with `*` for each segment in turn that may be an id. That is one which follows the name
/// of a collection, such as `players`, or stands between two others.
fn patterns(name: &str) -> impl Iterator<Item = String> {
    // Deeper segments are left alone, or a flood of long paths would be costly.
    name.match_indices('/').skip(1).take(5).filter_map(move |(slash, _)| {
        let (before, rest) = name.split_at(slash + 1);
        let (segment, after) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        let may_be_id = segment != "*" && (before.ends_with("s/") || !after.is_empty());
        may_be_id.then(|| format!("{before}*{after}"))
    })
}

fn tally<K: Eq + Hash>(keys: impl Iterator<Item = K>) -> HashMap<K, usize> {
    let mut counts = HashMap::new();
    for key in keys {
        *counts.entry(key).or_default() += 1;
    }
    counts
}

#[cfg(test)]
mod tests {
    use super::*;

    fn note(routes: &mut Routes, name: &str, host: u8, client: u64) {
        let introducer = Introducer { network: [192, 0, 2, host].into(), client };
        routes.note_request(Transport::Http, name, introducer, 0);
    }

    fn requests(routes: &mut Routes) -> HashMap<String, u64> {
        let named = |(name, summary): (Option<Name>, Summary)| {
            (name.map(|name| name.text).unwrap_or_default(), summary.counts.requests)
        };
        routes.summaries(0).into_iter().map(named).collect()
    }

    #[test]
    fn a_flood_of_names_pushes_out_only_its_own() {
        // The flood comes from one client, from one address, or from everywhere.
        type HostClientAndTimes = fn(u64) -> (u8, u64, usize);
        let sources: [HostClientAndTimes; 3] =
            [|_| (1, 2, 3), |n| (2, 2 + n, 3), |n| (n as u8, 2 + n, 1)];
        for source in sources {
            let memory = Memory::new(1 << 30);
            let mut routes = Routes::new(&memory);
            let mut sent = 0;
            for number in 0..10_000 {
                if number % 100 == 0 {
                    note(&mut routes, &format!("POST /real{number}"), 1, 1);
                    note(&mut routes, &format!("POST /real{number}"), 1, 1);
                }
                let (host, client, times) = source(number);
                for _ in 0..times {
                    note(&mut routes, &format!("POST /junk{number}"), host, client);
                    sent += 1;
                }
            }
            let table = requests(&mut routes);
            assert_eq!(table.keys().filter(|name| name.contains("real")).count(), 100);
            assert_eq!(table.values().sum::<u64>(), sent + 200);
            assert!(table.len() <= MAX_ROUTES + 1);
            assert_eq!(memory.used(), (table.len() - 1) * ROW_BYTES);
        }
    }

    #[test]
    fn a_segment_with_many_values_is_an_id_unless_it_names_the_action() {
        let mut routes = Routes::new(&Memory::new(1 << 30));
        for client in [7, 8] {
            note(&mut routes, "GET /guilds/search", 1, client);
        }
        for round in 0..2 {
            for name in (b'a'..=b'z').map(char::from) {
                for path in ["/players/NAME/bag", "/guilds/NAME", "/rpc/NAME"] {
                    note(
                        &mut routes,
                        &format!("GET {}", path.replace("NAME", &name.to_string())),
                        1,
                        1,
                    );
                }
            }
            let table = requests(&mut routes);
            let merged = [table["GET /players/*/bag"], table["GET /guilds/*"]];
            assert_eq!((merged, table.len()), ([26 * (round + 1); 2], 3 + 26));
        }
    }
}

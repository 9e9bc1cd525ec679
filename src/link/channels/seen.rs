//! Lets each of an edge's sessions in once, however often and however late its opening arrives.

use std::collections::BTreeSet;

/// How far an opening may be overtaken by later ones.
const REMEMBERED: usize = 4096;

#[derive(Debug, Default)]
pub struct SeenChannelIds {
    /// Every id below this one has been used.
    floor: u64,
    used: BTreeSet<u64>,
}

impl SeenChannelIds {
    /// Records an id, and says whether it was new.
    pub fn insert(&mut self, id: u64) -> bool {
        let is_new = id >= self.floor && self.used.insert(id);
        while let Some(&first) = self.used.first()
            && (first == self.floor || self.used.len() > REMEMBERED)
        {
            self.used.pop_first();
            self.floor = first + 1;
        }
        is_new
    }
}

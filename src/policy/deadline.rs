//! Picks the deadline that a machine has to be woken for.

use web_time::Instant;

pub fn earliest(deadlines: impl IntoIterator<Item = Option<Instant>>) -> Option<Instant> {
    deadlines.into_iter().flatten().min()
}

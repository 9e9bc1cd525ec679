//! Runs each target briefly with no fuzzer, so that the targets and their findings stay alive.

use std::panic::catch_unwind;

use rand::{RngExt, SeedableRng, rngs::SmallRng, seq::IndexedRandom};

use crate::{TARGETS, Target};

const DAMAGED_COPIES: usize = 1500;

#[test]
fn no_seed_shows_a_fault_whole_or_damaged() {
    let mut faults = Vec::new();
    for Target { name, check, seeds } in TARGETS {
        let (seeds, mut rng) = (seeds(), SmallRng::seed_from_u64(1));
        let copies = (0..DAMAGED_COPIES).map(|_| damaged(&seeds, &mut rng));
        let mut inputs = seeds.iter().cloned().chain(copies);
        let fault = inputs.find(|input| catch_unwind(|| check(input)).is_err());
        faults.extend(fault.map(|input| format!("{name}: b\"{}\"", input.escape_ascii())));
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

fn damaged(seeds: &[Vec<u8>], rng: &mut SmallRng) -> Vec<u8> {
    let seed = seeds.choose(rng).unwrap();
    let mut bytes = seed.clone();
    for _ in 0..rng.random_range(1..3.min(seed.len()).max(2)) {
        let at = rng.random_range(0..bytes.len());
        let byte = if rng.random() { *seed.choose(rng).unwrap() } else { rng.random() };
        match rng.random_range(0..4) {
            0 => bytes.insert(at, byte),
            1 => _ = bytes.remove(at),
            _ => bytes[at] = byte,
        }
    }
    bytes
}

//! The pure machines in a seeded simulator. `SIM_SEEDS=100000` tries more seeds, and `SIM_SEED=7`
//! replays one.

mod hold;
mod link;
mod network;
mod promises;
mod world;

use std::panic::{AssertUnwindSafe, catch_unwind};

/// Runs a test under each seed, and names the one that fails.
fn for_each_seed(usual_count: u64, test: impl Fn(u64)) {
    let number = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().expect(name));
    let count = number("SIM_SEEDS").unwrap_or(usual_count);
    for seed in number("SIM_SEED").map_or(0..count, |seed| seed..seed + 1) {
        let has_passed = catch_unwind(AssertUnwindSafe(|| test(seed))).is_ok();
        assert!(has_passed, "to replay this failure, set SIM_SEED={seed}");
    }
}

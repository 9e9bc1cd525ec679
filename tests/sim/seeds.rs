//! Runs a test under many seeds, on all cores. `SIM_SEEDS` is how many, and `SIM_SEED` the first.
//! With `SIM_SEED` alone, that one seed is replayed and tells its story.

use std::{
    num::NonZero,
    ops::Range,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{LazyLock, Mutex},
    thread,
};

/// Enough to tell one fault from several.
const MAX_FAILURES: usize = 20;

pub static IS_REPLAY: LazyLock<bool> = LazyLock::new(|| seeds(0).count() == 1);

/// Prints a line of the story.
macro_rules! tell {
    ($($words:tt)*) => {
        if *crate::seeds::IS_REPLAY {
            println!($($words)*);
        }
    };
}
pub(crate) use tell;

pub fn for_each_seed(usual_count: u64, test: impl Fn(u64) + Sync) {
    let (untried, failed) = (Mutex::new(seeds(usual_count)), Mutex::new(Vec::new()));
    let next = || untried.lock().unwrap().next();
    let work = || {
        while let Some(seed) = next().filter(|_| failed.lock().unwrap().len() < MAX_FAILURES) {
            if catch_unwind(AssertUnwindSafe(|| test(seed))).is_err() {
                println!("that was SIM_SEED={seed}");
                failed.lock().unwrap().push(seed);
            }
        }
    };
    let cores = thread::available_parallelism().map_or(1, NonZero::get);
    thread::scope(|scope| (0..cores).for_each(|_| drop(scope.spawn(work))));
    let failed = failed.into_inner().unwrap();
    assert!(failed.is_empty(), "to replay a failure, set SIM_SEED to one of {failed:?}");
}

fn seeds(usual_count: u64) -> Range<u64> {
    let number = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().expect(name));
    let first = number("SIM_SEED");
    let count = number("SIM_SEEDS").unwrap_or(if first.is_some() { 1 } else { usual_count });
    first.unwrap_or(0)..first.unwrap_or(0) + count
}

//! Runs the pure machines turn by turn. A runtime only moves bytes and time for them, so the
//! simulator runs the same code as the program.

pub mod clock;

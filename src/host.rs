//! Runs the pure machines turn by turn. A runtime only moves bytes and time for them, so the
//! simulator runs the same code as the program.

mod claims;
pub mod clock;
mod dry_run;
mod session;
mod start;

pub use claims::StoreReply;
pub use session::{Effect, Event, Next, SessionHost, SessionIo};
pub use start::{FirstDial, failed_dial, relay_rules};

//! Runs the pure machines turn by turn. A runtime only moves bytes and time for them, so the
//! simulator runs the same code as the program.

mod claims;
pub mod clock;
mod dry_run;
mod edge;
mod link;
mod next;
#[cfg(feature = "server")]
mod origin;
#[cfg(feature = "server")]
mod outbox;
mod session;
mod start;

pub use claims::StoreReply;
pub use edge::{Dial, EdgeHost, EdgeIo};
pub use link::{CarrierIo, Received};
pub use next::Next;
#[cfg(feature = "server")]
pub use origin::{EdgeInfo, LINK_MEMORY, LinkedClient, OriginHost, OriginIo, find_link};
#[cfg(feature = "server")]
pub use outbox::{MergedOutbox, OutboxEdits, StoredMessage};
pub use session::{Effect, Event, SessionHost, SessionIo};
pub use start::{FirstDial, failed_dial, relay_rules};

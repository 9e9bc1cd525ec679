//! The few types that every layer shares.

mod deflated;
mod delivery;
mod ending;
mod failure;
mod frame;
mod opening;
mod problem;
mod record;
mod unprotected;

pub use deflated::{DeflateStream, Deflated, StreamPosition};
pub use delivery::{CLIENT_TIMEOUT, DOUBLE_TAP, Delivery, DeliveryEvent, RepeatPeriod};
pub use ending::{Close, Reason};
pub use failure::{Cause, Failure, Outcome};
pub use frame::{Compression, Format, Frame, Message, PeerEvent, PerSide, Side};
pub use opening::{Acceptance, Opening, Refusal, RouteTerms, Terms, Upgrade};
pub use problem::Problem;
pub use record::{Claim, ClaimResult, Digest, Settlement};
pub use unprotected::Unprotected;

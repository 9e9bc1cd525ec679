//! The few types that every layer shares.

mod ending;
mod failure;
mod frame;
mod opening;
mod record;
mod unprotected;

pub use ending::{Close, Reason};
pub use failure::{Cause, Failure, Outcome};
pub use frame::{Format, Frame, Message, PeerEvent, PerSide, Side};
pub use opening::{Acceptance, Opening, Refusal, RouteTerms, Terms, Upgrade};
pub use record::{Claim, ClaimResult, Digest, Settlement};
pub use unprotected::Unprotected;

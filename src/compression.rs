//! Message compression in the format of `permessage-deflate` (RFC 7692), for WebSockets and links.
//!
//! zlib's own state takes about 300 KiB for a direction, which is too much to keep for each player.
//! So a context here is only the recent plain text, and each thread has one zlib state, which is
//! given that text as its dictionary. Most messages are not compressed again at all: while the
//! receiver has seen what the sender sent, the sender's payload is passed on as it is.

mod contexts;
mod deflater;
mod history;
mod inflater;
mod negotiation;
mod whole;
mod window;

pub use contexts::Contexts;
pub use deflater::Deflater;
pub use inflater::{Inflater, largest_payload};
pub use negotiation::{Agreement, BROWSER_OFFER, InvalidAnswer, keep_known_offers};
pub use whole::{Wrapper, inflate_into, inflate_whole};
pub use window::Window;

#[cfg(test)]
mod tests;

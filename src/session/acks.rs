//! A game's own ack envelopes, added and stripped so that only one side has to speak them.

mod client;
mod envelope;
mod pushes;
mod server;

pub use self::envelope::EnvelopeFormat;
pub(super) use self::{
    client::{AckKey, ClientAcks, FromClient},
    pushes::PushEnvelopes,
    server::ServerAcks,
};

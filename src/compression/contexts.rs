//! The two directions of one compressed connection.

use super::{deflater::Deflater, inflater::Inflater, negotiation::Agreement, window::Window};
use crate::message::Side;

#[derive(Debug)]
pub struct Contexts {
    pub deflater: Deflater,
    pub inflater: Inflater,
}

impl Contexts {
    /// Follows what a game negotiated, for the end that plays the part of `side`.
    pub fn agreed(agreement: Agreement, side: Side) -> Box<Self> {
        let deflater = Deflater::new(agreement.window(side));
        Box::new(Self { deflater, inflater: Inflater::new(agreement.window(side.other())) })
    }

    /// Compresses for a game that does not do so itself.
    pub fn for_all_messages() -> Box<Self> {
        let deflater = Deflater::for_all_messages(Window::LARGEST);
        Box::new(Self { deflater, inflater: Inflater::new(Window::LARGEST) })
    }

    pub fn memory(&self) -> usize {
        size_of::<Self>() + self.deflater.memory() + self.inflater.memory()
    }
}

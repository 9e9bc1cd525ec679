//! Keeps the code of rules away from the sessions that have none: out of the processor's cache, and
//! out of a browser's download. An edge there has no file, so only its origin applies rules.

use std::ops::{Deref, DerefMut};

/// Whether a session can have rules beyond its protocol and its errors.
pub const HAS_RULES: bool = !cfg!(target_family = "wasm");

/// The state of a part that only rules ask for. It is boxed, and all code that uses it counts as
/// cold, so that the compiler keeps the path of a plain message short and in one piece.
#[cfg(not(target_family = "wasm"))]
#[derive(Debug)]
pub struct Part<T>(Box<T>);

#[cfg(not(target_family = "wasm"))]
pub fn part<T>(make: impl FnOnce() -> Option<T>) -> Option<Part<T>> {
    make().map(|state| Part(Box::new(state)))
}

/// This type has no values, so all code that uses a part is left out.
#[cfg(target_family = "wasm")]
#[derive(Debug)]
pub struct Part<T>(std::convert::Infallible, std::marker::PhantomData<T>);

#[cfg(target_family = "wasm")]
pub fn part<T>(_: impl FnOnce() -> Option<T>) -> Option<Part<T>> {
    None
}

impl<T> Deref for Part<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        std::hint::cold_path();
        cfg_select! {
            target_family = "wasm" => { match self.0 {} }
            _ => { &self.0 }
        }
    }
}

impl<T> DerefMut for Part<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        std::hint::cold_path();
        cfg_select! {
            target_family = "wasm" => { match self.0 {} }
            _ => { &mut self.0 }
        }
    }
}

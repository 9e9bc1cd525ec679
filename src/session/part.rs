//! Keeps the code of rules away from the sessions that have none: out of the processor's cache, and
//! out of an edge's download. An edge in a browser has no file, and so no rules. The file of an edge
//! inside a game refuses those that belong on an origin.

use std::{
    convert::Infallible,
    marker::PhantomData,
    ops::{Deref, DerefMut},
};

/// Whether a session can have rules beyond its protocol and its errors.
pub const HAS_RULES: bool = !cfg!(target_family = "wasm");

/// Whether a session has a store to keep messages in. An edge inside a game has none.
pub const HAS_STORE: bool = cfg!(feature = "server");

/// The state of a part that only rules ask for.
#[cfg(not(target_family = "wasm"))]
pub type Part<T> = Present<T>;
#[cfg(target_family = "wasm")]
pub type Part<T> = Absent<T>;

/// A [`Part`] for a rule that belongs on an origin.
#[cfg(feature = "server")]
pub type OriginPart<T> = Present<T>;
#[cfg(not(feature = "server"))]
pub type OriginPart<T> = Absent<T>;

pub fn part<P: Holder>(make: impl FnOnce() -> Option<P::Target>) -> Option<P> {
    P::hold(make)
}

pub trait Holder: Deref<Target: Sized> + Sized {
    fn hold(make: impl FnOnce() -> Option<Self::Target>) -> Option<Self>;
}

/// The part is boxed, and all code that uses it counts as cold, so that the compiler keeps the path
/// of a plain message short and in one piece.
#[derive(Debug)]
#[cfg_attr(target_family = "wasm", allow(dead_code, reason = "a browser has no part"))]
pub struct Present<T>(Box<T>);

impl<T> Holder for Present<T> {
    fn hold(make: impl FnOnce() -> Option<T>) -> Option<Self> {
        make().map(|state| Self(Box::new(state)))
    }
}

impl<T> Deref for Present<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        std::hint::cold_path();
        &self.0
    }
}

impl<T> DerefMut for Present<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        std::hint::cold_path();
        &mut self.0
    }
}

/// This type has no values, so all code that uses the part is left out.
#[derive(Debug)]
#[cfg_attr(feature = "server", expect(dead_code, reason = "a server has every part"))]
pub struct Absent<T>(Infallible, PhantomData<T>);

impl<T> Holder for Absent<T> {
    fn hold(_: impl FnOnce() -> Option<T>) -> Option<Self> {
        None
    }
}

impl<T> Deref for Absent<T> {
    type Target = T;

    fn deref(&self) -> &T {
        match self.0 {}
    }
}

impl<T> DerefMut for Absent<T> {
    fn deref_mut(&mut self) -> &mut T {
        match self.0 {}
    }
}

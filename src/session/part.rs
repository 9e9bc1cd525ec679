//! Keeps the rules out of a browser's download. An edge there has no file, so only its origin
//! applies rules, and the compiler is told so in two ways.

/// Whether a session can have rules beyond its protocol and its errors.
pub const HAS_RULES: bool = !cfg!(target_family = "wasm");

/// The state of a part that only rules ask for. It is boxed, so that other sessions do not pay for it.
#[cfg(not(target_family = "wasm"))]
pub type Part<T> = Box<T>;

#[cfg(not(target_family = "wasm"))]
pub fn part<T>(make: impl FnOnce() -> Option<T>) -> Option<Part<T>> {
    make().map(Box::new)
}

/// This type has no values, so all code that uses a part is left out.
#[cfg(target_family = "wasm")]
#[derive(Debug)]
pub struct Part<T>(std::convert::Infallible, std::marker::PhantomData<T>);

#[cfg(target_family = "wasm")]
pub fn part<T>(_: impl FnOnce() -> Option<T>) -> Option<Part<T>> {
    None
}

#[cfg(target_family = "wasm")]
impl<T> std::ops::Deref for Part<T> {
    type Target = T;

    fn deref(&self) -> &T {
        match self.0 {}
    }
}

#[cfg(target_family = "wasm")]
impl<T> std::ops::DerefMut for Part<T> {
    fn deref_mut(&mut self) -> &mut T {
        match self.0 {}
    }
}

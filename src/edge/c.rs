//! The C interface of [`Edge`]. `tideover.h`, beside this file, states what each caller must uphold.

#![expect(unsafe_code, reason = "C passes raw pointers")]

use std::{
    ffi::{CStr, c_char},
    panic::{AssertUnwindSafe, catch_unwind},
    ptr,
};

use super::Edge;

#[unsafe(no_mangle)]
unsafe extern "C" fn tideover_start(
    config: *const c_char,
    folder: *const c_char,
    error: *mut c_char,
    error_size: usize,
) -> Option<Box<Edge>> {
    let start = || {
        // SAFETY: the header asks for strings that end in NUL.
        let (config, folder) = unsafe { (text(config, "config")?, text(folder, "folder")?) };
        without_sigpipe(|| Edge::start(config, folder)).map_err(|error| error.to_string())
    };
    let cause = match contain(start) {
        Some(Ok(edge)) => return Some(Box::new(edge)),
        Some(Err(cause)) => cause,
        None => "internal error".into(),
    };
    if !error.is_null() && error_size > 0 {
        let length = cause.floor_char_boundary(error_size - 1);
        // SAFETY: the header asks for `error_size` bytes at `error`, and this writes no more.
        unsafe {
            ptr::copy_nonoverlapping(cause.as_ptr().cast(), error, length);
            error.add(length).write(0);
        }
    }
    None
}

#[unsafe(no_mangle)]
extern "C" fn tideover_port(edge: Option<&Edge>, listener: usize) -> u16 {
    edge.and_then(|edge| edge.addresses().get(listener)).map_or(0, |address| address.port)
}

#[unsafe(no_mangle)]
extern "C" fn tideover_network_changed(edge: Option<&Edge>) {
    contain(|| edge.map(Edge::network_changed));
}

#[unsafe(no_mangle)]
extern "C" fn tideover_stop(edge: Option<Box<Edge>>) {
    contain(|| drop(edge));
}

/// A panic that reached C would abort the game.
fn contain<T>(work: impl FnOnce() -> T) -> Option<T> {
    catch_unwind(AssertUnwindSafe(work)).ok()
}

/// # Safety
///
/// `pointer` is null, or a string that ends in NUL and outlives the result.
unsafe fn text<'a>(pointer: *const c_char, name: &str) -> Result<&'a str, String> {
    if pointer.is_null() {
        return Err(format!("`{name}` is NULL"));
    }
    // SAFETY: it is not null, and the rest is the caller's promise.
    unsafe { CStr::from_ptr(pointer) }.to_str().map_err(|_| format!("`{name}` is not UTF-8"))
}

/// Unlike a Rust program, a C one dies when it writes to a closed socket. Threads that `spawn`
/// starts inherit the blocked signal, and the game's own are left as they were.
#[cfg(unix)]
fn without_sigpipe<T>(spawn: impl FnOnce() -> T) -> T {
    // SAFETY: a signal set is plain data, and these calls only read and fill the two given.
    let before = unsafe {
        let (mut pipe, mut before) = std::mem::zeroed::<(libc::sigset_t, libc::sigset_t)>();
        libc::sigemptyset(&mut pipe);
        libc::sigaddset(&mut pipe, libc::SIGPIPE);
        libc::pthread_sigmask(libc::SIG_BLOCK, &pipe, &mut before);
        before
    };
    let result = spawn();
    // SAFETY: as above.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &before, ptr::null_mut()) };
    result
}

#[cfg(not(unix))]
fn without_sigpipe<T>(spawn: impl FnOnce() -> T) -> T {
    spawn()
}

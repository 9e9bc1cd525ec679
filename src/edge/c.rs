//! The C interface. `tideover.h`, beside this file, states what each caller must uphold.

#![expect(unsafe_code, reason = "C passes raw pointers")]

mod log;

use std::{
    ffi::{CStr, c_char, c_int},
    mem::MaybeUninit,
    panic::{AssertUnwindSafe, catch_unwind},
    ptr,
    time::Duration,
};

use super::{Carrier, Edge, LinkStatus, panics};

#[unsafe(no_mangle)]
unsafe extern "C" fn tideover_wrap(url: *const c_char, buffer: *mut c_char, size: usize) -> c_int {
    let wrapped = start(|| {
        // SAFETY: the header asks for a string that ends in NUL.
        let url = unsafe { text(url, "url")? };
        let wrapped = super::wrap(url).map_err(|error| error.to_string())?;
        if buffer.is_null() || wrapped.len() >= size {
            return Err("`buffer` is too small".into());
        }
        Ok(wrapped)
    });
    let (Ok(output) | Err(output)) = &wrapped;
    // SAFETY: the header asks for `size` bytes at `buffer`.
    unsafe { write(output, buffer, size) };
    if let Err(cause) = wrapped {
        tracing::warn!("a URL was not wrapped: {cause}");
        return -1;
    }
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tideover_link_status(
    url: *const c_char,
    microseconds: Option<&mut MaybeUninit<u32>>,
) -> c_int {
    // SAFETY: the header asks for a string that ends in NUL.
    let url = unsafe { text(url, "url") }.unwrap_or_default();
    let (state, round_trip) = match contain(|| super::link_status(url)) {
        Some(LinkStatus::Direct) | None => (0, Duration::ZERO),
        Some(LinkStatus::Idle) => (1, Duration::ZERO),
        Some(LinkStatus::Connecting) => (2, Duration::ZERO),
        Some(LinkStatus::Up { carrier: Carrier::Udp, round_trip }) => (3, round_trip),
        Some(LinkStatus::Up { carrier: Carrier::Tcp, round_trip }) => (4, round_trip),
    };
    if let Some(microseconds) = microseconds {
        microseconds.write(round_trip.as_micros().try_into().unwrap_or(u32::MAX));
    }
    state
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tideover_use_folder(folder: *const c_char) {
    log::install();
    // SAFETY: the header asks for a string that ends in NUL.
    match unsafe { text(folder, "folder") } {
        Ok(folder) => super::use_folder(folder),
        Err(cause) => tracing::warn!("{cause}"),
    }
}

#[unsafe(no_mangle)]
extern "C" fn tideover_pause() {
    contain(super::pause);
}

#[unsafe(no_mangle)]
extern "C" fn tideover_resume() {
    contain(super::resume);
}

#[unsafe(no_mangle)]
extern "C" fn tideover_shutdown() {
    contain(super::shutdown);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tideover_read_log(buffer: *mut c_char, size: usize) -> c_int {
    let Some(line) = log::take_line() else { return 0 };
    // SAFETY: the header asks for `size` bytes at `buffer`.
    unsafe { write(&line, buffer, size) };
    1
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tideover_start(
    config: *const c_char,
    folder: *const c_char,
    error: *mut c_char,
    error_size: usize,
) -> Option<Box<Edge>> {
    let started = start(|| {
        // SAFETY: the header asks for strings that end in NUL.
        let (config, folder) = unsafe { (text(config, "config")?, text(folder, "folder")?) };
        Edge::start(config, folder).map_err(|error| error.to_string())
    });
    // SAFETY: the header asks for `error_size` bytes at `error`.
    started.map(Box::new).inspect_err(|cause| unsafe { write(cause, error, error_size) }).ok()
}

#[unsafe(no_mangle)]
extern "C" fn tideover_port(edge: Option<&Edge>, listener: usize) -> u16 {
    edge.and_then(|edge| edge.addresses().get(listener)).map_or(0, |address| address.port)
}

#[unsafe(no_mangle)]
extern "C" fn tideover_network_changed(edge: Option<&Edge>) {
    contain(|| edge.map_or_else(super::network_changed, Edge::network_changed));
}

#[unsafe(no_mangle)]
extern "C" fn tideover_stop(edge: Option<Box<Edge>>) {
    contain(|| drop(edge));
}

/// Runs a call that may start the edge's thread.
fn start<T>(call: impl FnOnce() -> Result<T, String>) -> Result<T, String> {
    log::install();
    if cfg!(panic = "abort") {
        panics::install_hook();
    }
    without_sigpipe(|| contain(call)).unwrap_or_else(|| Err("internal error".into()))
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

/// Writes as much of `text` as fits, and a NUL.
///
/// # Safety
///
/// `buffer` is null, or has room for `size` bytes.
unsafe fn write(text: &str, buffer: *mut c_char, size: usize) {
    if !buffer.is_null() && size > 0 {
        let length = text.floor_char_boundary(size - 1);
        // SAFETY: this writes no more than `size` bytes.
        unsafe {
            ptr::copy_nonoverlapping(text.as_ptr().cast(), buffer, length);
            buffer.add(length).write(0);
        }
    }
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

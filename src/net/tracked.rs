//! Lists the sockets that a thread's clients use, so that it can close them if a panic halts it.

use std::{cell::RefCell, collections::HashSet, time::Duration};

use socket2::Socket;

cfg_select! {
    windows => {
        use std::os::windows::io::{AsRawSocket as AsRaw, FromRawSocket, RawSocket as Raw};
    }
    _ => {
        use std::os::fd::{AsRawFd as AsRaw, FromRawFd, RawFd as Raw};
    }
}

/// Where panics unwind, the owner of a socket closes it.
const IS_NEEDED: bool = cfg!(any(panic = "abort", test));

thread_local! {
    static SOCKETS: RefCell<HashSet<Raw>> = RefCell::default();
}

/// A socket's place in the list. Drop it before the socket, and on the same thread.
pub struct Tracked(Raw);

impl Tracked {
    pub fn new(socket: &impl AsRaw) -> Self {
        let raw = cfg_select! { windows => socket.as_raw_socket(), _ => socket.as_raw_fd() };
        if IS_NEEDED {
            SOCKETS.with_borrow_mut(|sockets| sockets.insert(raw));
        }
        Self(raw)
    }
}

impl Drop for Tracked {
    fn drop(&mut self) {
        if IS_NEEDED {
            let _ = SOCKETS.try_with(|sockets| sockets.borrow_mut().remove(&self.0));
        }
    }
}

/// Closes this thread's sockets, in a way that their other ends see as a failure.
///
/// # Safety
///
/// Their owners must never use them again, and never drop them.
#[expect(unsafe_code, reason = "it takes the sockets from their owners")]
pub unsafe fn reset_all() {
    for raw in SOCKETS.take() {
        // SAFETY: a listed socket is open, and the caller has promised that this is its last owner.
        let socket = unsafe {
            cfg_select! { windows => Socket::from_raw_socket(raw), _ => Socket::from_raw_fd(raw) }
        };
        let _ = socket.set_linger(Some(Duration::ZERO));
    }
}

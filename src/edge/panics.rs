//! Keeps a panic from ending the game in a library that cannot unwind.
//!
//! Unwinding costs the shipped library over a megabyte. Without it, the process aborts as soon as
//! the panic hook returns, so on the edge's threads the hook never returns.

use std::{cell::Cell, fmt::Display, panic, sync::Once, thread};

thread_local! {
    /// Only the edge's threads have one.
    static RECOVERY: Cell<Option<Box<dyn FnOnce()>>> = const { Cell::new(None) };
}

pub fn install_hook() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            report(panic);
            halt_if_edge_thread(panic);
        }));
    });
}

pub fn halt_if_edge_thread(panic: &dyn Display) {
    let Some(recover) = RECOVERY.take() else { return };
    tracing::error!("the edge {panic}");
    recover();
    loop {
        thread::park();
    }
}

/// Once the hook is installed, a panic on this thread runs `recover`, and then halts the thread for
/// good. It keeps its locks, and nothing that it owns is ever dropped.
pub fn halt_this_thread_on_panic(recover: impl FnOnce() + 'static) {
    RECOVERY.set(Some(Box::new(recover)));
}

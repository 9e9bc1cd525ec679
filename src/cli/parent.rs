//! Notices the end of the process that started this one, however it ends.

use std::time::Duration;

/// No portable call waits for a parent, and a player does not notice this delay.
const CHECK_EVERY: Duration = Duration::from_millis(250);

pub(super) async fn ended(parent: u32) {
    while is_running(parent) {
        tokio::time::sleep(CHECK_EVERY).await;
    }
}

/// An orphan gets another parent at once, even if nobody has collected the old one's status.
#[cfg(unix)]
pub(super) fn is_running(parent: u32) -> bool {
    std::os::unix::process::parent_id() == parent
}

#[cfg(windows)]
#[expect(unsafe_code, reason = "the standard library cannot wait for a process that is no child")]
pub(super) fn is_running(parent: u32) -> bool {
    use windows_sys::Win32::{
        Foundation::{CloseHandle, WAIT_TIMEOUT},
        System::Threading::{OpenProcess, PROCESS_SYNCHRONIZE, WaitForSingleObject},
    };
    // SAFETY: the handle is used only if it is valid, and is closed once.
    unsafe {
        let process = OpenProcess(PROCESS_SYNCHRONIZE, 0, parent);
        if process.is_null() {
            return false;
        }
        let is_running = WaitForSingleObject(process, 0) == WAIT_TIMEOUT;
        CloseHandle(process);
        is_running
    }
}

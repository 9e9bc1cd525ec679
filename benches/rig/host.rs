//! A host is a network namespace with no name, so it vanishes with the last process that holds
//! it, however that process ends.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space};

const OWN_NAMESPACE: &str = "/proc/thread-self/ns/net";

pub struct Host(File);

impl Host {
    pub fn new() -> Result<Self> {
        let create = || {
            // SAFETY: only the network namespace is unshared, not the table of descriptors.
            #[allow(unsafe_code)]
            unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNET) }?;
            File::open(OWN_NAMESPACE)
        };
        let namespace = std::thread::spawn(create).join().expect("does not panic");
        let host = Self(namespace.context("making a network namespace needs root")?);
        host.ip("link set lo up")?;
        Ok(host)
    }

    /// Moves this thread here, and with it every socket and process that it goes on to make.
    pub fn enter(&self) -> Result<()> {
        Ok(move_into_link_name_space(self.0.as_fd(), Some(LinkNameSpaceType::Network))?)
    }

    /// Runs `work` here. The sockets and processes that it makes stay behind.
    pub fn within<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let home = Self(File::open(OWN_NAMESPACE)?);
        self.enter()?;
        let result = work();
        home.enter()?;
        result
    }

    pub fn ip(&self, arguments: &str) -> Result<()> {
        self.within(|| run("ip", arguments).context("this needs iproute2"))
    }

    /// Makes a TUN device here. The file reads and writes bare IP packets, without blocking.
    pub fn tun(&self, name: &str) -> Result<File> {
        let open = || Ok(File::options().read(true).write(true).open("/dev/net/tun")?);
        let device = self.within(open).context("opening /dev/net/tun")?;
        rustix::io::ioctl_fionbio(&device, true)?;
        let mut ifr_name = [0; libc::IFNAMSIZ];
        for (slot, byte) in ifr_name.iter_mut().zip(name.bytes()) {
            *slot = byte as libc::c_char;
        }
        let ifru_flags = (libc::IFF_TUN | libc::IFF_NO_PI) as libc::c_short;
        let mut request =
            libc::ifreq { ifr_name, ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_flags } };
        // SAFETY: TUNSETIFF reads and writes one `ifreq`, which outlives the call.
        #[allow(unsafe_code)]
        let status = unsafe { libc::ioctl(device.as_raw_fd(), libc::TUNSETIFF, &raw mut request) };
        ensure!(status == 0, "making a TUN device: {}", io::Error::last_os_error());
        Ok(device)
    }
}

/// Lets this thread run ahead of every ordinary process. Where the kernel refuses, the thread
/// keeps its priority, and any harm shows in the lateness that each trial reports.
pub fn run_ahead(priority: u8) {
    let thread = rustix::thread::gettid().as_raw_nonzero();
    run("chrt", &format!("--fifo --reset-on-fork --pid {priority} {thread}")).ok();
}

fn run(program: &str, arguments: &str) -> Result<()> {
    let output = Command::new(program).args(arguments.split(' ')).output()?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{program} {arguments}: {}", complaint.trim());
    Ok(())
}

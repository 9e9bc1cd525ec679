//! Upgrades: a running process starts the installed binary, and passes its sockets on to it.
//!
//! The two talk over a Unix socket, which is the new process's standard input:
//!
//! 1. The new process sends its id.
//! 2. The old one sends an [`Offer`], and then the descriptors that it lists.
//! 3. The new one starts, serves nobody yet, and sends [`READY`].
//! 4. The old one sends [`TAKE_OVER`], and stops accepting. Until then it can carry on alone.
//!
//! The socket stays open, and is passed on at later upgrades. Its end shows that the old process
//! has exited, and [`DRAIN`] tells that process to drain. Different versions speak this to each
//! other, so it may only gain fields that have a default.

mod channel;
mod records;

use std::{
    env,
    ffi::OsString,
    io,
    os::fd::{AsFd, OwnedFd},
    process::Stdio,
    sync::Arc,
    time::Duration,
};

use futures_util::future::join_all;
use rustix::process::{Pid, Signal, kill_process};
use sd_notify::NotifyState;
use serde::{Deserialize, Serialize};
use tokio::{
    process::{Child, Command},
    time::timeout,
};

use self::{channel::Channel, records::Records};
use crate::{
    app::{Inheritance, Running},
    cli::error::CliResult,
    cluster::{Credentials, Predecessor, Predecessors},
    config::Config,
    net::Ports,
    relay::Sessions,
};

/// Its presence tells a process that it was started by an upgrade.
const VARIABLE: &str = "TIDEOVER_UPGRADE";
const READY: u8 = b'r';
const TAKE_OVER: u8 = b't';
const DRAIN: u8 = b'd';
const STARTUP_POLL: Duration = Duration::from_millis(10);
/// A new process that has hung up gets this long to exit, so that its status can be logged.
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Serialize, Deserialize)]
struct Offer {
    /// A descriptor follows for each of these.
    sockets: Vec<String>,
    /// Then the socket to each of these follows.
    predecessors: Vec<Predecessor>,
    sender: Predecessor,
    fleet: Option<Credentials>,
    last_session: u64,
    records: Option<Records>,
    /// The sender's store and token keys have worked, so the new process's must work too.
    is_started: bool,
}

/// This process's place in a line of upgrades.
#[derive(Default)]
pub struct Lineage {
    /// The oldest comes first.
    predecessors: Vec<(Predecessor, Arc<Channel>)>,
    must_start: bool,
    records: Option<Records>,
}

/// The process that has taken over.
pub struct Successor {
    pub pid: u32,
    channel: Channel,
}

impl Lineage {
    /// Takes what the last process offers, if this one was started by an upgrade.
    pub async fn join() -> CliResult<(Self, Inheritance)> {
        if env::var_os(VARIABLE).is_none() {
            return Ok((Self::default(), Inheritance::first()));
        }
        let joined = Self::receive().await;
        Ok(joined.map_err(|error| format!("cannot take over from the old process: {error}"))?)
    }

    async fn receive() -> io::Result<(Self, Inheritance)> {
        let channel = Channel::new(io::stdin().as_fd().try_clone_to_owned()?)?;
        channel.send_json(&std::process::id()).await?;
        let offer: Offer = channel.receive_json().await?;
        let (mut sockets, mut predecessors) = (Vec::new(), Vec::new());
        for name in offer.sockets {
            sockets.push((name, channel.receive_descriptor().await?.into()));
        }
        for process in offer.predecessors {
            predecessors
                .push((process, Arc::new(Channel::new(channel.receive_descriptor().await?)?)));
        }
        predecessors.push((offer.sender, Arc::new(channel)));
        Sessions::number_after(offer.last_session);
        let inheritance = Inheritance {
            ports: Ports::inherit(sockets),
            predecessors: Some(Predecessors(predecessors.iter().map(|it| it.0.clone()).collect())),
            fleet: offer.fleet,
        };
        Ok((
            Self { predecessors, must_start: offer.is_started, records: offer.records },
            inheritance,
        ))
    }

    /// Reports that this process has started, and waits until the ports are its own to serve.
    pub async fn take_over(&self, config: &Config, running: &Running) -> CliResult {
        let Some((_, channel)) = self.predecessors.last() else {
            notify_systemd(NotifyState::Ready);
            return Ok(());
        };
        if let Some(records) = &self.records {
            records.check_kept_by(&Records::of(config, running))?;
        }
        let status = running.status();
        while self.must_start && status.startup().is_err() {
            if timeout(STARTUP_POLL, channel.closed()).await.is_ok() {
                break;
            }
        }
        let exchange =
            async { channel.send_byte(READY).await.and(channel.expect(TAKE_OVER).await) };
        exchange.await.map_err(|_| "the old process has called the upgrade off")?;
        for (process, channel) in self.predecessors.clone() {
            tokio::spawn(async move {
                channel.closed().await;
                process.exited.cancel();
            });
        }
        Ok(())
    }

    /// Has the replaced processes drain, and waits for them to exit.
    pub async fn drain_predecessors(&self) {
        let drains = self.predecessors.iter().map(async |(process, channel)| {
            // This fails only if it has exited already.
            let _ = channel.send_byte(DRAIN).await;
            process.exited.cancelled().await;
        });
        join_all(drains).await;
    }

    /// Starts the installed binary, and waits until it has taken over. If that fails, or the future
    /// is dropped, the new process is killed and nothing has changed.
    pub async fn upgrade(&self, config: &Config, running: &Running) -> CliResult<Successor> {
        let limit = config.upgrade.start;
        check_supervisor()?;
        let (channel, other_end) = Channel::pair()?;
        let mut candidate = Candidate::spawn(other_end)?;
        let start = async {
            let pid = channel.receive_json().await?;
            candidate.pid = Some(pid);
            self.offer(config, running, &channel).await?;
            channel.expect(READY).await.map(|()| pid)
        };
        let pid = match timeout(limit, start).await {
            Ok(Ok(pid)) => pid,
            Ok(Err(error)) => return Err(candidate.explain(error).await.into()),
            Err(_) => {
                let limit = humantime::format_duration(limit);
                return Err(format!("the new process was not ready within {limit}").into());
            }
        };
        candidate.detach().await?;
        channel.send_byte(TAKE_OVER).await?;
        candidate.keep();
        notify_systemd(NotifyState::MainPid(pid));
        Ok(Successor { pid, channel })
    }

    async fn offer(&self, config: &Config, running: &Running, channel: &Channel) -> io::Result<()> {
        let cluster = running.cluster().ok_or(io::ErrorKind::Unsupported)?;
        let sockets = running.ports().copies()?;
        let living: Vec<_> = self
            .predecessors
            .iter()
            .filter(|(process, _)| !process.exited.is_cancelled())
            .collect();
        let offer = Offer {
            sockets: sockets.iter().map(|(name, _)| name.clone()).collect(),
            predecessors: living.iter().map(|(process, _)| process.clone()).collect(),
            sender: cluster.listen_for_successors().await?,
            fleet: cluster.fleet_credentials(),
            last_session: Sessions::last_number(),
            records: Some(Records::of(config, running)),
            is_started: running.status().startup().is_ok(),
        };
        channel.send_json(&offer).await?;
        let sockets = sockets.iter().map(|(_, socket)| socket.as_fd());
        for descriptor in sockets.chain(living.iter().map(|(_, channel)| channel.as_fd())) {
            channel.send_descriptor(descriptor).await?;
        }
        Ok(())
    }
}

impl Successor {
    /// Waits until a later process drains. If they all die, this one's sessions still go on.
    pub async fn drain_requested(&self) {
        if self.channel.expect(DRAIN).await.is_err() {
            std::future::pending().await
        }
    }
}

/// A new process that has not taken over yet. Dropping it kills it.
struct Candidate {
    /// Under systemd this is a shell, whose child is the new process.
    child: Option<Child>,
    pid: Option<u32>,
}

impl Candidate {
    /// The binary is found as it was at the start, so a link that has been moved is followed anew.
    fn spawn(channel: OwnedFd) -> Result<Self, String> {
        let shell = ["/bin/sh", "-c", r#""$@"; exit"#, "sh"].map(OsString::from);
        let mut words = shell.into_iter().filter(|_| is_under_systemd()).chain(env::args_os());
        let program = words.next().unwrap_or_default();
        let mut command = Command::new(&program);
        let child = command.args(words).env(VARIABLE, "1").stdin(Stdio::from(channel)).spawn();
        let child = child.map_err(|error| format!("cannot run {}: {error}", program.display()))?;
        Ok(Self { child: Some(child), pid: None })
    }

    /// systemd notices the exit of a main process only if it is that process's parent, which it
    /// becomes when the shell in between is gone.
    async fn detach(&mut self) -> io::Result<()> {
        match &mut self.child {
            Some(shell) if is_under_systemd() => shell.kill().await,
            _ => Ok(()),
        }
    }

    fn keep(mut self) {
        self.pid = None;
        if let Some(mut child) = self.child.take() {
            // Otherwise it would stay a zombie if it exits first.
            tokio::spawn(async move { child.wait().await });
        }
    }

    async fn explain(mut self, error: io::Error) -> String {
        if let Some(child) = &mut self.child
            && let Ok(Ok(status)) = timeout(EXIT_TIMEOUT, child.wait()).await
        {
            self.pid = None;
            return format!("the new process ended with {status}");
        }
        error.to_string()
    }
}

impl Drop for Candidate {
    fn drop(&mut self) {
        // These fail only if it has exited already.
        if let Some(pid) = self.pid.and_then(|pid| Pid::from_raw(pid.cast_signed())) {
            let _ = kill_process(pid, Signal::KILL);
        }
        if let Some(child) = &mut self.child {
            let _ = child.start_kill();
        }
    }
}

/// Refuses where the exit of this process is known to end the new one too.
fn check_supervisor() -> Result<(), &'static str> {
    let pid = std::process::id();
    if pid == 1 {
        return Err("a container ends with its first process: replace the container instead");
    }
    if env::var("SYSTEMD_EXEC_PID") == Ok(pid.to_string()) && !is_under_systemd() {
        return Err("systemd would stop the new process with this one: the unit needs Type=notify");
    }
    Ok(())
}

/// Whether systemd listens for news of this service.
fn is_under_systemd() -> bool {
    env::var_os("NOTIFY_SOCKET").is_some()
}

fn notify_systemd(state: NotifyState<'_>) {
    if let Err(error) = sd_notify::notify(&[state]) {
        tracing::error!("cannot notify systemd: {error}");
    }
}

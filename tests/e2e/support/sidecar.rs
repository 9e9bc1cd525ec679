//! The real binary, run from TOML text in a folder of its own.

use std::{
    fs,
    net::SocketAddr,
    path::{Path, PathBuf},
    process::{ExitStatus, Stdio},
};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use tokio::{
    io::{AsyncBufReadExt, AsyncRead, BufReader},
    process::{Child, Command},
    sync::watch,
};

use super::{eventually, soon};

pub const BINARY: &str = env!("CARGO_BIN_EXE_tideover");
const LISTENING: &str = "listening on ";

/// The binary, to be run in `folder`.
pub fn tideover(folder: &Path) -> Command {
    command(Path::new(BINARY), folder)
}

fn command(program: &Path, folder: &Path) -> Command {
    let mut command = Command::new(program);
    command.current_dir(folder).stdin(Stdio::null()).kill_on_drop(true);
    command
}

/// Killed when dropped. A panic in its log fails the test.
pub struct Sidecar {
    /// Variables for the next [`Sidecar::restart`].
    pub env: Vec<(&'static str, &'static str)>,
    /// The binary for the next [`Sidecar::restart`].
    pub program: PathBuf,
    child: Child,
    log: watch::Receiver<Vec<String>>,
    folder: TempDir,
}

impl Sidecar {
    /// Returns once every listener is bound. Give them port 0, and ask for [`Sidecar::address`].
    pub async fn start(config: &str) -> Self {
        Self::start_in(TempDir::new().unwrap(), config).await
    }

    /// For a config that names files in `folder`.
    pub async fn start_in(folder: TempDir, config: &str) -> Self {
        fs::write(folder.path().join("tideover.toml"), config).unwrap();
        let (child, log) = spawn(Path::new(BINARY), folder.path(), &[]);
        let sidecar = Self { env: Vec::new(), program: BINARY.into(), child, log, folder };
        sidecar.bound().await;
        sidecar
    }

    /// Kills the process if it still runs, and starts another, with new ports and an empty log.
    pub async fn restart(&mut self) {
        self.kill().await;
        self.assert_no_panic();
        (self.child, self.log) = spawn(&self.program, self.folder.path(), &self.env);
        self.bound().await;
    }

    /// A file in the working folder. The config is `tideover.toml`.
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// The first proxy listener with this scheme.
    pub fn address(&self, scheme: &str) -> SocketAddr {
        let address = self.addresses(scheme).into_iter().next();
        address.unwrap_or_else(|| panic!("no {scheme} listener"))
    }

    pub fn addresses(&self, scheme: &str) -> Vec<SocketAddr> {
        let log = self.log.borrow();
        listeners(&log).filter_map(|url| address_in(url, scheme)).collect()
    }

    pub async fn admin_address(&self) -> SocketAddr {
        let line = self.wait_for_log(&format!("admin {LISTENING}")).await;
        address_in(line.split_once(LISTENING).unwrap().1, "http").unwrap()
    }

    /// Standard output and standard error so far.
    pub fn log(&self) -> String {
        self.log.borrow().join("\n")
    }

    /// The first line, past or future, that contains `text`.
    #[track_caller]
    pub fn wait_for_log(&self, text: &str) -> impl Future<Output = String> {
        let mut log = self.log.clone();
        soon(async move {
            let find = |lines: &Vec<String>| lines.iter().find(|line| line.contains(text)).cloned();
            let lines = log.wait_for(|lines| find(lines).is_some()).await;
            find(&lines.expect("the sidecar exited")).unwrap()
        })
    }

    /// Sends a signal by its name: `TERM`, `HUP`, `STOP`, `CONT`.
    pub async fn signal(&self, name: &str) {
        send_signal(self.pid(), name).await;
    }

    /// Upgrades the latest process by SIGUSR2, and returns the id of the one that takes over.
    pub async fn upgrade(&self) -> u32 {
        let before = self.successors();
        send_signal(self.latest_pid(), "USR2").await;
        eventually(async || self.successors().len() > before.len()).await;
        self.successors()[before.len()]
    }

    /// The processes that upgrades have started, the oldest first.
    pub fn successors(&self) -> Vec<u32> {
        let pid = |line: &String| {
            line.split_once("upgraded: process ")?.1.split(' ').next()?.parse().ok()
        };
        self.log.borrow().iter().filter_map(pid).collect()
    }

    /// Whether one of this sidecar's processes still runs.
    pub fn runs(&self, pid: u32) -> bool {
        fs::read_link(format!("/proc/{pid}/cwd")).ok()
            == Some(self.folder.path().canonicalize().unwrap())
    }

    pub async fn kill(&mut self) {
        if self.child.id().is_some() {
            self.child.kill().await.unwrap();
        }
    }

    #[track_caller]
    pub fn exit(&mut self) -> impl Future<Output = ExitStatus> {
        soon(async { self.child.wait().await.unwrap() })
    }

    pub fn pid(&self) -> u32 {
        self.child.id().expect("the sidecar exited")
    }

    fn latest_pid(&self) -> u32 {
        self.successors().pop().unwrap_or_else(|| self.pid())
    }

    pub fn descriptors(&self) -> usize {
        fs::read_dir(format!("/proc/{}/fd", self.latest_pid())).unwrap().count()
    }

    /// Resident bytes, less the program's own pages.
    pub fn memory(&self) -> usize {
        let status = fs::read_to_string(format!("/proc/{}/status", self.latest_pid())).unwrap();
        let kibibytes = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
        kibibytes.trim_end_matches("kB").trim().parse::<usize>().unwrap() * 1024
    }

    async fn bound(&self) {
        let config = fs::read_to_string(self.path("tideover.toml")).unwrap();
        let config: toml::Table = config.parse().unwrap();
        let proxies = config["proxy"].as_array().unwrap().iter();
        let count: usize =
            proxies.map(|proxy| proxy["listen"].as_array().map_or(1, Vec::len)).sum();
        let mut log = self.log.clone();
        let bound = soon(log.wait_for(|lines| listeners(lines).count() >= count)).await;
        bound.expect("the sidecar exited");
    }

    fn assert_no_panic(&self) {
        assert!(!self.log().contains("panicked at"), "the sidecar panicked");
    }
}

impl Drop for Sidecar {
    fn drop(&mut self) {
        for pid in self.successors().into_iter().filter(|&pid| self.runs(pid)) {
            // It may exit by itself just now.
            let _ = kill_process(Pid::from_raw(pid.cast_signed()).unwrap(), Signal::KILL);
        }
        if !std::thread::panicking() {
            self.assert_no_panic();
        }
    }
}

pub async fn send_signal(pid: u32, name: &str) {
    let kill = format!("kill -s {name} {pid}");
    assert!(Command::new("sh").args(["-c", &kill]).status().await.unwrap().success());
}

fn spawn(
    program: &Path,
    folder: &Path,
    env: &[(&str, &str)],
) -> (Child, watch::Receiver<Vec<String>>) {
    let mut command = command(program, folder);
    command.args(["run", "-c", "tideover.toml"]).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.env("NO_COLOR", "1").envs(env.iter().copied()).spawn().unwrap();
    let pid = child.id().unwrap();
    let (lines, log) = watch::channel(Vec::new());
    tokio::spawn(record(pid, child.stdout.take().unwrap(), lines.clone()));
    tokio::spawn(record(pid, child.stderr.take().unwrap(), lines));
    (child, log)
}

async fn record(pid: u32, output: impl AsyncRead + Unpin, log: watch::Sender<Vec<String>>) {
    let mut lines = BufReader::new(output).lines();
    while let Ok(Some(line)) = lines.next_line().await {
        eprintln!("[{pid}] {line}");
        log.send_modify(|log| log.push(line));
    }
}

/// The rest of each line that announces a proxy listener.
fn listeners(log: &[String]) -> impl Iterator<Item = &str> {
    let announcements = log.iter().filter_map(|line| line.split_once(LISTENING));
    announcements.filter(|(before, _)| !before.ends_with("admin ")).map(|(_, url)| url)
}

fn address_in(url: &str, scheme: &str) -> Option<SocketAddr> {
    url.strip_prefix(scheme)?.strip_prefix("://")?.split([' ', '"']).next()?.parse().ok()
}

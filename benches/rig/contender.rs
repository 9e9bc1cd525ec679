//! The ways to get from a player to the server, and how each one's programs are started.

use std::fmt;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use futures_util::future::select;
use serde::{Deserialize, Serialize};
use tempfile::TempDir;
use tokio::signal::unix::{SignalKind, signal};

use super::process::{CONFIG, Process, require};

/// Go's runtime naps in steps of 20 µs, so twenty clients would fill half a core. kcptun sends
/// without waiting for a timer, and resends on a tick of 10 ms, so its figures do not change.
const KCPTUN_TIMER_SLACK: Duration = Duration::from_millis(1);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Contender {
    Tcp,
    KcptunFast3,
    #[serde(rename = "kcptun-1+1")]
    #[value(name = "kcptun-1+1")]
    KcptunOneCopy,
    #[serde(rename = "kcptun-1+2")]
    #[value(name = "kcptun-1+2")]
    KcptunTwoCopies,
    Solo,
    Paired,
    /// Chromium's own WebSocket.
    Browser,
    /// The npm package in Chromium.
    BrowserEdge,
}

impl fmt::Display for Contender {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(formatter)
    }
}

impl Contender {
    pub fn is_in_browser(self) -> bool {
        matches!(self, Self::Browser | Self::BrowserEdge)
    }

    pub fn kcptun_flags(self, compress: bool) -> Option<String> {
        let manual = "--mode manual --nodelay 1 --interval 10 --resend 1 --nc 1 --ds 1";
        let mode = match self {
            Self::KcptunFast3 => "--mode fast3".into(),
            Self::KcptunOneCopy => format!("{manual} --ps 1"),
            Self::KcptunTwoCopies => format!("{manual} --ps 2"),
            _ => return None,
        };
        let compression = if compress { "" } else { " --nocomp" };
        Some(format!("{mode}{compression} --quiet"))
    }
}

/// Starts contenders. All their files are in one scratch folder, which goes when this does.
pub struct Launcher {
    tideover: PathBuf,
    scratch: TempDir,
}

/// The address at which to reach the game, and the program, if any, that listens there.
pub struct Door {
    pub address: SocketAddr,
    pub process: Option<Process>,
}

impl Launcher {
    /// Checks that the machine has what it takes, and makes the link's keys.
    pub fn new(tideover: &Path) -> Result<Self> {
        ensure!(rustix::process::geteuid().is_root(), "this needs root, for network namespaces");
        require("ip", "iproute2")?;
        require("setpriv", "util-linux")?;
        let scratch = TempDir::with_prefix("tideover-bench-")?;
        let tideover = std::path::absolute(tideover)?;
        let output = Command::new(&tideover).arg("keygen").arg(scratch.path()).output();
        let output = output.with_context(|| format!("running {}", tideover.display()))?;
        ensure!(output.status.success(), "keygen: {}", String::from_utf8_lossy(&output.stderr));
        Ok(Self { tideover, scratch })
    }

    /// On Ctrl-C or SIGTERM, removes the scratch folder and exits. The programs and the hosts go
    /// with this process by themselves.
    pub fn clean_up_when_interrupted(&self) -> Result<()> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
        let _inside = runtime.enter();
        let mut interrupt = signal(SignalKind::interrupt())?;
        let mut terminate = signal(SignalKind::terminate())?;
        let scratch = self.scratch().to_owned();
        std::thread::spawn(move || {
            runtime.block_on(select(pin!(interrupt.recv()), pin!(terminate.recv())));
            // A trial that is just starting may add a file meanwhile.
            (0..10).find(|_| std::fs::remove_dir_all(&scratch).is_ok());
            std::process::exit(130);
        });
        Ok(())
    }

    pub fn scratch(&self) -> &Path {
        self.scratch.path()
    }

    pub fn start(&self, program: &str, arguments: &str, config: &str) -> Result<Process> {
        Process::start(self.scratch(), Path::new(program), arguments, &[], config)
    }

    /// A trial has a client for each player, so they are made to idle cheaply. The one server keeps
    /// its defaults, since its processor time is measured.
    fn kcptun_client(&self, arguments: &str) -> Result<Process> {
        let (program, env) = (Path::new("kcptun-client"), [("GOMAXPROCS", "1")]);
        let process = Process::start(self.scratch(), program, arguments, &env, "")?;
        process.set_timer_slack(KCPTUN_TIMER_SLACK)?;
        Ok(process)
    }

    pub fn tideover(&self, config: &str) -> Result<Process> {
        Process::start(self.scratch(), &self.tideover, &format!("run -c {CONFIG}"), &[], config)
    }

    /// Starts the part that stands in front of the server at `game`, on `port` of the same host.
    pub fn server_side(
        &self,
        contender: Contender,
        compress: bool,
        game: SocketAddr,
        port: u16,
    ) -> Result<Door> {
        let address = SocketAddr::new(game.ip(), port);
        let process = match (contender, contender.kcptun_flags(compress)) {
            (_, Some(flags)) => {
                self.start("kcptun-server", &format!("-l {address} -t {game} {flags}"), "")?
            }
            (Contender::Solo, _) => self.tideover(&solo_config(address, game))?,
            (Contender::Paired, _) => self.tideover(&origin_config(address, game, compress))?,
            (Contender::BrowserEdge, _) => {
                self.tideover(&(solo_config(address, game) + "edges = true\n"))?
            }
            _ => return Ok(Door { address: game, process: None }),
        };
        Ok(Door { address, process: Some(process) })
    }

    /// Starts the part that runs on a player's device, on `port` of its loopback.
    pub fn player_side(
        &self,
        contender: Contender,
        compress: bool,
        far: SocketAddr,
        port: u16,
    ) -> Result<Door> {
        let address = SocketAddr::from((Ipv4Addr::LOCALHOST, port));
        let process = match (contender, contender.kcptun_flags(compress)) {
            (_, Some(flags)) => self.kcptun_client(&format!("-l {address} -r {far} {flags}"))?,
            (Contender::Paired, _) => self.tideover(&edge_config(address, far))?,
            _ => return Ok(Door { address: far, process: None }),
        };
        Ok(Door { address, process: Some(process) })
    }
}

fn solo_config(listen: SocketAddr, game: SocketAddr) -> String {
    proxy_config(&format!("ws://{listen}"), &format!("ws://{game}"), "json-rpc")
}

pub fn origin_config(listen: SocketAddr, game: SocketAddr, compress: bool) -> String {
    proxy_config(&format!("link://{listen}"), &format!("ws://{game}"), "json-rpc")
        + "link = { cert = '../cert.pem', key = '../key.pem' }\n"
        + if compress { "compress = true\n" } else { "" }
}

pub fn edge_config(listen: SocketAddr, origin: SocketAddr) -> String {
    proxy_config(&format!("ws://{listen}"), &format!("link://{origin}"), "json-rpc")
        + "link = { trust = '../cert.pem' }\n"
}

pub fn proxy_config(listen: &str, upstream: &str, protocol: &str) -> String {
    format!("[[proxy]]\nlisten = '{listen}'\nupstream = '{upstream}'\nprotocol = '{protocol}'\n")
}

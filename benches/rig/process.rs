//! A program under test, in a scratch folder of its own. It dies with its handle, or with the
//! thread that started it.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use tokio::process::{Child, Command};

/// The name under which a program finds the config that it was started with.
pub const CONFIG: &str = "config";
const LOG: &str = "log";
/// Linux's default, which the children of a real-time thread do not get by themselves.
const USUAL_TIMER_SLACK: Duration = Duration::from_micros(50);

pub struct Process {
    name: PathBuf,
    child: Child,
    folder: TempDir,
}

#[derive(Default)]
pub struct Usage {
    pub running: Duration,
    /// Ready to run, but with no processor free.
    pub waiting: Duration,
    pub turns: u64,
}

impl Process {
    pub fn start(
        scratch: &Path,
        program: &Path,
        arguments: &str,
        env: &[(&str, &str)],
        config: &str,
    ) -> Result<Self> {
        let folder = TempDir::new_in(scratch)?;
        fs::write(folder.path().join(CONFIG), config)?;
        let log = File::create(folder.path().join(LOG))?;
        // In a session of its own, it gets its own share of the processors.
        let child = Command::new("setsid")
            .args(["setpriv", "--pdeathsig", "KILL"])
            .arg(program)
            .args(arguments.split_whitespace())
            .envs(env.iter().copied())
            .current_dir(&folder)
            .stdin(Stdio::null())
            .stdout(log.try_clone()?)
            .stderr(log)
            .kill_on_drop(true)
            .spawn()
            .with_context(|| format!("starting {}", program.display()))?;
        let process = Self { name: program.into(), child, folder };
        process.set_timer_slack(USUAL_TIMER_SLACK)?;
        Ok(process)
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.folder.path().join(LOG)).unwrap_or_default()
    }

    /// Fails, quoting the program, if it has ended.
    pub fn check(&mut self) -> Result<()> {
        match self.child.try_wait()? {
            Some(status) => bail!("{} ended ({status}): {}", self.name.display(), self.log()),
            None => Ok(()),
        }
    }

    /// Lets the kernel fire its timers this much late, to serve several with one interrupt.
    pub fn set_timer_slack(&self, slack: Duration) -> Result<()> {
        Ok(fs::write(self.proc("timerslack_ns")?, slack.as_nanos().to_string())?)
    }

    /// The scheduler's account of all its threads.
    pub fn usage(&self) -> Result<Usage> {
        let mut usage = Usage::default();
        for thread in fs::read_dir(self.proc("task")?)? {
            // A thread may end meanwhile.
            let Ok(line) = fs::read_to_string(thread?.path().join("schedstat")) else { continue };
            let mut counters = line.split_whitespace().map(str::parse::<u64>);
            let mut next = || anyhow::Ok(counters.next().context("schedstat is short")??);
            usage.running += Duration::from_nanos(next()?);
            usage.waiting += Duration::from_nanos(next()?);
            usage.turns += next()?;
        }
        Ok(usage)
    }

    /// Its resident memory that no file backs, in KiB.
    pub fn memory(&self) -> Result<f64> {
        let usage = fs::read_to_string(self.proc("smaps_rollup")?)?;
        let line = usage.lines().find_map(|line| line.strip_prefix("Anonymous:"));
        Ok(line.context("no memory figure")?.trim_end_matches("kB").trim().parse()?)
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        let id = Pid::from_raw(self.id()?.try_into()?).context("a process has an id")?;
        Ok(kill_process(id, signal)?)
    }

    fn id(&self) -> Result<u32> {
        self.child.id().with_context(|| format!("{} has ended", self.name.display()))
    }

    fn proc(&self, entry: &str) -> Result<String> {
        Ok(format!("/proc/{}/{entry}", self.id()?))
    }
}

/// Fails, with the command that installs it, unless `program` is on the path.
pub fn require(program: impl AsRef<OsStr>, package: &str) -> Result<()> {
    let program = program.as_ref();
    let path = std::env::var_os("PATH").unwrap_or_default();
    let found = std::env::split_paths(&path).any(|folder| folder.join(program).is_file());
    ensure!(found, "this needs {}: apt-get install {package}", program.display());
    Ok(())
}

//! `tideover run`: the life of the process, from binding to the end of the drain.

pub(super) mod signals;
#[cfg_attr(not(unix), path = "run/no_upgrade.rs")]
mod upgrade;
mod watch;

use std::{
    future,
    num::NonZeroU8,
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::{
    runtime::Builder,
    time::{sleep, timeout},
};
use tracing::{error, info, warn};

use self::{
    signals::{Signal, Signals},
    upgrade::{Lineage, Successor},
    watch::Watch,
};
use super::{error::CliResult, logging::Logging, source::Source};
use crate::{
    admin::Admin,
    app::{self, Running, StartError},
    config::{Config, State},
    telemetry::metrics,
};

/// A process may take this long to exit after the last stage of its drain.
const EXIT_TIME: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
pub struct Run {
    #[command(flatten)]
    source: Source,
    #[command(flatten)]
    logging: Logging,
    /// How many threads carry traffic. One costs the least for each message
    #[arg(long, value_name = "COUNT", env = "TIDEOVER_THREADS", default_value = "1")]
    threads: NonZeroU8,
}

impl Run {
    pub fn run(&self) -> CliResult {
        let config = self.source.load()?;
        let watch = Watch::new(self.source.file(), &config);
        let _log = self.logging.start()?;
        let runtime = match self.threads.get() {
            // The store's thread wakes tasks through the global queue. At tokio's own pace, which is
            // one in 31, finished writes pile up there on a busy sidecar.
            1 => Builder::new_current_thread().global_queue_interval(2).enable_all().build()?,
            count => {
                Builder::new_multi_thread().worker_threads(count.into()).enable_all().build()?
            }
        };
        let result = runtime.block_on(async {
            let signals = Signals::listen()?;
            Process::start(&self.source, config, watch).await?.serve(signals).await
        });
        // A name look-up that hangs must not hold up the exit.
        runtime.shutdown_background();
        result
    }
}

/// What an operator asks for, by a signal, the file or the admin port.
enum Order {
    Reload,
    Upgrade,
    Drain,
}

struct Process<'a> {
    source: &'a Source,
    config: Config,
    watch: Watch,
    admin: Option<Arc<Admin>>,
    running: Running,
    lineage: Lineage,
    is_replaced: bool,
}

impl<'a> Process<'a> {
    async fn start(source: &'a Source, config: Config, watch: Watch) -> CliResult<Self> {
        let (lineage, inheritance) = Lineage::join().await?;
        let admin = match &config.admin {
            Some(settings) => Some(Admin::start(settings, &inheritance.ports).await?),
            None => None,
        };
        let running = app::start_with(config.clone(), inheritance).await?;
        metrics::config_valid().set(1);
        metrics::draining().set(0);
        metrics::failed_upgrades().increment(0);
        if let Some(admin) = &admin {
            admin.attach(running.status());
        }
        lineage.take_over(&config, &running).await?;
        running.ports().open();
        if let Some(admin) = &admin {
            info!("admin listening on http://{}", admin.address());
        }
        for address in running.addresses() {
            info!("listening on {address}");
        }
        Ok(Self { source, config, watch, admin, running, lineage, is_replaced: false })
    }

    async fn serve(mut self, mut signals: Signals) -> CliResult {
        loop {
            match self.next_order(&mut signals).await {
                Order::Reload => self.reload(),
                Order::Drain => break,
                Order::Upgrade => match self.upgrade(&mut signals).await {
                    Some(Ok(successor)) => {
                        return self.serve_old_sessions(successor, signals).await;
                    }
                    Some(Err(cause)) => {
                        metrics::failed_upgrades().increment(1);
                        error!("the upgrade failed, and this process carries on: {cause}");
                    }
                    None => break,
                },
            }
        }
        // Edges reach the replaced processes through this one, so it stays until they have gone.
        let predecessors =
            timeout(self.config.drain.total() + EXIT_TIME, self.lineage.drain_predecessors());
        until_interrupted(signals, async { tokio::join!(self.drain(), predecessors) }).await
    }

    async fn next_order(&self, signals: &mut Signals) -> Order {
        tokio::select! {
            () = self.watch.changed() => Order::Reload,
            () = drain_requested(&self.admin) => Order::Drain,
            signal = signals.next() => match signal {
                Signal::Reload => Order::Reload,
                Signal::Upgrade => Order::Upgrade,
                Signal::Terminate | Signal::Interrupt => Order::Drain,
            },
        }
    }

    /// Returns `None` if a drain is asked for meanwhile, which calls the upgrade off.
    async fn upgrade(&self, signals: &mut Signals) -> Option<CliResult<Successor>> {
        info!("upgrading: starting the installed binary");
        if self.config.state == State::Memory {
            warn!(
                "records in memory do not carry over, so a retry may run again in the new process"
            );
        }
        let drain = async {
            loop {
                match self.next_order(signals).await {
                    Order::Drain => return,
                    Order::Upgrade => warn!("an upgrade is already under way"),
                    // A changed file is still noticed afterwards.
                    Order::Reload => {}
                }
            }
        };
        tokio::select! {
            result = self.lineage.upgrade(&self.config, &self.running) => Some(result),
            () = drain => None,
        }
    }

    /// The life of a process that has been replaced.
    async fn serve_old_sessions(mut self, successor: Successor, mut signals: Signals) -> CliResult {
        self.running.hand_over();
        self.is_replaced = true;
        let (replaced, pid) = (Instant::now(), std::process::id());
        info!("upgraded: process {} has taken over, and {pid} keeps its sessions", successor.pid);
        loop {
            let limit = self.config.upgrade.sessions.unwrap_or(Duration::MAX);
            let order = tokio::select! {
                order = self.next_order(&mut signals) => order,
                () = successor.drain_requested() => Order::Drain,
                () = self.running.emptied() => {
                    info!("the replaced process {pid} has no session left");
                    break;
                }
                () = sleep(limit.saturating_sub(replaced.elapsed())) => {
                    info!("the replaced process {pid} ends its sessions, at `upgrade.sessions`");
                    break;
                }
            };
            match order {
                Order::Reload => self.reload(),
                Order::Upgrade => info!("process {pid} has been replaced, and ignores SIGUSR2"),
                Order::Drain => return until_interrupted(signals, self.drain()).await,
            }
        }
        until_interrupted(signals, self.running.finish(self.config.drain.requests)).await
    }

    async fn drain(&self) {
        info!("draining, for at most {}", humantime::format_duration(self.config.drain.total()));
        metrics::draining().set(1);
        self.running.drain(self.config.drain).await;
    }

    fn reload(&mut self) {
        self.watch.acknowledge();
        let result = self.try_reload();
        metrics::config_valid().set(u8::from(result.is_ok()));
        if let Some(admin) = &self.admin {
            admin.set_config_fault(result.as_ref().err().map(ToString::to_string));
        }
        match result {
            Ok(()) => info!("configuration reloaded"),
            Err(cause) => error!("the old configuration stays: {cause}"),
        }
    }

    fn try_reload(&mut self) -> CliResult {
        let mut config = self.source.load()?;
        if self.is_replaced {
            config = self.config.with_reloadable_keys_of(config);
        }
        // Even if this fails: it may only be waiting for a certificate that it names.
        self.watch.follow(self.source.file(), &config);
        let [old, new] = [&self.config, &config].map(|config| config.admin.as_ref());
        if old.map(|admin| &admin.listen) != new.map(|admin| &admin.listen) {
            return Err(StartError::NeedsRestart("`admin.listen`").into());
        }
        self.running.reload(config.clone())?;
        if let Some((admin, settings)) = self.admin.as_ref().zip(new) {
            admin.set_token(settings.token.clone());
        }
        self.config = config;
        Ok(())
    }
}

async fn drain_requested(admin: &Option<Arc<Admin>>) {
    match admin {
        Some(admin) => admin.drain_requested().await,
        None => future::pending().await,
    }
}

/// Some supervisors send SIGTERM twice, so only Ctrl-C cuts a drain short.
async fn until_interrupted(mut signals: Signals, drain: impl Future) -> CliResult {
    let interrupted = async { while signals.next().await != Signal::Interrupt {} };
    tokio::select! {
        _ = drain => Ok(()),
        () = interrupted => Err("interrupted before the drain had ended".into()),
    }
}

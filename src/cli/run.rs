//! `tideover run`: the life of the process, from binding to the end of the drain.

pub(super) mod signals;
mod watch;

use std::{future, num::NonZeroU8, sync::Arc};

use tokio::runtime::Builder;
use tracing::{error, info};

use self::{
    signals::{Signal, Signals},
    watch::Watch,
};
use super::{error::CliResult, logging::Logging, source::Source};
use crate::{
    admin::Admin,
    app::{self, Running, StartError},
    config::Config,
    telemetry::metrics,
};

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

struct Process<'a> {
    source: &'a Source,
    config: Config,
    watch: Watch,
    admin: Option<Arc<Admin>>,
    running: Running,
}

impl<'a> Process<'a> {
    async fn start(source: &'a Source, config: Config, watch: Watch) -> CliResult<Self> {
        let admin = match &config.admin {
            Some(settings) => Some(Admin::start(settings).await?),
            None => None,
        };
        let running = app::start(config.clone()).await?;
        metrics::config_valid().set(1);
        if let Some(admin) = &admin {
            admin.attach(running.status());
            info!("admin listening on http://{}", admin.address());
        }
        for address in running.addresses() {
            info!("listening on {address}");
        }
        Ok(Self { source, config, watch, admin, running })
    }

    async fn serve(mut self, mut signals: Signals) -> CliResult {
        loop {
            tokio::select! {
                () = self.watch.changed() => self.reload(),
                () = drain_requested(&self.admin) => break,
                signal = signals.next() => match signal {
                    Signal::Reload => self.reload(),
                    Signal::Terminate | Signal::Interrupt => break,
                },
            }
        }
        info!("draining, for at most {}", humantime::format_duration(self.config.drain.total()));
        // Some supervisors send SIGTERM twice, so only Ctrl-C cuts the drain short.
        let interrupted = async { while signals.next().await != Signal::Interrupt {} };
        tokio::select! {
            () = self.running.drain(self.config.drain) => Ok(()),
            () = interrupted => Err("interrupted before the drain had ended".into()),
        }
    }

    fn reload(&mut self) {
        self.watch.acknowledge();
        let result = self.try_reload();
        metrics::config_valid().set(u8::from(result.is_ok()));
        match result {
            Ok(()) => info!("configuration reloaded"),
            Err(cause) => error!("the old configuration stays: {cause}"),
        }
    }

    fn try_reload(&mut self) -> CliResult {
        let config = self.source.load()?;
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

//! `tideover run`: the life of the process, from binding to the end of the drain.

mod signals;
mod watch;

use metrics::gauge;
use tracing::{error, info};

use self::{
    signals::{Signal, Signals},
    watch::Watch,
};
use super::{Outcome, logging::Logging, source::Source};
use crate::{
    config::Config,
    proxy::{self, Running},
};

#[derive(clap::Args)]
pub struct Run {
    #[command(flatten)]
    source: Source,
    #[command(flatten)]
    logging: Logging,
}

impl Run {
    pub fn run(&self) -> Outcome {
        let config = self.source.load()?;
        let watch = Watch::new(self.source.file(), &config);
        self.logging.start();
        let runtime = tokio::runtime::Runtime::new()?;
        let outcome = runtime.block_on(async {
            let signals = Signals::listen()?;
            Process::start(&self.source, config, watch).await?.serve(signals).await
        });
        // A name look-up that hangs must not hold up the exit.
        runtime.shutdown_background();
        outcome
    }
}

struct Process<'a> {
    source: &'a Source,
    config: Config,
    watch: Watch,
    running: Running,
}

impl<'a> Process<'a> {
    async fn start(source: &'a Source, config: Config, watch: Watch) -> Outcome<Self> {
        let running = proxy::start(config.clone()).await?;
        gauge!("tideover_config_valid").set(1);
        for address in running.addresses() {
            info!("listening on {address}");
        }
        Ok(Self { source, config, watch, running })
    }

    async fn serve(mut self, mut signals: Signals) -> Outcome {
        loop {
            tokio::select! {
                () = self.watch.changed() => self.reload(),
                signal = signals.next() => match signal {
                    Signal::Reload => self.reload(),
                    Signal::Terminate | Signal::Interrupt => break,
                },
            }
        }
        info!("draining, for at most {}", humantime::format_duration(self.config.drain));
        // Some supervisors send SIGTERM twice, so only Ctrl-C cuts the drain short.
        let interrupted = async { while signals.next().await != Signal::Interrupt {} };
        tokio::select! {
            () = self.running.drain(self.config.drain) => Ok(()),
            () = interrupted => Err("interrupted before the drain had ended".into()),
        }
    }

    fn reload(&mut self) {
        self.watch.acknowledge();
        let outcome = self.try_reload();
        gauge!("tideover_config_valid").set(u8::from(outcome.is_ok()));
        match outcome {
            Ok(()) => info!("configuration reloaded"),
            Err(cause) => error!("the old configuration stays: {cause}"),
        }
    }

    fn try_reload(&mut self) -> Outcome {
        let config = self.source.load()?;
        // Even if this fails: it may only be waiting for a certificate that it names.
        self.watch.follow(self.source.file(), &config);
        self.running.reload(config.clone())?;
        self.config = config;
        Ok(())
    }
}

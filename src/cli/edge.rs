//! `tideover edge`: an edge for a desktop game, which needs only the game's URL.

use std::path::PathBuf;

use futures_util::future::OptionFuture;

use super::{
    error::CliResult,
    logging::Logging,
    parent,
    run::signals::{Signal, Signals},
};
use crate::{
    app,
    config::{Config, Drain, Endpoint, GameUrl},
};

#[derive(clap::Args)]
pub struct Edge {
    /// The URL that the game dials, such as wss://game.example.com
    url: String,
    /// Where the game connects instead [default: a free port on 127.0.0.1]
    #[arg(long, value_name = "URL")]
    listen: Option<Endpoint>,
    /// A PEM file of the certificates to accept from the server, in place of the system's roots
    #[arg(long, value_name = "FILE")]
    trust: Option<PathBuf>,
    /// Exit when the game that starts this command does. PID is that game's process id
    #[arg(long, value_name = "PID")]
    parent: Option<u32>,
    #[command(flatten)]
    logging: Logging,
}

impl Edge {
    /// Prints the URL that the game should dial, and runs until it is told to stop.
    #[tokio::main(flavor = "current_thread")]
    pub async fn run(&self) -> CliResult {
        // clap would quote a URL that it cannot parse, and a query may hold a token.
        let url: GameUrl = self.url.parse()?;
        let listen = self.listen.clone().unwrap_or_else(|| url.default_listener());
        if !listen.scheme.is_web() || listen.scheme.is_tls() {
            return Err(format!("--listen takes a ws:// or http:// address, not {listen}").into());
        }
        if let Some(pid) = self.parent.filter(|&pid| !parent::is_running(pid)) {
            return Err(format!("--parent {pid} is not the process that started this one").into());
        }
        let mut config = Config::edge(&url.server, listen);
        config.proxies[0].tls.trust = self.trust.clone();
        let (_log, mut signals) = (self.logging.start()?, Signals::listen()?);
        let running = app::start(config).await?;
        println!("{}", url.at(&running.addresses()[0]));
        tokio::select! {
            () = async { while matches!(signals.next().await, Signal::Reload | Signal::Upgrade) {} } => {}
            Some(()) = OptionFuture::from(self.parent.map(parent::ended)) => {}
        }
        running.drain(Drain::ON_DEVICE).await;
        Ok(())
    }
}

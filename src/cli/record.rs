//! `tideover record`: passes a game's traffic on, and writes its messages to a capture.

mod capture_file;
mod recorded_peer;

use std::{path::PathBuf, sync::Arc};

use self::{capture_file::CaptureFile, recorded_peer::RecordedPeer};
use super::{error::CliResult, logging::Logging, run::signals::Signals};
use crate::{
    app,
    config::{Config, Drain, Endpoint},
};

/// This holds hours of one player's traffic, and an editor still opens it.
const MAX_CAPTURE_BYTES: usize = 100 << 20;

#[derive(clap::Args)]
pub struct Record {
    /// Where the game connects, such as ws://127.0.0.1:7000
    #[arg(long, value_name = "URL")]
    listen: Endpoint,
    /// The game server, such as ws://127.0.0.1:9000
    #[arg(long, value_name = "URL")]
    upstream: Endpoint,
    /// A new file for the messages, of up to 100 MiB. It will hold any tokens and passwords in them
    capture: PathBuf,
    #[command(flatten)]
    logging: Logging,
}

impl Record {
    #[tokio::main(flavor = "current_thread")]
    pub async fn run(self) -> CliResult {
        let config = self.config()?;
        let (_log, mut signals) = (self.logging.start()?, Signals::listen()?);
        // A listener that cannot be bound leaves no file in the way of the next try.
        let running = app::start(config).await?;
        let name = self.capture.display();
        let file = CaptureFile::create(&self.capture, MAX_CAPTURE_BYTES);
        let file = Arc::new(file.map_err(|cause| format!("cannot create {name}: {cause}"))?);
        running.proxies()[0].upstream().set_tap(Box::new({
            let file = file.clone();
            move |opening, server| Box::new(RecordedPeer::new(server, opening, file.clone()))
        }));
        eprintln!("Connect the game to {}, and press Ctrl-C when done.", running.addresses()[0]);
        eprintln!("{name} will hold its messages, with any tokens and passwords. Keep it private.");

        // SIGHUP ends it too, so that no recording outlives its terminal.
        signals.next().await;
        running.drain(Drain::ON_DEVICE).await;
        match file.message_count() {
            0 => {
                std::fs::remove_file(&self.capture)?;
                Err("no WebSocket or TCP message came, so there is no capture".into())
            }
            count => {
                eprintln!("Recorded {count} messages. To read them: tideover inspect {name}");
                Ok(())
            }
        }
    }

    /// A proxy that changes no traffic and writes no file of its own.
    fn config(&self) -> CliResult<Config> {
        let (from, to) = (self.listen.scheme, self.upstream.scheme);
        let are_alike = (from.is_web() && to.is_web()) || (from.is_stream() && to.is_stream());
        if from.is_tls() || !are_alike {
            let cause =
                "listen on ws:// for a ws:// or wss:// server, or on tcp:// for tcp:// or tls://";
            return Err(cause.into());
        }
        let (listen, upstream) = (self.listen.to_string(), self.upstream.to_string());
        let file = toml::toml! {
            state = "memory"
            [[proxy]]
            mode = "observe"
            listen = listen
            upstream = upstream
        };
        Ok(Config::parse(&file.to_string(), "command line")?)
    }
}

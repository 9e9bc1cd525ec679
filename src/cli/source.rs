//! Where the configuration comes from: a file, or flags alone.

use std::path::{Path, PathBuf};

use super::error::CliResult;
use crate::config::Config;

pub const DEFAULT_FILE: &str = "tideover.toml";

#[derive(clap::Args)]
pub struct Source {
    /// The configuration file [default: tideover.toml]
    #[arg(short, long, value_name = "FILE", env = "TIDEOVER_CONFIG")]
    #[arg(conflicts_with_all = ["listen", "upstream", "protocol"])]
    config: Option<PathBuf>,
    /// With no file: where clients connect, such as ws://0.0.0.0:7000
    #[arg(long, value_name = "URL", env = "TIDEOVER_LISTEN")]
    #[arg(value_delimiter = ',', requires = "upstream")]
    listen: Vec<String>,
    /// With no file: the game server, such as ws://127.0.0.1:9000
    #[arg(long, value_name = "URL", env = "TIDEOVER_UPSTREAM")]
    #[arg(value_delimiter = ',', requires = "listen")]
    upstream: Vec<String>,
    /// With no file: how to read messages, such as json-rpc [default: opaque]
    #[arg(long, value_name = "NAME", env = "TIDEOVER_PROTOCOL", requires = "listen")]
    protocol: Option<String>,
}

impl Source {
    pub fn file(&self) -> Option<&Path> {
        self.listen.is_empty().then(|| self.config.as_deref().unwrap_or(Path::new(DEFAULT_FILE)))
    }

    /// Returns the file, unless it is the default one and there is none.
    pub fn present_file(&self) -> Option<&Path> {
        self.file().filter(|file| self.config.is_some() || file.exists())
    }

    pub fn load(&self) -> CliResult<Config> {
        match self.file() {
            None => Ok(Config::from_flags(&self.listen, &self.upstream, self.protocol.as_deref())?),
            Some(_) if self.present_file().is_none() => Err(format!(
                "there is no {DEFAULT_FILE} here: give -c FILE, or --listen URL and --upstream URL"
            )
            .into()),
            Some(file) => Ok(Config::load(file)?),
        }
    }
}

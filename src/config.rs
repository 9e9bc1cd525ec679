//! Reads the TOML file and builds the settings of the other modules from it.
//!
//! Each table of the file is one struct, next to the code that checks and builds it. Its doc
//! comments are the descriptions in the JSON schema. To add a key, add a field there, and describe
//! it in `docs/configuration.md`.

mod admin;
mod diagnostic;
mod endpoint;
mod envelopes;
mod environment;
mod file;
mod guards;
mod http;
#[cfg(feature = "server")]
mod jwt;
mod limits;
mod neighbours;
mod player;
mod protocol;
mod proxy;
mod requirements;
mod route;
mod shapes;
mod state;
#[cfg(test)]
mod tests;
mod tls;
mod units;
mod wording;

use std::{fs::File, io::Read, path::Path, time::Duration};

use serde::Deserialize;

pub use admin::Admin;
pub use diagnostic::ConfigError;
pub use endpoint::{Endpoint, Scheme};
pub use limits::Limits;
pub use neighbours::{Health, Networks, ProxyProtocol, ProxyVersion};
pub use proxy::Proxy;
pub use shapes::Secret;
pub use state::{Fleet, Reports, State, Webhook};
pub use tls::TlsFiles;

use diagnostic::Mistake;
use file::FileTable;

/// A hundred times a file with a thousand routes.
const FILE_LIMIT: u64 = 16 << 20;

#[derive(Clone, Debug)]
pub struct Config {
    pub state: State,
    /// Bytes of records in a folder or in memory.
    pub state_limit: u64,
    pub reports: Reports,
    pub fleet: Option<Fleet>,
    /// How long a shutdown waits for pending requests.
    pub drain: Duration,
    /// Bytes that all sessions and requests may hold together.
    pub memory: usize,
    pub admin: Option<Admin>,
    pub proxies: Vec<Proxy>,
}

impl Config {
    pub fn load(path: impl AsRef<Path>) -> Result<Self, ConfigError> {
        Self::parse(&read(path.as_ref())?, path)
    }

    /// `name` stands in errors, and relative paths in `text` are resolved beside it.
    pub fn parse(text: &str, name: impl AsRef<Path>) -> Result<Self, ConfigError> {
        let name = name.as_ref();
        Self::build(text, name.parent().unwrap_or(name), &environment::variable)
            .map_err(|mistake| mistake.locate(name, text))
    }

    /// One proxy with default settings.
    pub fn from_flags(
        listen: &[String],
        upstream: &[String],
        protocol: Option<&str>,
    ) -> Result<Self, ConfigError> {
        let mut proxy = toml::Table::new();
        proxy.insert("listen".into(), listen.to_vec().into());
        proxy.insert("upstream".into(), upstream.to_vec().into());
        proxy.extend(protocol.map(|name| ("protocol".into(), name.into())));
        Self::build(&format!("[[proxy]]\n{proxy}"), Path::new(""), &environment::variable)
            .map_err(|mistake| ConfigError::about(Path::new("command line"), mistake.cause))
    }

    /// The JSON schema of the file, for editors.
    pub fn schema() -> schemars::Schema {
        let settings = schemars::generate::SchemaSettings::draft07();
        settings.into_generator().into_root_schema_for::<FileTable>()
    }

    fn build(text: &str, folder: &Path, lookup: environment::Lookup) -> Result<Self, Mistake> {
        let mut document =
            toml::de::DeTable::parse(text).map_err(|error| Mistake::in_syntax(error, text))?;
        environment::fill_in(document.get_mut(), lookup)?;
        FileTable::deserialize(toml::de::Deserializer::from(document))?.build(folder, lookup)
    }
}

fn read(path: &Path) -> Result<String, ConfigError> {
    let mut text = String::new();
    File::open(path)
        .and_then(|file| file.take(FILE_LIMIT + 1).read_to_string(&mut text))
        .map_err(|error| ConfigError::about(path, error))?;
    if text.len() as u64 > FILE_LIMIT {
        return Err(ConfigError::about(path, "the file is larger than 16 MiB"));
    }
    Ok(text)
}

//! Reads the TOML file and builds the settings of the other modules from it.
//!
//! Each table of the file is one struct, next to the code that checks and builds it. Its doc
//! comments are the descriptions in the JSON schema. To add a key, add a field there, and describe
//! it in `docs/configuration.md`.

mod admin;
mod balancing;
mod diagnostic;
mod edges;
mod endpoint;
mod envelopes;
mod environment;
mod file;
mod game_url;
mod guards;
mod hints;
mod history;
mod http;
#[cfg(feature = "server")]
mod jwt;
mod life_cycle;
mod limits;
mod live;
mod player;
mod protocol;
mod proxy;
mod reader;
mod requirements;
mod route;
mod state;
#[cfg(test)]
mod tests;
mod text;
mod tls;
mod units;
mod values;

pub use admin::Admin;
pub use balancing::{Health, ProxyProtocol, ProxyVersion};
pub use diagnostic::ConfigError;
pub use edges::Edges;
pub use endpoint::{Endpoint, Scheme};
pub use file::Config;
pub use game_url::GameUrl;
pub use history::{AccountSource, History};
pub use http::checked_pattern as http_pattern;
pub use life_cycle::{Drain, UpgradeLimits};
pub use limits::Limits;
pub use live::Live;
pub use proxy::Proxy;
pub use state::{Fleet, Reports, State};
pub use tls::TlsFiles;
pub use values::Secret;

//! The `[admin]` table.

use std::path::Path;

use serde::Deserialize;
use toml::de::DeTable;

use super::{
    ConfigError, Endpoint, Scheme, Secret,
    diagnostic::{At, Mistake, optional},
    environment::{self, Lookup},
    reader, text,
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Admin {
    pub listen: Endpoint,
    pub token: Option<Secret>,
}

/// Health checks, metrics, the status page and the admin API.
#[derive(Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, expecting = "a table, such as [admin] with `listen` below it")]
pub(super) struct AdminTable {
    /// A host and port, such as "127.0.0.1:9901".
    listen: At<String>,
    /// The bearer token for everything but health checks and metrics.
    token: Option<At<Secret>>,
}

impl Admin {
    /// Reads this table alone, so that a sidecar that has rejected its file can still be reached.
    pub fn find(file: Option<&Path>) -> Result<Option<Self>, ConfigError> {
        let text = file.map(text::read).transpose()?.unwrap_or_default();
        let name = file.unwrap_or(Path::new("the environment"));
        Self::parse_alone(&text, &environment::variable)
            .map_err(|mistake| mistake.locate(name, &text))
    }

    pub(super) fn build(
        table: Option<&AdminTable>,
        lookup: Lookup,
    ) -> Result<Option<Self>, Mistake> {
        let Some(table) = table else {
            let listen = environment::default("TIDEOVER_ADMIN", lookup, address)?;
            return Ok(listen.map(|listen| Self { listen, token: None }));
        };
        let token = optional(&table.token, |token| match token.expose().trim() {
            token if token.len() < 16 => Err("the token must have at least 16 characters"),
            token => Ok(token.into()),
        })?;
        Ok(Some(Self { listen: table.listen.build(|text| address(text))?, token }))
    }

    fn parse_alone(text: &str, lookup: Lookup) -> Result<Option<Self>, Mistake> {
        let (document, _other_mistakes) = DeTable::parse_recoverable(text);
        let Some(mut value) = document.into_inner().remove("admin") else {
            return Self::build(None, lookup);
        };
        environment::fill_in_value(&mut value, lookup)?;
        Self::build(Some(&reader::read(&value, |_| None)?), lookup)
    }
}

fn address(text: &str) -> Result<Endpoint, String> {
    match text.trim().to_lowercase().trim_start_matches("http://") {
        address if address.contains("://") => Err("the admin port speaks plain HTTP".into()),
        address if !address.contains(':') => {
            Err(format!("`{address}` is not a host and port, such as 127.0.0.1:9901"))
        }
        address => Endpoint::with_scheme(Scheme::Http, address),
    }
}

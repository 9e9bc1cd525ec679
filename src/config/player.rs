//! The `player` table: where a client presents its secret, and how a token is verified.

use std::path::{Path, PathBuf};

use serde::Deserialize;

#[cfg(feature = "server")]
use super::{diagnostic::optional, jwt::JwtTable};
use super::{
    diagnostic::{At, Mistake},
    values::OneOrManyTables,
};
use crate::{
    protocol::Protocol,
    rules::{Identity, PlayerSource, SecretPlace},
};

/// Where the client presents the secret that identifies its player.
#[derive(Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, expecting = r#"a table, such as { query = "token" }"#)]
pub(super) struct PlayerTable {
    /// A query parameter.
    query: Option<String>,
    /// A request header.
    header: Option<String>,
    /// A cookie.
    cookie: Option<String>,
    /// A field of the login message, such as "/params/token".
    field: Option<String>,
    #[cfg(feature = "server")]
    jwt: Option<At<JwtTable>>,
}

#[cfg_attr(not(feature = "server"), expect(unused_variables))]
pub(super) fn build(
    tables: &At<OneOrManyTables<PlayerTable>>,
    protocol: &Protocol,
    folder: &Path,
) -> Result<Identity, Mistake> {
    let source = |table: &PlayerTable| {
        Ok(PlayerSource {
            place: table.place(protocol).map_err(|cause| tables.mistake(cause))?,
            verifier: cfg_select! {
                feature = "server" => optional(&table.jwt, |jwt| {
                    let mut others = tables.0.iter().filter_map(|table| table.jwt.as_deref());
                    if others.any(|other| jwt.is_confusable_with(other)) {
                        return Err(
                            "two token issuers may give one id to different players: give each \
                             `jwt` a `name`, except one that already has records".into(),
                        );
                    }
                    jwt.build(folder)
                })?,
                _ => None,
            },
        })
    };
    let sources: Vec<_> = tables.0.iter().map(source).collect::<Result<_, Mistake>>()?;
    for (position, source) in sources.iter().enumerate() {
        if sources[..position].iter().any(|earlier| earlier.place == source.place) {
            let cause = "`player` names one place twice, and only the first entry would ever count";
            return Err(tables.mistake(cause));
        }
    }
    Ok(Identity { sources })
}

impl PlayerTable {
    #[cfg_attr(not(feature = "server"), expect(unused_variables))]
    pub fn key_file(&self, folder: &Path) -> Option<PathBuf> {
        cfg_select! {
            feature = "server" => self.jwt.as_ref()?.key_file(folder),
            _ => None,
        }
    }

    fn place(&self, protocol: &Protocol) -> Result<SecretPlace, String> {
        let names = [&self.query, &self.header, &self.cookie, &self.field];
        match names.map(|name| name.as_deref().map(str::trim).filter(|name| !name.is_empty())) {
            [Some(name), None, None, None] => Ok(SecretPlace::Query(name.into())),
            [None, Some(name), None, None] => (name.parse().map(SecretPlace::Header))
                .map_err(|_| format!("`{name}` is not a header name")),
            [None, None, Some(name), None] => Ok(SecretPlace::Cookie(name.into())),
            [None, None, None, Some(path)] => {
                protocol.field(path).map(SecretPlace::Field).map_err(|error| error.to_string())
            }
            _ => {
                Err("`player` takes exactly one of `query`, `header`, `cookie` and `field`; for \
                     several, write a list, as in [{ header = \"Authorization\" }, { query = \"token\" }]".into())
            }
        }
    }
}

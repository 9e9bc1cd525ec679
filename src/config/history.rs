//! The `[history]` table and a proxy's `account`: what support can search, and by what.

use std::time::Duration;

use serde::Deserialize;

use super::{
    State,
    diagnostic::{At, Mistake, optional},
    http,
    units::{Size, Time},
    values::OneOrManyTables,
};
use crate::{protocol::Protocol, rules::SecretPlace};

const DEFAULT_KEEP: Duration = Duration::from_hours(14 * 24);
/// Redis keeps it in memory, and the size of that is not known here.
const DEFAULT_SIZE_IN_REDIS: u64 = 256 << 20;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct History {
    /// With zero, no history is kept.
    pub keep: Duration,
    pub size: u64,
}

#[derive(Clone, Debug)]
pub enum AccountSource {
    At(SecretPlace),
    /// A claim of the player's token.
    Claim(String),
}

/// The history of guarded requests, which is kept while there is an admin port to search it.
#[derive(Default, Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, expecting = "a table, such as [history] with `keep` below it")]
pub(super) struct HistoryTable {
    /// For how long a request can be found. The default is "14d", and "0s" keeps none.
    keep: Option<Time>,
    /// How much of the store it may take. The default is a quarter of `state_limit`.
    size: Option<At<Size>>,
}

/// Where the account id is, by which support searches the history. It is never an identity.
#[derive(Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, expecting = r#"a table, such as { header = "X-Account" }"#)]
pub(super) struct AccountTable {
    /// A query parameter.
    query: Option<String>,
    /// A request header.
    header: Option<String>,
    /// A cookie.
    cookie: Option<String>,
    /// A field of the login, of its reply or of a guarded request, such as "/params/account".
    field: Option<String>,
    /// A claim of the player's JSON Web Token, such as "sub".
    claim: Option<String>,
}

impl HistoryTable {
    pub fn build(&self, state: &State, state_limit: u64) -> Result<History, Mistake> {
        let is_in_redis = matches!(state, State::Redis(_));
        let size = optional(&self.size, |size| match size.0 as u64 {
            bytes if !is_in_redis && bytes > state_limit / 2 => {
                Err("the history may take half of `state_limit` at most")
            }
            bytes => Ok(bytes),
        })?;
        Ok(History {
            keep: self.keep.map_or(DEFAULT_KEEP, |time| time.0),
            size: size.unwrap_or(if is_in_redis { DEFAULT_SIZE_IN_REDIS } else { state_limit / 4 }),
        })
    }
}

pub(super) fn account_sources(
    tables: &OneOrManyTables<AccountTable>,
    protocol: &Protocol,
    speaks_http: bool,
) -> Result<Vec<AccountSource>, String> {
    tables.0.iter().map(|table| table.build(protocol, speaks_http)).collect()
}

impl AccountTable {
    fn build(&self, protocol: &Protocol, speaks_http: bool) -> Result<AccountSource, String> {
        let names = [&self.query, &self.header, &self.cookie, &self.field, &self.claim];
        let place = match names
            .map(|name| name.as_deref().map(str::trim).filter(|it| !it.is_empty()))
        {
            [None, None, None, None, Some(claim)] => return Ok(AccountSource::Claim(claim.into())),
            [None, None, None, Some(path), None] => {
                SecretPlace::Field(match protocol.field(path) {
                    Ok(path) => path,
                    Err(_) if speaks_http => http::field(path)?,
                    Err(error) => return Err(error.to_string()),
                })
            }
            [.., None, None] if !speaks_http => {
                return Err("raw TCP has no query, header or cookie: name a `field`".into());
            }
            [Some(name), None, None, None, None] => SecretPlace::Query(name.into()),
            [None, Some(name), None, None, None] => SecretPlace::Header(
                name.parse().map_err(|_| format!("`{name}` is not a header name"))?,
            ),
            [None, None, Some(name), None, None] => SecretPlace::Cookie(name.into()),
            _ => {
                return Err(
                    "`account` takes exactly one of `query`, `header`, `cookie`, `field` and \
                            `claim`; for several, write a list of tables"
                        .into(),
                );
            }
        };
        Ok(AccountSource::At(place))
    }
}

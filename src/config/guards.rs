//! The `sequence` and `resources` tables, which guard purchases.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::values::{OneOrMany, Word};
use crate::{
    protocol::{FieldPath, Protocol},
    session::{Issuer, Sequence},
};

/// A number that each request on a `sequenced` route must carry.
#[derive(Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, expecting = r#"a table, such as { field = "/params/seq", … }"#)]
pub(super) struct SequenceTable {
    /// Where a request carries its number.
    field: String,
    /// Where an answer gets the next number: the first of these places whose parent it has.
    reply: Option<OneOrMany<String>>,
    /// Who issues the numbers. The default is "sidecar".
    issuer: Option<Word<Issuer>>,
}

/// For each resource, where the server's messages give its balance.
pub(super) type ResourcesTable = BTreeMap<String, OneOrMany<String>>;

impl SequenceTable {
    pub fn build(&self, protocol: &Protocol) -> Result<Sequence, String> {
        let issuer = self.issuer.map_or(Issuer::Sidecar, |word| word.0);
        let reply_fields = match (issuer, &self.reply) {
            (Issuer::Sidecar, Some(paths)) => fields(&paths.0, protocol)?,
            (Issuer::Sidecar, None) => {
                return Err("`sequence` needs `reply`: where answers get the number".into());
            }
            (Issuer::Server, None) => Vec::new(),
            (Issuer::Server, Some(_)) => {
                return Err("a server that issues the numbers writes its own `reply`".into());
            }
        };
        Ok(Sequence { field: field(&self.field, protocol)?, reply_fields, issuer })
    }
}

pub(super) fn resources(
    table: &ResourcesTable,
    protocol: &Protocol,
) -> Result<Vec<(String, Vec<FieldPath>)>, String> {
    table.iter().map(|(name, paths)| Ok((name.clone(), fields(&paths.0, protocol)?))).collect()
}

pub(super) fn spends(
    table: &BTreeMap<String, String>,
    protocol: &Protocol,
) -> Result<Vec<(String, FieldPath)>, String> {
    table.iter().map(|(name, path)| Ok((name.clone(), field(path, protocol)?))).collect()
}

fn fields(paths: &[String], protocol: &Protocol) -> Result<Vec<FieldPath>, String> {
    paths.iter().map(|path| field(path, protocol)).collect()
}

fn field(path: &str, protocol: &Protocol) -> Result<FieldPath, String> {
    protocol.field(path.trim()).map_err(|error| error.to_string())
}

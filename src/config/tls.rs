//! The `tls` and `link` tables, which name certificate files.

use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::diagnostic::{At, Mistake};
use crate::net::tls::Identity;

/// PEM files. `cert` and `key` are both present or both absent.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TlsFiles {
    pub cert: Option<PathBuf>,
    pub key: Option<PathBuf>,
    pub trust: Option<PathBuf>,
}

/// PEM files. A relative path is resolved beside this file.
#[derive(Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, expecting = r#"a table, such as { cert = "…", key = "…" }"#)]
pub(super) struct TlsTable {
    /// The certificate chain to present.
    cert: Option<String>,
    /// The private key of `cert`.
    key: Option<String>,
    /// The certificates to accept from the other end, in place of the public roots.
    trust: Option<String>,
}

impl TlsFiles {
    pub(super) fn build(table: &Option<At<TlsTable>>, folder: &Path) -> Result<Self, Mistake> {
        let Some(table) = table else { return Ok(Self::default()) };
        if table.cert.is_some() != table.key.is_some() {
            return Err(table.mistake("`cert` and `key` go together"));
        }
        let resolve = |path: &Option<String>| path.as_ref().map(|path| folder.join(path.trim()));
        let (cert, key) = (resolve(&table.cert), resolve(&table.key));
        Ok(Self { cert, key, trust: resolve(&table.trust) })
    }

    /// Returns the certificate and key to present, if there are any.
    pub fn identity(&self) -> Option<Identity<'_>> {
        Some(Identity { cert: self.cert.as_deref()?, key: self.key.as_deref()? })
    }

    pub(super) fn paths(&self) -> impl Iterator<Item = &Path> {
        [&self.cert, &self.key, &self.trust].into_iter().flatten().map(PathBuf::as_path)
    }
}

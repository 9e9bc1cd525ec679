//! The parameters of a request to the admin API, and the errors that it is refused with.

use std::collections::BTreeMap;

use http::StatusCode;
use serde_json::Value;

pub type Answer<T = Value> = Result<T, (StatusCode, String)>;

pub struct Query(pub BTreeMap<String, String>);

impl Query {
    /// A misspelt filter is an error, since ignoring it would show the wrong players.
    pub fn parse(query: impl AsRef<[u8]>, known: &[&str]) -> Answer<Self> {
        let query = Self(form_urlencoded::parse(query.as_ref()).into_owned().collect());
        if query.0.keys().all(|name| known.contains(&name.as_str())) {
            return Ok(query);
        }
        Err((StatusCode::BAD_REQUEST, format!("the parameters here are {}", known.join(", "))))
    }

    pub fn get<T>(
        &self,
        name: &str,
        kind: &str,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Answer<Option<T>> {
        let invalid = || (StatusCode::BAD_REQUEST, format!("`{name}` must be {kind}"));
        self.0.get(name).map(|text| parse(text).ok_or_else(invalid)).transpose()
    }

    /// The text of a parameter, which is empty if it is missing.
    pub fn text(&self, name: &str) -> &str {
        self.0.get(name).map_or("", |text| text.trim())
    }

    pub fn limit(&self) -> Answer<Option<usize>> {
        self.get("limit", "a number above 0", |text| text.parse().ok().filter(|limit| *limit > 0))
    }

    pub fn session(&self, name: &str) -> Answer<Option<u64>> {
        self.get(name, "a session's number", |text| text.parse().ok())
    }

    pub fn player(&self) -> Answer<Option<u64>> {
        let hash =
            |text: &str| if text.len() == 16 { u64::from_str_radix(text, 16).ok() } else { None };
        self.get("player", "the 16 hex digits that /sessions and the log show, not a secret", hash)
    }
}

//! URLs as people type them.

/// Writes an international host in Punycode, and escapes what a path or query may not hold. Text that
/// is no URL is left for the caller to refuse.
#[cfg(feature = "server")]
pub fn in_ascii(text: &str) -> String {
    url::Url::parse(text).map_or_else(|_| text.trim().to_owned(), String::from)
}

/// The library for games leaves out the Unicode tables that this takes.
#[cfg(not(feature = "server"))]
pub fn in_ascii(text: &str) -> String {
    text.trim().to_owned()
}

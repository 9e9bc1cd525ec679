//! Says what was probably meant, where the TOML parser or serde only says what is wrong.

/// Leaves out each quoted value that looks like a URL with a password, a path or a query.
pub(super) fn without_secrets(cause: &str) -> String {
    let may_be_secret = |value: &str| match value.split_once(":/") {
        Some((_, rest)) => rest.trim_matches('/').contains(['@', '/', '?']),
        None => value.contains('@') && value.contains([':', '/']),
    };
    let parts = cause.split('`').enumerate();
    let parts = parts.map(|(at, part)| if at % 2 == 1 && may_be_secret(part) { "…" } else { part });
    parts.collect::<Vec<_>>().join("`")
}

/// Suggests the nearest of the `known` names, or lists them all if none is near.
pub(super) fn unknown(what: &str, found: &str, known: &[&str]) -> String {
    let lower = found.to_lowercase();
    let nearest = known
        .iter()
        .map(|name| (strsim::jaro_winkler(&lower, name), name))
        .filter(|(likeness, _)| *likeness > 0.8)
        .max_by(|a, b| a.0.total_cmp(&b.0));
    match nearest {
        Some((_, name)) => format!("unknown {what} `{found}`; did you mean `{name}`?"),
        None => format!("unknown {what} `{found}`; expected one of `{}`", known.join("`, `")),
    }
}

/// Names a character that came with text from a web page, a word processor or Windows.
pub(super) fn look_alike(line: &str, cause: &str) -> Option<&'static str> {
    line.chars().find_map(|letter| match letter {
        '“' | '”' | '‘' | '’' => Some("curly quotes"),
        '\\' if cause.contains("escape") || cause.contains("unicode") => {
            Some("a backslash, which stands for itself only in 'single quotes'")
        }
        _ if letter.is_whitespace() && !letter.is_ascii() => Some("a no-break or wide space"),
        _ => None,
    })
}

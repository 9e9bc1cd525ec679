//! How the `match`, fields and conditions of an HTTP route are written.

use crate::{
    protocol::{Condition, FieldPath},
    rules::http::route_name,
};

const METHODS: [&str; 9] =
    ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "TRACE", "QUERY"];

/// The pattern in its matching form, if it is a method and a path. The name of a message may have a
/// space too, so `chat *` is none.
pub(super) fn pattern(text: &str) -> Option<String> {
    let (method, path) = split(text)?;
    let is_known = method == "*" || METHODS.iter().any(|it| it.eq_ignore_ascii_case(method));
    let is_capitals = method.bytes().all(|byte| byte.is_ascii_uppercase());
    let is_http = match path.bytes().next()? {
        b'/' => is_known || is_capitals,
        b'*' => is_known,
        _ => false,
    };
    is_http.then(|| route_name(method, path))
}

/// The same, for a `match` that a proxy with a `protocol` would take. Any other is an error.
pub fn checked_pattern(text: &str) -> Result<Option<String>, String> {
    check_not_foreign(text)?;
    pattern(text).map(|pattern| check_unambiguous(text).map(|()| pattern)).transpose()
}

/// Refuses an HTTP pattern such as `delete *`, which could as well be meant for messages.
pub(super) fn check_unambiguous(text: &str) -> Result<(), String> {
    match split(text) {
        Some((word, rest)) if rest.starts_with('*') && word != word.to_ascii_uppercase() => {
            Err(format!(
                "this could be for HTTP or for messages: write \"{} /{rest}\" or \"{word}{rest}\"",
                word.to_ascii_uppercase()
            ))
        }
        _ => Ok(()),
    }
}

/// Refuses the ways in which web frameworks write a route, which would match nothing here.
pub(super) fn check_not_foreign(text: &str) -> Result<(), String> {
    let Some((methods, path)) = split(text) else { return Ok(()) };
    let is_method = |word: &str| METHODS.iter().any(|it| it.eq_ignore_ascii_case(word));
    let is_list = methods.contains([',', '|']) && methods.split([',', '|']).all(is_method);
    if path.starts_with('/') && (is_list || ["ANY", "ALL"].contains(&methods)) {
        Err("`match` takes one method, or `*` for all".into())
    } else if is_method(methods) && (path.starts_with("http://") || path.starts_with("https://")) {
        Err("an HTTP route matches the path, without the scheme and the host".into())
    } else if pattern(text).is_some() && ["/{", "/:", "/<"].iter().any(|it| path.contains(it)) {
        Err("write `*` for a part of the path that varies, as in \"POST /shop/*\"".into())
    } else {
        Ok(())
    }
}

fn split(text: &str) -> Option<(&str, &str)> {
    let (method, path) = text.trim().split_once(char::is_whitespace)?;
    Some((method, path.trim_start()))
}

pub(super) fn field(text: &str) -> Result<FieldPath, String> {
    match text.parse::<FieldPath>() {
        Ok(path) if path.is_in_body() => Ok(path),
        _ => Err(format!("`{text}` is not a pointer into a body, such as \"/order/id\"")),
    }
}

/// A condition on a reply's `status` and on the fields of its body.
pub(super) fn release(table: &toml::Table) -> Result<Condition, String> {
    for (name, test) in table {
        if name != "status" {
            field(name)?;
            continue;
        }
        let values = test.get("not").unwrap_or(test);
        let values = values.as_array().map_or(std::slice::from_ref(values), Vec::as_slice);
        if !values.iter().all(|it| it.as_integer().is_some_and(|n| (200..1000).contains(&n))) {
            return Err("`status` is a number or a list of them, such as [409, 500]".into());
        }
    }
    Condition::try_from(table.clone()).map_err(|error| error.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_route_in_a_web_frameworks_notation_is_refused() {
        for text in ["POST /{id}", "PUT /a/:id", "ANY /buy", "POST,PUT /buy", "POST http://a/buy"] {
            assert!(check_not_foreign(text).is_err(), "{text}");
        }
        for text in ["POST /v1/item:buy", "* /shop/*", "chat :wave", "buy"] {
            assert_eq!(check_not_foreign(text), Ok(()), "{text}");
        }
    }

    #[test]
    fn only_a_method_and_a_path_are_for_http() {
        for text in ["post  /Shop/buy/", "* /shop/*", "POST *", "* *", "PURGE /cache"] {
            assert!(pattern(text).is_some() && check_unambiguous(text).is_ok(), "{text}");
        }
        for text in ["chat *", "CHAT *", "chat /join", "get items", "* message", "chat*"] {
            assert_eq!(pattern(text), None, "{text}");
        }
        let advice = check_unambiguous("delete *").unwrap_err();
        assert!(advice.ends_with(r#""DELETE /*" or "delete*""#), "{advice}");
    }
}

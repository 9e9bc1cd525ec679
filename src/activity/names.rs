//! Makes the name of a route from what a client sent, with `*` in the place of each id.

use std::borrow::Cow;

use http::Method;

const MAX_NAME_LEN: usize = 128;
/// It ends a name that was cut.
pub const CUT: char = '…';

pub fn of_http(method: &Method, path: &str) -> String {
    let mut name = String::with_capacity(MAX_NAME_LEN / 2);
    name.push_str(method.as_str());
    name.push(' ');
    for segment in path.split('/').filter(|segment| !segment.is_empty()) {
        if name.len() > MAX_NAME_LEN {
            break;
        }
        // What follows a semicolon is a parameter, and often a session's id.
        let segment = segment.split(';').next().unwrap_or(segment);
        name.push('/');
        match segment.rsplit_once([':', '.']) {
            // The verb of `items/7:buy` and the extension of `7.png` say what is asked.
            Some((id, word)) if is_id(id) && is_word(word) && !is_address(id) => {
                name.push('*');
                name.push_str(&segment[id.len()..]);
            }
            _ if is_id(segment) => name.push('*'),
            _ => name.push_str(segment),
        }
    }
    if name.ends_with(' ') {
        name.push('/');
    }
    cut(name.into()).into_owned()
}

/// Only a topic such as Phoenix's `room:42.buy` holds an id. Other numbers are operation codes.
pub fn of_message(route: &[u8]) -> Cow<'_, str> {
    let name = String::from_utf8_lossy(&route[..route.len().min(2 * MAX_NAME_LEN)]);
    if let Some((topic, rest)) = name.split_once(':')
        && let Some((id, event)) = rest.rsplit_once('.')
        && is_id(id)
    {
        return cut(format!("{topic}:*.{event}").into());
    }
    cut(name)
}

fn cut(name: Cow<str>) -> Cow<str> {
    if name.len() <= MAX_NAME_LEN {
        return name;
    }
    format!("{}{CUT}", &name[..name.floor_char_boundary(MAX_NAME_LEN)]).into()
}

fn is_word(text: &str) -> bool {
    (1..=24).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_alphabetic())
}

fn is_address(text: &str) -> bool {
    text.contains('@') || text.contains("%40")
}

/// A word may have a digit or two, as `v2`, `oauth2` and `top10` do.
fn is_id(text: &str) -> bool {
    let count = |test: fn(&u8) -> bool| text.bytes().filter(test).count();
    let (digits, capitals) = (count(u8::is_ascii_digit), count(u8::is_ascii_uppercase));
    let is_random_letters =
        text.len() >= 20 && 3 * capitals >= text.len() && count(u8::is_ascii_lowercase) > 0;
    if text.len() > 64 || is_random_letters || is_address(text) {
        return true;
    }
    let stem = text.trim_end_matches(|letter: char| letter.is_ascii_digit());
    let is_numbered = stem.len() < text.len()
        && (stem.ends_with(['-', '_', ':', '=']) || stem.len() == 1 && !["v", "V"].contains(&stem));
    let is_hex = text.len() >= 6 && count(u8::is_ascii_hexdigit) == text.len();
    let is_long_and_unbroken = text.len() >= 20 && count(u8::is_ascii_alphanumeric) == text.len();
    digits >= 3
        || digits > 0 && (count(u8::is_ascii_alphabetic) == 0 || is_numbered || is_hex)
        || digits > 1 && is_long_and_unbroken
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_in_a_path_are_collapsed_and_words_stay() {
        for (path, expected) in [
            ("/", "/"),
            ("//shop/buyItem/", "/shop/buyItem"),
            ("/v2/oauth2/top10/v1beta1/2fa", "/v2/oauth2/top10/v1beta1/2fa"),
            ("/Client/GetPlayerCombinedInfo", "/Client/GetPlayerCombinedInfo"),
            ("/players/7/items/-12/buy", "/players/*/items/*/buy"),
            ("/a/8e03978e-40d5-43e8-bc93-6894a57f9324/deadbeef1", "/a/*/*"),
            ("/a/01ARZ3NDEKTSV4RRFFQ69G5FAV/xKfPqWzLmNbVcRtYuHgJdSaE", "/a/*/*"),
            ("/a/player_7/p3/user1234/ann@example.com/ann%40example.com", "/a/*/*/*/*/*"),
            ("/items/7:buy/12.png/app.js", "/items/*:buy/*.png/app.js"),
            ("/shop;jsessionid=secret/buy", "/shop/buy"),
        ] {
            assert_eq!(of_http(&Method::GET, path), format!("GET {expected}"));
        }
    }

    #[test]
    fn a_message_keeps_its_name_but_for_the_id_of_a_topic() {
        for name in ["buy", "match_data_send.5", "1001", "room:lobby.shout", "shop:buy"] {
            assert_eq!(of_message(name.as_bytes()), name);
        }
        assert_eq!(of_message(b"room:42.shout"), "room:*.shout");
        let long = "é".repeat(5000);
        assert_eq!(of_message(long.as_bytes()), format!("{}{CUT}", "é".repeat(64)));
    }
}

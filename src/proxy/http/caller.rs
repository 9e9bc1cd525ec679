//! Who sent a request, as far as its headers tell when `player` does not.

use http::{
    HeaderMap, HeaderValue,
    header::{AUTHORIZATION, COOKIE},
};

use crate::message::Digest;

/// Parts of the names of cookies that never stand for a player: those of balancers, of content
/// networks and of analytics, and preferences.
const BYSTANDERS: &[&str] = &[
    "affinity",
    "awsalb",
    "awselb",
    "backend",
    "balanc",
    "gclb",
    "ingress",
    "route",
    "server",
    "sticky",
    "__cf",
    "_cfuvid",
    "cf_clearance",
    "_fbp",
    "_gcl_",
    "consent",
    "lang",
    "locale",
    "theme",
];
/// More of them, too short to look for within a name.
const SHORT_BYSTANDERS: &[&str] = &["lb", "srv", "node", "_ga", "_gat", "_gid"];
/// Parts of the names of headers and cookies that say who is calling.
const PERSONAL: &[&str] = &[
    "account", "api-key", "apikey", "auth", "device", "jwt", "login", "player", "sess", "sid",
    "ticket", "token", "uid", "user",
];
/// Parts of such names, after which the value may be new on every try.
const FLEETING: &[&str] = &["agent", "captcha", "csrf", "date", "nonce", "sign", "time", "xsrf"];
/// A shorter value is a flag or a server's number, which many players share.
const SHORTEST_SESSION_ID: usize = 12;

/// Whether another player could come by the same key.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Key {
    Guessable,
    /// It holds a UUID, or a random token as long as a ULID.
    Random,
}

impl Key {
    pub(super) fn of(key: &str) -> Self {
        let is_varied =
            |run: &str| run.bytes().fold(0u128, |seen, byte| seen | 1 << byte).count_ones() >= 7;
        let is_mixed =
            |run: &str| run.contains(char::is_numeric) && run.contains(char::is_alphabetic);
        let undashed = key.replace('-', "");
        let mut hex = undashed.split(|c: char| !c.is_ascii_hexdigit());
        let mut tokens = key.split(|c: char| !c.is_ascii_alphanumeric());
        let is_random = hex.any(|run| run.len() >= 32 && is_varied(run))
            || tokens.any(|run| run.len() >= 26 && is_varied(run) && is_mixed(run));
        if is_random { Self::Random } else { Self::Guessable }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Caller<'a> {
    pub player: Option<Digest>,
    pub headers: &'a HeaderMap,
}

impl Caller<'_> {
    /// What tells this caller from the others, if anything does.
    pub(super) fn credential(self, key: Key) -> Option<Digest> {
        let lines = || self.headers.get_all(AUTHORIZATION).iter().map(HeaderValue::as_bytes);
        let is_basic =
            |line: &[u8]| line.get(..6).is_some_and(|it| it.eq_ignore_ascii_case(b"basic "));
        self.player.or_else(|| {
            if lines().all(<[u8]>::is_empty) {
                return self.cookie_credential(key);
            }
            // Often one password for a whole site or app, with the player in a cookie.
            let cookies = lines().any(is_basic).then(|| self.cookie_credential(key)).flatten();
            let cookies = cookies.as_ref().map_or(&[][..], Digest::as_ref);
            Some(Digest::of([b"authorization", cookies].into_iter().chain(lines())))
        })
    }

    /// Binds a request's `content` to all else that says who sent it. Players who share a
    /// credential and a key then meet a conflict, and not each other's replies.
    pub(super) fn sign(self, content: Digest, key: Key) -> Digest {
        if key == Key::Random || self.player.is_some() {
            return content;
        }
        let mut signs = self.cookies();
        signs.extend(
            self.headers.iter().map(|(name, value)| Pair {
                name: name.as_str().as_bytes(),
                value: value.as_bytes(),
            }),
        );
        signs.retain(Pair::is_personal);
        digest(content.as_ref(), signs)
    }

    /// The fewer cookies count, the fewer can change between tries. One is left out only where what
    /// remains, or the key itself, still tells players apart.
    fn cookie_credential(self, key: Key) -> Option<Digest> {
        let mut cookies = self.cookies();
        if cookies.iter().all(Pair::is_bystander) {
            return None;
        }
        let is_own =
            |cookie: &Pair| key == Key::Random || cookie.value.len() >= SHORTEST_SESSION_ID;
        if cookies.iter().any(|cookie| cookie.is_session() && is_own(cookie)) {
            cookies.retain(Pair::is_personal);
        } else if key == Key::Random || cookies.iter().any(Pair::is_personal) {
            cookies.retain(|cookie| !cookie.is_bystander());
        }
        Some(digest(b"cookie", cookies))
    }

    fn cookies(&self) -> Vec<Pair<'_>> {
        let lines = self.headers.get_all(COOKIE).into_iter();
        let cookies = lines.flat_map(|line| line.as_bytes().split(|&byte| byte == b';'));
        let cookies = cookies.map(<[u8]>::trim_ascii).filter(|cookie| !cookie.is_empty());
        cookies.map(Pair::of_cookie).collect()
    }
}

/// A cookie or a header.
struct Pair<'a> {
    name: &'a [u8],
    value: &'a [u8],
}

impl<'a> Pair<'a> {
    fn of_cookie(cookie: &'a [u8]) -> Self {
        match memchr::memchr(b'=', cookie) {
            Some(equals) => Self { name: &cookie[..equals], value: &cookie[equals + 1..] },
            None => Self { name: b"", value: cookie },
        }
    }

    fn mentions(&self, words: &[&str]) -> bool {
        let name = String::from_utf8_lossy(self.name).to_ascii_lowercase();
        words.iter().any(|word| name.contains(word))
    }

    fn is_bystander(&self) -> bool {
        let is_listed = |name: &&str| self.name.eq_ignore_ascii_case(name.as_bytes());
        let is_short = SHORT_BYSTANDERS.iter().any(is_listed) || self.name.starts_with(b"_ga_");
        is_short || self.mentions(BYSTANDERS) && !self.is_personal()
    }

    fn is_personal(&self) -> bool {
        self.mentions(PERSONAL) && !self.mentions(FLEETING)
    }

    /// A balancer's `sticky-session` is no player's own.
    fn is_session(&self) -> bool {
        let is_named = self.mentions(&["sess"]) || self.name.to_ascii_lowercase().ends_with(b"sid");
        is_named && self.is_personal() && !self.mentions(BYSTANDERS)
    }
}

/// The same for any order, except among pairs of one name, where servers go by the order.
fn digest(first: &[u8], mut pairs: Vec<Pair>) -> Digest {
    pairs.sort_by_key(|pair| pair.name);
    Digest::of([first].into_iter().chain(pairs.iter().flat_map(|pair| [pair.name, pair.value])))
}

#[cfg(test)]
mod tests {
    use super::{Key::*, *};

    #[test]
    fn tells_random_keys_from_counted_ones() {
        for (key, expected) in [
            ("8e03978e-40d5-43e8-bc93-6894a57f9324", Random),
            ("order:8E03978E40D543E8BC936894A57F9324", Random),
            ("01ARZ3NDEKTSV4RRFFQ69G5FAV", Random),
            ("1", Guessable),
            ("00000000-0000-4000-8000-000000000017", Guessable),
            ("purchase-player42-item7-1767340800000", Guessable),
        ] {
            assert_eq!(Key::of(key), expected, "{key}");
        }
    }

    fn credential(cookies: &str, key: Key) -> Option<Digest> {
        let headers = &HeaderMap::from_iter([(COOKIE, cookies.parse().unwrap())]);
        Caller { player: None, headers }.credential(key)
    }

    #[test]
    fn cookies_that_say_nothing_of_the_player_may_change() {
        for (first, second, key) in [
            ("a=1; b=2", "b=2;a=1", Guessable),
            ("PHPSESSID=0123456789abcdef; seen=1", "seen=2; PHPSESSID=0123456789abcdef", Guessable),
            ("token=ann; AWSALB=x; _ga_1=1", "token=ann; AWSALB=y", Guessable),
            ("sid=ann; seen=1", "sid=ann; seen=2; csrftoken=x", Random),
            ("p=ann; __cf_bm=1", "p=ann; __cf_bm=2", Random),
        ] {
            assert_eq!(
                credential(first, key).unwrap(),
                credential(second, key).unwrap(),
                "{first}"
            );
        }
    }

    #[test]
    fn cookies_that_may_name_the_player_count() {
        for (first, second, key) in [
            ("sid=3; p=ann", "sid=3; p=bob", Guessable),
            ("sticky-session=0123456789ab; p=ann", "sticky-session=0123456789ab; p=bob", Guessable),
            ("region=eu; _ga=ann", "region=eu; _ga=bob", Guessable),
            ("sid=ann; sid=bob", "sid=bob; sid=ann", Random),
            ("session=guest; auth=ann", "session=guest; auth=bob", Random),
            ("server_token=ann", "server_token=bob", Random),
            ("p=ann", "p=bob", Random),
        ] {
            assert_ne!(
                credential(first, key).unwrap(),
                credential(second, key).unwrap(),
                "{first}"
            );
        }
    }

    #[test]
    fn a_balancers_cookie_is_no_credential() {
        for cookies in ["SERVERID=s1", "lb=2; lang=en", "BIGipServerpool=1.2.0", " ; "] {
            assert_eq!(credential(cookies, Guessable), None, "{cookies}");
        }
    }
}

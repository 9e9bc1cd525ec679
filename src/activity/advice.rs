//! Writes the TOML that would protect the routes that suffer.

use std::{cmp::Reverse, collections::HashSet, time::Duration};

use super::{
    figures::Summary,
    names::CUT,
    routes::{Name, Transport},
};
use crate::{config, policy::RouteTable, rules::Route};

/// No shorter timeout is suggested, since the slowest replies may not have been seen yet.
const MIN_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Advice {
    /// The position of its route among those that were given.
    pub route: usize,
    pub toml: String,
}

/// Returns the advice in the order for the file, in which no route hides a later one.
pub fn advise(routes: &[(Option<Name>, Summary)], settings: &config::Proxy) -> Vec<Advice> {
    if settings.is_edge() {
        return Vec::new();
    }
    let paths = routes.iter().filter_map(|(name, _)| name.as_ref());
    let paths: Vec<_> = (paths.filter(|name| name.transport == Transport::Http))
        .filter_map(|name| Some((pattern(name, settings)?, name)))
        .collect();
    let mut found = Vec::new();
    for (route, (name, summary)) in routes.iter().enumerate() {
        let Some(name) = name else { continue };
        if !needs_advice(summary) {
            continue;
        }
        let Some(pattern) = pattern(name, settings) else { continue };
        let table = match name.transport {
            Transport::Message => &settings.rules.routes,
            Transport::Http => &settings.http.routes,
        };
        let configured = table.find(pattern.as_bytes(), |route| route.when.is_none());
        let configured = configured.and_then(|(position, _)| table.get(position));
        let fallback = match name.transport {
            Transport::Message => &settings.rules.fallback,
            Transport::Http => &settings.http.fallback,
        };
        let keys = keys(name, summary, configured.map_or(fallback, |(_, route)| route), settings);
        if keys.is_empty() {
            continue;
        }
        let new_table = format!("[[proxy.route]]\nmatch = {}\n{keys}", quoted(&name.text));
        // At the end of the file these would be out of place, so they are comments.
        let commented =
            |text: &str| text.lines().flat_map(|line| ["#   ", line, "\n"]).collect::<String>();
        let toml = match configured {
            None if let Some(others) = tables_for_others(&pattern, &paths) => format!(
                "# A `*` also matches longer paths, so their routes must come first:\n{}",
                commented(&(others + &new_table))
            ),
            None if name.transport == Transport::Http && pattern.ends_with('*') => {
                format!("# This also matches any longer path that begins like it.\n{new_table}")
            }
            None => new_table,
            Some((own, _)) if own == pattern => {
                format!("# Add to your route for {own:?}:\n{}", commented(&keys))
            }
            Some((wider, _)) => format!(
                "# Put above your route for {wider:?}, with that route's keys:\n{}",
                commented(&new_table)
            ),
        };
        found.push((pattern, Advice { route, toml }));
    }
    // A pattern hides only those that have more text of their own.
    found.sort_by_cached_key(|(pattern, _)| {
        (Reverse(pattern.replace('*', "").len()), pattern.matches('*').count(), pattern.clone())
    });
    let mut seen = HashSet::new();
    found.into_iter().filter_map(|(pattern, it)| seen.insert(pattern).then_some(it)).collect()
}

/// Routes with no rules for the other paths in use that a pattern would match, if there are any.
/// Under its `dedup`, their repeats would be swallowed.
fn tables_for_others(pattern: &str, paths: &[(String, &Name)]) -> Option<String> {
    let table = RouteTable::from_iter([(pattern.to_owned(), ())]);
    let is_covered =
        |path: &str| path != pattern && table.find(path.as_bytes(), |()| true).is_some();
    let mut covered: Vec<_> = paths.iter().filter(|(path, _)| is_covered(path)).collect();
    covered.sort_by_key(|(path, _)| (Reverse(path.replace('*', "").len()), path));
    covered.dedup_by(|a, b| a.0 == b.0);
    let tables = covered
        .iter()
        .map(|(_, name)| ["[[proxy.route]]\nmatch = ", &quoted(&name.text), "\n"].concat());
    (!covered.is_empty()).then(|| tables.collect())
}

fn needs_advice(summary: &Summary) -> bool {
    summary.counts.ran_twice() > 0 || summary.counts.unanswered > 0
}

/// The form in which a name would be matched, unless `match` cannot say it.
fn pattern(name: &Name, settings: &config::Proxy) -> Option<String> {
    let text = &*name.text;
    let is_plain = |letter: char| !letter.is_control() && ![CUT, '\u{fffd}'].contains(&letter);
    // In a message's name, only a topic's id has been replaced. Any other star is the client's.
    let has_own_star =
        name.transport == Transport::Message && text.replace(":*.", "").contains('*');
    if text.is_empty() || text != text.trim() || !text.chars().all(is_plain) || has_own_star {
        return None;
    }
    match (name.transport, config::http_pattern(text).ok()?) {
        // Any client can send such a path, and its rule would apply to every request.
        (Transport::Http, Some(pattern))
            if pattern.contains(" /*") && pattern.split('/').skip(1).all(|it| it == "*") =>
        {
            None
        }
        (Transport::Http, Some(pattern)) => Some(pattern),
        (Transport::Message, None) => Some(settings.rules.protocol.route_pattern(text)),
        _ => None,
    }
}

/// The lines that a route lacks, and that its other keys allow.
fn keys(name: &Name, summary: &Summary, route: &Route, settings: &config::Proxy) -> String {
    let (counts, mut keys) = (summary.counts, String::new());
    let is_enveloped =
        name.transport == Transport::Message && settings.rules.client_envelopes.is_some();
    let takes_dedup = route.dedup.is_none()
        && !(route.login || route.sequenced || route.durable.is_some() || is_enveloped);
    if counts.ran_twice() > 0 && takes_dedup {
        keys += &format!("dedup = {{ by = \"content\" }}  # ran twice: {}\n", counts.ran_twice());
    }
    if counts.unanswered > 0 && route.timeout.is_none() {
        let slowest = if counts.late_replies > 0 { summary.latency.quantile(0.99) } else { None };
        let timeout = MIN_TIMEOUT.max(2 * slowest.unwrap_or_default()).as_secs();
        keys += &format!("timeout = \"{timeout}s\"  # unanswered: {}\n", counts.unanswered);
    }
    keys
}

/// `${` would name an environment variable.
fn quoted(text: &str) -> String {
    toml::Value::from(text.replace("${", "$${")).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{activity::figures::Figures, config::Config};

    const FILE: &str = "[[proxy]]\nlisten = 'ws://127.0.0.1:1'\nupstream = 'ws://127.0.0.1:2'
        protocol = 'signalr'\n[[proxy.route]]\nmatch = 'own'\nrate = '5/s'
        [[proxy.route]]\nmatch = 'shop.*'\n";

    #[test]
    fn the_advice_passes_check_whatever_the_names() {
        let messages =
            ["buy", "BUY", "own", "a\"'\\b", "${HOME}", "$${HOME}", "chat message", "é<b>"];
        let no_table =
            ["shop.buy", "", " a", "a\nb", "*", "POST /buy", "delete *", "GET http://a/", "ANY /a"];
        let http = ["POST /*", "POST /a/*", "POST /a/*/buy", "POST /A/*", "PURGE /", "POST /a/*/*"];
        let foreign = ["POST /a/:id", "POST /{id}", "odd /a"];
        let routes: Vec<_> = [
            (Transport::Message, [&messages[..], &no_table]),
            (Transport::Http, [&http, &foreign]),
        ]
        .into_iter()
        .flat_map(|(transport, names)| names.concat().into_iter().map(move |it| (transport, it)))
        .map(|(transport, text)| {
            let mut summary = Figures::new(0).summarize(0);
            (summary.counts.retries, summary.counts.unanswered) = (1, 1);
            (Some(Name { transport, text: text.into() }), summary)
        })
        .collect();
        let proxy = |text: &str| Config::parse(text, "tideover.toml").unwrap().proxies.remove(0);
        let advice: String = advise(&routes, &proxy(FILE)).into_iter().map(|it| it.toml).collect();
        let advised = proxy(&format!("{FILE}{advice}"));
        assert_eq!(
            (advised.rules.routes.iter().count(), advised.http.routes.iter().count()),
            (8, 2)
        );
        assert_eq!(advised.http.find(&http::Method::POST, "/a/7/move"), None);
        for name in messages.into_iter().filter(|name| *name != "own") {
            let name = name.to_ascii_lowercase();
            let (_, route) = advised.rules.routes.find(name.as_bytes(), |_| true).expect(&name);
            assert!(route.dedup.is_some() && route.timeout == Some(MIN_TIMEOUT));
        }
    }
}

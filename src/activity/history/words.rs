//! Says what the history holds in words that a person in support can pass on.

use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime},
};

use super::{
    layout::Span,
    row::{Delivery, Double, Fate, Row},
    search::Gap,
};

/// The summary names this many routes.
const MAX_ROUTES: usize = 10;

pub fn describe_fate(row: &Row) -> String {
    let status = row.status.map(|status| format!(" (HTTP {status})")).unwrap_or_default();
    let reason = row.reason.as_deref().unwrap_or_default().replace('_', " ");
    let mut text = match row.fate {
        Fate::Ran if row.delivery == Delivery::NotExpected => {
            "Ran. It was passed to the server, and expects no reply.".to_owned()
        }
        Fate::Ran => format!("Ran. The server answered it{status}."),
        Fate::Declined => format!("Declined by the server{status}."),
        Fate::Duplicate => "Stopped as a duplicate. It did not reach the server.".to_owned(),
        Fate::Refused => format!("Refused by the sidecar ({reason}). It did not reach the server."),
        Fate::Unknown if row.millis.is_some() => {
            format!("Unknown. The server failed{status}, and may have run it.")
        }
        Fate::Unknown => "Unknown. The server has not answered, and may have run it.".to_owned(),
    };
    text += match row.double {
        Some(Double::Retry) => " It was probably a retry of an equal request.",
        Some(Double::Tap) => " It was probably a double tap.",
        None => "",
    };
    text
}

pub fn describe_delivery(row: &Row) -> String {
    let reply = if row.fate == Fate::Duplicate { "The first copy's reply" } else { "The reply" };
    let after = duration(row.millis.unwrap_or_default());
    let reason = row.reason.as_deref().map(|reason| reason.replace('_', " "));
    match (row.delivery, reason) {
        (Delivery::NotExpected, _) => "No reply was expected.".to_owned(),
        (Delivery::NoReply, Some(reason)) => format!("The player was given an error ({reason})."),
        (Delivery::NoReply, None) => "No reply was delivered.".to_owned(),
        (Delivery::Delivered, _) => format!("{reply} was delivered after {after}."),
        (Delivery::Late, _) => {
            format!("{reply} was delivered late, after {after}. The game may have given up on it.")
        }
        (Delivery::AfterError, reason) => format!(
            "{reply} came late, after {after}, and was not delivered. The player had been given an \
             error ({}).",
            reason.unwrap_or_default()
        ),
        (Delivery::ClientGone, _) => {
            format!(
                "{reply} came after {after}, and was not delivered. The player had disconnected."
            )
        }
        (Delivery::Unconfirmed, _) => {
            format!(
                "{reply} was sent after {after}, but the connection then failed. It may be lost."
            )
        }
    }
}

pub fn describe_gap(gap: &Gap) -> String {
    let between =
        |Span(from, to): &Span| format!("between {} and {}", time(*from), time(*to + 999));
    match gap {
        Gap::Before(start) => format!("Nothing is kept from before {}.", time(*start)),
        Gap::Dropped(span) => {
            format!(
                "This player had too many requests to keep, and some {} are missing.",
                between(span)
            )
        }
        Gap::Lost(span) => format!(
            "The history had no room for some requests {}, which may have been this player's.",
            between(span)
        ),
        Gap::Killed(span) => format!(
            "A sidecar stopped without warning {}, and its last requests may be missing.",
            between(span)
        ),
        Gap::Unread(until) => format!(
            "There are too many requests to read at once. Search again for those before {}.",
            time(*until + 999)
        ),
        Gap::Unwritten => "The latest requests have not reached the store yet.".to_owned(),
        Gap::StoreFailed(cause) => format!("The store could not be read: {cause}."),
    }
}

/// Each route gets a line. Those with a request that may have run twice come first.
pub fn summarize<'a>(rows: impl Iterator<Item = &'a Row>, gaps: &[Gap]) -> Vec<String> {
    let mut routes = BTreeMap::<&str, Vec<&Row>>::new();
    for row in rows {
        routes.entry(&row.route).or_default().push(row);
    }
    if routes.is_empty() {
        return vec![
            "Nothing was found. Requests on a route that no rule guards are not kept.".into(),
        ];
    }
    let mut lines: Vec<_> =
        routes.iter().map(|(route, rows)| summarize_route(route, rows, gaps)).collect();
    lines.sort_by_key(|(warning, _)| warning.is_none());
    let left_out = lines.len().saturating_sub(MAX_ROUTES);
    let joined =
        |(warning, counts): (Option<String>, String)| counts + &warning.unwrap_or_default();
    let mut lines: Vec<_> = lines.into_iter().take(MAX_ROUTES).map(joined).collect();
    if left_out > 0 {
        lines.push(format!("More routes are in the rows below: {left_out}."));
    }
    lines
}

/// Returns a warning if equal requests may have run more than once, and the counts.
fn summarize_route(route: &str, rows: &[&Row], gaps: &[Gap]) -> (Option<String>, String) {
    let fates = [
        (Fate::Ran, "ran"),
        (Fate::Unknown, "unknown"),
        (Fate::Declined, "declined by the server"),
        (Fate::Duplicate, "stopped as a duplicate"),
        (Fate::Refused, "refused by the sidecar"),
    ];
    let counts = fates.into_iter().filter_map(|(fate, words)| {
        let count = rows.iter().filter(|row| row.fate == fate).count();
        (count > 0 || fate == Fate::Ran).then(|| format!("{count} {words}"))
    });
    let counts = format!("{route}: {}.", counts.collect::<Vec<_>>().join(", "));

    // For each content, the times of the requests that ran, and how many more may have.
    let mut equal = BTreeMap::<u64, (Vec<u64>, usize)>::new();
    for row in rows {
        match (row.content, row.fate) {
            (Some(content), Fate::Ran) => equal.entry(content).or_default().0.push(row.time),
            (Some(content), Fate::Unknown) => equal.entry(content).or_default().1 += 1,
            _ => {}
        }
    }
    let worst = equal.values().max_by_key(|(ran, unknown)| (ran.len() > 1, ran.len() + unknown));
    let warning = match worst {
        Some((ran, _)) if ran.len() > 1 => {
            let closest = ran.windows(2).map(|pair| pair[0].abs_diff(pair[1])).min().unwrap_or(0);
            let (times, apart) = match ran.len() {
                2 => ("twice".to_owned(), ""),
                count => (format!("{count} times"), "at the closest "),
            };
            Some(format!(" An equal request ran {times}, {apart}{} apart.", duration(closest)))
        }
        Some((ran, unknown)) if ran.len() + unknown > 1 => {
            Some(" An equal request may have run more than once: check the server's books.".into())
        }
        _ => None,
    };
    let possible_runs = || rows.iter().filter(|row| matches!(row.fate, Fate::Ran | Fate::Unknown));
    let unread = possible_runs().filter(|row| row.content.is_none()).count();
    if warning.is_none() && unread > 0 && possible_runs().count() > 1 {
        return (Some(format!(" The content of {unread} could not be compared.")), counts);
    }
    if warning.is_none() && rows.len() > 1 {
        let among = if gaps.is_empty() { "" } else { " among the rows found" };
        return (None, format!("{counts} No equal requests ran twice{among}."));
    }
    (warning, counts)
}

fn duration(millis: u64) -> String {
    match millis {
        ..1000 => format!("{millis} ms"),
        1000..120_000 => format!("{:.1} s", millis as f64 / 1000.0),
        _ => humantime::format_duration(Duration::from_secs(millis / 60_000 * 60)).to_string(),
    }
}

fn time(millis: u64) -> humantime::Rfc3339Timestamp {
    humantime::format_rfc3339_seconds(SystemTime::UNIX_EPOCH + Duration::from_millis(millis))
}

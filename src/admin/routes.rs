//! `GET /routes`: the figures of each route that clients use, and the TOML for those that suffer.

use std::{cmp::Reverse, time::Duration};

use serde_json::{Value, json};

use super::{
    health::label,
    query::{Answer, Query},
};
use crate::{
    activity::{Counts, Name, Summary, advise},
    app::Proxy,
};

/// The name of the row for the routes that the table has no room for.
const OTHERS: &str = "(other routes)";

struct Row<'a> {
    proxy: &'a str,
    name: Option<Name>,
    summary: Summary,
    toml: Option<String>,
}

/// Rows with a higher key come first.
type Order = fn(&Summary) -> (u64, u64);

pub fn list(proxies: &[Proxy], query: &str) -> Answer {
    let query = Query::parse(query, &["name", "sort", "limit"])?;
    let order = query.get("sort", "`trouble`, `slowest` or `busiest`", order)?.unwrap_or(trouble);
    let limit = query.limit()?.unwrap_or(usize::MAX);
    let labels: Vec<_> = (0..proxies.len()).map(|position| label(proxies, position)).collect();
    let (mut rows, mut files, mut totals) = (Vec::new(), Vec::new(), Counts::default());
    for (proxy, label) in proxies.iter().zip(&labels) {
        let routes = proxy.activity().map(|activity| activity.routes()).unwrap_or_default();
        let (advice, first) = (advise(&routes, &proxy.settings()), rows.len());
        for (name, summary) in routes {
            totals += summary.counts;
            rows.push(Row { proxy: label, name, summary, toml: None });
        }
        if !advice.is_empty() {
            let toml: Vec<_> = advice.iter().map(|advice| advice.toml.as_str()).collect();
            files.push(json!({ "proxy": label, "toml": toml.join("\n") }));
        }
        for advice in advice {
            rows[first + advice.route].toml = Some(advice.toml);
        }
    }
    let timed =
        rows.iter().filter(|row| row.name.is_some() && row.summary.latency.mean().is_some());
    let slowest = timed.max_by_key(|row| row.summary.latency.mean()).map(row_json);
    let wanted = query.text("name").to_lowercase();
    rows.retain(|row| row.text().to_lowercase().contains(&wanted));
    let rank = |row: &Row| (row.name.is_none(), Reverse(order(&row.summary)));
    rows.sort_by(|a, b| rank(a).cmp(&rank(b)).then_with(|| a.name.cmp(&b.name)));
    Ok(json!({
        "routes": rows.iter().take(limit).map(row_json).collect::<Value>(),
        "more": rows.len().saturating_sub(limit),
        "slowest": slowest,
        "totals": counts_json(totals),
        "advice": files,
    }))
}

fn order(name: &str) -> Option<Order> {
    match name {
        "trouble" => Some(trouble),
        "slowest" => Some(|it| (it.latency.mean().unwrap_or_default().as_micros() as u64, 0)),
        "busiest" => Some(|it| ((it.rate * 1000.0) as u64, it.counts.requests)),
        _ => None,
    }
}

fn trouble(Summary { counts, .. }: &Summary) -> (u64, u64) {
    let harm = counts.ran_twice() + counts.unanswered + counts.server_errors + counts.unprotected;
    (harm, counts.requests)
}

impl Row<'_> {
    fn text(&self) -> &str {
        self.name.as_ref().map_or(OTHERS, |name| &name.text)
    }
}

fn counts_json(counts: Counts) -> Value {
    let mut json = json!(counts);
    json["ran_twice"] = counts.ran_twice().into();
    json
}

fn row_json(row: &Row) -> Value {
    let Summary { counts, latency, rate } = &row.summary;
    let seconds = |time: Option<Duration>| json!(time.map(|time| time.as_secs_f64()));
    let mut json = counts_json(*counts);
    json["proxy"] = row.proxy.into();
    json["name"] = row.text().into();
    json["transport"] = json!(row.name.as_ref().map(|name| name.transport));
    json["rate"] = (*rate).into();
    json["mean_seconds"] = seconds(latency.mean());
    json["p50_seconds"] = seconds(latency.quantile(0.5));
    json["p99_seconds"] = seconds(latency.quantile(0.99));
    json["toml"] = json!(row.toml);
    json
}

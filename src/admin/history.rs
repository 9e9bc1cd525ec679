//! `POST /history`: what became of one player's guarded requests. It is no `GET`, so that a token
//! never stands in a URL.

use std::{
    collections::HashMap,
    time::{Duration, SystemTime},
};

use http::{Request, StatusCode};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use serde_json::{Value, json};

use super::{
    health::label,
    query::{Answer, Query},
};
use crate::{
    activity::history::{
        self, Labels, Row, describe_delivery, describe_fate, describe_gap, summarize, unix_millis,
    },
    app::Status,
};

/// A token may be as long as the head of a request, and three times that once it is encoded.
const MAX_BODY: usize = 256 * 1024;
const BODY_TIMEOUT: Duration = Duration::from_secs(10);
const USUAL_ROWS: usize = 50;
const MAX_ROWS: usize = 1000;

pub async fn search(status: &Status, request: Request<Incoming>) -> Answer {
    let form = read_form(request).await?;
    let Some(history) = &status.history else {
        return Err((
            StatusCode::NOT_FOUND,
            "no history is kept, since `history.keep` is 0".into(),
        ));
    };
    let time = |name| form.get(name, "a time in UTC, such as 2027-01-02T09:00:00Z", parse_time);
    let (from, to) = (time("from")?, time("to")?.unwrap_or(u64::MAX));
    if from.is_some_and(|from| from > to) {
        return Err(bad("`from` must not be later than `to`"));
    }
    let before = form.get("before", "the `next` of an earlier answer", |text| {
        let (time, number) = text.split_once('.')?;
        Some((time.parse::<u64>().ok()?, number.parse::<u64>().ok()?))
    })?;
    let limit = form.limit()?.unwrap_or(USUAL_ROWS).min(MAX_ROWS);
    let settings: Vec<_> = status.proxies.iter().map(|proxy| proxy.settings()).collect();
    let scopes = status.proxies.iter().filter_map(|proxy| Some(proxy.activity()?.scope));
    let proxies = scopes.zip(settings.iter().map(AsRef::as_ref)).collect();
    let query =
        history::Query { who: form.text("who"), proxies, from, to, route: form.text("route") };
    let found = history.search(&query).await;

    let mut equal = HashMap::<_, usize>::new();
    for (.., row) in &found.rows {
        *equal.entry(row.content).or_default() += 1;
    }
    let place = |row: &Row| (row.time, row.number);
    let start = found.rows.partition_point(|(.., row)| before.is_some_and(|it| place(row) >= it));
    let page = &found.rows[start..found.rows.len().min(start + limit)];
    let last = page.last().filter(|_| start + page.len() < found.rows.len());
    let rows = page.iter().map(|(proxy, labels, row)| {
        let mut json = row_json(*labels, row);
        json["proxy"] = label(&status.proxies, *proxy).into();
        json["equal_rows"] = json!(row.content.map_or(0, |_| equal[&row.content] - 1));
        json
    });
    Ok(json!({
        "summary": summarize(found.rows.iter().map(|(.., row)| row), &found.gaps),
        "rows": rows.collect::<Value>(),
        "total": found.rows.len(),
        "next": last.map(|(.., row)| format!("{}.{}", row.time, row.number)),
        "complete": found.gaps.is_empty(),
        "missing": found.gaps.iter().map(describe_gap).collect::<Value>(),
        "kept_from": time_json(found.kept_from),
    }))
}

async fn read_form(request: Request<Incoming>) -> Answer<Query> {
    if request.uri().query().is_some() {
        return Err(bad("send the parameters as a form in the body, since URLs end up in logs"));
    }
    let body = Limited::new(request.into_body(), MAX_BODY).collect();
    let Ok(Ok(body)) = tokio::time::timeout(BODY_TIMEOUT, body).await else {
        return Err(bad("the body must be a form of at most 256 KiB"));
    };
    let form = Query::parse(body.to_bytes(), &["who", "from", "to", "route", "before", "limit"])?;
    if form.text("who").is_empty() {
        return Err(bad("`who` must be a player's token or account id"));
    }
    Ok(form)
}

fn bad(cause: &str) -> (StatusCode, String) {
    (StatusCode::BAD_REQUEST, cause.into())
}

fn parse_time(text: &str) -> Option<u64> {
    humantime::parse_rfc3339_weak(text.trim()).ok().map(unix_millis)
}

fn time_json(millis: u64) -> Value {
    let time = SystemTime::UNIX_EPOCH + Duration::from_millis(millis);
    humantime::format_rfc3339_millis(time).to_string().into()
}

fn row_json(labels: Labels, row: &Row) -> Value {
    let hex = |hash: Option<u64>| hash.map(|hash| format!("{hash:016x}"));
    json!({
        "time": time_json(row.time),
        "route": row.route,
        "id": row.id,
        "player": hex(labels.player),
        "outcome": row.fate,
        "outcome_text": describe_fate(row),
        "reply": row.delivery,
        "reply_text": describe_delivery(row),
        "status": row.status,
        "reason": row.reason,
        "seconds": row.millis.map(|millis| millis as f64 / 1000.0),
        "double": row.double,
        "content": hex(row.content),
    })
}

//! Adds the processes that an upgrade has replaced to what the admin port shows, since their
//! sessions are still this sidecar's.

use std::{collections::BTreeMap, time::Duration};

use futures_util::future::join_all;
use http::{Method, Request, StatusCode};
use http_body_util::BodyExt;
use serde_json::{Value, json};

use super::{
    api::PAGE,
    client,
    response::{Response, content, text},
};
use crate::cluster::{Predecessor, Predecessors};

/// This is longer than a process waits for its sessions' snapshots.
const TIMEOUT: Duration = Duration::from_secs(3);

/// Completes this process's `own` answer to a request of the API.
pub async fn complete(own: Response, request: &Request<()>, all: &Predecessors) -> Response {
    let path: Vec<_> = request.uri().path().split('/').skip(1).collect();
    let target = request.uri().path_and_query().map_or("/", |target| target.as_str());
    let ask_all = || ask_all(all, request.method(), target);
    match (path.as_slice(), own.status()) {
        (["sessions"], StatusCode::OK) => merge_sessions(own, ask_all().await).await,
        (["sessions", _], StatusCode::NOT_FOUND) => {
            let mut answers = ask_all().await.into_iter().filter_map(|(_, answer)| answer);
            answers.next().map_or(own, |json| content("application/json", json))
        }
        (["trace"], StatusCode::OK) => {
            ask_all().await;
            own
        }
        (["processes"], _) if request.method() == Method::GET => {
            let replaced: Vec<_> = all.living().map(|process| process.pid).collect();
            let list = json!({ "current": std::process::id(), "replaced": replaced });
            content("application/json", format!("{list:#}\n"))
        }
        (["processes", pid, "drain"], _) if request.method() == Method::POST => {
            match all.living().find(|process| pid.parse() == Ok(process.pid)) {
                Some(process) => match ask(process, &Method::POST, "/drain").await {
                    Some(line) => text(StatusCode::ACCEPTED, line.trim()),
                    None => text(StatusCode::BAD_GATEWAY, "that process does not answer"),
                },
                None => text(StatusCode::NOT_FOUND, "there is no such replaced process"),
            }
        }
        _ => own,
    }
}

/// Adds each replaced process's series, with its id in the label `replaced`.
pub async fn add_metrics(own: String, all: &Predecessors) -> String {
    let others = ask_all(all, &Method::GET, "/metrics").await;
    if others.is_empty() {
        return own;
    }
    // The format wants each metric's lines together, and its description only once.
    let mut metrics: BTreeMap<_, _> =
        blocks(&own).map(|(name, it)| (name, it.to_owned())).collect();
    for (pid, text) in &others {
        // An older version may reject a file that is right for this one.
        let blocks = blocks(text.as_deref().unwrap_or_default());
        for (name, block) in blocks.filter(|(name, _)| *name != "tideover_config_valid") {
            let (comments, samples): (Vec<_>, _) =
                block.lines().partition(|it| it.starts_with('#'));
            let merged = metrics.entry(name).or_insert_with(|| comments.join("\n"));
            for (name, rest) in
                samples.iter().filter_map(|line| line.split_at_checked(line.find(['{', ' '])?))
            {
                let rest =
                    rest.strip_prefix('{').map_or(format!("}}{rest}"), |it| format!(",{it}"));
                merged.push_str(&format!("\n{name}{{replaced=\"{pid}\"{rest}"));
            }
        }
    }
    metrics.into_values().map(|block| block + "\n\n").collect()
}

/// The exporter ends each metric with an empty line.
fn blocks(metrics: &str) -> impl Iterator<Item = (&str, &str)> {
    metrics
        .split("\n\n")
        .filter_map(|block| Some((block.strip_prefix("# ")?.split(' ').nth(1)?, block.trim_end())))
}

/// A later process has higher session numbers, so the lists are in order end to end.
async fn merge_sessions(own: Response, others: Vec<(u32, Option<String>)>) -> Response {
    if others.is_empty() {
        return own;
    }
    let Ok(own) = own.into_body().collect().await;
    let own = String::from_utf8(own.to_bytes().into()).ok();
    let (mut sessions, mut more, mut unlisted) = (Vec::new(), false, Vec::new());
    for (pid, answer) in others.into_iter().chain([(std::process::id(), own)]) {
        let mut page: Value = answer.and_then(|json| json.parse().ok()).unwrap_or_default();
        more |= page["more"] == true;
        match page.get_mut("sessions").and_then(Value::as_array_mut) {
            Some(listed) => sessions.append(listed),
            None => unlisted.push(pid),
        }
    }
    more |= sessions.len() > PAGE;
    sessions.truncate(PAGE);
    let page = json!({ "sessions": sessions, "more": more, "unlisted_processes": unlisted });
    content("application/json", format!("{page:#}\n"))
}

async fn ask_all(all: &Predecessors, method: &Method, target: &str) -> Vec<(u32, Option<String>)> {
    let ask = async |process: &Predecessor| (process.pid, ask(process, method, target).await);
    join_all(all.living().map(ask)).await
}

/// Returns the body of a success.
async fn ask(process: &Predecessor, method: &Method, target: &str) -> Option<String> {
    let exchange = async {
        let stream = process.connect_admin().await?;
        let request = Request::builder().method(method).uri(target);
        client::send(stream, request).await.ok()
    };
    tokio::time::timeout(TIMEOUT, exchange).await.ok()?
}

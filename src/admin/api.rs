//! The admin API: sessions, the outcomes of requests, and the trace.

use std::time::Duration;

use http::{Request, StatusCode};
use serde_json::{Value, json};
use tokio::sync::mpsc;

use super::{
    query::{Answer, Query},
    response::{self, Response},
    routes,
};
use crate::{
    app::Proxy,
    message::{Digest, Outcome, Reason},
    relay::{Command, Snapshot},
    telemetry::journal::{Entry, Trace},
    upstream::Destination,
};

/// One answer has at most this many rows.
pub const PAGE: usize = 1000;
/// A session answers in its next turn. Only one that is still being opened takes this long.
const SNAPSHOT_TIMEOUT: Duration = Duration::from_secs(2);

pub async fn answer(request: &Request<()>, proxies: &[Proxy]) -> Response {
    let query = request.uri().query().unwrap_or_default();
    let path: Vec<_> = request.uri().path().split('/').skip(1).collect();
    let answer = match (request.method().as_str(), path.as_slice()) {
        ("GET", ["sessions"]) => list_sessions(proxies, query).await,
        ("GET", ["sessions", number]) => inspect_session(proxies, number).await,
        ("DELETE", ["sessions", number]) => end_session(proxies, number),
        ("GET", ["routes"]) => routes::list(proxies, query),
        ("GET", ["requests"]) => find_requests(proxies, query),
        ("PUT", ["trace"]) => set_trace(proxies, query),
        ("DELETE", ["trace"]) => set_trace(proxies, ""),
        _ => Err((StatusCode::NOT_FOUND, "there is no such method and path".into())),
    };
    response::json(answer)
}

async fn list_sessions(proxies: &[Proxy], query: &str) -> Answer {
    let query = Query::parse(query, &["player", "address", "upstream", "after"])?;
    let (player, address) =
        (query.player()?, query.get("address", "an IP address", |text| text.parse().ok())?);
    let after = query.session("after")?.unwrap_or(0);
    let mut snapshots = collect(|reply| {
        let command = Command::Describe { requests: 0, reply };
        for proxy in proxies {
            proxy.sessions().tell_all(&command);
        }
    })
    .await;
    let upstream = query.0.get("upstream").map(|name| name.trim().to_lowercase());
    snapshots.retain(|session| {
        session.number > after
            && upstream.as_ref().is_none_or(|name| leads_to(session, name))
            && is_player(session.player, player)
            && address.is_none_or(|address: std::net::IpAddr| session.address.ip() == address)
    });
    snapshots.sort_unstable_by_key(|session| session.number);
    let sessions: Vec<_> = snapshots.iter().take(PAGE).map(session_json).collect();
    Ok(json!({ "sessions": sessions, "more": snapshots.len() > PAGE }))
}

async fn inspect_session(proxies: &[Proxy], number: &str) -> Answer {
    let snapshots = collect(|reply| {
        tell(proxies, number, &Command::Describe { requests: PAGE, reply });
    });
    let snapshot = snapshots.await.pop().ok_or_else(no_such_session)?;
    let requests = snapshot.awaited.iter().map(|request| {
        json!({
            "id": request.id.to_string(),
            "route": request.route.label(),
            "state": request.stage,
            "seconds": request.waited.as_secs_f64(),
            "tries": request.tries,
        })
    });
    let mut session = session_json(&snapshot);
    session["requests"] = requests.collect();
    Ok(session)
}

fn end_session(proxies: &[Proxy], number: &str) -> Answer {
    if !tell(proxies, number, &Command::End(Reason::Operator)) {
        return Err(no_such_session());
    }
    Ok(json!({ "ended": true }))
}

fn find_requests(proxies: &[Proxy], query: &str) -> Answer {
    let query = Query::parse(query, &["player", "session", "id"])?;
    let (player, session) = (query.player()?, query.session("session")?);
    // The id may have been sent as a number, as a string or as an HTTP key.
    let forms = |id: &String| [id.clone(), format!("{id:?}"), Digest::of([id]).to_string()];
    let ids = query.0.get("id").map(forms);
    let wanted = |entry: &Entry| {
        is_player(entry.player, player)
            && (session.is_none() || session == entry.session)
            && ids.as_ref().is_none_or(|ids| entry.id.as_ref().is_some_and(|id| ids.contains(id)))
    };
    let mut entries: Vec<_> =
        proxies.iter().flat_map(|proxy| proxy.journal().find(wanted, PAGE)).collect();
    entries.sort_by_key(|entry| std::cmp::Reverse(entry.started));
    Ok(json!({ "requests": entries.iter().take(PAGE).map(entry_json).collect::<Value>() }))
}

fn set_trace(proxies: &[Proxy], query: &str) -> Answer {
    let query = Query::parse(query, &["player", "sample"])?;
    let share = |text: &str| text.parse().ok().filter(|share| (0.0..=1.0).contains(share));
    let sample = query.get("sample", "a share from 0 to 1", share)?.unwrap_or(0.0);
    let trace = Trace { player: query.player()?, sample };
    for proxy in proxies {
        proxy.journal().set_trace(trace);
    }
    Ok(json!({ "player": query.0.get("player"), "sample": trace.sample }))
}

/// Sends a command, and returns whether there is such a session.
fn tell(proxies: &[Proxy], number: &str, command: &Command) -> bool {
    let told = |number| proxies.iter().any(|proxy| proxy.sessions().tell(number, command));
    number.parse().is_ok_and(told)
}

/// Collects one snapshot from each session that `ask` hands the sender to.
async fn collect(ask: impl FnOnce(mpsc::UnboundedSender<Snapshot>)) -> Vec<Snapshot> {
    let (sender, mut replies) = mpsc::unbounded_channel();
    ask(sender);
    let mut snapshots = Vec::new();
    let all = async { while replies.recv_many(&mut snapshots, PAGE).await > 0 {} };
    let _ = tokio::time::timeout(SNAPSHOT_TIMEOUT, all).await;
    snapshots
}

fn is_player(player: Option<Digest>, wanted: Option<u64>) -> bool {
    wanted.is_none() || player.map(Digest::short) == wanted
}

/// A server goes by its entry in `upstream`, with or without the scheme, or by its address.
fn leads_to(session: &Snapshot, name: &str) -> bool {
    session.upstream.as_deref().is_some_and(|Destination { endpoint, address }| {
        let name = name.split_once("://").map_or(name, |(_, rest)| rest).trim_end_matches('/');
        name == endpoint.authority()
            || name == endpoint.host
            || address.is_some_and(|it| name == it.to_string() || name == it.ip().to_string())
    })
}

fn no_such_session() -> (StatusCode, String) {
    (StatusCode::NOT_FOUND, "there is no such session".into())
}

fn session_json(session: &Snapshot) -> Value {
    json!({
        "session": session.number,
        "process": std::process::id(),
        "address": session.address,
        "linked": session.linked,
        "upstream": session.upstream.as_ref().map(|to| to.endpoint.to_string()),
        "upstream_address": session.upstream.as_ref().and_then(|to| to.address),
        "player": session.player.map(|player| player.to_string()),
        "seconds": session.age.as_secs(),
        "held_seconds": session.held_for.map(|time| time.as_secs()),
        "buffered_bytes": session.buffered_bytes,
        "pending": session.pending,
    })
}

fn entry_json(entry: &Entry) -> Value {
    json!({
        "session": entry.session,
        "player": entry.player.map(|player| player.to_string()),
        "id": entry.id,
        "route": entry.route,
        "state": entry.state,
        "outcome": entry.outcome.map(Outcome::label),
        "started": humantime::format_rfc3339_millis(entry.started).to_string(),
        "seconds": entry.elapsed.as_secs_f64(),
        "tries": entry.tries,
    })
}

//! Reads the rows of one player or account id, and notes whatever may be missing from them.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    time::SystemTime,
};

use futures_util::future::try_join_all;
use serde::de::DeserializeOwned;

use super::{
    layout::{Head, Index, Labels, Span, Stream, Totals, unix_millis},
    row::Row,
    writers,
};
use crate::{
    activity::labels::{account_label, players_named},
    config,
    message::Digest,
    store::{Store, StoreError, json},
};

const LOADS_AT_ONCE: usize = 32;
/// One search reads this many pages, the newest first.
const MAX_PAGES_READ: usize = 512;

pub struct Query<'a> {
    /// A token, an account id, or a player's hash.
    pub who: &'a str,
    /// The scope and the settings of each proxy.
    pub proxies: Vec<(Digest, &'a config::Proxy)>,
    /// The times are in Unix milliseconds. With no start, the search begins where the history does.
    pub from: Option<u64>,
    pub to: u64,
    /// A part of a route's name, or its `match`, in any letter case.
    pub route: &'a str,
}

#[derive(Default)]
pub struct Found {
    /// Each row comes with the position of its proxy and its labels, and the newest are first.
    pub rows: Vec<(usize, Labels, Row)>,
    pub gaps: Vec<Gap>,
    /// The history has no rows from before this time.
    pub kept_from: u64,
}

/// A reason why rows may be missing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Gap {
    /// The search reaches back past this time, before which nothing is kept.
    Before(u64),
    /// Some rows of this player were dropped, since it had too many.
    Dropped(Span),
    /// Some rows of any player were dropped, since the history or the store had no room.
    Lost(Span),
    /// A process died at about these times, before it could write its last rows.
    Killed(Span),
    /// The rows up to this time were not read, since there are too many.
    Unread(u64),
    Unwritten,
    StoreFailed(String),
}

pub async fn search(
    store: &Store,
    settings: config::History,
    started: u64,
    query: &Query<'_>,
) -> Found {
    let oldest_kept =
        unix_millis(SystemTime::now()).saturating_sub(settings.keep.as_millis() as u64);
    let mut found = Found { kept_from: oldest_kept, ..Found::default() };
    let span = Span(query.from.unwrap_or(0).max(oldest_kept), query.to);
    if let Err(error) = read(store, started, query, span, &mut found).await {
        found.gaps.push(Gap::StoreFailed(error.to_string()));
    }
    found.rows.sort_unstable_by_key(|(.., row)| Reverse((row.time, row.number)));
    found
}

async fn read(
    store: &Store,
    started: u64,
    query: &Query<'_>,
    span: Span,
    found: &mut Found,
) -> Result<(), StoreError> {
    let totals =
        load::<Totals>(store, vec![Totals::key()]).await?.pop().flatten().unwrap_or_default();
    found.kept_from = found.kept_from.max(totals.since.unwrap_or(started));
    if query.from.is_some_and(|from| from < found.kept_from) {
        found.gaps.push(Gap::Before(found.kept_from));
    }
    let lost = totals.lost.into_iter().filter(|lost| lost.overlaps(span)).reduce(Span::and);
    found.gaps.extend(lost.map(Gap::Lost));
    let deaths = writers::deaths(store).await?.into_iter().filter(|death| death.overlaps(span));
    found.gaps.extend(deaths.reduce(Span::and).map(Gap::Killed));

    let (streams, mut dropped) = find_streams(store, query, span).await?;
    let heads =
        load::<Head>(store, streams.iter().map(|(_, stream)| stream.key()).collect()).await?;
    let heads: Vec<_> = heads.into_iter().map(Option::unwrap_or_default).collect();
    let mut pages = Vec::new();
    for (stream, head) in heads.iter().enumerate() {
        dropped = Span::join(dropped, head.lost.filter(|lost| lost.overlaps(span)));
        let wanted = head.pages.iter().enumerate().filter(|(_, (_, times))| times.overlaps(span));
        pages.extend(wanted.map(|(position, &(page, times))| (stream, position, page, times)));
    }
    pages.sort_unstable_by_key(|(.., times)| Reverse(times.1));
    found.gaps.extend(pages.get(MAX_PAGES_READ).map(|(.., times)| Gap::Unread(times.1)));
    pages.truncate(MAX_PAGES_READ);
    // A row's later version is in a later page, or in the head.
    pages.sort_unstable_by_key(|&(stream, position, ..)| (stream, position));
    let keys = pages.iter().map(|&(stream, _, page, _)| streams[stream].1.page_key(page)).collect();
    let mut rows = BTreeMap::new();
    for ((stream, .., times), page) in pages.into_iter().zip(load::<Vec<Row>>(store, keys).await?) {
        dropped = Span::join(dropped, page.is_none().then_some(times));
        rows.extend(page.into_iter().flatten().map(|row| ((stream, row.number), row)));
    }
    for (stream, head) in heads.into_iter().enumerate() {
        rows.extend(head.rows.into_iter().map(|row| ((stream, row.number), row)));
    }
    found.gaps.extend(dropped.map(Gap::Dropped));

    let route = query.route.trim().to_lowercase();
    for ((stream, _), row) in rows {
        let (proxy, stream) = &streams[stream];
        let is_on_route =
            row.route.to_lowercase().contains(&route) || stream.route.to_lowercase() == route;
        if is_on_route && (span.0..=span.1).contains(&row.time) {
            found.rows.push((*proxy, stream.labels, row));
        }
    }
    Ok(())
}

/// Returns the streams with the positions of their proxies, and the times that their indexes lack.
async fn find_streams(
    store: &Store,
    query: &Query<'_>,
    span: Span,
) -> Result<(Vec<(usize, Stream)>, Option<Span>), StoreError> {
    let (mut streams, mut lost) = (Vec::new(), None);
    for (proxy, &(scope, settings)) in query.proxies.iter().enumerate() {
        let labels =
            players_named(query.who, settings).into_iter().chain([account_label(query.who)]);
        let keys = labels.map(|label| Index::key(scope, label)).collect();
        let mut listed = BTreeSet::new();
        for index in load::<Index>(store, keys).await?.into_iter().flatten() {
            lost = Span::join(lost, index.lost.filter(|lost| lost.overlaps(span)));
            // Another process may have added an earlier row than the one that listed the stream.
            let recent = index.streams.into_iter().filter(|it| it.span.1 >= span.0);
            listed.extend(recent.map(|it| (it.labels, it.route)));
        }
        streams.extend(
            listed.into_iter().map(|(labels, route)| (proxy, Stream { scope, labels, route })),
        );
    }
    Ok((streams, lost))
}

async fn load<T: DeserializeOwned>(
    store: &Store,
    keys: Vec<Digest>,
) -> Result<Vec<Option<T>>, StoreError> {
    let mut values = Vec::new();
    for keys in keys.chunks(LOADS_AT_ONCE) {
        let loads: Vec<_> = keys.iter().map(|&key| store.load(key)).collect();
        let loaded = try_join_all(loads).await?;
        values.extend(loaded.iter().map(|value| value.as_deref().and_then(json::decode)));
    }
    Ok(values)
}

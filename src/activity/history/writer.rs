//! Writes queued rows to the store, within the history's size and each client's share of it.

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    net::IpAddr,
    time::{Duration, Instant, SystemTime},
};

use bytes::Bytes;
use futures_util::future::join_all;
use parking_lot::Mutex;

use super::{
    layout::{
        Head, Index, Listing, MAX_LISTED, MAX_PAGES, ROWS_IN_PAGE, Span, Stream, Totals,
        unix_millis,
    },
    queue::{Batch, Queue},
    row::Row,
};
use crate::{
    config,
    limits::Usage,
    message::Digest,
    store::{Store, StoreError, Swap, json},
};

/// Few enough that a request's own call to the store never waits long behind them.
const STREAMS_AT_ONCE: usize = 32;
/// Each lost swap means that another process has written the same stream.
const TRIES: usize = 8;
/// What a value takes in any store beside its bytes.
const OVERHEAD: usize = 200;
/// Every process writes the totals, so each does that only this often unless it has lost rows.
const TOTALS_EVERY: Duration = Duration::from_secs(1);
/// The totals count bytes in this many slices of the retention.
const SLICES: u64 = 32;
const MAX_LOST_SPANS: usize = 64;
/// Losses that are at most this many milliseconds apart are noted as one.
const LOST_TOGETHER: u64 = 10_000;

pub struct Writer {
    store: Store,
    settings: config::History,
    /// The bytes that each address and player has added since this process started.
    usage: Usage,
    /// The history's size when the totals were last read, and when that was.
    measured: Option<(u64, Instant)>,
    /// What the totals have yet to be told.
    added: u64,
    lost: Option<Span>,
    /// When the process started, in Unix milliseconds.
    started: u64,
}

impl Writer {
    pub fn new(store: Store, settings: config::History, started: u64) -> Self {
        let (measured, added, lost) = Default::default();
        Self { store, settings, usage: Usage::new(Instant::now()), measured, added, lost, started }
    }

    /// Writes all that is queued. What fails goes back to the queue.
    pub async fn write(&mut self, queue: &Mutex<Queue>) -> Result<(), StoreError> {
        if self.measured.is_none() {
            self.update_totals().await?;
        }
        let (batches, lost) = queue.lock().take();
        self.lost = Span::join(self.lost, lost);
        self.usage.expire(Instant::now());
        let (mut batches, mut result) = (batches.into_iter().peekable(), Ok(()));
        while batches.peek().is_some() && result.is_ok() {
            let group = batches.by_ref().take(STREAMS_AT_ONCE).collect();
            result = self.write_group(group, queue).await;
        }
        for (stream, batch) in batches {
            queue.lock().put_back(stream, batch);
        }
        result?;
        let is_due = self.measured.is_none_or(|(_, at)| at.elapsed() >= TOTALS_EVERY);
        if is_due || self.lost.is_some() {
            self.update_totals().await?;
        }
        Ok(())
    }

    async fn write_group(
        &mut self,
        mut group: Vec<(Stream, Batch)>,
        queue: &Mutex<Queue>,
    ) -> Result<(), StoreError> {
        for (stream, batch) in &mut group {
            if !self.has_room(stream, batch.network) {
                batch.lost = Span::join(batch.lost, Span::of(batch.rows.values()));
                batch.rows.clear();
            }
        }
        let appends: Vec<_> =
            group.iter().map(|(stream, batch)| self.append(stream, batch)).collect();
        let results = join_all(appends).await;
        let mut outcome = Ok(());
        for ((stream, batch), result) in group.into_iter().zip(results) {
            match result {
                Ok(Some(bytes)) => self.count(&stream, &batch, bytes),
                Ok(None) | Err(StoreError::Full) => {
                    let dropped = Span::join(batch.lost, Span::of(batch.rows.values()));
                    self.lost = Span::join(self.lost, dropped);
                }
                Err(error) => {
                    queue.lock().put_back(stream, batch);
                    outcome = Err(error);
                    continue;
                }
            }
            queue.lock().release(&batch);
        }
        outcome
    }

    /// A client may hold a multiple of the room that is still free, so the biggest user stops first.
    /// The last quarter of the store is left to the records that requests need.
    fn has_room(&self, stream: &Stream, network: IpAddr) -> bool {
        let used = self.measured.map_or(0, |(used, _)| used) + self.added;
        let free = self.settings.size.saturating_sub(used);
        self.store.has_spare_room()
            && self.usage.of(network) < free.saturating_mul(4)
            && self.usage.of(stream.labels) < free / 8
    }

    fn count(&mut self, stream: &Stream, batch: &Batch, bytes: usize) {
        let (keep, now) = (self.settings.keep, Instant::now());
        self.usage.add(batch.network, bytes, keep, now);
        self.usage.add(stream.labels, bytes, keep, now);
        self.added += bytes as u64;
    }

    /// Returns the bytes that it has added, or `None` if there is no head to note a loss in.
    async fn append(&self, stream: &Stream, batch: &Batch) -> Result<Option<usize>, StoreError> {
        let (key, mut added) = (stream.key(), 0);
        let mut stored = self.store.load(key).await?;
        for _ in 0..TRIES {
            if stored.is_none() && batch.rows.is_empty() {
                return Ok(None);
            }
            let (now, mut head) = (unix_millis(SystemTime::now()), decode::<Head>(&stored));
            if let Some(span) = Span::of(batch.rows.values())
                && now >= head.listed + self.listing_millis()
            {
                added += self.list(stream, batch.network, span.0, now).await?;
                head.listed = now;
            }
            let full_pages = merge(&mut head, batch, now.saturating_sub(self.keep_millis()));
            let mut page_bytes = 0;
            for (page, rows) in &full_pages {
                let value = json::encode(rows);
                page_bytes += OVERHEAD + value.len();
                let newest = Span::of(rows).map_or(now, |span| span.1);
                let ttl = Duration::from_millis((newest + self.keep_millis()).saturating_sub(now));
                self.store.swap(stream.page_key(*page), None, Some(value), ttl).await?;
            }
            let surplus: Vec<_> =
                head.pages.drain(..head.pages.len().saturating_sub(MAX_PAGES)).collect();
            head.lost = surplus.iter().map(|(_, span)| *span).chain(head.lost).reduce(Span::and);
            let new = json::encode(&head);
            let growth = growth(&stored, &new, page_bytes);
            match self.store.swap(key, stored, Some(new), self.settings.keep).await? {
                Swap::Done => {
                    self.remove_pages(stream, surplus.iter().map(|(page, _)| *page).collect())
                        .await;
                    return Ok(Some(added + growth));
                }
                // A cluster's client may send a swap twice, so the head that won may be this one.
                Swap::Found(other) => {
                    let named = decode::<Head>(&other).pages;
                    let mut unused: Vec<_> = full_pages.iter().map(|(page, _)| *page).collect();
                    unused.retain(|page| named.iter().all(|(named, _)| named != page));
                    self.remove_pages(stream, unused).await;
                    stored = other;
                }
            }
        }
        Err(StoreError::Unavailable("too many writers of one value".into()))
    }

    /// A page that stays by a failure expires with its rows.
    async fn remove_pages(&self, stream: &Stream, pages: Vec<u64>) {
        for page in pages {
            let _ = self.store.update(stream.page_key(page), Duration::ZERO, |_| (None, ())).await;
        }
    }

    /// Enters a stream in the indexes of its labels, and returns the bytes that this has added.
    async fn list(
        &self,
        stream: &Stream,
        network: IpAddr,
        first_row: u64,
        now: u64,
    ) -> Result<usize, StoreError> {
        let listing = Listing {
            labels: stream.labels,
            route: stream.route.clone(),
            span: Span(first_row, now + self.listing_millis()),
            source: Digest::of([network.to_string()]).short() as u16,
        };
        let ttl = self.settings.keep + Duration::from_millis(self.listing_millis());
        let mut added = 0;
        for label in [stream.labels.player, stream.labels.account].into_iter().flatten() {
            let update = self.store.update(Index::key(stream.scope, label), ttl, |stored| {
                let mut index = decode::<Index>(&stored);
                enter(&mut index, listing.clone(), now.saturating_sub(self.keep_millis()));
                let new = json::encode(&index);
                let growth = growth(&stored, &new, 0);
                (Some(new), growth)
            });
            added += update.await?;
        }
        Ok(added)
    }

    async fn update_totals(&mut self) -> Result<(), StoreError> {
        let (now, keep) = (unix_millis(SystemTime::now()), self.keep_millis());
        let expiry = (now + keep).next_multiple_of((keep / SLICES).max(1));
        let update = self.store.update(Totals::key(), Duration::MAX, |stored| {
            let mut totals = decode::<Totals>(&stored);
            totals.since.get_or_insert(self.started);
            totals.used.retain(|(expiry, _)| *expiry > now);
            match totals.used.iter_mut().find(|(time, _)| *time == expiry) {
                Some((_, bytes)) => *bytes += self.added,
                None => totals.used.push((expiry, self.added)),
            }
            totals.lost.retain(|span| span.1 + keep > now);
            if let Some(lost) = self.lost {
                note_loss(&mut totals.lost, lost);
            }
            (Some(json::encode(&totals)), totals.used.iter().map(|(_, bytes)| bytes).sum())
        });
        self.measured = Some((update.await?, Instant::now()));
        (self.added, self.lost) = (0, None);
        Ok(())
    }

    fn keep_millis(&self) -> u64 {
        self.settings.keep.as_millis() as u64
    }

    /// For how long a stream's entry in its indexes covers its new rows.
    fn listing_millis(&self) -> u64 {
        self.keep_millis() / 8
    }
}

fn decode<T: Default + serde::de::DeserializeOwned>(stored: &Option<Bytes>) -> T {
    stored.as_deref().and_then(json::decode).unwrap_or_default()
}

fn growth(old: &Option<Bytes>, new: &Bytes, beside: usize) -> usize {
    (OVERHEAD + new.len() + beside)
        .saturating_sub(old.as_ref().map_or(0, |old| OVERHEAD + old.len()))
}

/// Adds a batch to a head, and returns the pages that this has filled. The head names them.
fn merge(head: &mut Head, batch: &Batch, oldest_kept: u64) -> Vec<(u64, Vec<Row>)> {
    head.rows.retain(|row| row.time >= oldest_kept && !batch.rows.contains_key(&row.number));
    head.rows.extend(batch.rows.values().cloned());
    head.pages.retain(|(_, span)| span.1 >= oldest_kept);
    head.lost = Span::join(head.lost.filter(|span| span.1 >= oldest_kept), batch.lost);
    let newest =
        head.rows.split_off(head.rows.len().saturating_sub(1) / ROWS_IN_PAGE * ROWS_IN_PAGE);
    let older = std::mem::replace(&mut head.rows, newest);
    let pages: Vec<(u64, _)> =
        older.chunks(ROWS_IN_PAGE).map(|rows| (rand::random(), rows.to_vec())).collect();
    head.pages.extend(pages.iter().filter_map(|(page, rows)| Some((*page, Span::of(rows)?))));
    pages
}

/// Anyone can name another's account id. So a full index gives up the newest stream of the address
/// that has the most, and what was there before a flood stays.
fn enter(index: &mut Index, listing: Listing, oldest_kept: u64) {
    index.streams.retain(|it| it.span.1 >= oldest_kept);
    index.lost.take_if(|span| span.1 < oldest_kept);
    let is_same = |it: &&mut Listing| (it.labels, &it.route) == (listing.labels, &listing.route);
    match index.streams.iter_mut().find(is_same) {
        Some(known) => known.span = known.span.and(listing.span),
        None => index.streams.push(listing),
    }
    if index.streams.len() > MAX_LISTED {
        let mut sources = BTreeMap::<u16, (usize, usize)>::new();
        for (position, listing) in index.streams.iter().enumerate() {
            let (count, last) = sources.entry(listing.source).or_default();
            (*count, *last) = (*count + 1, position);
        }
        let biggest = sources.into_values().max_by_key(|&(count, last)| (count, Reverse(last)));
        let dropped = biggest.map(|(_, last)| index.streams.remove(last).span);
        index.lost = Span::join(index.lost, dropped);
    }
}

fn note_loss(spans: &mut Vec<Span>, lost: Span) {
    match spans.last_mut() {
        Some(last) if lost.0 <= last.1 + LOST_TOGETHER => *last = last.and(lost),
        _ => spans.push(lost),
    }
    if spans.len() > MAX_LOST_SPANS {
        let oldest = spans.remove(0);
        spans[0] = spans[0].and(oldest);
    }
}

#[cfg(test)]
mod tests {
    use super::{super::layout::Labels, *};

    #[test]
    fn a_flood_under_anothers_account_id_pushes_none_of_its_streams_out() {
        let mut index = Index::default();
        let mut list = |player, source| {
            let labels = Labels { player: Some(player), account: Some(1) };
            enter(&mut index, Listing { labels, route: "buy".into(), span: Span(5, 9), source }, 0);
        };
        list(1, 66);
        for made_up in 0..MAX_LISTED as u64 + 10 {
            list(100 + made_up, 66);
        }
        list(2, 7);
        let players = index.streams.iter().filter_map(|it| it.labels.player);
        assert_eq!(players.filter(|player| *player < 100).collect::<Vec<_>>(), [1, 2]);
        assert_eq!((index.streams.len(), index.lost), (MAX_LISTED, Some(Span(5, 9))));
    }
}

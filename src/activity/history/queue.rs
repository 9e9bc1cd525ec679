//! The rows that wait to be written. When it is full, it notes the times of those that it drops.

use std::{collections::BTreeMap, net::IpAddr, sync::Arc};

use foldhash::HashMap;

use super::{
    layout::{MAX_PAGES, ROWS_IN_PAGE, Span, Stream},
    row::Row,
};
use crate::limits::{Charge, Memory};

/// The queue may take one of this many parts of `memory`, and one stream an eighth of that.
const MEMORY_PART: usize = 32;
const STREAM_PART: usize = 8;
const BATCH_OVERHEAD: usize = 1024;

pub struct Queue {
    batches: HashMap<Stream, Batch>,
    /// Rows of these times were dropped along with their streams.
    lost: Option<Span>,
    /// How many rows and versions of rows it has been given.
    pub received: u64,
    /// It includes the batches that are being written.
    bytes: usize,
    memory: Arc<Memory>,
    charge: Charge,
}

pub struct Batch {
    /// The last version of each row, by its number.
    pub rows: BTreeMap<u64, Row>,
    pub lost: Option<Span>,
    pub network: IpAddr,
    pub bytes: usize,
}

impl Queue {
    pub fn new(memory: &Arc<Memory>) -> Self {
        let (batches, lost, received, bytes) = Default::default();
        Self {
            batches,
            lost,
            received,
            bytes,
            memory: memory.clone(),
            charge: memory.charge_shared(0),
        }
    }

    pub fn push(&mut self, stream: &Stream, network: IpAddr, row: Row) {
        self.received += 1;
        let (limit, span) = (self.memory.limit() / MEMORY_PART, Span::of([&row]));
        if !self.batches.contains_key(stream) {
            if self.bytes >= limit {
                self.lost = Span::join(self.lost, span);
                return;
            }
            let batch = Batch { rows: BTreeMap::new(), lost: None, network, bytes: BATCH_OVERHEAD };
            self.batches.insert(stream.clone(), batch);
            self.bytes += BATCH_OVERHEAD;
        }
        let Some(batch) = self.batches.get_mut(stream) else { return };
        if !batch.rows.contains_key(&row.number) {
            let is_full =
                batch.bytes >= limit / STREAM_PART || batch.rows.len() >= MAX_PAGES * ROWS_IN_PAGE;
            if is_full || self.bytes >= limit {
                batch.lost = Span::join(batch.lost, span);
                return;
            }
            batch.bytes += row.bytes();
            self.bytes += row.bytes();
        }
        batch.rows.insert(row.number, row);
        self.charge.set(self.bytes);
    }

    /// Each batch must go to [`Queue::release`] or [`Queue::put_back`].
    pub fn take(&mut self) -> (HashMap<Stream, Batch>, Option<Span>) {
        (std::mem::take(&mut self.batches), self.lost.take())
    }

    pub fn release(&mut self, batch: &Batch) {
        self.bytes -= batch.bytes;
        self.charge.set(self.bytes);
    }

    /// Keeps a batch that could not be written, under the versions that have come meanwhile.
    pub fn put_back(&mut self, stream: Stream, mut batch: Batch) {
        if let Some(newer) = self.batches.remove(&stream) {
            self.bytes -= batch.bytes + newer.bytes;
            batch.rows.extend(newer.rows);
            batch.lost = Span::join(batch.lost, newer.lost);
            batch.bytes = BATCH_OVERHEAD + batch.rows.values().map(Row::bytes).sum::<usize>();
            self.bytes += batch.bytes;
        }
        self.batches.insert(stream, batch);
    }
}

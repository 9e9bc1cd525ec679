//! The row of a request that is under way, and where it belongs.

use std::{fmt, net::IpAddr, sync::Arc, time::SystemTime};

use super::{
    handle::History,
    layout::{Labels, Stream, unix_millis},
    row::{Delivery, Fate, Row},
};
use crate::{limits::network, message::Digest};

/// Clients choose their ids, so longer ones are cut.
const MAX_ID_LEN: usize = 48;

#[derive(Clone)]
pub struct Entry {
    pub stream: Stream,
    pub row: Row,
    network: IpAddr,
    history: Arc<History>,
}

impl Entry {
    /// `label` is the `match` of the request's route, and `name` the route's own name.
    pub fn new(
        history: &Arc<History>,
        scope: Digest,
        label: &str,
        labels: Labels,
        address: IpAddr,
        name: &str,
        id: Option<String>,
    ) -> Box<Self> {
        let row = Row {
            number: history.next_number(),
            time: unix_millis(SystemTime::now()),
            route: name.into(),
            id: id.map(|id| id[..id.floor_char_boundary(MAX_ID_LEN)].into()),
            content: None,
            fate: Fate::Unknown,
            delivery: Delivery::NoReply,
            status: None,
            reason: None,
            millis: None,
            double: None,
        };
        let stream = Stream { scope, labels, route: label.into() };
        Box::new(Self { stream, row, network: network(address), history: history.clone() })
    }

    /// Queues the row as it is now, unless nobody could search for it.
    pub fn save(&self) {
        if self.stream.labels != Labels::default() {
            self.history.record(&self.stream, self.network, self.row.clone());
        }
    }
}

impl fmt::Debug for Entry {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.row.fmt(formatter)
    }
}

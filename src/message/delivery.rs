//! Whether a client has seen a reply, which is what tells its retry from a repeat that is meant.

use std::time::Duration;

/// An equal request this soon after a reply is a double tap.
pub const DOUBLE_TAP: Duration = Duration::from_millis(400);
/// Clients are taken to wait at least this long for a reply before they give up on it.
pub const CLIENT_TIMEOUT: Duration = Duration::from_secs(2);

/// An update on one attempt to deliver a recorded reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Delivery {
    /// Names the attempt, so that a late update on an earlier one changes nothing.
    pub id: u64,
    pub event: DeliveryEvent,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeliveryEvent {
    /// The reply was written to a client that had waited this long for it.
    Sent { waited: Duration },
    /// The client has shown that it has the reply. A retry may still come within `grace`.
    Seen { grace: Duration },
    /// The connection failed before the client had shown that.
    Lost,
}

/// The period in which a request that equals a record's is a new one, and not its duplicate.
///
/// Times count from an epoch that the record's keeper chooses. A record that has no such period
/// has duplicates until it expires.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RepeatPeriod {
    /// The id of the last delivery.
    pub delivery: u64,
    pub from: Duration,
    pub until: Duration,
}

impl RepeatPeriod {
    pub fn contains(&self, now: Duration) -> bool {
        (self.from..self.until).contains(&now)
    }

    /// The period after this update, or `None` if the update is out of date.
    pub fn after(old: Option<Self>, update: Delivery, now: Duration) -> Option<Self> {
        match (update.event, old) {
            (DeliveryEvent::Sent { waited }, _) => {
                // Answering a double tap does not prolong it, or steady tapping would run once.
                let from = match old {
                    Some(old) if now < old.from => old.from.min(now + DOUBLE_TAP),
                    _ => now + DOUBLE_TAP,
                };
                // Until the client can have given up, an equal request is no retry.
                let until = now + CLIENT_TIMEOUT.saturating_sub(waited);
                Some(Self { delivery: update.id, from, until })
            }
            (DeliveryEvent::Seen { grace }, Some(old)) if old.delivery == update.id => {
                let from = if grace.is_zero() { old.from } else { old.from.max(now + grace) };
                Some(Self { from, until: Duration::MAX, ..old })
            }
            (DeliveryEvent::Lost, Some(old)) if old.delivery == update.id => {
                Some(Self { until: Duration::ZERO, ..old })
            }
            (DeliveryEvent::Seen { .. } | DeliveryEvent::Lost, _) => None,
        }
    }

    /// How much longer the record is needed, given that a retry may come for `window`.
    pub fn time_to_live(&self, window: Duration, now: Duration) -> Duration {
        if self.until == Duration::MAX { self.from.saturating_sub(now) } else { window }
    }
}

#[cfg(test)]
mod tests {
    use super::{DeliveryEvent::*, *};

    const SENT: DeliveryEvent = Sent { waited: Duration::from_millis(100) };
    const SEEN: DeliveryEvent = Seen { grace: Duration::ZERO };

    /// Whether a request is new at 150 ms, 700 ms and 30 s, after these ids, events and times.
    fn is_new_after(updates: &[(u64, DeliveryEvent, u64)]) -> [bool; 3] {
        let period = updates.iter().fold(None, |old, &(id, event, time)| {
            RepeatPeriod::after(old, Delivery { id, event }, Duration::from_millis(time)).or(old)
        });
        [150, 700, 30_000].map(|time| period.unwrap().contains(Duration::from_millis(time)))
    }

    #[test]
    fn what_is_known_of_a_reply_decides_what_is_new() {
        assert_eq!(is_new_after(&[(1, SENT, 0)]), [false, true, false]);
        assert_eq!(is_new_after(&[(1, SENT, 0), (1, SEEN, 10)]), [false, true, true]);
        assert_eq!(is_new_after(&[(1, SENT, 0), (1, Lost, 10)]), [false, false, false]);
    }

    #[test]
    fn only_the_last_delivery_counts_and_it_prolongs_no_double_tap() {
        let double_tap = [(1, SENT, 0), (2, SENT, 390), (1, SEEN, 395)];
        assert_eq!(is_new_after(&double_tap), [false, true, false]);
    }
}

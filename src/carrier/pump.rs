//! A link's present carrier and its one timer.

use std::{
    task::{Context, Poll},
    time::{Duration, Instant},
};

use ::metrics::{Counter, Gauge};
use bytes::Bytes;

use crate::{
    host::{CarrierIo, Next, Received},
    link::{Carrier, Counts, Report},
    message::{Frame, Message, PeerEvent},
    net::{Peer, Timer, tcp},
    telemetry::metrics,
};

/// Tokio's timers tick each millisecond. A deadline nearer than this is met by yielding instead.
const IMMINENT: Duration = Duration::from_micros(50);
const RTT_SAMPLING: Duration = Duration::from_secs(1);

pub struct Pump {
    wire: Option<Wire>,
    timer: Timer,
}

/// A carrier, and its share in the metrics.
struct Wire {
    peer: Box<dyn Peer>,
    connections: Gauge,
    counters: [Counter; 4],
    counted: Counts,
    sampled_at: Instant,
}

impl Pump {
    pub fn new() -> Self {
        Self { wire: None, timer: Timer::default() }
    }

    pub fn attach(&mut self, carrier: Carrier, peer: Box<dyn Peer>) {
        if let Some(socket) = peer.socket() {
            tcp::limit_unsent(socket);
        }
        let connections = metrics::link_connections(carrier.label());
        connections.increment(1);
        let counters = [
            metrics::link_packets(),
            metrics::link_lost_packets(),
            metrics::link_copies(),
            metrics::link_resends(),
        ];
        let (counted, sampled_at) = (Counts::default(), Instant::now());
        self.wire = Some(Wire { peer, connections, counters, counted, sampled_at });
    }

    #[cfg(feature = "server")]
    pub fn is_attached(&self) -> bool {
        self.wire.is_some()
    }

    /// Ends a turn: writes what it sent, counts that, and sets the task up for the next.
    pub fn finish(&mut self, cx: &mut Context<'_>, next: Next, report: Option<Report>) {
        if let Some(wire) = &mut self.wire {
            let _ = wire.peer.poll_flush(cx);
        }
        let now = Instant::now();
        if let (Some(wire), Some(report)) = (&mut self.wire, report) {
            wire.count(now, report);
        }
        match next {
            Next::At(deadline) if deadline >= now + IMMINENT => self.timer.arm(cx, deadline),
            Next::At(_) | Next::Now => cx.waker().wake_by_ref(),
            Next::Idle | Next::Never => {}
        }
    }
}

/// A [`Pump`] during one poll of its task.
pub struct Polled<'a, 'b> {
    pub pump: &'a mut Pump,
    pub cx: &'a mut Context<'b>,
}

impl CarrierIo for Polled<'_, '_> {
    fn now(&self) -> Instant {
        Instant::now()
    }

    fn receive(&mut self) -> Option<Received> {
        let wire = self.pump.wire.as_mut()?;
        let Poll::Ready(event) = wire.peer.poll_event(self.cx, true) else { return None };
        Some(match event {
            PeerEvent::Frame(Frame::Data(packet)) => Received::Packet(packet.bytes),
            PeerEvent::Frame(Frame::Close(_)) | PeerEvent::Failed(_) => Received::Closed,
            _ => Received::Other,
        })
    }

    fn poll_blocked(&mut self) -> bool {
        self.pump.wire.as_mut().is_some_and(|wire| wire.peer.poll_ready(self.cx).is_pending())
    }

    fn datagram_size(&mut self) -> Option<usize> {
        self.pump.wire.as_mut()?.peer.datagram_size()
    }

    fn send(&mut self, packet: Bytes) {
        if let Some(wire) = &mut self.pump.wire {
            wire.peer.send(Frame::Data(Message::binary(packet)));
        }
    }

    fn hang_up(&mut self) {
        self.pump.wire = None;
    }
}

impl Wire {
    fn count(&mut self, now: Instant, report: Report) {
        let listed = |Counts { packets, lost, copies, resends }| [packets, lost, copies, resends];
        let changes = listed(report.counts).into_iter().zip(listed(self.counted));
        for (counter, (total, counted)) in self.counters.iter().zip(changes) {
            if total > counted {
                counter.increment(total - counted);
            }
        }
        self.counted = report.counts;
        if now >= self.sampled_at + RTT_SAMPLING {
            self.sampled_at = now;
            metrics::link_rtt_seconds().record(report.rtt);
        }
    }
}

impl Drop for Wire {
    fn drop(&mut self) {
        self.connections.decrement(1);
    }
}

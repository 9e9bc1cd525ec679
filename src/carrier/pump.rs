//! Moves packets between a link's end and its present carrier, and keeps the end's one timer.

use std::{
    pin::Pin,
    task::{Context, Poll},
    time::{Duration, Instant},
};

use ::metrics::{Counter, Gauge};
use tokio::time::Sleep;

use super::shared::Shared;
use crate::{
    link::{Carrier, Counts, End, Report},
    message::{Frame, Message, PeerEvent},
    net::Peer,
    telemetry::metrics,
};

/// What one turn takes in and sends out before other tasks get theirs. An ack covers twice as many
/// packets.
const PACKETS_IN: usize = 64;
const BYTES_OUT: usize = 64 * 1024;
/// Tokio's timers tick each millisecond. A deadline nearer than this is met by yielding instead.
const IMMINENT: Duration = Duration::from_micros(50);
/// How often timeouts are looked at while the carrier takes nothing.
const BLOCKED_TICK: Duration = Duration::from_millis(10);
const RTT_SAMPLING: Duration = Duration::from_secs(1);

pub struct Pump {
    wire: Option<Wire>,
    timer: Pin<Box<Sleep>>,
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
        Self { wire: None, timer: Box::pin(tokio::time::sleep(Duration::ZERO)) }
    }

    pub fn attach(&mut self, carrier: Carrier, peer: Box<dyn Peer>) {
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

    pub fn detach(&mut self) {
        self.wire = None;
    }

    pub fn is_attached(&self) -> bool {
        self.wire.is_some()
    }

    /// Takes one turn, and gives the time of it. The task is woken for the next.
    pub fn turn<E: End>(&mut self, cx: &mut Context<'_>, link: &Shared<E>) -> Instant {
        self.receive(cx, link);
        let is_blocked = self.wire.as_mut().is_some_and(|w| w.peer.poll_ready(cx).is_pending());
        let (now, deadline) = link.drive(|end| {
            let now = Instant::now();
            end.handle_timeout(now);
            if let Some(wire) = self.wire.as_mut().filter(|_| !is_blocked) {
                wire.transmit(cx, now, end);
            }
            (now, end.poll_timeout())
        });
        if let Some(wire) = &mut self.wire {
            let _ = wire.peer.poll_flush(cx);
        }
        match deadline {
            Some(deadline) if is_blocked => self.arm(cx, deadline.max(now + BLOCKED_TICK)),
            Some(deadline) if deadline < now + IMMINENT => cx.waker().wake_by_ref(),
            Some(deadline) => self.arm(cx, deadline),
            None => {}
        }
        now
    }

    fn receive<E: End>(&mut self, cx: &mut Context<'_>, link: &Shared<E>) {
        for _ in 0..PACKETS_IN {
            let Some(wire) = &mut self.wire else { return };
            match wire.peer.poll_event(cx, true) {
                Poll::Pending => return,
                Poll::Ready(PeerEvent::Frame(Frame::Data(packet))) => {
                    link.drive(|end| end.handle_packet(Instant::now(), &packet.bytes));
                }
                Poll::Ready(PeerEvent::Frame(Frame::Close(_)) | PeerEvent::Failed(_)) => {
                    self.detach();
                    link.drive(|end| end.handle_hangup(Instant::now()));
                }
                Poll::Ready(_) => {}
            }
        }
        cx.waker().wake_by_ref();
    }

    /// Most deadlines move later before they come, so a timer that is set too early is left alone.
    fn arm(&mut self, cx: &mut Context<'_>, deadline: Instant) {
        if self.timer.is_elapsed() || deadline < self.timer.deadline().into_std() {
            self.timer.as_mut().reset(deadline.into());
        }
        if self.timer.as_mut().poll(cx).is_ready() {
            cx.waker().wake_by_ref();
        }
    }
}

impl Wire {
    fn transmit(&mut self, cx: &Context<'_>, now: Instant, end: &mut impl End) {
        if let Some(size) = self.peer.datagram_size() {
            end.set_packet_size(size);
        }
        let mut sent = 0;
        while let Some(packet) = end.poll_transmit(now) {
            sent += packet.len();
            self.peer.send(Frame::Data(Message::binary(packet)));
            if sent >= BYTES_OUT {
                cx.waker().wake_by_ref();
                break;
            }
        }
        if let Some(report) = end.report().filter(|_| sent > 0) {
            self.count(now, report);
        }
    }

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

//! Sessions at the two ends of a link: outages, reloads, and what a failed request may claim.

use tideover::message::Close;

use super::*;

const BUY: &str = "route = [{ match = 'buy', timeout = '2s', dedup = { by = 'content' } }]";

impl Case {
    fn origin(settings: &str) -> Self {
        let mut case = Self::new(settings);
        let (rules, shared) = (rules(settings), Arc::new(Shared::new(Digest::of(["case"]))));
        let setup = Setup {
            rules,
            shared,
            opening: &upgrade(),
            address: [127, 0, 0, 1].into(),
            linked: true,
            terms: None,
            seed: 0,
        };
        case.session = Session::new(setup, case.now);
        case
    }

    /// The session reads this, and no side takes anything.
    fn queue(&mut self, from: Side, text: &str) {
        assert!(self.session.wants_input(from));
        let frame = Frame::Data(Message::text(text.to_owned()));
        self.session.handle_event(from, PeerEvent::Frame(frame), self.now);
    }

    fn client_is(&mut self, event: PeerEvent) {
        self.session.handle_event(Side::Client, event, self.now);
    }

    fn undelivered(&mut self) -> usize {
        let count = |action| match action {
            Action::Undelivered(lost) => lost.packets.len(),
            _ => 0,
        };
        std::iter::from_fn(|| self.session.poll_action()).map(count).sum()
    }
}

fn push(method: &str, id: u32, mark: &str) -> String {
    format!(r#"{{"method":"{method}","params":{{"id":{id},"mark":"{mark}"}}}}"#)
}

#[test]
fn an_edge_never_says_that_a_request_which_the_origin_dedups_was_not_executed() {
    let mut edge = Case::edge(&format!("{JSON_RPC}timeout = '2s'\n{BUY}"));
    edge.queue(Side::Client, &request(1, "buy"));
    edge.queue(Side::Client, &request(2, "look"));
    edge.session.handle_timeout(edge.now + Duration::from_secs(4));
    edge.client_got(&["unknown", "not_executed"]);

    edge.queue(Side::Client, &request(3, "slow"));
    edge.session.drain(edge.now);
    edge.queue(Side::Client, &request(4, "buy"));
    edge.client_got(&["unknown"]);
}

#[test]
fn a_request_that_was_never_looked_up_may_duplicate_one_that_ran() {
    let mut solo = Case::new(&format!("{JSON_RPC}limits = {{ pending = 1 }}\n{BUY}"));
    solo.client_says(&request(1, "buy"));
    solo.client_says(&request(2, "buy"));
    solo.hear(Side::Server, Frame::Close(Close::Abrupt));
    solo.client_got(&["unknown", "unknown", "Close"]);
}

#[test]
fn an_edge_learns_the_timeouts_of_a_reload() {
    let before = format!("{JSON_RPC}timeout = '2s'");
    let (mut origin, mut edge) = (Case::origin(&before), Case::edge(&before));
    origin.session.set_rules(rules(&format!("{JSON_RPC}timeout = '20s'")));
    edge.hear(Side::Server, origin.session.poll_transmit(Side::Client, origin.now).unwrap());
    edge.client_says(&request(1, "buy"));
    edge.wait(20);
    edge.client_got(&[]);
    edge.wait(2);
    edge.client_got(&["timeout"]);
}

#[test]
fn a_reload_that_adds_the_first_durable_route_opens_the_outbox() {
    let player = format!("{JSON_RPC}player = {{ query = 'token' }}\n");
    let mut case = Case::new(&player);
    case.catch_up();
    let durable = "route = [{ match = 'save', idempotent = true, durable = '1h' }]";
    case.session.set_rules(rules(&(player + durable)));
    case.catch_up();
    case.queue(Side::Client, &request(1, "save"));
    let is_kept = |it| matches!(it, Action::Outbox(it) if matches!(*it, OutboxChange::Add(..)));
    assert!(std::iter::from_fn(|| case.session.poll_action()).any(is_kept));
}

#[test]
fn a_busy_session_keeps_its_heartbeat_through_the_whole_hold_and_its_backlog() {
    let mut origin = Case::origin(JSON_RPC);
    origin.client_is(PeerEvent::Away);
    let state = push("state", 0, &"x".repeat(8000));
    (0..60 * 30).for_each(|_| origin.queue(Side::Server, &state));
    let ping = || PeerEvent::Frame(Frame::Ping("beat".into()));
    origin.session.handle_event(Side::Server, ping(), origin.now);
    let pong = origin.session.poll_transmit(Side::Server, origin.now);
    assert_eq!(pong, Some(Frame::Pong("beat".into())));

    origin.client_is(PeerEvent::Back);
    assert!(Side::BOTH.into_iter().all(|side| origin.session.wants_input(side)));
    origin.session.handle_event(Side::Server, ping(), origin.now);
    origin.catch_up();
    assert!(origin.sent.client[0].starts_with("Ping") && origin.sent.client.len() == 1801);
}

#[test]
fn held_applies_while_the_client_is_away_or_behind_and_not_otherwise() {
    let routes = "route = [
        { match = 'spot', held = 'latest', held_by = '/params/id' },
        { match = 'glow', held = 'drop' },
    ]";
    let mut origin = Case::origin(&format!("{JSON_RPC}{routes}"));
    let burst = |origin: &mut Case| {
        for (method, id, mark) in
            [("spot", 1, "old"), ("spot", 2, "other"), ("glow", 1, "spark"), ("spot", 1, "new")]
        {
            origin.queue(Side::Server, &push(method, id, mark));
        }
    };
    burst(&mut origin);
    origin.client_got(&["old", "other", "spark", "new"]);

    burst(&mut origin);
    origin.now += Duration::from_millis(200);
    origin.queue(Side::Server, &push("gift", 1, "kept"));
    origin.client_got(&["other", "new", "kept"]);

    origin.client_is(PeerEvent::Away);
    burst(&mut origin);
    origin.client_is(PeerEvent::Back);
    origin.client_got(&["other", "new"]);

    origin.client_is(PeerEvent::Away);
    origin.client_is(PeerEvent::Back);
    burst(&mut origin);
    origin.client_got(&["old", "other", "spark", "new"]);
}

#[test]
fn what_comes_for_a_client_that_is_gone_is_accounted_for() {
    let mut solo = Case::new(JSON_RPC);
    solo.client_says(&request(1, "buy"));
    solo.client_is(PeerEvent::Frame(Frame::Close(Close::Abrupt)));
    solo.queue(Side::Server, &reply(1));
    solo.queue(Side::Server, &push("gift", 1, ""));
    assert_eq!(solo.undelivered(), 2);
}

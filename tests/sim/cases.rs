//! Single sessions, driven by hand through orders of events that once went wrong.

mod edge;
mod fields;
mod hold;
mod limits;
mod logins;
mod order;
mod presets;
mod restarts;
mod retries;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use tideover::{
    config::Config,
    message::{
        ClaimResult, Digest, Frame, Message, Opening, PeerEvent, PerSide, Side, Terms, Unprotected,
        Upgrade,
    },
    session::{Action, Dialled, OutboxChange, Rules, Session, Setup, Shared, Verdict},
};

const JSON_RPC: &str = "protocol = 'json-rpc'\n";

/// A session whose sides take all that it sends, whose dials succeed, and whose store is empty.
struct Case {
    session: Session,
    now: Instant,
    sent: PerSide<Vec<String>>,
    /// How many records it has claimed in the store.
    claims: usize,
    /// How many requests it has failed. Each would be a dead letter or a refusal.
    failures: usize,
    unprotected: Vec<Unprotected>,
    /// How its dials end.
    dials: Dialled,
}

fn rules(settings: &str) -> Arc<Rules> {
    let text = format!(
        "[[proxy]]\nlisten = 'ws://127.0.0.1:1'\nupstream = 'ws://127.0.0.1:2'\n{settings}"
    );
    Config::parse(&text, "case.toml").unwrap().proxies[0].rules.clone()
}

fn upgrade() -> Opening {
    Opening::WebSocket(Upgrade {
        target: "/?token=ann".parse().unwrap(),
        headers: Default::default(),
    })
}

fn request(id: u32, method: &str) -> String {
    format!(r#"{{"id":{id},"method":"{method}"}}"#)
}

fn reply(id: u32) -> String {
    format!(r#"{{"id":{id},"result":0}}"#)
}

impl Case {
    fn new(settings: &str) -> Self {
        Self::start(rules(settings), &upgrade(), None)
    }

    /// An edge, before an origin with these settings.
    fn edge(settings: &str) -> Self {
        let origin = rules(settings);
        Self::start(Arc::new(Rules::new(origin.protocol.clone())), &upgrade(), Some(origin.terms()))
    }

    fn start(rules: Arc<Rules>, opening: &Opening, terms: Option<Terms>) -> Self {
        let shared = Arc::new(Shared::new(Digest::of(["case"])));
        Self::start_in(shared, rules, opening, terms, Instant::now())
    }

    fn start_in(
        shared: Arc<Shared>,
        rules: Arc<Rules>,
        opening: &Opening,
        terms: Option<Terms>,
        now: Instant,
    ) -> Self {
        let address = [127, 0, 0, 1].into();
        let dials_late = rules.dials_late(opening);
        let setup = Setup { rules, shared, opening, address, linked: false, terms, seed: 0 };
        let mut session = Session::new(setup, now);
        if dials_late {
            session.defer_dial(now);
        }
        Self {
            session,
            now,
            sent: PerSide::default(),
            claims: 0,
            failures: 0,
            unprotected: Vec::new(),
            dials: Dialled::Connected,
        }
    }

    fn client_says(&mut self, text: &str) {
        self.hear(Side::Client, Frame::Data(Message::text(text.to_owned())));
    }

    fn server_says(&mut self, text: &str) {
        self.hear(Side::Server, Frame::Data(Message::text(text.to_owned())));
    }

    fn hear_bytes(&mut self, from: Side, bytes: &[u8]) {
        self.hear(from, Frame::Data(Message::binary(bytes.to_vec())));
    }

    /// The messages so far have been looked at, or do not matter.
    fn forget_sent(&mut self) {
        self.sent = PerSide::default();
    }

    fn hear(&mut self, from: Side, frame: Frame) {
        self.session.handle_event(from, PeerEvent::Frame(frame), self.now);
        self.catch_up();
    }

    fn wait(&mut self, seconds: u64) {
        let end = self.now + Duration::from_secs(seconds);
        while let Some(due) = self.session.poll_timeout().filter(|due| *due <= end) {
            self.now = due.max(self.now);
            self.session.handle_timeout(self.now);
            self.catch_up();
        }
        self.now = end;
    }

    fn catch_up(&mut self) {
        while let Some(action) = self.session.poll_action() {
            match action {
                Action::Claim(call, claim) => {
                    self.claims += 1;
                    self.session.handle_claim(call, claim, ClaimResult::Won, self.now);
                }
                Action::LookUp(call, claim) => {
                    self.session.handle_claim(call, claim, ClaimResult::Absent, self.now);
                }
                Action::Dial => _ = self.session.handle_dial(self.dials, self.now),
                Action::Report(report) if matches!(report.verdict, Verdict::Failed(_)) => {
                    self.failures += 1
                }
                Action::Unprotected(reason) => self.unprotected.push(reason),
                Action::Outbox(change) => {
                    if let OutboxChange::Open(key) = *change {
                        self.session.handle_outbox(key, Some(Vec::new()), self.now);
                    }
                }
                _ => {}
            }
        }
        for side in [Side::Server, Side::Client] {
            while let Some(frame) = self.session.poll_transmit(side, self.now) {
                self.sent[side].push(match frame {
                    Frame::Data(message) => String::from_utf8_lossy(&message.bytes).into(),
                    other => format!("{other:?}"),
                });
            }
        }
    }

    /// Since the last look, the server has got one message with each of these in it, and no other.
    #[track_caller]
    fn server_got(&mut self, parts: &[&str]) {
        self.check(Side::Server, parts);
    }

    #[track_caller]
    fn client_got(&mut self, parts: &[&str]) {
        self.check(Side::Client, parts);
    }

    #[track_caller]
    fn check(&mut self, side: Side, parts: &[&str]) {
        self.catch_up();
        let sent = std::mem::take(&mut self.sent[side]);
        let all_fit = sent.iter().zip(parts).all(|(message, part)| message.contains(part));
        assert!(all_fit && sent.len() == parts.len(), "{sent:?} in place of {parts:?}");
    }
}

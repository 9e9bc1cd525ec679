//! Single sessions, driven by hand through orders of events that once went wrong.

mod edge;
mod hold;
mod limits;
mod logins;
mod order;
mod retries;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use tideover::{
    config::Config,
    message::{
        ClaimResult, Digest, Frame, Message, Opening, PeerEvent, PerSide, Side, Terms, Upgrade,
    },
    session::{Action, Dialled, OutboxChange, Rules, Session, Setup, Shared},
};

const JSON_RPC: &str = "protocol = 'json-rpc'\n";

/// A session whose sides take all that it sends, whose dials succeed, and whose store is empty.
struct Case {
    session: Session,
    now: Instant,
    sent: PerSide<Vec<String>>,
    /// How many records it has claimed in the store.
    claims: usize,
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
        let (shared, now) = (Arc::new(Shared::new(Digest::of(["case"]))), Instant::now());
        let dials_late = rules.dials_late(opening);
        let setup = Setup {
            rules,
            shared,
            opening,
            address: [127, 0, 0, 1].into(),
            linked: false,
            terms,
            seed: 0,
        };
        let mut session = Session::new(setup, now);
        if dials_late {
            session.put_off_dial(now);
        }
        Self { session, now, sent: PerSide::default(), claims: 0 }
    }

    fn client_says(&mut self, text: &str) {
        self.hear(Side::Client, Frame::Data(Message::text(text.to_owned())));
    }

    fn server_says(&mut self, text: &str) {
        self.hear(Side::Server, Frame::Data(Message::text(text.to_owned())));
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
                Action::Dial => assert!(self.session.handle_dial(Dialled::Connected, self.now)),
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
                    Frame::Data(message) => String::from_utf8(message.bytes.into()).unwrap(),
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

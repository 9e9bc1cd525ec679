//! Records what the client has done to its server's connection since the login, so that `reconnect`
//! either restores all of it on a restarted server or ends the session.

use crate::{
    message::Side,
    protocol::{Codec, Id, Kind, OnRestart, Packet},
    session::{
        action::CallKey,
        packets::packet_len,
        replay::{Expected, ReplayStep},
        rules::Matched,
    },
};

/// A replay takes a round trip for each request, so its length is limited as well as its size.
const MAX_ENTRIES: usize = 256;

#[derive(Debug)]
pub(super) struct RestartLog {
    /// This is `None` once the server has received a message whose effect cannot be restored.
    entries: Option<Vec<Entry>>,
    bytes: usize,
    limit: usize,
}

#[derive(Debug)]
struct Entry {
    message: Packet,
    route: Matched,
    reply: Reply,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Reply {
    /// The message is no request.
    None,
    Awaited(CallKey),
    Received(Expected),
}

impl RestartLog {
    pub fn new(limit: usize) -> Self {
        Self { entries: Some(Vec::new()), bytes: 0, limit }
    }

    /// Whether a replay would restore everything that the old connection had.
    pub fn is_complete(&self) -> bool {
        self.entries.is_some()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Notes a message that is being written to the server.
    pub fn record(
        &mut self,
        message: &Packet,
        route: Matched,
        call: Option<CallKey>,
        codec: &Codec,
    ) {
        let is_command = matches!(message.kind, Kind::Request | Kind::Notification | Kind::Unknown);
        // The handshake and the login are in the handshake log.
        if !is_command || route.login {
            return;
        }
        match route.on_restart.unwrap_or_else(|| codec.on_restart(message)) {
            OnRestart::Skip => {}
            OnRestart::Close => self.abandon(),
            OnRestart::Replay => {
                let reply = match call {
                    Some(key) if message.kind == Kind::Request => Reply::Awaited(key),
                    _ => Reply::None,
                };
                // The copy does not keep the whole read buffer alive.
                match codec.restore(Side::Client, codec.save(message)) {
                    Some(message) => self.push(Entry { message, route, reply }),
                    None => self.abandon(),
                }
            }
        }
    }

    /// Notes the reply to a call. A request that the server did not accept is not replayed.
    pub fn record_reply(&mut self, call: CallKey, reply: &Packet, codec: &Codec) {
        let Some(entries) = &mut self.entries else { return };
        let awaited = Reply::Awaited(call);
        let Some(entry) = entries.iter_mut().find(|entry| entry.reply == awaited) else { return };
        match &entry.route.accepted {
            None => entry.reply = Reply::Received(Expected::Content(codec.content(reply))),
            Some(accepted) if codec.matches(reply, accepted) => {
                entry.reply = Reply::Received(Expected::Anything);
            }
            Some(_) => {}
        }
        // This also removes the entries of the call's other tries.
        self.retain(|entry| entry.reply != awaited);
    }

    /// Forgets the requests that the lost connection never answered. Their callers hear so.
    pub fn forget_unanswered(&mut self) {
        self.retain(|entry| !matches!(entry.reply, Reply::Awaited(_)));
    }

    /// Forgets the messages in a Socket.IO namespace that the client has left.
    pub fn forget_scope(&mut self, scope: &Id, codec: &Codec) {
        self.retain(|entry| codec.scope(&entry.message).as_ref() != Some(scope));
    }

    pub fn replay_steps(&self) -> impl Iterator<Item = ReplayStep> {
        self.entries.iter().flatten().map(|entry| ReplayStep {
            message: Some(entry.message.clone()),
            answers: match entry.reply {
                Reply::Received(expected) => [expected].into(),
                Reply::None | Reply::Awaited(_) => [].into(),
            },
            route: Some(entry.route.clone()),
            delivers_push: false,
        })
    }

    fn push(&mut self, entry: Entry) {
        let Some(entries) = &mut self.entries else { return };
        self.bytes += packet_len(&entry.message);
        entries.push(entry);
        if entries.len() > MAX_ENTRIES || self.bytes > self.limit {
            self.abandon();
        }
    }

    fn retain(&mut self, keep: impl Fn(&Entry) -> bool) {
        let Some(entries) = &mut self.entries else { return };
        entries.retain(keep);
        self.bytes = entries.iter().map(|entry| packet_len(&entry.message)).sum();
    }

    fn abandon(&mut self) {
        self.entries = None;
        self.bytes = 0;
    }
}

//! Finds a new client its session: one that is held for it, here or on a replica, or else a new one.

use std::{sync::Arc, time::Instant};

use super::{
    admission,
    context::SessionContext,
    mailbox::{ResumeSlot, Returning},
    resume::Resumable,
    task::Task,
};
use crate::{
    cluster::Cluster,
    host::FirstDial,
    message::{Acceptance, Opening, Problem, Refusal},
    net::{Client, Peer},
    session::Session,
};

/// A session that is ready for its client, who has yet to hear so.
pub struct Opened(Destination);

enum Destination {
    New(Box<Task>),
    Held(Box<ResumeSlot>, Client),
}

pub async fn open(
    context: &Arc<SessionContext>,
    opening: Opening,
    client: Client,
) -> Result<(Acceptance, Opened), Refusal> {
    let settings = context.settings.get();
    let rules = settings.rules.clone();
    let resume_key = if client.is_linked() { None } else { rules.resume_key(&opening) };
    if let Some(key) = resume_key
        && let Some(slot) = context.sessions.resumable.find(key).await
    {
        return Ok((slot.acceptance.clone(), Opened(Destination::Held(Box::new(slot), client))));
    }
    let rate = admission::admit_upgrade(&settings, &context.rules, &opening, &client).await?;
    let permit = context.limiter.admit(&settings, &opening, &client).map_err(Problem::from)?;
    if let Some(key) = resume_key
        && let Some(replicas) = &context.replicas
        && let Some((acceptance, holder)) = Box::pin(replicas.find(key, client, false)).await
    {
        let player = match (&rules.player, &opening) {
            (Some(source), Opening::WebSocket(it)) => source.identify(&it.target, &it.headers),
            _ => None,
        };
        let prepare = |session: &mut Session| session.set_player_id(player);
        let task = Task::relay_session(context, (&opening, client, permit), holder, prepare);
        return Ok((acceptance, Opened(Destination::New(task))));
    }
    // A client that is accepted early is told what the server last said about compression.
    let predicted = context.upstream.deflate.predict(&opening);
    let first_dial = FirstDial {
        is_linked: client.is_linked(),
        has_several_servers: context.upstream.has_several_servers(),
        can_predict_acceptance: predicted.is_some(),
    };
    let dials_late = first_dial.is_deferred(&rules, &opening);
    let (mut acceptance, server) = if dials_late {
        (predicted.unwrap_or_default(), None)
    } else {
        let opened = context.upstream.open(&opening, &client, None).await;
        if let Some(rate) = rate {
            let status =
                opened.as_ref().map_or_else(|refusal| refusal.status, |_| http::StatusCode::OK);
            rate.note_status(status, Instant::now());
        }
        opened.map(|(yes, server)| (yes, Some(server)))?
    };
    let prepare = |session: &mut Session| {
        if dials_late {
            session.defer_dial(Instant::now());
        }
    };
    let terms = acceptance.terms.take();
    let mut task = Task::new(context, (&opening, client, permit), (rules, terms), prepare);
    if let Some(server) = server {
        task.io.attach_server(server);
    }
    task.watch(&opening);
    let rules = task.rules().clone();
    acceptance.terms = client.is_linked().then(|| rules.terms());
    task.io.resume = rules.solo_hold.then(|| Box::new(Resumable::new(&acceptance.headers)));
    let may_forward = rules.solo_hold && context.cluster().is_some_and(Cluster::has_others);
    task.io.opening = (rules.reconnect || dials_late || may_forward).then(|| Box::new(opening));
    Ok((acceptance, Opened(Destination::New(task))))
}

impl Opened {
    /// Runs the session to its end, or gives the client to the session that was held for it.
    pub async fn run(self, peer: Box<dyn Peer>) {
        match self.0 {
            Destination::New(task) => task.run(peer).await,
            Destination::Held(slot, client) => slot.fill(Returning { peer, client, sent: None }),
        }
    }
}

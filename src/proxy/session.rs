//! Opens and runs WebSocket and TCP sessions, whether they come from a listener or over a link.

mod elsewhere;
mod errands;
mod inspection;
mod meters;
mod outbox;
mod registry;
mod room;
mod seats;
mod shadow;
mod task;

use std::{sync::Arc, time::Instant};

pub use self::{
    inspection::Snapshot,
    outbox::file_expired_messages,
    registry::{Command, Sessions},
};
use self::{
    room::Room,
    seats::{Returning, Seat, Vacancy},
    shadow::Shadow,
    task::Task,
};
use super::{Client, Problem, Service};
use crate::{
    limits::network,
    message::{Acceptance, Opening, Refusal},
    session::{Session, Setup},
    transport::Peer,
};

/// A session that is ready for its client, who has yet to hear so.
pub struct Opened(Destination);

enum Destination {
    New(Box<Task>),
    Held(Vacancy, Client),
}

pub async fn open(
    service: &Arc<Service>,
    opening: Opening,
    client: Client,
) -> Result<(Acceptance, Opened), Refusal> {
    let rules = service.settings().rules.clone();
    let seat = rules.seat(&opening).filter(|_| !client.linked);
    if let Some(seat) = seat
        && let Some(vacancy) = service.sessions.seats.find_vacancy(seat).await
    {
        return Ok((vacancy.acceptance(), Opened(Destination::Held(vacancy, client))));
    }
    let rate = super::http::admit_upgrade(service, &opening, &client).await?;
    let room = Room::take(service, &opening, &client).map_err(Problem::from)?;
    if let Some(seat) = seat
        && let Some((acceptance, holder)) =
            Box::pin(elsewhere::find(service, seat, client, false)).await
    {
        let task = elsewhere::go_between(service, &opening, holder, &client, room);
        return Ok((acceptance, Opened(Destination::New(task))));
    }
    let login_picks_server = !rules.observe
        && rules.may_dial_late(&opening)
        && rules.login_comes_first()
        && service.upstream.has_several_servers();
    // A client that is accepted early is told what the server last said about compression.
    let predicted = service.upstream.deflate.predict(&opening);
    let dials_late =
        login_picks_server || (!client.linked && rules.dials_late(&opening) && predicted.is_some());
    let (mut acceptance, server) = if dials_late {
        (predicted.unwrap_or_default(), None)
    } else {
        let opened = service.upstream.open(&opening, &client, None).await;
        if let Some(rate) = rate {
            let status =
                opened.as_ref().map_or_else(|refusal| refusal.status, |_| http::StatusCode::OK);
            rate.note_status(status, Instant::now());
        }
        opened.map(|(yes, server)| (yes, Some(server)))?
    };
    let terms = acceptance.terms.take();
    let address = network(room.address.ip());
    let session = |rules| {
        let shared = service.sessions.shared().clone();
        let (linked, terms, seed) = (client.linked, terms.clone(), rand::random());
        Session::new(
            Setup { rules, shared, opening: &opening, address, linked, terms, seed },
            Instant::now(),
        )
    };
    let shadow = rules
        .observe
        .then(|| Box::new(Shadow::new(session(rules.clone()), service.observed.clone())));
    let rules = if rules.observe { Arc::new(rules.hands_off()) } else { rules };
    acceptance.terms = client.linked.then(|| rules.terms());
    let mut session = session(rules.clone());
    if dials_late {
        session.put_off_dial(Instant::now());
    }
    let mut task = Box::new(Task::new(service.clone(), session, server, &client, room));
    task.shadow = shadow;
    task.seat = rules.solo_hold.then(|| Box::new(Seat::new(&acceptance.headers)));
    let may_pass_on = rules.solo_hold && service.fleet.is_some();
    task.opening = (rules.reconnect || dials_late || may_pass_on).then(|| Box::new(opening));
    Ok((acceptance, Opened(Destination::New(task))))
}

impl Opened {
    /// Runs the session to its end, or gives the client to the session that was held for it.
    pub async fn run(self, peer: Box<dyn Peer>) {
        match self.0 {
            Destination::New(mut task) => {
                task.attach(peer);
                std::future::poll_fn(|cx| task.poll(cx)).await;
            }
            Destination::Held(vacancy, client) => {
                vacancy.fill(Returning { peer, client, sent: None })
            }
        }
    }
}

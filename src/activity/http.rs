//! Watches the plain HTTP requests of one client's connection.

use std::{
    net::IpAddr,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Instant,
};

use bytes::Bytes;
use http::{
    HeaderMap,
    header::{AUTHORIZATION, CONTENT_ENCODING, CONTENT_TYPE, COOKIE},
};
use http_body_util::BodyExt;
use hyper::body::{Body as _, Frame, SizeHint};

use super::{
    connection::Connection,
    history::Labels,
    labels::Sources,
    names,
    proxy::Activity,
    request::{Arrival, Expects, Guard, Request, Sender},
    routes::Transport,
};
use crate::{
    limits::network,
    message::Digest,
    net::http::Body,
    rules::{
        ConnectionEnd, Ignored, RequestEvent, Watched,
        http::{Content, HttpRequest, digest_of_query, is_per_try},
    },
    telemetry::watch::HttpWatcher,
};

/// Longer bodies that no rule reads are told apart by their start and their length. This much fits
/// in what a request in flight counts for.
const COMPARED: usize = 8 * 1024;

pub(super) struct Requests {
    activity: Arc<Activity>,
    connection: Arc<Connection>,
}

impl Requests {
    pub fn new(activity: Arc<Activity>) -> Self {
        Self { activity, connection: Arc::default() }
    }

    /// With no player, a client is known by its headers and, if those hold no credential, its address.
    fn sender(&self, request: HttpRequest, address: IpAddr, may_be_double: bool) -> Sender {
        let headers = &request.head.headers;
        let credentials = [AUTHORIZATION, COOKIE].map(|name| headers.get(name));
        let is_anonymous = request.player.is_none() && credentials == [None; 2];
        let client = request.player.map(Digest::short).unwrap_or_else(|| {
            let rough = self.activity.hash((is_anonymous.then(|| network(address)), credentials));
            if !may_be_double {
                return rough;
            }
            // A double tap has a key of its own, and a form a new boundary.
            let lines = headers.iter().filter(|(name, _)| {
                !(*name == CONTENT_TYPE || *name == "idempotency-key" || is_per_try(name))
            });
            lines.map(|line| self.activity.hash(line)).fold(rough, u64::wrapping_add)
        });
        Sender { address, client, caller: None, is_anonymous }
    }

    fn guard<'a>(&self, request: HttpRequest, label: Option<&'a str>) -> Guard<'a> {
        let head = request.head.uri.path_and_query().map(|target| (target, &request.head.headers));
        let sources = Sources { head, field: &|_| None };
        let labels = Labels {
            player: request.player.map(Digest::short).or_else(|| sources.bearer()),
            account: sources.account(&self.activity.settings.get()),
        };
        // The key itself could unlock the reply.
        let id = request.key().ok().flatten().map(|key| Digest::of([key]).to_string());
        Guard { label: label.unwrap_or("other"), labels, id }
    }

    /// Notes the content of a request as its body passes.
    fn follow(&self, watched: &Watched, request: HttpRequest, body: Body) -> Body {
        let (head, is_observed) = (request.head, self.activity.settings.get().rules.observe);
        let query = head.uri.query().unwrap_or_default();
        let query = match is_observed {
            true => digest_of_query(query, &Ignored::default()).short(),
            false => self.activity.hash(query),
        };
        let encoding = [CONTENT_TYPE, CONTENT_ENCODING]
            .into_iter()
            .filter_map(|name| Some((name.clone(), head.headers.get(name)?.clone())));
        let mut body = Followed {
            body,
            watched: Some(watched.clone()),
            activity: self.activity.clone(),
            target: self.activity.hash((&head.method, head.uri.path(), query)),
            encoding: is_observed.then(|| encoding.collect()),
            start: Vec::new(),
            length: 0,
        };
        if body.is_end_stream() {
            body.finish();
            return body.body;
        }
        body.boxed_unsync()
    }
}

impl HttpWatcher for Requests {
    fn received(
        &self,
        request: HttpRequest,
        label: Option<&str>,
        address: IpAddr,
        body: Body,
    ) -> (Watched, Body) {
        let (now, head, needs_body) = (Instant::now(), request.head, request.needs_body());
        // An HTTP/1.1 client cannot give up on a reply and keep its connection.
        self.connection.confirm_until(now);
        let is_guarded = needs_body || request.route.dedup.is_some() || request.requires_key();
        let is_harmless = head.method.is_safe() && !is_guarded;
        let arrival = Arrival {
            transport: Transport::Http,
            name: &names::of_http(&head.method, head.uri.path()),
            route: request.route,
            expects: Expects::Reply,
            sender: self.sender(request, address, !is_harmless),
            is_harmless,
            content: None,
            guard: is_guarded.then(|| self.guard(request, label)),
            connection: &self.connection,
        };
        let watched: Watched = Request::new(&self.activity, arrival, now);
        if is_harmless || needs_body {
            return (watched, body);
        }
        let body = self.follow(&watched, request, body);
        (watched, body)
    }

    fn body_read(&self, watched: &Watched, request: HttpRequest, body: &[u8]) {
        let now = Instant::now();
        let field = |path: &_| Content::read(&request.head.headers, body)?.field(path);
        let account = Sources { head: None, field: &field }.account(&self.activity.settings.get());
        if let Some(account) = account {
            watched.note(RequestEvent::Account(account), now);
        }
        watched.note(RequestEvent::Content(request.content(body).short()), now);
    }

    fn connection_ended(&self, end: ConnectionEnd) {
        self.connection.end(end, Instant::now());
    }
}

impl Drop for Requests {
    fn drop(&mut self) {
        self.connection_ended(ConnectionEnd::Orderly);
    }
}

/// A body that passes unchanged, and tells its request's watcher what it held once it has ended.
struct Followed {
    body: Body,
    watched: Option<Watched>,
    activity: Arc<Activity>,
    /// The hash of the method, the path and the query.
    target: u64,
    /// The headers by which to read it. With none it is compared byte for byte, which costs less.
    encoding: Option<HeaderMap>,
    start: Vec<u8>,
    length: usize,
}

impl Followed {
    fn finish(&mut self) {
        let Some(watched) = self.watched.take() else { return };
        let start = std::mem::take(&mut self.start);
        let canonical = match &self.encoding {
            Some(headers) if self.length == start.len() => {
                Content::read(headers, &start).and_then(|it| it.digest(&Ignored::default()))
            }
            _ => None,
        };
        let body =
            canonical.map_or_else(|| self.activity.hash((self.length, &start)), Digest::short);
        watched
            .note(RequestEvent::Content(self.activity.hash((self.target, body))), Instant::now());
    }
}

impl hyper::body::Body for Followed {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx));
        if let Some(Ok(frame)) = &frame
            && let Some(data) = frame.data_ref()
        {
            let room = COMPARED - self.start.len();
            self.start.extend_from_slice(&data[..data.len().min(room)]);
            self.length += data.len();
        }
        // hyper does not ask for the end of a body whose length it knows.
        if frame.is_none() || self.body.is_end_stream() {
            self.finish();
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

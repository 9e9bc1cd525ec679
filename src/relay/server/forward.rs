//! Forwards a solo client that comes back to another replica than the one that holds its session.
//!
//! If the session has no client, the holder answers with the subprotocol that its server chose. The
//! other replica then says whether the client is past its greeting, and from there on relays between
//! the two as if the holder were a server.

use std::{future::poll_fn, io, sync::Arc, time::Duration};

use http::{
    HeaderMap, HeaderValue,
    header::{SEC_WEBSOCKET_EXTENSIONS, SEC_WEBSOCKET_PROTOCOL},
    uri::PathAndQuery,
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    time::timeout,
};

use super::{mailbox::Returning, registry::Sessions};
use crate::{
    cluster::{Cluster, Holder, Registration, ReplicaLost},
    compression::BROWSER_OFFER,
    config::{self, Live},
    message::{Acceptance, Digest, Frame, PeerEvent, Upgrade},
    net::{Client, ForwardedClient, Peer, Stream, raw_peer, websocket},
};

/// This is longer than a holder takes to probe its old client, even by a slow heartbeat.
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(60);

/// The way to a session that another replica holds.
pub(super) struct ReplicaConnection {
    pub peer: Box<dyn Peer>,
    pub lost: ReplicaLost,
}

/// Finds and offers held sessions among the replicas of one proxy.
pub(super) struct Replicas {
    pub cluster: Arc<Cluster>,
    scope: Digest,
    sessions: Arc<Sessions>,
    settings: Live<config::Proxy>,
}

impl Replicas {
    pub fn new(
        cluster: Arc<Cluster>,
        scope: Digest,
        sessions: Arc<Sessions>,
        settings: Live<config::Proxy>,
    ) -> Self {
        Self { cluster, scope, sessions, settings }
    }

    /// Lets the other replicas find a session by its resume key.
    pub fn list(self: &Arc<Self>, key: Digest) -> Registration {
        let replicas = self.clone();
        self.cluster.register(self.name(key), move |stream, forwarded: ForwardedClient| {
            tokio::spawn(timeout(
                HANDOVER_TIMEOUT,
                replicas.clone().receive(key, stream, forwarded.client),
            ));
        })
    }

    /// The session that another replica holds under this key, as a server to the returning client.
    pub async fn find(
        &self,
        key: Digest,
        client: Client,
        greeted: bool,
    ) -> Option<(Acceptance, ReplicaConnection)> {
        let (cluster, forwarded) =
            (&self.cluster, ForwardedClient { client, is_certified: false, lossy: false });
        let Holder::Reached(stream, replica) = cluster.forward(self.name(key), forwarded).await
        else {
            return None;
        };
        let lost = cluster.watch(replica);
        let (acceptance, peer) = tokio::select! {
            entered = timeout(HANDOVER_TIMEOUT, self.enter(stream, greeted)) => entered.ok()?.ok()?,
            () = lost.clone() => return None,
        };
        Some((acceptance, ReplicaConnection { peer, lost }))
    }

    async fn enter(
        &self,
        mut stream: Stream,
        greeted: bool,
    ) -> io::Result<(Acceptance, Box<dyn Peer>)> {
        let mut subprotocol = vec![0; stream.read_u16().await?.into()];
        stream.read_exact(&mut subprotocol).await?;
        stream.write_u8(greeted.into()).await?;
        stream.flush().await?;
        let mut headers = HeaderMap::new();
        let peer = if self.is_raw() {
            raw_peer(stream)
        } else {
            // The holder answers this offer as its server answered the client's.
            let offer = HeaderMap::from_iter([(SEC_WEBSOCKET_EXTENSIONS, BROWSER_OFFER)]);
            let upgrade = Upgrade { target: PathAndQuery::from_static("/"), headers: offer };
            let limit = self.settings.get().rules.limits.message;
            let upgraded = websocket::connect(stream, "replica", upgrade, limit).await;
            let (mut acceptance, peer) = upgraded.map_err(io::Error::other)?;
            if let Some(agreed) = acceptance.headers.remove(SEC_WEBSOCKET_EXTENSIONS) {
                headers.insert(SEC_WEBSOCKET_EXTENSIONS, agreed);
            }
            peer
        };
        let chosen = HeaderValue::try_from(subprotocol).ok().filter(|value| !value.is_empty());
        headers.extend(chosen.map(|value| (SEC_WEBSOCKET_PROTOCOL, value)));
        Ok((Acceptance { headers, terms: None }, peer))
    }

    /// Hangs up unless the session is waiting for its client.
    async fn receive(
        self: Arc<Self>,
        key: Digest,
        mut stream: Stream,
        client: Client,
    ) -> io::Result<()> {
        let Some(slot) = self.sessions.resumable.find(key).await else { return Ok(()) };
        let headers = slot.acceptance.headers.clone();
        let subprotocol =
            headers.get(SEC_WEBSOCKET_PROTOCOL).map_or(&[][..], HeaderValue::as_bytes);
        stream
            .write_all(&[&(subprotocol.len() as u16).to_be_bytes(), subprotocol].concat())
            .await?;
        stream.flush().await?;
        let greeted = stream.read_u8().await? == 1;
        let mut peer = if self.is_raw() {
            raw_peer(stream)
        } else {
            websocket::accept_with(stream, headers, self.settings.get().rules.limits.message)
                .await
                .map_err(io::Error::other)?
                .1
        };
        let mut sent = None;
        if greeted {
            let PeerEvent::Frame(Frame::Data(login)) =
                poll_fn(|cx| peer.poll_event(cx, true)).await
            else {
                return Ok(());
            };
            sent = Some(login);
        }
        slot.fill(Returning { peer, client, sent });
        Ok(())
    }

    fn is_raw(&self) -> bool {
        self.settings.get().upstream[0].scheme.is_stream()
    }

    fn name(&self, key: Digest) -> Digest {
        Digest::of([self.scope, key])
    }
}

//! Connects an edge's clients straight to the game's URL while no origin answers there.

use std::sync::Arc;

use super::pool::{Lease, Pool};
use crate::{
    carrier::Edge,
    message::{Acceptance, Cause, Failure, Opening, Problem, Refusal, Upgrade},
    net::{
        Client, Peer, Stream, X_FORWARDED_PROTO,
        websocket::{self, UpgradeError},
    },
};

type Verdict = Result<(Acceptance, Box<dyn Peer>), Refusal>;

/// Opens a session on the link, or else directly.
pub async fn open(edge: &Edge, opening: &Opening, client: &Client) -> Verdict {
    match (edge.open(opening, client).await, opening) {
        (Some(verdict), _) => verdict,
        (None, Opening::WebSocket(upgrade)) => open_websocket(edge, upgrade.clone()).await,
        (None, _) => Err(Problem::from(Failure::not_executed(Cause::UpstreamUnavailable)).into()),
    }
}

async fn open_websocket(edge: &Edge, mut upgrade: Upgrade) -> Verdict {
    // The edge has set this for an origin.
    upgrade.headers.remove(X_FORWARDED_PROTO);
    let stream = dial(edge).await.map_err(Problem::from)?;
    let host = edge.upstream()[0].host_header();
    match websocket::connect(stream, &host, upgrade, edge.message_limit()).await {
        Ok(opened) => Ok(opened),
        Err(UpgradeError::Refused(refusal)) => Err(*refusal),
        Err(error) => {
            tracing::warn!("{}: {error}", edge.upstream()[0]);
            Err(Problem::from(Failure::unknown(Cause::UpstreamUnavailable)).into())
        }
    }
}

pub async fn lease(edge: &Edge, own: &Arc<Pool>) -> Result<Lease, Failure> {
    Lease::over(dial(edge).await?, &edge.upstream()[0], Some(own)).await
}

async fn dial(edge: &Edge) -> Result<Stream, Failure> {
    edge.dial_directly().await.map_err(|error| {
        tracing::warn!("cannot reach {}: {error}", edge.upstream()[0]);
        Failure::not_executed(Cause::UpstreamUnavailable)
    })
}

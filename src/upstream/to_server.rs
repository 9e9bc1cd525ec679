//! Opens the server side of a session on one of the game's servers.

use std::time::Duration;

use http::{Method, StatusCode};

use super::{destination::ServerConnection, servers::Servers};
use crate::{
    config,
    message::{Acceptance, Cause, Digest, Failure, Opening, Problem, Refusal, Upgrade},
    net::{
        Client,
        http::strip_hop_headers,
        raw_peer,
        websocket::{self, UpgradeError},
    },
};

pub(super) async fn open(
    servers: &Servers,
    opening: &Opening,
    client: &Client,
    player: Option<Digest>,
) -> Result<(Acceptance, ServerConnection), Refusal> {
    match opening {
        Opening::WebSocket(upgrade) if servers.speak_http() => {
            open_websocket(servers, upgrade.clone(), client, player).await
        }
        Opening::Stream if !servers.speak_http() => {
            let dialled = servers.dial(servers.affinity(player), client).await;
            let (server, stream) = dialled.map_err(Problem::from)?;
            let (peer, destination) = (raw_peer(stream), server.destination.clone());
            Ok((Acceptance::default(), ServerConnection { peer, destination }))
        }
        // An edge can ask for anything, and a raw tunnel to a web server would pass every rule.
        _ => {
            let detail = "The edge's listener and the origin's upstream differ in kind.";
            Err(Problem::refused(StatusCode::BAD_REQUEST, "malformed", detail).into())
        }
    }
}

async fn open_websocket(
    servers: &Servers,
    mut upgrade: Upgrade,
    client: &Client,
    player: Option<Digest>,
) -> Result<(Acceptance, ServerConnection), Refusal> {
    let config::Proxy { rules, http, trusted, .. } = &*servers.settings;
    // Otherwise an edge could name `X-Forwarded-For` in `Connection`, and have it removed.
    strip_hop_headers(&mut upgrade.headers);
    let player =
        player.or_else(|| rules.player.as_ref()?.identify(&upgrade.target, &upgrade.headers));
    let affinity = servers.web_affinity(player, client, &upgrade.headers);
    let (server, stream) = servers.dial(affinity, client).await.map_err(Problem::from)?;
    client.add_forwarded_headers(&mut upgrade.headers, trusted);
    let host = server.endpoint.authority();
    let timeout = http.timeout(&Method::GET, upgrade.target.path()).unwrap_or(Duration::MAX);
    let handshake = websocket::connect(stream, &host, upgrade, rules.limits.message);
    let cause = match tokio::time::timeout(timeout, handshake).await {
        Ok(Ok((yes, peer))) => {
            return Ok((yes, ServerConnection { peer, destination: server.destination.clone() }));
        }
        Ok(Err(UpgradeError::Refused(refusal))) => return Err(*refusal),
        Ok(Err(error)) => {
            tracing::warn!("{server}: {error}");
            Cause::UpstreamUnavailable
        }
        Err(_) => Cause::Timeout,
    };
    Err(Problem::from(Failure::unknown(cause)).into())
}

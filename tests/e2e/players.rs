//! The recipes of `docs/players.md`.

mod envelopes;
mod guards;
mod hold;
mod identity;
mod jwks;
mod restarts;

use crate::support::*;

/// Routes, so it goes after a proxy's own keys.
const LOGIN: &str = r#"
    [[proxy.route]]
    match = "login"
    login = true
    accepted = { "/result" = { present = true } }
"#;

fn rules(keys: &str, routes: &str) -> String {
    format!("protocol = 'json-rpc'\n{keys}\n{LOGIN}\n{routes}")
}

fn login(id: u64, token: &str) -> Value {
    request_with(id, "login", json!({ "token": token }))
}

/// A new connection whose login the server accepts, and the answer that the client got.
async fn log_in(rig: &Rig, token: &str) -> (Socket, Socket, Value) {
    let (mut client, mut server) = rig.connect_to(&format!("/?token={token}")).await;
    client.send(login(0, token)).await;
    assert_eq!(server.recv().await, login(0, token));
    server.send(reply(0, json!({ "name": "Ann" }))).await;
    let answer = client.recv().await;
    (client, server, answer)
}

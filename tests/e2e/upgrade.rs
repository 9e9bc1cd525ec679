//! A store that release 0.1.0 wrote keeps answering its players, under the same configuration.
//!
//! `upgrade/state.sql` is a dump of that store. The binary of commit 5071902 ran with
//! `upgrade/rules.toml`, and was sent each of ann's requests below, which its server answered with
//! `stored`. Python's `sqlite3` then dumped `state.db`, with its two pragmas.

use hyper::Request;

use crate::support::{http::*, *};

const UUID: &str = "8e03978e-40d5-43e8-bc93-6894a57f9324";

async fn upgraded() -> (Rig, tempfile::TempDir) {
    let folder = tempfile::tempdir().unwrap();
    let file = rusqlite::Connection::open(folder.path().join("state.db")).unwrap();
    file.execute_batch(include_str!("upgrade/state.sql")).unwrap();
    // The records would have expired since. The first row is the old process's sign of life.
    let renew = "UPDATE records SET expires_ms = (unixepoch() + 3600) * 1000 WHERE id > 1";
    assert_eq!(file.execute(renew, []).unwrap(), 12);
    drop(file);
    let top = &format!("state = '{}'", folder.path().display());
    let rules = include_str!("upgrade/rules.toml");
    (Rig::with(Mode::Solo, Setup { top, rules, ..Setup::WS }).await, folder)
}

fn buy(target: &str, headers: &[(&'static str, &str)]) -> Request<Body> {
    let mut request = post(target, body(r#"{ "order": "a/1", "item": "sword" }"#));
    for (name, value) in headers {
        request.headers_mut().append(*name, value.parse().unwrap());
    }
    request
}

#[tokio::test]
async fn a_player_still_gets_the_stored_replies() {
    let (rig, _folder) = upgraded().await;
    for request in [
        buy("/buy?token=ann&b=1", &[("idempotency-key", "1")]),
        buy("/content?token=ann", &[]),
        buy("/field?token=ann", &[]),
        buy("/bearer", &[("idempotency-key", UUID), ("authorization", "Bearer ann")]),
        buy("/anonymous", &[("idempotency-key", UUID)]),
    ] {
        let mut client = Client::connect(rig.address()).await;
        let mut answer = client.send(request).await;
        assert_eq!(answer.status(), 201);
        assert_eq!(read(answer.body_mut()).await, "stored");
    }
    let (mut client, mut server) = rig.connect_to("/?token=ann").await;
    for (method, size) in [("buy", 1), ("buy", 5000), ("pay", 1), ("pay", 5000)] {
        let params = format!(r#"{{"note":"{}","key":{size}}}"#, "x".repeat(size));
        let text = format!(r#"{{"id":2,"method":"{method}","params":{params}}}"#);
        client.send(text).await;
        assert_eq!(client.recv().await, reply(2, "stored"));
    }
    assert_quiet(&mut client, &mut server).await;
}

#[tokio::test]
async fn a_record_whose_owner_was_guessed_goes_to_nobody_else() {
    let (rig, _folder) = upgraded().await;
    let (counter, shared_token) = (("idempotency-key", "1"), ("authorization", "Bearer app"));
    let hash = ("idempotency-key", "a516b1e2dfca57c6e70f0868bd11ce04");
    // Where these have `bob`, the stored requests had `ann`. So had the last, as its `X-Role-Id`.
    for request in [
        buy("/buy?token=bob&b=1", &[counter]),
        buy("/custom", &[("idempotency-key", UUID), ("x-auth-token", "bob")]),
        buy("/hash", &[hash, ("x-auth-token", "bob")]),
        buy("/role", &[counter, shared_token, ("x-role-id", "bob")]),
        buy("/role", &[counter, shared_token]),
    ] {
        let mut client = Client::connect(rig.address()).await;
        let answer = client.start(request).await;
        let mut connection = Connection::serve(rig.server.accept().await);
        let mut own = response(200, body("bob's"));
        own.headers_mut().insert("connection", "close".parse().unwrap());
        connection.next().await.unwrap().respond(own);
        assert_eq!(read(answer.await.unwrap().body_mut()).await, "bob's");
    }
}

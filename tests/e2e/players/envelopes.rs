//! A game's own ack envelopes, on either side.

use super::hold::wait_until_held;
use crate::support::*;

every_mode!(
    a_clients_envelope_is_stripped_acked_and_run_once,
    a_request_is_resent_until_the_server_acks
);

fn data(id: impl Into<Value>, payload: Value) -> Value {
    json!({ "type": "DATA", "id": id.into(), "payload": payload })
}

fn receipt(kind: &str, id: impl Into<Value>) -> Value {
    json!({ "type": kind, "id": id.into() })
}

async fn a_clients_envelope_is_stripped_acked_and_run_once(mode: Mode) {
    let rules = "protocol = 'json-rpc'\nplayer = { query = 'token' }\nclient_envelopes = {}
        route = [{ match = 'chat', rate = '1/h' }]";
    let rig = Rig::start(mode, rules).await;
    let (mut client, mut server) = rig.connect_to("/?token=ann").await;
    client.send(data("a", request(1, "buy"))).await;
    assert_eq!(server.recv().await, request(1, "buy"));
    server.send(reply(1, "sword")).await;
    assert_eq!(
        [client.recv().await, client.recv().await],
        [reply(1, "sword"), receipt("ACK", "a")]
    );

    let (mut client, mut server) = rig.connect_to("/?token=ann").await;
    client.send(data("a", request(1, "buy"))).await;
    assert_eq!(
        [client.recv().await, client.recv().await],
        [reply(1, "sword"), receipt("ACK", "a")]
    );
    let chat = notification("chat", json!(["hello"]));
    for _ in 0..2 {
        client.send(data(5, chat.clone())).await;
        assert_eq!(client.recv().await, receipt("ACK", 5));
    }
    assert_eq!(server.recv().await, chat);
    client.send(data(6, chat)).await;
    let nack =
        json!({ "type": "NACK", "id": 6, "reason": "rate_limited", "outcome": "not_executed" });
    assert_eq!(client.recv().await, nack);
    assert_quiet(&mut client, &mut server).await;
}

#[tokio::test]
async fn unacked_pushes_are_sent_again_after_a_reconnect() {
    let rules = "protocol = { preset = 'opaque', hold = true }
        player = { query = 'token' }\nsolo_hold = true
        client_envelopes = { wrap_pushes = true, fields = { type = 't', id = 'n', payload = 'body' } }";
    let rig = Rig::start(Mode::Solo, rules).await;
    let (mut client, mut server) = rig.connect_to("/?token=ann").await;
    server.send("first").await;
    server.send("second").await;
    let (first, second) = (client.recv().await, client.recv().await);
    assert_eq!((&first["t"], &first["body"]), (&json!("DATA"), &json!("first")));
    client.send(json!({ "t": "ACK", "n": first["n"] })).await;
    drop(client);
    wait_until_held(&mut server).await;
    server.send("third").await;

    let url = rig.url("/?token=ann");
    let (mut client, _) = Socket::connect(dial(rig.address()).await, url).await.unwrap();
    assert_eq!(client.recv().await, second);
    assert_eq!(client.recv().await["body"], "third");
}

/// The next envelope that is no copy of `known`.
async fn next_new(server: &mut Socket, known: &Value) -> Value {
    loop {
        let envelope = server.recv().await;
        if envelope != *known {
            return envelope;
        }
    }
}

async fn a_request_is_resent_until_the_server_acks(mode: Mode) {
    let rig = Rig::start(mode, "protocol = 'json-rpc'\nserver_envelopes = {}").await;
    let (mut client, mut server) = rig.connect().await;
    client.send(request(1, "buy")).await;
    let envelope = server.recv().await;
    assert_eq!(envelope, data(envelope["id"].clone(), request(1, "buy")));
    assert_eq!(server.recv().await, envelope);
    for _ in 0..2 {
        server.send(receipt("ACK", envelope["id"].clone())).await;
        server.send(reply(1, "sword")).await;
    }
    assert_eq!(client.recv().await, reply(1, "sword"));

    client.send(request(2, "buy")).await;
    let second = next_new(&mut server, &envelope).await;
    server.send(receipt("NACK", second["id"].clone())).await;
    assert_failure(&client.recv().await, 2, "rejected", "unknown");

    for (id, news) in [(8, "once"), (8, "once"), (9, "next")] {
        server.send(data(id, notification(news, json!([])))).await;
        assert_eq!(next_new(&mut server, &second).await, receipt("ACK", id));
    }
    assert_eq!([&client.recv().await["method"], &client.recv().await["method"]], ["once", "next"]);
}

#[tokio::test]
async fn the_client_gets_its_error_after_the_last_resend() {
    let rules = "protocol = 'json-rpc'\ntimeout = 'never'
        server_envelopes = { first = '20ms', resends = 3, retry_nack = true }";
    let rig = Rig::start(Mode::Solo, rules).await;
    let (mut client, mut server) = rig.connect().await;
    client.send(request(1, "buy")).await;
    let envelope = server.recv().await;
    server.send(receipt("NACK", envelope["id"].clone())).await;
    assert_failure(&client.recv().await, 1, "timeout", "unknown");
    client.send(request(2, "next")).await;
    for _ in 0..3 {
        assert_eq!(server.recv().await, envelope);
    }
    assert_eq!(server.recv().await["payload"], request(2, "next"));
}

#[tokio::test]
async fn an_unacked_request_goes_on_over_the_next_connection() {
    let rig =
        Rig::start(Mode::Solo, "protocol = 'json-rpc'\nserver_envelopes = {}\nreconnect = true")
            .await;
    let (mut client, mut server) = rig.connect().await;
    client.send(request(1, "buy")).await;
    let envelope = server.recv().await;
    drop(server);
    let mut server = Socket::accept(rig.server.accept().await).await;
    assert_eq!(server.recv().await, envelope);
    server.send(reply(1, "sword")).await;
    assert_eq!(client.recv().await, reply(1, "sword"));
}

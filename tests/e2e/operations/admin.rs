//! Metrics, the API, the trace, and who may use them.

use super::*;

#[tokio::test]
async fn metrics_count_by_configured_route() {
    let (rig, admin) = AdminPort::start(Mode::Solo, SHOP).await;
    let (mut client, mut server) = rig.connect().await;
    play(&mut client, &mut server).await;
    for line in [
        r#"tideover_requests_total{route="buy",outcome="replied"} 1"#,
        r#"tideover_requests_total{route="buy",outcome="replayed"} 1"#,
        r#"tideover_requests_total{route="slow<b>*",outcome="timeout"} 1"#,
        r#"tideover_request_seconds_count{route="other"} 1"#,
        "tideover_sessions 1",
    ] {
        admin.wait_for_metric(line).await;
    }
    assert!(!admin.metrics().await.contains("client-text"));
    drop((client, server));
    admin.wait_for_metric("tideover_sessions 0").await;
}

#[tokio::test]
async fn a_session_is_listed_inspected_and_ended() {
    let (rig, admin) = AdminPort::start(Mode::Solo, SHOP).await;
    let (mut client, mut server) = rig.connect_to("/?token=secret-of-ann").await;
    let (mut other, mut other_server) = rig.connect_to("/?token=secret-of-bob").await;
    client.send(request("a", "buy")).await;
    server.recv().await;

    let all = admin.json("GET /sessions").await;
    assert_eq!(all["sessions"].as_array().unwrap().len(), 2);
    assert!(!all.to_string().contains("secret-of"));
    let (number, player) = (&all["sessions"][0]["session"], &all["sessions"][0]["player"]);
    let own = admin.json(&format!("GET /sessions?player={}", player.as_str().unwrap())).await;
    assert_eq!((&own["sessions"][0]["session"], &own["sessions"][1]), (number, &Value::Null));
    assert_eq!(admin.status("GET /sessions?playr=1").await, 400);

    let pending = &admin.json(&format!("GET /sessions/{number}")).await["requests"][0];
    assert_eq!([&pending["id"], &pending["route"], &pending["state"]], ["\"a\"", "buy", "written"]);

    admin.json(&format!("DELETE /sessions/{number}")).await;
    assert_eq!(client.recv().await["error"]["data"]["outcome"], "unknown");
    assert_eq!(client.recv_close().await, (1008, "tideover: ended_by_operator".into()));
    assert_quiet(&mut other, &mut other_server).await;
    assert_eq!(admin.status("DELETE /sessions/999").await, 404);
}

#[tokio::test]
async fn an_outcome_can_be_looked_up_after_its_session() {
    let (rig, admin) = AdminPort::start(Mode::Solo, SHOP).await;
    let (mut client, mut server) = rig.connect().await;
    play(&mut client, &mut server).await;
    drop((client, server));
    admin.wait_for_metric("tideover_sessions 0").await;
    for (id, state, outcome) in
        [(1, "replied", None), (2, "replayed", None), (3, "timeout", Some("unknown"))]
    {
        let found = &admin.json(&format!("GET /requests?id={id}")).await["requests"];
        assert_eq!((&found[0]["state"], &found[0]["outcome"]), (&json!(state), &json!(outcome)));
        assert_eq!(found[1], Value::Null);
    }
}

#[tokio::test]
async fn an_http_request_is_found_by_its_key_and_keeps_its_traceparent() {
    let (rig, admin) = AdminPort::with(Mode::Solo, Setup { top: ADMIN, ..Setup::HTTP }).await;
    let key = "8e03978e-40d5-43e8-bc93-6894a57f9324";
    let parent = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
    let mut purchase = http::post("/buy", http::body("sword"));
    purchase.headers_mut().insert("idempotency-key", key.parse().unwrap());
    purchase.headers_mut().insert("traceparent", parent.parse().unwrap());
    let mut client = http::Client::connect(rig.address()).await;
    let response = client.start(purchase).await;
    let mut server = http::Connection::serve(rig.server.accept().await);
    let exchange = server.next().await.unwrap();
    assert_eq!(exchange.request.headers()["traceparent"], parent);
    exchange.respond(http::response(201, http::body("")));
    assert_eq!(response.await.unwrap().status(), 201);

    let found = admin.json(&format!("GET /requests?id={key}")).await;
    assert_eq!(found["requests"][0]["state"], "replied");
    assert!(!found.to_string().contains(key));
}

#[tokio::test]
async fn the_log_is_quiet_until_a_trace_is_asked_for() {
    let (rig, admin) = AdminPort::start(Mode::Solo, SHOP).await;
    let (mut ann, mut anns_server) = rig.connect_to("/?token=secret-of-ann").await;
    let (mut bob, mut bobs_server) = rig.connect_to("/?token=secret-of-bob").await;
    round_trip(&mut ann, &mut anns_server, 10, "move").await;

    let sessions = admin.json("GET /sessions").await;
    let player = sessions["sessions"][0]["player"].as_str().unwrap();
    admin.json(&format!("PUT /trace?player={player}")).await;
    round_trip(&mut bob, &mut bobs_server, 11, "move").await;
    round_trip(&mut ann, &mut anns_server, 12, "move").await;
    let line = rig.sidecar.wait_for_log("id=12").await;
    assert!([player, "tries=1", "replied", "started="].iter().all(|part| line.contains(part)));

    admin.json("DELETE /trace").await;
    round_trip(&mut ann, &mut anns_server, 13, "move").await;
    admin.json("PUT /trace?sample=1").await;
    round_trip(&mut bob, &mut bobs_server, 14, "move").await;
    rig.sidecar.wait_for_log("id=14").await;

    let log = rig.sidecar.log();
    assert_eq!(log.matches("trace: request").count(), 2);
    assert_eq!(log.matches("trace: message").count(), 4);
    assert_eq!(log.lines().filter(|line| !line.contains("listening on")).count(), 6);
    assert!(!log.contains("secret-of"));
}

#[tokio::test]
async fn on_loopback_other_web_origins_are_refused() {
    let (_rig, admin) = AdminPort::start(Mode::Solo, "").await;
    let own = format!("http://{}", admin.0);
    assert_eq!(admin.call("GET /sessions", &[("origin", &own)]).await.0, 200);
    for header in [
        ("origin", "https://other.test"),
        ("origin", "http://127.0.0.1:1"),
        ("origin", "null"),
        ("host", "rebound.test"),
        ("sec-fetch-site", "cross-site"),
    ] {
        for line in ["GET /", "GET /sessions", "POST /drain"] {
            assert_eq!(admin.call(line, &[header]).await.0, 403, "{line} with {header:?}");
        }
    }
}

#[tokio::test]
async fn beyond_loopback_only_health_and_metrics_need_no_token() {
    let bearer = format!("Bearer {TOKEN}");
    for (token, without, with) in [("", 403, 403), (&*format!("admin.token = '{TOKEN}'"), 401, 200)]
    {
        let top = &format!("admin.listen = '0.0.0.0:0'\n{token}");
        let (_rig, admin) = AdminPort::with(Mode::Solo, Setup { top, ..Setup::WS }).await;
        assert_eq!(admin.post("/history", "who=ann").await.0, without);
        for line in ["GET /healthz", "GET /readyz", "GET /metrics"] {
            assert_eq!(admin.status(line).await, 200);
        }
        for line in
            ["GET /", "GET /sessions", "GET /requests", "GET /routes", "GET /status", "PUT /trace"]
        {
            assert_eq!(admin.status(line).await, without);
            assert_eq!(admin.call(line, &[("authorization", "Bearer correct")]).await.0, without);
            assert_eq!(admin.call(line, &[("authorization", &bearer)]).await.0, with);
        }
    }
}

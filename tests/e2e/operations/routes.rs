//! `GET /routes`: the table of the routes that clients use.

use super::*;

const OBSERVED: &str = "protocol = 'json-rpc'\nmode = 'observe'";

every_mode!(observe_mode_finds_the_routes_that_suffer);

async fn observe_mode_finds_the_routes_that_suffer(mode: Mode) {
    let (rig, admin) = AdminPort::start(mode, OBSERVED).await;
    let (mut client, mut server) = rig.connect().await;
    // A retry whose client has built the request again, in another order.
    client.send(r#"{"id":1,"method":"buy","params":{"item":"sword","count":1}}"#).await;
    client.send(r#"{"id":2,"method":"buy","params":{"count":1,"item":"sword"}}"#).await;
    client.send(request_with(3, "buy", json!({ "item": "shield" }))).await;
    client.send(request(4, "hang")).await;
    client.send(request(5, "fail")).await;
    client.send(Value::from_iter((0..40).map(|_| notification("move", json!(["left"]))))).await;
    for _ in 0..6 {
        server.recv().await;
    }
    for answer in [reply(1, "done"), reply(2, "done"), reply(3, "done"), error_reply(5)] {
        server.send(&answer).await;
        assert_eq!(client.recv().await, answer);
    }

    admin.wait_for_route("buy", json!({ "requests": 3, "replies": 3, "ran_twice": 1 })).await;
    admin.wait_for_route("fail", json!({ "server_errors": 1, "toml": null })).await;
    admin
        .wait_for_route("move", json!({ "requests": 40, "ran_twice": 0, "steady_repeats": 39 }))
        .await;
    admin.wait_for_route("hang", json!({ "unanswered": 1 })).await;
    let buy = admin.route("buy").await;
    assert!(buy["rate"].as_f64().unwrap() > 0.0 && buy["p99_seconds"].as_f64().unwrap() > 0.0);
    assert!(!admin.metrics().await.contains("\"hang"));

    let advice = admin.advice().await;
    assert!(
        advice.contains("match = \"buy\"\ndedup") && advice.contains("match = \"hang\"\ntimeout")
    );
    assert_passes_check(&rig, &advice).await;
}

async fn assert_passes_check(rig: &Rig, advice: &str) {
    let file = std::fs::read_to_string(rig.sidecar.path("tideover.toml")).unwrap();
    std::fs::write(rig.sidecar.path("advised.toml"), format!("{file}\n{advice}")).unwrap();
    let mut check = tideover(&rig.sidecar.path(""));
    let output = check.args(["check", "-c", "advised.toml"]).output().await.unwrap();
    assert!(output.status.success(), "{output:?}\n{advice}");
}

#[tokio::test]
async fn a_retry_on_a_new_connection_counts_and_another_players_purchase_does_not() {
    for rules in [OBSERVED, "protocol = 'json-rpc'\nplayer = { query = 'token' }"] {
        let (rig, admin) = AdminPort::start(Mode::Solo, rules).await;
        for token in ["ann", "bob", "ann"] {
            let (mut client, mut server) = rig.connect_to(&format!("/?token={token}")).await;
            client.send(request(token, "buy")).await;
            server.recv().await;
            drop((client, server));
            admin.wait_for_metric("tideover_sessions 0").await;
        }
        admin
            .wait_for_route("buy", json!({ "requests": 3, "unanswered": 3, "ran_twice": 1 }))
            .await;
    }
}

#[tokio::test]
async fn an_http_double_counts_when_both_tries_time_out_at_the_client() {
    for rules in ["mode = 'observe'", ""] {
        let setup = Setup { top: ADMIN, rules, ..Setup::HTTP };
        let (rig, admin) = AdminPort::with(Mode::Solo, setup).await;
        let purchases = [(7, "sword"), (7, "sword"), (7, "shield"), (8, "sword")];
        let purchases =
            purchases.map(|(id, item)| http::post(&format!("/players/{id}/buy"), http::body(item)));
        for request in purchases.into_iter().chain(["/news?secret=1"; 2].map(http::get)) {
            let mut client = http::Client::connect(rig.address()).await;
            let response = client.start(request).await;
            let mut server = http::Connection::serve(rig.server.accept().await);
            let mut exchange = server.next().await.unwrap();
            http::read(exchange.request.body_mut()).await;
            drop((response, client));
            exchange.abandoned().await;
        }
        let expected = json!({ "requests": 4, "unanswered": 4, "ran_twice": 1 });
        admin.wait_for_route("POST /players/*/buy", expected).await;
        admin.wait_for_route("GET /news", json!({ "requests": 2, "ran_twice": 0 })).await;
        assert_passes_check(&rig, &admin.advice().await).await;
    }
}

#[tokio::test]
async fn the_retries_of_anonymous_players_at_one_address_all_count() {
    let (rig, admin) = AdminPort::with(Mode::Solo, Setup { top: ADMIN, ..Setup::HTTP }).await;
    let mut waiting = Vec::new();
    for player in (0..80).map(|number| number % 40) {
        let mut client = http::Client::connect(rig.address()).await;
        let response = client.start(http::post("/buy", http::body(player.to_string()))).await;
        waiting.push((client, response, rig.server.accept().await));
    }
    admin.wait_for_route("POST /buy", json!({ "requests": 80, "ran_twice": 40 })).await;
}

#[tokio::test]
async fn enforce_mode_counts_what_was_saved_and_what_went_unprotected() {
    let rules = "protocol = 'json-rpc'\nplayer = { query = 'token' }
        route = [
            { match = 'buy', timeout = '100ms', dedup = { by = 'id' } },
            { match = 'gift', dedup = { by = 'content', window = '1h' } },
            { match = 'pay', dedup = { by = 'field', field = '/params/key' } },
            { match = 'search', rate = '1/h' },
        ]";
    let (rig, admin) = AdminPort::start(Mode::Solo, rules).await;
    let (mut client, mut server) = rig.connect_to("/?token=ann").await;
    for _ in 0..3 {
        client.send(request(1, "buy")).await;
        assert_eq!(client.recv().await["error"]["data"]["reason"], "timeout");
    }
    for _ in 0..3 {
        client.send(notification("gift", json!([]))).await;
    }
    admin.wait_for_route("gift", json!({ "duplicates_stopped": 2, "ran_twice": 0 })).await;
    while server.recv().await["method"] != "gift" {}
    round_trip(&mut client, &mut server, 4, "pay").await;
    admin.wait_for_route("pay", json!({ "unprotected": 1 })).await;

    client.send(request(5, "search")).await;
    server.recv().await;
    pause(200).await;
    server.send(reply(5, "found")).await;
    client.recv().await;
    for id in 6..56 {
        client.send(request(id, "search")).await;
        client.recv().await;
    }
    admin.wait_for_route("search", json!({ "requests": 51, "refused": 50 })).await;
    assert!(admin.route("search").await["mean_seconds"].as_f64().unwrap() >= 0.2);

    admin.wait_for_route("buy", json!({ "duplicates_stopped": 2, "unanswered": 1 })).await;
    admin.wait_for_metric(r#"tideover_duplicates_stopped_total{route="gift"} 2"#).await;
}

#[tokio::test]
async fn a_flood_of_names_is_bounded_and_pushes_out_nobody_else() {
    let (rig, admin) = AdminPort::start(Mode::Solo, OBSERVED).await;
    let (mut ann, mut anns_server) = rig.connect().await;
    let (mut flooder, mut flooders_server) = rig.connect().await;
    for round in 0..10 {
        round_trip(&mut ann, &mut anns_server, round, &format!("real{round}")).await;
        let junk = (0..500).map(|number| notification(&format!("junk{round}-{number}"), json!([])));
        flooder.send(Value::from_iter(junk)).await;
        flooders_server.recv().await;
    }
    let table = admin.json("GET /routes").await;
    assert!(table["routes"].as_array().unwrap().len() <= 1001);
    assert_eq!(table["totals"]["requests"], 5010);
    assert_eq!(admin.json("GET /routes?name=REAL").await["routes"].as_array().unwrap().len(), 10);
    assert_eq!(admin.status("GET /routes?sort=fastest").await, 400);
}

//! `POST /history`: what became of a player's purchases.

use data_encoding::BASE64URL_NOPAD;
use tempfile::TempDir;

use super::*;

const PURCHASES: &str = "protocol = 'json-rpc'
    player = { query = 'token' }
    account = [{ query = 'account' }, { claim = 'uid' }, { field = '/params/account' }]
    [[proxy.route]]
    match = 'buy'
    dedup = { by = 'field', field = '/params/key', window = '1h' }
    [[proxy.route]]
    match = 'chat'
    dedup = { by = 'content' }";

fn buy(id: u32, key: u32) -> Value {
    request_with(id, "buy", json!({ "key": key, "item": "secret-sword" }))
}

/// One field of each row, oldest first.
fn column(found: &Value, name: &str) -> Value {
    found["rows"].as_array().unwrap().iter().rev().map(|row| row[name].clone()).collect()
}

async fn make_purchases(rig: &Rig, target: &str, keys: impl IntoIterator<Item = u32>) {
    let (mut client, mut server) = rig.connect_to(target).await;
    for key in keys {
        assert_runs(&mut client, &mut server, buy(key, key), "done").await;
    }
}

every_mode!(two_charges_differ_from_a_refusal_and_a_charge);

async fn two_charges_differ_from_a_refusal_and_a_charge(mode: Mode) {
    let rules = format!("{SHOP}\n[[proxy.route]]\nmatch = 'pay'\ndedup = {{ by = 'id' }}");
    let (rig, admin) = AdminPort::start(mode, &rules).await;
    let (mut ann, mut anns_server) = rig.connect_to("/?token=secret-of-ann").await;
    round_trip(&mut ann, &mut anns_server, 1, "pay").await;
    round_trip(&mut ann, &mut anns_server, 2, "pay").await;
    round_trip(&mut ann, &mut anns_server, 3, "move").await;
    let (mut bob, mut bobs_server) = rig.connect_to("/?token=secret-of-bob").await;
    bob.send(request(1, "pay")).await;
    bobs_server.recv().await;
    bobs_server.send(error_reply(1)).await;
    bob.recv().await;
    round_trip(&mut bob, &mut bobs_server, 2, "pay").await;
    bob.send(request(2, "pay")).await;
    bob.recv().await;

    let found = admin.history("who=secret-of-ann").await;
    assert_eq!(column(&found, "outcome"), json!(["ran", "ran"]));
    assert_eq!(column(&found, "equal_rows"), json!([1, 1]));
    assert!(found["summary"][0].as_str().unwrap().contains("ran twice"), "{found}");
    let found = admin.history("who=+Bearer+secret-of-bob%0A").await;
    assert_eq!(column(&found, "outcome"), json!(["declined", "ran", "duplicate"]));
    assert!(found["summary"][0].as_str().unwrap().ends_with("No equal requests ran twice."));
    assert_eq!(found["complete"], true);
    assert!(!rig.sidecar.log().contains("secret-of"));
}

#[tokio::test]
async fn a_crash_of_the_handler_is_no_refusal() {
    let (rig, admin) = AdminPort::start(Mode::Solo, &PURCHASES.replace("'content'", "'id'")).await;
    let (mut client, mut server) = rig.connect_to("/?token=ann").await;
    for id in [1, 2] {
        client.send(request(id, "chat")).await;
        server.recv().await;
        server.send(json!({ "id": id, "error": { "code": -32603 } })).await;
        client.recv().await;
    }
    let found = admin.history("who=ann").await;
    assert_eq!(column(&found, "outcome"), json!(["unknown", "unknown"]));
    assert!(found["summary"][0].as_str().unwrap().contains("may have run more than once"));
    admin.wait_for_route("chat", json!({ "server_errors": 2, "ran_twice": 1 })).await;
}

#[tokio::test]
async fn a_row_says_what_became_of_its_reply() {
    let rules = "protocol = 'json-rpc'\nplayer = { query = 'token' }
        route = [{ match = 'buy', dedup = { by = 'id' }, timeout = '1s' }, { match = 'pay', dedup = { by = 'id' } }]";
    let (rig, admin) = AdminPort::start(Mode::Solo, rules).await;
    let (mut client, mut server) = rig.connect_to("/?token=ann").await;
    let expect = async |outcomes: Value, replies: Value| {
        eventually(async || {
            let found = admin.history("who=ann").await;
            (column(&found, "outcome"), column(&found, "reply"))
                == (outcomes.clone(), replies.clone())
        })
        .await;
    };
    client.send(request(1, "buy")).await;
    server.recv().await;
    assert_failure(&client.recv().await, 1, "timeout", "unknown");
    expect(json!(["unknown"]), json!(["no_reply"])).await;
    server.send(reply(1, "done")).await;
    expect(json!(["ran"]), json!(["after_error"])).await;

    client.send(request(2, "pay")).await;
    server.recv().await;
    pause(2000).await;
    server.send(reply(2, "done")).await;
    client.recv().await;
    expect(json!(["ran", "ran"]), json!(["after_error", "late"])).await;
    drop(client);
    expect(json!(["ran", "ran"]), json!(["after_error", "unconfirmed"])).await;
}

#[tokio::test]
async fn http_purchases_are_found_by_their_bearer_token_or_a_field() {
    let setup = Setup { top: ADMIN, rules: "account = { field = '/account' }", ..Setup::HTTP };
    let (rig, admin) = AdminPort::with(Mode::Solo, setup).await;
    let purchase = |key: &str| {
        let mut request = http::post("/shop/7/buy", http::body(r#"{"account":4711}"#));
        request.headers_mut().insert("idempotency-key", key.parse().unwrap());
        request.headers_mut().insert("authorization", "Bearer secret-of-ann".parse().unwrap());
        request
    };
    let mut client = http::Client::connect(rig.address()).await;
    for (key, status) in [("a", 402), ("b", 500), ("c", 201)] {
        let response = client.start(purchase(key)).await;
        let mut server = http::Connection::serve(rig.server.accept().await);
        let mut own = http::response(status, http::body(""));
        own.headers_mut().insert("connection", "close".parse().unwrap());
        server.next().await.unwrap().respond(own);
        http::read(response.await.unwrap().body_mut()).await;
    }
    assert_eq!(client.send(purchase("c")).await.status(), 201);
    for who in ["secret-of-ann", "4711"] {
        let found = admin.history(&format!("who={who}&route=%2FBUY")).await;
        assert_eq!(column(&found, "outcome"), json!(["declined", "unknown", "ran", "duplicate"]));
        assert_eq!(column(&found, "status"), json!([402, 500, 201, null]));
        assert_eq!(column(&found, "equal_rows"), json!([3, 3, 3, 3]));
    }
    assert_eq!(admin.post("/history?who=secret-of-ann", "").await.0, 400);
    for form in ["", "who=+", "who=a&from=yesterday", "who=a&token=b", "who=a&limit=0"] {
        assert_eq!(admin.post("/history", form).await.0, 400, "{form}");
    }
}

#[tokio::test]
async fn an_account_id_finds_all_its_tokens_and_shares_no_reply() {
    let (rig, admin) = AdminPort::start(Mode::Solo, PURCHASES).await;
    let token = format!("e30.{}.x", BASE64URL_NOPAD.encode(br#"{"uid":"Ann-7"}"#));
    make_purchases(&rig, "/?token=first&account=ann-7", [1]).await;
    make_purchases(&rig, &format!("/?token={token}"), [2]).await;
    let (mut client, mut server) = rig.connect_to("/?token=third").await;
    let hello = request_with(9, "hello", json!({ "account": "ANN-7" }));
    assert_runs(&mut client, &mut server, hello, "welcome").await;
    assert_runs(&mut client, &mut server, buy(1, 1), "done").await;

    let found = admin.history("who=ann-7").await;
    assert_eq!(column(&found, "outcome"), json!(["ran", "ran", "ran"]));
    assert_eq!(column(&found, "equal_rows"), json!([2, 2, 2]), "a new key is no new content");
    let hash = found["rows"][0]["player"].as_str().unwrap();
    for who in ["first", &token, hash] {
        assert_eq!(admin.history(&format!("who={who}")).await["total"], 1, "{who}");
    }
}

#[tokio::test]
async fn an_expired_token_still_finds_its_player() {
    let secret = "0123456789abcdef0123456789abcdef";
    let player = format!("{{ query = 'token', jwt = {{ secret = '{secret}' }} }}");
    let rules = PURCHASES.replacen("{ query = 'token' }", &player, 1);
    let (rig, admin) = AdminPort::start(Mode::Solo, &rules).await;
    let key = jsonwebtoken::EncodingKey::from_secret(secret.as_bytes()).unwrap();
    let token = |expiry: u64| {
        jsonwebtoken::encode(&Default::default(), &json!({ "sub": "ann", "exp": expiry }), &key)
            .unwrap()
    };
    make_purchases(&rig, &format!("/?token={}", token(1 << 40)), [1]).await;
    for who in [&token(1), "ann"] {
        assert_eq!(admin.history(&format!("who={who}")).await["total"], 1);
    }
    assert!(!admin.metrics().await.contains("token_expired"));
}

#[tokio::test]
async fn two_processes_write_one_history_that_outlives_them() {
    let (folder, redis) = (TempDir::new().unwrap(), redis::Redis::start("").await);
    for state in [folder.path().display().to_string(), redis.url()] {
        let top = &format!("state = '{state}'\n{ADMIN}");
        let setup = Setup { top, rules: &format!("name = 'shop'\n{PURCHASES}"), ..Setup::WS };
        let mut rigs = [Rig::with(Mode::Solo, setup).await, Rig::with(Mode::Solo, setup).await];
        let target = "/?token=secret-of-ann&account=secret-id";
        tokio::join!(
            make_purchases(&rigs[0], target, 0..150),
            make_purchases(&rigs[1], target, 150..300)
        );
        for rig in &mut rigs {
            // A search waits for its own process's rows.
            AdminPort(rig.sidecar.admin_address().await).history("who=nobody").await;
            rig.sidecar.signal("TERM").await;
            rig.sidecar.exit().await;
        }

        let (_rig, admin) = AdminPort::with(Mode::Solo, setup).await;
        let (mut ids, mut form) = (Vec::new(), "who=secret-id&limit=70".to_owned());
        loop {
            let found = admin.history(&form).await;
            assert_eq!((&found["total"], &found["complete"]), (&json!(300), &json!(true)));
            assert!(column(&found, "outcome").as_array().unwrap().iter().all(|it| it == "ran"));
            let rows = found["rows"].as_array().unwrap().iter();
            ids.extend(rows.map(|row| row["id"].as_str().unwrap().parse::<u32>().unwrap()));
            let Some(next) = found["next"].as_str() else { break };
            form = format!("who=secret-id&limit=70&before={next}");
        }
        ids.sort_unstable();
        assert_eq!(ids, Vec::from_iter(0..300));
    }
    for file in std::fs::read_dir(folder.path()).unwrap() {
        let bytes = std::fs::read(file.unwrap().path()).unwrap();
        assert!(memchr::memmem::find(&bytes, b"secret-").is_none());
    }
}

#[tokio::test]
async fn a_search_says_that_a_killed_sidecar_may_have_lost_rows() {
    let redis = redis::Redis::start("").await;
    let top = &format!("state = '{}'\n{ADMIN}", redis.url());
    let setup = Setup { top, rules: PURCHASES, ..Setup::WS };
    let (mut killed, admin) = AdminPort::with(Mode::Solo, setup).await;
    make_purchases(&killed, "/?token=ann", [1]).await;
    assert_eq!(admin.history("who=ann").await["complete"], true);
    killed.sidecar.kill().await;

    let (_rig, admin) = AdminPort::with(Mode::Solo, setup).await;
    eventually(async || admin.history("who=ann").await["complete"] == false).await;
    let missing = admin.history("who=ann").await["missing"].to_string();
    assert!(missing.contains("stopped without warning"), "{missing}");
    assert_eq!(admin.history("who=ann&from=2100-01-01T00:00:00Z").await["complete"], true);
}

#[tokio::test]
async fn a_flood_pushes_out_only_its_own_rows_and_the_answer_says_so() {
    let top = &format!("state = 'memory'\nhistory.size = '1MiB'\n{ADMIN}");
    let (rig, admin) =
        AdminPort::with(Mode::Solo, Setup { top, rules: PURCHASES, ..Setup::WS }).await;
    make_purchases(&rig, "/?token=ann&account=ann-7", [1]).await;
    make_purchases(&rig, "/?token=bob&account=ann-7", [1]).await;
    let (mut flooder, mut server) = rig.connect_to("/?token=bob&account=ann-7").await;
    let mut sent = 0;
    while admin.history("who=bob&route=none").await["complete"] == true {
        let chat = (sent..sent + 200).map(|number| notification("chat", json!([number])));
        flooder.send(Value::from_iter(chat)).await;
        server.recv().await;
        sent += 200;
        assert!(sent < 5000);
    }
    make_purchases(&rig, "/?token=ann&account=ann-7", [2]).await;

    let found = admin.history("who=ann").await;
    assert_eq!((&found["total"], &found["complete"]), (&json!(2), &json!(true)));
    assert_eq!(admin.history("who=ann-7&route=buy").await["total"], 3);
    assert!(admin.history("who=bob").await["missing"][0].as_str().unwrap().contains("too many"));
    let found = admin.history("who=ann&from=2020-01-01T00:00:00Z&to=2020-01-02T00:00:00Z").await;
    assert_eq!((&found["total"], &found["complete"]), (&json!(0), &json!(false)));
}

#[tokio::test]
async fn rows_wait_for_a_store_that_is_away_and_delay_no_request() {
    let redis = redis::Redis::start("").await;
    let top = &format!("state = '{}'\n{ADMIN}", redis.url());
    let rules = "protocol = 'json-rpc'\nplayer = { query = 'token' }
        route = [{ match = 'buy', dedup = { by = 'id' } }]";
    let (rig, admin) = AdminPort::with(Mode::Solo, Setup { top, rules, ..Setup::WS }).await;
    redis.signal("STOP").await;
    make_purchases(&rig, "/?token=ann", 0..3).await;
    let (_, answer) = admin.post("/history", "who=ann").await;
    assert!(
        answer.contains("could not be read") && answer.contains("have not reached"),
        "{answer}"
    );
    assert!(admin.json("GET /status").await["store_fault"].is_string());
    redis.signal("CONT").await;
    let found = admin.history("who=ann").await;
    assert_eq!((&found["total"], &found["complete"]), (&json!(3), &json!(true)));
}

#[tokio::test]
async fn rows_expire() {
    let top = &format!("history.keep = '3s'\n{ADMIN}");
    let (rig, admin) =
        AdminPort::with(Mode::Solo, Setup { top, rules: PURCHASES, ..Setup::WS }).await;
    let mut key = 0;
    while admin.history("who=ann").await["total"] == 0 {
        key += 1;
        make_purchases(&rig, "/?token=ann", [key]).await;
    }
    eventually(async || admin.history("who=ann").await["total"] == 0).await;
}

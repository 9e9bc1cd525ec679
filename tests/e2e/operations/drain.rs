//! SIGTERM with requests in flight.

use super::*;

every_mode!(a_drain_lets_a_purchase_finish);

async fn a_drain_lets_a_purchase_finish(mode: Mode) {
    let top = &format!("drain = '10min'\n{ADMIN}");
    let (mut rig, admin) = AdminPort::with(mode, Setup { top, rules: SHOP, ..Setup::WS }).await;
    let (mut client, mut server) = rig.connect().await;
    client.send(request(1, "buy")).await;
    server.recv().await;

    rig.sidecar.signal("TERM").await;
    eventually(async || admin.call("GET /readyz", &[]).await == (503, "draining\n".into())).await;
    let newcomer = Socket::connect(dial(rig.address()).await, rig.url("/")).await;
    assert!(newcomer.err().unwrap().to_string().contains("503"));
    if mode != Mode::Solo {
        rig.network.cut();
    }

    server.send(reply(1, "sword")).await;
    assert_eq!(client.recv().await, reply(1, "sword"));
    assert_eq!(client.recv_close().await, (1012, "tideover: shutting_down".into()));
    drop((client, server));
    assert!(rig.sidecar.exit().await.success());
}

#[tokio::test]
async fn a_drain_that_runs_out_of_time_still_answers() {
    let (top, rules) = ("drain = '100ms'", "protocol = 'json-rpc'\ntimeout = 'never'");
    let mut rig = Rig::with(Mode::Solo, Setup { top, rules, ..Setup::WS }).await;
    let (mut client, mut server) = rig.connect().await;
    client.send(request(1, "buy")).await;
    server.recv().await;
    rig.sidecar.signal("TERM").await;
    assert_eq!(client.recv().await["error"]["data"]["outcome"], "unknown");
    assert_eq!(client.recv_close().await.0, 1012);
    assert!(rig.sidecar.exit().await.success());
}

#[tokio::test]
async fn a_drain_answers_every_http_request() {
    let mut rig = Rig::with(Mode::Solo, Setup { top: "drain = '5s'", ..Setup::HTTP }).await;
    let start = async || {
        let mut client = http::Client::connect(rig.address()).await;
        let answer = client.start(http::get("/")).await;
        let mut connection = http::Connection::serve(rig.server.accept().await);
        (answer, connection.next().await.unwrap(), client, connection)
    };
    let (quick, endless) = (start().await, start().await);
    rig.sidecar.signal("TERM").await;
    rig.sidecar.wait_for_log("draining").await;

    quick.1.respond(http::response(200, http::body("done")));
    assert_eq!(http::read(quick.0.await.unwrap().body_mut()).await, "done");
    let problem = http::read(endless.0.await.unwrap().body_mut()).await;
    let problem: Value = serde_json::from_slice(&problem).unwrap();
    assert_eq!([&problem["reason"], &problem["outcome"]], ["shutting_down", "unknown"]);
    assert!(rig.sidecar.exit().await.success());
}

#[tokio::test]
async fn a_drain_keeps_accepting_while_the_balancer_notices() {
    let top = &format!("drain.accept = '10min'\n{ADMIN}");
    let (rig, admin) = AdminPort::with(Mode::Solo, Setup { top, rules: SHOP, ..Setup::WS }).await;
    rig.sidecar.signal("TERM").await;
    rig.sidecar.wait_for_log("draining").await;
    assert_eq!(admin.status("GET /readyz").await, 503);

    let (mut client, mut server) = rig.connect().await;
    round_trip(&mut client, &mut server, 1, "buy").await;
    let mut client = http::Client::connect(rig.address()).await;
    let answer = client.start(http::get("/")).await;
    let mut connection = http::Connection::serve(rig.server.accept().await);
    connection.next().await.unwrap().respond(http::response(200, http::body("")));
    let response = answer.await.unwrap();
    assert_eq!(response.status(), 200);
    assert_eq!(response.headers()["connection"], "close");
}

every_mode!(a_drain_lets_a_session_live_on);

async fn a_drain_lets_a_session_live_on(mode: Mode) {
    let setup = Setup { top: "drain = { sessions = '10min' }", rules: SHOP, ..Setup::WS };
    let mut rig = Rig::with(mode, setup).await;
    let (mut client, mut server) = rig.connect().await;
    rig.sidecar.signal("TERM").await;
    rig.sidecar.wait_for_log("draining").await;
    let newcomer = Socket::connect(dial(rig.sidecar.address("ws")).await, rig.url("/")).await;
    assert!(newcomer.err().unwrap().to_string().contains("503"));
    if mode != Mode::Solo {
        rig.network.cut();
    }

    pause(300).await;
    round_trip(&mut client, &mut server, 1, "buy").await;
    client.close(1000, "").await;
    server.recv_close().await;
    drop((client, server));
    assert!(rig.sidecar.exit().await.success());
}

#[tokio::test]
async fn a_session_that_outlasts_the_drain_is_told_to_come_back() {
    let top = "drain = { accept = '100ms', sessions = '100ms' }";
    let mut rig = Rig::with(Mode::Solo, Setup { top, ..Setup::WS }).await;
    let (mut client, server) = rig.connect().await;
    rig.sidecar.signal("TERM").await;
    assert_eq!(client.recv_close().await.0, 1012);
    drop((client, server));
    assert!(rig.sidecar.exit().await.success());
}

#[tokio::test]
async fn sessions_show_which_server_is_still_in_use() {
    let (rig, admin) = AdminPort::start(Mode::Solo, "").await;
    let (old, new) = (rig.server.address(), Server::start());
    let session = rig.connect().await;
    let file = rig.sidecar.path("tideover.toml");
    let config = std::fs::read_to_string(&file).unwrap();
    std::fs::write(file, config.replace(&old.to_string(), &new.address().to_string())).unwrap();
    rig.sidecar.signal("HUP").await;
    rig.sidecar.wait_for_log("reloaded").await;

    let on = async |server| admin.json(&format!("GET /sessions?upstream={server}")).await;
    assert_eq!(on(old).await["sessions"][0]["upstream"], format!("ws://{old}"));
    assert_eq!(on(new.address()).await["sessions"], json!([]));
    drop(session);
    eventually(async || on(old).await["sessions"] == json!([])).await;
}

#[tokio::test]
async fn an_idle_http_connection_is_closed_at_its_limit() {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    let rig = Rig::with(Mode::Solo, Setup { rules: "limits.idle = '200ms'", ..Setup::HTTP }).await;
    let mut client = dial(rig.address()).await;
    client.write_all(b"GET / HTTP/1.1\r\nHost: game.test\r\n\r\n").await.unwrap();
    let mut connection = http::Connection::serve(rig.server.accept().await);
    connection.next().await.unwrap().respond(http::response(200, http::body("done")));
    // The default is longer than a test may wait.
    let mut response = String::new();
    soon(client.read_to_string(&mut response)).await.unwrap();
    assert!(response.ends_with("done"), "{response}");
}

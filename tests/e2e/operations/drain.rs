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

//! Records stay with their proxy wherever it stands in the file, and go to no other.

use std::net::SocketAddr;

use crate::support::{http::*, *};

fn proxy(name: Option<&str>, server: &Server) -> String {
    let name = name.map(|name| format!("name = '{name}'")).unwrap_or_default();
    let upstream = server.address();
    format!("[[proxy]]\n{name}\nlisten = 'http://127.0.0.1:0'\nupstream = 'http://{upstream}'\n")
}

/// Sends the same purchase each time. It reaches `server` and gets `receipt`, unless it is replayed.
async fn buy(address: SocketAddr, server: &Server, receipt: &'static str) -> bytes::Bytes {
    let mut request = post("/buy", body("sword"));
    request.headers_mut().insert("authorization", "Bearer ann".parse().unwrap());
    request.headers_mut().insert("idempotency-key", "order-1".parse().unwrap());
    let mut client = Client::connect(address).await;
    let serve = async {
        let mut connection = Connection::serve(server.accept().await);
        connection.next().await.unwrap().respond(response(200, body(receipt)));
        std::future::pending().await
    };
    tokio::select! {
        receipt = async { read(client.send(request).await.body_mut()).await } => receipt,
        never = serve => never,
    }
}

async fn restart_with(sidecar: &mut Sidecar, proxies: &[&str]) -> Vec<SocketAddr> {
    sidecar.signal("TERM").await;
    sidecar.exit().await;
    std::fs::write(sidecar.path("tideover.toml"), proxies.concat()).unwrap();
    sidecar.restart().await;
    sidecar.addresses("http")
}

#[tokio::test]
async fn a_proxy_keeps_its_records_when_others_come_move_and_go() {
    for names in [[Some("shop"), Some("other")], [None, Some("other")], [None, None]] {
        let servers = [Server::start(), Server::start()];
        let [shop, other] = [0, 1].map(|index| proxy(names[index], &servers[index]));
        let mut sidecar = Sidecar::start(&shop).await;
        assert_eq!(buy(sidecar.address("http"), &servers[0], "shop").await, "shop");

        let addresses = restart_with(&mut sidecar, &[&other, &shop]).await;
        assert_eq!(buy(addresses[0], &servers[1], "other").await, "other");
        assert_eq!(buy(addresses[1], &servers[0], "again").await, "shop");

        let addresses = restart_with(&mut sidecar, &[&other]).await;
        assert_eq!(buy(addresses[0], &servers[1], "again").await, "other");
    }
}

#[tokio::test]
async fn a_start_while_the_store_is_down_runs_nothing_twice() {
    let (redis, servers) = (redis::Redis::start("").await, [Server::start(), Server::start()]);
    let state = format!("state = '{}'\n", redis.url());
    let [shop, other] = [0, 1].map(|index| proxy(None, &servers[index]));
    let mut sidecar = Sidecar::start(&format!("{state}{shop}{other}")).await;
    let is_refused = |answer: &[u8]| String::from_utf8_lossy(answer).contains("store_unavailable");
    let first_answer = async |address, receipt| loop {
        match buy(address, &servers[0], receipt).await {
            answer if is_refused(&answer) => pause(20).await,
            answer => return answer,
        }
    };
    assert_eq!(soon(first_answer(sidecar.address("http"), "shop")).await, "shop");
    sidecar.signal("TERM").await;
    sidecar.exit().await;

    redis.signal("STOP").await;
    sidecar.restart().await;
    redis.signal("CONT").await;
    assert_eq!(soon(first_answer(sidecar.address("http"), "again")).await, "shop");

    redis.signal("STOP").await;
    let addresses = restart_with(&mut sidecar, &[&state, &other, &shop]).await;
    redis.signal("CONT").await;
    sidecar.wait_for_log("started while the store was down").await;
    for (address, server) in addresses.into_iter().zip(servers.iter().rev()) {
        assert!(is_refused(&buy(address, server, "again").await));
    }
}

#[tokio::test]
async fn a_reload_may_reorder_proxies_but_not_rename_one() {
    for names in [[Some("shop"), Some("other")], [None, None]] {
        let servers = [Server::start(), Server::start()];
        let [shop, other] = [0, 1].map(|index| proxy(names[index], &servers[index]));
        let sidecar = Sidecar::start(&format!("{shop}{other}")).await;
        let addresses = sidecar.addresses("http");
        assert_eq!(buy(addresses[0], &servers[0], "shop").await, "shop");

        std::fs::write(sidecar.path("tideover.toml"), format!("{other}{shop}")).unwrap();
        sidecar.signal("HUP").await;
        sidecar.wait_for_log("reloaded").await;
        assert_eq!(buy(addresses[0], &servers[0], "again").await, "shop");
        assert_eq!(buy(addresses[1], &servers[1], "other").await, "other");

        let renamed = proxy(Some("store"), &servers[0]);
        std::fs::write(sidecar.path("tideover.toml"), format!("{other}{renamed}")).unwrap();
        sidecar.signal("HUP").await;
        sidecar.wait_for_log("a change of `name` needs a restart").await;
    }
}

#[test]
fn a_name_is_one_word_and_belongs_to_one_proxy() {
    let proxy = |name| {
        format!("[[proxy]]\nname = '{name}'\nlisten = 'ws://[::1]:0'\nupstream = 'ws://[::1]:1'\n")
    };
    for (file, expected) in [
        (proxy("shop") + &proxy(" Shop"), "two proxies are named `shop`"),
        (proxy("my shop"), "a `name` is made of"),
        (proxy(""), "a `name` is made of"),
    ] {
        let error = tideover::config::Config::parse(&file, "game.toml").unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

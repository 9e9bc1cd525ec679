//! What an operator does and sees: the life cycle, the admin port, and the files in `deploy/`.

mod admin;
mod deploy;
mod drain;
mod life_cycle;
mod status_page;
mod unread;
mod upgrades;

use std::net::SocketAddr;

use hyper::Request;

use crate::support::*;

const ADMIN: &str = "admin.listen = '127.0.0.1:0'";
const TOKEN: &str = "correct-horse-battery";
const SHOP: &str = r#"
    protocol = "json-rpc"
    player = { query = "token" }
    [[proxy.route]]
    match = "buy"
    dedup = { by = "content", window = "1h" }
    [[proxy.route]]
    match = "slow<b>*"
    timeout = "50ms"
"#;

struct AdminPort(SocketAddr);

impl AdminPort {
    /// A rig under these rules, with an admin port on its solo sidecar or origin.
    async fn start(mode: Mode, rules: &str) -> (Rig, Self) {
        Self::with(mode, Setup { top: ADMIN, rules, ..Setup::WS }).await
    }

    async fn with(mode: Mode, setup: Setup<'_>) -> (Rig, Self) {
        let rig = Rig::with(mode, setup).await;
        let port = rig.sidecar.admin_address().await.port();
        (rig, Self(([127, 0, 0, 1], port).into()))
    }

    /// `line` is a method and a target.
    async fn call(&self, line: &str, headers: &[(&str, &str)]) -> (u16, String) {
        let (method, target) = line.split_once(' ').unwrap();
        let mut request = Request::builder().method(method).uri(target);
        for &(name, value) in headers {
            request = request.header(name, value);
        }
        let mut request = request.body(http::body("")).unwrap();
        request.headers_mut().entry("host").or_insert(self.0.to_string().parse().unwrap());
        let mut client = http::Client::connect(self.0).await;
        let mut response = client.send(request).await;
        let body = http::read(response.body_mut()).await;
        (response.status().as_u16(), String::from_utf8(body.to_vec()).unwrap())
    }

    async fn status(&self, line: &str) -> u16 {
        self.call(line, &[]).await.0
    }

    async fn json(&self, line: &str) -> Value {
        let (status, body) = self.call(line, &[]).await;
        assert_eq!(status, 200, "{body}");
        serde_json::from_str(&body).unwrap()
    }

    async fn metrics(&self) -> String {
        self.call("GET /metrics", &[]).await.1
    }

    async fn wait_for_metric(&self, line: &str) {
        eventually(async || self.metrics().await.lines().any(|found| found == line)).await;
    }
}

async fn round_trip(client: &mut Socket, server: &mut Socket, id: u32, method: &str) {
    client.send(request(id, method)).await;
    assert_eq!(server.recv().await, request(id, method));
    server.send(reply(id, "done")).await;
    assert_eq!(client.recv().await, reply(id, "done"));
}

/// Under [`SHOP`]: a purchase (id 1), its duplicate (2), a timeout (3) and an unruled request (4).
async fn play(client: &mut Socket, server: &mut Socket) {
    round_trip(client, server, 1, "buy").await;
    client.send(request(2, "buy")).await;
    assert_eq!(client.recv().await, reply(2, "done"));
    client.send(request(3, "slow<b>client-text")).await;
    assert_eq!(client.recv().await["error"]["data"]["reason"], "timeout");
    server.recv().await;
    round_trip(client, server, 4, "more-client-text").await;
}

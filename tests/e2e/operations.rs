//! What an operator does and sees: the life cycle, the admin port, and the files in `deploy/`.

mod admin;
mod deploy;
mod drain;
mod history;
mod life_cycle;
mod routes;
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
        self.call_with(line, headers, "").await
    }

    async fn post(&self, target: &str, form: &str) -> (u16, String) {
        self.call_with(&format!("POST {target}"), &[], form).await
    }

    async fn call_with(&self, line: &str, headers: &[(&str, &str)], body: &str) -> (u16, String) {
        let (method, target) = line.split_once(' ').unwrap();
        let mut request = Request::builder().method(method).uri(target);
        for &(name, value) in headers {
            request = request.header(name, value);
        }
        let mut request = request.body(http::body(body.to_owned())).unwrap();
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

    /// It asks again while the store is behind, as it may be on a busy machine.
    async fn history(&self, form: &str) -> Value {
        let mut found = Value::Null;
        eventually(async || {
            let (status, body) = self.post("/history", form).await;
            assert_eq!(status, 200, "{body}");
            found = serde_json::from_str(&body).unwrap();
            !found["missing"].to_string().contains("store")
        })
        .await;
        found
    }

    /// A route's row in the table, or null.
    async fn route(&self, name: &str) -> Value {
        let table = self.json("GET /routes").await;
        table["routes"].as_array().unwrap().iter().find(|row| row["name"] == name).cloned().into()
    }

    async fn wait_for_route(&self, name: &str, fields: Value) {
        eventually(async || {
            let route = self.route(name).await;
            let is_so = fields.as_object().unwrap().iter().all(|(key, value)| route[key] == *value);
            if !is_so {
                println!("waiting for {fields} in {route}");
                pause(200).await;
            }
            is_so
        })
        .await;
    }

    /// The TOML that is suggested for the first proxy.
    async fn advice(&self) -> String {
        self.json("GET /routes").await["advice"][0]["toml"].as_str().unwrap().to_owned()
    }

    async fn metrics(&self) -> String {
        self.call("GET /metrics", &[]).await.1
    }

    async fn wait_for_metric(&self, line: &str) {
        eventually(async || self.metrics().await.lines().any(|found| found == line)).await;
    }
}

fn error_reply(id: u32) -> Value {
    json!({ "jsonrpc": "2.0", "id": id, "error": { "code": 1, "message": "no gems" } })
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

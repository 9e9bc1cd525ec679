//! A stock client and its server, in one Node process. `play.mjs` is the other half.

use std::{
    collections::VecDeque,
    net::{Ipv4Addr, SocketAddr},
    path::Path,
    process::Stdio,
};

use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines},
    process::{Child, ChildStdout, Command},
};

use crate::support::*;

/// The server's `buy` counts a purchase, `count` does not, and both reply with `{"purchases":N}`.
/// `slowbuy` replies after 3 s, and `hang` never. `play.mjs` has its other routes.
pub struct Game {
    pub server: SocketAddr,
    node: Child,
    output: Lines<BufReader<ChildStdout>>,
    unclaimed: VecDeque<Value>,
}

impl Game {
    /// Starts the server of a module in `games`.
    pub async fn start(name: &str) -> Self {
        Self::start_with(name, json!({})).await
    }

    /// The same with options for the server.
    pub async fn start_with(name: &str, options: Value) -> Self {
        Self::spawn(Command::new("node"), name, options).await
    }

    /// A game whose server and client keep their frameworks' default heartbeats and timeouts.
    pub async fn start_with_defaults(name: &str) -> Self {
        let mut command = Command::new("node");
        command.env("STOCK_DEFAULTS", "1");
        Self::spawn(command, name, json!({})).await
    }

    async fn spawn(mut command: Command, name: &str, options: Value) -> Self {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stock");
        assert!(folder.join("node_modules").exists(), "run `npm ci` in tests/stock first");
        if name == "colyseus" {
            // Its client reconnects only with Node's own WebSocket, which Node 20 hides by default.
            command.arg("--experimental-websocket");
        }
        command
            .args(["play.mjs", name, &options.to_string()])
            .current_dir(folder)
            .kill_on_drop(true);
        let mut node = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let output = BufReader::new(node.stdout.take().unwrap()).lines();
        let server = (Ipv4Addr::LOCALHOST, 0).into();
        let mut game = Self { server, node, output, unclaimed: VecDeque::new() };
        let port = game.event(&["port"]).await["port"].as_u64().unwrap();
        game.server.set_port(port as u16);
        game
    }

    /// Sidecars in front of this game's server.
    pub async fn rig(&self, mode: Mode, rules: &str) -> Rig {
        Rig::with(mode, Setup { rules, server: Some(self.server), ..Setup::WS }).await
    }

    pub async fn connect(&mut self, address: SocketAddr, options: Value) {
        self.tell(json!({ "command": "connect", "address": address, "options": options })).await;
        self.event(&["connected"]).await;
    }

    pub async fn call(&mut self, route: &str) -> Value {
        self.start_call(route).await;
        self.answer().await
    }

    pub async fn start_call(&mut self, route: &str) {
        self.start_call_with(route, json!({ "item": 7 })).await;
    }

    pub async fn start_call_with(&mut self, route: &str, body: Value) {
        self.tell(json!({ "command": "call", "route": route, "body": body })).await;
    }

    /// Counts a purchase by a message that gets no reply.
    pub async fn notify(&mut self) {
        self.tell(json!({ "command": "notify" })).await;
    }

    /// Ends the connection from the client's side.
    pub async fn leave(&mut self) {
        self.tell(json!({ "command": "leave" })).await;
    }

    /// Ends the connection from the server's side.
    pub async fn kick(&mut self) {
        self.tell(json!({ "command": "kick" })).await;
    }

    /// How the next call ended for its caller: `{"reply":…}` or `{"error":"…"}`.
    pub async fn answer(&mut self) -> Value {
        self.event(&["reply", "error"]).await
    }

    pub async fn push(&mut self, number: u64) {
        self.tell(json!({ "command": "push", "number": number })).await;
    }

    pub async fn next_push(&mut self) -> u64 {
        self.event(&["push"]).await["push"].as_u64().unwrap()
    }

    /// Keeps back the replies to `buy`, or lets them go.
    pub async fn freeze(&mut self, frozen: bool) {
        self.tell(json!({ "command": if frozen { "freeze" } else { "thaw" } })).await;
    }

    /// Waits until the client or the server sees the connection end, and says which.
    pub async fn next_drop(&mut self) -> Value {
        self.event(&["dropped"]).await["dropped"].take()
    }

    /// Waits until both ends have seen the connection end, and gives the code or reason that each saw.
    pub async fn ending(&mut self) -> Value {
        let mut reasons = json!({});
        for _ in 0..2 {
            let mut drop = self.event(&["dropped"]).await;
            let why = drop["why"].take();
            reasons[drop["dropped"].as_str().unwrap()] = why;
        }
        reasons
    }

    /// Waits until a client that dropped is back in its session.
    pub async fn reconnected(&mut self) {
        self.event(&["reconnected"]).await;
    }

    /// Fails if anything has happened that the test did not wait for, such as a drop.
    #[track_caller]
    pub fn assert_uneventful(&self) {
        assert!(self.unclaimed.is_empty(), "{:?}", self.unclaimed);
    }

    async fn tell(&mut self, command: Value) {
        let input = self.node.stdin.as_mut().unwrap();
        input.write_all(format!("{command}\n").as_bytes()).await.unwrap();
    }

    /// The first event that has one of these keys.
    async fn event(&mut self, keys: &[&str]) -> Value {
        let is_wanted = |event: &Value| keys.iter().any(|key| event.get(key).is_some());
        loop {
            if let Some(position) = self.unclaimed.iter().position(is_wanted) {
                return self.unclaimed.remove(position).unwrap();
            }
            let line = soon(self.output.next_line()).await.unwrap().expect("node exited");
            eprintln!("{line:.300}");
            self.unclaimed
                .extend(line.strip_prefix("event ").map(|event| event.parse::<Value>().unwrap()));
        }
    }
}

/// The manual's quick start under the heading that begins so, as rules for [`Game::rig`].
pub fn recipe(heading: &str) -> String {
    let manual = include_str!("../../docs/frameworks.md");
    let (_, section) = manual.split_once(&format!("\n## {heading}")).unwrap();
    let lines = section.lines().skip_while(|line| !line.starts_with("upstream")).skip(1);
    lines.take_while(|line| *line != "```").flat_map(|line| [line, "\n"]).collect()
}

/// The answer to a call that succeeded, after this many purchases.
pub fn purchases(count: u64) -> Value {
    json!({ "reply": { "purchases": count } })
}

//! Real Redis servers: one alone, a primary and a replica under a sentinel, or a cluster.

use std::{
    fs,
    net::{Ipv4Addr, TcpStream},
    process::Stdio,
};

use tempfile::TempDir;
use tokio::{
    net::TcpSocket,
    process::{Child, Command},
};

use super::{eventually, send_signal};

pub const PASSWORD: &str = "hunter2-is-secret";

/// Killed when dropped.
pub struct Redis {
    pub port: u16,
    child: Child,
    folder: TempDir,
    /// Keeps the port ours across restarts.
    _reservation: TcpSocket,
}

impl Redis {
    /// `settings` are lines of `redis.conf`. The server asks for [`PASSWORD`].
    pub async fn start(settings: &str) -> Self {
        Self::launch(|port| format!("port {port}\n{settings}"), &[]).await
    }

    pub fn url(&self) -> String {
        format!("redis://:{PASSWORD}@127.0.0.1:{}", self.port)
    }

    /// A server that speaks only TLS, and its URL.
    pub async fn with_tls() -> (Self, String) {
        let (files, keys) = (
            TempDir::new().unwrap(),
            rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap(),
        );
        let pem = files.path().join("both.pem");
        fs::write(&pem, keys.cert.pem() + &keys.signing_key.serialize_pem()).unwrap();
        let settings =
            format!("port 0\ntls-auth-clients no\ntls-cert-file {pem:?}\ntls-key-file {pem:?}");
        let server = Self::launch(|port| format!("tls-port {port}\n{settings}"), &[]).await;
        let trust = server.folder.path().join("trust.pem");
        fs::write(&trust, keys.cert.pem()).unwrap();
        let url =
            format!("{}?trust={}", server.url().replace("redis:", "rediss:"), trust.display());
        (server, url)
    }

    /// A primary, its replica and a sentinel, and their URL.
    pub async fn with_sentinel() -> ([Self; 3], String) {
        let primary = Self::start("repl-diskless-sync-delay 0").await;
        let replica = Self::start(&format!("replicaof 127.0.0.1 {}", primary.port)).await;
        eventually(async || replica.ask("INFO replication").await.contains("link_status:up")).await;
        let watch = format!(
            "sentinel monitor game 127.0.0.1 {} 1
             sentinel auth-pass game {PASSWORD}
             sentinel down-after-milliseconds game 2000
             sentinel failover-timeout game 5000",
            primary.port
        );
        let sentinel = Self::launch(|port| format!("port {port}\n{watch}"), &["--sentinel"]).await;
        eventually(async || sentinel.ask("SENTINEL replicas game").await.contains("status\nok"))
            .await;
        let url = format!(
            "{}/game?sentinel_password={PASSWORD}",
            sentinel.url().replace("redis:", "redis+sentinel:")
        );
        ([primary, replica, sentinel], url)
    }

    /// Three primaries, and a URL that names two of them.
    pub async fn cluster() -> (Vec<Self>, String) {
        let (mut nodes, mut buses) = (Vec::<Self>::new(), Vec::new());
        for slots in ["0 5000", "5001 11000", "11001 16383"] {
            let (reservation, bus) = reserve_port();
            buses.push(reservation);
            let node = Self::start(&format!("cluster-enabled yes\ncluster-port {bus}")).await;
            node.ask(&format!("CLUSTER ADDSLOTSRANGE {slots}")).await;
            for earlier in &nodes {
                earlier.ask(&format!("CLUSTER MEET 127.0.0.1 {} {bus}", node.port)).await;
            }
            nodes.push(node);
        }
        for node in &nodes {
            eventually(async || node.ask("CLUSTER INFO").await.contains("cluster_state:ok")).await;
        }
        let url = format!(
            "{},127.0.0.1:{}",
            nodes[0].url().replace("redis:", "redis+cluster:"),
            nodes[1].port
        );
        (nodes, url)
    }

    /// What `redis-cli` prints for a command.
    pub async fn ask(&self, command: &str) -> String {
        self.run(&command.split(' ').collect::<Vec<_>>()).await
    }

    pub async fn run(&self, words: &[&str]) -> String {
        let mut cli = Command::new("redis-cli");
        cli.env("REDISCLI_AUTH", PASSWORD).args(["-p", &self.port.to_string()]).args(words);
        String::from_utf8_lossy(&cli.output().await.unwrap().stdout).into()
    }

    pub async fn signal(&self, name: &str) {
        send_signal(self.child.id().unwrap(), name).await;
    }

    pub async fn kill(&mut self) {
        self.child.kill().await.unwrap();
    }

    /// Starts a killed server again, with whatever it had saved.
    pub async fn revive(&mut self) {
        self.child = spawn(&self.folder, self.port, &[]).await;
    }

    async fn launch(settings: impl Fn(u16) -> String, flags: &[&str]) -> Self {
        let (folder, (_reservation, port)) = (TempDir::new().unwrap(), reserve_port());
        let common =
            format!("bind 127.0.0.1\nrequirepass {PASSWORD}\nmasterauth {PASSWORD}\nsave \"\"");
        fs::write(folder.path().join("redis.conf"), format!("{common}\n{}\n", settings(port)))
            .unwrap();
        Self { port, child: spawn(&folder, port, flags).await, folder, _reservation }
    }
}

async fn spawn(folder: &TempDir, port: u16, flags: &[&str]) -> Child {
    let mut command = Command::new("redis-server");
    command
        .current_dir(folder)
        .arg("redis.conf")
        .args(flags)
        .stdout(Stdio::null())
        .kill_on_drop(true);
    let child = command.spawn().expect("redis-server, which scripts/test installs");
    eventually(async || TcpStream::connect((Ipv4Addr::LOCALHOST, port)).is_ok()).await;
    child
}

/// A socket that never listens, and so lets a server bind the same port.
pub fn reserve_port() -> (TcpSocket, u16) {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_reuseaddr(true).unwrap();
    socket.bind((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
    let port = socket.local_addr().unwrap().port();
    (socket, port)
}

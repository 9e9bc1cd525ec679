//! Real Redis servers: one alone, a primary and a replica under a sentinel, or a cluster.

use std::{
    fs,
    net::{Ipv4Addr, TcpStream},
    path::PathBuf,
    process::Stdio,
    slice,
    sync::Arc,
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
    /// Where the nodes of a cluster talk to one another.
    bus: u16,
    guard: Guard,
    child: Child,
    folder: TempDir,
    /// Keep the ports ours across restarts.
    _reservations: [TcpSocket; 2],
}

/// What servers ask of a client besides [`PASSWORD`].
#[derive(Clone, Default)]
pub struct Guard {
    /// Holds the one certificate of all the servers, which then speak only TLS.
    tls: Option<Arc<TempDir>>,
}

impl Guard {
    /// TLS with a client certificate, and a user with no more rights than the manual lists.
    pub fn strict() -> Self {
        let folder = TempDir::new().unwrap();
        let keys = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
        fs::write(folder.path().join("cert.pem"), keys.cert.pem()).unwrap();
        fs::write(folder.path().join("key.pem"), keys.signing_key.serialize_pem()).unwrap();
        Self { tls: Some(Arc::new(folder)) }
    }

    fn certificate(&self) -> Option<PathBuf> {
        self.tls.as_ref().map(|folder| folder.path().join("cert.pem"))
    }

    fn settings(&self, port: u16) -> String {
        let Some(cert) = self.certificate() else { return format!("port {port}") };
        format!(
            "port 0\ntls-port {port}\ntls-replication yes\ntls-cluster yes
             tls-cert-file {cert:?}\ntls-ca-cert-file {cert:?}\ntls-key-file {:?}",
            cert.with_file_name("key.pem")
        )
    }

    fn url(&self, kind: &str, servers: &[Redis], path: &str, options: &[&str]) -> String {
        let hosts: Vec<_> = servers.iter().map(|it| format!("127.0.0.1:{}", it.port)).collect();
        let trust = self.certificate().map(|cert| {
            format!(
                "trust={0}&cert={0}&key={1}",
                cert.display(),
                cert.with_file_name("key.pem").display()
            )
        });
        let (scheme, user) = if trust.is_some() { ("rediss", "game") } else { ("redis", "") };
        let options: Vec<_> = options.iter().copied().chain(trust.as_deref()).collect();
        let url = format!("{scheme}{kind}://{user}:{PASSWORD}@{}{path}", hosts.join(","));
        if options.is_empty() { url } else { format!("{url}?{}", options.join("&")) }
    }
}

impl Redis {
    /// `settings` are lines of `redis.conf`. The server asks for [`PASSWORD`].
    pub async fn start(settings: &str) -> Self {
        Self::guarded(&Guard::default(), settings).await
    }

    pub async fn guarded(guard: &Guard, settings: &str) -> Self {
        let rights = "~tideover:* +get +set +del +eval +info +select +ping +asking +cluster|slots";
        let user = format!("user game on >{PASSWORD} {rights}");
        Self::launch(guard, &format!("{user}\nrepl-diskless-sync-delay 0\n{settings}"), &[]).await
    }

    pub fn url(&self) -> String {
        self.guard.url("", slice::from_ref(self), "", &[])
    }

    /// A primary, its replica and a sentinel, and their URL.
    pub async fn with_sentinel(guard: &Guard) -> ([Self; 3], String) {
        let primary = Self::guarded(guard, "").await;
        let replica = Self::guarded(guard, &format!("replicaof 127.0.0.1 {}", primary.port)).await;
        replica.wait_for("INFO replication", "link_status:up").await;
        let watch = format!(
            "sentinel monitor game 127.0.0.1 {} 1
             sentinel auth-pass game {PASSWORD}
             sentinel down-after-milliseconds game 2000
             sentinel failover-timeout game 5000",
            primary.port
        );
        let sentinel = Self::launch(guard, &watch, &["--sentinel"]).await;
        sentinel.wait_for("SENTINEL replicas game", "status\nok").await;
        let password = format!("sentinel_password={PASSWORD}");
        let url = guard.url("+sentinel", slice::from_ref(&sentinel), "/game", &[&password]);
        ([primary, replica, sentinel], url)
    }

    /// Three primaries, and a URL that names two of them.
    pub async fn cluster(guard: &Guard) -> (Vec<Self>, String) {
        let mut nodes = Vec::<Self>::new();
        for slots in ["0 5000", "5001 11000", "11001 16383"] {
            let node = Self::join(guard, &nodes).await;
            node.ask(&format!("CLUSTER ADDSLOTSRANGE {slots}")).await;
            nodes.push(node);
        }
        for node in &nodes {
            node.wait_for("CLUSTER INFO", "cluster_state:ok").await;
        }
        let url = guard.url("+cluster", &nodes[..2], "", &[]);
        (nodes, url)
    }

    /// A replica of this node of a cluster, which all the `nodes` know.
    pub async fn add_replica(&self, nodes: &[Self]) -> Self {
        let replica = Self::join(&self.guard, nodes).await;
        let id = self.ask("CLUSTER MYID").await;
        replica.wait_for(&format!("CLUSTER REPLICATE {}", id.trim()), "OK").await;
        replica.wait_for("INFO replication", "link_status:up").await;
        for node in nodes {
            node.wait_for("CLUSTER NODES", "slave").await;
        }
        replica
    }

    async fn join(guard: &Guard, nodes: &[Self]) -> Self {
        let node = Self::guarded(guard, "cluster-enabled yes").await;
        for earlier in nodes {
            earlier.ask(&format!("CLUSTER MEET 127.0.0.1 {} {}", node.port, node.bus)).await;
        }
        node
    }

    /// Repeats a command until its answer has this text.
    pub async fn wait_for(&self, command: &str, text: &str) {
        eventually(async || self.ask(command).await.contains(text)).await;
    }

    /// What `redis-cli` prints for a command.
    pub async fn ask(&self, command: &str) -> String {
        self.run(&command.split(' ').collect::<Vec<_>>()).await
    }

    pub async fn run(&self, words: &[&str]) -> String {
        let mut cli = Command::new("redis-cli");
        cli.env("REDISCLI_AUTH", PASSWORD).args(["-p", &self.port.to_string()]);
        if let Some(cert) = self.guard.certificate() {
            cli.args(["--tls", "--cacert"]).arg(&cert).arg("--cert").arg(&cert);
            cli.arg("--key").arg(cert.with_file_name("key.pem"));
        }
        String::from_utf8_lossy(&cli.args(words).output().await.unwrap().stdout).into()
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

    async fn launch(guard: &Guard, settings: &str, flags: &[&str]) -> Self {
        let [(first, port), (second, bus)] = [reserve_port(), reserve_port()];
        let config = format!(
            "bind 127.0.0.1\nrequirepass {PASSWORD}\nmasterauth {PASSWORD}\nsave \"\"
             cluster-port {bus}\n{}\n{settings}\n",
            guard.settings(port)
        );
        let folder = TempDir::new().unwrap();
        fs::write(folder.path().join("redis.conf"), config).unwrap();
        let child = spawn(&folder, port, flags).await;
        Self { port, bus, guard: guard.clone(), child, folder, _reservations: [first, second] }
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

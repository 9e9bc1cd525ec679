//! Readiness, reloads, and settings from the environment.

use std::{fs, os::unix::fs::symlink, process::Stdio};

use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, BufReader};

use super::*;

const RELOADED: &str = "configuration reloaded";

fn edit(sidecar: &Sidecar, old: &str, new: &str) {
    let path = sidecar.path("tideover.toml");
    let text = fs::read_to_string(&path).unwrap();
    assert!(text.contains(old), "{text}");
    fs::write(path, text.replace(old, new)).unwrap();
}

#[tokio::test]
async fn it_is_ready_only_while_its_server_takes_connections() {
    let (mut rig, admin) = AdminPort::start(Mode::Solo, "").await;
    rig.server.go_down();
    assert_eq!((admin.status("GET /healthz").await, admin.status("GET /readyz").await), (200, 503));
    rig.server.come_up();
    assert_eq!(admin.status("GET /readyz").await, 200);
}

#[tokio::test]
async fn a_client_that_comes_before_the_server_gets_through() {
    let (mut rig, admin) = AdminPort::start(Mode::Solo, "").await;
    rig.server.go_down();
    let connecting = Socket::connect(dial(rig.address()).await, rig.url("/"));
    let late_server = async {
        eventually(async || admin.metrics().await.contains("tideover_retries_total")).await;
        rig.server.come_up();
        Socket::accept(rig.server.accept().await).await
    };
    let (client, mut server) = tokio::join!(connecting, late_server);
    assert_quiet(&mut client.unwrap().0, &mut server).await;
}

#[tokio::test]
async fn health_and_drain_need_no_other_program() {
    let top = &format!("{ADMIN}\nadmin.token = '{TOKEN}'");
    let (mut rig, admin) = AdminPort::with(Mode::Solo, Setup { top, ..Setup::WS }).await;
    let config = fs::read_to_string(rig.sidecar.path("tideover.toml")).unwrap();
    let folder = TempDir::new().unwrap();
    let config = config.replace("\"127.0.0.1:0\"", &format!("'{}'", admin.0));
    // A sidecar that has rejected its changed file is still healthy.
    fs::write(folder.path().join("tideover.toml"), config + "hold = oops").unwrap();
    let succeeds = async |command| {
        soon(tideover(folder.path()).arg(command).output()).await.unwrap().status.success()
    };
    assert!(succeeds("health").await);
    assert!(succeeds("drain").await);
    assert!(rig.sidecar.exit().await.success());
    assert!(!succeeds("health").await);
}

every_mode!(a_reload_changes_the_largest_message_of_live_sessions);

async fn a_reload_changes_the_largest_message_of_live_sessions(mode: Mode) {
    let setup = Setup { rules: "limits.message = '2KiB'", edge: "limits = {}", ..Setup::WS };
    let rig = Rig::with(mode, setup).await;
    let old = rig.connect().await;
    edit(&rig.sidecar, "2KiB", "8KiB");
    rig.sidecar.signal("HUP").await;
    rig.sidecar.wait_for_log(RELOADED).await;
    for (mut client, mut server) in [old, rig.connect().await] {
        let large = "x".repeat(6000);
        server.send(&large).await;
        assert_eq!(client.recv_text().await, large);
        client.send(&large).await;
        assert_eq!(server.recv_text().await, large);
        client.send(large.repeat(2)).await;
        assert_eq!(client.recv_close().await.0, 1009);
    }
}

#[tokio::test]
async fn a_reload_changes_the_rules_of_live_sessions_and_closes_none() {
    let rules = "protocol = 'json-rpc'\n[[proxy.route]]\nmatch = 'chat'\nrate = '1000/s'";
    let rig = Rig::start(Mode::Solo, rules).await;
    let mut sessions = Vec::new();
    for _ in 0..100 {
        sessions.push(rig.connect().await);
    }
    edit(&rig.sidecar, "1000/s", "1/h");
    rig.sidecar.signal("HUP").await;
    rig.sidecar.wait_for_log(RELOADED).await;
    for (client, server) in &mut sessions {
        round_trip(client, server, 1, "chat").await;
        client.send(request(2, "chat")).await;
        assert_failure(&client.recv().await, 2, "rate_limited", "not_executed");
    }
}

#[tokio::test]
async fn an_invalid_file_leaves_the_old_config_running() {
    let (rig, admin) = AdminPort::start(Mode::Solo, SHOP).await;
    edit(&rig.sidecar, "window", "widnow");
    let line = rig.sidecar.wait_for_log("the old configuration stays").await;
    assert!(line.contains("tideover.toml:") && line.contains("did you mean `window`?"), "{line}");
    admin.wait_for_metric("tideover_config_valid 0").await;
    let (mut client, mut server) = rig.connect().await;
    play(&mut client, &mut server).await;

    edit(&rig.sidecar, "widnow", "window");
    admin.wait_for_metric("tideover_config_valid 1").await;
    edit(&rig.sidecar, "ws://127.0.0.1:0", "http://127.0.0.1:0");
    rig.sidecar.wait_for_log("a change of `listen` needs a restart").await;
}

/// Kubernetes updates a ConfigMap by renaming a link to a new folder.
#[tokio::test]
async fn a_swapped_link_moves_new_sessions_to_another_server() {
    let (folder, servers) = (TempDir::new().unwrap(), [Server::start(), Server::start()]);
    let config = |server: &Server| {
        format!("[[proxy]]\nlisten = 'ws://127.0.0.1:0'\nupstream = 'ws://{}'", server.address())
    };
    fs::create_dir(folder.path().join("..old")).unwrap();
    symlink("..old", folder.path().join("..data")).unwrap();
    symlink("..data/file", folder.path().join("tideover.toml")).unwrap();
    let sidecar = Sidecar::start_in(folder, &config(&servers[0])).await;
    let connect = async |server: &Server| {
        let client = Socket::connect(dial(sidecar.address("ws")).await, "ws://game.test/");
        let (client, server) =
            tokio::join!(client, async { Socket::accept(server.accept().await).await });
        (client.unwrap().0, server)
    };
    let before = connect(&servers[0]).await;

    fs::create_dir(sidecar.path("..new")).unwrap();
    fs::write(sidecar.path("..new/file"), config(&servers[1])).unwrap();
    symlink("..new", sidecar.path("..next")).unwrap();
    fs::rename(sidecar.path("..next"), sidecar.path("..data")).unwrap();
    sidecar.wait_for_log(RELOADED).await;
    for (mut client, mut server) in [before, connect(&servers[1]).await] {
        assert_quiet(&mut client, &mut server).await;
    }
}

#[tokio::test]
async fn a_renewed_certificate_is_served_with_no_signal() {
    use tideover::net::tls;

    let rules = "tls = { cert = 'cert.pem', key = 'key.pem' }";
    let rig = Rig::with(Mode::Solo, Setup { listen: "wss", rules, ..Setup::WS }).await;
    let keygen = tideover(&rig.sidecar.path(".")).args(["keygen", "new"]).output().await;
    assert!(keygen.unwrap().status.success());
    let trusts_the_new_one = async || {
        let config = tls::client_config(Some(&rig.sidecar.path("new/cert.pem")), None).unwrap();
        tls::connect(config.into(), "localhost", dial(rig.address()).await).await.is_ok()
    };
    assert!(!trusts_the_new_one().await);
    for name in ["cert.pem", "key.pem"] {
        fs::copy(rig.sidecar.path("new").join(name), rig.sidecar.path(name)).unwrap();
    }
    rig.sidecar.wait_for_log(RELOADED).await;
    assert!(trusts_the_new_one().await);
}

#[tokio::test]
async fn the_environment_alone_runs_a_proxy_that_logs_json() {
    let (folder, server) = (TempDir::new().unwrap(), Server::start());
    let mut command = tideover(folder.path());
    command.arg("run").stderr(Stdio::piped()).envs([
        ("TIDEOVER_LISTEN", "tcp://127.0.0.1:0"),
        ("TIDEOVER_UPSTREAM", &format!("tcp://{}", server.address())),
        ("TIDEOVER_ADMIN", "127.0.0.1:0"),
        ("TIDEOVER_LOG_FORMAT", "json"),
    ]);
    let mut child = command.spawn().unwrap();
    let mut log = BufReader::new(child.stderr.take().unwrap()).lines();
    let mut next_address = async || {
        let line: Value = soon(log.next_line()).await.unwrap().unwrap().parse().unwrap();
        assert_eq!(line["level"], "INFO");
        line["message"].as_str().unwrap().split_once("://").unwrap().1.parse().unwrap()
    };
    assert_eq!(AdminPort(next_address().await).status("GET /healthz").await, 200);
    let _client = dial(next_address().await).await;
    server.accept().await;
}

#[tokio::test]
async fn the_schema_and_completions_are_printed() {
    let print = async |arguments: &[&str]| {
        let output = tideover(".".as_ref()).args(arguments).output().await.unwrap();
        String::from_utf8(output.stdout).unwrap()
    };
    let schema: Value = print(&["schema"]).await.parse().unwrap();
    assert_eq!(schema["definitions"]["ProxyTable"]["required"], json!(["listen", "upstream"]));
    for shell in ["bash", "zsh", "fish"] {
        assert!(print(&["completions", shell]).await.contains("keygen"));
    }
}

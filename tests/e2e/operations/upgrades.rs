//! SIGUSR2, which replaces the process with the installed binary.

mod proof;

use std::{fs, os::unix::fs::PermissionsExt};

use tokio::net::UnixDatagram;

use super::{deploy::promtool, *};

every_mode!(a_session_stays_in_the_old_process_until_it_ends, a_drain_reaches_the_old_process);
paired_modes!(
    an_edge_resumes_its_session_two_upgrades_later,
    an_idle_edge_moves_to_the_new_process,
);

async fn a_session_stays_in_the_old_process_until_it_ends(mode: Mode) {
    let mut rig = Rig::start(mode, SHOP).await;
    let (mut client, mut server) = rig.connect_to("/?token=ann").await;
    client.send(request(1, "buy")).await;
    server.recv().await;
    rig.sidecar.upgrade().await;

    // The same purchase, on a second device in the new process.
    let (mut phone, mut idle) = rig.connect_at(rig.sidecar.address("ws"), "/?token=ann").await;
    phone.send(request(7, "buy")).await;
    assert_quiet(&mut phone, &mut idle).await;
    server.send(reply(1, "sword")).await;
    assert_eq!(client.recv().await, reply(1, "sword"));
    assert_eq!(phone.recv().await, reply(7, "sword"));

    round_trip(&mut client, &mut server, 2, "look").await;
    leave(client, server).await;
    assert!(rig.sidecar.exit().await.success());
    assert_quiet(&mut phone, &mut idle).await;
}

async fn leave(mut client: Socket, mut server: Socket) {
    client.close(1000, "").await;
    server.recv_close().await;
}

async fn an_edge_resumes_its_session_two_upgrades_later(mode: Mode) {
    // Finding a session needs no store.
    let rig = Rig::with(mode, Setup { top: "state = 'memory'", rules: SHOP, ..Setup::WS }).await;
    let (mut client, mut server) = rig.connect().await;
    let second = rig.sidecar.upgrade().await;
    rig.network.cut();
    round_trip(&mut client, &mut server, 1, "look").await;
    rig.sidecar.upgrade().await;
    eventually(async || !rig.sidecar.runs(second)).await;
    round_trip(&mut client, &mut server, 2, "look").await;
}

async fn an_idle_edge_moves_to_the_new_process(mode: Mode) {
    let mut rig = Rig::start(mode, SHOP).await;
    let (client, server) = rig.connect().await;
    leave(client, server).await;
    rig.sidecar.upgrade().await;
    assert!(rig.sidecar.exit().await.success());
    let (mut client, mut server) = rig.connect().await;
    round_trip(&mut client, &mut server, 1, "look").await;
}

#[tokio::test]
async fn a_held_client_returns_through_the_new_process() {
    let rig = Rig::start(Mode::Solo, &format!("solo_hold = true\n{SHOP}")).await;
    let (client, mut server) = rig.connect_to("/?token=ann").await;
    rig.sidecar.upgrade().await;
    drop(client);
    let back = Socket::connect(dial(rig.address()).await, rig.url("/?token=ann"));
    round_trip(&mut back.await.unwrap().0, &mut server, 1, "look").await;
    rig.server.assert_no_new_connection();
}

#[tokio::test]
async fn an_idle_http_connection_gets_one_more_response() {
    let mut rig = Rig::with(Mode::Solo, Setup::HTTP).await;
    let mut client = http::Client::connect(rig.address()).await;
    let answer = client.start(http::get("/")).await;
    let mut connection = http::Connection::serve(rig.server.accept().await);
    let mut response = http::response(200, http::body(""));
    response.headers_mut().insert("connection", "close".parse().unwrap());
    connection.next().await.unwrap().respond(response);
    answer.await.unwrap();
    rig.sidecar.upgrade().await;

    let answer = client.start(http::get("/")).await;
    let mut connection = http::Connection::serve(rig.server.accept().await);
    connection.next().await.unwrap().respond(http::response(200, http::body("")));
    assert_eq!(answer.await.unwrap().headers()["connection"], "close");
    assert!(rig.sidecar.exit().await.success());
}

#[tokio::test]
async fn the_old_process_ends_its_sessions_at_the_limit() {
    let top = "upgrade.sessions = '200ms'";
    let mut rig = Rig::with(Mode::Solo, Setup { top, ..Setup::WS }).await;
    let (mut client, server) = rig.connect().await;
    rig.sidecar.upgrade().await;
    assert_eq!(client.recv_close().await.0, 1012);
    drop((client, server));
    assert!(rig.sidecar.exit().await.success());
    rig.connect().await;
}

async fn a_drain_reaches_the_old_process(mode: Mode) {
    let setup = Setup { top: "drain = '10min'", rules: SHOP, ..Setup::WS };
    let mut rig = Rig::with(mode, setup).await;
    let (mut client, mut server) = rig.connect().await;
    client.send(request(1, "look")).await;
    server.recv().await;
    let new = rig.sidecar.upgrade().await;
    send_signal(new, "TERM").await;
    eventually(async || rig.sidecar.log().matches("draining").count() == 2).await;

    server.send(reply(1, "a door")).await;
    assert_eq!(client.recv().await, reply(1, "a door"));
    assert_eq!(client.recv_close().await.0, 1012);
    drop((client, server));
    assert!(rig.sidecar.exit().await.success());
    eventually(async || !rig.sidecar.runs(new)).await;
}

#[tokio::test]
async fn the_admin_port_covers_the_old_process() {
    let (mut rig, admin) = AdminPort::start(Mode::Solo, SHOP).await;
    let (mut first, mut second) = (rig.connect().await, rig.connect().await);
    round_trip(&mut first.0, &mut first.1, 1, "buy").await;
    let (old, new) = (rig.sidecar.pid(), rig.sidecar.upgrade().await);
    let _third = rig.connect().await;

    assert_eq!(admin.json("GET /processes").await, json!({ "current": new, "replaced": [old] }));
    let listed = admin.json(&format!("GET /sessions?upstream={}", rig.server.address())).await;
    let sessions = listed["sessions"].as_array().unwrap();
    assert_eq!(Vec::from_iter(sessions.iter().map(|it| &it["process"])), [old, old, new]);
    assert!(sessions.is_sorted_by(|a, b| a["session"].as_u64() < b["session"].as_u64()));
    admin.wait_for_metric("tideover_sessions 1").await;
    admin.wait_for_metric(&format!("tideover_sessions{{replaced=\"{old}\"}} 2")).await;
    promtool("check metrics", &admin.metrics().await).await;

    admin.json(&format!("DELETE /sessions/{}", sessions[0]["session"])).await;
    assert_eq!(first.0.recv_close().await.0, 1008);
    assert_eq!(admin.status(&format!("POST /processes/{old}/drain")).await, 202);
    assert_eq!(second.0.recv_close().await.0, 1012);
    drop((first, second));
    assert!(rig.sidecar.exit().await.success());
    assert_eq!(admin.status("GET /readyz").await, 200);
}

#[tokio::test]
async fn the_old_process_carries_on_until_a_new_one_starts() {
    let mut rig = Rig::with(Mode::Quic, Setup { rules: SHOP, ..Setup::WS }).await;
    let [installed, script, file] =
        ["tideover", "script", "tideover.toml"].map(|it| rig.sidecar.path(it));
    let install = |target: &std::path::Path| {
        let _ = fs::remove_file(&installed);
        std::os::unix::fs::symlink(target, &installed).unwrap();
    };
    fs::write(&script, "#!/bin/sh\nexec sleep 600\n").unwrap();
    fs::set_permissions(&script, fs::Permissions::from_mode(0o755)).unwrap();
    install(BINARY.as_ref());
    rig.sidecar.program = installed.clone();
    rig.restart_sidecar().await;
    rig.edge.as_mut().unwrap().restart().await;
    let (mut client, mut server) = rig.connect().await;

    let (good, taken) = (fs::read_to_string(&file).unwrap(), Server::start());
    let impatient = format!("upgrade.start = '1s'\n{good}");
    let clash = format!(
        "{good}[[proxy]]\nlisten = 'ws://{}'\nupstream = 'ws://127.0.0.1:1'",
        taken.address()
    );
    let (_reservation, closed_port) = redis::reserve_port();
    let no_keys = format!(
        "{impatient}[[proxy]]\nlisten = 'http://127.0.0.1:0'\nupstream = 'http://127.0.0.1:{closed_port}'\n\
         player = {{ query = 'token', jwt.jwks = 'http://127.0.0.1:{closed_port}' }}"
    );
    let moved = format!("state = 'elsewhere'\n{good}");
    let renamed = good.replace("[[proxy]]", "[[proxy]]\nname = 'shop'");
    let count = |text| rig.sidecar.log().matches(text).count();
    let cases = [
        (&rig.sidecar.path("missing"), &good, "cannot run"),
        (&BINARY.into(), &"not TOML".to_owned(), "exit status: 1"),
        (&BINARY.into(), &clash, "exit status: 1"),
        (&script, &impatient, "not ready within 1s"),
        (&BINARY.into(), &no_keys, "not ready within 1s"),
        (&BINARY.into(), &moved, "exit status: 1"),
        (&BINARY.into(), &renamed, "exit status: 1"),
    ];
    for (id, (binary, config, cause)) in (1..).zip(cases) {
        install(binary);
        fs::write(&file, config).unwrap();
        let reloads = count("configuration");
        rig.sidecar.signal("HUP").await;
        eventually(async || count("configuration") > reloads).await;
        rig.sidecar.signal("USR2").await;
        eventually(async || count("the upgrade failed") == id as usize).await;
        let log = rig.sidecar.log();
        assert!(log.rsplit("the upgrade failed").next().unwrap().contains(cause), "{cause}");
        round_trip(&mut client, &mut server, id, "look").await;
        rig.connect_at(rig.sidecar.address("ws"), "/").await;
    }

    // An upgrade also applies what a reload cannot.
    let added = format!(
        "{good}[[proxy]]\nlisten = 'http://127.0.0.1:0'\nupstream = 'ws://{}'",
        taken.address()
    );
    fs::write(&file, &good).unwrap();
    let reloads = count("configuration reloaded");
    eventually(async || count("configuration reloaded") > reloads).await;
    fs::write(&file, &added).unwrap();
    rig.sidecar.upgrade().await;
    eventually(async || !rig.sidecar.addresses("http").is_empty()).await;
    round_trip(&mut client, &mut server, 9, "look").await;
    assert_eq!([count("`state` needs a restart, or"), count("`name` needs a restart, or")], [1, 1]);

    // The old process still follows the rest of that file.
    fs::write(&file, format!("upgrade.sessions = '1ms'\n{added}")).unwrap();
    assert_eq!(client.recv_close().await.0, 1012);
}

#[tokio::test]
async fn systemd_is_told_of_each_main_process_and_can_adopt_it() {
    let mut rig = Rig::start(Mode::Solo, "").await;
    let systemd = UnixDatagram::bind(rig.sidecar.path("notify")).unwrap();
    let told = async || {
        let mut message = Vec::with_capacity(64);
        soon(systemd.recv_buf(&mut message)).await.unwrap();
        String::from_utf8(message).unwrap()
    };
    rig.sidecar.env.push(("NOTIFY_SOCKET", "notify"));
    rig.restart_sidecar().await;
    assert_eq!(told().await, "READY=1\n");

    let _session = rig.connect().await;
    for _ in 0..2 {
        let new = rig.sidecar.upgrade().await;
        assert_eq!(told().await, format!("MAINPID={new}\n"));
        let status = fs::read_to_string(format!("/proc/{new}/status")).unwrap();
        let parent = status.lines().find_map(|line| line.strip_prefix("PPid:")).unwrap();
        assert!(!rig.sidecar.runs(parent.trim().parse().unwrap()), "it is still a child");
    }
}

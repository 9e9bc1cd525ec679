//! Several sidecars that share a Redis, behind a balancer that knows nothing of sessions.

use std::net::SocketAddr;

use tempfile::TempDir;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::TcpStream,
};

use crate::support::{redis::Redis, *};

paired_modes!(
    a_resume_on_another_replica_reaches_its_session,
    a_dead_holder_ends_the_session_visibly,
    a_resume_needs_no_store,
    with_the_store_and_the_holder_gone_new_sessions_open,
    a_restarted_edge_closes_its_old_sessions_on_another_replica,
);

const RULES: &str = r#"
    protocol = "json-rpc"
    player = { query = "token" }
    route = [{ match = "buy", dedup = { by = "field", field = "/params/key" } }]
"#;

/// A rig whose sidecar has a twin.
struct Fleet {
    rig: Rig,
    twin: Sidecar,
    redis: Redis,
}

impl Fleet {
    async fn start(mode: Mode, setup: Setup<'_>) -> Self {
        let redis = Redis::start("").await;
        let rig =
            Rig::with(mode, Setup { top: &format!("state = '{}'", redis.url()), ..setup }).await;
        let folder = TempDir::new().unwrap();
        for name in ["cert.pem", "key.pem"] {
            std::fs::copy(rig.sidecar.path(name), folder.path().join(name)).unwrap();
        }
        let config = std::fs::read_to_string(rig.sidecar.path("tideover.toml")).unwrap();
        Self { twin: Sidecar::start_in(folder, &config).await, rig, redis }
    }

    /// A session on the first replica, once that has told the store.
    async fn connect(&self) -> (Socket, Socket) {
        let ends = self.rig.connect_to("/?token=alice").await;
        self.listed().await;
        ends
    }

    async fn listed(&self) {
        eventually(async || self.is_listed().await).await;
    }

    async fn is_listed(&self) -> bool {
        let script = "for _, key in ipairs(redis.call('KEYS', '*')) do
            if redis.call('GET', key):find('^.{\"owner') then return 'listed' end
        end";
        self.redis.run(&["EVAL", script, "0"]).await.trim() == "listed"
    }

    /// Drops the player's connection, and has the next one land at `replica`.
    fn move_to(&self, replica: SocketAddr) {
        self.rig.network.retarget(replica);
        self.rig.network.cut();
    }
}

#[tokio::test]
async fn a_duplicate_on_another_replica_runs_once() {
    let fleet = Fleet::start(Mode::Solo, Setup { rules: RULES, ..Setup::WS }).await;
    let buy = |id| request_with(id, "buy", json!({ "key": "k" }));
    let (mut first, mut server) = fleet.rig.connect_to("/?token=alice").await;
    let (mut second, mut idle_server) =
        fleet.rig.connect_at(fleet.twin.address("ws"), "/?token=alice").await;
    first.send(buy(1)).await;
    assert_eq!(server.recv().await, buy(1));
    second.send(buy(7)).await;
    assert_quiet(&mut second, &mut idle_server).await;
    server.send(reply(1, "sword")).await;
    assert_eq!(first.recv().await, reply(1, "sword"));
    assert_eq!(second.recv().await, reply(7, "sword"));
}

#[tokio::test]
async fn without_redis_only_guarded_requests_are_refused() {
    let mut fleet = Fleet::start(Mode::Solo, Setup { rules: RULES, ..Setup::WS }).await;
    fleet.redis.kill().await;
    let (mut client, mut server) = fleet.rig.connect_to("/?token=alice").await;
    let buy = request_with(1, "buy", json!({ "key": "k" }));
    client.send(&buy).await;
    assert_failure(&client.recv().await, 1, "store_unavailable", "unknown");
    assert_quiet(&mut client, &mut server).await;

    fleet.redis.revive().await;
    eventually(async || {
        fleet.rig.sidecar.log().lines().last().unwrap().contains("the store works again")
    })
    .await;
    client.send(&buy).await;
    assert_eq!(server.recv().await, buy);
    assert!(!fleet.rig.sidecar.log().contains(redis::PASSWORD));
}

async fn a_resume_on_another_replica_reaches_its_session(mode: Mode) {
    let fleet = Fleet::start(mode, Setup { rules: RULES, ..Setup::WS }).await;
    let (mut client, mut server) = fleet.connect().await;
    let [home, away] = [&fleet.rig.sidecar, &fleet.twin].map(|replica| replica.address("link"));
    for (id, replica) in [(1, away), (2, home), (3, away)] {
        client.send(request(id, "look")).await;
        assert_eq!(server.recv().await, request(id, "look"));
        fleet.move_to(replica);
        let map = "x".repeat(200_000);
        server.send(reply(id, &*map)).await;
        assert_eq!(client.recv().await, reply(id, map));
    }
    assert_quiet(&mut client, &mut server).await;
    fleet.rig.server.assert_no_new_connection();
}

async fn a_dead_holder_ends_the_session_visibly(mode: Mode) {
    let mut fleet = Fleet::start(mode, Setup { rules: RULES, ..Setup::WS }).await;
    let (mut client, mut server) = fleet.connect().await;
    client.send(request(1, "look")).await;
    server.recv().await;
    fleet.rig.sidecar.kill().await;
    fleet.move_to(fleet.twin.address("link"));
    assert_failure(&client.recv().await, 1, "upstream_unavailable", "unknown");
    assert_eq!(client.recv_close().await, (1012, "tideover: session_lost".into()));
    let (mut client, mut server) = fleet.rig.connect().await;
    assert_quiet(&mut client, &mut server).await;
}

async fn a_resume_needs_no_store(mode: Mode) {
    let fleet = Fleet::start(mode, Setup { rules: RULES, ..Setup::WS }).await;
    let (mut client, mut server) = fleet.connect().await;
    fleet.twin.wait_for_log("found the replica").await;
    fleet.redis.signal("STOP").await;
    fleet.move_to(fleet.twin.address("link"));
    assert_runs(&mut client, &mut server, request(1, "look"), "a door").await;
    let (mut client, mut server) = fleet.rig.connect().await;
    assert_quiet(&mut client, &mut server).await;
}

async fn with_the_store_and_the_holder_gone_new_sessions_open(mode: Mode) {
    let rules = format!("hold = '1h'\n{RULES}");
    let mut fleet = Fleet::start(mode, Setup { rules: &rules, ..Setup::WS }).await;
    let (mut client, _server) = fleet.connect().await;
    fleet.twin.wait_for_log("found the replica").await;
    fleet.redis.kill().await;
    fleet.rig.sidecar.signal("STOP").await;
    fleet.move_to(fleet.twin.address("link"));
    client.send(request(1, "look")).await;
    assert_eq!(client.recv().await["id"], 1);
    assert_eq!(client.recv_close().await, (1012, "tideover: session_lost".into()));
    let (mut client, mut server) = fleet.rig.connect().await;
    assert_quiet(&mut client, &mut server).await;
}

async fn a_restarted_edge_closes_its_old_sessions_on_another_replica(mode: Mode) {
    let rules = format!("hold = '1h'\n{RULES}");
    let mut fleet = Fleet::start(mode, Setup { rules: &rules, ..Setup::WS }).await;
    let (_client, mut server) = fleet.connect().await;
    fleet.rig.network.retarget(fleet.twin.address("link"));
    fleet.rig.edge.as_mut().unwrap().restart().await;
    assert_eq!(server.recv_close().await, (1012, "tideover: session_lost".into()));
}

#[tokio::test]
async fn the_door_takes_only_replicas() {
    let fleet = Fleet::start(Mode::Quic, Setup { rules: RULES, ..Setup::WS }).await;
    let (mut client, mut server) = fleet.connect().await;
    // A listing with the right address and certificate, but not the holder's secret.
    let spoil = "for _, key in ipairs(redis.call('KEYS', '*')) do
        redis.call('SET', key, (redis.call('GET', key):gsub('\"secret\":%d+', '\"secret\":1')), 'KEEPTTL')
    end";
    fleet.redis.run(&["EVAL", spoil, "0"]).await;
    fleet.move_to(fleet.twin.address("link"));
    client.send(request(1, "look")).await;
    assert_failure(&client.recv().await, 1, "upstream_unavailable", "unknown");
    assert_eq!(client.recv_close().await.1, "tideover: session_lost");
    assert!(
        tokio::time::timeout(std::time::Duration::from_millis(200), server.recv()).await.is_err()
    );
}

#[tokio::test]
async fn a_solo_client_returns_to_its_session_through_another_replica() {
    let rules = format!("solo_hold = true\n{RULES}");
    let mut fleet = Fleet::start(Mode::Solo, Setup { rules: &rules, ..Setup::WS }).await;
    let (client, mut server) = fleet.connect().await;
    let twin = fleet.twin.address("ws");
    let come_back =
        async || Socket::connect(dial(twin).await, "ws://game/?token=alice").await.unwrap().0;
    drop(client);
    for id in 1..=2 {
        let mut client = come_back().await;
        client.send(request(id, "look")).await;
        assert_eq!(server.recv().await, request(id, "look"));
        server.send(reply(id, "a door")).await;
        assert_eq!(client.recv().await, reply(id, "a door"));
    }
    fleet.rig.server.assert_no_new_connection();

    let mut client = come_back().await;
    client.send(request(3, "look")).await;
    server.recv().await;
    fleet.rig.sidecar.kill().await;
    assert_failure(&client.recv().await, 3, "upstream_unavailable", "unknown");
    assert!(!matches!(client.recv_message().await, Some(Message::Text(_))));
    let (mut client, mut server) = fleet.rig.connect_at(twin, "/?token=alice").await;
    assert_quiet(&mut client, &mut server).await;
}

/// A stopped process, like a machine that has vanished, closes nothing.
#[tokio::test]
async fn a_solo_client_hears_that_its_holder_has_vanished() {
    let rules = format!("solo_hold = true\n{RULES}");
    let fleet = Fleet::start(Mode::Solo, Setup { rules: &rules, ..Setup::WS }).await;
    let (client, mut server) = fleet.connect().await;
    drop(client);
    let back = Socket::connect(dial(fleet.twin.address("ws")).await, "ws://game/?token=alice");
    let mut client = back.await.unwrap().0;
    client.send(request(1, "look")).await;
    server.recv().await;
    fleet.rig.sidecar.signal("STOP").await;
    assert_failure(&client.recv().await, 1, "upstream_unavailable", "unknown");
    assert_eq!(client.recv_close().await, (1012, "tideover: session_lost".into()));
    assert_filed_under_alice(&fleet.twin).await;
}

#[tokio::test]
async fn a_session_that_has_ended_leaves_no_registration() {
    let rules = format!("solo_hold = true\nhold = '100ms'\n{RULES}");
    let fleet = Fleet::start(Mode::Solo, Setup { rules: &rules, ..Setup::WS }).await;
    drop(fleet.connect().await);
    eventually(async || !fleet.is_listed().await).await;
}

async fn assert_filed_under_alice(replica: &Sidecar) {
    let alice = tideover::message::Digest::of(["player", "alice"]);
    let letter = replica.wait_for_log("dead letter {").await;
    assert!(letter.contains(&format!(r#""player":"{alice}""#)), "{letter}");
}

#[tokio::test]
async fn a_replica_answers_on_its_fixed_port_for_the_process_that_it_replaced() {
    let mut fleet = Fleet::start(Mode::Quic, Setup { rules: RULES, ..Setup::WS }).await;
    let (_reservation, port) = redis::reserve_port();
    let file = fleet.rig.sidecar.path("tideover.toml");
    let table = format!("[fleet]\nlisten = '127.0.0.1:{port}'");
    fleet.listed().await;
    fleet.rig.sidecar.kill().await;
    fleet.redis.ask("FLUSHALL").await;
    std::fs::write(&file, std::fs::read_to_string(&file).unwrap() + &table).unwrap();
    fleet.rig.restart_sidecar().await;
    fleet.rig.edge.as_mut().unwrap().restart().await;
    let (mut client, mut server) = fleet.connect().await;

    fleet.rig.sidecar.upgrade().await;
    fleet.move_to(fleet.twin.address("link"));
    assert_quiet(&mut client, &mut server).await;
}

/// The holder is reached only through a relay, as behind NAT.
#[tokio::test]
async fn replicas_use_the_addresses_in_the_file() {
    let mut fleet = Fleet::start(Mode::Quic, Setup { rules: RULES, ..Setup::WS }).await;
    fleet.listed().await;
    fleet.rig.sidecar.kill().await;
    fleet.redis.ask("FLUSHALL").await;
    let (_reservation, port) = redis::reserve_port();
    let nat = Relay::start(([127, 0, 0, 1], port).into()).await.unwrap();
    let file = fleet.rig.sidecar.path("tideover.toml");
    let table = format!("[fleet]\nlisten = '127.0.0.1:{port}'\nadvertise = '{}'", nat.address());
    std::fs::write(&file, std::fs::read_to_string(&file).unwrap() + &table).unwrap();
    fleet.rig.restart_sidecar().await;
    fleet.rig.edge.as_mut().unwrap().restart().await;
    fleet.twin.wait_for_log(&format!("found the replica at {}", nat.address())).await;

    let (mut client, mut server) = fleet.connect().await;
    fleet.move_to(fleet.twin.address("link"));
    assert_runs(&mut client, &mut server, request(1, "look"), "a door").await;
}

/// The pause is the promise: a slow machine only makes it longer.
#[tokio::test]
async fn a_killed_replica_is_known_for_dead_within_five_seconds() {
    let mut fleet = Fleet::start(Mode::Solo, Setup { rules: RULES, ..Setup::WS }).await;
    let buy = request_with(1, "buy", json!({ "key": "k" }));
    let (mut client, mut server) = fleet.rig.connect_to("/?token=alice").await;
    client.send(&buy).await;
    server.recv().await;
    let pulses = "local count = 0
        for _, key in ipairs(redis.call('KEYS', '*')) do
            if redis.call('GET', key) == 'alive' then count = count + 1 end
        end
        return count";
    fleet.rig.sidecar.kill().await;
    pause(5000).await;
    assert!(fleet.redis.run(&["EVAL", pulses, "0"]).await.trim().parse::<u8>().unwrap() <= 1);
    let (mut client, mut server) =
        fleet.rig.connect_at(fleet.twin.address("ws"), "/?token=alice").await;
    client.send(&buy).await;
    assert_eq!(client.recv().await["error"]["data"]["outcome"], "unknown");
    assert_quiet(&mut client, &mut server).await;
}

#[tokio::test]
async fn a_raw_tcp_client_is_passed_on_at_its_login() {
    let rules = r#"
        protocol = { preset = "json-rpc", delimiter = "\n" }
        player = { field = "/params/token" }
        solo_hold = true
        route = [{ match = "login", login = true, accepted = { "/result" = "welcome" } }]
    "#;
    let fleet = Fleet::start(Mode::Solo, Setup { rules, ..Setup::TCP }).await;
    let send = async |end: &mut BufReader<TcpStream>, message: Value| {
        end.write_all(format!("{message}\n").as_bytes()).await.unwrap();
    };
    let receive = async |end: &mut BufReader<TcpStream>| {
        serde_json::from_str::<Value>(&soon(end.lines().next_line()).await.unwrap().unwrap())
            .unwrap()
    };
    let login = |id| request_with(id, "login", json!({ "token": "alice" }));
    let mut client = BufReader::new(dial(fleet.rig.address()).await);
    let mut server = BufReader::new(fleet.rig.server.accept().await);
    send(&mut client, login(1)).await;
    receive(&mut server).await;
    send(&mut server, reply(1, "welcome")).await;
    fleet.listed().await;
    client.shutdown().await.unwrap();
    let _ = soon(tokio::io::copy(&mut client, &mut tokio::io::sink())).await;
    send(&mut server, notification("gift", json!([]))).await;

    let mut client = BufReader::new(dial(fleet.twin.address("tcp")).await);
    send(&mut client, login(5)).await;
    assert_eq!(receive(&mut client).await, reply(5, "welcome"));
    assert_eq!(receive(&mut client).await, notification("gift", json!([])));
    send(&mut client, request(6, "look")).await;
    assert_eq!(receive(&mut server).await, request(6, "look"));
    fleet.rig.sidecar.signal("KILL").await;
    assert_filed_under_alice(&fleet.twin).await;
}

#[tokio::test]
async fn a_sequence_number_continues_on_another_replica() {
    let rules = r#"
        protocol = "json-rpc"
        player = { query = "token" }
        sequence = { field = "/params/seq", reply = "/result/seq" }
        route = [{ match = "buy", sequenced = true }, { match = "login", login = true, accepted = { "/result" = { present = true } } }]
    "#;
    let fleet = Fleet::start(Mode::Solo, Setup { rules, ..Setup::WS }).await;
    let call = async |(client, server): &mut (Socket, Socket), method, params| {
        client.send(request_with(1, method, params)).await;
        let id = server.recv().await["id"].clone();
        server.send(reply(id, json!({}))).await;
        client.recv().await["result"]["seq"].as_u64().unwrap()
    };
    let mut here = fleet.rig.connect_to("/?token=alice").await;
    let mut there = fleet.rig.connect_at(fleet.twin.address("ws"), "/?token=alice").await;
    // A login is answered before its epoch is stored. A purchase waits for that.
    let earlier = call(&mut there, "login", json!({})).await;
    call(&mut there, "buy", json!({ "seq": earlier })).await;
    let first = call(&mut here, "login", json!({})).await;
    let second = call(&mut here, "buy", json!({ "seq": first })).await;
    assert_eq!(call(&mut there, "buy", json!({ "seq": second })).await, second + 1);
}

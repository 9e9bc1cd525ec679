//! Several game servers: who goes where, and what happens when one is down or sick.

use std::{
    net::{Ipv4Addr, SocketAddr},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use futures_util::future::select_all;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    task::JoinSet,
};
use tokio_util::task::AbortOnDropHandle;

use crate::support::{http::*, *};

every_mode!(a_websocket_login_chooses_the_server, a_client_with_no_player_keeps_its_server);

const PLAYERS: usize = 60;

/// Answers each request with its own number, and `/healthz` as `well` says.
struct Numbered {
    server: Arc<Server>,
    well: Arc<AtomicBool>,
    task: AbortOnDropHandle<()>,
}

impl Numbered {
    fn start(number: u8, server: Server) -> Self {
        let (server, well) = (Arc::new(server), Arc::new(AtomicBool::new(true)));
        let task =
            AbortOnDropHandle::new(tokio::spawn(serve(number, server.clone(), well.clone())));
        Self { server, well, task }
    }

    async fn stop(self) -> Server {
        self.task.abort();
        assert!(self.task.await.is_err());
        let mut server = Arc::into_inner(self.server).unwrap();
        server.go_down();
        server
    }
}

async fn serve(number: u8, server: Arc<Server>, well: Arc<AtomicBool>) {
    let mut connections = JoinSet::new();
    loop {
        let (mut connection, well) =
            (Connection::serve(server.accept_whenever().await), well.clone());
        connections.spawn(async move {
            let Some(exchange) = connection.next().await else { return };
            let sick = exchange.request.uri() == "/healthz" && !well.load(Relaxed);
            let mut answer = response(if sick { 503 } else { 200 }, body(vec![number]));
            answer.headers_mut().insert("connection", "close".parse().unwrap());
            exchange.respond(answer);
            connection.next().await;
        });
    }
}

fn fleet<const N: usize>() -> [Numbered; N] {
    std::array::from_fn(|number| Numbered::start(number as u8, Server::start()))
}

fn config<'a>(servers: impl IntoIterator<Item = &'a Numbered>, more: &str) -> String {
    let urls: Vec<_> =
        servers.into_iter().map(|s| format!("ws://{}", s.server.address())).collect();
    let proxy = "[[proxy]]\nlisten = 'ws://127.0.0.1:0'\nplayer = { query = 'token' }";
    format!("{proxy}\nupstream = {urls:?}\n{more}")
}

async fn server_of(client: &mut Client, request: hyper::Request<Body>) -> u8 {
    let mut answer = client.send(request).await;
    assert_eq!(answer.status(), 200);
    read(answer.body_mut()).await[0]
}

/// Each player's server.
async fn seating(sidecar: &Sidecar) -> Vec<u8> {
    let mut client = Client::connect(sidecar.address("ws")).await;
    let mut seats = Vec::new();
    for player in 0..PLAYERS {
        seats.push(server_of(&mut client, get(&format!("/?token={player}"))).await);
    }
    seats
}

#[tokio::test]
async fn a_player_keeps_its_server_and_a_new_server_takes_only_its_share() {
    let servers: [_; 4] = fleet();
    let sidecar = Sidecar::start(&config(&servers[..3], "")).await;
    let before = seating(&sidecar).await;
    assert!((0..3).all(|number| before.contains(&number)), "{before:?}");
    let replica = Sidecar::start(&config(servers[..3].iter().rev(), "")).await;
    assert_eq!(seating(&replica).await, before);
    for (player, seat) in before.iter().enumerate().take(10) {
        // The server refuses the upgrade with its number.
        let mut client = Client::connect(sidecar.address("ws")).await;
        assert_eq!(server_of(&mut client, get_upgrade(&format!("/?token={player}"))).await, *seat);
    }

    let after = seating(&Sidecar::start(&config(&servers, "")).await).await;
    assert!(after.contains(&3));
    assert!(before.iter().zip(&after).all(|(old, new)| new == old || *new == 3), "{after:?}");
}

/// Returns the server of a request and of a WebSocket, each on a connection of its own.
async fn servers_of(address: SocketAddr, forwarded_for: Option<&str>) -> [u8; 2] {
    let mut found = [0; 2];
    for (number, mut request) in found.iter_mut().zip([get("/negotiate"), get_upgrade("/hub")]) {
        if let Some(hops) = forwarded_for {
            request.headers_mut().insert("x-forwarded-for", hops.parse().unwrap());
        }
        *number = server_of(&mut Client::connect(address).await, request).await;
    }
    found
}

async fn a_client_with_no_player_keeps_its_server(mode: Mode) {
    let servers: [_; 2] = fleet();
    let urls = servers.each_ref().map(|it| format!("ws://{}", it.server.address()));
    let mut rig = Rig::start(mode, &format!("upstream = {urls:?}")).await;
    let mut used = [0; 2];
    for host in 2..=254 {
        rig.network.resume_from(Ipv4Addr::new(127, 0, 0, host));
        if let Some(edge) = &mut rig.edge {
            edge.restart().await;
        }
        let [request, socket] = servers_of(rig.address(), None).await;
        assert_eq!(request, socket);
        used[usize::from(socket)] += 1;
        if used.iter().all(|&count| count >= 2) {
            return;
        }
    }
    panic!("the clients are not spread: {used:?}");
}

#[tokio::test]
async fn an_edge_that_roams_keeps_its_server() {
    let servers: [_; 4] = fleet();
    let urls = servers.each_ref().map(|it| format!("ws://{}", it.server.address()));
    let rig = Rig::start(Mode::Fallback, &format!("upstream = {urls:?}")).await;
    let first = servers_of(rig.address(), None).await;
    for host in 2..5 {
        rig.network.cut();
        rig.network.resume_from(Ipv4Addr::new(127, 0, 0, host));
        assert_eq!(servers_of(rig.address(), None).await, first);
    }
}

#[tokio::test]
async fn the_clients_of_a_balancer_are_spread_and_each_keeps_its_server() {
    let servers: [_; 3] = fleet();
    for trusted in ["trusted = '127.0.0.1'", ""] {
        let (sidecar, mut used) = (Sidecar::start(&config(&servers, trusted)).await, [false; 3]);
        for host in 0..PLAYERS {
            let hops = format!("made-up, 192.0.2.{host}");
            let [request, socket] = servers_of(sidecar.address("ws"), Some(&hops)).await;
            assert_eq!(request, socket);
            used[usize::from(socket)] = true;
        }
        assert_eq!(used, [true; 3]);
    }
}

#[tokio::test]
async fn only_the_players_of_a_dead_server_move_and_they_return() {
    let servers: [_; 3] = fleet();
    let sidecar = Sidecar::start(&config(&servers, "retry.tries = 1\nhealth.every = '50ms'")).await;
    let before = seating(&sidecar).await;
    let [first, _second, _third] = servers;
    let mut dead = first.stop().await;
    let during = seating(&sidecar).await;
    assert!(before.iter().zip(&during).all(|(old, new)| *new != 0 && (new == old || *old == 0)));

    dead.come_up();
    let _first = Numbered::start(0, dead);
    eventually(async || seating(&sidecar).await == before).await;
}

#[tokio::test]
async fn a_sick_server_is_passed_over_unless_all_are() {
    let servers: [_; 2] = fleet();
    let health = "health = { path = '/healthz', every = '50ms' }";
    let sidecar = Sidecar::start(&config(&servers, health)).await;
    let before = seating(&sidecar).await;
    servers[0].well.store(false, Relaxed);
    sidecar.wait_for_log("fails its health check").await;
    assert_eq!(seating(&sidecar).await, [1; PLAYERS]);
    servers[1].well.store(false, Relaxed);
    eventually(async || seating(&sidecar).await == before).await;
}

/// `localhost` often has two addresses, and the server listens on one.
#[tokio::test]
async fn a_name_is_tried_at_each_of_its_addresses() {
    let servers: [_; 1] = fleet();
    let config =
        config(&servers, "retry.tries = 1").replace("\"ws://127.0.0.1", "\"ws://localhost");
    assert_eq!(seating(&Sidecar::start(&config).await).await, [0; PLAYERS]);
}

const LOGIN: &str = r#"
    player = { field = "/params/token" }
    route = [{ match = "login", login = true, accepted = { "/result" = true } }]
"#;

/// Each client sends its login and shuts its side at once, which must not cost it the message.
#[tokio::test]
async fn a_player_named_in_a_login_keeps_its_server() {
    let servers: [_; 3] = std::array::from_fn(|_| Server::start());
    let urls = servers.each_ref().map(|server| format!("tcp://{}", server.address()));
    let sidecar = Sidecar::start(&format!(
        "[[proxy]]\nlisten = 'tcp://127.0.0.1:0'\nupstream = {urls:?}
         protocol = {{ preset = 'json-rpc', delimiter = \"\\n\" }}\n{LOGIN}"
    ))
    .await;
    let server_of = async |player: usize| {
        let login = request_with(1, "login", json!({ "token": format!("secret {player}") }));
        let mut client = dial(sidecar.address("tcp")).await;
        client.write_all(format!("{login}\n").as_bytes()).await.unwrap();
        client.shutdown().await.unwrap();
        let accepts = servers.iter().map(|server| Box::pin(server.accept()));
        let ((mut server, number, _), mut heard) = (select_all(accepts).await, String::new());
        soon(server.read_to_string(&mut heard)).await.unwrap();
        assert_eq!(heard, format!("{login}\n"));
        number
    };
    let mut used = [false; 3];
    for player in 0..PLAYERS {
        let first = server_of(player).await;
        assert_eq!(server_of(player).await, first);
        used[first] = true;
    }
    assert_eq!(used, [true; 3]);
}

async fn a_websocket_login_chooses_the_server(mode: Mode) {
    let servers: [_; 2] = std::array::from_fn(|_| Server::start());
    let urls = servers.each_ref().map(|server| format!("ws://{}", server.address()));
    let rig =
        Rig::start(mode, &format!("protocol = 'json-rpc'\nupstream = {urls:?}\n{LOGIN}")).await;
    let (login, mut chosen) = (request_with(1, "login", json!({ "token": "alice" })), None);
    for _ in 0..4 {
        let mut client = Socket::connect(dial(rig.address()).await, rig.url("/")).await.unwrap().0;
        client.send(&login).await;
        let accepts = servers.iter().map(|server| Box::pin(server.accept()));
        let (server, number, _) = select_all(accepts).await;
        assert_eq!(*chosen.get_or_insert(number), number);
        let mut server = Socket::accept(server).await;
        assert_eq!(server.recv().await, login);
        server.send(reply(1, true)).await;
        assert_eq!(client.recv().await, reply(1, true));
    }
}

#[tokio::test]
async fn check_says_when_a_login_comes_too_late_to_choose_a_server() {
    let folder = tempfile::TempDir::new().unwrap();
    for (protocol, is_late) in [("json-rpc", false), ("signalr", true)] {
        let config = format!(
            "[[proxy]]\nlisten = 'ws://127.0.0.1:0'\nprotocol = '{protocol}'
             upstream = ['ws://127.0.0.1:1', 'ws://127.0.0.1:2']\n{LOGIN}"
        );
        std::fs::write(folder.path().join("game.toml"), config).unwrap();
        let output = tideover(folder.path()).args(["check", "-c", "game.toml"]).output().await;
        let said = String::from_utf8(output.unwrap().stdout).unwrap();
        assert!(said.starts_with("ok") && said.contains("too late") == is_late, "{said}");
    }
}

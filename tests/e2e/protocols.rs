//! The worked examples in `docs/examples`, and the commands that help to write a description.

use std::fs;

use tempfile::TempDir;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::support::*;

const IN_HOUSE: &str = include_str!("../../docs/examples/in-house.toml");
const LEAF: &str = include_str!("../../docs/examples/leaf.toml");

every_mode!(the_in_house_example_works, the_leaf_example_works);

struct Wire(TcpStream);

impl Wire {
    async fn send(&mut self, bytes: &[u8]) {
        self.0.write_all(bytes).await.unwrap();
    }

    async fn expect(&mut self, expected: &[u8]) {
        let mut bytes = vec![0; expected.len()];
        soon(self.0.read_exact(&mut bytes)).await.unwrap();
        assert_eq!(bytes.escape_ascii().to_string(), expected.escape_ascii().to_string());
    }

    async fn pass(&mut self, bytes: &[u8], to: &mut Self) {
        self.send(bytes).await;
        to.expect(bytes).await;
    }
}

/// An example as it is, but for its addresses.
async fn connect(mode: Mode, example: &str) -> (Rig, Wire, Wire) {
    let rules = &example[example.find("[proxy.protocol]").unwrap()..];
    let rig = Rig::with(mode, Setup { rules, ..Setup::TCP }).await;
    let (client, server) = tokio::join!(dial(rig.address()), rig.server.accept());
    (rig, Wire(client), Wire(server))
}

fn in_house(cmd: u16, seq: u32, code: Option<i32>, body: &[u8]) -> Vec<u8> {
    let code = code.map_or(Vec::new(), |code| code.to_be_bytes().into());
    let rest = [&cmd.to_be_bytes()[..], &seq.to_be_bytes(), &code, body].concat();
    [&(4 + rest.len() as u32).to_be_bytes()[..], &rest].concat()
}

async fn the_in_house_example_works(mode: Mode) {
    let (_rig, mut client, mut server) = connect(mode, IN_HOUSE).await;
    let buy = |seq, order: &[u8; 2]| {
        in_house(2001, seq, None, &[b"\x08\x07\x12\x02", &order[..]].concat())
    };
    let bought = |seq| in_house(2001, seq, Some(0), b"\x08\x63");

    // A refusal by the server lets the retry run, and a success is replayed.
    client.pass(&buy(1, b"o1"), &mut server).await;
    server.pass(&in_house(2001, 1, Some(3), b""), &mut client).await;
    client.pass(&buy(2, b"o1"), &mut server).await;
    server.pass(&bought(2), &mut client).await;
    client.send(&buy(3, b"o1")).await;
    client.expect(&bought(3)).await;

    client.pass(&buy(4, b"o2"), &mut server).await;
    client.expect(&in_house(2001, 4, Some(-1), b"\x0a\x07timeout\x12\x07unknown")).await;

    client.send(b"\xff\xff\xff\xff").await;
    assert!(matches!(soon(client.0.read(&mut [0])).await, Ok(0) | Err(_)));
}

fn leaf(json: &str) -> Vec<u8> {
    [&(json.len() as u16).to_be_bytes()[..], json.as_bytes()].concat()
}

async fn the_leaf_example_works(mode: Mode) {
    let (_rig, mut client, mut server) = connect(mode, LEAF).await;
    let [sword, shield] = [r#"{"Buy":{"Item":1}}"#, r#"{"Buy":{"Item":2}}"#].map(leaf);
    let [got_sword, got_shield] = [r#"{"BuyResult":1}"#, r#"{"BuyResult":2}"#].map(leaf);

    client.pass(&sword, &mut server).await;
    server.pass(&leaf(r#"{"Tick":{}}"#), &mut client).await;
    client.expect(&leaf(r#"{"BuyResult":{"Error":"timeout"}}"#)).await;

    // The late reply is not taken for the next request's, and answers a retry of its own.
    client.pass(&shield, &mut server).await;
    server.send(&[&got_sword[..], &got_shield].concat()).await;
    client.expect(&got_shield).await;
    client.send(&sword).await;
    client.expect(&got_sword).await;
    client.pass(&leaf(r#"{"Move":{}}"#), &mut server).await;
}

const PROXY: &str = "[[proxy]]\nlisten = 'ws://127.0.0.1:0'\nupstream = 'ws://127.0.0.1:1'\n";

/// The output with its columns squeezed, or the error.
async fn inspect(config: &str, capture: &str) -> Result<String, String> {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("t.toml"), config).unwrap();
    fs::write(folder.path().join("capture"), capture).unwrap();
    let mut command = tideover(folder.path());
    let output = command.args(["inspect", "-c", "t.toml", "capture"]).output().await.unwrap();
    let lines = str::from_utf8(&output.stdout).unwrap().lines();
    let lines: Vec<_> =
        lines.map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    if output.status.success() {
        Ok(lines.join("\n"))
    } else {
        Err(String::from_utf8(output.stderr).unwrap())
    }
}

#[tokio::test]
async fn inspect_prints_what_the_manual_shows() {
    let manual = include_str!("../../docs/protocols.md");
    let (_, example) = manual.split_once("$ cat capture.txt\n").unwrap();
    let (capture, rest) = example.split_once("$ tideover").unwrap();
    let shown = rest.split_once('\n').unwrap().1.split_once("```").unwrap().0;
    let printed = inspect(IN_HOUSE, capture).await.unwrap();
    assert!(printed.split_whitespace().eq(shown.split_whitespace()), "{printed}");

    let as_typed = "\u{feff}C: 0x00,0x00,0x00,0x12 07D1 00000007 0807 1204 6F726431 \r\ns\t0000000e07d10000000700000000\r\n\r\n";
    assert_eq!(inspect(IN_HOUSE, as_typed).await.unwrap(), printed);
    let error = inspect(IN_HOUSE, "> 00\n> 0g").await.unwrap_err();
    assert!(error.contains("capture: line 2: expected bytes in hex"), "{error}");
}

#[tokio::test]
async fn inspect_reads_a_har_file_and_shows_no_token() {
    let config = format!(
        "{PROXY}protocol = 'socket.io'\nerror = '[\"{{reason}}\"]'\n[[proxy.route]]\nmatch = 'b*'\nrate = '5/s'"
    );
    let frame =
        |kind, opcode, data| json!({ "type": kind, "opcode": opcode, "data": data, "time": 1.5 });
    let frames = [
        frame("send", 1, r#"40{"token":"secret"}"#),
        frame("send", 1, r#"451-7["buy",{"num":0}]"#),
        frame("send", 2, "AQI="),
        frame("receive", 1, "437[]"),
    ];
    let har = |entries| format!("{:#}", json!({ "log": { "entries": entries } }));
    let page = json!({ "request": { "url": "https://game.example/" } });
    let socket = json!({ "request": { "url": "wss://game.example/s?token=secret" }, "_webSocketMessages": frames });
    let expected = r#"wss://game.example/s
# from kind route id rule
1 client handshake - - -
3 client request buy "/" 7 b* (rate 5/1s)
error: 437["timeout"]
4 server reply - "/" 7 -"#;
    assert_eq!(inspect(&config, &har(json!([page, socket]))).await.unwrap(), expected);
    let error = inspect(&config, &har(json!([page]))).await.unwrap_err();
    assert!(error.contains("no WebSocket messages"), "{error}");
}

#[tokio::test]
async fn a_printed_preset_is_the_preset() {
    for name in tideover::protocol::Protocol::PRESETS {
        let printed = tideover(".".as_ref()).args(["preset", name]).output().await.unwrap().stdout;
        let error = if *name == "socket.io" { "error = '[]'\n" } else { "" };
        let text = format!("{PROXY}{error}{}", String::from_utf8(printed).unwrap());
        let config = tideover::config::Config::parse(&text, "t.toml").unwrap();
        assert_eq!(
            *config.proxies[0].rules.protocol,
            tideover::protocol::Protocol::preset(name).unwrap()
        );
    }
}

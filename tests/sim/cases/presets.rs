//! What each preset's real clients and servers do, beyond a plain call.

use http::Method;
use tideover::{
    config::{self, Config},
    message::{Close, Frame, PeerEvent, Reason, Side, Unprotected},
};

use super::{Case, rules};

const PHOENIX: &str = "protocol = 'phoenix'\n";
const SIGNALR: &str = "protocol = 'signalr'\n";
const SIGNALR_HANDSHAKE: &str = "{\"protocol\":\"json\",\"version\":1}\x1e";

impl Case {
    /// What the sidecar sends in one side's name while that side is away for 40 s.
    fn stand_ins_for(&mut self, side: Side) -> Vec<String> {
        self.forget_sent();
        self.session.handle_event(side, PeerEvent::Away, self.now);
        self.wait(40);
        std::mem::take(&mut self.sent[side.other()])
    }
}

fn solo_and_edge(settings: &str) -> [Case; 2] {
    [Case::new(settings), Case::edge(settings)]
}

#[test]
fn nakama_match_data_with_a_cid_is_a_notification() {
    let settings = "protocol = 'nakama'\ntimeout = '1s'
        route = [{ match = 'match_data_send.5', rate = '3/min' }]";
    let mut case = Case::new(settings);
    case.client_says(r#"{"cid":"1","match_data_send":{"op_code":5}}"#);
    case.client_says(r#"{"cid":"2","match_data_send":{"opCode":"5"}}"#);
    case.hear_bytes(Side::Client, b"\x0a\x013\x7a\x02\x10\x05");
    case.wait(2);
    assert_eq!((case.sent.server.len(), case.failures), (3, 0));
    case.client_says(r#"{"cid":"4","match_data_send":{"op_code":5}}"#);
    assert_eq!((case.sent.server.len(), case.failures), (3, 1));
    case.client_got(&[]);
}

#[test]
fn a_phoenix_event_times_out_only_where_a_route_names_it() {
    let settings = "timeout = '1s'
        route = [{ match = '*.buy' }, { match = '*.say', when = { '/4/to' = 'all' }, rate = '9/s' }]";
    for mut case in solo_and_edge(&[PHOENIX, settings].concat()) {
        case.client_says(r#"["1","2","room:1","move",{}]"#);
        case.client_says(r#"["1","3","room:1","buy",{}]"#);
        case.client_says(r#"["1","4","room:1","say",{}]"#);
        case.wait(600);
        case.client_got(&[r#"["1","3","room:1","phx_reply",{"status":"error""#]);
        case.server_says(r#"["1","2","room:1","phx_reply",{"status":"ok"}]"#);
        case.client_got(&["ok"]);
        case.hear(Side::Server, Frame::Close(Close::Abrupt));
        assert_eq!(case.failures, 1);
    }
}

#[test]
fn a_rate_on_phoenix_events_gives_them_no_timeout() {
    let mut case = Case::new(&[PHOENIX, "route = [{ match = '*', rate = '1/min' }]"].concat());
    case.client_says(r#"["1","2","room:1","move",{}]"#);
    case.client_says(r#"["1","3","room:1","move",{}]"#);
    case.wait(600);
    case.client_got(&["rate_limited"]);
    assert_eq!(case.session.pending_requests(), 0);
}

#[test]
fn signalr_streams_outlast_the_proxys_timeout() {
    for mut case in solo_and_edge(&[SIGNALR, "timeout = '5s'"].concat()) {
        case.client_says("{\"type\":4,\"invocationId\":\"0\",\"target\":\"Watch\"}\x1e");
        case.client_says(
            "{\"type\":1,\"invocationId\":\"1\",\"target\":\"Up\",\"streamIds\":[\"2\"]}\x1e",
        );
        case.client_says(
            "{\"type\":1,\"invocationId\":\"3\",\"target\":\"Buy\",\"streamIds\":[]}\x1e",
        );
        case.wait(66);
        case.server_says("{\"type\":2,\"invocationId\":\"0\",\"item\":1}\x1e");
        case.server_says("{\"type\":3,\"invocationId\":\"1\",\"result\":2}\x1e");
        case.client_got(&[r#""3","error":"tideover: timeout"#, "item", "result"]);
        case.hear(Side::Server, Frame::Close(Close::Abrupt));
        assert_eq!(case.failures, 1);
    }
}

#[test]
fn signalr_gets_stand_in_heartbeats_only_in_an_encoding_that_is_known() {
    let mut json = Case::edge(SIGNALR);
    json.client_says(SIGNALR_HANDSHAKE);
    json.server_says("{}\x1e");
    assert_eq!(json.stand_ins_for(Side::Server), ["{\"type\":6}\x1e"; 2]);

    let mut message_pack = Case::edge(SIGNALR);
    message_pack.client_says(&SIGNALR_HANDSHAKE.replace("json", "messagepack"));
    message_pack.hear_bytes(Side::Server, b"{}\x1e");
    assert_eq!(message_pack.stand_ins_for(Side::Server), ["\x02\u{fffd}\x06"; 2]);

    let mut custom = Case::edge(SIGNALR);
    custom.client_says(&SIGNALR_HANDSHAKE.replace("json", "protobuf"));
    custom.hear_bytes(Side::Server, b"{}\x1e");
    assert!(custom.stand_ins_for(Side::Server).is_empty());
}

#[test]
fn phoenix_gets_stand_in_heartbeats_only_in_version_2() {
    let joins = [
        (Some(r#"["1","1","room:1","phx_join",{}]"#), 1),
        (Some(r#"{"topic":"room:1","event":"phx_join","payload":{},"ref":"1"}"#), 0),
        (None, 0),
    ];
    for (join, heartbeats) in joins {
        let mut case = Case::edge(PHOENIX);
        if let Some(join) = join {
            case.client_says(join);
        }
        assert_eq!(case.stand_ins_for(Side::Client).len(), heartbeats, "{join:?}");
    }
}

#[test]
fn a_binary_heartbeat_goes_on_among_text_messages() {
    let mut case = Case::edge(
        "[proxy.protocol]
        messages = [
            { kind = 'heartbeat', from = 'client', format = 'binary', header = '00', every = '10s' },
            { kind = 'push', format = 'text', body = 'json', route = '/0' },
        ]",
    );
    case.server_says(r#"["Tick"]"#);
    assert_eq!(case.stand_ins_for(Side::Client), ["\0"; 4]);
}

#[test]
fn a_colyseus_player_is_accepted_by_the_servers_join() {
    let settings = "protocol = 'colyseus'\nplayer = { query = 'token' }
        route = [{ match = 'buy', dedup = { by = 'content' } }]";
    for seconds_to_join in [0, 30] {
        let mut case = Case::new(settings);
        case.wait(seconds_to_join);
        assert_eq!(case.session.player_id(), None);
        case.hear_bytes(Side::Server, b"\x0a\x01t");
        case.hear_bytes(Side::Client, b"\x0a");
        case.hear_bytes(Side::Client, b"\x15\x00\xa3buy\x80");
        case.server_got(&["\x0a", "buy"]);
        assert_eq!(case.claims, 1);
    }
}

#[test]
fn a_message_behind_a_handshake_that_gets_no_verdict_does_not_wait_for_ever() {
    let settings =
        "player = { query = 'token' }\nroute = [{ match = 'buy', dedup = { by = 'content' } }]";
    let mut case = Case::new(&[SIGNALR, settings].concat());
    case.client_says(SIGNALR_HANDSHAKE);
    case.client_says("{\"type\":1,\"invocationId\":\"0\",\"target\":\"Buy\"}\x1e");
    case.hear(Side::Server, Frame::Ping("1".into()));
    case.wait(11);
    case.server_got(&["protocol", "Pong"]);
    case.client_got(&["Ping", "busy"]);
}

#[test]
fn a_refused_signalr_handshake_names_no_player() {
    let mut case = Case::new(&[SIGNALR, "player = { query = 'token' }"].concat());
    case.client_says(SIGNALR_HANDSHAKE);
    case.server_says("{\"error\":\"no\"}\x1e");
    assert_eq!(case.session.player_id(), None);
}

#[test]
fn colyseus_is_told_to_come_back_with_1001() {
    for (protocol, code) in [("colyseus", "1001"), ("json-rpc", "1012")] {
        let settings = format!("protocol = '{protocol}'");
        let mut drained = Case::new(&settings);
        drained.session.drain(drained.now);
        drained.client_got(&[code]);

        let mut edge = Case::edge(&settings);
        edge.session.handle_event(Side::Server, PeerEvent::Failed(Reason::SessionLost), edge.now);
        edge.client_got(&[code]);

        let mut observed =
            Case::start(rules(&settings).pass_through().into(), &super::upgrade(), None);
        observed.session.drain(observed.now);
        observed.client_got(&[code]);
    }
    let mut case = Case::new("protocol = 'colyseus'");
    case.hear(Side::Server, Frame::Close(Close::Coded { code: 1012, reason: "own".into() }));
    case.client_got(&["1012"]);
}

#[test]
fn what_cannot_be_read_is_counted_where_rules_are_set() {
    let route = "route = [{ match = 'buy', rate = '1/s' }]";
    let mut case = Case::new(&[SIGNALR, route].concat());
    case.client_says("{\"type\":5,\"invocationId\":\"0\"}\x1e");
    case.client_says("buy\x1e");
    case.hear_bytes(Side::Client, b"\x02\x91\x06");
    assert_eq!(case.unprotected, [Unprotected::UnreadMessage, Unprotected::UnreadFormat]);

    let mut without_rules = Case::new(SIGNALR);
    without_rules.client_says("buy\x1e");
    assert!(without_rules.unprotected.is_empty());
}

fn proxy(protocol: &str, routes: &str) -> config::Proxy {
    let addresses = "listen = 'ws://127.0.0.1:1'\nupstream = 'ws://127.0.0.1:2'";
    let text = format!("[[proxy]]\n{addresses}\nprotocol = '{protocol}'\nroute = [{routes}]");
    Config::parse(&text, "tideover.toml").unwrap().proxies.remove(0)
}

#[test]
fn a_numbered_route_that_lacks_its_name_is_counted() {
    for (names, pattern, is_counted) in [
        ("{}", "Buy", true),
        ("{ 7 = 'Buy' }", "Buy", false),
        ("{}", "7", false),
        ("{}", "*", false),
    ] {
        let mut case = Case::new(&format!(
            "protocol = {{ preset = 'tsrpc', names = {names} }}
             route = [{{ match = '{pattern}', rate = '9/s' }}]"
        ));
        case.client_says(r#"["Buy",{},1]"#);
        case.hear_bytes(Side::Client, b"\x03\x29\x07\x2c\x01\x00\x31\x02");
        let expected = Vec::from_iter(is_counted.then_some(Unprotected::UnnamedRoute));
        assert_eq!(case.unprotected, expected, "{names} {pattern}");
    }
}

#[test]
fn http_that_carries_messages_past_their_routes_is_recognised() {
    let limited = "{ match = 'rpc.buy', rate = '1/s' }";
    let conditional = "{ match = 'rpc.buy', rate = '1/s', when = { '/rpc/payload' = '7' } }";
    let overruled = format!("{limited}, {{ match = 'POST /*', timeout = '1s' }}");
    let requests = [
        ("nakama", limited, "/v2/rpc/Buy", false),
        ("nakama", conditional, "/v2/rpc/Buy", true),
        ("nakama", conditional, "/v2/rpc/look", false),
        ("nakama", &overruled, "/v2/rpc/buy", true),
        ("phoenix", limited, "/socket/longpoll?token=1", true),
        ("phoenix", limited, "/index.html", false),
        ("phoenix", "", "/socket/longpoll", false),
        ("signalr", limited, "/hub?room=1&id=abc", true),
        ("signalr", limited, "/hub/negotiate?negotiateVersion=1", false),
    ];
    for (protocol, routes, target, expected) in requests {
        let config::Proxy { rules, http, .. } = proxy(protocol, routes);
        let is_bypass = rules.is_bypassed_by(&Method::POST, &target.parse().unwrap(), &http);
        assert_eq!(is_bypass, expected, "{target} under {routes}");
    }
}

#[test]
fn a_route_for_nakamas_rpcs_applies_over_http_unless_an_http_route_does() {
    let routes = "{ match = 'rpc.look' }, { match = 'rpc.*', timeout = '1s' },
        { match = 'POST /v2/rpc/sell', timeout = '2s' }";
    let http = proxy("nakama", routes).http;
    for (method, path, seconds) in [
        (Method::POST, "/v2/rpc/Buy", Some(1)),
        (Method::GET, "/v2/rpc/buy", Some(1)),
        (Method::POST, "/v2/rpc/sell", Some(2)),
        (Method::POST, "/v2/rpc/look", None),
        (Method::OPTIONS, "/v2/rpc/buy", None),
        (Method::POST, "/v2/account", None),
    ] {
        assert_eq!(http.timeout(&method, path).map(|it| it.as_secs()), seconds, "{method} {path}");
    }
}

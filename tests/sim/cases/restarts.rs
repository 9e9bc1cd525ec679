//! After `solo_hold` or `reconnect`, the player is in sync or is disconnected.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use tideover::{
    message::{Close, Digest, Frame, Side, Unprotected},
    session::{Dialled, NewPeer, Shared},
};

use super::{Case, JSON_RPC, reply, request, rules, upgrade};

const GREETING: &str = r#"0{"sid":"a","pingInterval":25000}"#;
const ROOMS: &str = "reconnect = true
    route = [{ match = 'join', on_restart = 'replay' }, { match = 'say', on_restart = 'skip' }]";
const LOGIN: &str =
    "{ match = 'login', login = true, accepted = { '/result' = { present = true } } }";

impl Case {
    fn socket_io(settings: &str, verdict: &str) -> Self {
        let mut case = Case::new(&format!("protocol = 'socket.io'\nerror = '[]'\n{settings}"));
        case.server_says(GREETING);
        case.client_says("40");
        case.server_says(verdict);
        case
    }

    fn log_in(&mut self) {
        self.client_says(&request(1, "login"));
        self.server_says(&reply(1));
    }

    /// The server's connection dies, and the session gets the time to dial again.
    fn lose_server(&mut self) {
        self.forget_sent();
        self.hear(Side::Server, Frame::Close(Close::Abrupt));
        self.wait(1);
    }

    fn lose_client_and_return(&mut self, pushes_meanwhile: &[&str]) {
        self.hear(Side::Client, Frame::Close(Close::Abrupt));
        for push in pushes_meanwhile {
            self.server_says(push);
        }
        self.forget_sent();
        assert_eq!(self.session.handle_return(None, self.now), NewPeer::Attached);
    }

    fn repeat_socket_io_handshake(&mut self) {
        self.server_says(GREETING);
        self.server_got(&["40"]);
        self.server_says(r#"40{"sid":"new"}"#);
    }
}

#[test]
fn a_room_is_joined_again_before_anything_else_is_sent() {
    let mut case = Case::socket_io(ROOMS, "40{}");
    case.client_says(r#"42["join","lobby"]"#);
    case.client_says(r#"421["join","arena"]"#);
    case.server_says(r#"431["ok"]"#);
    case.client_says(r#"42["say","old"]"#);
    for _ in 0..2 {
        case.wait(10);
        case.lose_server();
        case.client_says(r#"42["say","new"]"#);
        case.repeat_socket_io_handshake();
        case.server_got(&["lobby", "arena"]);
        case.server_says(r#"431["ok"]"#);
        case.server_got(&["new"]);
        case.client_got(&[]);
    }
}

#[test]
fn a_replayed_request_that_gets_another_reply_ends_the_session() {
    let mut case = Case::socket_io(ROOMS, "40{}");
    case.client_says(r#"421["join","arena"]"#);
    case.server_says(r#"431["ok"]"#);
    case.lose_server();
    case.repeat_socket_io_handshake();
    case.server_says(r#"431["no such room"]"#);
    case.client_got(&["session_lost"]);
}

#[test]
fn with_accepted_only_what_was_accepted_is_replayed_and_its_reply_may_differ() {
    let route =
        "{ match = 'join*', on_restart = 'replay', accepted = { '/result' = { present = true } } }";
    let mut case = Case::new(&format!("{JSON_RPC}reconnect = true\nroute = [{route}]"));
    for (id, method) in [(1, "join_full"), (2, "join_open"), (3, "join_slow")] {
        case.client_says(&request(id, method));
    }
    case.server_says(r#"{"id":1,"error":"full"}"#);
    case.server_says(&reply(2));
    case.lose_server();
    case.client_got(&["upstream_unavailable"]);
    case.server_says(r#"{"id":2,"result":"other"}"#);
    case.client_says(&request(4, "move"));
    case.server_got(&["join_open", "move"]);
    case.client_got(&[]);
}

#[test]
fn a_message_that_no_route_vouches_for_ends_the_session_with_its_server() {
    let mut case = Case::socket_io(ROOMS, "40{}");
    case.client_says(r#"42["subscribe"]"#);
    case.lose_server();
    case.client_got(&["Close(Abrupt)"]);
    assert_eq!(case.unprotected, [Unprotected::NotRestorable]);
}

#[test]
fn more_joins_than_can_be_replayed_end_the_session_with_its_server() {
    let mut case = Case::socket_io(ROOMS, "40{}");
    for _ in 0..300 {
        case.client_says(r#"42["join","lobby"]"#);
    }
    case.lose_server();
    case.client_got(&["Close(Abrupt)"]);
}

#[test]
fn a_namespace_that_was_left_is_not_replayed() {
    let mut case = Case::socket_io(ROOMS, "40{}");
    case.client_says("40/chat,");
    case.server_says("40/chat,{}");
    case.client_says(r#"42/chat,["join","lobby"]"#);
    case.client_says("41/chat,");
    case.lose_server();
    case.repeat_socket_io_handshake();
    case.server_got(&[]);
}

#[test]
fn a_pomelo_server_that_restarts_with_another_dictionary_ends_the_session() {
    let handshake = |code: u8| {
        let body = format!(r#"{{"code":200,"sys":{{"dict":{{"buy":{code}}}}}}}"#);
        [&[1, 0, 0, body.len() as u8], body.as_bytes()].concat()
    };
    for (code, heard) in [(1, &[][..]), (2, &["session_lost"][..])] {
        let route = "route = [{ match = '*', on_restart = 'skip' }]";
        let mut case = Case::new(&format!("protocol = 'pomelo'\nreconnect = true\n{route}"));
        case.hear_bytes(Side::Client, b"\x01\0\0\x02{}");
        case.hear_bytes(Side::Server, &handshake(1));
        case.hear_bytes(Side::Client, b"\x02\0\0\0");
        case.lose_server();
        case.hear_bytes(Side::Server, &handshake(code));
        case.client_got(heard);
    }
}

#[test]
fn a_server_that_recovers_its_sessions_sees_the_client_drop() {
    let settings = "player = { query = 'token' }\nsolo_hold = true";
    let mut case = Case::socket_io(settings, r#"40{"sid":"a","pid":"b"}"#);
    case.hear(Side::Client, Frame::Close(Close::Abrupt));
    case.server_got(&["40", "Close(Abrupt)"]);
    assert_eq!(case.unprotected, [Unprotected::ServerRecovers]);
}

#[test]
fn a_socket_io_client_that_returns_with_other_auth_data_starts_afresh() {
    let returns = [
        (r#"40{"room":1,"jwt":"b"}"#, &["sid", "40{}", "tick"][..]),
        (r#"40{"jwt":"a","room":2}"#, &["sid", "session_lost"]),
    ];
    for (handshake, heard) in returns {
        let hold = "player = [{ query = 'token' }, { field = '/jwt' }]\nsolo_hold = true";
        let mut case = Case::new(&format!("protocol = 'socket.io'\nerror = '[]'\n{hold}"));
        case.server_says(GREETING);
        case.client_says(r#"40{"jwt":"a","room":1}"#);
        case.session.handle_session_not_found(case.now);
        case.server_says("40{}");
        case.lose_client_and_return(&[r#"42["tick"]"#]);
        case.client_says(handshake);
        case.client_got(heard);
    }
}

fn board_game(feature: &str) -> Case {
    let sync = "{ match = 'sync', login = true, accepted = { '/0' = 'sync' } }";
    let routes = match feature {
        "reconnect" => format!("{sync}, {{ match = '*', on_restart = 'skip' }}"),
        _ => sync.into(),
    };
    let settings = format!("player = {{ query = 'token' }}\n{feature} = true\nroute = [{routes}]");
    let mut case = Case::socket_io(&settings, "40{}");
    case.client_says(r#"42["sync"]"#);
    case.server_says(r#"42["sync","turn 0"]"#);
    case
}

#[test]
fn a_login_that_a_push_answers_reaches_the_server_again() {
    let mut case = board_game("solo_hold");
    for _ in 0..2 {
        case.lose_client_and_return(&[r#"42["update","turn 1"]"#]);
        case.client_says("40");
        case.client_says(r#"42["sync"]"#);
        case.server_got(&["sync"]);
        case.server_says(r#"42["sync","turn 2"]"#);
        case.client_got(&["sid", "40{}", "turn 1", "turn 2"]);
    }
}

#[test]
fn the_push_that_answers_a_replayed_login_reaches_the_client() {
    let mut case = board_game("reconnect");
    case.lose_server();
    case.repeat_socket_io_handshake();
    case.server_says(r#"42["sync","turn 2"]"#);
    case.client_got(&["turn 2"]);
}

#[test]
fn a_login_can_be_marked_to_reach_the_server_again() {
    let route = LOGIN.replace("login = true", "login = true, on_return = 'forward'");
    let hold = "player = { query = 'token' }\nsolo_hold = true";
    let mut case = Case::new(&format!("{JSON_RPC}{hold}\nroute = [{route}]"));
    case.log_in();
    case.lose_client_and_return(&[]);
    case.client_says(&request(2, "login"));
    case.server_got(&["login"]);
    case.server_says(r#"{"id":2,"result":"fresh"}"#);
    case.client_got(&["fresh"]);
}

/// Logs in one device, and a second one this many seconds later.
fn two_devices(seconds_apart: u64) -> [Case; 2] {
    let settings =
        format!("{JSON_RPC}player = {{ query = 'token' }}\nreconnect = true\nroute = [{LOGIN}]");
    let (shared, start) = (Arc::new(Shared::new(Digest::of(["case"]))), Instant::now());
    [0, seconds_apart].map(|seconds| {
        let now = start + Duration::from_secs(seconds);
        let mut case = Case::start_in(shared.clone(), rules(&settings), &upgrade(), None, now);
        case.log_in();
        case
    })
}

#[test]
fn a_device_that_is_dropped_for_a_newer_login_does_not_log_in_again() {
    let [mut old, mut new] = two_devices(60);
    old.wait(60);
    old.lose_server();
    old.client_got(&["Close(Abrupt)"]);
    new.lose_server();
    new.server_got(&["login"]);
}

#[test]
fn two_devices_that_the_server_allows_both_outlast_its_restart() {
    for mut device in two_devices(60) {
        device.wait(120);
        device.lose_server();
        device.server_got(&["login"]);
    }
}

#[test]
fn a_second_drop_by_a_server_that_stays_up_is_a_kick() {
    for is_up in [true, false] {
        let mut case = Case::new(&format!("{JSON_RPC}reconnect = true\nroute = [{LOGIN}]"));
        case.log_in();
        case.lose_server();
        case.server_says(&reply(1));
        case.dials = if is_up { Dialled::Connected } else { Dialled::Unreachable };
        case.lose_server();
        case.dials = Dialled::Connected;
        case.wait(5);
        let logins = case.sent.server.iter().filter(|sent| sent.contains("login")).count();
        assert_eq!(logins, usize::from(!is_up));
        case.client_got(if is_up { &["Close(Abrupt)"] } else { &[] });
    }
}

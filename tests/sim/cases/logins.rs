//! When a connection is a player, and has that player's records.

use tideover::message::{Frame, Side};

use super::{Case, JSON_RPC, reply, request};

const SOCKET_IO: &str = r#"
    protocol = 'socket.io'
    error = '["{reason}"]'
    route = [{ match = 'buy', dedup = { by = 'content' } }]
"#;
const LOGIN: &str = "
    timeout = '2s'
    player = { query = 'token' }
    route = [
        { match = 'login', login = true, accepted = { '/result' = { present = true } } },
        { match = 'buy', dedup = { by = 'content' } },
    ]
";

fn socket_io(secret: &str) -> Case {
    let mut case = Case::new(&format!("player = {{ {secret} }}{SOCKET_IO}"));
    case.server_says(r#"0{"sid":"a"}"#);
    case
}

#[test]
fn a_namespace_that_lets_anyone_in_opens_no_records_of_another() {
    let mut case = socket_io("query = 'token'");
    case.client_says("40/lobby,");
    case.server_says("40/lobby,{}");
    case.client_says("40/shop,");
    case.server_says("44/shop,{}");
    case.client_says(r#"42/shop,1["buy"]"#);
    assert_eq!(case.claims, 0);

    case.client_says("40/shop,");
    case.server_says("40/shop,{}");
    case.client_says(r#"42/shop,2["buy"]"#);
    assert_eq!(case.claims, 1);
}

#[test]
fn a_namespace_accepts_only_the_secret_that_it_was_shown() {
    let mut case = socket_io("field = '/token'");
    case.client_says(r#"40/shop,{"token":"ann"}"#);
    case.client_says("40/lobby,");
    case.server_says("40/lobby,{}");
    assert_eq!(case.session.player_id(), None);
    case.server_says("40/shop,{}");
    assert!(case.session.player_id().is_some());

    case.client_says(r#"40/bank,{"token":"bob"}"#);
    case.server_says("40/bank,{}");
    case.client_says(r#"42/bank,1["buy"]"#);
    assert_eq!(case.claims, 0);
}

#[test]
fn a_retry_behind_a_login_that_timed_out_does_not_pass_as_new() {
    let mut case = Case::new(&[JSON_RPC, LOGIN].concat());
    case.client_says(&request(1, "login"));
    case.client_says(&request(2, "buy"));
    case.wait(3);
    case.server_got(&["login"]);
    case.client_got(&["timeout", r#""reason":"busy","outcome":"unknown""#]);

    case.server_says(&reply(1));
    case.client_says(&request(3, "buy"));
    case.server_got(&["buy"]);
    assert_eq!(case.claims, 1);
}

#[test]
fn a_client_whose_login_was_refused_is_not_told_that_its_retry_never_ran() {
    let limited = LOGIN.replace("match = 'buy',", "match = 'buy', rate = '1/h',");
    let mut case = Case::new(&[JSON_RPC, &limited].concat());
    case.client_says(&request(1, "login"));
    case.server_says(r#"{"id":1,"error":"already online"}"#);
    case.client_says(&request(2, "buy"));
    case.client_says(r#"{"id":3,"method":"buy","params":["bought before"]}"#);
    case.client_got(&["already online", r#""reason":"rate_limited","outcome":"unknown""#]);
}

#[test]
fn a_late_acceptance_counts_though_the_next_login_is_refused() {
    let [acceptance, refusal] = [&reply(1), r#"{"id":2,"error":"already logged in"}"#];
    for verdicts in [[acceptance, refusal], [refusal, acceptance]] {
        let mut case = Case::new(&[JSON_RPC, LOGIN].concat());
        case.client_says(&request(1, "login"));
        case.wait(3);
        case.client_says(&request(2, "login"));
        verdicts.into_iter().for_each(|verdict| case.server_says(verdict));
        case.client_says(&request(3, "buy"));
        assert_eq!(case.claims, 1);
    }
}

#[test]
fn a_request_ahead_of_its_namespaces_verdict_does_not_pass_as_nobodys() {
    let mut case = socket_io("query = 'token'");
    case.client_says("40/lobby,");
    case.server_says("40/lobby,{}");
    case.client_says("40/shop,");
    case.client_says(r#"42/shop,1["buy"]"#);
    case.server_got(&["40/lobby", "40/shop"]);
    case.client_got(&["sid", "40/lobby", "busy"]);
}

#[test]
fn a_client_that_waits_behind_its_login_misses_no_ping() {
    let mut case = Case::new(&[JSON_RPC, "reconnect = true", LOGIN].concat());
    case.client_says(&request(1, "login"));
    case.client_says(&request(2, "buy"));
    case.hear(Side::Server, Frame::Ping("1".into()));
    case.server_got(&["login", "Pong"]);
    case.server_says(&reply(1));
    case.hear(Side::Client, Frame::Pong("1".into()));
    case.server_got(&["buy"]);
}

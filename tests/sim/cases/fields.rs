//! Messages whose fields a server could read otherwise than the rules do, or that are packed.

use miniz_oxide::deflate::compress_to_vec_zlib;
use tideover::{
    message::{Close, Frame, Message, Reason, Side},
    session::NewPeer,
};

use super::{Case, JSON_RPC, reply};

const GEMS: &str = "protocol = 'pitaya'\nlimits.message = '1MiB'
    route = [{ match = 'buy', when = { '/currency' = 'gems' }, rate = '1/h' }]";

fn call(method: &str, params: &str) -> String {
    format!(r#"{{"id":1,"method":"{method}","params":{params}}}"#)
}

fn pomelo(kind: u8, body: &[u8]) -> Vec<u8> {
    [&[kind], &(body.len() as u32).to_be_bytes()[1..], body].concat()
}

fn pomelo_request(flag: u8, id: u8, route: &str, body: &[u8]) -> Vec<u8> {
    pomelo(4, &[&[flag, id, route.len() as u8], route.as_bytes(), body].concat())
}

fn compressed_gems(padding: usize) -> Vec<u8> {
    compress_to_vec_zlib(format!(r#"{{"currency":"gems"{}}}"#, " ".repeat(padding)).as_bytes(), 1)
}

#[test]
fn a_login_with_two_secrets_names_no_player() {
    let settings = "player = { field = '/params/user' }
        route = [{ match = 'login', login = true, accepted = { '/result' = { present = true } } }]";
    for (params, has_player) in [
        (r#"{"user":"ann","User":"ann"}"#, true),
        (r#"{"user":"ann","User":"bob"}"#, false),
        (r#"{"user":"ann","u\u017fer":"bob"}"#, false),
    ] {
        let mut case = Case::new(&[JSON_RPC, settings].concat());
        case.client_says(&call("login", params));
        case.server_says(&reply(1));
        case.server_got(&["login"]);
        assert_eq!(case.session.player_id().is_some(), has_player, "{params}");
    }
}

#[test]
fn two_values_of_a_field_end_the_session_only_where_a_rule_reads_it() {
    let settings = "player = { query = 'token' }
        sequence = { field = '/params/seq', reply = ['/result/seq'] }
        resources = { gold = ['/result/gold'] }
        route = [
          { match = 'login', login = true, accepted = { '/result' = { present = true } } },
          { match = 'buy', when = { '/params/price/currency' = 'gems' }, rate = '1/h' },
          { match = 'spend', spends = { gold = '/params/gold' } },
          { match = 'trade', sequenced = true },
          { match = 'chat' },
          { match = '*', dedup = { by = 'field', field = '/params/key' } },
        ]";
    for (method, params) in [
        ("buy", r#"{"Price":{"currency":"gems"},"PRICE":{}}"#),
        ("buy", r#"{"price":{"currency":"gems"},"price":{}}"#),
        ("buy", r#"{"price":{"currency":"gems","currency":null}}"#),
        ("spend", r#"{"gold":1,"Gold":2}"#),
        ("trade", r#"{"seq":1,"Seq":2}"#),
        ("order", r#"{"key":1,"Key":2}"#),
    ] {
        let mut case = Case::new(&[JSON_RPC, settings].concat());
        case.client_says(&call("chat", params));
        case.server_says(&reply(1));
        case.client_says(&call(method, params));
        assert_eq!(case.session.reason(), Some(Reason::Malformed), "{params}");
        case.server_got(&["chat", "Close"]);
    }
}

#[test]
fn a_body_that_does_not_inflate_ends_the_session_only_where_a_rule_reads_it() {
    for (body, reason) in [
        ([compressed_gems(0), vec![0]].concat(), Reason::Malformed),
        (compressed_gems(1 << 20), Reason::MessageTooLarge),
    ] {
        let mut case = Case::new(GEMS);
        case.hear_bytes(Side::Client, &pomelo_request(0x10, 1, "chat", &body));
        case.hear_bytes(Side::Client, &pomelo_request(0x10, 2, "buy", &body));
        assert_eq!(case.session.reason(), Some(reason));
        case.server_got(&["chat", "Close"]);
    }
}

#[test]
fn a_record_in_a_form_that_only_the_server_reads_ends_the_session_where_a_rule_reads_it() {
    for definition in [&b"\xd4\x72\x00"[..], b"\xd5\x72\x40\x00"] {
        let mut case = Case::new(&GEMS.replace("pitaya", "colyseus"));
        for route in [&b"\xa4chat"[..], b"\xa3buy"] {
            let message = [b"\x0d", route, definition, b"\x91\xa8currency\xa4gems"].concat();
            case.hear_bytes(Side::Client, &message);
        }
        assert_eq!(case.session.reason(), Some(Reason::Malformed));
        case.server_got(&["chat", "Close"]);
    }
}

#[test]
fn bodies_that_inflate_a_lot_are_read_a_few_at_a_time() {
    let (mut case, body) = (Case::new(GEMS), compressed_gems(600_000));
    let requests: Vec<_> = (1..=6).flat_map(|id| pomelo_request(0x10, id, "buy", &body)).collect();
    case.hear_bytes(Side::Client, &requests);
    case.server_got(&["buy"]);
    assert_eq!((case.failures, case.session.wants_input(Side::Client)), (1, false));
    case.wait(1);
    assert_eq!((case.failures, case.session.wants_input(Side::Client)), (5, true));
}

#[test]
fn a_client_that_returns_with_its_login_is_read_in_the_held_sessions_variant() {
    let mut case = Case::new(
        "protocol = 'pomelo'\nplayer = { field = '/token' }\nsolo_hold = true
        route = [
          { match = 'login', login = true, accepted = { '/code' = 200 } },
          { match = 'buy', timeout = '1s' },
        ]",
    );
    let login = pomelo_request(0, 1, "login", br#"{"token":"secret"}"#);
    case.hear_bytes(Side::Client, &pomelo(1, b"{}"));
    case.hear_bytes(Side::Server, &pomelo(1, br#"{"code":200,"sys":{"serializer":"json"}}"#));
    case.hear_bytes(Side::Client, &[pomelo(2, b""), login.clone()].concat());
    case.session.handle_session_not_found(case.now);
    case.catch_up();
    case.hear_bytes(Side::Server, &pomelo(4, b"\x04\x01{\"code\":200}"));
    case.hear(Side::Client, Frame::Close(Close::Abrupt));
    case.forget_sent();

    let returned = case.session.handle_return(Some(Message::binary(login)), case.now);
    assert_eq!(returned, NewPeer::Attached);
    case.hear_bytes(Side::Client, &pomelo_request(0, 2, "buy", b"{}"));
    case.wait(2);
    case.client_got(&["200", "PIT-500"]);
}

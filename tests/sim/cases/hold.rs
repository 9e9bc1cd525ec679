//! Sessions that outlive one side's connection.

use tideover::{
    message::{Close, Frame, Opening, Side},
    session::NewPeer,
};

use super::{Case, JSON_RPC, reply, request, rules};

#[test]
fn what_a_lost_connection_left_waiting_is_not_the_next_ones() {
    let settings = "player = { query = 'token' }\nsolo_hold = true\nlimits = { pending = 1 }";
    let mut case = Case::new(&[JSON_RPC, settings].concat());
    case.client_says(&request(1, "first"));
    case.client_says(&request(2, "paused"));
    case.hear(Side::Client, Frame::Close(Close::Abrupt));
    assert_eq!(case.session.handle_return(None, case.now), NewPeer::Attached);
    case.server_says(&reply(1));
    case.server_got(&["first"]);
    case.client_got(&[]);
}

#[test]
fn the_reply_to_a_kept_request_that_timed_out_during_a_restart_is_not_delivered() {
    let settings = "player = { query = 'token' }\nreconnect = true\nserver_envelopes = {}
        route = [{ match = 'save', timeout = '1ms', durable = '1h' }]";
    let mut case = Case::new(&[JSON_RPC, settings].concat());
    case.client_says(&request(1, "save"));
    case.hear(Side::Server, Frame::Close(Close::Abrupt));
    case.wait(1);
    let resent: serde_json::Value = serde_json::from_str(&case.sent.server[1]).unwrap();
    case.server_says(&reply(resent["payload"]["id"].as_u64().unwrap() as u32));
    case.client_got(&["timeout"]);
}

#[test]
fn a_resent_batch_gives_no_second_answer_to_a_member_that_timed_out() {
    let settings = "reconnect = true\nserver_envelopes = {}
        route = [{ match = 'hasty', timeout = '1ms' }]";
    let mut case = Case::new(&[JSON_RPC, settings].concat());
    case.client_says(&format!("[{},{}]", request(1, "hasty"), request(2, "patient")));
    case.hear(Side::Server, Frame::Close(Close::Abrupt));
    case.wait(1);
    case.server_says(&format!("[{},{}]", reply(1), reply(2)));
    case.client_got(&["timeout", &format!("[{}]", reply(2))]);
}

#[test]
fn a_login_that_is_sent_while_the_server_is_away_times_out() {
    let settings = "reconnect = true\ntimeout = '1s'
        route = [{ match = 'login', login = true, accepted = { '/result' = { present = true } } }]";
    let mut case = Case::new(&[JSON_RPC, settings].concat());
    case.client_says(&request(1, "login"));
    case.server_says(&reply(1));
    case.hear(Side::Server, Frame::Close(Close::Abrupt));
    case.client_says(&request(2, "login"));
    case.wait(2);
    case.client_got(&[&reply(1), "not_executed"]);
}

#[test]
fn a_session_whose_server_has_ended_its_stream_is_not_held() {
    let settings = r#"protocol = { preset = 'json-rpc', delimiter = "\n" }
        player = { field = '/token' }
        solo_hold = true
        route = [{ match = 'login', login = true, accepted = { '/result' = { present = true } } }]"#;
    let mut case = Case::start(rules(settings), &Opening::Stream, None);
    case.client_says("{\"id\":1,\"method\":\"login\",\"token\":\"ann\"}\n");
    case.session.handle_session_not_found(case.now);
    case.server_got(&["login"]);
    case.server_says(&(reply(1) + "\n"));
    assert!(case.session.player_id().is_some());
    case.hear(Side::Server, Frame::HalfClose);
    case.hear(Side::Client, Frame::HalfClose);
    assert!(Side::BOTH.into_iter().all(|side| case.session.is_done(side)));
}

#[test]
fn a_handshake_that_was_never_acked_reaches_a_restarted_server_once() {
    let settings = "reconnect = true\nserver_envelopes = { first = '5s' }
        [proxy.protocol]
        preset = 'json-rpc'
        messages = [{ kind = 'handshake', when = { '/hello' = 1 } }]";
    let mut case = Case::new(settings);
    case.client_says(r#"{"hello":1}"#);
    case.server_got(&["hello"]);
    case.hear(Side::Server, Frame::Close(Close::Abrupt));
    case.wait(1);
    case.server_got(&["hello"]);
}

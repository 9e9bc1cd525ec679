//! Rates, the limit of pending requests, and ids that must last.

use tideover::message::Side;

use super::{Case, JSON_RPC, reply, request, rules};

#[test]
fn a_route_keeps_its_tokens_when_a_reload_moves_it() {
    let [chat, buy] = ["chat", "buy"].map(|name| format!("{{ match = '{name}', rate = '1/min' }}"));
    let mut case = Case::new(&format!("{JSON_RPC}route = [{chat}, {buy}]"));
    case.client_says(&request(1, "chat"));
    case.session.set_rules(rules(&format!("{JSON_RPC}route = [{buy}, {chat}]")));
    case.client_says(&request(2, "chat"));
    case.client_says(&request(3, "buy"));
    case.server_got(&["chat", "buy"]);
    case.client_got(&["rate_limited"]);
}

#[test]
fn requests_that_the_server_never_answers_do_not_stall_a_session() {
    let mut case = Case::new(JSON_RPC);
    for second in 0..60 {
        for id in second * 200..(second + 1) * 200 {
            assert!(case.session.wants_input(Side::Client));
            case.client_says(&request(id, "move"));
            case.server_got(&["move"]);
        }
        case.wait(1);
    }
    assert_eq!(case.session.reason(), None);
    assert_eq!((case.sent.client.len(), case.failures), (0, 0));
    case.server_says(&reply(0));
    case.client_got(&[&reply(0)]);
}

#[test]
fn requests_with_a_timeout_that_fill_a_session_each_get_an_error() {
    let mut case = Case::new(&[JSON_RPC, "timeout = '60s'\nlimits = { pending = 100 }"].concat());
    for second in 0..60 {
        for id in second * 5..(second + 1) * 5 {
            case.client_says(&request(id, "move"));
            case.server_got(&["move"]);
        }
        case.wait(1);
    }
    assert_eq!(case.sent.client.len() + case.session.pending_requests(), 60 * 5);
}

#[test]
fn by_default_only_a_request_whose_reply_a_rule_needs_times_out() {
    let routes =
        "route = [{ match = 'buy', dedup = { by = 'content' } }, { match = 'poll', rate = '9/s' }]";
    let settings = [JSON_RPC, routes].concat();
    for mut case in [Case::new(&settings), Case::edge(&settings)] {
        for (id, method) in [(1, "wait"), (2, "poll"), (3, "buy")] {
            case.client_says(&request(id, method));
        }
        case.wait(3600);
        case.server_says(&reply(1));
        case.server_says(&reply(2));
        case.client_got(&[r#""id":3,"error""#, &reply(1), &reply(2)]);
    }
}

#[test]
fn the_late_reply_to_a_forgotten_request_is_not_the_next_ones_with_its_id() {
    let mut case = Case::new(&[JSON_RPC, "timeout = '1s'\nlimits = { pending = 1 }"].concat());
    for id in [1, 2] {
        case.client_says(&request(id, "slow"));
        case.wait(1);
    }
    case.client_says(&request(1, "next"));
    case.server_says(&reply(1));
    case.client_got(&["timeout"; 2]);
}

#[test]
fn an_edge_leaves_a_repeat_its_id_where_the_origin_tells_duplicates_by_it() {
    let route = "route = [{ match = 'buy', timeout = '2s', dedup = { by = 'id' } }]";
    let mut case = Case::edge(&[JSON_RPC, route].concat());
    case.client_says(&request(7, "buy"));
    case.wait(4);
    case.client_got(&["timeout"]);
    case.client_says(&request(7, "buy"));
    case.server_says(&reply(7));
    case.server_got(&[&request(7, "buy"), &request(7, "buy")]);
    case.server_says(&reply(7));
    case.client_got(&[&reply(7)]);
}

//! `dedup` by content with no `window`, in a session's own cache: which equal request is a retry.

use std::time::Duration;

use tideover::message::{PeerEvent, Side};

use super::{Case, JSON_RPC, reply, request};

const BUY: &str = "route = [{ match = 'buy', timeout = '10s', dedup = { by = 'content' } }]";

fn shop() -> Case {
    Case::new(&format!("{JSON_RPC}{BUY}"))
}

/// The request reaches the server, which answers it after `seconds`.
#[track_caller]
fn assert_runs(case: &mut Case, id: u32, seconds: u64) {
    case.client_says(&request(id, "buy"));
    case.server_got(&["buy"]);
    case.wait(seconds);
    case.server_says(&reply(id));
    case.client_got(&[&format!(r#""id":{id}"#)]);
}

#[track_caller]
fn assert_replayed(case: &mut Case, id: u32) {
    case.client_says(&request(id, "buy"));
    case.server_got(&[]);
    case.client_got(&[&reply(id)]);
}

#[test]
fn a_double_tap_runs_once_and_ten_potions_run_ten_times() {
    let mut case = shop();
    for potion in 0..10 {
        assert_runs(&mut case, 2 * potion, 0);
        case.now += Duration::from_millis(150);
        assert_replayed(&mut case, 2 * potion + 1);
        case.now += Duration::from_millis(550);
    }
    case.wait(30);
    assert_runs(&mut case, 20, 0);
}

#[test]
fn a_slow_reply_or_an_error_is_kept_until_a_retry_has_got_it() {
    for (server_takes, retry_after) in [(3, 5), (6, 30), (15, 200)] {
        let mut case = shop();
        assert_runs(&mut case, 1, server_takes);
        case.wait(retry_after);
        assert_replayed(&mut case, 2);
        case.wait(1);
        assert_runs(&mut case, 3, 0);
    }
}

#[test]
fn a_reply_that_nobody_asks_for_again_is_forgotten_after_minutes() {
    let mut case = shop();
    assert_runs(&mut case, 1, 3);
    case.wait(302);
    assert_eq!(case.session.buffered_bytes(), 0);
    assert_runs(&mut case, 2, 0);
}

fn outage(case: &mut Case, seconds: u64) {
    case.session.handle_event(Side::Client, PeerEvent::Away, case.now);
    case.wait(seconds);
    case.session.handle_event(Side::Client, PeerEvent::Back, case.now);
}

#[test]
fn a_reply_or_a_request_that_waited_in_an_outage_was_given_up_on() {
    let mut case = shop();
    assert_runs(&mut case, 1, 0);
    outage(&mut case, 5);
    assert_replayed(&mut case, 2);

    case.wait(3);
    outage(&mut case, 5);
    assert_runs(&mut case, 3, 0);
    case.wait(30);
    assert_replayed(&mut case, 4);
}

#[test]
fn a_request_that_is_never_answered_may_have_run() {
    let mut case = shop();
    case.client_says(&request(1, "buy"));
    case.server_got(&["buy"]);
    case.wait(400);
    case.client_says(&request(2, "buy"));
    case.server_got(&[]);
    case.client_got(&["timeout", "unknown"]);
}

#[test]
fn ignored_fields_and_the_order_of_keys_make_no_difference_in_a_large_request() {
    let route = "route = [{ match = 'buy', dedup = { by = 'content', ignore = '/params/try' } }]";
    let (mut case, note) = (Case::new(&format!("{JSON_RPC}{route}")), "x".repeat(10_000));
    for params in [format!(r#""a":1,"b":"{note}""#), format!(r#""try":2, "b":"{note}","a":1"#)] {
        case.client_says(&format!(r#"{{"id":1,"method":"buy","params":{{{params}}}}}"#));
    }
    case.client_says(r#"{"id":2,"method":"buy","params":{"try":2}}"#);
    case.server_got(&[&note, "try"]);
}

#[test]
fn requests_over_their_rate_claim_nothing_in_the_store() {
    let route = "route = [{ match = 'buy*', rate = '1/h', dedup = { by = 'content' } }]";
    let mut case = Case::new(&format!("{JSON_RPC}player = {{ query = 'token' }}\n{route}"));
    for id in 0..100 {
        case.client_says(&request(id, &format!("buy{id}")));
    }
    case.server_got(&["buy0"]);
    case.client_got(&[r#""reason":"rate_limited","outcome":"not_executed""#; 99]);
    assert_eq!(case.claims, 1);
}

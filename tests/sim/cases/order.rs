//! Protocols whose replies carry no id.

use tideover::message::{Close, Frame, Side};

use super::Case;

const DEDUP: &str =
    "route = [{ match = 'Buy', timeout = '2s', dedup = { by = 'content', window = '1h' } }]";
const PROTOCOL: &str = r#"
    [proxy.protocol]
    body = 'json'
    route = '/*'
    replies = { Buy = 'Sold' }
    error = '{"{reply_route}":"{reason} {outcome}"}'
    messages = [{ kind = 'request', from = 'client' }, { kind = 'reply', from = 'server' }]
"#;

impl Case {
    fn shop(settings: &str) -> Self {
        Self::new(&[settings, PROTOCOL].concat())
    }

    fn buy(&mut self, item: &str) {
        self.client_says(&format!(r#"{{"Buy":"{item}"}}"#));
    }

    fn sell(&mut self, item: &str) {
        self.server_says(&format!(r#"{{"Sold":"{item}"}}"#));
    }
}

#[test]
fn the_reply_after_an_ignored_request_is_not_replayed_as_its_own() {
    let mut case = Case::shop(DEDUP);
    case.buy("ignored");
    case.wait(1);
    case.buy("sword");
    case.wait(1);
    case.sell("sword");
    case.buy("ignored");
    case.wait(70);
    case.buy("ignored");
    case.server_got(&["ignored", "sword"]);
    case.client_got(&["unknown"; 4]);
}

#[test]
fn replies_are_replayed_once_the_server_has_answered_all() {
    let mut case = Case::shop(DEDUP);
    ["sword", "shield", "sword"].into_iter().for_each(|item| case.buy(item));
    ["sword", "shield"].into_iter().for_each(|item| case.sell(item));
    case.buy("sword");
    case.server_got(&["sword", "shield"]);
    case.client_got(&["sword", "shield", "sword", "sword"]);
}

#[test]
fn a_cached_reply_does_not_overtake_an_earlier_requests() {
    let mut case = Case::shop(DEDUP);
    case.buy("sword");
    case.sell("sword");
    ["shield", "sword"].into_iter().for_each(|item| case.buy(item));
    case.sell("shield");
    case.client_got(&["sword", "shield", "sword"]);
}

#[test]
fn no_request_is_written_once_a_reply_may_have_gone_to_the_wrong_one() {
    let mut case = Case::shop(DEDUP);
    case.buy("ignored");
    case.wait(3);
    ["helmet", "shield"].into_iter().for_each(|item| case.buy(item));
    ["helmet", "shield"].into_iter().for_each(|item| case.sell(item));
    case.wait(3);
    case.buy("sword");
    case.server_got(&["ignored", "helmet", "shield"]);
    case.client_got(&["timeout", "timeout", "timeout", "busy not_executed"]);

    case.wait(60);
    case.buy("sword");
    case.sell("sword");
    case.client_got(&["sword"]);
}

#[test]
fn replies_follow_the_order_in_which_requests_were_written() {
    let route = "route = [{ match = 'Buy', idempotent = true, durable = '1h' }]";
    let mut case =
        Case::shop(&format!("player = {{ query = 'token' }}\nreconnect = true\n{route}"));
    case.buy("kept");
    case.hear(Side::Server, Frame::Close(Close::Abrupt));
    case.buy("sword");
    case.wait(1);
    case.server_got(&["kept", "kept", "sword"]);
    ["kept", "sword"].into_iter().for_each(|item| case.sell(item));
    case.client_got(&["unknown", "sword"]);
}

#[test]
fn requests_behind_one_that_is_merely_late_get_their_own_replies() {
    let mut case = Case::shop(DEDUP);
    case.buy("late");
    case.wait(3);
    ["sword", "shield"].into_iter().for_each(|item| case.buy(item));
    ["late", "sword", "shield"].into_iter().for_each(|item| case.sell(item));
    case.client_got(&["timeout", "sword", "shield"]);
}

#[test]
fn a_duplicate_that_awaits_its_proof_does_not_stop_the_server() {
    let mut case = Case::shop(&format!("limits = {{ buffer = '8KiB' }}\n{DEDUP}"));
    [0].into_iter().chain(0..30).for_each(|item| case.buy(&item.to_string()));
    for _ in 0..30 {
        assert!(case.session.wants_input(Side::Server));
        case.sell(&"x".repeat(1000));
    }
    assert_eq!(case.sent.client.iter().filter(|answer| answer.contains("xxx")).count(), 30);
    assert_eq!(case.sent.client.len(), 31);
}

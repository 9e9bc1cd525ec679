//! Runs requests, and decides when their replies leave.

use std::time::{Duration, Instant};

use rand::RngExt;

use super::{Connection, Reply, Server};
use crate::promises::{
    features::TIMEOUT,
    judge::Judge,
    words::{self, ITEMS, Method, Params, Success, TRY_AGAIN, json},
};

impl Server {
    pub(super) fn serve(
        &mut self,
        connection: &mut Connection,
        text: &str,
        judge: &mut Judge,
        now: Instant,
    ) {
        let (mut answers, mut requests) = (Vec::new(), Vec::new());
        let mut due = now + self.delay();
        let mut is_lost = self.features.loses_replies && self.slips(0.03);
        for words in words::read(text) {
            if let Some(n) = words.n {
                return judge.streams.receive(n, text, connection.account);
            }
            let Some((method, params)) = words.method.zip(words.params) else { continue };
            let head = match words.id {
                Some(id) => format!(r#""id":{id}"#),
                None => format!(r#""method":"{method:?}""#),
            };
            // Only their order ties replies with no id to their requests.
            let ahead = connection.replies.iter().filter(|_| !self.features.has_ids);
            due =
                ahead.filter(|it| it.requests[0].0 == method).fold(due, |due, it| due.max(it.due));
            let result = match method {
                Method::Login => self.log_in(connection, params, judge),
                _ => self.run(connection, method, params, judge, now),
            };
            if let Some(Success { run, .. }) =
                result.filter(|_| method == Method::Watch && words.id.is_some())
            {
                for item in 1..=ITEMS {
                    let text = format!(r#"{{{head},"item":[{run},{item}]}}"#);
                    connection.replies.push(Reply { due, text, requests: Vec::new() });
                    due += self.delay();
                }
            }
            is_lost &= !matches!(method, Method::Login | Method::Watch);
            if !matches!(method, Method::Gift | Method::Note) {
                requests.push((method, result.map(|it| judge.wish(it.account, params.wish).made)));
                answers.push(match result {
                    Some(result) => format!(r#"{{{head},"result":{}}}"#, json(result)),
                    None => format!(r#"{{{head},"error":{{"code":{TRY_AGAIN}}}}}"#),
                });
            }
        }
        if !(answers.is_empty() || is_lost) {
            let is_batch = text.starts_with('[');
            let text =
                if is_batch { format!("[{}]", answers.join(",")) } else { answers.remove(0) };
            connection.replies.push(Reply { due, text, requests });
        }
    }

    fn delay(&mut self) -> Duration {
        let range = if self.slips(0.12) { 1000..5000 } else { 0..50 };
        Duration::from_millis(self.rng.random_range(range))
    }

    fn log_in(
        &mut self,
        connection: &mut Connection,
        params: Params,
        judge: &mut Judge,
    ) -> Option<Success> {
        let account = params.account.unwrap();
        assert!(!connection.logins.contains(&params.wish), "promise 2: a login came twice");
        assert_eq!(connection.is_greeted, self.features.has_handshake, "a login came first");
        connection.logins.push(params.wish);
        judge.wish(account, params.wish).arrivals += 1;
        if connection.account.is_none() && self.slips(0.05) {
            return None;
        }
        connection.account = Some(account);
        let streams = [Method::News, Method::Spot, Method::Glow];
        connection.pushes.get_or_insert_with(|| streams.map(|it| judge.streams.open(it, account)));
        let diamonds = *self.diamonds.entry(account).or_insert(1000);
        Some(Success { account, diamonds, ..Success::default() })
    }

    fn run(
        &mut self,
        connection: &Connection,
        method: Method,
        Params { wish, price, seq, account: sender, .. }: Params,
        judge: &mut Judge,
        now: Instant,
    ) -> Option<Success> {
        let account = connection.account?;
        let is_its_own =
            sender.is_none_or(|it| it == account) && judge.wish(account, wish).method == method;
        assert!(is_its_own, "promise 5: {account}'s session carried another's {method:?} {wish}");
        let is_numbered =
            method == Method::Battle && self.features.has_player && self.features.server_issues;
        assert_eq!(seq.is_some(), is_numbered, "only the sidecar's own numbers are stripped");
        judge.wish(account, wish).arrivals += 1;
        if method == Method::Buy && self.slips(0.1) {
            return None;
        }
        let is_in_flight = |&(other, made): &(Method, Option<Instant>)| {
            other == Method::Spend && made.is_some_and(|made| now < made + TIMEOUT)
        };
        // A NACK of a copy ends a spend whose original is still running.
        if method == Method::Spend && !self.features.server_envelopes {
            let mut running = connection.replies.iter().flat_map(|reply| &reply.requests);
            assert!(!running.any(is_in_flight), "{account} has two spends in flight");
        }
        let diamonds = self.diamonds.get_mut(&account).unwrap();
        *diamonds -= u64::from(method == Method::Spend);
        Some(Success { account, price, diamonds: *diamonds, run: judge.run(account, wish, now) })
    }
}

//! What the players meant and what the server did, and the promises between the two.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use tideover::{
    message::{Failure, Outcome},
    session::{Report, Verdict},
};

use super::{
    features::{CHAT_INTERVAL, Features, TAP_WINDOW},
    streams::Streams,
    words::{Details, Method, Success},
};

/// How long after the server's answer to a login a slow store may begin the new epoch.
const EPOCH_LAG: Duration = Duration::from_secs(1);

pub struct Judge {
    pub streams: Streams,
    /// What has happened at least once.
    pub events: BTreeSet<&'static str>,
    features: Features,
    accounts: BTreeMap<usize, Account>,
    /// `unknown` errors that a sidecar has reported and no client has heard, by route and reason.
    reported: BTreeMap<(String, String), usize>,
    runs: u64,
}

#[derive(Default)]
struct Account {
    wishes: Vec<Wish>,
    /// When the server sent the answers that accept its logins.
    logins: Vec<Instant>,
    /// An edge's outages earn tokens for all of a player's devices.
    has_edge: bool,
    /// When the last chat that passed was sent.
    last_chat: Option<Instant>,
}

/// One thing that a player wants done, however many requests it takes.
pub struct Wish {
    pub method: Method,
    pub made: Instant,
    pub copies: usize,
    pub arrivals: usize,
    /// A store has held it, so it must reach the server.
    pub is_kept: bool,
    /// It draws on its player's bucket, which no return to a held session fills.
    is_metered: bool,
    /// Copies that were answered `not_executed`.
    refused: usize,
    runs: Vec<(u64, Instant)>,
}

impl Judge {
    pub fn new(features: Features) -> Self {
        let (events, accounts, reported) = Default::default();
        Self { streams: Streams::new(features), events, features, accounts, reported, runs: 0 }
    }

    pub fn make_wish(
        &mut self,
        account: usize,
        method: Method,
        is_paired: bool,
        made: Instant,
    ) -> usize {
        let Account { wishes, has_edge, .. } = self.accounts.entry(account).or_default();
        *has_edge |= is_paired;
        wishes.push(Wish {
            method,
            made,
            copies: 0,
            arrivals: 0,
            is_kept: false,
            is_metered: self.features.has_player && !self.features.solo_hold,
            refused: 0,
            runs: Vec::new(),
        });
        wishes.len() - 1
    }

    pub fn wish(&mut self, account: usize, number: usize) -> &mut Wish {
        let wish = self.accounts.get_mut(&account).and_then(|it| it.wishes.get_mut(number));
        wish.unwrap_or_else(|| panic!("promise 5: {account} never wished for {number}"))
    }

    pub fn log_in(&mut self, account: usize, answered: Instant) {
        self.accounts.entry(account).or_default().logins.push(answered);
    }

    /// Rate buckets die with the origin.
    pub fn forget_rates(&mut self) {
        for account in self.accounts.values_mut() {
            account.last_chat = None;
            account.wishes.iter_mut().for_each(|wish| wish.is_metered = false);
        }
    }

    /// Gives the run a number, which its reply carries.
    pub fn run(&mut self, account: usize, number: usize, now: Instant) -> u64 {
        self.runs += 1;
        let Account { wishes, logins, has_edge, last_chat } =
            self.accounts.get_mut(&account).unwrap();
        let Wish { method, made, runs, is_metered, .. } = &mut wishes[number];
        let may_run = |&(_, last): &(u64, Instant)| match method {
            Method::Look => true,
            Method::Save | Method::Note => {
                self.features.is_durable() && !self.features.server_envelopes
            }
            Method::Tap => !self.features.client_envelopes && now >= last + TAP_WINDOW,
            // Once in each epoch.
            Method::Battle if self.features.server_issues => {
                runs.len() <= logins.iter().filter(|&&at| at + EPOCH_LAG >= *made).count()
            }
            _ => false,
        };
        assert!(
            runs.last().is_none_or(may_run),
            "promise 2: {account}'s {method:?} {number} ran twice"
        );
        runs.push((self.runs, now));
        if *method == Method::Chat && *is_metered && !*has_edge {
            let earliest = last_chat.replace(*made).map(|last| last.min(*made) + CHAT_INTERVAL);
            assert!(earliest.is_none_or(|it| it <= now), "{account}'s chat {number} beat its rate");
        }
        self.runs
    }

    pub fn hear_success(&mut self, account: usize, number: usize, price: u64, result: Success) {
        assert!(result.account == account, "promise 5: {account} got {result:?}");
        assert!(result.price == price, "promise 1: {account} offered {price} and got {result:?}");
        self.check_run(account, number, result.run);
    }

    pub fn check_run(&mut self, account: usize, number: usize, run: u64) {
        let Wish { method, runs, .. } = self.wish(account, number);
        let is_its_own = runs.iter().any(|(own, _)| *own == run);
        assert!(
            is_its_own,
            "promise 1: {account}'s {method:?} {number} got the reply of run {run}"
        );
    }

    /// `sent` is when the client sent the copy that this error answers.
    pub fn hear_error(
        &mut self,
        account: usize,
        number: usize,
        (sent, now): (Instant, Instant),
        error: &Details,
    ) {
        let features = self.features;
        let wish = self.wish(account, number);
        if error.outcome == "not_executed" {
            wish.refused += 1;
            let may_run_anew = match wish.method {
                // Its record may have expired by the time that the sidecar read it.
                Method::Tap => wish.runs.iter().all(|(_, at)| now >= *at + TAP_WINDOW),
                Method::Battle => features.server_issues,
                _ => error.reason == "conflict",
            };
            let had_run = wish.runs.iter().any(|(_, at)| *at < sent);
            assert!(
                !had_run || may_run_anew,
                "promise 1: {account}'s {:?} {number} had run when a copy heard {error:?}",
                wish.method
            );
            return;
        }
        let key = (format!("{:?}", wish.method), error.reason.to_owned());
        let unheard = self.reported.get_mut(&key).filter(|count| **count > 0);
        *unheard.unwrap_or_else(|| panic!("{key:?} ended unknown with no report")) -= 1;
    }

    pub fn take_report(&mut self, report: &Report) {
        self.events.insert(report.verdict.label());
        let Verdict::Failed(Failure { cause, outcome }) = report.verdict else { return };
        match &report.address {
            Some(to) if outcome == Outcome::Unknown => {
                let route = String::from_utf8_lossy(to.route()).into_owned();
                *self.reported.entry((route, cause.label().to_owned())).or_default() += 1;
            }
            None if report.route.position().is_none() => self.streams.excuse_a_move(),
            _ => {}
        }
    }

    pub fn check_wishes(&self) {
        for (account, Account { wishes, .. }) in &self.accounts {
            for (number, wish) in wishes.iter().enumerate() {
                let Wish { method, copies, refused, arrivals, is_kept, .. } = *wish;
                let name = format_args!("{account}'s {method:?} {number}");
                assert!(refused < copies || arrivals == 0, "promise 1: {name} was executed");
                assert!(!is_kept || arrivals > 0, "promise 3: {name} was kept and never sent");
            }
        }
    }
}

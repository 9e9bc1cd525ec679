//! HTTP keys and `dedup` in virtual time: several players who double-tap, hang up and retry, a
//! server that fails, and a store that is down or whose sidecar dies.
//!
//! The rules are the product's. This file stands in for the tasks that carry out their steps.

mod store;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Mutex,
    time::{Duration, Instant},
};

use ::http::{HeaderMap, Request, StatusCode, request::Parts};
use rand::{RngExt, SeedableRng, rngs::SmallRng, seq::IndexedRandom};
use tideover::{
    config::{Config, Proxy},
    message::{CLIENT_TIMEOUT, Cause, Claim, ClaimResult, Digest, Outcome, Settlement},
    rules::{
        Admission, ConnectionEnd, Decision, Deliveries, Guards, Players, RateCheck, Step,
        http::{HttpRequest, RecentKeys, did_not_happen},
    },
};

use self::store::Store;
use crate::{for_each_seed, seeds::tell};

const PLAYERS: usize = 4;
const PURCHASES: usize = 25;
const MAX_TRIES: usize = 6;
const ROUTES: &str = "route = [
    { match = 'POST /key', rate = '1/2s', release = { '/code' = 7 } },
    { match = 'POST /field', dedup = { by = 'field', field = '/order', window = '1h', ignore = '/try' } },
    { match = 'POST /content', rate = '1/s', dedup = { by = 'content', ignore = 'try' } },
]";

/// How all players of one game say who they are.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Credentials {
    /// In a header or in the query, both of which `player` names.
    Player,
    Cookie,
    /// One `Authorization` for the whole game, and a header of the game's own.
    SharedToken,
    /// Only a header of the game's own, so that only a UUID protects a request.
    CustomHeader,
}

#[derive(Clone, Copy)]
struct Purchase {
    player: usize,
    /// Every player counts alike, and makes its keys from this number.
    number: usize,
    path: &'static str,
    has_uuid: bool,
    is_double_tap: bool,
    tries: usize,
    open_copies: usize,
    runs: usize,
    is_confirmed: bool,
}

/// One request, on a connection of its own.
struct Exchange {
    purchase: usize,
    head: Parts,
    asked: Instant,
    admission: Admission,
    awaiting_delivery: Vec<Claim>,
    is_conclusive: bool,
    has_written: bool,
    /// Whether its client still waits.
    is_awaited: bool,
    hangs_up: bool,
}

enum Event {
    Buy { player: usize, number: usize },
    Send { purchase: usize },
    Step { exchange: usize, step: Step },
    ServerAnswers { exchange: usize },
    ClientGivesUp { exchange: usize },
    Crash,
}

struct World {
    rng: SmallRng,
    now: Instant,
    events: BTreeMap<(Instant, u64), Event>,
    serial: u64,
    credentials: Credentials,
    proxy: Proxy,
    players: Players,
    recent_keys: RecentKeys,
    store: Store,
    purchases: Vec<Purchase>,
    exchanges: Vec<Exchange>,
    seen: BTreeSet<&'static str>,
}

#[test]
fn each_purchase_runs_once_and_only_its_player_hears_of_it() {
    let seen = Mutex::new(BTreeSet::new());
    for_each_seed(100, |seed| {
        let events = World::new(seed).run();
        seen.lock().unwrap().extend(events);
    });
    let expected =
        ["ran", "replayed", "waited", "released", "rate_limited", "store_unavailable", "crash"];
    let seen = seen.into_inner().unwrap();
    assert!(*crate::seeds::IS_REPLAY || expected.iter().all(|it| seen.contains(it)), "{seen:?}");
}

#[test]
#[should_panic(expected = "promise")]
fn a_store_that_forgets_is_caught() {
    let mut world = World::new(0);
    world.store.forgets = true;
    world.run();
}

impl World {
    fn new(seed: u64) -> Self {
        use Credentials::*;
        let credentials = [Player, Cookie, SharedToken, CustomHeader][seed as usize % 4];
        let player = "player = [{ header = 'Authorization' }, { query = 'token' }]";
        let text = format!(
            "[[proxy]]\nlisten = 'http://127.0.0.1:1'\nupstream = 'http://127.0.0.1:2'\n{}\n{ROUTES}",
            if credentials == Player { player } else { "" }
        );
        let now = Instant::now();
        Self {
            rng: SmallRng::seed_from_u64(seed),
            now,
            events: BTreeMap::new(),
            serial: 0,
            credentials,
            proxy: Config::parse(&text, "sim.toml").unwrap().proxies.remove(0),
            players: Players::default(),
            recent_keys: RecentKeys::default(),
            store: Store::new(now),
            purchases: Vec::new(),
            exchanges: Vec::new(),
            seen: BTreeSet::new(),
        }
    }

    fn run(mut self) -> BTreeSet<&'static str> {
        for player in 0..PLAYERS {
            self.after(0..1000, Event::Buy { player, number: 0 });
        }
        self.after(0..200_000, Event::Crash);
        while let Some(((time, _), event)) = self.events.pop_first() {
            self.now = time;
            match event {
                Event::Buy { player, number } => self.buy(player, number),
                Event::Send { purchase } => self.send(purchase),
                Event::Step { exchange, step } => self.step(exchange, step),
                Event::ServerAnswers { exchange } => self.server_answers(exchange),
                Event::ClientGivesUp { exchange } => self.close(exchange),
                Event::Crash => self.crash(),
            }
        }
        assert_eq!(self.purchases.len(), PLAYERS * PURCHASES);
        assert!(!self.store.has_running_claims(), "a claim was never settled");
        self.seen
    }

    fn after(&mut self, millis: std::ops::Range<u64>, event: Event) {
        self.serial += 1;
        let time = self.now + Duration::from_millis(self.rng.random_range(millis));
        self.events.insert((time, self.serial), event);
    }

    fn buy(&mut self, player: usize, number: usize) {
        let (purchase, is_double_tap) = (self.purchases.len(), self.rng.random_bool(0.3));
        self.purchases.push(Purchase {
            player,
            number,
            path: ["/key", "/field", "/content"].choose(&mut self.rng).unwrap(),
            has_uuid: number.is_multiple_of(2),
            is_double_tap,
            tries: 0,
            open_copies: 1 + usize::from(is_double_tap),
            runs: 0,
            is_confirmed: false,
        });
        self.send(purchase);
        if is_double_tap {
            self.after(1..150, Event::Send { purchase });
        }
    }

    /// Builds the request anew for each try, as a library does.
    fn request(&mut self, purchase: Purchase) -> (Parts, String) {
        let Purchase { player, number, path, tries, .. } = purchase;
        let key = match purchase.has_uuid {
            true => format!("8e03978e-40d5-43e8-bc93-{number:012}"),
            false => number.to_string(),
        };
        let mut fields = vec![r#""item":"potion""#.to_owned(), r#""count":1"#.to_owned()];
        let mut query = vec!["shop=1".to_owned(), "page=2".to_owned()];
        let mut request = Request::post("/").header("traceparent", self.serial);
        match path {
            "/key" => request = request.header("idempotency-key", key),
            "/field" => fields.extend([format!(r#""order":"{key}""#), format!(r#""try":{tries}"#)]),
            _ => query.push(format!("try={tries}")),
        }
        request = match self.credentials {
            Credentials::Player if player.is_multiple_of(2) => {
                request.header("authorization", format!("Bearer {player}")).header("x-nonce", tries)
            }
            Credentials::Player => {
                query.push(format!("token={player}"));
                request
            }
            Credentials::Cookie => request.header("cookie", format!("lang=en; p={player}")),
            Credentials::SharedToken => {
                request.header("authorization", "Bearer game").header("x-role-id", player)
            }
            Credentials::CustomHeader => request.header("x-auth-token", player),
        };
        fields.rotate_left(tries % 2);
        query.rotate_left(tries % 2);
        let head = request.uri(format!("{path}?{}", query.join("&"))).body(()).unwrap();
        (head.into_parts().0, format!("{{{}}}", fields.join(",")))
    }

    fn rules<'a>(&'a self, head: &'a Parts) -> HttpRequest<'a> {
        let route = self.proxy.http.get(self.proxy.http.find(&head.method, head.uri.path())).1;
        let target = head.uri.path_and_query().unwrap();
        let identity = self.proxy.rules.player.as_ref();
        let player = identity.and_then(|it| it.identify(target, &head.headers));
        HttpRequest { scope: Digest::of(["sim"]), route, head, player, identity }
    }

    fn send(&mut self, purchase: usize) {
        self.purchases[purchase].tries += 1;
        let (head, body) = self.request(self.purchases[purchase]);
        let rules = self.rules(&head);
        let records = rules.records(Some(body.as_bytes()), &self.recent_keys);
        assert_eq!(!records.names.is_empty(), self.is_protected(purchase));
        assert!(!records.names.is_empty() || !records.gaps.is_empty(), "nobody was told");
        let rate = rules.route.rate.map(|limit| {
            let (identity, target) = (&self.proxy.rules.player, head.uri.path_and_query().unwrap());
            let presented = identity.as_ref().and_then(|it| it.presented(target, &head.headers));
            let address = [10, 0, 0, self.purchases[purchase].player as u8].into();
            RateCheck::for_http(&self.players, limit, presented, address, self.now)
        });
        let awaiting_delivery =
            records.names.iter().filter_map(|it| it.awaiting_delivery()).collect();
        let mut admission = Admission::new(records.names, Guards::for_http(rate, false));
        let (exchange, step) = (self.exchanges.len(), admission.start(self.now));
        tell!("exchange {exchange} of purchase {purchase} is {} {body}", head.uri);
        let hangs_up = !self.purchases[purchase].is_double_tap && self.rng.random_bool(0.1);
        self.exchanges.push(Exchange {
            purchase,
            head,
            asked: self.now,
            admission,
            awaiting_delivery,
            is_conclusive: records.are_conclusive,
            has_written: false,
            is_awaited: true,
            hangs_up,
        });
        let timeout = CLIENT_TIMEOUT.as_millis() as u64;
        let patience = if hangs_up { 0..300 } else { timeout - 1..timeout };
        self.after(patience, Event::ClientGivesUp { exchange });
        self.step(exchange, step);
    }

    fn is_protected(&self, purchase: usize) -> bool {
        let Purchase { path, has_uuid, .. } = self.purchases[purchase];
        self.credentials != Credentials::CustomHeader || (has_uuid && path != "/content")
    }

    fn step(&mut self, exchange: usize, step: Step) {
        tell!("exchange {exchange}: {step:?}");
        let found = match step {
            Step::Done(decision) => return self.carry_out(exchange, decision),
            _ if self.rng.random_bool(0.02) => ClaimResult::Unavailable,
            Step::Claim(claim) => self.store.claim(claim, self.now),
            Step::LookUp(claim) => self.store.look_up(claim, self.now),
            Step::Wait(claim) => match self.store.look_up(claim, self.now) {
                ClaimResult::Running => {
                    self.seen.insert("waited");
                    return self.after(20..100, Event::Step { exchange, step });
                }
                found => found,
            },
        };
        let Exchange { admission, has_written, .. } = &mut self.exchanges[exchange];
        *has_written |= found == ClaimResult::Won;
        let step = admission.resume(found, self.now);
        self.step(exchange, step);
    }

    fn carry_out(&mut self, exchange: usize, decision: Decision) {
        if decision == Decision::Run {
            let takes = if self.rng.random_bool(0.15) { 1000..6000 } else { 1..200 };
            return self.after(takes, Event::ServerAnswers { exchange });
        }
        self.settle(exchange, decision.settlement());
        let Exchange { purchase, ref head, is_conclusive, has_written, .. } =
            self.exchanges[exchange];
        match decision {
            Decision::Replay(reply) => {
                self.seen.insert("replayed");
                self.deliver(exchange, &reply);
            }
            Decision::Refuse(rejection) => {
                let cause = rejection.failure.cause;
                let outcome = self.rules(head).outcome(rejection.failure.outcome, is_conclusive);
                assert!(cause != Cause::Conflict, "a retry of purchase {purchase} met a conflict");
                assert!(
                    cause != Cause::RateLimited || !has_written,
                    "a refusal wrote to the store"
                );
                assert!(
                    outcome == Outcome::Unknown || self.purchases[purchase].runs == 0,
                    "promise 1: purchase {purchase} was executed"
                );
                self.seen.insert(cause.label());
                self.close(exchange);
            }
            Decision::Run => unreachable!(),
        }
    }

    fn server_answers(&mut self, exchange: usize) {
        let Exchange { purchase, ref head, .. } = self.exchanges[exchange];
        let (status, body) = match self.rng.random_range(0..20) {
            0 => (StatusCode::SERVICE_UNAVAILABLE, String::new()),
            1 if head.uri.path() == "/key" => (StatusCode::OK, r#"{"code":7}"#.to_owned()),
            _ => (StatusCode::CREATED, format!(r#"{{"purchase":{purchase}}}"#)),
        };
        let (route, headers) = (self.rules(head).route, HeaderMap::new());
        if did_not_happen(route, status, &headers, Some(body.as_bytes())).unwrap() {
            assert_ne!(status, StatusCode::CREATED);
            self.seen.insert("released");
            self.settle(exchange, Settlement::Released);
            return self.close(exchange);
        }
        assert_eq!(status, StatusCode::CREATED);
        self.execute(purchase);
        if self.rng.random_bool(0.03) {
            // The server's connection breaks.
            self.settle(exchange, Settlement::Unknown);
            return self.close(exchange);
        }
        self.settle(exchange, Settlement::Replied(body.clone().into()));
        self.deliver(exchange, body.as_bytes());
    }

    fn execute(&mut self, purchase: usize) {
        self.seen.insert("ran");
        self.purchases[purchase].runs += 1;
        let ran_twice = self.purchases[purchase].runs > 1 && self.is_protected(purchase);
        assert!(!ran_twice, "promise 2: purchase {purchase} ran twice");
    }

    fn settle(&mut self, exchange: usize, settlement: Settlement) {
        for (claim, settlement) in self.exchanges[exchange].admission.settle(settlement) {
            self.store.settle(claim, settlement, self.now);
        }
    }

    /// Writes a reply to a connection, which may be dead without anyone knowing yet.
    fn deliver(&mut self, exchange: usize, reply: &[u8]) {
        let Exchange { purchase, asked, is_awaited, hangs_up, .. } = self.exchanges[exchange];
        let own = format!(r#"{{"purchase":{purchase}}}"#);
        assert_eq!(str::from_utf8(reply).unwrap(), own, "promise 5: another purchase's reply");
        if !is_awaited {
            return;
        }
        let mut deliveries = Deliveries::new(self.rng.random());
        for &claim in &self.exchanges[exchange].awaiting_delivery {
            deliveries.reply_sent(claim, asked, self.now);
        }
        let fate =
            if self.purchases[purchase].is_double_tap { 9 } else { self.rng.random_range(0..10) };
        match fate {
            // The connection stays silent, and its client gives up in due course. One that gave up
            // sooner, unheard, could not be told from a client that means to buy again.
            0 if !hangs_up => {}
            0 | 1 => {
                deliveries.connection_ended(ConnectionEnd::Failed, self.now);
                self.close(exchange);
            }
            _ => {
                deliveries.connection_ended(ConnectionEnd::Orderly, self.now);
                self.purchases[purchase].is_confirmed = true;
                self.close(exchange);
            }
        }
        while let Some((claim, delivery)) = deliveries.poll_update() {
            self.store.note_delivery(claim, delivery, self.now);
        }
    }

    /// The client stops waiting for a copy. After the last, it retries or goes on to its next wish.
    fn close(&mut self, exchange: usize) {
        let Exchange { purchase, is_awaited, .. } = &mut self.exchanges[exchange];
        let (purchase, was_awaited) = (*purchase, std::mem::take(is_awaited));
        let state = &mut self.purchases[purchase];
        state.open_copies -= usize::from(was_awaited);
        if !was_awaited || state.open_copies > 0 {
            return;
        }
        if !state.is_confirmed && state.tries < MAX_TRIES {
            (state.open_copies, state.is_double_tap) = (1, false);
            return self.after(2..30_000, Event::Send { purchase });
        }
        // After a purchase that it gave up on, a player's equal one would count as its retry.
        let pause = if state.is_confirmed { 700..3000 } else { 400_000..500_000 };
        let (player, number) = (state.player, state.number + 1);
        if number < PURCHASES {
            self.after(pause, Event::Buy { player, number });
        }
    }

    /// The sidecar dies with its tasks. The server still runs what it was sent.
    fn crash(&mut self) {
        self.seen.insert("crash");
        self.store.lose_sidecar(self.now);
        let is_task =
            |_: &_, it: &mut Event| matches!(it, Event::Step { .. } | Event::ServerAnswers { .. });
        for (_, event) in self.events.extract_if(.., is_task).collect::<Vec<_>>() {
            if let Event::ServerAnswers { exchange } = event {
                self.execute(self.exchanges[exchange].purchase);
            }
        }
    }
}

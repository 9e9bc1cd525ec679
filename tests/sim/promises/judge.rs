//! What the players meant and what the server did, and the promises between the two.

use std::collections::BTreeMap;

use serde_json::Value;

/// One thing that a player wants done, however many requests it takes.
pub struct Wish {
    pub player: usize,
    pub method: &'static str,
    pub copies: usize,
    /// Copies that were answered `not_executed`.
    refused: usize,
    arrivals: usize,
    runs: Vec<u64>,
}

#[derive(Default)]
pub struct Judge {
    pub wishes: Vec<Wish>,
    /// For each client connection, the moves that it sent and that the server got.
    pub moves: Vec<Stream>,
    /// For each server connection, the same of its pushes.
    pub pushes: Vec<Stream>,
    /// The server connection that each client connection last heard from.
    pub pairs: BTreeMap<usize, usize>,
    runs: u64,
}

/// Numbered messages from one connection.
pub struct Stream {
    pub sent: u64,
    pub received: u64,
    /// The configuration gives up promise 3 here, so only order and uniqueness are checked.
    pub may_lose: bool,
}

impl Stream {
    pub fn new(may_lose: bool) -> Self {
        Self { sent: 0, received: 0, may_lose }
    }

    pub fn receive(&mut self, number: u64) {
        let in_turn = number == self.received + 1 || (self.may_lose && number > self.received);
        assert!(in_turn, "promise 3: message {number} came after {}", self.received);
        self.received = number;
    }

    pub fn check_complete(&self) {
        let Self { sent, received, may_lose } = *self;
        assert!(may_lose || sent == received, "promise 3: {received} of {sent} messages arrived");
    }
}

/// A numbered message in a spelling that no serializer would keep. Some need many fragments.
pub fn numbered(method: &str, connection: usize, number: u64) -> String {
    let padding = "x".repeat(if number.is_multiple_of(23) { 9000 } else { 0 });
    format!(
        r#"{{ "params":[{connection} ,{number}, 1.50,"\u0041{padding}"],"method" :"{method}"}}"#
    )
}

/// The connection and the number in such a message.
pub fn read_numbered(method: &str, text: &str, message: &Value) -> (usize, u64) {
    let [connection, number] = [0, 1].map(|at| message["params"][at].as_u64().unwrap());
    let sent = numbered(method, connection as usize, number);
    assert!(text == sent, "promise 4: {sent} arrived as {text}");
    (connection as usize, number)
}

impl Judge {
    pub fn wish(&mut self, player: usize, method: &'static str) -> usize {
        self.wishes.push(Wish { player, method, copies: 0, refused: 0, arrivals: 0, runs: vec![] });
        self.wishes.len() - 1
    }

    pub fn arrive(&mut self, wish: usize, player: usize) {
        let wish = &mut self.wishes[wish];
        assert!(
            wish.player == player,
            "promise 5: {player}'s session carried {}'s request",
            wish.player
        );
        wish.arrivals += 1;
    }

    /// Gives the run a number, which its reply carries.
    pub fn run(&mut self, number: usize) -> u64 {
        self.runs += 1;
        let Wish { method, runs, .. } = &mut self.wishes[number];
        assert!(runs.is_empty() || *method == "look", "promise 2: {method} {number} ran twice");
        runs.push(self.runs);
        self.runs
    }

    pub fn answer(&mut self, number: usize, answer: &Value) {
        let wish = &mut self.wishes[number];
        wish.refused += usize::from(answer["error"]["data"]["outcome"] == "not_executed");
        if let Some(result) = answer.get("result") {
            assert!(result["player"] == wish.player, "promise 5: {} got {answer}", wish.player);
            let is_its_own = wish.runs.iter().any(|&run| result["run"] == run);
            assert!(is_its_own, "promise 1: {} {number} got {answer}", wish.method);
        }
    }

    pub fn check_refusals(&self) {
        for (number, Wish { method, copies, refused, arrivals, .. }) in
            self.wishes.iter().enumerate()
        {
            let was_told_no = refused == copies;
            assert!(!was_told_no || *arrivals == 0, "promise 1: {method} {number} was executed");
        }
    }
}

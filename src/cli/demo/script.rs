//! What happens when, and what the players and the shop say to each other.

use std::time::Duration;

use serde_json::Value;
use tokio::sync::broadcast;
use tokio_tungstenite::tungstenite::Message;

use super::relay::Relay;

/// Gives each tick's number, and closes when the script is over.
pub type Clock = broadcast::Receiver<u32>;

pub const TICK: Duration = Duration::from_millis(100);
/// The shop pushes one update to each player at every tick.
pub const TICKS: u32 = 120;
pub const PLAYERS: u32 = 8;
pub const TICKS_PER_PURCHASE: u32 = 4;
pub const PURCHASES_PER_DOUBLE_TAP: u32 = 10;
/// A player sends a purchase again after this long with no answer.
pub const RETRY_AFTER: Duration = Duration::from_secs(1);

pub const PURCHASES: u32 = PLAYERS * TICKS / TICKS_PER_PURCHASE;
pub const PUSHES: u32 = PLAYERS * TICKS;

/// All that the sidecar is told about the game.
pub const RULES: &str = r#"protocol = "json-rpc"
player   = { query = "token" }

[[proxy.route]]
match = "buy"
dedup = { by = "content", window = "1m" }"#;

pub struct Change {
    pub tick: u32,
    pub apply: fn(&Relay),
    pub story: &'static str,
}

pub const WEATHER: [Change; 7] = [
    Change { tick: 0, apply: Relay::resume, story: "the network is fine" },
    Change { tick: 15, apply: Relay::stall, story: "it stalls" },
    Change { tick: 40, apply: Relay::resume, story: "it recovers, and the backlog arrives" },
    Change { tick: 55, apply: Relay::stall, story: "it stalls again" },
    Change { tick: 70, apply: cut, story: "it is cut, and what was in flight is gone" },
    Change { tick: 85, apply: Relay::stall, story: "it stalls once more" },
    Change { tick: 100, apply: cut, story: "it is cut again, and then stays fine" },
];

fn cut(network: &Relay) {
    network.cut();
    network.resume();
}

/// A JSON-RPC message with these members.
pub fn json_rpc(mut members: Value) -> Message {
    members["jsonrpc"] = "2.0".into();
    Message::text(members.to_string())
}

/// Returns `None` for a frame that carries no JSON, such as a ping.
pub fn read(message: &Message) -> Option<Value> {
    serde_json::from_str(message.to_text().ok()?).ok()
}

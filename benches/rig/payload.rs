//! Requests that compress as a game's would. Each follows from a seed and its [`Call`] alone, so
//! every contender carries the same bytes.

use std::f64::consts::TAU;

use rand::distr::{Alphanumeric, SampleString};
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde::{Deserialize, Serialize};
use tokio_tungstenite::tungstenite::Message;

use super::game::Call;

/// A character keeps to one course, or stands still, for this many messages.
const TICKS_IN_A_LEG: u32 = 15;
const CHARACTER_BYTES: usize = 120;

#[derive(Clone, Copy, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Payload {
    /// A snapshot of as many characters as fit the size. Three in four move in each message.
    State,
    /// A move, or one time in five a cast, of about 130 bytes whatever the size.
    Actions,
    /// Random bytes, as from a game that compresses or encrypts by itself.
    Noise,
}

impl Payload {
    pub fn request(self, call: Call, size: usize, seed: u64) -> Message {
        let Call { player, id } = call;
        let seed = rng(seed, player).random();
        let rng = &mut rng(seed, id);
        let time = 1_800_000_000_000 + u64::from(id) * 100 + rng.random_range(0..16);
        let (method, params) = match self {
            Self::Noise => {
                let head = [player.to_be_bytes(), id.to_be_bytes()].into_iter().flatten();
                return Message::binary(
                    head.chain(rng.random_iter()).take(size).collect::<Vec<_>>(),
                );
            }
            Self::State => {
                let count = (size.saturating_sub(40) / CHARACTER_BYTES).max(1) as u32;
                let all: Vec<_> = (0..count).map(|it| Character::at(seed, it, id).json()).collect();
                ("move", format!(r#""players":[{}]"#, all.join(",")))
            }
            Self::Actions if rng.random_ratio(1, 5) => {
                let spell = ["fireball", "heal", "frost_nova", "blink", "shield"].choose(rng);
                let (spell, target) = (spell.expect("not empty"), rng.random_range(1000..1060));
                ("cast", format!(r#""spell":"{spell}","target":{target},"rank":3"#))
            }
            Self::Actions => {
                let Character { x, y, yaw, .. } = Character::at(seed, 0, id);
                ("move", format!(r#""x":{x:.2},"y":{y:.2},"z":1.5,"yaw":{yaw:.1}"#))
            }
        };
        let params = format!(r#"{{"player":{player},"time":{time},{params}}}"#);
        Message::text(format!(
            r#"{{"jsonrpc":"2.0","id":{id},"method":"{method}","params":{params}}}"#
        ))
    }
}

struct Character {
    id: u32,
    name: String,
    x: f64,
    y: f64,
    yaw: f64,
    health: u32,
    mana: u32,
    animation: &'static str,
}

impl Character {
    fn at(seed: u64, number: u32, tick: u32) -> Self {
        let own = &mut rng(!seed, number);
        let (id, name) = (own.random_range(1000..100_000), Alphanumeric.sample_string(own, 8));
        let tick = tick + own.random_range(0..TICKS_IN_A_LEG);
        let leg = &mut rng(own.random(), tick / TICKS_IN_A_LEG);
        let (animation, speed) =
            [("idle", 0.0), ("walk", 0.17), ("run", 0.43), ("run", 0.43)][leg.random_range(0..4)];
        let distance = speed * f64::from(tick % TICKS_IN_A_LEG);
        // A moving character steers, so all three of its numbers change in each message.
        let heading = leg.random_range(0.0..TAU) + distance * leg.random_range(-0.2..0.2);
        Self {
            id,
            name,
            x: leg.random_range(-500.0..500.0) + distance * heading.cos(),
            y: leg.random_range(-500.0..500.0) + distance * heading.sin(),
            yaw: heading.to_degrees().rem_euclid(360.0),
            health: leg.random_range(1..=100),
            mana: leg.random_range(0..80) + tick % TICKS_IN_A_LEG / 5,
            animation,
        }
    }

    fn json(&self) -> String {
        let Self { id, name, x, y, yaw, health, mana, animation } = self;
        let place = format!(r#""position":{{"x":{x:.2},"y":{y:.2}}},"yaw":{yaw:.1}"#);
        let condition = format!(r#""hp":{health},"mana":{mana},"animation":"{animation}""#);
        format!(r#"{{"id":{id},"name":"{name}",{place},{condition}}}"#)
    }
}

fn rng(seed: u64, number: u32) -> SmallRng {
    SmallRng::seed_from_u64(seed ^ u64::from(number) << 32)
}

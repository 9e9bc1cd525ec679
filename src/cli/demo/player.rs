//! A game client like most: it retries under a new id, and reconnects when it is cut off.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    net::SocketAddr,
    time::{Duration, Instant},
};

use futures_util::{SinkExt, StreamExt};
use serde_json::{Value, json};
use tokio::{net::TcpStream, time::sleep};
use tokio_tungstenite::{WebSocketStream, tungstenite::Error};

use super::script::{
    Clock, PURCHASES_PER_DOUBLE_TAP, RETRY_AFTER, TICK, TICKS, TICKS_PER_PURCHASE, json_rpc, read,
};

const RECONNECT_DELAY: Duration = Duration::from_millis(300);
/// Nothing is called lost before this long after the start, however slow the machine.
const MAX_GAME_TIME: Duration = Duration::from_secs(60);

pub type Socket = WebSocketStream<TcpStream>;

/// What went wrong for one player.
pub struct Complaints {
    pub unanswered: usize,
    pub pushes_lost: usize,
    pub disconnects: usize,
}

pub struct Player {
    number: u32,
    address: SocketAddr,
    token: u128,
    clock: Clock,
    shopping: bool,
    /// When each item that is not yet confirmed was last asked for.
    wanted: BTreeMap<u32, Instant>,
    last_id: u64,
    /// The item of each request that this connection has yet to answer.
    pending: HashMap<u64, u32>,
    /// Requests whose connection ended before their answer.
    abandoned: usize,
    updates: HashSet<u64>,
    disconnects: usize,
}

impl Player {
    pub fn new(number: u32, address: SocketAddr, clock: Clock) -> Self {
        Self {
            number,
            address,
            token: rand::random(),
            clock,
            shopping: true,
            wanted: BTreeMap::new(),
            last_id: 0,
            pending: HashMap::new(),
            abandoned: 0,
            updates: HashSet::new(),
            disconnects: 0,
        }
    }

    pub async fn connect(&self) -> Result<Socket, Error> {
        let stream = TcpStream::connect(self.address).await?;
        stream.set_nodelay(true)?;
        let url = format!("ws://{}/shop?token={:x}", self.address, self.token);
        Ok(tokio_tungstenite::client_async(url, stream).await?.0)
    }

    pub async fn play(mut self, mut socket: Socket) -> Complaints {
        let game = async {
            while self.play_on(socket).await.is_err() {
                self.disconnects += 1;
                self.abandoned += self.pending.drain().count();
                socket = self.reconnect().await;
            }
        };
        let _ = tokio::time::timeout(MAX_GAME_TIME, game).await;
        Complaints {
            unanswered: self.abandoned + self.pending.len(),
            pushes_lost: TICKS as usize - self.updates.len(),
            disconnects: self.disconnects,
        }
    }

    async fn reconnect(&self) -> Socket {
        loop {
            sleep(RECONNECT_DELAY).await;
            if let Ok(socket) = self.connect().await {
                return socket;
            }
        }
    }

    /// Plays until nothing more is to come, or the connection ends.
    async fn play_on(&mut self, mut socket: Socket) -> Result<(), Error> {
        let mut shop_open = true;
        let mut glance = tokio::time::interval(TICK);
        while shop_open || self.shopping || !self.wanted.is_empty() || !self.pending.is_empty() {
            let items = tokio::select! {
                tick = self.clock.recv(), if self.shopping => {
                    self.shopping = tick.is_ok();
                    tick.map(|tick| self.taps(tick)).unwrap_or_default()
                }
                _ = glance.tick() => self.overdue(),
                message = socket.next() => {
                    if let Some(message) = read(&message.ok_or(Error::ConnectionClosed)??) {
                        shop_open &= message["method"] != "closing";
                        self.hear(&message);
                    }
                    continue;
                }
            };
            for item in items {
                socket.send(json_rpc(self.buy(item))).await?;
            }
        }
        let _ = socket.close(None).await;
        Ok(())
    }

    /// The items that the script has this player ask for at a tick. Players take turns.
    fn taps(&self, tick: u32) -> Vec<u32> {
        let item = tick / TICKS_PER_PURCHASE;
        if !(tick + self.number).is_multiple_of(TICKS_PER_PURCHASE) {
            vec![]
        } else if (item + self.number).is_multiple_of(PURCHASES_PER_DOUBLE_TAP) {
            vec![item, item]
        } else {
            vec![item]
        }
    }

    fn overdue(&self) -> Vec<u32> {
        let overdue = self.wanted.iter().filter(|(_, asked)| asked.elapsed() >= RETRY_AFTER);
        overdue.map(|(item, _)| *item).collect()
    }

    fn buy(&mut self, item: u32) -> Value {
        self.last_id += 1;
        self.pending.insert(self.last_id, item);
        self.wanted.insert(item, Instant::now());
        let params = json!({ "player": self.number, "item": item });
        json!({ "id": self.last_id, "method": "buy", "params": params })
    }

    fn hear(&mut self, message: &Value) {
        self.updates.extend(message["params"]["tick"].as_u64());
        if let Some(item) = message["id"].as_u64().and_then(|id| self.pending.remove(&id))
            && message["result"] == "sold"
        {
            self.wanted.remove(&item);
        }
    }
}

//! Players who keep a proxy busy, and check every reply.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures_util::future::BoxFuture;
use futures_util::{SinkExt, StreamExt};
use serde::Deserialize;
use tideover::net::tls;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::task::JoinSet;
use tokio::time::{Instant, interval_at};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;

use crate::http::Poster;
use crate::rig::game::{self, Call, Padding};
use crate::rig::payload::Payload;
use crate::shape::Front;
use crate::speech::Speech;

#[derive(Clone, Copy, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Load {
    pub players: u32,
    /// Without it, a player sends again as soon as it is answered.
    hz: Option<f64>,
    in_flight: u32,
    size: usize,
    pub speech: Speech,
    /// What the requests of the game hold, in place of random text.
    payload: Option<Payload>,
}

impl Default for Load {
    fn default() -> Self {
        Self {
            players: 200,
            hz: None,
            in_flight: 1,
            size: 130,
            speech: Speech::Game,
            payload: None,
        }
    }
}

/// A way to send some requests and hear as many replies.
pub trait Exchange: Send + 'static {
    fn exchange(
        &mut self,
        requests: Vec<Message>,
    ) -> impl Future<Output = Result<Vec<Message>>> + Send;
}

impl<S: AsyncRead + AsyncWrite + Unpin + Send + 'static> Exchange for WebSocketStream<S> {
    async fn exchange(&mut self, requests: Vec<Message>) -> Result<Vec<Message>> {
        let mut replies = Vec::with_capacity(requests.len());
        let count = requests.len();
        for request in requests {
            self.feed(request).await?;
        }
        self.flush().await?;
        while replies.len() < count {
            replies.push(self.next().await.context("the session ended")??);
        }
        Ok(replies)
    }
}

type Player = BoxFuture<'static, Result<()>>;

pub struct Crowd {
    front: Front,
    tls: Arc<rustls::ClientConfig>,
    shared: Arc<Shared>,
    players: JoinSet<Result<()>>,
}

struct Shared {
    load: Load,
    padding: Padding,
    start: tokio::sync::SetOnce<Instant>,
    silent: AtomicBool,
    /// For each player.
    answered: Vec<AtomicU64>,
}

impl Crowd {
    pub fn new(load: Load, front: Front, certificate: &Path) -> Result<Self> {
        let shared = Arc::new(Shared {
            load,
            padding: Padding::new(load.size),
            start: tokio::sync::SetOnce::new(),
            silent: AtomicBool::new(false),
            answered: (0..load.players).map(|_| AtomicU64::new(0)).collect(),
        });
        let tls = Arc::new(tls::client_config(Some(certificate), None)?);
        Ok(Self { front, tls, shared, players: JoinSet::new() })
    }

    /// Connects a player, who then waits for `start`.
    pub async fn connect(&self, player: u32, door: SocketAddr) -> Result<Player> {
        let (stream, shared) = (game::dial(door).await?.0, self.shared.clone());
        let path = format!("/?token=secret-of-{player}");
        Ok(match self.front {
            Front::Http => Box::pin(play(Poster::new(stream).await?, player, shared)),
            Front::Tls => {
                let stream = tls::connect(self.tls.clone(), "localhost", stream).await?;
                Box::pin(play(game::upgrade(stream, &path).await?, player, shared))
            }
            _ => Box::pin(play(game::upgrade(stream, &path).await?, player, shared)),
        })
    }

    pub fn admit(&mut self, player: Player) {
        self.players.spawn(player);
    }

    pub fn start(&self) {
        self.shared.start.set(Instant::now()).ok();
    }

    /// The players stop sending, and stay connected.
    pub fn fall_silent(&self) {
        self.shared.silent.store(true, Relaxed);
    }

    /// Lets `time` pass, and returns how many requests were answered in it.
    pub async fn watch(&mut self, time: Duration) -> Result<f64> {
        let before: u64 = self.answered().sum();
        if let Ok(Some(failed)) = tokio::time::timeout(time, self.players.join_next()).await {
            failed??;
        }
        Ok((self.answered().sum::<u64>() - before) as f64)
    }

    /// Waits until every player has had another answer.
    pub async fn all_answered(&mut self) -> Result<()> {
        let before: Vec<_> = self.answered().collect();
        while self.answered().zip(&before).any(|(now, &before)| now == before) {
            self.watch(Duration::from_millis(10)).await?;
        }
        Ok(())
    }

    fn answered(&self) -> impl Iterator<Item = u64> {
        self.shared.answered.iter().map(|count| count.load(Relaxed))
    }
}

/// Returns only with an error.
async fn play(mut server: impl Exchange, player: u32, shared: Arc<Shared>) -> Result<()> {
    let Load { players, hz, in_flight, size, speech, payload } = shared.load;
    let start = *shared.start.wait().await;
    let mut turns = hz.map(|hz| {
        let period = Duration::from_secs_f64(1.0 / hz);
        interval_at(start + period * player / players, period)
    });
    let mut ids = 0..in_flight;
    while !shared.silent.load(Relaxed) {
        if let Some(turns) = &mut turns {
            turns.tick().await;
        }
        let requests = ids.clone().map(|id| match payload {
            Some(payload) => payload.request(Call { player, id }, size, 1),
            None => speech.request(Call { player, id }, size, &shared.padding),
        });
        let replies = server.exchange(requests.collect()).await?;
        for (reply, id) in replies.iter().zip(ids.clone()) {
            ensure!(speech.answers(reply, Call { player, id }), "a wrong reply: {reply}");
        }
        shared.answered[player as usize].fetch_add(in_flight.into(), Relaxed);
        ids = ids.end..ids.end + in_flight;
    }
    std::future::pending().await
}

//! One playing of the script: a shop, its players, a network between them, and any sidecars.

use std::net::SocketAddr;

use tokio::task::JoinSet;

use super::{
    player::{Complaints, Player},
    relay::Relay,
    script::{Clock, PLAYERS, RULES},
    shop::Shop,
};
use crate::{
    app::{self, Running},
    cli::{error::CliResult, keygen},
    config::Config,
};

#[derive(Clone, Copy)]
pub enum Mode {
    Direct,
    Solo,
    Paired,
}

impl Mode {
    pub const ALL: [Mode; 3] = [Mode::Direct, Mode::Solo, Mode::Paired];
}

pub struct Score {
    pub mode: Mode,
    pub purchases: usize,
    pub doubled: usize,
    pub unanswered: usize,
    pub pushes_lost: usize,
    pub disconnects: usize,
}

pub struct Game {
    mode: Mode,
    pub network: Relay,
    shop: Shop,
    players: JoinSet<Complaints>,
    _sidecars: Vec<Running>,
}

impl Game {
    /// Returns once every player is connected and waits for the clock.
    pub async fn start(mode: Mode, clock: Clock) -> CliResult<Self> {
        let shop = Shop::open(clock.resubscribe()).await?;
        let (entrance, network, _sidecars) = deploy(mode, shop.address).await?;
        let mut players = JoinSet::new();
        for number in 0..PLAYERS {
            let player = Player::new(number, entrance, clock.resubscribe());
            let socket = player.connect().await?;
            players.spawn(player.play(socket));
        }
        Ok(Self { mode, network, shop, players, _sidecars })
    }

    pub async fn finish(self) -> Score {
        let complaints = self.players.join_all().await;
        let total = |count: fn(&Complaints) -> usize| complaints.iter().map(count).sum();
        let charges = self.shop.charges().await;
        Score {
            mode: self.mode,
            purchases: charges.len(),
            doubled: charges.iter().filter(|times| **times > 1).count(),
            unanswered: total(|player| player.unanswered),
            pushes_lost: total(|player| player.pushes_lost),
            disconnects: total(|player| player.disconnects),
        }
    }
}

/// Puts the network and the sidecars in front of the shop, and returns the address that players dial.
async fn deploy(mode: Mode, shop: SocketAddr) -> CliResult<(SocketAddr, Relay, Vec<Running>)> {
    let shop_url = format!("ws://{shop}");
    match mode {
        Mode::Direct => {
            let network = Relay::start(shop).await?;
            Ok((network.address(), network, vec![]))
        }
        Mode::Solo => {
            let (address, solo) = sidecar("ws", &shop_url, RULES).await?;
            let network = Relay::start(address).await?;
            Ok((network.address(), network, vec![solo]))
        }
        Mode::Paired => {
            // The sidecars read these files as they start, so the folder is gone before play begins.
            let folder = tempfile::tempdir()?;
            let (cert, key) = keygen::write(folder.path())?;
            let [cert, key] = [cert, key].map(|path| toml::Value::from(path.display().to_string()));

            let settings = format!("link = {{ cert = {cert}, key = {key} }}\n{RULES}");
            let (address, origin) = sidecar("link", &shop_url, &settings).await?;
            let network = Relay::start(address).await?;
            let origin_url = format!("link://{}", network.address());
            let settings = format!("link = {{ trust = {cert} }}\nprotocol = 'json-rpc'");
            let (entrance, edge) = sidecar("ws", &origin_url, &settings).await?;
            Ok((entrance, network, vec![edge, origin]))
        }
    }
}

async fn sidecar(scheme: &str, upstream: &str, settings: &str) -> CliResult<(SocketAddr, Running)> {
    let config = format!(
        "state = 'memory'
        [[proxy]]
        listen = '{scheme}://127.0.0.1:0'
        upstream = '{upstream}'
        {settings}"
    );
    let running = app::start(Config::parse(&config, "the demo's config")?).await?;
    Ok((running.addresses()[0].authority().parse()?, running))
}

//! The game server: it sells whatever it is asked for, as often as it is asked.

use std::{
    collections::HashMap,
    io,
    net::{Ipv4Addr, SocketAddr},
    sync::Arc,
};

use futures_util::{SinkExt, StreamExt};
use serde_json::json;
use tokio::{
    net::{TcpListener, TcpStream},
    sync::Mutex,
    task::JoinSet,
};
use tokio_tungstenite::tungstenite::Error;
use tokio_util::task::AbortOnDropHandle;

use super::script::{Clock, json_rpc, read};

/// How many times each purchase was charged, by its parameters.
type Ledger = Arc<Mutex<HashMap<String, u32>>>;

pub struct Shop {
    pub address: SocketAddr,
    ledger: Ledger,
    _task: AbortOnDropHandle<io::Result<()>>,
}

impl Shop {
    pub async fn open(clock: Clock) -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let address = listener.local_addr()?;
        let ledger = Ledger::default();
        let _task = AbortOnDropHandle::new(tokio::spawn(admit(listener, clock, ledger.clone())));
        Ok(Self { address, ledger, _task })
    }

    /// How many times each purchase was charged.
    pub async fn charges(&self) -> Vec<u32> {
        self.ledger.lock().await.values().copied().collect()
    }
}

async fn admit(listener: TcpListener, clock: Clock, ledger: Ledger) -> io::Result<()> {
    let mut customers = JoinSet::new();
    loop {
        let (stream, _) = listener.accept().await?;
        customers.spawn(serve(stream, clock.resubscribe(), ledger.clone()));
    }
}

async fn serve(stream: TcpStream, mut clock: Clock, ledger: Ledger) -> Result<(), Error> {
    stream.set_nodelay(true)?;
    let mut socket = tokio_tungstenite::accept_async(stream).await?;
    let mut pushing = true;
    loop {
        let outgoing = tokio::select! {
            tick = clock.recv(), if pushing => match tick {
                Ok(tick) => json!({ "method": "update", "params": { "tick": tick } }),
                Err(_) => {
                    pushing = false;
                    json!({ "method": "closing" })
                }
            },
            message = socket.next() => {
                let Some(buy) = read(&message.ok_or(Error::ConnectionClosed)??) else { continue };
                *ledger.lock().await.entry(buy["params"].to_string()).or_default() += 1;
                json!({ "id": buy["id"], "result": "sold" })
            }
        };
        socket.send(json_rpc(outgoing)).await?;
    }
}

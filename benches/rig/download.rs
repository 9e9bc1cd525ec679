//! A download through the contender, and a Cubic flow to compete with it.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures_util::{SinkExt, StreamExt};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio_tungstenite::tungstenite::Message;

use super::game::{DOWNLOAD_BYTES, Socket};
use super::wire::{SERVER, Wire};

/// A download that takes longer is rated on the part that has arrived.
const TIMEOUT: Duration = Duration::from_secs(60);

/// Asks for the download, and returns the bytes that arrived and the time they took.
pub async fn fetch(socket: &mut Socket) -> Result<(f64, Duration)> {
    let began = Instant::now();
    let mut bytes = 0;
    socket.send(Message::text("start")).await?;
    let receive = async {
        while bytes < DOWNLOAD_BYTES {
            let message = socket.next().await.context("the download was cut short")??;
            bytes += if message.is_binary() { message.len() } else { 0 };
        }
        anyhow::Ok(())
    };
    tokio::time::timeout(TIMEOUT, receive).await.unwrap_or(Ok(()))?;
    Ok((bytes as f64, began.elapsed()))
}

/// Starts a flow toward the players that lasts as long as the runtime, and counts its bytes.
pub async fn start_cubic(wire: &Wire) -> Result<Arc<AtomicUsize>> {
    let listener = wire.server.within(|| super::game::listen(SocketAddr::from((SERVER, 0))))?;
    let mut receiver = TcpStream::connect(listener.local_addr()?).await?;
    let (mut sender, _) = listener.accept().await?;
    socket2::SockRef::from(&sender).set_tcp_congestion(b"cubic")?;
    let received = Arc::new(AtomicUsize::new(0));
    let counter = received.clone();
    tokio::spawn(async move { tokio::io::copy(&mut tokio::io::repeat(0), &mut sender).await });
    tokio::spawn(async move {
        let mut buffer = vec![0; 1 << 16];
        while let Ok(length @ 1..) = receiver.read(&mut buffer).await {
            counter.fetch_add(length, Relaxed);
        }
    });
    Ok(received)
}

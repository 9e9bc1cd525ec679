//! A game whose server pushes on a fixed schedule, and whose players say little.

use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures_util::{SinkExt, StreamExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{MissedTickBehavior, interval_at, timeout_at};

use super::alarm::Alarm;
use super::drawn::REQUEST_BESIDE_PUSHES;
use super::game::{Call, Socket};
use super::players::{Diary, PATIENCE, Schedule};

/// Pushes to each player from the start of the schedule, and notes in `sent` what it has pushed.
pub async fn serve(
    listener: TcpListener,
    schedule: Arc<OnceLock<Arc<Schedule>>>,
    sent: Arc<Mutex<Vec<Call>>>,
) {
    while let Ok((stream, _)) = listener.accept().await {
        tokio::spawn(session(stream, schedule.clone(), sent.clone()));
    }
}

async fn session(
    stream: TcpStream,
    schedule: Arc<OnceLock<Arc<Schedule>>>,
    sent: Arc<Mutex<Vec<Call>>>,
) -> Result<()> {
    stream.set_nodelay(true)?;
    let (mut pushes, mut requests) = tokio_tungstenite::accept_async(stream).await?.split();
    let first = requests.next().await.context("the player left")??;
    let Call { player, .. } = Call::read(&first).context("the player gave no number")?;
    tokio::spawn(requests.count());
    let (schedule, mut alarm) = (schedule.get().context("play has not begun")?, Alarm::new()?);
    for call in schedule.calls(player) {
        alarm.wait(schedule.due(call)).await?;
        pushes.send(schedule.request(call)).await?;
        sent.lock().unwrap().push(call);
    }
    Ok(())
}

/// Sends a request each second, the first at once, and listens until every push has come.
pub async fn play(mut socket: Socket, player: u32, plan: Arc<Schedule>) -> Result<(Diary, Socket)> {
    let mut diary = Diary::new(player);
    let request = Call { player, id: 0 }.request(REQUEST_BESIDE_PUSHES, &plan.padding);
    socket.send(request.clone()).await?;
    // Each player has its own phase, so that the requests do not all leave together.
    let second = Duration::from_secs(1);
    let mut beat = interval_at((plan.start + second.mul_f64(plan.phase(player))).into(), second);
    beat.set_missed_tick_behavior(MissedTickBehavior::Skip);
    let end = *plan.end.get().context("pushes need a fixed end")?;
    let expected = plan.calls(player).count();
    let listen = async {
        while diary.replies.len() < expected {
            tokio::select! {
                _ = beat.tick() => socket.send(request.clone()).await?,
                push = socket.next() => {
                    let call = Call::read(&push.context("the session ended")??);
                    diary.replies.extend(call.map(|call| (call.id, Instant::now())));
                }
            }
        }
        anyhow::Ok(())
    };
    diary.dropped = matches!(timeout_at((end + PATIENCE).into(), listen).await, Ok(Err(_)));
    Ok((diary, socket))
}

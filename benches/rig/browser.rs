//! Players in headless Chromium, with its own WebSocket or with the npm package. They share one
//! page, which `browser/players.js` runs and which is driven over loopback.

use std::convert::Infallible;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use futures_util::{SinkExt, StreamExt};
use http::{Request, Response, header};
use http_body_util::Full;
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::time::timeout;

use super::contender::{Contender, Launcher};
use super::drawn::REQUEST_BESIDE_PUSHES;
use super::game::{Call, Socket};
use super::players::{Diary, PATIENCE, Schedule};
use super::process::Process;
use super::scenario::{Play, Scenario, WARM_UP};

const PACKAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/clients/web/dist");
const PAGE: &str = concat!("<script type=module>", include_str!("browser/players.js"), "</script>");
/// The rig runs as root, which Chromium's sandbox does not allow.
const FLAGS: &str = "--headless --no-sandbox --disable-gpu --no-first-run --disable-sync \
    --disable-background-networking --disable-component-update --user-data-dir=profile";

pub struct Page {
    control: Socket,
    /// When the page's clock stood at zero.
    zero: Instant,
}

/// What one player saw, by the page's clock.
#[derive(Deserialize)]
struct Seen {
    replies: Vec<(u32, f64)>,
    lateness: Vec<f64>,
    dropped: bool,
}

impl Page {
    /// Starts Chromium on the calling thread's host, with a page whose sockets go to `game`.
    pub async fn open(
        launcher: &Launcher,
        contender: Contender,
        game: SocketAddr,
    ) -> Result<(Self, Process)> {
        ensure!(Path::new(PACKAGE).exists(), "run `npm run build` in clients/web first");
        let site = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let control = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let url = format!(
            "http://{}/?control={}&game={game}&edge={}",
            site.local_addr()?,
            control.local_addr()?,
            contender == Contender::BrowserEdge
        );
        tokio::spawn(serve(site));
        let chromium = launcher.start("chromium", &format!("{FLAGS} {url}"), "")?;
        let called = timeout(PATIENCE, control.accept()).await;
        let (stream, _) = called.with_context(|| format!("no page: {}", chromium.log()))??;
        stream.set_nodelay(true)?;
        let control = tokio_tungstenite::accept_async(stream).await?;
        let mut page = Self { control, zero: Instant::now() };
        page.set_zero().await?;
        Ok((page, chromium))
    }

    /// Reads the page's clock several times, and believes the answer that came quickest.
    async fn set_zero(&mut self) -> Result<()> {
        let mut quickest = Duration::MAX;
        for _ in 0..50 {
            let asked = Instant::now();
            let clock = duration(self.call("now", json!([])).await?);
            let taken = asked.elapsed();
            if taken < quickest {
                (quickest, self.zero) = (taken, asked + taken / 2 - clock);
            }
        }
        Ok(())
    }

    /// Opens a socket for each player, and tells it what to send and how much to expect.
    pub async fn join(&mut self, scenario: &Scenario, seed: u64) -> Result<()> {
        let plan = Schedule::new(scenario, Instant::now(), seed);
        let length = WARM_UP + scenario.measured();
        plan.end.get_or_init(|| plan.start + length);
        for player in 0..scenario.players {
            let mut sends = Vec::new();
            if scenario.play == Play::Pushes {
                let request = Call { player, id: 0 }.request(REQUEST_BESIDE_PUSHES, &plan.padding);
                let beats = (0..length.as_secs()).map(|beat| beat as f64 + plan.phase(player));
                for seconds in [0.0].into_iter().chain(beats) {
                    sends.push(json!([seconds * 1e3, request.to_text()?]));
                }
            } else {
                for call in plan.calls(player) {
                    let due = millis(plan.due(call) - plan.start);
                    sends.push(json!([due, plan.request(call).to_text()?]));
                }
            }
            self.call::<()>("join", json!([sends, plan.calls(player).count()])).await?;
        }
        Ok(())
    }

    /// Plays from `start`, until all is answered or the wait after `end` has run out.
    pub async fn play(&mut self, start: Instant, end: Instant) -> Result<Vec<Diary>> {
        let times = [start, end + PATIENCE].map(|time| millis(time - self.zero));
        let seen: Vec<Seen> = self.call("play", json!(times)).await?;
        let diary = |(seen, player): (Seen, u32)| {
            let mut diary = Diary::new(player);
            let replies = seen.replies.into_iter();
            diary.replies.extend(replies.map(|(id, time)| (id, self.zero + duration(time))));
            diary.lateness.0 = seen.lateness;
            diary.dropped = seen.dropped;
            diary
        };
        Ok(seen.into_iter().zip(0..).map(diary).collect())
    }

    /// The time from making a socket in a new frame to the reply to its first request.
    pub async fn connect(&mut self, request: &str) -> Result<Duration> {
        Ok(duration(self.call("connect", json!([request])).await?))
    }

    async fn call<T: DeserializeOwned>(&mut self, name: &str, arguments: Value) -> Result<T> {
        self.control.send(json!([name, arguments]).to_string().into()).await?;
        let answer = self.control.next().await.context("the page has gone")??;
        let answer: Result<T, String> = serde_json::from_str(answer.to_text()?)?;
        answer.map_err(anyhow::Error::msg)
    }
}

fn millis(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

fn duration(millis: f64) -> Duration {
    Duration::from_secs_f64(millis / 1e3)
}

async fn serve(listener: TcpListener) {
    while let Ok((stream, _)) = listener.accept().await {
        let files = service_fn(|request| std::future::ready(Ok::<_, Infallible>(file(&request))));
        tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), files));
    }
}

/// The page, or a file of the package, which the browser may cache.
fn file(request: &Request<Incoming>) -> Response<Full<Bytes>> {
    let name = request.uri().path().rsplit('/').next().unwrap_or_default();
    let from_package = || std::fs::read(Path::new(PACKAGE).join(name)).unwrap_or_default();
    let (kind, body) = match name.rsplit_once('.') {
        Some((_, "js")) => ("text/javascript", from_package()),
        _ => ("text/html", PAGE.into()),
    };
    let response = Response::builder().header(header::CONTENT_TYPE, kind);
    let response = response.header(header::CACHE_CONTROL, "max-age=3600");
    response.body(body.into()).expect("the headers are valid")
}

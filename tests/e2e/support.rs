//! The kit for end-to-end tests. A test plays both the client and the server:
//!
//! ```ignore
//! every_mode!(a_request_is_answered);
//!
//! async fn a_request_is_answered(mode: Mode) {
//!     let rig = Rig::start(mode, r#"protocol = "json-rpc""#).await;
//!     let (mut client, mut server) = rig.connect().await;
//!     client.send(request(1, "buy")).await;
//!     assert_eq!(server.recv().await, request(1, "buy"));
//!     server.send(reply(1, "sword")).await;
//!     assert_eq!(client.recv().await, reply(1, "sword"));
//! }
//! ```
//!
//! Every wait has a generous deadline, and a failed test prints the sidecars' logs.

#![allow(dead_code, unused_imports, unused_macros, reason = "no test binary uses the whole kit")]

#[path = "support/http.rs"]
pub mod http;
#[path = "support/json_rpc.rs"]
mod json_rpc;
#[path = "support/redis.rs"]
pub mod redis;
#[path = "support/rig.rs"]
mod rig;
#[path = "support/server.rs"]
mod server;
#[path = "support/sidecar.rs"]
mod sidecar;
#[path = "support/socket.rs"]
mod socket;
#[path = "support/tls.rs"]
mod tls;

use std::{panic::Location, time::Duration};

pub use serde_json::{Value, json};
pub use tideover::cli::demo::relay::Relay;
use tokio::io::{AsyncRead, AsyncWrite};
pub use tokio_tungstenite::tungstenite::Message;

pub use self::{json_rpc::*, rig::*, server::*, sidecar::*, socket::*, tls::*};

/// Runs each `async fn(Mode)` as three tests: solo, paired over QUIC, and paired with UDP blocked.
macro_rules! every_mode {
    ($($test:ident),+ $(,)?) => {
        $(modes!($test: solo = Solo, quic = Quic, fallback = Fallback);)+
    };
}

/// Runs each `async fn(Mode)` as two tests: paired over QUIC, and paired with UDP blocked.
macro_rules! paired_modes {
    ($($test:ident),+ $(,)?) => {
        $(modes!($test: quic = Quic, fallback = Fallback);)+
    };
}

macro_rules! modes {
    ($test:ident: $($name:ident = $mode:ident),+) => {
        mod $test {
            $(#[tokio::test]
            async fn $name() {
                super::$test($crate::support::Mode::$mode).await
            })+
        }
    };
}

/// Only a hang takes this long, however busy the machine.
const DEADLINE: Duration = Duration::from_secs(60);

/// Waits for something that must happen, and names the caller's line if it does not.
#[track_caller]
pub fn soon<T>(event: impl Future<Output = T>) -> impl Future<Output = T> {
    let caller = Location::caller();
    async move {
        let outcome = tokio::time::timeout(DEADLINE, event).await;
        outcome.unwrap_or_else(|_| panic!("still waiting at {caller}"))
    }
}

/// Waits for a state that announces itself by no event.
#[track_caller]
pub fn eventually(mut holds: impl AsyncFnMut() -> bool) -> impl Future<Output = ()> {
    soon(async move {
        while !holds().await {
            pause(20).await;
        }
    })
}

/// Lets time pass as part of a script. To wait for an event, use [`soon`] or [`eventually`].
pub async fn pause(milliseconds: u64) {
    tokio::time::sleep(Duration::from_millis(milliseconds)).await;
}

/// Bytes in which a gap, a repeat or a swap shows.
pub fn noise(length: usize) -> Vec<u8> {
    (0..length as u32).map(|index| (index.wrapping_mul(2_654_435_761) >> 24) as u8).collect()
}

/// A connection, with or without TLS.
pub trait Io: AsyncRead + AsyncWrite + Unpin + Send + 'static {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send + 'static> Io for T {}

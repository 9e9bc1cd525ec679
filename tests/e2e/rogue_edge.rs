//! An edge is untrusted: one that lies or misbehaves harms nobody else.

use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::StreamExt;
use tideover::{
    link::{Carrier, EdgeLink, End, Hello, Limits, Secret},
    message::{Opening, Upgrade},
};
use tokio::time::timeout;

use crate::support::*;

/// A bare TCP carrier to the rig's origin.
async fn carrier(rig: &Rig) -> Socket {
    let stream = dial(rig.sidecar.address("link")).await;
    let stream = connect_tls(&rig.sidecar.path("cert.pem"), stream).await.unwrap();
    Socket::connect(stream, "wss://localhost/").await.unwrap().0
}

/// Greets the origin, and returns the secret of the link that the carrier is given.
async fn greet(carrier: &mut Socket, hello: Bytes) -> Secret {
    carrier.send_frame(Message::binary(hello)).await;
    let welcome = carrier.recv_message().await.unwrap().into_data();
    Secret(welcome.strip_prefix(&[1, 1, 16]).expect("a welcome")[..16].try_into().unwrap())
}

#[tokio::test]
async fn only_the_secret_resumes_a_link() {
    let hello = |attempt, resume, abandon| Hello { attempt, resume, abandon }.encode();
    let mut rig = Rig::start(Mode::Quic, "").await;
    rig.sidecar.env.push(("TIDEOVER_LOG", "trace"));
    rig.restart_sidecar().await;
    let mut owner = carrier(&rig).await;
    let secret = greet(&mut owner, hello(1, None, None)).await;

    let mut nearly = secret;
    nearly.0[15] ^= 1;
    let public_name = Secret(secret.digest().0[..16].try_into().unwrap());
    let mut forgeries = vec![hello(1000, None, None)];
    for guess in [Secret([0; 16]), nearly, public_name] {
        forgeries.push(hello(1000, Some(guess), Some(guess)));
    }
    forgeries.push([&[1, 0, 100, 15], &secret.0[..15], &[0]].concat().into());
    for forgery in forgeries {
        assert!(greet(&mut carrier(&rig).await, forgery).await != secret);
    }
    assert!(greet(&mut carrier(&rig).await, hello(2, Some(secret), None)).await == secret);

    let log = rig.sidecar.log();
    let listed = format!("{:?}", secret.0);
    assert!(
        !log.contains(&data_encoding::HEXLOWER.encode(&secret.0))
            && !log.contains(&listed[1..listed.len() - 1])
    );
}

/// The edge's own state machine, with no limits of its own, and driven only when a test likes.
struct Rogue {
    link: EdgeLink,
    carrier: Socket,
}

impl Rogue {
    async fn open_sessions(rig: &Rig, count: usize) -> Self {
        let limits = Limits { message: usize::MAX / 4, sessions: usize::MAX };
        let mut link = EdgeLink::new(Instant::now(), limits, None, 1);
        let carrier = carrier(rig).await;
        for _ in 0..count {
            let upgrade = Upgrade { target: "/".parse().unwrap(), headers: Default::default() };
            link.open(Instant::now(), Opening::WebSocket(upgrade));
        }
        link.handle_timeout(Instant::now() + Duration::from_secs(1));
        assert!(link.handle_connected(Instant::now(), Carrier::Tcp));
        Self { link, carrier }
    }

    async fn behave(&mut self) -> ! {
        loop {
            while let Some(packet) = self.link.poll_transmit(Instant::now()) {
                self.carrier.send_frame(Message::binary(packet)).await;
            }
            match timeout(Duration::from_millis(20), self.carrier.stream.next()).await {
                Ok(Some(Ok(packet))) => {
                    self.link.handle_packet(Instant::now(), &packet.into_data())
                }
                Ok(_) => std::future::pending().await,
                Err(_) => self.link.handle_timeout(Instant::now()),
            }
        }
    }

    async fn accepted_by(&mut self, rig: &Rig) -> Socket {
        tokio::select! {
            server = async { Socket::accept(rig.server.accept().await).await } => server,
            never = self.behave() => never,
        }
    }
}

#[tokio::test]
async fn withheld_acks_fill_no_memory() {
    let rig = Rig::start(Mode::Quic, "hold = '1h'").await;
    let (mut client, mut bystander) = rig.connect().await;
    let mut rogue = Rogue::open_sessions(&rig, 1).await;
    let mut server = rogue.accepted_by(&rig).await;
    let baseline = rig.sidecar.memory();

    let pushing = async {
        let push = Message::binary(noise(50_000));
        for _ in 0..4000 {
            if !matches!(
                timeout(Duration::from_secs(2), server.try_send(push.clone())).await,
                Ok(Ok(()))
            ) {
                return;
            }
        }
        panic!("the origin took all 200 MB");
    };
    let swallowing = async {
        while rogue.carrier.stream.next().await.is_some() {}
        std::future::pending().await
    };
    tokio::select! { () = pushing => (), () = swallowing => () }
    let growth = rig.sidecar.memory().saturating_sub(baseline);
    assert!(growth < 16 << 20, "the origin grew by {growth} bytes");
    assert_quiet(&mut client, &mut bystander).await;
}

#[tokio::test]
async fn a_flood_of_openings_stops_at_the_cap() {
    let rig = Rig::start(Mode::Quic, "limits = { sessions_per_link = 3 }").await;
    let (mut client, mut bystander) = rig.connect().await;
    let baseline = rig.sidecar.memory();
    let mut rogue = Rogue::open_sessions(&rig, 20_000).await;
    let mut admitted = Vec::new();
    for _ in 0..3 {
        admitted.push(rogue.accepted_by(&rig).await);
    }
    let _ = timeout(Duration::from_secs(2), rogue.behave()).await;

    rig.server.assert_no_new_connection();
    let growth = rig.sidecar.memory().saturating_sub(baseline);
    assert!(growth < 8 << 20, "the origin grew by {growth} bytes");
    assert_quiet(&mut client, &mut bystander).await;
}

#[tokio::test]
async fn nonsense_on_a_link_harms_no_other() {
    let rig = Rig::start(Mode::Quic, "").await;
    let (mut client, mut bystander) = rig.connect().await;
    let mut rogue = Rogue::open_sessions(&rig, 1).await;
    let _server = rogue.accepted_by(&rig).await;
    for (number, junk) in noise(100_000).chunks(37).enumerate() {
        let envelope = [&[0x81, number as u8 & 0x7f], junk].concat();
        if rogue.carrier.try_send(Message::binary(envelope)).await.is_err() {
            break;
        }
    }
    assert_quiet(&mut client, &mut bystander).await;
}
